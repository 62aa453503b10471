"""Lesson 5's solutions."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def bags(tokens: Tensor, tau: int, V: int) -> Tensor:
    one_hot = F.one_hot(tokens, V).float()  # (B, T+1, V)
    each = [one_hot[:, t + 2 : t + tau + 1].amax(1) for t in range(tokens.size(1) - 2)]  # each (B, V)
    return torch.stack(each, dim=1)  # (B, T-1, V)


def bow_loss(y: Tensor, a: Tensor) -> Tensor:
    errors = F.binary_cross_entropy_with_logits(y, a, reduction="none")  # (B, T, V)
    return errors.sum(-1).mean()


def revlm_loss(A: Tensor, teacher: Callable, tokens: Tensor) -> Tensor:
    states = teacher(tokens.flip(1)).flip(1)  # position t has read from the end down to x_t, (B, T+1, D)
    target = states[:, 2:].detach()  # the teacher is frozen, (B, T-1, D)
    return F.mse_loss(A[:, :-1], target)
