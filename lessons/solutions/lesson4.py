"""Lesson 4's solutions. `latent_loss` and `kl_loss` are lesson 3's."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor


def upper_loss(swa: Callable, upper_dynamics: Callable, h: Tensor, k: int) -> Tensor:
    u = swa(h)  # (B, T, D)
    u_hat = upper_dynamics(u[:, :-k])  # (B, T-k, D)
    target = u[:, k:].detach()  # it must not move towards its prediction, (B, T-k, D)
    return F.smooth_l1_loss(u_hat, target)


def combined_loss(swa: Callable, head: Callable, h: Tensor, tokens: Tensor) -> Tensor:
    sg_h = h.detach()  # the backbone has a next-token loss already
    u_tilde = swa(sg_h)  # (B, T, D)
    logits = head(sg_h, u_tilde)  # (B, T, V)
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
