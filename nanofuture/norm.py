"""RMSNorm: x / sqrt(mean(x^2) + eps) * weight."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPS = 1e-6


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if x.is_cpu and x.dtype == weight.dtype and not torch.compiler.is_compiling():
            return _OnCPU.apply(x, weight) if torch.is_grad_enabled() else (x * _scale(x)).mul_(weight)
        return F.rms_norm(x, weight.shape, weight.to(x.dtype), EPS)


def _scale(x: Tensor) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.full_like(length, EPS).addcmul_(length, length, value=1 / x.size(-1)).rsqrt_()


class _OnCPU(torch.autograd.Function):
    """torch has no fused RMSNorm on the CPU, so the backward borrows LayerNorm's: a few passes, not a dozen."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        scale = _scale(x)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        x, weight, scale = ctx.saved_tensors
        grad, mean = grad.contiguous(), torch.zeros_like(scale)
        dx, dweight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, mean, scale, weight, None, [True, True, False]
        )
        return dx.add_((grad @ weight)[..., None] * scale, alpha=1 / len(weight)), dweight  # undoes the centring
