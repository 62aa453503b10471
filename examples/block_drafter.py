"""A block-parallel drafter, of the DFlash family (arXiv 2602.06036), as in the NCP report (arXiv 2609.10715).

    python examples/block_drafter.py --init-from RUN [--concept-gate]

Speculative decoding needs cheap guesses for the model to check. Here a small separate network makes a whole block of
guesses in one pass. The model of any run, the target, stays frozen, and the drafter learns to read its states.

A block has K+1 slots. The first holds the anchor: the newest token, which the target has chosen but not yet read. The
others start as one learned vector, the mask, and slot j comes out as the guess of the token j places after the anchor.

    position   0    1    ...  t    t+1      t+2   ...  t+1+K
    context    c_0  c_1  ...  c_t                                from the target's states
    block                          e_{t+1}  mask  ...  mask      attends to that context, and to all of itself

    c_t   = norm(W_c [norm(z_t); h_t])
    s_j   = slot j after the drafter's layers and norm
    draft = sum_j w_j E_t[ -log p(x_{t+1+j} | s_j) ],   w = softmax(-j / gamma),   j = 1 ... K

    x_t, e_t    the token at position t, and the target's embedding of it
    z_t, h_t    the target's state before its last block, and its output; [a; b] joins two vectors
    p           the softmax of the logits that the target's own head makes from a state
    w, gamma    a guess only counts if all before it were right, so the early ones weigh more; gamma says how much
    E_t         the mean over N positions of each sequence, drawn at random
    B, T, D, C  sequences in a batch, positions in one, the model's width, and the channels in one attention head

With an NCP run, --concept-gate also adds g norm(c^) to every slot in every layer. c^ is what the concept module made
of the last chunk that is complete at t, and the gate g starts at zero.

DFlash reads five of the target's layers, and learns from text that the target wrote. We read two, and use its data.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import nanofuture as nf


@dataclass
class Config(nf.Config):
    block_tokens: int = nf.flag(7, "K, the tokens that one pass guesses", least=1)
    draft_layers: int = nf.flag(1, "layers in the drafter", least=1)
    anchors: int = nf.flag(24, "N, the blocks trained in each sequence", least=1)
    gamma: float = nf.flag(4.0, "a guess weighs 1/e as much as the one this many places before it", least=0.01)
    concept_gate: bool = nf.flag(False, "let the drafter read the concepts of an NCP run")
    target_script: str | None = nf.flag(None, "the target's script, with its own flags; unset: those of --init-from")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.target_script, "a drafter needs a trained model to draft for; add --init-from RUN")
        self.require(self.block_tokens < self.seq_len, f"--block-tokens must be under the context, {self.seq_len}")

    @classmethod
    def init_defaults(cls, script: str, flags: dict[str, Any]) -> dict[str, Any]:
        """What --init-from brings besides the shape, the weights and the data: the target's script."""
        target = flags.get("target_script", script)  # a drafter's run hands on its own target
        return {"target_script": target, "freeze": flags["pretrained"]}  # --freeze reuses its states

    @classmethod
    def task_defaults(cls, task: nf.Task, size: str | None) -> dict[str, Any]:
        """On a puzzle, such as --data star-2-4, there is nothing to guess beyond the answer."""
        return {"block_tokens": task.answer - 1}


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    """The backbone's RoPE, for x, (B, heads, n, C), at positions (B, n)."""
    cos, sin = nf.rope_angles(positions, x.size(-1))  # each (B, n, 1, C)
    return nf.rotate(x.transpose(1, 2), cos, sin).transpose(1, 2)


class Layer(nn.Module):
    """A transformer block on the slots. The context passes through no layer: it only gives each its keys and values."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        D, C = cfg.width, cfg.width // cfg.heads
        self.heads = cfg.heads
        self.attention_norm, self.mlp_norm = nf.RMSNorm(D), nf.RMSNorm(D)
        self.q_norm, self.k_norm = nf.RMSNorm(C), nf.RMSNorm(C)
        self.q = nf.linear(D, D, std=D**-0.5)
        self.kv = nf.linear(D, 2 * D, std=D**-0.5)
        self.out = nf.linear(D, D)
        self.mlp = nf.SwiGLU(D, cfg.ffn, D, std=D**-0.5)
        self.g = nn.Parameter(torch.zeros(D)) if cfg.concept_gate else None

    def split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)  # (B, n, D) to (B, heads, n, C)

    def forward(
        self,
        x: Tensor,
        context: Tensor,
        concept: Tensor | None,
        positions: Tensor,
        sees: Tensor,
        cache: nf.Cache | None,
    ) -> Tensor:
        """x holds all slots, (B, S, D), and context is (B, T, D). `positions`, (B, T + S), are those of both."""
        T = context.size(1)
        if self.g is not None and concept is not None:
            x = x + self.g * concept
        slots = self.attention_norm(x)
        k, v = self.kv(torch.cat([context, slots], dim=1)).chunk(2, dim=-1)  # each (B, T + S, D)
        v = self.split(v)  # (B, heads, T + S, C)
        k = rotate(self.k_norm(self.split(k)), positions).to(v.dtype)
        q = rotate(self.q_norm(self.split(self.q(slots))), positions[:, T:]).to(v.dtype)  # (B, heads, S, C)
        if cache:  # in decoding only the newest context came in. The cache keeps the context, and never a slot
            k = torch.cat([cache.extend((self, "k"), k[:, :, :T]), k[:, :, T:]], dim=2)
            v = torch.cat([cache.extend((self, "v"), v[:, :, :T]), v[:, :, T:]], dim=2)
        y = F.scaled_dot_product_attention(q, k, v, sees)  # (B, heads, S, C)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


def at(x: Tensor, t: Tensor) -> Tensor:
    """Each sequence of x, (B, T, ...), at its own positions t, (B, N). The result is (B, N, ...)."""
    rows = torch.arange(len(x), device=x.device)[:, None]  # (B, 1)
    return x[rows, t]


class BlockDrafter(nf.Objective):
    cfg: Config

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        script = str(cfg.target_script)
        if script.startswith("ncp.py") and "--adapt" in script:  # a stored run from when ncp.py had that file's flags
            script = script.replace("ncp.py", "ncp_ablations.py", 1)
        self.lm = nf.build_lm(script, cfg)  # --init-from fills in its weights, and this run saves them
        self.lm.requires_grad_(False)  # the drafter must adapt to the target, and leave its text as it is
        if cfg.concept_gate:
            states = self.lm.states(torch.zeros(1, 1, dtype=torch.long))
            cfg.require("c_hat" in states, "--concept-gate needs a model with concepts: --init-from a run of ncp.py")

        D = cfg.width
        self.W_c = nf.linear(2 * D, D, std=(2 * D) ** -0.5)
        self.context_norm = nf.RMSNorm(D)
        self.mask = nn.Parameter(torch.randn(D))
        self.draft_layers = nn.ModuleList(Layer(cfg) for _ in range(cfg.draft_layers))
        self.draft_norm = nf.RMSNorm(D)

    def guess(self, states: nf.States, next_tokens: Tensor, t: Tensor, cache: nf.Cache | None = None) -> Tensor:
        """s, (B, N, K, D), for each sequence's N blocks, after positions t, (B, N). next_tokens is x_{t+1}."""
        (B, T, D), N, K = states["h"].shape, t.size(1), self.cfg.block_tokens
        z = F.rms_norm(states["z"], (D,), eps=1e-6)  # to h's scale, so that neither drowns the other
        context = self.context_norm(self.W_c(torch.cat([z, states["h"]], dim=-1)))  # c, (B, T, D)

        # All of a sequence's blocks are laid end to end, in S = N (K+1) slots.
        anchor = F.rms_norm(self.lm.embed(at(next_tokens, t)), (D,), eps=1e-6)  # e_{t+1}, (B, N, D)
        masks = self.mask.expand(B, N, K, D)
        x = torch.cat([anchor[:, :, None], masks], dim=2).flatten(1, 2)  # (B, S, D)
        concept = None
        if self.cfg.concept_gate:
            concept = F.rms_norm(at(states["c_hat"], t), (D,), eps=1e-6)  # (B, N, D)
            concept = concept.repeat_interleave(K + 1, dim=1)  # (B, S, D)

        positions, sees = self.layout(t, T, start=cache.length if cache else 0)
        for layer in self.draft_layers:
            x = layer(x, context, concept, positions, sees, cache)
        return self.draft_norm(x.view(B, N, K + 1, D)[:, :, 1:])  # the anchor's slot guesses nothing

    def layout(self, t: Tensor, T: int, start: int) -> tuple[Tensor, Tensor]:
        """The positions of the context and the slots, and what each slot may see. The cache holds `start` positions."""
        (B, N), K = t.shape, self.cfg.block_tokens
        slot = torch.arange(N * (K + 1), device=t.device)  # (S,)
        block, j = slot // (K + 1), slot % (K + 1)  # which block a slot is in, and its place there
        last_read = start + t[:, block]  # the last position that the target has read, for each slot, (B, S)
        so_far = torch.arange(start + T, device=t.device)
        positions = torch.cat([so_far[start:].expand(B, T), last_read + 1 + j], dim=1)  # (B, T + S)

        # A later state has read tokens that the block is to guess, and so may another block's anchor: both are hidden.
        sees_context = so_far <= last_read[:, :, None]  # (B, S, start + T)
        sees_slot = (block[:, None] == block).expand(B, -1, -1)  # (B, S, S)
        return positions, torch.cat([sees_context, sees_slot], dim=2)[:, None]

    def forward(self, batch: nf.Batch) -> nf.Loss:
        cfg = self.cfg
        states = self.lm.states(batch.inputs)  # each (B, T, D)

        # A block after every position would cost K+1 sequences, so draw N from those that have a token to guess.
        noise = batch.random() + batch.valid(2)  # (B, T); the 1 that a valid position gets ranks it above all others
        t = noise.topk(min(cfg.anchors, noise.size(1))).indices  # (B, N)
        s = self.guess(states, batch.input_ahead(1), t)  # (B, N, K, D)

        losses = []
        for j in range(1, cfg.block_tokens + 1):
            targets = at(batch.ahead(1 + j), t)  # x_{t+1+j}, (B, N)
            valid = at(batch.valid(1 + j), t)
            losses.append(self.lm.head.cross_entropy(s[:, :, j - 1], targets, valid))
        L = torch.stack(losses)  # (K,)
        w = (-torch.arange(len(L), dtype=L.dtype, device=L.device) / cfg.gamma).softmax(0)
        draft = (w * L).sum()
        return draft, {"draft": draft, "first_guess": L[0]}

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

    def prepare(self, corpus: nf.Corpus) -> None:
        if not self.cfg.init_from:
            nf.notice("without --init-from the target is untrained, which is only of use for timing")

    # Training needs nothing below this line.

    def draft(self, states: nf.States, ahead: nf.Ahead, cache: nf.Cache | None = None) -> Iterator[Tensor]:
        """For `sample --draft`: s_1 ... s_K, from one pass. It reads `ahead(1)`, the anchor, and never a guess."""
        B, T, _ = states["h"].shape
        t = torch.arange(T, device=self.device).expand(B, T)
        if cache:  # decoding asks only for what follows the last position
            t = t[:, -1:]
        parts = [self.guess(states, ahead(1), some, cache) for some in t.split(self.cfg.anchors, dim=1)]
        yield from torch.cat(parts, dim=1).unbind(2)

    def evaluate(self, batches: list[nf.Batch]) -> dict[str, float]:
        """The usual validation loss is the frozen target's, and never moves. This one is the drafter's."""
        total = sum(self(batch)[0].item() * len(batch) for batch in batches)
        return {"val_draft": total / sum(len(batch) for batch in batches)}


if __name__ == "__main__":
    nf.main(BlockDrafter)
