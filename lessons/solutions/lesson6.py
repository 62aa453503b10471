"""Lesson 6's solutions."""

import torch.nn.functional as F
from torch import Tensor


def product_codes(c: Tensor, codebooks: Tensor) -> Tensor:
    S, _, C = codebooks.shape
    segments = c.view(-1, S, 1, C)
    distances = (segments - codebooks).square().sum(-1)  # (n, S, E)
    return distances.argmin(-1)


def revive_loss(c: Tensor, codebook: Tensor) -> Tensor:
    distances = (codebook[:, None] - c).square().sum(-1)  # (E, n)
    nearest = c[distances.argmin(1)]  # (E, D)
    return F.mse_loss(codebook, nearest.detach())


def perplexity(codes: Tensor) -> float:
    p = codes.unique(return_counts=True)[1] / len(codes)
    return (-(p * p.log()).sum()).exp().item()
