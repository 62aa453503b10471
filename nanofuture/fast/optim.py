"""Quicker forms of two functions in optim.py. Each is compared with that function, and used only if they agree.

They are PyTorch's fused AdamW, for large tensors, and Newton-Schulz with fewer FLOPs, for oblong matrices.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

LEAST_SIZE = 2**18  # on a CPU, a tensor with fewer weights stays in the cache, and gains little
State = dict[str, Tensor]
Orthogonalise = Callable[[Tensor], Tensor]


def worth_fusing(p: Tensor) -> bool:
    return not p.is_cpu or p.numel() >= LEAST_SIZE


def fused_adamw(params: list[Any], states: list[State], lr: float, decay: float, betas: tuple[float, float]) -> None:
    """Building a torch.optim.Optimizer would import the compiler, which doubles a small run's start-up."""
    means, squares, steps = ([state[key] for state in states] for key in ("mean", "square", "steps"))
    adamw(
        params, [p.grad for p in params], means, squares, [], steps, fused=True, amsgrad=False,
        beta1=betas[0], beta2=betas[1], lr=lr, weight_decay=decay, eps=1e-8, maximize=False,
    )  # fmt: skip


@torch.no_grad()
def is_adamw(step: Callable[[Tensor, State, float, float], None], state: State, betas: tuple[float, float]) -> bool:
    """Whether step(p, state, lr, decay) does what `fused_adamw` does. `state` is a real parameter's, for its keys.

    They are compared on vectors and matrices, early and late in a run, with gradients of every size.
    """
    if state.keys() != {"mean", "square", "steps"}:
        return False
    if _only_estimating():
        return True
    random = torch.Generator().manual_seed(0)
    for shape, done in itertools.product([(64,), (8, 8)], [0, 50, 10**3, 10**6]):
        start = torch.randn(shape, generator=random) * torch.logspace(-3, 1, 64).view(shape)
        gradients = torch.randn(3, *shape, generator=random) * torch.logspace(4, -12, 64).view(shape)
        results = []
        for fused in (False, True):
            p = start.clone()
            trial = {"mean": torch.zeros(shape), "square": torch.zeros(shape), "steps": torch.tensor(float(done))}
            for gradient, lr in zip(gradients, [0.5, 1e-3, 0.1]):
                p.grad = gradient.clone()
                if fused:
                    fused_adamw([p], [trial], lr, 0.3, betas)
                else:
                    step(p, trial, lr, 0.3)
            results.append(p)
        if not torch.allclose(results[0], results[1], rtol=1e-5, atol=1e-5):
            return False
    return True


def quickest_form(orthogonalise: Orthogonalise, abc: tuple[float, ...]) -> Orthogonalise:
    """`orthogonalise`, with a shortcut for oblong matrices if it is five Newton-Schulz steps with these a, b, c."""

    def with_shortcut(G: Tensor) -> Tensor:
        if max(G.shape[1:]) < 2 * min(G.shape[1:]) or torch.is_autocast_enabled(G.device.type):  # bf16 is too coarse
            return orthogonalise(G)
        tall = G.size(1) > G.size(2)
        X = (G.mT if tall else G) / G.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
        X = _on_the_square(X, 2, *abc)  # in two goes: over five steps, rounding errors in X X^T would grow large
        X = _on_the_square(X, 3, *abc)
        return X.mT if tall else X

    if _only_estimating() or len(abc) != 3:
        return orthogonalise
    sizes = torch.logspace(-12, 4, 5, dtype=torch.float64)[:, None, None]
    wide = torch.randn(5, 6, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * sizes
    equal = all(torch.allclose(orthogonalise(G.clone()).double(), with_shortcut(G), 0, 1e-9) for G in (wide, wide.mT))
    return with_shortcut if equal else orthogonalise


def _on_the_square(X: Tensor, steps: int, a: float, b: float, c: float) -> Tensor:
    """A step is X <- Z X, where Z = a + b A + c A^2 and A = X X^T. So A <- Z A Z, and a wide X can wait for the end."""
    A, factors = X @ X.mT, []
    for step in range(steps):
        Z = torch.baddbmm(A, A, A, beta=b, alpha=c)
        Z.diagonal(dim1=1, dim2=2).add_(a)
        factors.append(Z)
        if step < steps - 1:
            A = Z @ A @ Z
    return functools.reduce(torch.matmul, reversed(factors)) @ X


def _only_estimating() -> bool:
    """A memory estimate runs on fake tensors, which have no values to compare."""
    return type(torch.zeros(())) is not Tensor
