"""Lesson 4's solutions."""

import torch
from torch import Tensor, nn


def window_mean(h: Tensor, k: int) -> Tensor:
    return torch.stack([h[:, max(t - k + 1, 0) : t + 1].mean(1) for t in range(h.size(1))], dim=1)


def reached(loss: Tensor, modules: dict[str, nn.Module]) -> set[str]:
    names = set()
    for name, module in modules.items():
        gradients = torch.autograd.grad(loss, list(module.parameters()), retain_graph=True, allow_unused=True)
        if any(gradient is not None for gradient in gradients):
            names.add(name)
    return names


def fraction_that_varies(latents: Tensor) -> float:
    centred = latents - latents.mean(0)  # (n, D)
    return (centred.square().sum() / latents.square().sum()).item()
