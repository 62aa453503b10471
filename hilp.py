"""HiLP: hierarchical latent prediction (arXiv 2608.05806).

The lower level is NextLat (nextlat.py): a small model predicts the backbone's next state from its present one and the
next token. That pushes each state towards a belief state: a summary of the past that suffices to predict the future.
Looking far ahead that way takes many steps, whose errors add up. So HiLP adds an upper level, which sums up the last k
states as one coarser latent u and predicts u several steps ahead in a single jump. A second next-token head reads h and
u together, to put that look-ahead to use. Afterwards the backbone works alone.

    h^_t = h_t,   h^_{t+i} = p_psi(h^_{t+i-1}, e_{t+i})   for i = 1 ... d: the rollout
    u_t  = SWA(h_{t-k+1} ... h_t),   u^_{t+k} = p_phi(u_t),   u~_t = SWA(sg[h_{t-k+1} ... h_t])

    ntp      = E_t[ -log p_theta(x_{t+1} | h_t) ]                                  (A)
    latent   = E_t[ 1/d sum_i SmoothL1(sg[h_{t+i}], h^_{t+i}) ]                    (B)
    kl       = E_t[ 1/d sum_i KL( p_sg(. | sg[h_{t+i}]) || p_sg(. | h^_{t+i}) ) ]  (C)
    upper    = E_t[ SmoothL1(sg[u_{t+k}], u^_{t+k}) ]                              (D)
    combined = E_t[ -log p_rho(x_{t+1} | sg[h_t], u~_t) ]                          (E)
    loss     = ntp + 10 latent + 0.1 kl + upper + 0.5 combined                     at D = 1,536; see scale_to_width

    x_t, e_t      the token at position t, and its embedding
    h_t, u_t      the lower latent (the output of the backbone's final norm), and the upper latent
    h^, u^, u~    `h_hat` and `u_hat` are predictions; `u_tilde` equals u, but sends no gradient to the backbone
    p_theta       the backbone's head; in p_sg its weights get no gradient
    p_psi, p_phi  the lower and the upper dynamics: small networks that predict a later latent
    p_rho         the combined head
    SWA           sliding-window attention
    d, k          the rollout's depth; SWA's window (--window), which is also the length of the jump (--lookahead)
    sg[ ]         stop-gradient: .detach()
    SmoothL1      half the squared error near zero, the absolute error beyond 1; averaged over channels
    KL            Kullback-Leibler divergence: how far the second distribution is from the first
    E_t           the mean over positions
    B, T, D       sequences in a batch, positions in one, and the model's width; V is the vocabulary's size

Our reading: the paper's equations and algorithm let (D) and (E) reach the backbone, but its appendix lists the backbone
under neither. We let (D) through, and detach h in (E). The paper does not describe SWA's inside, so that is ours.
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
class Config(nf.Config):  # but for the horizon, the defaults are the paper's table 4
    horizon: int = nf.flag(1, "d, the depth of the lower rollout", least=1)
    window: int = nf.flag(4, "k, the states that one upper latent sums up", least=1)
    lookahead: int = nf.flag(4, "how many steps ahead the upper dynamics predict", least=1)
    combine: Literal["glu_cross", "concat"] = nf.flag("glu_cross", "how two inputs are joined (appendix D)")
    multiplier: int = nf.flag(2, "m: a predictor's SwiGLU is m times as wide as its input", least=1)
    latent_lr: float = nf.flag(None, "peak learning rate of everything but the backbone; unset: 1e-3 sqrt(1536 / D)")
    ntp_weight: float = nf.flag(1.0, "weight of the next-token loss")
    latent_weight: float = nf.flag(None, "weight of the SmoothL1 between predicted and true states; unset: 10 D / 1536")
    kl_weight: float = nf.flag(0.1, "weight of the KL between their next-token distributions")
    upper_weight: float = nf.flag(None, "weight of the same between upper latents; unset: D / 1536")
    combined_weight: float = nf.flag(0.5, "weight of the combined head's next-token loss")
    combined_head: bool = nf.flag(True, "build that head; a drafter, which has no use for it, is far cheaper without")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.combined_head or not self.combined_weight, "--combined-weight above 0 needs --combined-head")
        scale_to_width(self)

    @classmethod
    def task_defaults(cls, task: nf.Task, size: str | None) -> dict[str, Any]:
        return tuned_for(task, size)  # see the end of this file

    @classmethod
    def pretrained_defaults(cls, frozen: bool) -> dict[str, Any]:
        return AS_A_DRAFTER if frozen else FINE_TUNING  # see the end of this file

    @classmethod
    def stored_flags(cls, flags: dict[str, Any]) -> dict[str, Any]:
        """In earlier releases, a frozen run had no combined head if its weight was 0."""
        return {"combined_head": not flags.get("freeze") or flags["combined_weight"] > 0} | flags


def scale_to_width(cfg: Config) -> None:
    """Sets the loss weights and the learning rate that were left unset. At 1,536 channels they are the paper's."""
    fraction = cfg.width / 1536
    if cfg.latent_weight is None:  # SmoothL1 is a mean over channels: the fewer, the harder it pulls on each
        cfg.latent_weight = 10 * fraction
    if cfg.upper_weight is None:
        cfg.upper_weight = fraction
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


def combiner(cfg: Config) -> tuple[nn.Module, int]:
    """One of the two above (appendix D), and the width of its output."""
    if cfg.combine == "glu_cross":
        return GluCross(cfg.width), cfg.width
    return Concat(), 2 * cfg.width


class LowerDynamics(nn.Module):
    """Predicts the next state from this one and the next token's embedding (p_psi)."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.h_norm = nf.RMSNorm(cfg.width)
        self.e_norm = nf.RMSNorm(cfg.width)
        self.combine, width = combiner(cfg)
        self.mlp = nf.SwiGLU(width, cfg.multiplier * width, cfg.width)  # a gated MLP

    def forward(self, h: Tensor, e: Tensor) -> Tensor:
        x = self.combine(self.h_norm(h), self.e_norm(e))  # (B, T, D), or (B, T, 2D) with concat
        return h + self.mlp(x)  # (B, T, D)


class SWA(nn.Module):
    """Sliding-window attention: u_t sums up the last k states.

    A position attends only to itself and the k-1 before it, so we loop over the distance j, with no T x T matrix.
    """

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        D = cfg.width
        self.k, self.heads = cfg.window, cfg.heads
        self.qkv = nf.linear(D, 3 * D, std=D**-0.5)
        self.out = nf.linear(D, D, std=D**-0.5)
        # A learned bias for each distance. Without it, attention could not tell the order of the window's states.
        self.order = nn.Parameter(torch.zeros(self.k, cfg.heads))

    def forward(self, h: Tensor) -> Tensor:
        B, T, D = h.shape
        C = D // self.heads
        queries, keys, values = self.qkv(h).view(B, T, 3, self.heads, C).unbind(2)  # each (B, T, heads, C)

        products = []
        for j in range(self.k):
            earlier_keys = nf.shift(keys, -j)  # position t now holds the key of t-j
            products.append((queries * earlier_keys).sum(-1))  # (B, T, heads)
        scores = torch.stack(products, dim=2) * C**-0.5 + self.order  # (B, T, k, heads)

        t = torch.arange(T, device=h.device).view(T, 1, 1)
        distance = torch.arange(self.k, device=h.device).view(1, self.k, 1)
        scores = scores.masked_fill(distance > t, -torch.inf)  # nothing comes before the sequence's start
        weights = scores.softmax(dim=2)[..., None]  # (B, T, k, heads, 1)

        mixed = weights[:, :, 0] * values  # (B, T, heads, C)
        for j in range(1, self.k):
            earlier_values = nf.shift(values, -j)
            mixed = torch.addcmul(mixed, weights[:, :, j], earlier_values)  # mixed + weight * value
        u = h + self.out(mixed.flatten(2))  # (B, T, D)
        return F.rms_norm(u, u.shape[-1:], eps=1e-6)  # with no learned gain, so that shrinking u cannot meet Eq. D


class UpperDynamics(nn.Module):
    """Predicts the upper latent k steps ahead in one jump, without seeing the tokens between (p_phi)."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.mlp = nf.SwiGLU(cfg.width, cfg.multiplier * cfg.width, cfg.width)

    def forward(self, u: Tensor) -> Tensor:
        return u + self.mlp(u)  # (B, T, D)


def prediction_error(predicted: Tensor, true: Tensor, i: int, batch: nf.Batch) -> Tensor:
    """E_t[ SmoothL1(sg[true_{t+i}], predicted_t) ], for two sets of latents, (B, T, D)."""
    sg_true = true.detach()  # a target must not move towards its prediction, or all latents could collapse into one
    target = nf.shift(sg_true, i)  # position t now holds the latent of t+i
    error = F.smooth_l1_loss(predicted, target, reduction="none")  # (B, T, D)
    # The latent at t+i is there to predict x_{t+i+1}, so it counts if that token is in t's sequence and document.
    valid = batch.valid(i + 1, prompt=True)  # (B, T); a puzzle's unscored question has latents to predict too
    return nf.masked_mean(error, valid)


def kl_divergence(logits: Tensor, logits_hat: Tensor) -> Tensor:
    """Eq. C at n positions, (n,), from the head's logits for the true and for the predicted states, each (n, V).

    Eq. B weighs every channel of a state alike, but the head reads some directions far more than others. So a small
    SmoothL1 can still hide a different next token. The KL weighs each error by what it does to that prediction.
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


class HiLP(nf.Objective):
    cfg: Config

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        self.lm = nf.Transformer(cfg)  # the backbone: all that ordinary sampling needs
        self.dynamics: nn.Module = LowerDynamics(cfg)
        if cfg.pretrained:  # a few huge channels in a pretrained model's states would drown the rest
            self.dynamics = nf.standardised(self.dynamics, cfg)
        self.swa = SWA(cfg)
        self.upper_dynamics = UpperDynamics(cfg)
        if cfg.combined_head:
            self.combine, width = combiner(cfg)
            self.combined_head = nf.Unembedding(cfg, width)
        self.aux_lr = cfg.latent_lr  # the learning rate of everything outside `lm`

    def forward(self, batch: nf.Batch) -> nf.Loss:
        """The paper's algorithm 1."""
        cfg = self.cfg
        h = self.lm.states(batch.inputs)["h"]  # (B, T, D)

        # The lower level. Roll out from every position at once: after step i, position t of h_hat holds h^_{t+i}.
        h_hat = h
        errors, students = [], []
        for i in range(1, cfg.horizon + 1):
            e = self.lm.embed(batch.input_ahead(i))  # e_{t+i}, of the true token, (B, T, D)
            h_hat = self.dynamics(h_hat, e)  # (B, T, D); not detached, so the error reaches back to h_t
            errors.append(prediction_error(h_hat, h, i, batch))  # Eq. B

            # In Eq. C, h^_{t+i} is a student that imitates h_{t+i}. Move it to position t+i, where that teacher is.
            student = nf.shift(h_hat, -i)  # (B, T, D)
            predicts_a_target = batch.valid(i + 1)  # (B, T): its token is x_{t+i+1}
            student_valid = nf.shift(predicts_a_target, -i)  # the mask moves with it, and hides what wrapped round
            students.append((student, student_valid))

        # Eq. A and Eq. C both need the logits of h, so one call gives both. The head is frozen for the students: p_sg.
        ntp, *kls = self.lm.head.cross_entropy_and_kl(h, batch.ahead(1), batch.valid(1), students, kl_divergence)
        latent = torch.stack(errors).mean()  # 1/d sum_i
        kl = torch.stack(kls).mean()

        # The upper level. In our reading h is not detached here, or looking far ahead could not shape the backbone.
        u = self.swa(h)  # (B, T, D)
        u_hat = self.upper_dynamics(u)  # position t holds u^_{t+k}, (B, T, D)
        upper = prediction_error(u_hat, u, cfg.lookahead, batch)  # Eq. D

        # The combined head. Beyond the paper's reason for it, we find that it slows u's collapse (lesson 4).
        combined = h.new_zeros(())
        if cfg.combined_head:
            sg_h = h.detach()  # the backbone has a next-token loss already, and a second one would compete with it
            u_tilde = self.swa(sg_h)  # the same values as u, but with no path back to the backbone
            fused = self.combine(sg_h, u_tilde)  # u~ takes e's place and gates h, (B, T, D); (B, T, 2D) with concat
            combined = self.combined_head.cross_entropy(fused, batch.ahead(1), batch.valid(1))  # Eq. E

        lower_loss = cfg.ntp_weight * ntp + cfg.latent_weight * latent + cfg.kl_weight * kl
        loss = lower_loss + cfg.upper_weight * upper + cfg.combined_weight * combined
        return loss, {"ntp": ntp, "latent": latent, "kl": kl, "upper": upper, "combined": combined}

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
        """Logs how many directions each level uses (effective rank), and its spread, which is near 0 on collapse."""
        lower, upper = [], []
        for batch in batches:
            h = self.lm.states(batch.inputs)["h"]  # (B, T, D)
            lower.append(h[batch.valid(1)])  # (valid positions, D)
            upper.append(self.swa(h)[batch.valid(1)])
        return nf.latent_health("h", lower) | nf.latent_health("u", upper)

    def language_models(self) -> dict[str, nf.LanguageModel]:
        """What `--head` chooses from."""
        return {"ntp": self.lm, "combined": CombinedLM(self)} if self.cfg.combined_head else {"ntp": self.lm}


class CombinedLM(nf.LanguageModel):
    """`--head combined`: sample and score through p_rho, which the paper leaves as future work."""

    reads = "fused"  # the state that `head` turns into logits

    def __init__(self, model: HiLP) -> None:
        super().__init__()
        self.model, self.head = model, model.combined_head

    def states(self, tokens: Tensor, cache: nf.Cache | None = None) -> nf.States:
        swa, T = self.model.swa, tokens.size(1)
        states = self.model.lm.states(tokens, cache)
        window = states["h"]  # (B, T, D)
        if cache:  # only the newest tokens came in, but their windows reach k-1 states further back
            so_far = cache.extend(swa, states["h"])
            window = so_far[:, -(T + swa.k - 1) :]
        u = swa(window)[:, -T:]  # (B, T, D)
        return states | {"fused": self.model.combine(states["h"], u)}


# Tuned defaults.

# On a pretrained model. A drafter reads its own predictions, so it trains on two steps. In fine-tuning the weights are
# small, since the untrained modules would otherwise undo some of the pretraining.
AS_A_DRAFTER = {"horizon": 2, "latent_weight": 1.0, "latent_lr": 4e-3, "combined_head": False, "combined_weight": 0.0}
FINE_TUNING = {"latent_weight": 0.1, "kl_weight": 0.01, "upper_weight": 0.01, "latent_lr": 1e-3}


def tuned_for(task: nf.Task, size: str | None) -> dict[str, Any]:
    """Replaces the defaults on a puzzle, such as path-star (--data star-2-4): find a path in a graph."""
    flags: dict[str, Any] = {}
    flags["lookahead"] = min(Config.lookahead, task.prompt + task.answer - 1)  # any further, u would have no target
    if task.kind:  # a built-in one. Your own keeps the width-scaled defaults, as in nextlat.py
        flags |= {"latent_lr": 1e-3, "latent_weight": 10.0, "upper_weight": 1.0}
    if task.kind == "star":
        # NextLat's authors roll out for two steps fewer than the path has nodes, and weigh all losses alike.
        flags |= {"horizon": max(task.answer - 2, 1), "latent_weight": 1.0, "kl_weight": 1.0}
        if size == "tiny":
            flags["latent_lr"] = 3e-3  # the backbone's learning rate there
    if task.kind == "a5":  # state tracking, as in nextlat.py
        flags |= {"combine": "concat", "kl_weight": 0.0, "latent_weight": 5.0, "upper_weight": 0.5, "latent_lr": 1e-2}
        flags["horizon"] = min(3, task.answer - 1)
    return flags


if __name__ == "__main__":
    nf.main(HiLP)
