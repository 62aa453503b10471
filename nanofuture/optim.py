"""AdamW, Muon and the learning-rate schedule."""

from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from nanofuture.config import Config
from nanofuture.losses import Unembedding
from nanofuture.objective import Objective

BETAS = (0.9, 0.95)
MOMENTUM = 0.95


def schedule(cfg: Config, step: int) -> float:
    """The share of the peak rate at step 0, 1, ...: a linear rise, a plateau, a linear fall."""
    return min(1.0, (step + 1) / max(cfg.warmup * cfg.steps, 1), (cfg.steps - step) / max(cfg.decay * cfg.steps, 1))


def orthogonalise(G: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which push the singular values of each matrix in (n, rows, cols) towards 1."""
    a, b, c = 3.4445, -4.7750, 2.0315
    X = G.mT if G.size(1) > G.size(2) else G
    X = X / X.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        A = X @ X.mT
        X = torch.baddbmm(X, torch.baddbmm(A, A, A, beta=b, alpha=c), X, beta=a)
    return X.mT if G.size(1) > G.size(2) else X


class Optimizer:
    """Fused AdamW; with --optimizer muon, the linear layers take Moonlight's Muon instead.

    Not a torch.optim.Optimizer: building one imports the compiler, which doubles a small run's start-up.
    """

    def __init__(self, model: Objective) -> None:
        self.cfg = cfg = model.cfg
        matrices = {m.weight for m in model.modules() if isinstance(m, nn.Linear)}
        decayed = matrices | {m.weight for m in model.modules() if isinstance(m, nn.Embedding | Unembedding)}
        backbone = set(model.lm.parameters())
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.state: dict[str, dict[str, Tensor]] = {}
        self.groups: dict[tuple[float, float, torch.Size | None], list[str]] = defaultdict(list)
        for name, p in self.parameters.items():
            muon = cfg.optimizer == "muon" and p in matrices
            lr = cfg.lr if p in backbone or model.aux_lr is None else model.aux_lr
            # Muon stacks the matrices of one shape.
            self.groups[lr, cfg.weight_decay * (p in decayed), p.shape if muon else None].append(name)
            self.state[name] = {"mean": torch.zeros_like(p)}
            if not muon:
                self.state[name] |= {"square": torch.zeros_like(p), "steps": p.new_zeros((), dtype=torch.float32)}

    @torch.no_grad()
    def step(self, share: float) -> None:
        """Apply the gradients at `share` of the peak rates, and drop them."""
        for (lr, decay, shape), group in self.groups.items():
            names = [name for name in group if self.parameters[name].grad is not None]
            if not names:
                continue
            params: list[Tensor] = [self.parameters[name] for name in names]
            grads = [p.grad for p in params if p.grad is not None]
            state = {key: [self.state[name][key] for name in names] for key in self.state[names[0]]}
            if shape is None:
                adamw(
                    params, grads, state["mean"], state["square"], [], state["steps"], fused=True, amsgrad=False,
                    beta1=BETAS[0], beta2=BETAS[1], lr=lr * share, weight_decay=decay, eps=1e-8, maximize=False,
                )  # fmt: skip
            else:
                self._muon(params, grads, state["mean"], lr * share, decay)
            for p in params:
                p.grad = None

    def _muon(self, params: list[Tensor], grads: list[Tensor], means: list[Tensor], lr: float, decay: float) -> None:
        torch._foreach_lerp_(means, grads, 1 - MOMENTUM)
        torch._foreach_lerp_(grads, means, MOMENTUM)  # Nesterov
        # bf16 only where the run already relies on it: on most CPUs it is far slower than fp32.
        G = torch.stack([g.bfloat16() for g in grads] if self.cfg.dtype == "bfloat16" else grads)
        scale = 0.2 * max(G.shape[1:]) ** 0.5  # the size of an AdamW update, so that one --lr serves both
        for p, update in zip(params, orthogonalise(G)):
            p.mul_(1 - lr * decay).add_(update, alpha=-lr * scale)

    def load(self, saved: dict[str, dict[str, Tensor]]) -> None:
        for name, state in self.state.items():
            for key, tensor in state.items():
                tensor.copy_(saved[name][key])
