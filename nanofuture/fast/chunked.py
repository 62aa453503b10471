"""Runs losses over the vocabulary without ever holding all the logits.

For one chunk of positions at a time: compute the logits, call each loss, let autograd differentiate it, carry that
gradient back to the states and the weight, and drop the logits. No loss is defined here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nanofuture.base.errors import UserError
from nanofuture.fast.gradients import Gradients, KnownGradients, gradients_of
from nanofuture.fast.products import product

# In logits. A chunk is what one matrix product makes, and a tile is the part of it that a loss gets at once.
CPU_TILE = 2**19  # a loss and its backward make many passes, so these should stay in the cache
GPU_TILE = 2**26  # autograd keeps several fp32 copies of a tile, unless the loss is compiled
GPU_CHUNK = 2**29  # fewer would leave a GPU waiting


@dataclass(eq=False)
class Logits:
    """Stands for head(h), (B, T, V)."""

    head: Callable[[Tensor], Tensor]
    h: Tensor


@dataclass(eq=False)
class Term:
    """Stands for (weights * per_row(*logits, *targets)).sum(), over all B T positions."""

    per_row: Callable[..., Tensor]
    weights: Tensor
    logits: Sequence[Logits]
    targets: Sequence[Tensor]


def precise(x: Tensor, copy: bool = False) -> Tensor:
    """In fp32 at least."""
    return x.to(torch.promote_types(x.dtype, torch.float32), copy=copy)


def weighted_sum(per_row: Callable[..., Tensor], logits: list[Tensor], copy: bool, *columns: Tensor) -> Tensor:
    """`columns` are the weights and the targets. `copy` protects the logits from a loss that works in place."""
    weights, *targets = columns
    losses, n = per_row(*[precise(z, copy) for z in logits], *targets), len(weights)
    if not isinstance(losses, Tensor) or losses.shape not in ((n,), (n, 1)):  # a mean would broadcast in silence
        found = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise UserError(
            f"{getattr(per_row, '__name__', 'the loss')} returned {found} for {n} positions' logits; "
            'it must return one loss for each: pass reduction="none", and sum over the vocabulary only'
        )
    return (weights * losses.reshape(n)).sum()


class Chunker:
    def __init__(self, rows: int | None, vocab_size: int, width: int) -> None:
        """`rows` is --logit-chunk."""
        self.rows, self.vocab_size, self.width = rows, vocab_size, width
        self.weighted_sum, self.compiled = weighted_sum, False

    def compile(self, **options: Any) -> None:
        self.weighted_sum, self.compiled = torch.compile(weighted_sum, **options), True

    def rows_at_once(self, device: torch.device) -> int:
        """--logit-chunk, or a power of two. Each chunk reads the whole weight, so wide ones want long chunks."""
        logits = GPU_CHUNK if device.type == "cuda" else 2**26 if self.width >= 512 else 2**25
        return self.rows or 2 ** (max(logits // self.vocab_size, 1).bit_length() - 1)

    def tiles(self, rows: int, device: torch.device) -> list[slice]:
        n = max((CPU_TILE if device.type == "cpu" else GPU_TILE) // self.vocab_size, 1)
        return _slices(rows, rows if self.compiled else n)  # the compiler fuses the passes instead

    def sums(self, terms: Sequence[Term]) -> list[Tensor]:
        """The value of each term, ready for `backward`."""
        sources = dict.fromkeys(source for term in terms for source in term.logits)
        if self.rows == 0:  # ordinary autograd, which keeps all logits until the backward
            whole = {source: source.head(source.h.flatten(0, 1)) for source in sources}
            return [weighted_sum(t.per_row, [whole[s] for s in t.logits], len(terms) > 1, *_columns(t)) for t in terms]

        device = terms[0].weights.device
        n = self.rows_at_once(device)
        products = {source: _Product(source.h, w) for source in sources if (w := _plain_weight(source)) is not None}
        if len(products) < len(sources):  # the head does more than multiply, so autograd goes through it too
            terms, products = [_with_its_heads(term) for term in terms], {}
            n = n if self.compiled or self.rows else max(n // 4, 1)

        totals = [_Total(term) for term in terms]
        for chunk in _slices(terms[0].weights.numel(), n):
            self._add_chunk(totals, products, chunk, device)
        return [total.result() for total in totals]

    def _add_chunk(
        self, totals: list["_Total"], products: dict[Logits, "_Product"], chunk: slice, device: torch.device
    ) -> None:
        z = {source: product.forward(chunk) for source, product in products.items()}  # each (n, V)
        dz: dict[tuple[_Total, Logits], Tensor] = {}
        n = chunk.stop - chunk.start
        tiles = self.tiles(n, device) if products else [slice(0, n)]
        spare = dict(z)  # a tile's gradient takes the place of its logits, once every term has read them
        for tile in tiles:
            rows = slice(chunk.start + tile.start, chunk.start + tile.stop)
            logits = {source: z[source][tile] for source in z}
            found = [self.differentiate(total, logits, rows, len(totals) > 1) for total in totals]
            for total, gradients in zip(totals, found):
                for source in list(gradients):
                    if len(tiles) == 1:
                        dz[total, source] = gradients.pop(source)
                        continue
                    if (total, source) not in dz:
                        dz[total, source] = spare.pop(source) if source in spare else torch.empty_like(z[source])
                    dz[total, source][tile] = gradients.pop(source)
        for (total, source), gradient in dz.items():
            products[source].backward(chunk, gradient, total.gradients)

    def differentiate(
        self, total: "_Total", logits: dict[Logits, Tensor], rows: slice, shared: bool
    ) -> dict[Logits, Tensor]:
        """Adds these rows to `total`, and returns the gradients of their logits. `shared`: other terms read those."""
        term, learning = total.term, torch.is_grad_enabled()
        leaves = [logits[source].detach().requires_grad_(learning) for source in term.logits]
        places = [rows if x.dim() > 1 else slice(None) for x in (term.weights, *term.targets)]
        parts = [x[place].detach().clone().requires_grad_(x.requires_grad) for x, place in zip(total.columns, places)]
        copy = shared or self.compiled  # the compiler's copies are free
        value = self.weighted_sum(term.per_row, leaves if copy else [*map(_Writable.apply, leaves)], copy, *parts)
        total.value = total.value + value.detach()
        found = gradients_of(value, [*leaves, *parts])
        for x, part, place in zip(total.columns, parts, places):
            if part in found:
                total.gradients[x][place] += found.pop(part)
        of_logits = {source: found.pop(leaf) for source, leaf in zip(term.logits, leaves) if leaf in found}
        for parameter, gradient in found.items():  # whatever else the loss reads
            total.gradients[parameter] += gradient
        return of_logits


class _Writable(torch.autograd.Function):
    """The same memory as a leaf, on which autograd would refuse to let a loss work in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return gradient


class _Total:
    """One term's value and gradients, over the rows so far."""

    def __init__(self, term: Term) -> None:
        self.term, self.columns = term, _columns(term)
        self.value, self.gradients = term.weights.new_zeros(()), Gradients()

    def result(self) -> Tensor:
        return KnownGradients.apply(self.value, list(self.gradients.values()), *self.gradients)


class _Product:
    """F.linear(h, weight), by chunks. Autograd would make a new (V, D) gradient for each; this adds to one."""

    def __init__(self, h: Tensor, weight: Tensor) -> None:
        device = h.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        self.h, self.weight = h.flatten(0, 1), weight
        self.x, self.W = self.h.detach().to(dtype), weight.detach().to(dtype)

    def forward(self, rows: slice) -> Tensor:
        return product(self.x[rows], self.W)

    def backward(self, rows: slice, dz: Tensor, gradients: Gradients) -> None:
        if self.h.requires_grad:
            gradients[self.h][rows] += product(dz, self.W.T)
        if not self.weight.requires_grad:
            return
        dW, x = gradients[self.weight], self.x[rows]  # a bf16 product is still summed in fp32
        if dW.dtype == dz.dtype:
            dW.addmm_(dz.T, x)
        elif dW.is_cuda:
            torch.addmm(dW, dz.T, x, out_dtype=dW.dtype, out=dW)
        else:
            dW += dz.T @ x


def _plain_weight(logits: Logits) -> Tensor | None:
    """If the head returns F.linear(h, weight), and does nothing else to h or to that result: the weight."""
    calls, h = [], logits.h[0, :0].detach()  # no rows, so it costs nothing

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **kwargs or {})
            calls.append((function, args, kwargs, result))
            return result

    with Watch():
        returned = logits.head(h)
    function, args, kwargs, result = calls.pop()
    plain = function is F.linear and len(args) == 2 and not kwargs and args[0] is h and result is returned
    return args[1] if plain and not any(x is h for _, earlier, _, _ in calls for x in earlier) else None


def _with_its_heads(term: Term) -> Term:
    """The same term, as a function of the states."""
    heads, loss = [source.head for source in term.logits], term.per_row

    def per_row(*inputs: Tensor) -> Tensor:
        logits = [precise(head(h)) for head, h in zip(heads, inputs)]
        return loss(*logits, *inputs[len(heads) :])

    return Term(per_row, term.weights, [], [*(source.h for source in term.logits), *term.targets])


def _columns(term: Term) -> list[Tensor]:
    """The weights and the targets, with one row for each position. A vector stays as it is."""
    return [x.flatten(0, 1) if x.dim() > 1 else x for x in (term.weights, *term.targets)]


def _slices(total: int, n: int) -> list[slice]:
    return [slice(start, min(start + n, total)) for start in range(0, total, n)]
