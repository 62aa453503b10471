"""The backbone that every objective shares: nanoGPT's GPT with the changes that Llama and Qwen3 made to it.

A root-mean-square norm replaces LayerNorm, a rotation the position embeddings, and a gated MLP the GELU one. Queries
and keys are normalised, several query heads share a key and a value, and there are no biases.

    B  sequences in a batch       D  width (cfg.width; nanoGPT's n_embd)     C  channels in one attention head
    T  positions (cfg.seq_len)    V  vocabulary (cfg.vocab_size)             cfg  the flags: see --help
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nanofuture.config import Config
from nanofuture.losses import Unembedding

States = dict[str, Tensor]  # each (B, T, D): "h" is the output of the final norm, "z" the input of the last block
Angles = tuple[Tensor, Tensor]  # the cosines and sines by which RoPE turns each position: see `rope_angles`


@dataclass
class Cache:
    """For decoding only: the keys and values of earlier positions, so that each new token is computed alone.

    Wherever `cache` appears, it is None in training. To take back tokens, lower `length`.
    """

    capacity: int
    length: int = 0
    buffers: dict[Hashable, Tensor] = field(default_factory=dict)

    def extend(self, key: Hashable, x: Tensor) -> Tensor:
        """Write x, (..., n, C), at positions `length` onward. Return all positions so far, (..., length + n, C)."""
        if key not in self.buffers:
            self.buffers[key] = x.new_empty(*x.shape[:-2], self.capacity, x.size(-1))
        buffer, n = self.buffers[key], x.size(-2)
        buffer.narrow(-2, self.length, n).copy_(x)
        return buffer.narrow(-2, 0, self.length + n)


def linear(inputs: int, outputs: int, std: float = 0.02) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=std)
    return layer


class RMSNorm(nn.Module):
    """Root-mean-square norm, x / sqrt(mean(x^2)) * weight: LayerNorm without the centring."""

    def __init__(self, width: int, eps: float = Config.norm_eps) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        weight: Tensor = self.weight
        if weight.dtype != x.dtype:  # under mixed precision
            weight = weight.to(x.dtype)
        return F.rms_norm(x, weight.shape, weight, self.eps)


class SwiGLU(nn.Module):
    """A gated linear unit with the Swish (SiLU) activation: an MLP in which one projection gates another."""

    def __init__(self, inputs: int, hidden: int, outputs: int, out_std: float = 0.02, std: float = 0.02) -> None:
        super().__init__()
        self.gate = linear(inputs, hidden, std)
        self.up = linear(inputs, hidden, std)
        self.down = linear(hidden, outputs, out_std)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """softmax(q k^T / sqrt(C)) v, causal unless a mask is given. q is (B, heads, T, C); k, v may have fewer heads."""
    T, S = q.size(2), k.size(2)  # how many queries, and how many keys
    if mask is None and S > T > 1:  # with a cache, the queries are the last T of S positions; a lone one sees them all
        mask = torch.ones(T, S, dtype=torch.bool, device=q.device).tril(S - T)
    group = q.size(1) // k.size(1)  # query heads for each key head
    if group > 1 and q.is_cuda and (mask is not None or q.dtype == torch.float32):
        # Given groups here, CUDA would keep all (T, S) scores in memory, which a long context cannot afford.
        k, v, group = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1), 1
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None and S == T, enable_gqa=group > 1)


def rope_angles(positions: Tensor, C: int, base: float = Config.rope_base, scaling: tuple | None = None) -> Angles:
    """The cosines and signed sines that `rotate` needs, each (..., T, 1, C), for position ids (..., T)."""
    frequencies = base ** (-torch.arange(0, C, 2, device=positions.device) / C)  # (C/2,)
    if scaling:  # Llama 3.1 slows the channels that turned few times over the context that it was first trained on
        factor, few, many, context = scaling
        turns = frequencies * context / (2 * torch.pi)
        frequencies = torch.lerp(frequencies / factor, frequencies, ((turns - few) / (many - few)).clamp(0, 1))
    angles = positions[..., None, None] * frequencies  # (..., T, 1, C/2)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding (RoPE): channels i and i + C/2 turn, as a pair, by an angle that grows with t.

    The product of a query and a key then depends on their distance, and not on where they are. x is (B, T, heads, C).
    """
    partner = x.roll(x.size(-1) // 2, dims=-1)  # each channel's other half
    return torch.addcmul(x * cos, partner, sin)  # x cos + partner sin


class Attention(nn.Module):
    """Grouped-query attention (GQA): cfg.heads query heads share cfg.kv_heads key and value heads."""

    def __init__(self, cfg: Config, out_std: float, std: float = 0.02) -> None:
        super().__init__()
        self.head_dim = C = cfg.head_dim or cfg.width // cfg.heads
        self.heads = [cfg.heads, cfg.kv_heads, cfg.kv_heads]  # of q, k and v
        self.qkv = linear(cfg.width, sum(self.heads) * C, std)
        self.out = linear(cfg.heads * C, cfg.width, out_std)
        self.qk_norm, self.rope_base, self.rope_scaling = cfg.qk_norm, cfg.rope_base, cfg.rope_scaling
        if cfg.qk_norm != "none":  # Llama has none
            self.q_norm = RMSNorm(C if cfg.qk_norm == "head" else cfg.heads * C, cfg.norm_eps)
            self.k_norm = RMSNorm(C if cfg.qk_norm == "head" else cfg.kv_heads * C, cfg.norm_eps)

    def angles(self, positions: Tensor) -> Angles:
        return rope_angles(positions, self.head_dim, self.rope_base, self.rope_scaling)

    def forward(self, x: Tensor, cache: Cache | None, mask: Tensor | None, angles: Angles) -> Tensor:
        B, T, _ = x.shape
        qkv = self.qkv(x).view(B, T, -1, self.head_dim)
        q, k, v = qkv.split(self.heads, dim=2)  # each (B, T, its heads, C)
        if self.qk_norm == "head":  # normalising q and k keeps the scores from growing without bound
            q = self.q_norm(q)
            k = self.k_norm(k)
        elif self.qk_norm == "layer":  # over all heads at once
            q = self.q_norm(q.flatten(2)).view_as(q)
            k = self.k_norm(k.flatten(2)).view_as(k)
        q = rotate(q, *angles).to(v.dtype)
        k = rotate(k, *angles).to(v.dtype)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # (B, heads, T, C)
        if cache:
            k = cache.extend((self, "k"), k)
            v = cache.extend((self, "v"), v)
        y = attend(q, k, v, mask)  # (B, heads, T, C)
        return self.out(y.transpose(1, 2).flatten(2))  # (B, T, D)


class Block(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        # The initial size of the weights that read the residual stream, and of those that write to it.
        if cfg.zero_init:  # a block starts by changing nothing, so training has no noise to undo
            std, out_std = cfg.width**-0.5, 0.0
        else:  # as in GPT-2: the stream's variance does not grow with depth
            std, out_std = 0.02, 0.02 / (2 * cfg.layers) ** 0.5
        self.attention_norm = RMSNorm(cfg.width, cfg.norm_eps)
        self.attention = Attention(cfg, out_std, std)
        self.mlp_norm = RMSNorm(cfg.width, cfg.norm_eps)
        self.mlp = SwiGLU(cfg.width, cfg.ffn, cfg.width, out_std, std)  # cfg.ffn: the width inside it
        self.recompute = cfg.recompute

    def forward(
        self,
        x: Tensor,
        cache: Cache | None = None,
        mask: Tensor | None = None,
        positions: Tensor | None = None,
        angles: Angles | None = None,
    ) -> Tensor:
        """x is (B, T, D), and so is the result.

        mask       (B, 1, T, T), True where attention is allowed; unset: causal
        positions  (T,) or (B, T), each token's position id; unset: 0, 1, 2, ...
        angles     RoPE's for those positions, from a caller that has computed them once for all of its blocks
        """
        if angles is None:
            angles = self.attention.angles(position_ids(x, cache, positions))
        if self.recompute and torch.is_grad_enabled() and not cache:  # keep only x, and run again in the backward
            return checkpoint(self.sublayers, x, None, mask, angles, use_reentrant=False)
        return self.sublayers(x, cache, mask, angles)

    def sublayers(self, x: Tensor, cache: Cache | None, mask: Tensor | None, angles: Angles) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cache, mask, angles)
        return x + self.mlp(self.mlp_norm(x))


def position_ids(tokens: Tensor, cache: Cache | None, positions: Tensor | None) -> Tensor:
    """`positions` if they are given. Otherwise 0, 1, 2, ..., (T,), which in decoding go on from the cache."""
    if positions is not None:
        return positions
    start = cache.length if cache else 0
    return torch.arange(start, start + tokens.size(1), device=tokens.device)


class LanguageModel(nn.Module):
    """What evaluation and decoding ask of a model: states, and a head that turns one of them into logits."""

    head: Unembedding
    reads = "h"  # the state that `head` reads

    def states(self, tokens: Tensor, cache: Cache | None = None) -> States:
        """With a cache, `tokens` stand at positions `cache.length` onward, and the caller advances the length."""
        raise NotImplementedError

    def forward(self, tokens: Tensor, cache: Cache | None = None, **options: Tensor) -> Tensor:
        """Tokens (B, T) to logits (B, T, V). Training calls `states` instead, since its losses start from there."""
        h = self.states(tokens, cache, **options)[self.reads]
        if cache:
            cache.length += tokens.size(1)
        return self.head(h)


class Transformer(LanguageModel):
    """`tokens` are ids, (B, T), or embeddings in their place, (B, T, D). `mask` and `positions` are as in `Block`."""

    added: tuple[str, ...] = ()  # an objective's own attributes: --init-from may lack them, --freeze trains them

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.head = Unembedding(cfg, cfg.width)  # nanoGPT's lm_head
        if cfg.tie:  # one matrix for both, as in nanoGPT
            self.embed = nn.Embedding(cfg.vocab_size, cfg.width, _weight=self.head.weight)  # draws no weights
            self.embed.weight = self.head.weight
        else:  # a tied head starts out predicting its own input; this one starts at a uniform guess, a loss of ln V
            self.embed = nn.Embedding(cfg.vocab_size, cfg.width)  # with entries of size 1
            nn.init.zeros_(self.head.weight)
        self.blocks = nn.ModuleList(Block(cfg) for _ in range(cfg.layers))
        self.norm = RMSNorm(cfg.width, cfg.norm_eps)

    def embed_input(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """What the first block reads, (B, T, D), in all six scripts.

        This is where nanoGPT adds its position embeddings, wpe(positions). RoPE needs nothing here.
        """
        x = tokens if tokens.is_floating_point() else self.embed(tokens)
        return x

    def begin(self, tokens: Tensor, cache: Cache | None, positions: Tensor | None) -> tuple[Tensor, Angles]:
        """The first block's input, and the angles that all blocks use."""
        positions = position_ids(tokens, cache, positions)
        angles = self.blocks[0].attention.angles(positions)  # type: ignore[union-attr, operator]
        return self.embed_input(tokens, positions), angles

    def trunk(
        self, tokens: Tensor, cache: Cache | None = None, mask: Tensor | None = None, positions: Tensor | None = None
    ) -> Tensor:
        """z, (B, T, D): everything but the last block. Extra heads branch off here."""
        x, angles = self.begin(tokens, cache, positions)
        for block in list(self.blocks)[:-1]:
            x = block(x, cache, mask, angles=angles)
        return x

    def states(
        self,
        tokens: Tensor,
        cache: Cache | None = None,
        mask: Tensor | None = None,
        positions: Tensor | None = None,
        every_layer: bool = False,
    ) -> States:
        """With `every_layer`, also "layers": the first block's input, then each block's output, (layers+1, B, T, D)."""
        x, angles = self.begin(tokens, cache, positions)
        layers = [x]
        for block in self.blocks:
            z = x
            x = block(x, cache, mask, angles=angles)
            if every_layer:
                layers.append(x)
        states = {"z": z, "h": self.norm(x)}
        if every_layer:
            states["layers"] = torch.stack(layers)
        return states


def backbone_of(lm: nn.Module) -> list[nn.Parameter]:
    """The weights of a language model, without those that an objective has added to it."""
    added = getattr(lm, "added", ())
    return [p for name, p in lm.named_parameters() if name.partition(".")[0] not in added]
