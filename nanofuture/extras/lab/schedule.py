"""From an experiment to its runs: which there are, what they cost, and which setting tuning chooses."""

import functools
import itertools
import math
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from nanofuture import Objective
from nanofuture.base.arguments import as_words
from nanofuture.base.console import notice
from nanofuture.config import GPU_SIZES, Config
from nanofuture.data.corpus import Corpus
from nanofuture.data.examples import TaskCorpus
from nanofuture.extras.lab import keys, search
from nanofuture.extras.lab.experiment import Experiment, Grid, carry_out
from nanofuture.extras.lab.report import Row
from nanofuture.extras.lab.search import Axes, Entry, Flags
from nanofuture.extras.lab.trial import HIGHER_IS_BETTER, Trial, run_all
from nanofuture.flags import UserError, spelled
from nanofuture.training import meter
from nanofuture.training.building import build
from nanofuture.training.folder import RunFolder
from nanofuture.training.resuming import ADJUSTABLE
from nanofuture.training.scripts import objective_in
from nanofuture.training.settings import DATA, configure, corpus_of

FIRST_TUNING_SEED = 1000  # reported seeds lie below it
COUNTED_STEPS = 48  # of a run whose steps differ in cost
Key = tuple[str, str]  # a setting, and a row


def counted_flops(cls: type[Objective], cfg: Config) -> float:
    """FLOPs a token in training, as a mean over the run. Real tensors allow any code; fake ones any size."""
    one_row = replace(cfg, batch_size=1, device="cpu", dtype="float32", compile=False, recompute=False)

    def at(step: int) -> float:
        if cfg.size in GPU_SIZES:
            return meter.estimate(cls, one_row, step)["flops"]
        return meter.metered(build(cls, one_row), meter.random_batch(one_row, 1), step=step)["flops"]

    costs = [at(step) for step in {0, min(cfg.steps // 2 | 1, cfg.steps - 1), cfg.steps - 1}]
    if min(costs) < max(costs):  # such as a curriculum; one step is drawn from each equal part of the run
        n, draw = min(COUNTED_STEPS, cfg.steps), random.Random(0)
        costs = [at(draw.randrange(i * cfg.steps // n, (i + 1) * cfg.steps // n)) for i in range(n)]
    return statistics.fmean(costs)


@dataclass
class Schedule:
    """Every run is known, and its flags checked, before the first one starts."""

    experiment: Experiment
    typed: list[str]
    out: Path
    jobs: int
    corpora: dict[str, str]
    flops_a_token: Callable[[type[Objective], Config], float]
    metric: str | None = None  # unset: accuracy on a task or pairs, and otherwise bits per byte

    def __post_init__(self) -> None:
        self.threads = max(torch.get_num_threads() // self.jobs, 1)
        self.rows = {label: Entry.of(row) for label, row in self.experiment.rows.items()}
        self.first = next(iter(self.rows))
        self._opened: dict[str, Corpus] = {}
        self._flops: dict[str, float] = {}
        self.axes: dict[Key, Axes] = {}
        for setting in self.experiment.settings:
            self.axes |= self._equal_search(setting)

    # One run.

    def _words(self, key: Key, baseline: str = "", shared: bool = True) -> list[str]:
        """Later wins: the experiment's flags, the setting's and the typed ones, which are `shared`; then the row's."""
        setting, row = key
        before = [*self.experiment.flags.split(), *self.experiment.settings[setting].split(), *self.typed]
        names = self.corpora | {"{baseline}": baseline or "{baseline}"}
        if "{half}" in self.rows[row].words:
            names["{half}"] = str(max(self.config((setting, self.first), {})[0].steps // 2, 1))
        return [names.get(word, word) for word in [*(before if shared else []), *self.rows[row].words]]

    def _corpus(self, cfg: Config) -> Corpus:
        """Each is opened once, since drawing a task's test examples can take seconds."""
        name = repr([getattr(cfg, flag) for flag in DATA])
        if name not in self._opened:
            self._opened[name] = corpus_of(cfg)
        return self._opened[name]

    def _configure(self, key: Key, words: list[str]) -> tuple[Config, Corpus]:
        entry = self.rows[key[1]]
        try:
            return configure(entry.objective, entry.flags(words), "{baseline}" not in entry.words, self._corpus)
        except UserError as error:
            raise UserError(f"{key[1]}: {error}" if not str(error).startswith(key[1]) else error) from error

    def config(self, key: Key, chosen: Flags) -> tuple[Config, Corpus]:
        """Before any steps are added or taken away for equality."""
        return self._configure(key, [*self._words(key), *as_words(chosen)])

    def cost(self, script: Path, cfg: Config, measure: str) -> float:
        """The tokens or FLOPs of a whole run."""
        tokens = cfg.steps * cfg.batch_size * cfg.seq_len
        if measure == "tokens":
            return tokens
        name = repr([script, replace(cfg, seed=0, lr=1, weight_decay=0, data="")])
        if name not in self._flops:
            self._flops[name] = self.flops_a_token(objective_in(script), cfg)
        return tokens * self._flops[name]

    def _equal_steps(self, key: Key, chosen: Flags) -> list[str]:
        """The steps that the first row's budget buys. That budget is as typed, whatever its tuning chooses."""
        setting, row = key
        measure = self.experiment.equal
        if measure is None:
            return []
        base, own = self.config((setting, self.first), {})[0], self.config(key, chosen)[0]
        budget = self.cost(self.rows[self.first].path, base, measure)
        steps = own.steps
        for _ in range(8):  # a step's mean cost may depend on how many there are
            step_cost = self.cost(self.rows[row].path, replace(own, steps=steps), measure) / steps
            tried, steps = steps, max(round(budget / step_cost), 1)
            if abs(steps - tried) <= 1 + 0.02 * steps:
                return [] if steps == own.steps else ["--steps", str(steps)]
        raise UserError(f"{row}: no --steps was found that costs the same {measure} as {self.first}; leave --equal out")

    def trial(self, key: Key, chosen: Flags, seed: int, baseline: Trial | None = None) -> Trial:
        planned = str(baseline.run.folder) if baseline else ""
        words = [*self._words(key, planned), *as_words(chosen)]
        words += [*self._equal_steps(key, chosen), "--seed", str(seed)]
        script, (cfg, corpus) = self.rows[key[1]].path, self._configure(key, words)
        run = RunFolder(self.out / keys.folder_name(script, cfg, corpus, planned))
        if run.config.exists() and planned not in words:
            for name in (name for name in ADJUSTABLE if run.describe()["flags"][name] != getattr(cfg, name)):
                raise UserError(f"{run.folder} was resumed with another {spelled(name)}; move it out of {self.out}")
        label = ", ".join(filter(None, [*key, " ".join(as_words(chosen)), f"seed {seed}"]))
        chance = corpus.task.chance if isinstance(corpus, TaskCorpus) else 0.0
        metric = self.metric or ("val_bpb" if cfg.data_kind in ("text", "chats") else "accuracy")
        known = keys.sources(script), corpus, chance, metric
        return Trial(script, words, run, self.threads, self.corpora, cfg, label, *known)

    # Tuning.

    def _equal_search(self, setting: str) -> dict[Key, Axes]:
        shared = search.read_grid(self.experiment.grid)
        for name in shared:
            known = any(entry.has(name) for entry in self.rows.values())
            Config.require(known, f"no method has {spelled(name)}; leave it out of --grid")
        typed = self.rows[self.first].flags(self.typed)
        shared = {name: words for name, words in shared.items() if name not in typed}
        entries = {row: replace(self.rows[row], words=self._words((setting, row), shared=False)) for row in self.rows}
        found = {row: search.axes_of(entry, shared) for row, entry in entries.items()}
        most = max(map(search.size, found.values()))
        for row, axes in found.items():
            if (size := search.size(axes)) == most:
                continue
            lr_is_free = "lr" not in typed | entries[row].flags(entries[row].words)
            if most % size or not lr_is_free:
                why = "" if lr_is_free else ", and its --lr is fixed"
                raise UserError(
                    f"{row} has {size} of another method's {most} settings to try{why}; give it as many, with a "
                    f'--grid of its own inside its quotes, as in "ntp --grid weight-decay=0.1,1"'
                )
            found[row] = search.widened(axes, most // size, self.config((setting, row), {})[0].lr)
            rates = ", ".join(f"{rate:g}" for rate in found[row]["lr"])
            notice(f"{row} has fewer flags to tune, so it spends as many runs on --lr: {rates}")
        return {(setting, row): axes for row, axes in found.items()}

    @functools.cached_property
    def tuning(self) -> dict[Key, list[tuple[Flags, list[Trial]]]]:
        """For each row that has a choice to make, its settings, each with a run for every tuning seed."""
        Config.require(self.experiment.tuning_seeds <= 100, "too many --tuning-seeds: the limit is 100")
        seeds = range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + self.experiment.tuning_seeds)
        found: dict[Key, list[tuple[Flags, list[Trial]]]] = {}
        for key in (key for key, axes in self.axes.items() if search.size(axes) > 1):
            first_row = found.get((key[0], self.first))  # a row that builds on its run takes the middle setting's
            baselines = first_row[len(first_row) // 2][1] if first_row else [None] * len(seeds)
            found[key] = [
                (flags, [self.trial(key, flags, *pair) for pair in zip(seeds, baselines)])
                for flags in search.settings(self.axes[key])
            ]
        return found

    def _rank(self, trials: list[Trial], tuned: bool) -> tuple[float, ...]:
        """Lower is better. Of two settings that end equal, as two that solve a task may, the sooner one wins."""
        if not tuned:  # the dearest is taken to win, so that no cost is understated
            return (-self.cost(trials[0].script, trials[0].cfg, "flops"),)
        metric = trials[0].metric
        sign = -1 if metric in HIGHER_IS_BETTER else 1
        along = [statistics.mean([y for _, y in trial.curve(metric)] or [0.0]) for trial in trials]
        final = statistics.mean(trial.last(metric) for trial in trials)
        diverged = sum(trial.diverged() for trial in trials)
        own = statistics.fmean(map(self.experiment.tuned_by, trials)) if self.experiment.tuned_by else 0.0
        return diverged, math.inf if math.isnan(own) else own, sign * final, sign * statistics.mean(along)

    def tune(self) -> dict[Key, Flags]:
        def report(trial: Trial) -> str:
            return "diverged" if trial.diverged() else f"{trial.metric} {trial.last(trial.metric):.4f}"

        run_all(self._tuning_trials(), self.jobs, report)
        return self._best()

    def _best(self) -> dict[Key, Flags]:
        """Each row's best setting."""
        tuned = all(trial.finished() for trial in self._tuning_trials())
        chosen = {key: search.settings(axes)[0] for key, axes in self.axes.items()}
        for key, tried in self.tuning.items():
            chosen[key] = min(tried, key=lambda pair: self._rank(pair[1], tuned))[0]
        return chosen

    def _tuning_trials(self) -> list[Trial]:
        return [trial for tried in self.tuning.values() for _, trials in tried for trial in trials]

    # The runs that are reported.

    def fresh(self, seeds: Sequence[int], chosen: dict[Key, Flags] | None = None) -> Grid:
        Config.require(seeds[-1] < FIRST_TUNING_SEED, f"too many --seeds: those from {FIRST_TUNING_SEED} on tune")
        grid: Grid = {}
        for key in self.axes:
            baselines = grid.get((key[0], self.first), [None] * len(seeds))
            flags = (chosen or {}).get(key, {})
            grid[key] = [self.trial(key, flags, seed, baseline) for seed, baseline in zip(seeds, baselines)]
        return grid

    def announce(self, seeds: Sequence[int]) -> None:
        """Says what is left to train."""
        tuning, chosen = self._tuning_trials(), self._best()
        runs = {trial.run.folder: trial for trial in itertools.chain(tuning, *self.fresh(seeds, chosen).values())}
        left = [(trial, 1 - trial.steps_done() / trial.cfg.steps) for trial in runs.values() if not trial.finished()]
        for setting in self.experiment.settings:
            cfg, corpus = self.config((setting, self.first), chosen[setting, self.first])
            tokens = self.cost(self.rows[self.first].path, cfg, "tokens")
            if not isinstance(corpus, TaskCorpus) and (epochs := tokens / len(corpus.train)) > 1:
                notice(f"{self.first} reads {cfg.data} {epochs:.1f} times, so overfitting may colour the results")

        split = f"{len(tuning)} to tune, and {len(runs) - len(tuning)} on fresh seeds" if tuning else "none is tuned"
        notice(f"{len(runs)} runs ({split}); {len(runs) - len(left)} are finished and will be reused")
        if left:
            tokens = sum(self.cost(trial.script, trial.cfg, "tokens") * rest for trial, rest in left)
            flops = sum(self.cost(trial.script, trial.cfg, "flops") * rest for trial, rest in left)
            notice(f"the other {len(left)} cost {tokens:.3g} tokens and {flops:.3g} FLOPs, {self.jobs} at a time")

    def carry_out(self, seeds: Sequence[int]) -> list[Row]:
        """Tunes, and trains each row's choice on `seeds`. The results also say what was tried, and at what cost."""
        chosen = self.tune()
        grid = self.fresh(seeds, chosen)
        results = carry_out(self.experiment, grid, self.jobs)
        for result, (key, trials) in zip(results, grid.items()):
            metric, edges = trials[0].metric, search.at_edge(self.axes[key], chosen[key])
            result |= {"chosen": chosen[key], "at_edge": edges, "steps": trials[0].cfg.steps}
            result |= {unit: self.cost(trials[0].script, trials[0].cfg, unit) for unit in ("tokens", "flops")}
            result["tuning"] = [
                {"flags": flags, metric: [t.last(metric) for t in tried], "diverged": [t.diverged() for t in tried]}
                for flags, tried in self.tuning.get(key, [])
            ]
        return results
