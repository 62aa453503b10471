"""A quicker F.rms_norm for CPUs, where torch has no fused kernel for it.

It stands in for torch's function and not for the code that calls it, so whatever that code becomes still runs.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm


def quicker(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A faster kernel for `function` if that is F.rms_norm, and otherwise `function` itself."""
    return _rms_norm if function is rms_norm and not torch.compiler.is_compiling() else function


def _rms_norm(x: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    if weight is None or not eps or len(normalized_shape) > 1 or not x.is_cpu or x.dtype != weight.dtype:
        return rms_norm(x, normalized_shape, weight, eps)
    if x.numel() > 2**14 or not torch.is_inference_mode_enabled():
        return _OnCPU.apply(x, weight, eps)
    # In decoding, time goes on the number of calls. x / sqrt(mean(x^2) + eps) is sqrt(D) x / hypot(|x|, sqrt(D eps)).
    D = x.size(-1)
    floor, zero = _constants(D * eps, x.dtype)
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(floor)
    return torch.addcmul(zero, x / length, weight, value=D**0.5)


@functools.cache
def _constants(square: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return torch.tensor(square**0.5, dtype=dtype, device="cpu"), torch.zeros((), dtype=dtype, device="cpu")


class _OnCPU(torch.autograd.Function):
    """The backward borrows LayerNorm's: a few passes, not a dozen."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = torch.full_like(length, eps).addcmul_(length, length, value=1 / x.size(-1)).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        x, weight, scale = ctx.saved_tensors
        grad, mean = grad.contiguous(), torch.zeros_like(scale)
        dx, dweight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, mean, scale, weight, None, [True, True, False]
        )
        dx.add_((grad @ weight)[..., None] * scale, alpha=1 / len(weight))  # undoes LayerNorm's centring
        return dx, dweight, None
