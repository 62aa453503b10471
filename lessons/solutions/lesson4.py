"""Lesson 4's solutions."""

import torch.nn.functional as F
from torch import Tensor


def bag_loss(z: Tensor, upcoming: list[int]) -> Tensor:
    return F.softplus(z).sum() - z[list(set(upcoming))].sum()


def hand_over(c_hat: Tensor, k: int) -> Tensor:
    B, M, D = c_hat.shape
    result = c_hat.new_zeros(B, M * k, D)
    for t in range(k - 1, M * k):  # chunk 0 is complete at its own last position, k - 1
        complete = (t + 1) // k
        result[:, t] = c_hat[:, complete - 1]
    return result


def mixture(scores: Tensor, codebooks: Tensor) -> Tensor:
    weights = scores.softmax(-1)[..., None]  # (B, M, S, E, 1)
    segments = (weights * codebooks).sum(3)  # (B, M, S, C)
    return segments.flatten(2)
