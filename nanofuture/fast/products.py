"""A quicker nn.Linear for AMD's CPUs that have AVX-512.

torch multiplies fp32 matrices with Intel's MKL, which leaves half of such a core idle. oneDNN, which torch also
carries, does not; without AVX-512 it is the slower. `torch.backends.mkldnn.enabled = False` turns this off.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanofuture.fast.packed import LEAST_WEIGHTS, when_decoding

LEAST_WORK = 2**22  # multiplications in a product; for fewer, a call to oneDNN costs more than it saves


@functools.cache
def onednn_is_faster() -> bool:
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    try:
        return "AMD" in torch.cpu.get_capabilities()["cpu_name"] and bool(torch.ops.mkldnn._linear_pointwise)
    except (AttributeError, KeyError):  # the first name is new in torch and the second private; only speed is lost
        return False


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    """For x @ weight.T."""
    if x.numel() * weight.size(0) < LEAST_WORK or torch.compiler.is_compiling() or not x.is_cpu or x.dim() < 2:
        return False
    plain = type(x) is Tensor and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain and min(weight.shape) >= 32 and bool(torch.backends.mkldnn.enabled) and onednn_is_faster()


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, with no gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def product(x: Tensor, weight: Tensor) -> Tensor:
    """The same for a large weight, by whichever library is quicker."""
    large = weight.numel() >= LEAST_WEIGHTS
    return onednn_linear(x, weight) if large and suits_onednn(x, weight) else x @ weight.T


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias  # each lookup shows in the time to decode a token
        if bias is not None:
            return F.linear(x, weight, bias)
        linear = when_decoding(F.linear, weight)
        if linear is F.linear and suits_onednn(x, weight):
            return _OneDNN.apply(x, weight)
        return linear(x, weight)


class _OneDNN(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn_linear(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        linear = F.linear if torch.is_grad_enabled() else onednn_linear  # a second derivative needs the graph
        dx = linear(grad, weight.T) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return dx, None
        x, grad = x.flatten(0, -2).T, grad.flatten(0, -2).T  # (inputs, rows) and (outputs, rows)
        if len(grad) <= len(x):  # the first argument gets copied, so let that be the smaller
            return dx, linear(grad, x)
        return dx, linear(x, grad).T.contiguous()
