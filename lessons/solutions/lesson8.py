"""Lesson 8's solutions."""

import statistics

import torch

import nanofuture as nf


def unpaired_interval(ours: list[float], theirs: list[float]) -> tuple[float, float]:
    """It spans zero: the luck that both methods share, which pairing cancels, now hides the difference."""
    difference = statistics.mean(ours) - statistics.mean(theirs)
    error = ((statistics.variance(ours) + statistics.variance(theirs)) / len(ours)) ** 0.5
    return difference - 2.306 * error, difference + 2.306 * error


def equal_steps(baseline: dict, row: dict) -> int:
    one_step = row["flops"] / row["steps"]
    return round(baseline["flops"] / one_step)


def last_seen(batch: nf.Batch, farthest: int) -> torch.Tensor:
    x, y = batch.inputs, batch.ahead(1)  # (B, T)
    t = torch.arange(x.size(1), device=x.device)
    found = torch.full_like(x, farthest)
    for j in reversed(range(farthest)):  # the nearest comes last, so it stands
        matches = (nf.shift(x, -j) == y) & (t >= j)  # the second test hides what wrapped round
        found[matches] = j
    return found
