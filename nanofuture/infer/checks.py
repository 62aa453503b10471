"""Two things that an edit to the model can break with no error: its causality, and its cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from nanofuture.base.console import notice
from nanofuture.fast.compiling import exactly
from nanofuture.flags import UserError
from nanofuture.model import Cache, LanguageModel, States
from nanofuture.objective import Objective

TOKENS = 16
CUTS = (7, 9, 11, 15)  # whatever the size of a chunk, one of these lies inside one, and for most sizes at its end
# Of the states' size. A full pass rounds alike whatever its tokens, but a cached one multiplies other shapes.
LEAK, CACHE_ERROR = 1e-4, 1e-3
_cache_faults: WeakKeyDictionary[Objective, dict[tuple[type, bool], bool]] = WeakKeyDictionary()


@contextmanager
def _on_trial(model: Objective, lm: LanguageModel, sequences: int) -> Iterator[Tensor]:
    """Gives random tokens. Meanwhile weights that start at zero are noise, or they would hide what lies behind them."""
    random = torch.Generator().manual_seed(0)
    with exactly(model):
        zeroed = [(p, p.data) for p in lm.parameters() if p.count_nonzero() < 0.99 * p.numel()]
        try:
            for p, weights in zeroed:
                p.data = weights + 0.1 * torch.randn(p.shape, generator=random).to(p) * (weights == 0)
            shape = sequences, min(TOKENS, model.cfg.seq_len)
            yield torch.randint(model.cfg.vocab_size, shape, generator=random).to(model.device)
        finally:
            for p, weights in zeroed:
                p.data = weights


def _distance(ours: Tensor, theirs: Tensor) -> float:
    """The largest at any position, relative to that state's length."""
    return ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-12)).max().item()


def check_causality(model: Objective, head: str = "ntp") -> None:
    """Changing the tokens from some position on must leave the states before it as they were."""
    if not model.left_to_right:
        return
    lm, T = model.language_model(head), model.cfg.seq_len
    cuts = torch.tensor(CUTS if T >= TOKENS else range(1, T))
    with _on_trial(model, lm, len(cuts)) as tokens:
        earlier = (torch.arange(tokens.size(1)) < cuts[:, None]).to(tokens.device)  # (sequences, T)
        changed = torch.where(earlier, tokens, (tokens + 1) % model.cfg.vocab_size)
        before, after = (lm.states(x)[lm.reads][earlier] for x in (tokens, changed))
    if _distance(after, before) > LEAK:
        raise UserError(
            f"{type(model).__name__}'s language model sees the future: a state changes when only later tokens do, so "
            "its loss would mean nothing. Whatever mixes positions must read only this one and earlier ones"
        )


def for_decoding(model: Objective, lm: LanguageModel, takes_back: bool = False) -> LanguageModel:
    """`lm`, or a stand-in with no cache if its own is wrong. Drafting `takes_back` rejected tokens."""
    head, faults = type(lm), _cache_faults.setdefault(model, {})
    if (head, takes_back) not in faults:
        fault = faults.get((head, False)) or _cache_is_wrong(model, lm, takes_back)
        if fault and not any(faults.values()):
            when = ", at least after a rejected draft" if takes_back else ""
            notice(f"this model's cached decoding differs from its full pass{when}, so it decodes without the cache")
        faults[head, takes_back] = fault
    return Uncached(lm) if faults[head, takes_back] else lm


def _cache_is_wrong(model: Objective, lm: LanguageModel, takes_back: bool) -> bool:
    with _on_trial(model, lm, 1) as tokens:
        T = tokens.size(1)
        cache, parts = Cache(T), list[Tensor]()
        try:
            for part in filter(Tensor.numel, tokens.tensor_split([T // 3, T // 3 + 1], dim=1)):  # the second is 1 token
                if takes_back and parts:
                    lm.states((part + 1) % model.cfg.vocab_size, cache)  # its length is not advanced
                parts.append(lm.states(part, cache)[lm.reads])
                cache.length += part.size(1)
        except RuntimeError:  # such as an edit that needs several positions at once
            return True
        return _distance(torch.cat(parts, dim=1), lm.states(tokens)[lm.reads]) > CACHE_ERROR


class Uncached(LanguageModel):
    """Caches only the tokens, and reads them all again in every pass."""

    def __init__(self, lm: Any) -> None:
        super().__init__()
        self.lm, self.head, self.reads = lm, lm.head, lm.reads

    def states(self, tokens: Tensor, cache: Cache | None = None) -> States:
        so_far = cache.extend("tokens", tokens[..., None])[..., 0] if cache else tokens  # (B, all positions)
        return {name: x[:, -tokens.size(1) :] for name, x in self.lm.states(so_far).items()}
