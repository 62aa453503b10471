"""A quicker F.linear for decoding on x86 CPUs.

Checking four drafts should cost no more than one token does, since the time goes on reading the weights. But MKL's
product for a few rows can take twice as long as for one. oneDNN's does not, once it has a copy of the weights in its
own layout. `torch.backends.mkldnn.enabled = False` turns this off.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.weak import WeakIdKeyDictionary

LEAST_WEIGHTS = 2**18  # in a matrix; a smaller one stays in the cache, and a call to oneDNN would cost more
MOST_BYTES = 3e9  # of copies; any further matrices are left as they are
AVAILABLE = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


class Packed:
    """The copies, each made when first used. Weights must not change from the first `with` of it to the last."""

    current: ContextVar["Packed | None"] = ContextVar("packed", default=None)

    def __init__(self) -> None:
        self.copies, self.entered = WeakIdKeyDictionary(), list[Any]()

    @classmethod
    def shared(cls) -> "Packed":
        """The one that is in force, or else a new one."""
        return cls.current.get() or cls()

    def __enter__(self) -> Self:
        self.entered.append(self.current.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        self.current.reset(self.entered.pop())

    def linear(self, x: Tensor, weight: Tensor, *bias: Tensor | None) -> Tensor:
        if bias:
            return linear(x, weight, *bias)
        if not _suits(x, weight):
            return linear(x, weight)
        if (copy := self.copies.get(weight)) is None:
            if weight.nbytes + sum(original.nbytes for original in self.copies) > MOST_BYTES:
                return linear(x, weight)
            copy = self.copies[weight] = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 4)
        if x.dim() == 1:
            return self.linear(x[None], weight)[0]
        return torch.ops.mkldnn._linear_pointwise(x, copy, None, "none", [], "")


def _suits(x: Tensor, weight: Tensor) -> bool:
    plain = type(weight) is nn.Parameter and x.is_cpu and x.dtype == weight.dtype == torch.float32
    return plain and x.numel() > 0 and bool(torch.backends.mkldnn.enabled)


def when_decoding(function: Callable[..., Tensor], weight: Tensor) -> Callable[..., Tensor]:
    """A faster kernel for `function` if that is F.linear and a decoding pass is under way, and otherwise itself."""
    if weight.numel() < LEAST_WEIGHTS or not AVAILABLE or function is not linear or torch.compiler.is_compiling():
        return function
    packed = Packed.current.get()
    return packed.linear if packed and torch.is_inference_mode_enabled() else function
