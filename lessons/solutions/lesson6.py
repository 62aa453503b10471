"""Lesson 6's solutions."""

import torch
import torch.nn.functional as F
from torch import Tensor


def vq_loss(c: Tensor, codebook: Tensor) -> Tensor:
    concepts = c.detach().flatten(0, 1)  # this loss moves the codebook alone, (B M, D)
    codes = torch.cdist(concepts, codebook).argmin(1)  # (B M,)
    nearest = F.embedding(codes, codebook)  # (B M, D)
    return F.mse_loss(nearest, concepts)


def revive_loss(c: Tensor, codebook: Tensor) -> Tensor:
    concepts = c.detach().flatten(0, 1)  # so does this one, (B M, D)
    nearest = torch.cdist(codebook, concepts).argmin(1)  # (E,)
    return F.mse_loss(codebook, concepts[nearest])


def ncp_loss(c_hat: Tensor, c: Tensor) -> Tensor:
    target = c[:, 1:].detach()  # or the encoder could make all concepts equal, (B, M-1, D)
    return F.mse_loss(c_hat[:, :-1], target)
