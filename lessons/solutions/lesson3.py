"""Lesson 3's solutions."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor


def latent_loss(dynamics: Callable, h: Tensor, e: Tensor) -> Tensor:
    h_hat = dynamics(h[:, :-1], e[:, 1:])  # (B, T-1, D)
    target = h[:, 1:].detach()  # it must not move towards its prediction, (B, T-1, D)
    return F.smooth_l1_loss(h_hat, target)


def rollout_loss(dynamics: Callable, h: Tensor, e: Tensor, d: int) -> Tensor:
    h_hat = h
    total = h.new_zeros(())
    for i in range(1, d + 1):
        h_hat = dynamics(h_hat[:, :-1], e[:, i:])  # each step loses the last position, (B, T-i, D)
        target = h[:, i:].detach()  # (B, T-i, D)
        total = total + F.smooth_l1_loss(h_hat, target)
    return total / d


def kl_loss(h_hat: Tensor, h: Tensor, W: Tensor) -> Tensor:
    sg_W = W.detach()  # or the head could shrink until p and q are both uniform
    log_p = (h.detach() @ sg_W.T).log_softmax(-1)  # the true state must not move either, (B, T, V)
    log_q = (h_hat @ sg_W.T).log_softmax(-1)  # (B, T, V)
    kl = (log_p.exp() * (log_p - log_q)).sum(-1)  # (B, T)
    return kl.mean()
