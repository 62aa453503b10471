"""A quicker nn.Linear for x86 CPUs, through oneDNN. `torch.backends.mkldnn.enabled = False` turns it off.

torch multiplies fp32 matrices with Intel's MKL, which is slow in two cases. It leaves half of an AMD core with AVX-512
idle. And in decoding, checking four drafts should cost no more than one token does, since the time goes on reading the
weights, but MKL can take twice as long. oneDNN does not, once it has a packed copy of the weights in its own layout.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from nanofuture import Unembedding

AVAILABLE = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
LEAST_WORK = 2**22  # multiplications in a product; for fewer, a call to oneDNN costs more than it saves
LEAST_WEIGHTS = 2**18  # in a matrix that is packed; a smaller one stays in the cache
MOST_BYTES = 3e9  # of packed copies; any further matrices are left as they are
_copies: ContextVar[WeakIdKeyDictionary] = ContextVar("copies")  # from each weight to its packed copy


def accelerate(model: nn.Module) -> None:
    """Swaps the class of each plain linear layer. Its weights and hooks stay, and a subclass is left alone."""
    for module in model.modules():
        if AVAILABLE and type(module) is nn.Linear and module.bias is None:
            module.__class__ = Linear
        elif AVAILABLE and type(module) is Unembedding:
            module.__class__ = Head


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias  # each lookup shows in the time to decode a token
        if torch.compiler.is_compiling() or bias is not None or not _is_plain(x, weight):
            return F.linear(x, weight, bias)
        if torch.is_inference_mode_enabled() and (copy := _packed(weight)) is not None:
            return _product(x, copy) if x.dim() > 1 else _product(x[None], copy)[0]
        if x.numel() * len(weight) >= LEAST_WORK and x.dim() > 1 and min(weight.shape) >= 32 and onednn_is_faster():
            return _OneDNN.apply(x, weight)
        return F.linear(x, weight)


class Head(Unembedding, Linear):
    """`Unembedding.forward` still runs as it is written. Only the nn.Linear below it is swapped."""


def _is_plain(x: Tensor, weight: Tensor) -> bool:
    fp32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return fp32 and x.is_cpu and type(x) is Tensor and x.numel() > 0 and bool(torch.backends.mkldnn.enabled)


@functools.cache
def onednn_is_faster() -> bool:
    """With weights that are not packed. Without AVX-512 it is the slower."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    try:
        return "AMD" in torch.cpu.get_capabilities()["cpu_name"]
    except (AttributeError, KeyError):  # the name is new in torch; only speed is lost
        return False


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, with no gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


class _OneDNN(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)  # a term that detaches these logits must not pay for their backward
        ctx.save_for_backward(x, weight)
        return _product(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, Tensor | None]:  # type: ignore[override]
        if grad is None:
            return None, None
        x, weight = ctx.saved_tensors
        linear = F.linear if torch.is_grad_enabled() else _product  # a second derivative needs the graph
        dx = linear(grad, weight.T) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return dx, None
        x, grad = x.flatten(0, -2).T, grad.flatten(0, -2).T  # (inputs, rows) and (outputs, rows)
        if len(grad) <= len(x) or x.size(1) < len(x):  # the first argument gets copied, so choose the smaller copy
            return dx, linear(grad, x)
        return dx, linear(x, grad).T.contiguous()


@contextmanager
def packing(copies: WeakIdKeyDictionary | None = None) -> Iterator[WeakIdKeyDictionary]:
    """Weights get a packed copy when first used. They must not change for as long as these copies are in use."""
    token = _copies.set(_copies.get(WeakIdKeyDictionary()) if copies is None else copies)
    try:
        yield _copies.get()
    finally:
        _copies.reset(token)


def _packed(weight: Tensor) -> Tensor | None:
    copies = _copies.get(None)
    if copies is None or weight.numel() < LEAST_WEIGHTS or type(weight) is not nn.Parameter:
        return None
    copy = copies.get(weight)
    if copy is None and weight.nbytes + sum(original.nbytes for original in copies) <= MOST_BYTES:
        copy = copies[weight] = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 4)
    return copy
