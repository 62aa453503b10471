"""One run of a script in a process of its own, and many of them spread over cores or GPUs."""

import json
import math
import os
import shlex
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from nanofuture import Config, UserError
from nanofuture.base.console import Diverged, notice
from nanofuture.base.disk import write_atomically
from nanofuture.data.opening import open_corpus
from nanofuture.extras.lab import keys
from nanofuture.training.folder import RunFolder
from nanofuture.training.interrupts import deferred_signals
from nanofuture.training.settings import corpus_of

ACCEPTANCE = "accepted_per_step_sampled"
HIGHER_IS_BETTER = ("accuracy", ACCEPTANCE)


def cause_in(stderr: str) -> str:
    """Why a script failed: our own errors and Python's tracebacks both end with that line."""
    return stderr.strip().rpartition("\n")[2].removeprefix("error: ")


def _changed(data: str) -> UserError:
    return UserError(f"{data} changed while runs were waiting; start again")


@dataclass
class Trial:
    """One command, and the run that it makes."""

    script: Path
    flags: list[str]
    run: RunFolder
    threads: int
    corpora: dict[str, str]  # what {code} and {prose} stand for
    cfg: Config = field(default_factory=Config)
    label: str = ""
    sources: str | None = None  # their digest, when the run's folder was named
    corpus: Any = None  # its data, as it was then
    chance: float = 0.0  # the accuracy of a guess, on a task that states it
    metric: str = "val_bpb"  # what tuning and a sweep go by
    device: str | None = None  # the GPU that it was dealt
    process: subprocess.Popen[str] | None = None

    def finished(self) -> bool:
        return (self.run.folder / "finished").exists()

    def train(self) -> None:
        if self.finished():
            return
        if self.sources and keys.sources(self.script) != self.sources:
            raise UserError(f"{self.script} or the code it imports was edited while runs were waiting; start again")
        outcome = ""
        try:
            self._call(*self.flags, "--out", str(self.run.folder), "--resume")
            if self.cfg.steps not in dict(self.curve("val_bpb")):
                raise UserError(f"{self.run.folder} was not validated at its last step, so it has no score")
        except Diverged as error:
            outcome = str(error).partition(";")[0]
        finally:
            if self.run.config.exists() and self.run.describe()["data"] != self.corpus.fingerprint:
                shutil.rmtree(self.run.folder)  # its name promises other data
                raise _changed(self.cfg.data)
        write_atomically(self.run.folder / "finished", lambda file: file.write(outcome.encode()))

    def diverged(self) -> bool:
        """Whether a figure stopped being finite, or the run ended worse than a guess, with its loss doubled."""
        if not self.finished():
            return False
        if (self.run.folder / "finished").read_bytes():
            return True
        losses, final = self.curve("loss"), self.curve("val_loss")[-1][1]
        # A model can begin worse than a guess, as on new data, and then two batches' losses differ by chance.
        rose = bool(losses) and losses[-1][1] > 2 * losses[0][1]
        return not math.isfinite(final) or (rose and final > math.log(self.cfg.vocab_size))

    def scores(self, data: str | None = None) -> dict[str, Any]:
        """What `eval` prints, for the run's own data, or for one of the corpora or a task."""
        data = data and self.corpora.get(data, data)
        flags = ["--eval-tokens", "65536", *(["--data", data, "--split", "val"] if data else [])]
        return self._printed(f"eval-{keys.digest(data and keys.fingerprint(data))}.json", "eval", flags, data)

    def probed(self) -> dict[str, list[float]]:
        """What `probe` prints."""
        return self._printed("probe.json", "probe", [], None)

    def _printed(self, name: str, command: str, flags: list[str], data: str | None) -> dict[str, Any]:
        """The command runs once, on `data` or else the run's own, and its result is kept under `name`."""
        if self.diverged():
            return {}
        if not (path := self.run.folder / name).exists():
            printed = self._call(command, str(self.run.folder), "--json", *flags)
            now = open_corpus(data) if data else corpus_of(self.cfg)
            if now.fingerprint != (keys.fingerprint(data) if data else self.corpus.fingerprint):
                raise _changed(data or self.cfg.data)
            write_atomically(path, lambda file: file.write(printed.encode()))
        return json.loads(path.read_text())

    def curve(self, key: str) -> list[tuple[int, float]]:
        lines = self.run.lines() if self.run.log.exists() else []
        return [(line["step"], line[key]) for line in lines if key in line]

    def last(self, key: str) -> float:
        if key == ACCEPTANCE:  # it needs decoding, so no validation logs it
            return self.scores().get(key, 1.0)
        return self._uniform_guess().get(key, math.nan) if self.diverged() else self.curve(key)[-1][1]

    def _uniform_guess(self) -> dict[str, float]:
        """The scores of a model that finds every token equally likely."""
        V, tokens, size = self.cfg.vocab_size, 0, 0
        for batch in self.corpus.validation(self.cfg, self.cfg.eval_tokens):
            lengths = self.corpus.tokenizer.lengths[batch.ahead(1)[batch.valid(1)].numpy()]
            tokens, size = tokens + len(lengths), size + int(lengths.sum())
        return {"val_loss": math.log(V), "val_bpb": math.log2(V) * tokens / size, "accuracy": 0.0}

    def reaches(self, key: str, level: float) -> float:
        """The step at which `key` first rises to `level`, interpolated between validations; nan if it never does."""
        for (a, low), (b, high) in pairwise([(0, 0.0), *self.curve(key)]):
            if high >= level:
                return a + (b - a) * (level - low) / (high - low)
        return math.nan

    def step_ms(self) -> float:
        seconds = [(line["step"], line["seconds"]) for line in self.run.lines() if "loss" in line]
        times = [1e3 * (end - start) / (b - a) for (a, start), (b, end) in pairwise(seconds)]
        return statistics.median(times or [math.nan])

    def steps_done(self) -> int:
        return max((step for step, _ in self.curve("loss")), default=0)

    def _call(self, *words: str) -> str:
        command = [str(self.script), *words, *(["--device", self.device] if self.device else [])]
        env = os.environ | {"OMP_NUM_THREADS": str(self.threads), "PYTHONIOENCODING": "utf-8"}
        if not (keys.PACKAGE / "scripts").is_dir():  # a checkout: its package is in the key, whichever is installed
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(keys.PACKAGE.parent), env.get("PYTHONPATH")]))
        pipes: dict[str, Any] = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8", errors="replace")
        with subprocess.Popen([sys.executable, *command], env=env, **pipes) as self.process:
            printed, complaint = self.process.communicate()
        if self.process.returncode:
            cause = cause_in(complaint) or f"exit code {self.process.returncode}"
            kind = Diverged if self.process.returncode == Diverged.STATUS else UserError
            raise kind(f"{cause} (from: {shlex.join(command)})")
        return printed


def run_all(trials: Sequence[Trial], jobs: int, report: Callable[[Trial], str]) -> None:
    """Trains, in order, what is unfinished, `jobs` at once. `report` scores a trained run, and gives a line on it."""
    free = list(range(jobs))  # the pool has as many threads, so each finds a slot here
    futures: dict[Path, Future[str]] = {}
    waiting: dict[Future[str], Trial] = {}

    def work(trial: Trial) -> str:
        for needed in [folder for folder in map(Path, trial.flags) if folder in futures]:  # as by --init-from
            futures[needed].result()
        slot = free.pop(0)
        try:
            if trial.cfg.device == "cuda":
                trial.device = f"cuda:{slot % torch.cuda.device_count()}"
            trial.train()
            return report(trial)
        finally:
            free.append(slot)

    fresh = {trial.run.folder: trial.cfg.steps for trial in trials if not trial.finished()}
    form = "{percentage:3.0f}%|{bar:12}| {elapsed}<{remaining}{postfix}"
    look = dict(total=sum(fresh.values()), bar_format=form, leave=False, disable=None if fresh else True, smoothing=0)
    with deferred_signals() as signals, ThreadPoolExecutor(jobs) as pool, tqdm(**look) as bar:
        try:
            for trial in trials:
                if trial.run.folder not in futures:
                    futures[trial.run.folder] = pool.submit(work, trial)
                    waiting[futures[trial.run.folder]] = trial
            steps = 0
            while waiting:
                done = wait(waiting, timeout=1, return_when=FIRST_COMPLETED).done
                if signals:
                    sys.exit(128 + signals[0])
                for future in done:
                    line, trial = future.result(), waiting.pop(future)
                    steps += fresh.get(trial.run.folder, 0)
                    count = f"{len(futures) - len(waiting)}/{len(futures)}"
                    notice(f"{count} {trial.label}: {line}, in {trial.run.folder}")
                running = [trial for trial in waiting.values() if trial.process and trial.run.folder in fresh]
                bar.set_postfix_str("; ".join(trial.label for trial in running), refresh=False)
                bar.update(steps + sum(trial.steps_done() for trial in running) - bar.n)
        finally:  # no run is left behind: each saves itself, and the same command resumes it
            pool.shutdown(wait=False, cancel_futures=True)
            while busy := [future for future in waiting if not future.done()]:
                for process in filter(None, (waiting[future].process for future in busy)):
                    process.terminate()
                wait(busy, timeout=1)
