"""--freeze: the backbone stays as it is, and only the objective's own parts train.

Nearly all of such a step would go on the backbone and on its head. So the backbone's states are computed once and
reused in later epochs, and the losses are taken over the commonest tokens, the only ones that are drafted.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from nanofuture.base.errors import notice
from nanofuture.base.ranks import rank, ranks
from nanofuture.batch import Batch
from nanofuture.config import Config
from nanofuture.data.corpus import Corpus
from nanofuture.data.examples import TaskCorpus
from nanofuture.infer.shortlist import narrowed, shortlist_of
from nanofuture.model import backbone_of
from nanofuture.objective import Objective

COUNTED_TOKENS = 2**22  # the commonest tokens are those of about this many
MEASURED_TOKENS = 2**12  # and the states' mean and standard deviation those of this many


def freeze(model: Objective) -> None:
    cfg = model.cfg
    for p in backbone_of(model.lm):
        p.requires_grad_(False)
    trains = any(p.requires_grad for p in model.parameters())
    cfg.require(trains, f"with --freeze, {type(model).__name__} has nothing left to train; leave it out")
    if is_frozen(model) and 0 < cfg.draft_vocab < cfg.vocab_size:
        model.register_buffer("shortlist", torch.arange(cfg.draft_vocab))  # `prepare` fills it in


def is_frozen(model: Objective) -> bool:
    """Whether no part of the language model trains. With --freeze, an objective's own parts in it still do."""
    return not any(p.requires_grad for p in model.lm.parameters())


class Standardised(nn.Module):
    """mean + std * f((h - mean) / std, ...), with each channel's mean and standard deviation over the states."""

    mean: Tensor
    std: Tensor

    def __init__(self, f: nn.Module, width: int) -> None:
        super().__init__()
        self.f = f
        self.register_buffer("mean", torch.zeros(width))  # `prepare` fills these in
        self.register_buffer("std", torch.ones(width))

    def forward(self, h: Tensor, *others: Any, **options: Any) -> Tensor:
        return self.mean + self.std * self.f((h - self.mean) / self.std, *others, **options)


def standardised(f: nn.Module, cfg: Config) -> nn.Module:
    """For a module that maps a state to a state. In a pretrained model a few huge channels would drown the rest."""
    return Standardised(f, cfg.width) if cfg.size == "pretrained" else f


@torch.no_grad()
def prepare(model: Objective, corpus: Corpus) -> None:
    """Before the first step: what the shortlist and the standardised modules take from the training data."""
    cfg = model.cfg

    def tokens(most: int) -> Iterator[Tensor]:
        for step in range(min(cfg.steps, math.ceil(most / cfg.batch_size / cfg.seq_len))):
            yield from corpus.batch(cfg, _in_first_epoch(cfg, corpus, cfg.first_batch + step)).inputs

    if (shortlist := shortlist_of(model)) is not None:
        counts = torch.cat([*tokens(COUNTED_TOKENS)]).bincount(minlength=cfg.vocab_size).numpy()
        commonest = np.argsort(-counts, kind="stable")[: len(shortlist)]  # among unseen ids, BPE's first are commonest
        shortlist.copy_(torch.from_numpy(np.sort(commonest)))
        notice(
            f"the {len(shortlist):,} commonest tokens make up {counts[commonest].sum() / counts.sum():.1%} of the data"
        )

    if new := [m for m in model.modules() if isinstance(m, Standardised) and not m.mean.any()]:
        rows = [*tokens(MEASURED_TOKENS)][: math.ceil(MEASURED_TOKENS / cfg.seq_len)]
        h = torch.cat([model.lm.states(row[None].to(model.device))["h"][0] for row in rows])  # (tokens, D)
        for module in new:
            module.mean.copy_(h.mean(0))
            module.std.copy_(h.std(0).clamp(min=1e-3))


def batch_of(model: Objective, corpus: Corpus, step: int) -> Batch:
    """This rank's. Every epoch has the tokens of the first, if their states can be reused, but noise of its own."""
    cfg = model.cfg
    number = cfg.first_batch + step
    reused = _in_first_epoch(cfg, corpus, number) if cfg.freeze and is_frozen(model) else number
    batch = corpus.batch(cfg, reused, rank(), ranks())
    return batch if reused == number else replace(batch, seeds=[(*seed, number) for seed in batch.seeds])


def _in_first_epoch(cfg: Config, corpus: Corpus, number: int) -> int:
    return number if isinstance(corpus, TaskCorpus) else number % _epoch(cfg, corpus)


def _epoch(cfg: Config, corpus: Corpus) -> int:
    """In steps."""
    return math.ceil(corpus.sequences(cfg.seq_len) / cfg.batch_size)


@contextmanager
def shortcuts(model: Objective, corpus: Corpus) -> Iterator[None]:
    """For the length of training, if the language model is frozen. Neither changes what a script has to call."""
    cfg, lm = model.cfg, model.lm
    patches: list[tuple[nn.Module, str, Callable[..., Any]]] = []
    if cfg.freeze and is_frozen(model):
        if not isinstance(corpus, TaskCorpus) and cfg.steps > _epoch(cfg, corpus):
            cache = StateCache(model)
            patches += [
                (lm, name, cache.around(getattr(lm, name))) for name in ("states", "trunk") if hasattr(lm, name)
            ]
        if (shortlist := shortlist_of(model)) is not None:
            losses = ("cross_entropy", "cross_entropy_and_kl")
            patches += [(lm.head, name, _over_shortlist(model, shortlist, name)) for name in losses]
    for module, name, method in patches:
        vars(module)[name] = method
    try:
        yield
    finally:
        for module, name, _ in patches:
            del vars(module)[name]


class StateCache:
    """What the backbone gave for each micro-batch of tokens, in the host's memory, up to --state-cache GB."""

    def __init__(self, model: Objective) -> None:
        self.model, self.room = model, model.cfg.state_cache * 1e9
        self.kept: dict[tuple[Any, ...], Any] = {}

    def around(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def remembered(tokens: Tensor, *others: Any, **options: Any) -> Any:
            if others or options or not self.model.training or not is_frozen(self.model):
                return method(tokens, *others, **options)
            key = (method, tokens.shape, tokens.cpu().numpy().tobytes())
            if key in self.kept:  # as copies, since a script may change them in place
                return tree_map(lambda x: x.to(tokens.device, copy=True), self.kept[key])
            states = method(tokens)
            had_room, self.room = self.room >= 0, self.room - sum(x.nbytes for x in tree_leaves(states))
            if self.room >= 0:
                self.kept[key] = tree_map(lambda x: x.to("cpu", copy=True), states)
            elif had_room:
                notice("--state-cache is full, so the other states are computed again in every epoch")
            return states

        return remembered


def _over_shortlist(model: Objective, shortlist: Tensor, name: str) -> Callable[..., Any]:
    """One of the head's losses, as if the vocabulary were the shortlist. A target outside it does not count."""
    head = model.lm.head
    whole, short = getattr(head, name), getattr(narrowed(head, shortlist), name)
    place = torch.full((len(head.weight),), -1, device=shortlist.device)
    place[shortlist] = torch.arange(len(shortlist), device=shortlist.device)

    def loss(h: Tensor, targets: Tensor, valid: Tensor, *others: Any, **options: Any) -> Any:
        if not model.training or head.weight.requires_grad:
            return whole(h, targets, valid, *others, **options)
        return short(h, place[targets].clamp(min=0), valid & (place[targets] >= 0), *others, **options)

    return loss
