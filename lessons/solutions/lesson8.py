"""Lesson 8's solutions."""

import statistics

import torch
import torch.nn.functional as F
from torch import Tensor


def unpaired_interval(ours: list[float], theirs: list[float]) -> tuple[float, float]:
    """The luck that both methods share, which pairing cancels, now counts as noise."""
    difference = statistics.mean(ours) - statistics.mean(theirs)
    error = ((statistics.variance(ours) + statistics.variance(theirs)) / len(ours)) ** 0.5
    return difference - 2.306 * error, difference + 2.306 * error


def last_seen_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    x, y = tokens[:, :-1], tokens[:, 1:]  # each (B, T)
    J = logits.size(-1) - 1
    t = torch.arange(x.size(1), device=x.device)  # (T,)
    target = torch.full_like(x, J)  # (B, T)
    for j in reversed(range(J)):  # the nearest comes last, so it stands
        matches = (x.roll(j, dims=1) == y) & (t >= j)  # the second test hides what wrapped round, (B, T)
        target[matches] = j
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())
