"""Gradients that are worked out during the forward pass, and handed to autograd in the backward."""

from typing import Any

import torch
from torch import Tensor


class Gradients(dict[Tensor, Tensor]):
    """For each tensor, a running sum that starts at zero."""

    def __missing__(self, x: Tensor) -> Tensor:
        self[x] = torch.zeros_like(x)
        return self[x]


def gradients_of(value: Tensor, inputs: list[Tensor]) -> dict[Tensor, Tensor]:
    """What `value.backward()` would give to each leaf: those of `inputs`, and any other that it was made from."""
    leaves, seen, waiting = [], set(), [value.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        waiting += [following for following, _ in node.next_functions]
    if not leaves:
        return {}
    shared = not set(leaves) <= set(inputs)  # another leaf may be reached through a graph that is needed again
    with torch.autocast(value.device.type, enabled=False):
        found = torch.autograd.grad(value, leaves, retain_graph=shared, allow_unused=True)
    return {leaf: gradient for leaf, gradient in zip(leaves, found) if gradient is not None}


class KnownGradients(torch.autograd.Function):
    """apply(value, gradients, *inputs). The gradients are handed over: backward overwrites them."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        # In place, unless retain_graph may ask again: a copy of the unembedding's gradient would be the peak.
        times = torch.mul if _graph_is_kept() else Tensor.mul_
        return None, None, *(times(gradient, scale) for gradient in ctx.saved_tensors)


def _graph_is_kept() -> bool:
    try:
        return torch._C._autograd._get_current_graph_task_keep_graph()
    except AttributeError:  # the name is private to torch; without it, a copy is always right
        return True
