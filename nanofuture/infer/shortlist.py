"""The commonest tokens, over which a drafter for a frozen model trains and guesses. Verification reads all tokens."""

import copy

import torch
from torch import Tensor, nn

from nanofuture import Objective, Unembedding


def shortlist_of(model: Objective) -> Tensor | None:
    """Their ids, if the run has one: see --draft-vocab."""
    return getattr(model, "shortlist", None) if model.cfg.freeze else None


@torch.no_grad()
def narrowed(head: Unembedding, ids: Tensor) -> Unembedding:
    """A copy of the head that has logits for these ids only."""
    V = len(head.weight)
    cut = {id(p): nn.Parameter(p[ids], requires_grad=False) for p in head.parameters() if p.shape[:1] == (V,)}
    return copy.deepcopy(head, cut | {id(head.cfg): head.cfg})  # which takes these for the copies of what they replace
