"""What happens around each step of a run with a folder: logging, validation and saving."""

import math
import os
import signal
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from nanofuture import Batch, Objective, UserError
from nanofuture.base.console import Diverged, notice
from nanofuture.base.disk import link_atomically
from nanofuture.base.ranks import of_every_rank, rank, ranks, summed
from nanofuture.data.corpus import Corpus, hashed
from nanofuture.infer.checks import check_causality
from nanofuture.infer.validation import loss_on, validate
from nanofuture.training.building import is_frozen
from nanofuture.training.folder import RunFolder
from nanofuture.training.interrupts import deferred_signals
from nanofuture.training.loop import Run
from nanofuture.training.provenance import own_script, sample_of_logits
from nanofuture.training.reporting import Progress, in_words, learning_rate, plot, tensorboard, who_learns_how

UNSAVED = "nothing from that step on was saved; try a lower --lr"
FIRST_CHECK = 10  # steps after a start; by then the weights that began at zero have moved


class StoredRun(Run):
    """A run with a folder. It goes on from `state`, its checkpoint, and logs, validates and saves when due."""

    def __init__(self, model: Objective, corpus: Corpus, state: dict[str, Any]) -> None:
        cfg = model.cfg
        self.corpus, self.folder = corpus, RunFolder(str(cfg.out))
        if rank() == 0:
            self.folder.rewind_log(state["log_size"])
        self.first = self.done = self.saved = state["step"]  # steps before this start, finished, and in the checkpoint
        self.branched = state.get("branched", False)
        self.torchrun = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self.last = min(cfg.stop_at or cfg.steps, cfg.steps)
        self.stored_optimizer, self.earlier_seconds = state.get("optimizer"), state["seconds"]
        super().__init__(model, self._read_ahead if corpus.on_disk else self.batch, range(self.done, self.last))
        self.reader, self.ahead = ThreadPoolExecutor(1), dict[int, Future[Batch]]()
        self.best = self._best_so_far()

    def batch(self, step: int) -> Batch:
        """This rank's part of it."""
        return self.corpus.batch(self.cfg, self.cfg.first_batch + step, rank(), ranks())

    def _read_ahead(self, step: int) -> Batch:
        """The next batch is read while this step runs. A batch depends on its step alone, so resuming stays exact."""
        batch = self.ahead[step].result() if step in self.ahead else self.batch(step)
        self.ahead = {step + 1: self.reader.submit(self.batch, step + 1)}
        return batch

    def _best_so_far(self) -> dict[str, Any]:
        """The step and scores of best.pt. If they are from another --eval-tokens, it is set aside under its step."""
        if not self.folder.best.exists():
            return {}
        best = RunFolder(self.folder.best).restore(weights=False)
        summed(torch.zeros(1))  # every rank has read it
        if best["eval_tokens"] == self.cfg.eval_tokens or self.done == self.last:
            return {"step": best["step"], "scores": best["scores"]}
        if rank() == 0:
            link_atomically(self.folder.best, self.folder.kept(best["step"]))
            self.folder.best.unlink()
        return {}

    def carry_out(self) -> None:
        model, cfg = self.objective, self.cfg
        total, kept = (sum(p.numel() for p in m.parameters()) for m in (model, model.lm))
        notice(f"{type(model).__name__} in {cfg.out}: {total:,} parameters, {kept:,} at inference; "
               f"{cfg.device} x {ranks()}, {cfg.dtype}{', compiled' * bool(cfg.compile)}")  # fmt: skip
        notice(f"{cfg.data}: {self.corpus}")
        if cfg.pretrained and cfg.init_from and not is_frozen(model) and self.done == 0:
            notice(f"before training: val_loss {validate(model, self.corpus, cfg.eval_tokens)['val_loss']:.4f}")
        self.started = time.perf_counter() - self.earlier_seconds
        board = tensorboard(self.folder) if cfg.tensorboard and rank() == 0 else nullcontext()
        with deferred_signals() as self.signals, Progress(self.done, cfg) as self.bar, board as self.board, self.reader:
            model.fit(self)
            began = self.optimizer is not None and self.done > 0
            cfg.require(began, "fit took no step; it needs `for step in run.steps(optimizer)` and `run.finish`")
            if self.saved < self.done:  # the loop stopped early of its own accord
                self._read()
                self._save()
        if self.best and self.best["step"] < self.done == cfg.steps:
            step, scores = self.best["step"], in_words(self.best["scores"])
            notice(f"the best model is {self.folder.best}, of step {step} ({scores}), not the last")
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
        if self.done < self.last and rank() == 0:
            (self.folder.folder / "optimizer.txt").write_text(who_learns_how(self.objective, optimizer), "utf-8")
        if self.branched:  # the model that it starts from may stay its best
            self._save(best=self._if_best(validate(self.objective, self.corpus, cfg.eval_tokens)))
        for step in super().steps(optimizer):
            if cfg.first_batch + step == self.corpus.epoch(cfg):
                notice(f"step {step + 1}: all of the training data has been read, so from here on it repeats")
            if cfg.seed_each_step:
                torch.manual_seed(hashed(cfg.seed, cfg.first_batch + step, rank()))
            yield step

    def finish(self, step: int, norm: Tensor | float | None = None) -> None:
        super().finish(step, norm)
        cfg, self.done = self.cfg, step + 1
        self.bar.update()
        if self.torchrun and os.getppid() != self.torchrun:  # it dies of SIGUSR1, and leaves its ranks running
            self.signals.append(signal.SIGTERM)
        stopping = bool(summed(torch.tensor(len(self.signals))))  # every rank stops at the same step
        logging = self._due(cfg.log_every) or self.done == 1
        keeping = cfg.keep_every > 0 and self.done % cfg.keep_every == 0
        saving = self._due(cfg.save_every) or stopping or keeping or self.done == self.last
        checking = self._due(cfg.eval_every) or self.done == self.first + FIRST_CHECK
        if not (logging or saving or checking):
            return  # the metrics stay on the device, so that a GPU is not kept waiting
        metrics = self._read()
        if logging:
            self._log(learning_rate(self.optimizer) | metrics)
            terms = [name for name in metrics if name not in ("loss", "grad_norm")] or list(metrics)[:1]
            self.bar.show(self.done, {name: metrics[name] for name in terms})
        if checking:
            check_causality(self.objective, seed=self.done)
        best = None
        if self._due(cfg.eval_every):
            scores = validate(self.objective, self.corpus, cfg.eval_tokens)
            self._log(scores)
            notice(f"step {self.done}: {in_words(scores)}")
            self._compare_with_validation(step, metrics.get("ntp"))
            best = self._if_best(scores)
        if saving or best:
            self._save(keeping, best)
        if stopping and self.done < cfg.steps:
            notice(f"stopped at step {self.done} and saved; continue with --resume --out {cfg.out}")
            raise SystemExit(128 + (self.signals[0] if self.signals else signal.SIGTERM))

    def _compare_with_validation(self, step: int, logged: float | None) -> None:
        """`forward` may show the model later tokens in a way that validation, which calls `lm` itself, does not."""
        model = self.objective
        if logged is not None and model.left_to_right and not is_frozen(model):  # a shortlist lowers a frozen run's
            honest = statistics.fmean(of_every_rank(loss_on(model, self.batch(step))))
            if logged < 0.9 * honest - 0.1:
                notice(
                    f"the logged ntp, {logged:.3f}, is far below validation's loss on the same batch, {honest:.3f}; "
                    "`forward` may let the model see later tokens, as a mask that is not causal does"
                )

    def _if_best(self, metrics: dict[str, Any]) -> dict[str, Any] | None:
        """What best.pt says of itself, if these are the best scores so far."""
        scores = of_every_rank({name: float(x) for name, x in metrics.items() if _is_a_score(name, x)})[0]
        if not (scores and _ranked(scores) < (_ranked(self.best["scores"]) if self.best else [math.inf])):
            return None
        self.best = {"step": self.done, "scores": scores}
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
                    raise Diverged(f"{name} is {value} at step {step + 1}; {UNSAVED}")
        self.finished.clear()
        return latest

    def _log(self, metrics: dict[str, Any]) -> None:
        tokens = self.done * self.cfg.batch_size * self.cfg.seq_len
        seconds = round(time.perf_counter() - self.started, 3)
        if rank() == 0:
            line = {"step": self.done, "tokens": tokens, "seconds": seconds} | metrics
            self.folder.append(line)
            if self.board:
                plot(self.board, line)

    def _save(self, keeping: bool = False, best: dict[str, Any] | None = None) -> None:
        if not torch.stack([p.isfinite().all() for p in self.objective.parameters()]).all():
            raise Diverged(f"a weight is not finite at step {self.done}; {UNSAVED}")
        if rank() == 0:
            state: dict[str, Any] = {"model": self.objective.state_dict(), "optimizer": self.optimizer.state_dict()}
            state["sample"] = sample_of_logits(self.objective, self.corpus.tokenizer)
            state |= {"step": self.done, "seconds": time.perf_counter() - self.started} | (best or {})
            copies = {self.folder.kept(self.done).name: keeping, self.folder.best.name: best}
            self.folder.save(state | {"copies": [name for name, due in copies.items() if due]})
        summed(torch.zeros(1))  # no rank leaves before the save is whole
        self.saved = self.done


def _is_a_score(name: str, value: object) -> bool:
    return (name == "accuracy" or name.startswith("val_")) and isinstance(value, int | float)


def _ranked(scores: dict[str, float]) -> list[float]:
    """Lower is better: a task's accuracy, then each validation loss in turn.

    So best.pt follows a drafter's own loss, since that of the frozen model never changes.
    """
    return [-scores.get("accuracy", 0.0), *(value for name, value in scores.items() if name != "accuracy")]
