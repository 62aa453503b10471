"""Lesson 3's solutions."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def rollout_loss(dynamics: nn.Module, h: Tensor, e: Tensor, d: int) -> Tensor:
    h_hat, losses = h, []
    for i in range(1, d + 1):
        h_hat = dynamics(h_hat[:, :-1], e[:, i:])  # each step loses the last position, (B, T-i, D)
        losses.append(F.smooth_l1_loss(h_hat, h[:, i:].detach()))
    return torch.stack(losses).mean()


def kl(h: Tensor, h_hat: Tensor, W: Tensor) -> Tensor:
    log_p = (h @ W.T).log_softmax(-1).detach()  # (n, V)
    log_q = (h_hat @ W.detach().T).log_softmax(-1)  # (n, V)
    return (log_p.exp() * (log_p - log_q)).sum(-1).mean()


def inverse(table: Tensor, g: int) -> int:
    identity = table[g].tolist().index(g)  # the one element that leaves g as it is
    return table[g].tolist().index(identity)
