"""Lesson 3's solutions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nextlat import NextLat


def spread(latents: Tensor) -> float:
    centred = latents - latents.mean(0)  # (n, D)
    return (centred.square().sum() / latents.square().sum()).item()


def rollout_loss(model: NextLat, tokens: Tensor, d: int) -> Tensor:
    h = model.lm.states(tokens)["h"]  # (B, T, D)
    e = model.lm.embed(tokens)  # (B, T, D)
    h_hat, losses = h, []
    for i in range(1, d + 1):
        h_hat = model.dynamics(h_hat[:, :-1], e[:, i:])  # each step loses the last position, (B, T-i, D)
        losses.append(F.smooth_l1_loss(h_hat, h[:, i:].detach()))
    return torch.stack(losses).mean()


def kl(h: Tensor, h_hat: Tensor, W: Tensor) -> Tensor:
    log_p = (h @ W.T).log_softmax(-1).detach()  # (n, V)
    log_q = (h_hat @ W.detach().T).log_softmax(-1)  # (n, V)
    return (log_p.exp() * (log_p - log_q)).sum(-1).mean()
