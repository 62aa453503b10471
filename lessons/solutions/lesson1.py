"""Lesson 1's solutions."""

import math

import torch.nn.functional as F
from torch import Tensor


def ntp_loss(logits: Tensor, tokens: Tensor, n: int) -> Tensor:
    scored = logits[:, -n:]  # (B, n, V)
    targets = tokens[:, -n:]  # there is one more token than there are positions, so these are x_{t+1}, (B, n)
    return F.cross_entropy(scored.flatten(0, 1), targets.flatten())


def shortcut_loss(arms: int, nodes: int) -> float:
    """One guess among the arms, spread over the answer's tokens. The longer the path, the better that looks."""
    return math.log(arms) / (nodes + 1)
