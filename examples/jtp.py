"""JTP: joint multi-token prediction, a baseline in the NextLat paper (arXiv 2511.05963).

MTP's heads each guess one later token without knowing the tokens in between. JTP's one small head is told those tokens,
so it predicts their joint distribution. Anything else that it needs about the past must pass through h_t.

    v_k  = LN(e_{t+k} + gamma h_t),           for k = 0 ... d
    s_k  = h_t + attention(v_0 ... v_k)       one causal layer over those d+1 vectors, at each position t by itself
    L_k  = E_t[ -log p(x_{t+k+1} | s_k) ]
    loss = ntp + lambda jtp,   ntp = L_0,   jtp = the mean of L_1 ... L_d

    x_t, e_t    the token at position t, and its embedding
    h_t         the backbone's state after reading x_t
    gamma, LN   a learned number, and LayerNorm
    p           the softmax of the logits that the shared head makes from a state
    E_t         the mean over positions
    B, T, D, C  sequences in a batch, positions in one, the model's width, and the channels in one attention head

The next token is predicted from s_0, so the layer stays at inference. The authors' code also normalises each s_k, and
leaves h_t out of s_0. We do neither, so that the model starts as the plain backbone.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import nanofuture as nf


@dataclass
class Config(nf.Config):
    horizon: int = nf.flag(1, "d, the tokens predicted beyond the next one", least=1)
    jtp_weight: float = nf.flag(1.0, "lambda")

    @classmethod
    def task_defaults(cls, task: nf.Task, size: str | None) -> dict[str, Any]:
        return {"horizon": max(task.answer - 2, 1)} if task.kind == "star" else {}  # as for NextLat


class Joint(nn.Module):
    """From h_t and the embeddings e_t ... e_{t+k} to s_0 ... s_k."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        D, n = cfg.width, cfg.horizon + 1
        self.heads = cfg.heads
        self.gamma = nn.Parameter(torch.tensor(0.1))
        self.norm = nn.LayerNorm(D)
        self.qkv = nf.linear(D, 3 * D, std=D**-0.5)
        self.out = nf.linear(D, D, std=0.0)
        self.order = nn.Parameter(torch.zeros(cfg.heads, n, n))  # a learned score for each pair of places

    def forward(self, h: Tensor, e: Tensor) -> Tensor:
        B, T, n, D = e.shape
        h = h[:, :, None]  # (B, T, 1, D)
        v = self.norm(e + self.gamma * h)  # (B, T, n, D)
        qkv = self.qkv(v).view(B, T, n, 3, self.heads, -1).transpose(2, 4)  # (B, T, heads, 3, n, C)
        queries, keys, values = qkv.unbind(3)  # each (B, T, heads, n, C)
        scores = queries @ keys.mT * queries.size(-1) ** -0.5 + self.order[:, :n, :n]  # (B, T, heads, n, n)
        later = torch.ones(n, n, dtype=torch.bool, device=h.device).triu(1)  # s_k must not see its own target
        mixed = scores.masked_fill(later, -torch.inf).softmax(-1) @ values  # (B, T, heads, n, C)
        return h + self.out(mixed.transpose(2, 3).flatten(3))  # (B, T, n, D)


class JointLM(nf.Transformer):
    """The backbone, and the layer that makes s_0 from it."""

    reads = "s"  # the state that `head` turns into logits
    added = ("joint",)  # what --init-from may lack, and --freeze trains

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        self.joint = Joint(cfg)

    def states(self, tokens: Tensor, *others: Any, **options: Any) -> nf.States:
        states = super().states(tokens, *others, **options)
        e = tokens if tokens.is_floating_point() else self.embed(tokens)  # (B, T, D)
        s_0 = self.joint(states["h"], e[:, :, None])[:, :, 0]  # (B, T, D)
        return states | {"e": e, "s": s_0}


class JTP(nf.Objective):
    cfg: Config
    lm: JointLM

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        self.lm = JointLM(cfg)

    def forward(self, batch: nf.Batch) -> nf.Loss:
        d = self.cfg.horizon
        h = self.lm.states(batch.inputs)["h"]  # (B, T, D)
        tokens = torch.stack([batch.input_ahead(k) for k in range(d + 1)], dim=2)  # x_t ... x_{t+d}, (B, T, d+1)
        s = self.lm.joint(h, self.lm.embed(tokens))  # (B, T, d+1, D)

        L = []
        for k in range(d + 1):
            L.append(self.lm.head.cross_entropy(s[:, :, k], batch.ahead(k + 1), batch.valid(k + 1)))
        ntp = L[0]
        jtp = torch.stack(L[1:]).mean()
        return ntp + self.cfg.jtp_weight * jtp, {"ntp": ntp, "jtp": jtp}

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

    # Training needs nothing below this line.

    def draft(self, states: nf.States, ahead: nf.Ahead, cache: nf.Cache | None = None) -> Iterator[Tensor]:
        """For `sample --draft`: s_1 ... s_d, each from the guesses before it."""
        embeddings = [states["e"]]
        for k in range(1, self.cfg.horizon + 1):
            embeddings.append(self.lm.embed(ahead(k)))
            yield self.lm.joint(states["h"], torch.stack(embeddings, dim=2))[:, :, k]


if __name__ == "__main__":
    nf.main(JTP)
