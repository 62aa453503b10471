"""The side experiments of the NCP report (arXiv 2609.10715), built on ncp.py. With no flags this is that script.

    --future-tokens N      adds multi-token prediction heads, as in mtp.py; with --concept-gate they read the concept
    --residuals attnres    Block Attention Residuals (arXiv 2603.15031) in place of IRC
    --adapt vq, or lora    adapts a trained model to new text by training only its quantiser, or low-rank adapters

The symbols are those of ncp.py.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import nanofuture as nf

sys.path.append(str(Path(__file__).parents[1]))  # where ncp.py is
import ncp  # noqa: E402


@dataclass
class Config(ncp.Config):
    residuals: Literal["none", "irc", "irc+input", "full", "attnres"] = nf.flag(
        "full", "as in ncp.py; attnres is full, with attention over earlier layers in place of IRC"
    )  # type: ignore[assignment]
    future_tokens: int = nf.flag(1, "above 1, adds multi-token prediction heads as in mtp.py", least=1)
    mtp_variant: Literal["parallel", "deepseek"] = nf.flag("parallel", "their kind; the paper's table 8 has DeepSeek's")
    mtp_weight: float = nf.flag(1.0, "weight of each of those heads' losses")
    concept_gate: bool = nf.flag(False, "let those heads read the predicted concept")
    adapt: Literal["vq", "lora", "full"] = nf.flag(
        "full", "with --init-from: train the quantiser, low-rank adapters, or everything", inherited=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.future_tokens > 1 or not self.concept_gate, "--concept-gate needs --future-tokens above 1")
        self.require(self.adapt == "full" or self.init_from, f"--adapt {self.adapt} needs --init-from RUN")
        self.require(self.residuals != "attnres" or not self.graft, "attnres cannot start as the plain backbone")

    @classmethod
    def stored_flags(cls, flags: dict[str, Any]) -> dict[str, Any]:
        return flags  # this file has all that ncp.py has dropped


class DeepSeekModule(nn.Module):
    """As in mtp.py: a head that reads the state of the head before it, and that head's target."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        D = cfg.width
        self.e_norm = nf.RMSNorm(D)
        self.h_norm = nf.RMSNorm(D)
        self.M = nf.linear(2 * D, D)
        self.block = nf.Block(cfg)
        self.norm = nf.RMSNorm(D)

    def forward(self, h: Tensor, e: Tensor, cache: nf.Cache | None) -> Tensor:
        x = torch.cat([self.e_norm(e), self.h_norm(h)], dim=-1)  # (B, T, 2D)
        x = self.M(x).to(h.dtype)  # (B, T, D); under autocast M gives bf16, but a residual stream stays in fp32
        return self.norm(self.block(x, cache))


class AttnRes(nn.Module):
    """Attention over depth: sum_i softmax_i(w . RMSNorm(v_i)) v_i, for tensors v_i, (B, T, D), and a query w."""

    def __init__(self, D: int) -> None:
        super().__init__()
        self.w = nn.Parameter(torch.zeros(D))  # at 0 it takes the mean: the usual residual sum, but for its scale

    def forward(self, history: list[Tensor]) -> Tensor:
        scores = []
        for v in history:
            key = F.rms_norm(v, self.w.shape, eps=1e-6)  # or the largest tensor would win
            scores.append(key @ self.w)  # (B, T)
        return ncp.mix(torch.stack(scores, dim=-1).softmax(-1), history)


class AttnResLink(nn.Module):
    """Replaces a block's `r +`, so that there is no running sum.

    `history` keeps the module's input and, apart, what each block wrote. Every attention and every MLP reads a weighted
    mean of those that is its own. In that paper a "block" is a group of layers; ours has one attention and one MLP.
    """

    def __init__(self, D: int, cross: ncp.Link) -> None:
        super().__init__()
        self.before_mlp = AttnRes(D)
        self.after_block = AttnRes(D)  # for the next block's attention, or for the module's output
        self.cross = cross  # the concept and the CRCs are added to what the block wrote

    def forward(self, block: Any, r: Tensor, history: list[Tensor], cache: nf.Cache | None, angles: Any) -> Tensor:
        """What the block writes, in r's shape."""
        written = block.attention(block.attention_norm(r), cache, None, angles).to(r.dtype)
        r = self.before_mlp([*history, written])
        return written + block.mlp(block.mlp_norm(r))


class AttnResLM(ncp.ConceptLM):
    """All three modules run through `attend`."""

    def links(self, cfg: ncp.Config, blocks: int, reads: list[int], decoder: bool = False) -> Any:
        links = nn.ModuleList([nn.Module()])  # the module's input has no weights
        for depth in range(1, blocks + 1):
            cross = ncp.Link(replace(cfg, residuals="full"), depth, reads, decoder, irc=False)
            links.append(AttnResLink(cfg.width, cross))
        return links

    def encode(self, r: Tensor, cache: nf.Cache | None, angles: Any) -> tuple[list[Tensor], list[Tensor]]:
        streams = attend(list(self.blocks)[: self.half_way], self.encoder_links, r, None, [], cache, angles)
        return streams, streams[1:]

    def predict(self, c: Tensor, sources: ncp.Sources, cache: nf.Cache | None) -> tuple[Tensor, list[Tensor]]:
        blocks: Any = self.concept_blocks
        angles = blocks[0].attention.angles(nf.position_ids(c, cache, None))
        streams = attend(blocks, self.concept_links, c, None, sources, cache, angles)
        return streams[-1], streams[1:]

    def decode(self, r: Tensor, concept: Tensor, sources: Any, cache: nf.Cache | None, angles: Any) -> list[Tensor]:
        return attend(list(self.blocks)[self.half_way :], self.decoder_links, r, concept, sources, cache, angles)


def attend(
    blocks: Any, links: Any, r: Tensor, concept: Tensor | None, sources: Any, cache: nf.Cache | None, angles: Any
) -> list[Tensor]:
    """One module's stream, before each block and after the last."""
    streams, history = [r], [r]
    for block, link in zip(blocks, list(links)[1:]):
        if block.recompute and torch.is_grad_enabled():  # as in nf.Block; `history` grows later, so it is copied
            written = checkpoint(link, block, r, history.copy(), cache, angles, use_reentrant=False)
        else:
            written = link(block, r, history, cache, angles)
        if concept is not None:
            written = written + link.cross.injection * concept
        history.append(link.cross.crcs(written, sources))
        r = link.after_block(history)
        streams.append(r)
    return streams


class NCP(ncp.NCP):
    """It has the name of ncp.py's class, so that it opens that script's runs too."""

    cfg: Config

    def __init__(self, cfg: Config) -> None:
        nf.Objective.__init__(self, cfg)
        self.lm = AttnResLM(cfg) if cfg.residuals == "attnres" else ncp.ConceptLM(cfg)

        # Heads for x_{t+2}, x_{t+3}, ..., and for each a gate g through which it reads c^.
        head = DeepSeekModule if cfg.mtp_variant == "deepseek" else nf.Block
        self.heads = nn.ModuleList(head(cfg) for _ in range(cfg.future_tokens - 1))
        self.g = nn.Parameter(torch.zeros(len(self.heads), cfg.width)) if cfg.concept_gate else None

        if cfg.adapt != "full":
            self.requires_grad_(False)
        if cfg.adapt == "vq":
            self.lm.quantiser.requires_grad_(True)
        if cfg.adapt == "lora":  # with as many parameters as the quantiser has
            nf.add_lora(self.lm, parameters=sum(p.numel() for p in self.lm.quantiser.parameters()))

    def forward(self, batch: nf.Batch) -> nf.Loss:
        """ncp.py's loop trains this."""
        batch = self.with_two_chunks(batch)
        states, c, c_hat = self.lm.states_and_concepts(batch.inputs)
        loss, terms = self.losses(batch, states, c, c_hat)
        if self.cfg.future_tokens == 1:
            return loss, terms
        L = []
        for k, state in enumerate(self.draft(states, batch.input_ahead), start=2):
            L.append(self.lm.head.cross_entropy(state, batch.ahead(k), batch.valid(k)))
        mtp = torch.stack(L).sum()
        return loss + self.cfg.mtp_weight * mtp, terms | {"mtp": mtp}

    def draft(self, states: nf.States, ahead: nf.Ahead, cache: nf.Cache | None = None) -> Iterator[Tensor]:
        """The states that predict x_{t+2}, x_{t+3}, ..., each (B, T, D)."""
        chained = self.cfg.mtp_variant == "deepseek"
        state = states["h"]
        for i, head in enumerate(self.heads):
            x = state if chained else states["z"]  # (B, T, D)
            if self.g is not None:
                concept = F.rms_norm(states["c_hat"], x.shape[-1:], eps=1e-6)  # (B, T, D)
                x = x + self.g[i].tanh() * concept  # the gate starts shut, at 0
            if chained:
                e = self.lm.embed(ahead(i + 1))  # of the token that the head before it predicts
                state = head(x, e, cache)
            else:
                state = self.lm.norm(head(x, cache))
            yield state


if __name__ == "__main__":
    nf.main(NCP)
