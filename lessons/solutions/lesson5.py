"""Lesson 5's solutions."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor


def bag_loss(y: Tensor, upcoming: list[int]) -> Tensor:
    return F.softplus(y).sum() - y[list(set(upcoming))].sum()


def best_bias(bags: Tensor) -> Tensor:
    p = bags.mean(0)  # how often each token is in a bag, (V,)
    return (p / (1 - p)).log()


def summary_targets(teacher: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
    states = teacher(tokens.flip(1)).flip(1)  # position t has read from the end down to x_t
    return states[:, 2:]
