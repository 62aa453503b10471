"""Mistakes in an edited script: each either works as meant, or gets a line that names it."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from nanofuture.base.errors import UserError
from nanofuture.batch import Batch
from nanofuture.config import Config
from nanofuture.data.corpus import Corpus
from nanofuture.objective import Objective
from nanofuture.train.freezing import freeze

SAMPLED_BATCHES = 32  # in which a loss must find a target
T = TypeVar("T")


def build(cls: Callable[[Any], T], cfg: Config) -> T:
    """cls(cfg), if that has what training needs."""
    model: Any = cls(cfg)
    name = type(model).__name__
    if not isinstance(getattr(model, "lm", None), nn.Module):
        has = ", ".join(f"self.{child}" for child, _ in model.named_children()) or "no module"
        raise UserError(
            f"{name} must keep its language model in self.lm, as in self.lm = nf.Transformer(cfg); it has {has}"
        )
    if type(model).forward.__qualname__ == "Objective.forward":
        raise UserError(f"{name} has no forward(self, batch); check that method's spelling and indentation")
    if cfg.freeze:
        freeze(model)
    return model


def check_targets(model: Objective, corpus: Corpus) -> None:
    """Refuse a loss that has no target, and would log 0. A trial of `forward` shows how far ahead each looks."""
    cfg, asked = model.cfg, set()

    class Watched(Batch):
        def valid(self, k: int | Tensor, prompt: bool = False) -> Tensor:
            if isinstance(k, int):
                asked.add((k, prompt))
            return super().valid(k, prompt)

    first = corpus.batch(cfg, 0)
    start = Watched(first.tokens[:1, :17], first.document[:1, :17], first.scored[:1, :17], first.seeds[:1])
    # This must leave no trace in the model. If so short a batch fails, training will show whether a real one does.
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    with torch.no_grad(), torch.random.fork_rng(devices=[]), suppress(Exception):
        copy.copy(model.eval()).forward(start)
    for buffer, before in buffers:
        buffer.detach().copy_(before)
    model.train()

    for k, prompt in sorted(asked):
        if not any(corpus.batch(cfg, step).valid(k, prompt).any() for step in range(SAMPLED_BATCHES)):
            where = f"the context, --seq-len {cfg.seq_len}" if k > cfg.seq_len else f"every example in {cfg.data}"
            raise UserError(f"a loss has no target: it needs the token {k} ahead, beyond {where}; look less far ahead")


def as_loss(result: Any) -> tuple[Tensor, dict[str, Tensor]]:
    """What `forward` returned, as a scalar loss and scalar terms. The terms may be left out, or be Python numbers."""
    pair: Any = (result, {}) if isinstance(result, Tensor) else result
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[1], Mapping)):
        parts = result if isinstance(result, tuple | list) else [result]
        found = ", ".join(type(part).__name__ for part in parts)
        raise UserError(f'forward must end in: return loss, {{"name": term, ...}}; it returned {found}')
    loss, terms = pair
    if not isinstance(loss, Tensor):
        raise UserError(f"forward returned a {type(loss).__name__} as its loss; backward needs a tensor, so no .item()")
    loss = _scalar("the loss", loss, loss)
    return loss, {name: _scalar(f"the term {name!r}", term, loss) for name, term in terms.items()}


def _scalar(what: str, value: Any, loss: Tensor) -> Tensor:
    if isinstance(value, Real):
        return loss.new_full((), float(value))
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
        raise UserError(f"{what} that forward returned {found}; reduce it to one number, as nf.masked_mean does")
    return (value.reshape(()) if value.dim() else value).to(loss.device)
