"""Takes a loss over a few positions at a time, so that all of its logits never exist at once.

Autograd would keep every chunk's logits until the backward. So each chunk's gradients are worked out straight away
and added up, and the loop's `loss.backward()` only passes those sums on. The result is the same; `--logit-chunk 0`
leaves all this out.
"""

import sys
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from nanofuture.config import Config


def chunk_size(cfg: Config, weight: Tensor, device: str | None = None) -> int:
    """In positions, for a head with this weight, (V, D): --logit-chunk, or what suits the device."""
    V, D = weight.shape
    if cfg.logit_chunk is not None:
        return cfg.logit_chunk or sys.maxsize
    if (device or weight.device.type) == "cuda":
        # Uncompiled, a loss keeps several fp32 copies of its logits; and --recompute means that memory is short.
        logits = 2**29 if cfg.compile and not cfg.recompute else 2**27
        return 2 ** (logits // V).bit_length() // 2
    return max(2**21 // V, D // 2)  # each chunk makes a (V, D) gradient too, so a smaller one would save little


def in_chunks(f: Callable[..., list[Tensor]], n: int, *inputs: Tensor) -> list[Tensor]:
    """Each scalar that f(*inputs) returns, summed over chunks of n positions.

    An input of shape (B, T, ...) reaches f as (n, ...), and a vector reaches it whole.
    """
    positions = inputs[0].size(0) * inputs[0].size(1)

    def chunk(x: Tensor, start: int) -> Tensor:
        return x.flatten(0, 1)[start : start + n] if x.dim() > 1 else x

    if positions <= n:
        return f(*[chunk(x, 0) for x in inputs])

    # Each chunk's backward must stop at these, or it would run through the whole model.
    copies = [x.detach().contiguous().requires_grad_(x.requires_grad) for x in inputs]
    original = dict(zip(copies, inputs))
    totals: dict[int, Tensor] = {}
    gradients: dict[int, dict[Tensor, Tensor]] = defaultdict(dict)
    for start in range(0, positions, n):
        for i, value in enumerate(f(*[chunk(x, start) for x in copies])):
            totals[i] = totals.get(i, 0) + value.detach()
            add_gradients(value, gradients[i])
        del value  # which frees this chunk's logits before the next are made
    return [with_gradients(totals[i], {original.get(x, x): g for x, g in gradients[i].items()}) for i in totals]


def add_gradients(value: Tensor, gradients: dict[Tensor, Tensor]) -> None:
    """Like value.backward(), but what would be added to each x.grad is added to gradients[x]."""
    leaves, seen, waiting = [], set(), [value.grad_fn]
    while waiting:  # follow autograd's graph back, since a loss may read parameters that it was not handed
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.append(node.variable)
    if not leaves:
        return
    with torch.autocast(value.device.type, enabled=False):  # a backward pass belongs outside autocast
        found = torch.autograd.grad(value, leaves, retain_graph=True, allow_unused=True)  # terms may share a graph
    for x, gradient in zip(leaves, found):
        if gradient is not None and x in gradients:
            gradients[x] += gradient
        elif gradient is not None:
            gradients[x] = gradient.clone()  # autograd may have given two leaves the same tensor


def with_gradients(value: Tensor, gradients: dict[Tensor, Tensor]) -> Tensor:
    """A scalar equal to `value`, whose backward gives each tensor x the gradient gradients[x], and carries on from x.

    It lets `forward` work out some gradients early, while the loop still calls `.backward()` once.
    """
    result = value.detach()
    for x, gradient in gradients.items():
        linear = (x * gradient).sum()  # its derivative with respect to x is that gradient
        result = result + (linear - linear.detach())  # adds zero
    return result
