"""NextLat: next-latent prediction (arXiv 2511.05963).

A transformer can always look back at earlier tokens, so nothing makes its state h_t sum up the past. NextLat adds that
pressure. A small dynamics model must predict the next state from just the present state and the next token, which can
work only if h_t holds all of the past that matters to the future. Afterwards the dynamics model is dropped, or used to
guess several tokens ahead.

    h^_t     = h_t
    h^_{t+i} = h^_{t+i-1} + f(h^_{t+i-1}, e_{t+i})   for i = 1 ... d: the rollout

    ntp    = E_t[ -log p(x_{t+1} | h_t) ]                                     (A)
    latent = E_t[ 1/d sum_i SmoothL1(sg[h_{t+i}], h^_{t+i}) ]                 (B)
    kl     = E_t[ 1/d sum_i KL( p_sg(. | sg[h_{t+i}]) || p_sg(. | h^_{t+i}) ) ]  (C)
    loss   = ntp + 10 latent + 0.1 kl                                         at D = 1,536; see scale_to_width

    x_t, e_t  the token at position t, and its embedding
    h_t       the backbone's state, or "latent", after reading x_t: the output of its final norm
    h^        a predicted state; `h_hat` in the code
    f, d      the dynamics model, and the number of steps that it is rolled out
    p         the head's distribution over the next token; in p_sg the head's weights get no gradient
    sg[ ]     stop-gradient: .detach()
    SmoothL1  half the squared error near zero, the absolute error beyond 1; averaged over channels
    KL        Kullback-Leibler divergence: how far the second distribution is from the first
    E_t       the mean over positions
    B, T, D   sequences in a batch, positions in one, and the model's width; V is the vocabulary's size

The labels (A) to (C) and the defaults are HiLP's (arXiv 2608.05806), so hilp.py differs only by its upper level.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import nanofuture as nf


@dataclass
class Config(nf.Config):
    horizon: int = nf.flag(1, "d, the depth of the rollout", least=1)
    combine: Literal["glu_cross", "concat", "mlp"] = nf.flag("glu_cross", "how f reads h and e; mlp is the original")
    multiplier: int = nf.flag(
        2, "m: f's SwiGLU is m times as wide as its input", least=1, needs={"combine": ["glu_cross", "concat"]}
    )
    latent_lr: float = nf.flag(None, "peak learning rate of f; unset: 1e-3 sqrt(1536 / D)")
    ntp_weight: float = nf.flag(1.0, "weight of the next-token loss")
    latent_weight: float = nf.flag(None, "weight of the SmoothL1 between predicted and true states; unset: 10 D / 1536")
    kl_weight: float = nf.flag(0.1, "weight of the KL between their next-token distributions")

    def __post_init__(self) -> None:
        super().__post_init__()
        scale_to_width(self)

    @classmethod
    def task_defaults(cls, task: nf.Task, size: str | None) -> dict[str, Any]:
        return tuned_for(task, size)  # see the end of this file

    @classmethod
    def pretrained_defaults(cls, frozen: bool) -> dict[str, Any]:
        return AS_A_DRAFTER if frozen else FINE_TUNING  # see the end of this file


def scale_to_width(cfg: Config) -> None:
    """Sets the loss weights and the learning rate that were left unset. At 1,536 channels they are HiLP's."""
    fraction = cfg.width / 1536
    if cfg.latent_weight is None:  # SmoothL1 is a mean over channels: the fewer, the harder it pulls on each
        cfg.latent_weight = 10 * fraction
    if cfg.latent_lr is None:  # a narrow layer's weights are larger, by 1 / sqrt(fraction)
        cfg.latent_lr = 1e-3 / fraction**0.5


class GluCross(nn.Module):
    """Joins two vectors as a gated linear unit (GLU) does: the second decides how much of each channel passes."""

    def __init__(self, D: int) -> None:
        super().__init__()
        self.W_h = nf.linear(D, D, std=D**-0.5)
        self.W_e = nf.linear(D, D, std=D**-0.5)

    def forward(self, h: Tensor, e: Tensor) -> Tensor:
        return self.W_h(h) * self.W_e(e).sigmoid()  # (B, T, D)


class Concat(nn.Module):
    """Joins two vectors by putting them side by side."""

    def forward(self, h: Tensor, e: Tensor) -> Tensor:
        return torch.cat([h, e], dim=-1)  # (B, T, 2D)


class Dynamics(nn.Module):
    """One step of the rollout, h + f(h, e), with f as HiLP builds it: combine the two inputs, then a gated MLP."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        D = cfg.width
        self.h_norm = nf.RMSNorm(D)
        self.e_norm = nf.RMSNorm(D)
        self.combine: nn.Module
        if cfg.combine == "glu_cross":
            self.combine, width = GluCross(D), D
        else:
            self.combine, width = Concat(), 2 * D
        self.mlp = nf.SwiGLU(width, cfg.multiplier * width, D)

    def forward(self, h: Tensor, e: Tensor) -> Tensor:
        x = self.combine(self.h_norm(h), self.e_norm(e))  # (B, T, D), or (B, T, 2D) with concat
        return h + self.mlp(x)  # (B, T, D)


class MLPDynamics(nn.Module):
    """The same step with f as the NextLat paper builds it: three linear layers on e and h side by side."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        D = cfg.width
        self.norm = nf.RMSNorm(2 * D)
        self.mlp = nn.Sequential(
            nf.linear(2 * D, 2 * D),
            nn.GELU(),
            nf.linear(2 * D, 2 * D),
            nn.GELU(),
            nf.linear(2 * D, D),
        )

    def forward(self, h: Tensor, e: Tensor) -> Tensor:
        x = torch.cat([e, h], dim=-1)  # (B, T, 2D)
        return h + self.mlp(self.norm(x))  # (B, T, D)


def kl_divergence(logits: Tensor, logits_hat: Tensor) -> Tensor:
    """Eq. C at n positions, (n,), from the head's logits for the true and for the predicted states, each (n, V).

    Eq. B weighs every channel of a state alike, but the head reads some directions far more than others. The KL weighs
    each error by what it does to the next token. It is this loss, and not Eq. B, that solves path-star (`star-kl`).
    """
    sg_logits = logits.detach()  # or the true state could meet the KL by moving towards its prediction
    # The two softmaxes are written out, as p = exp(a) / Z_p and q = exp(b) / Z_q, which compiles to half the work.
    a = sg_logits - sg_logits.amax(-1, keepdim=True)  # (n, V); this changes no probability, and exp cannot overflow
    b = logits_hat - logits_hat.amax(-1, keepdim=True).detach()  # so the maximum needs no gradient
    exp_a = a.exp()
    Z_p = exp_a.sum(-1, keepdim=True)  # (n, 1)
    Z_q = b.exp().sum(-1, keepdim=True)
    p = exp_a / Z_p
    return (Z_q / Z_p).log().squeeze(1) - (p * (b - a)).sum(-1)  # KL(p || q) = sum p (log p - log q)


class NextLat(nf.Objective):
    cfg: Config

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        self.lm = nf.Transformer(cfg)  # the backbone: all that ordinary sampling needs
        self.dynamics: nn.Module = MLPDynamics(cfg) if cfg.combine == "mlp" else Dynamics(cfg)
        if cfg.pretrained:  # a few huge channels in a pretrained model's states would drown the rest
            self.dynamics = nf.standardised(self.dynamics, cfg)
        self.aux_lr = cfg.latent_lr  # the learning rate of everything outside `lm`

    def forward(self, batch: nf.Batch) -> nf.Loss:
        cfg = self.cfg
        h = self.lm.states(batch.inputs)["h"]  # (B, T, D)
        sg_h = h.detach()  # a target must not move towards its prediction, or all states could collapse into one

        # Roll out from every position at once. After step i, position t of h_hat holds h^_{t+i}.
        h_hat = h
        errors, students = [], []
        for i in range(1, cfg.horizon + 1):
            e = self.lm.embed(batch.input_ahead(i))  # e_{t+i}, of the true token, (B, T, D)
            h_hat = self.dynamics(h_hat, e)  # (B, T, D); not detached, so the error reaches back to h_t

            target = nf.shift(sg_h, i)  # position t now holds sg[h_{t+i}], (B, T, D)
            error = F.smooth_l1_loss(h_hat, target, reduction="none")  # (B, T, D)
            # h_{t+i} is there to predict x_{t+i+1}, so it counts if that token is in t's sequence and document.
            valid = batch.valid(i + 1, prompt=True)  # (B, T); a puzzle's unscored question has states to predict too
            errors.append(nf.masked_mean(error, valid))  # Eq. B

            # In Eq. C, h^_{t+i} is a student that imitates h_{t+i}. Move it to position t+i, where that teacher is.
            student = nf.shift(h_hat, -i)  # (B, T, D)
            predicts_a_target = batch.valid(i + 1)  # (B, T): its token is x_{t+i+1}
            student_valid = nf.shift(predicts_a_target, -i)  # the mask moves with it, and hides what wrapped round
            students.append((student, student_valid))

        # Eq. A and Eq. C both need the logits of h, so one call gives both. The head is frozen for the students: p_sg.
        ntp, *kls = self.lm.head.cross_entropy_and_kl(h, batch.ahead(1), batch.valid(1), students, kl_divergence)
        latent = torch.stack(errors).mean()  # 1/d sum_i
        kl = torch.stack(kls).mean()

        loss = cfg.ntp_weight * ntp + cfg.latent_weight * latent + cfg.kl_weight * kl
        return loss, {"ntp": ntp, "latent": latent, "kl": kl}

    def fit(self, run: nf.Run) -> None:
        """The training loop. Every command that trains runs this one, so an edit here takes effect."""
        optimizer = nf.Optimizer(self)  # AdamW, or Muon for the matrices: see nanofuture/optim.py
        for step in run.steps(optimizer):  # from 0, or from the checkpoint when resuming
            # Gradient accumulation: the batch comes in parts that fit in memory, each with its fraction of the whole.
            for batch, fraction in run.micro_batches(step):
                with run.autocast():  # mixed precision, if --dtype is bfloat16
                    loss, terms = run.model(batch)  # calls `forward`, and keeps torchrun's processes in step
                (loss * fraction).backward()
                run.record(loss, terms, fraction)  # for the log

            norm = nf.clip_gradients(self, self.cfg.clip)
            lr_scale = nf.schedule(self.cfg, step)  # warm-up, then decay, as a fraction of the peak learning rate
            optimizer.step(lr_scale)
            optimizer.zero_grad()
            run.finish(step, norm)  # logs, validates and saves, whichever is due

    # Training from scratch on text needs nothing below this line.

    def draft(self, states: nf.States, ahead: nf.Ahead, cache: nf.Cache | None = None) -> Iterator[Tensor]:
        """For `sample --draft`: the same rollout, on guessed tokens. `lm` then checks the guesses, all in one pass."""
        h_hat = states["h"]
        for i in itertools.count(1):  # for as long as the decoder asks
            e = self.lm.embed(ahead(i))  # of the latest guess
            h_hat = self.dynamics(h_hat, e)
            yield h_hat  # the head makes the next guess from it

    def evaluate(self, batches: list[nf.Batch]) -> dict[str, float]:
        """Logs how many directions the states use (effective rank), and their spread, which is near 0 on collapse."""
        states = []
        for batch in batches:
            h = self.lm.states(batch.inputs)["h"]  # (B, T, D)
            states.append(h[batch.valid(1)])  # (valid positions, D)
        return nf.latent_health("h", states)


# Tuned defaults.

# On a pretrained model. A drafter reads its own predictions, so it trains on two steps. In fine-tuning the weights are
# small, since the untrained dynamics would otherwise undo some of the pretraining.
AS_A_DRAFTER = {"combine": "mlp", "horizon": 2, "latent_weight": 1.0, "latent_lr": 4e-3}
FINE_TUNING = {"combine": "mlp", "latent_weight": 0.1, "kl_weight": 0.01, "latent_lr": 1e-3}


def tuned_for(task: nf.Task, size: str | None) -> dict[str, Any]:
    """Replaces the defaults on a puzzle, such as path-star (--data star-2-4): find a path in a graph."""
    if not task.kind:  # your own task keeps the width-scaled defaults: a weight of 10 collapses a narrow model's states
        return {}
    flags: dict[str, Any] = {"latent_lr": 1e-3, "latent_weight": 10.0}  # the puzzles were tried at these only
    if task.kind == "star":
        # NextLat's authors roll out for two steps fewer than the path has nodes, and weigh all losses alike.
        flags |= {"horizon": max(task.answer - 2, 1), "latent_weight": 1.0, "kl_weight": 1.0}
        if size == "tiny":
            flags["latent_lr"] = 3e-3  # the backbone's learning rate there
    if task.kind == "a5":  # state tracking: NextLat's authors use their own f there, and no KL
        flags |= {"combine": "mlp", "kl_weight": 0.0, "latent_weight": 5.0, "latent_lr": 1e-2}
        flags["horizon"] = min(3, task.answer - 1)  # further steps teach f to read its own output
    return flags


if __name__ == "__main__":
    nf.main(NextLat)
