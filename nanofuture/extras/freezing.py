"""--freeze: the backbone stays as it is, and only the objective's own parts train.

Nearly all of such a step would go on the backbone and on its head. So while a step's losses are computed, a `FrozenLM`
takes the place of `lm`. It reuses the states of earlier epochs, and its head covers only the commonest tokens, which
are the only ones that are drafted. Validation, decoding and checkpoints see the real `lm`.
"""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from nanofuture import Batch, Objective, Unembedding, UserError
from nanofuture.base.console import notice
from nanofuture.base.ranks import rank, ranks
from nanofuture.data.corpus import Corpus
from nanofuture.infer.shortlist import narrowed, shortlist_of
from nanofuture.training.mistakes import try_forward
from nanofuture.training.recording import StoredRun

COUNTED_TOKENS = 2**22  # the commonest tokens are those of about this many


class FrozenRun(StoredRun):
    """A run in which no part of the language model trains."""

    def __init__(self, model: Objective, corpus: Corpus, state: dict[str, Any]) -> None:
        cfg, shortlist = model.cfg, shortlist_of(model)
        if shortlist is not None and state["step"] == 0:
            shortlist.copy_(_commonest(model, corpus, len(shortlist)))
        room = cfg.state_cache * 1e9 if cfg.steps > corpus.epoch(cfg) else 0
        self.stand_in = FrozenLM(model.lm, room, TemporaryFile(dir=cfg.out))  # noqa: SIM115
        if shortlist is not None:
            self.stand_in.head = ShortHead(model.lm.head, shortlist)
            if self._needs_the_whole_head(model, corpus):
                notice("this script has a loss of its own on the head, so all its losses cover the whole vocabulary")
                self.stand_in.head = model.lm.head
        super().__init__(model, corpus, state)

    def carry_out(self) -> None:
        with closing(self.stand_in.file):
            super().carry_out()

    def _save(self, *args: Any, **options: Any) -> None:
        try:
            super()._save(*args, **options)
        except UserError as error:
            if not (isinstance(error.__cause__, OSError | RuntimeError) and self.stand_in.kept):
                raise
            self.stand_in.give_up_the_disk()  # the cache may have taken the checkpoint's room
            super()._save(*args, **options)

    def _needs_the_whole_head(self, model: Objective, corpus: Corpus) -> bool:
        """Only the script knows which of such a loss's targets are tokens, so they cannot be renumbered here."""
        calls = []
        with model.lm.head.register_forward_hook(lambda *_: calls.append(1)), _in_place_of_lm(model, self.stand_in):
            try_forward(model, corpus.batch(model.cfg, 0))
        return bool(calls)

    def batch(self, step: int) -> Batch:
        """Every epoch has the tokens of the first, so that their states can be reused, but noise of its own."""
        number = self.cfg.first_batch + step
        reused = number % self.corpus.epoch(self.cfg)
        batch = self.corpus.batch(self.cfg, reused, rank(), ranks())
        return batch if reused == number else replace(batch, seeds=[(*seed, number) for seed in batch.seeds])

    def micro_batches(self, step: int) -> Iterator[tuple[Batch, float]]:
        lm = self.objective.lm
        thawed = any(p.requires_grad for p in lm.parameters())  # by the script's own loop
        with _in_place_of_lm(self.objective, lm if thawed else self.stand_in):
            yield from super().micro_batches(step)


@contextmanager
def _in_place_of_lm(model: Any, stand_in: nn.Module) -> Iterator[None]:
    lm, model.lm = model.lm, stand_in
    try:
        yield
    finally:
        model.lm = lm


def _commonest(model: Objective, corpus: Corpus, n: int) -> Tensor:
    scored = [x.targets[:, :-1][x.scored[:, :-1]] for x in corpus.first_sequences(model.cfg, COUNTED_TOKENS)]
    counts = torch.cat(scored).bincount(minlength=model.cfg.vocab_size).numpy()
    commonest = np.argsort(-counts, kind="stable")[:n]  # among unseen ids, BPE's first are commonest
    notice(f"the {n:,} commonest tokens make up {counts[commonest].sum() / counts.sum():.1%} of the data")
    return torch.from_numpy(np.sort(commonest))


class StandIn(nn.Module):
    """Has all the attributes of the module that it stands for, unless it defines its own."""

    def __init__(self, real: nn.Module) -> None:
        super().__init__()
        self.real: Any = real

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("real"), name)

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self.real(*inputs, **options)


class FrozenLM(StandIn):
    """Keeps what the backbone gave for each micro-batch of tokens, in up to `room` bytes of a temporary file.

    The system serves that file from whatever memory is free, and gives the memory up when another program needs it.
    """

    def __init__(self, lm: nn.Module, room: float, file: IO[bytes]) -> None:
        super().__init__(lm)
        self.room, self.file = room, file
        self.kept: dict[tuple[Any, ...], tuple[int, int, TreeSpec]] = {}  # each one's start, size and structure

    def states(self, tokens: Tensor, *others: Any, **options: Any) -> Any:
        return self._remembered(self.real.states, tokens, *others, **options)

    def trunk(self, tokens: Tensor, *others: Any, **options: Any) -> Any:
        return self._remembered(self.real.trunk, tokens, *others, **options)

    def _remembered(self, compute: Callable[..., Any], tokens: Tensor, *others: Any, **options: Any) -> Any:
        if others or options or tokens.is_floating_point() or not self.training or not (self.room or self.kept):
            return compute(tokens, *others, **options)
        key = (compute, tokens.shape, tokens.cpu().numpy().tobytes())
        if key in self.kept:
            start, size, structure = self.kept[key]
            self.file.seek(start)
            tensors = torch.load(io.BytesIO(self.file.read(size)), weights_only=True)
            return tree_unflatten([x.to(tokens.device) for x in tensors], structure)
        states = compute(tokens)
        tensors, structure = tree_flatten(states)
        size = sum(x.nbytes for x in tensors)
        if size <= self.room:
            torch.save([x.cpu() for x in tensors], saved := io.BytesIO())
            self.room -= size
            try:
                self.kept[key] = self.file.seek(0, io.SEEK_END), self.file.write(saved.getbuffer()), structure
                self.file.flush()
            except OSError:
                self.give_up_the_disk()
        elif self.room:
            notice("--state-cache is full, so the other states are computed again in every epoch")
            self.room = 0
        return states

    def give_up_the_disk(self) -> None:
        notice("the disk is full, so the state cache is off, and states are computed again in every epoch")
        self.room, self.kept = 0, {}
        with suppress(OSError):  # closing tries the failed write again, but deletes the file all the same
            self.file.close()


class ShortHead(StandIn):
    """The head's two named losses, as if the vocabulary were the shortlist. A target outside it does not count."""

    def __init__(self, head: Unembedding, shortlist: Tensor) -> None:
        super().__init__(head)
        self.short = narrowed(head, shortlist)
        self.place = torch.full((len(head.weight),), -1, device=shortlist.device)  # of each token in the shortlist
        self.place[shortlist] = torch.arange(len(shortlist), device=shortlist.device)

    def cross_entropy(self, h: Tensor, targets: Tensor, valid: Tensor) -> Tensor:
        places = self.place[targets]
        return self.short.cross_entropy(h, places.clamp(min=0), valid & (places >= 0))

    def cross_entropy_and_kl(
        self, h: Tensor, targets: Tensor, valid: Tensor, students: Sequence[tuple[Tensor, Tensor]], kl: Callable
    ) -> list[Tensor]:
        places = self.place[targets]
        return self.short.cross_entropy_and_kl(h, places.clamp(min=0), valid & (places >= 0), students, kl)
