"""From flags to a trained model: everything before a script's loop, and the logging and saving within it."""

import math
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from nanofuture.base.errors import Diverged, UserError, notice
from nanofuture.base.files import sole_writer
from nanofuture.base.flags import plain, spelled
from nanofuture.base.ranks import from_first_rank, rank, ranks, summed
from nanofuture.config import Config
from nanofuture.data.corpus import Corpus
from nanofuture.infer.evaluate import validate
from nanofuture.objective import Objective
from nanofuture.train.device import place, process_group
from nanofuture.train.folder import M, RunFolder, load, progress, start_from
from nanofuture.train.interrupts import deferred_signals
from nanofuture.train.loop import Run
from nanofuture.train.mistakes import build
from nanofuture.train.plan import plan
from nanofuture.train.provenance import own_script, sample_of_logits


def train(cls: type[M], **flags: Any) -> M:
    """Train as the command line would with these flags. The run's folder is the result's `cfg.out`."""
    flags = {name: plain(value) for name, value in flags.items()}
    with process_group(flags.get("device")), ExitStack() as until_the_end:
        cfg, corpus = plan(cls, flags)
        torch.manual_seed(cfg.seed)
        model = build(cls, cfg)
        resuming = cfg.out is not None and RunFolder(cfg.out).checkpoint.exists()
        state: dict[str, Any] = {"step": 0, "seconds": 0.0, "log_size": 0}
        if resuming:
            place(model)  # first, so that float64 weights stay whole
            state = RunFolder(str(cfg.out)).restore()
            RunFolder(str(cfg.out)).load_weights(model, state, cfg.allow_changed_code)
        elif cfg.init_from:
            start_from(model, cfg.init_from)
        # This also holds the first rank back from writing until the others have read.
        agreed = summed(torch.tensor(int(resuming))) == resuming * ranks()
        cfg.require(agreed, f"only some ranks see a checkpoint in {cfg.out}; put --out on a shared file system")
        if rank() == 0:
            cfg.out = cfg.out or str(RunFolder.fresh(cls).folder)
            folder = RunFolder(cfg.out)
            until_the_end.enter_context(sole_writer(folder.folder))
            untouched = folder.step() == state["step"] and (cfg.resume or not folder.occupied())
            cfg.require(untouched, f"another process has just trained in {cfg.out}; choose another --out, or try again")
            folder.start(model, corpus.fingerprint)
        cfg.out = from_first_rank(cfg.out)
        if not resuming:
            model.prepare(corpus)
            place(model)
        run = StoredRun(model.train(), corpus, state)
        del state  # it maps the checkpoint's file, which the next save replaces
        run.carry_out()
    return model.eval()


def train_first(cls: type[M], cfg: Config, name: str, reuse: str | None = None) -> M:
    """A model that the run of `cfg` needs before it starts, trained with the same size, steps and data.

    It is a run of its own in the subfolder `name`, so it resumes like any other. `reuse` names a finished one instead.
    """
    folder = reuse or str(Path(str(cfg.out), name))
    if not reuse:
        shared = {flag: getattr(cfg, flag) for flag in Config.declared()}
        train(cls, **shared | {"out": folder, "resume": True, "stop_at": None, "init_from": None})
    model, cost, whose = load(cls, folder, cfg.allow_changed_code), progress(folder), f"the {name} in {folder}"
    cfg.require(cost["step"] == model.cfg.steps, f"{whose} is unfinished; resume the run above it")
    for flag in ("layers", "width", "ffn", "heads", "kv_heads", "qk_norm", "vocab_size", "tokenizer"):
        ours, theirs = getattr(cfg, flag), getattr(model.cfg, flag)
        cfg.require(ours == theirs, f"{whose} has {spelled(flag)} {theirs}, but this run has {ours}")
    notice(f"{whose} cost {cost['tokens']:,} tokens and {cost['seconds']:.0f} s of training")
    return model


class StoredRun(Run):
    """A run with a folder. It goes on from `state`, its checkpoint, and logs, validates and saves when due."""

    def __init__(self, model: Objective, corpus: Corpus, state: dict[str, Any]) -> None:
        cfg = model.cfg
        self.corpus, self.folder = corpus, RunFolder(str(cfg.out))
        if rank() == 0:
            self.folder.rewind_log(state["log_size"])
        self.done = self.saved = state["step"]  # steps finished, and steps in the checkpoint
        self.last = min(cfg.stop_at or cfg.steps, cfg.steps)
        self.stored_optimizer, self.earlier_seconds = state.get("optimizer"), state["seconds"]
        super().__init__(model, lambda step: corpus.batch(cfg, step, rank(), ranks()), range(self.done, self.last))

    def carry_out(self) -> None:
        model, cfg = self.objective, self.cfg
        total, kept = (sum(p.numel() for p in m.parameters()) for m in (model, model.lm))
        notice(f"{type(model).__name__} in {cfg.out}: {total:,} parameters, {kept:,} at inference; "
               f"{cfg.device} x {ranks()}, {cfg.dtype}{', compiled' * bool(cfg.compile)}")  # fmt: skip
        notice(f"{cfg.data}: {self.corpus}")
        self.started = time.perf_counter() - self.earlier_seconds
        with deferred_signals() as self.signals, _bar(self.done, cfg.steps) as self.bar:
            model.fit(self)
            began = self.optimizer is not None and self.done > 0
            cfg.require(began, "fit took no step; it needs `for step in run.steps(optimizer)` and `run.finish`")
            if self.saved < self.done:  # the loop stopped early of its own accord
                self._read()
                self._save()
        if self.signals:  # it came too late to cut this stage short, but what would follow must not start
            raise SystemExit(128 + self.signals[0])

    def steps(self, optimizer: Any) -> Iterator[int]:
        if self.stored_optimizer is not None:
            try:
                optimizer.load_state_dict(self.stored_optimizer)
            except (KeyError, ValueError) as error:
                raise UserError(
                    f"{self.cfg.out} was trained with another optimizer than this script's; "
                    f"resume it with {own_script(self.folder.folder, self.done)}, or start anew with --init-from"
                ) from error
            self.stored_optimizer = None
        return super().steps(optimizer)

    def finish(self, step: int, norm: Tensor | float | None = None) -> None:
        super().finish(step, norm)
        cfg, self.done = self.cfg, step + 1
        self.bar.update()
        stopping = bool(summed(torch.tensor(len(self.signals))))  # every rank stops at the same step
        logging = self._due(cfg.log_every) or self.done == 1
        saving = self._due(cfg.save_every) or stopping or self.done == self.last
        if not (logging or saving or self._due(cfg.eval_every)):
            return  # the figures stay on the device, so that a GPU is not kept waiting
        figures = self._read()
        if logging:
            self._log(figures)
            terms = [name for name in figures if name not in ("loss", "grad_norm")] or list(figures)[:1]
            self.bar.set_postfix_str(" ".join(f"{name} {figures[name]:.3f}" for name in terms), refresh=self.done == 1)
        if self._due(cfg.eval_every):
            scores = validate(self.objective, self.corpus, cfg.eval_tokens)
            self._log(scores)
            notice(f"step {self.done}: " + ", ".join(f"{name} {value:.4f}" for name, value in scores.items()))
        if saving:
            self._save()
        if stopping and self.done < cfg.steps:
            notice(f"stopped at step {self.done} and saved; continue with --resume --out {cfg.out}")
            raise SystemExit(128 + (self.signals[0] if self.signals else signal.SIGTERM))

    def _due(self, every: int) -> bool:
        return self.done == self.cfg.steps or (every > 0 and self.done % every == 0)

    def _read(self) -> dict[str, float]:
        """Bring the waiting steps' figures to the host, check them all, and return the last step's."""
        waiting = [value for figures in self.finished.values() for value in figures.values()]
        values = iter((summed(torch.stack(waiting)) / ranks()).tolist() if waiting else [])
        latest: dict[str, float] = {}
        for step, names in self.finished.items():
            latest = dict(zip(names, values))
            for name, value in latest.items():
                if not math.isfinite(value):
                    raise _diverged(f"{name} is {value}", step + 1)
        self.finished.clear()
        return latest

    def _log(self, figures: dict[str, Any]) -> None:
        tokens = self.done * self.cfg.batch_size * self.cfg.seq_len
        seconds = round(time.perf_counter() - self.started, 3)
        if rank() == 0:
            self.folder.append({"step": self.done, "tokens": tokens, "seconds": seconds} | figures)

    def _save(self) -> None:
        if not torch.stack([p.isfinite().all() for p in self.objective.parameters()]).all():
            raise _diverged("a weight is not finite", self.done)
        if rank() == 0:
            state = {"model": self.objective.state_dict(), "optimizer": self.optimizer.state_dict()}
            state["sample"] = sample_of_logits(self.objective, self.corpus.tokenizer.eot)
            self.folder.save(state | {"step": self.done, "seconds": time.perf_counter() - self.started})
        summed(torch.zeros(1))  # no rank leaves before the save is whole
        self.saved = self.done


def _bar(step: int, steps: int) -> tqdm:
    """Short, so that five terms fit beside it in 80 columns."""
    form, interval = "{n}/{total}|{bar:5}|{remaining}{postfix}", 0.2 if sys.stderr.isatty() else 10
    return tqdm(total=steps, initial=step, disable=rank() > 0, bar_format=form, mininterval=interval)


def _diverged(what: str, step: int) -> Diverged:
    return Diverged(f"{what} at step {step}; nothing from that step on was saved; try a lower --lr")
