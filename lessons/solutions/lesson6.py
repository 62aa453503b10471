"""Lesson 6's solutions."""

import torch.nn.functional as F
from torch import Tensor


def product_codes(c: Tensor, codebooks: Tensor) -> Tensor:
    S, _, C = codebooks.shape
    segments = c.view(-1, S, 1, C)
    distances = (segments - codebooks).square().sum(-1)  # (n, S, E)
    return distances.argmin(-1)


def concept_loss(c_hat: Tensor, c: Tensor, document: Tensor) -> Tensor:
    counts = document[:-1] == document[1:]  # (M-1,)
    return F.mse_loss(c_hat[:-1][counts], c[1:][counts].detach())


def perplexity(codes: Tensor) -> float:
    p = codes.unique(return_counts=True)[1] / len(codes)
    return (-(p * p.log()).sum()).exp().item()
