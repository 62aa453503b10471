"""What happens around each step of a run with a folder: logging, validation and saving."""

import math
import re
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from nanofuture.base.console import Diverged, notice
from nanofuture.base.disk import link_atomically
from nanofuture.base.ranks import from_first_rank, rank, ranks, summed
from nanofuture.batch import Batch
from nanofuture.data.corpus import Corpus, hashed
from nanofuture.flags import UserError
from nanofuture.infer.validation import validate
from nanofuture.objective import Objective
from nanofuture.optim import Optimizer
from nanofuture.training.folder import RunFolder
from nanofuture.training.interrupts import deferred_signals
from nanofuture.training.loop import Run
from nanofuture.training.mistakes import is_frozen
from nanofuture.training.provenance import own_script, sample_of_logits


class StoredRun(Run):
    """A run with a folder. It goes on from `state`, its checkpoint, and logs, validates and saves when due."""

    def __init__(self, model: Objective, corpus: Corpus, state: dict[str, Any]) -> None:
        cfg = model.cfg
        self.corpus, self.folder = corpus, RunFolder(str(cfg.out))
        if rank() == 0:
            self.folder.rewind_log(state["log_size"])
        self.done = self.saved = state["step"]  # steps finished, and steps in the checkpoint
        self.branched = state.get("branched", False)
        self.validated = 0  # the latest step at which this process validated
        self.last = min(cfg.stop_at or cfg.steps, cfg.steps)
        self.stored_optimizer, self.earlier_seconds = state.get("optimizer"), state["seconds"]
        super().__init__(model, self.batch, range(self.done, self.last))
        self.best = self._best_so_far()

    def batch(self, step: int) -> Batch:
        """This rank's part of it."""
        return self.corpus.batch(self.cfg, self.cfg.first_batch + step, rank(), ranks())

    def _best_so_far(self) -> list[float]:
        """The scores of best.pt. If they are from another --eval-tokens, it is set aside as checkpoint-STEP.pt."""
        cfg = self.cfg
        if not self.folder.best.exists():
            return [math.inf]
        best = RunFolder(self.folder.best).restore(weights=False)
        summed(torch.zeros(1))  # every rank has read it
        if best["eval_tokens"] == cfg.eval_tokens or self.done == self.last:
            return _ranked(best["scores"])
        if rank() == 0:
            link_atomically(self.folder.best, self.folder.kept(best["step"]))
            self.folder.best.unlink()
        return [math.inf]

    def carry_out(self) -> None:
        model, cfg = self.objective, self.cfg
        total, kept = (sum(p.numel() for p in m.parameters()) for m in (model, model.lm))
        notice(f"{type(model).__name__} in {cfg.out}: {total:,} parameters, {kept:,} at inference; "
               f"{cfg.device} x {ranks()}, {cfg.dtype}{', compiled' * bool(cfg.compile)}")  # fmt: skip
        notice(f"{cfg.data}: {self.corpus}")
        if cfg.pretrained and cfg.init_from and not is_frozen(model) and self.done == 0:
            notice(f"before training: val_loss {validate(model, self.corpus, cfg.eval_tokens)['val_loss']:.4f}")
        self.started = time.perf_counter() - self.earlier_seconds
        self.board = self._board()
        with deferred_signals() as self.signals, _bar(self.done, cfg.steps) as self.bar:
            model.fit(self)
            began = self.optimizer is not None and self.done > 0
            cfg.require(began, "fit took no step; it needs `for step in run.steps(optimizer)` and `run.finish`")
            if self.saved < self.done:  # the loop stopped early of its own accord
                self._read()
                self._save()
        if rank() == 0 and self.folder.best.exists():
            best = RunFolder(self.folder.best).restore(weights=False)
            if best["step"] < self.validated:
                scores = ", ".join(f"{name} {value:.4f}" for name, value in best["scores"].items())
                notice(f"the best model is {self.folder.best}, of step {best['step']} ({scores}), not the last")
        if self.signals:  # the signal came in the last step, and a later stage of the run must not start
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
        self.optimizer, cfg = optimizer, self.cfg
        if self.done < self.last:
            notice(_who_learns_how(self.objective, optimizer))
        if self.branched:  # the model that it starts from may stay its best
            self._save(best=self._if_best(validate(self.objective, self.corpus, cfg.eval_tokens)))
        for step in super().steps(optimizer):
            if cfg.seed_each_step:
                torch.manual_seed(hashed(cfg.seed, cfg.first_batch + step, rank()))
            yield step

    def finish(self, step: int, norm: Tensor | float | None = None) -> None:
        super().finish(step, norm)
        cfg, self.done = self.cfg, step + 1
        self.bar.update()
        stopping = bool(summed(torch.tensor(len(self.signals))))  # every rank stops at the same step
        logging = self._due(cfg.log_every) or self.done == 1
        keeping = cfg.keep_every > 0 and self.done % cfg.keep_every == 0
        saving = self._due(cfg.save_every) or stopping or keeping or self.done == self.last
        if not (logging or saving or self._due(cfg.eval_every)):
            return  # the metrics stay on the device, so that a GPU is not kept waiting
        metrics = self._read()
        if logging:
            self._log(_learning_rate(self.optimizer) | metrics)
            terms = [name for name in metrics if name not in ("loss", "grad_norm")] or list(metrics)[:1]
            self.bar.set_postfix_str(" ".join(f"{name} {metrics[name]:.3f}" for name in terms), refresh=self.done == 1)
        best = None
        if self._due(cfg.eval_every):
            scores = validate(self.objective, self.corpus, cfg.eval_tokens)
            self._log(scores)
            notice(f"step {self.done}: " + ", ".join(f"{name} {value:.4f}" for name, value in scores.items()))
            self.validated = self.done
            best = self._if_best(scores)
        if saving or best:
            self._save(keeping, best)
        if stopping and self.done < cfg.steps:
            notice(f"stopped at step {self.done} and saved; continue with --resume --out {cfg.out}")
            raise SystemExit(128 + (self.signals[0] if self.signals else signal.SIGTERM))

    def _if_best(self, metrics: dict[str, float]) -> dict[str, Any] | None:
        """What best.pt says of itself, if these are the best scores so far."""
        scores = from_first_rank({name: float(x) for name, x in metrics.items() if _is_a_score(name)})
        if not (scores and _ranked(scores) < self.best):
            return None
        self.best = _ranked(scores)
        return {"scores": scores, "eval_tokens": self.cfg.eval_tokens}

    def _due(self, every: int) -> bool:
        return self.done == self.cfg.steps or (every > 0 and self.done % every == 0)

    def _read(self) -> dict[str, float]:
        """Bring the waiting steps' metrics to the host, check them all, and return the last step's."""
        waiting = [value for metrics in self.finished.values() for value in metrics.values()]
        values = iter((summed(torch.stack(waiting)) / ranks()).tolist() if waiting else [])
        latest: dict[str, float] = {}
        for step, names in self.finished.items():
            latest = dict(zip(names, values))
            for name, value in latest.items():
                if not math.isfinite(value):
                    raise _diverged(f"{name} is {value}", step + 1)
        self.finished.clear()
        return latest

    def _log(self, metrics: dict[str, Any]) -> None:
        tokens = self.done * self.cfg.batch_size * self.cfg.seq_len
        seconds = round(time.perf_counter() - self.started, 3)
        if rank() == 0:
            line = {"step": self.done, "tokens": tokens, "seconds": seconds} | metrics
            self.folder.append(line)
            if self.board:
                self.board.plot([line])

    def _board(self) -> Any:
        if not self.cfg.tensorboard or rank() > 0:
            return None
        from nanofuture.training.board import Board  # which needs an optional package

        return Board(self.folder.folder / "tensorboard", self.folder.lines())

    def _save(self, keeping: bool = False, best: dict[str, Any] | None = None) -> None:
        if not torch.stack([p.isfinite().all() for p in self.objective.parameters()]).all():
            raise _diverged("a weight is not finite", self.done)
        if rank() == 0:
            state: dict[str, Any] = {"model": self.objective.state_dict(), "optimizer": self.optimizer.state_dict()}
            state["sample"] = sample_of_logits(self.objective, self.corpus.tokenizer)
            state |= {"step": self.done, "seconds": time.perf_counter() - self.started} | (best or {})
            copies = {self.folder.kept(self.done).name: keeping, self.folder.best.name: best}
            self.folder.save(state | {"copies": [name for name, due in copies.items() if due]})
        summed(torch.zeros(1))  # no rank leaves before the save is whole
        self.saved = self.done


def _is_a_score(name: str) -> bool:
    return name == "accuracy" or name.startswith("val_")


def _ranked(scores: dict[str, float]) -> list[float]:
    """Lower is better: a task's accuracy, then each validation loss in turn.

    So best.pt follows a drafter's own loss, since that of the frozen model never changes.
    """
    return [-scores.get("accuracy", 0.0), *(value for name, value in scores.items() if name != "accuracy")]


def _learning_rate(optimizer: Any) -> dict[str, float]:
    """That of the step just taken: the backbone's or, if that is frozen, that of the first parameter that trains."""
    if isinstance(optimizer, Optimizer):
        uses_lr = any(recipe.source == "lr" for recipe in optimizer.groups)
        peak = optimizer.cfg.lr if uses_lr else next(iter(optimizer.groups)).lr
        lr = peak * optimizer.lr_scale if hasattr(optimizer, "lr_scale") else None
    else:
        groups = getattr(optimizer, "param_groups", None)
        lr = groups[0].get("lr") if groups else None
    return {} if lr is None else {"lr": float(lr)}


def _who_learns_how(model: Objective, optimizer: Any) -> str:
    """A line for each optimizer, learning rate and weight decay, which names the parameters that take them."""
    groups: dict[tuple[Any, ...], list[Any]] = defaultdict(list)
    if isinstance(optimizer, Optimizer):
        for recipe, group in optimizer.groups.items():
            groups["Muon" if recipe.piece else "AdamW", recipe.lr, recipe.decay] += map(
                optimizer.parameters.__getitem__, group
            )
    for theirs in getattr(optimizer, "param_groups", []):
        groups[type(optimizer).__name__, theirs.get("lr", 0), theirs.get("weight_decay", 0)] += theirs["params"]
    names = {p: re.sub(r"\.\d+", ".*", name).removesuffix(".weight") for name, p in model.named_parameters()}
    lines = []
    for (kind, lr, decay), parameters in groups.items():
        named = list(dict.fromkeys(names.get(p, "?") for p in parameters if p.dim() > 1))
        if vectors := sum(p.dim() <= 1 for p in parameters):
            named.append(f"{vectors} gains, biases and other vectors")
        lines.append(f"{kind}, lr {lr:.3g}, weight decay {decay:.3g}: {', '.join(named)}")
    return "\n".join(lines)


def _bar(step: int, steps: int) -> tqdm:
    """Short, so that five terms fit beside it in 80 columns."""
    form, interval = "{n}/{total}|{bar:5}|{remaining}{postfix}", 0.2 if sys.stderr.isatty() else 10
    return tqdm(total=steps, initial=step, disable=rank() > 0, bar_format=form, mininterval=interval)


def _diverged(what: str, step: int) -> Diverged:
    return Diverged(f"{what} at step {step}; nothing from that step on was saved; try a lower --lr")
