"""The backbone, which is Qwen3's architecture, and its cache."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanofuture.config import Config
from nanofuture.losses import Unembedding
from nanofuture.norm import RMSNorm

ROPE_BASE = 10_000.0
States = dict[str, Tensor]  # each (B, T, D): "h" after the final norm, "z" before the last block


@dataclass
class Cache:
    """Buffers indexed by position. To roll back, lower `length`: what lies beyond it is overwritten."""

    capacity: int
    length: int = 0
    buffers: dict[Hashable, Tensor] = field(default_factory=dict)

    def extend(self, key: Hashable, x: Tensor) -> Tensor:
        """Write x, (..., n, C), at positions `length` onward. Return every position up to its last."""
        if key not in self.buffers:
            self.buffers[key] = x.new_empty(*x.shape[:-2], self.capacity, x.size(-1))
        buffer, n = self.buffers[key], x.size(-2)
        buffer.narrow(-2, self.length, n).copy_(x)
        return buffer.narrow(-2, 0, self.length + n)


def linear(inputs: int, outputs: int, std: float = 0.02) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=std)
    return layer


class SwiGLU(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, out_std: float = 0.02) -> None:
        super().__init__()
        self.gate, self.up = linear(inputs, hidden), linear(inputs, hidden)
        self.down = linear(hidden, outputs, out_std)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


@functools.lru_cache(maxsize=1)  # every layer of one pass asks for the same mask
def _causal_mask(start: int, n: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((n, start + n), -torch.inf, dtype=dtype, device=device).triu(start + 1)


class Attention(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, cfg: Config, out_std: float) -> None:
        super().__init__()
        self.head_dim = C = cfg.width // cfg.heads
        self.heads = [cfg.heads, cfg.kv_heads, cfg.kv_heads]
        self.qkv = linear(cfg.width, sum(self.heads) * C)
        self.out = linear(cfg.width, cfg.width, out_std)
        self.per_head = cfg.qk_norm == "head"
        self.q_norm = RMSNorm(C if self.per_head else cfg.heads * C)
        self.k_norm = RMSNorm(C if self.per_head else cfg.kv_heads * C)
        angles = torch.outer(torch.arange(cfg.seq_len), ROPE_BASE ** (-torch.arange(0, C, 2) / C))[:, None]
        self.register_buffer("cos", torch.cat([angles.cos(), angles.cos()], -1), persistent=False)  # (T, 1, C)
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], -1), persistent=False)

    def forward(self, x: Tensor, cache: Cache | None, mask: Tensor | None) -> Tensor:
        B, T, _ = x.shape
        start = cache.length if cache else 0
        q, k, v = self.qkv(x).view(B, T, -1, self.head_dim).split(self.heads, dim=2)  # (B, T, heads, C)
        if self.per_head:
            q, k = self.q_norm(q), self.k_norm(k)
        else:
            q, k = self.q_norm(q.flatten(2)).view_as(q), self.k_norm(k.flatten(2)).view_as(k)
        cos, sin = self.cos[start : start + T], self.sin[start : start + T]
        q, k = (torch.addcmul(y * cos, y.roll(self.head_dim // 2, -1), sin).to(v.dtype) for y in (q, k))  # RoPE
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if cache:
            k, v = cache.extend((self, "k"), k), cache.extend((self, "v"), v)
            if start and T > 1:
                mask = _causal_mask(start, T, q.dtype, q.device)
        causal, grouped = mask is None and not start, self.heads[0] != self.heads[1]
        if grouped and q.is_cuda and (mask is not None or q.dtype == torch.float32):
            # Flash attention takes neither a mask nor fp32, and the memory-efficient kernel takes no groups.
            k, v = (y.repeat_interleave(self.heads[0] // self.heads[1], dim=1) for y in (k, v))
            grouped = False
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        out_std = 0.02 / (2 * cfg.layers) ** 0.5  # the stream's variance does not grow with depth
        self.attention_norm, self.attention = RMSNorm(cfg.width), Attention(cfg, out_std)
        self.mlp_norm, self.mlp = RMSNorm(cfg.width), SwiGLU(cfg.width, cfg.ffn, cfg.width, out_std)

    def forward(self, x: Tensor, cache: Cache | None = None, mask: Tensor | None = None) -> Tensor:
        """`mask`, (B, 1, T, T) and True where attention is allowed, replaces the causal one."""
        x = x + self.attention(self.attention_norm(x), cache, mask)
        return x + self.mlp(self.mlp_norm(x))


class LanguageModel(nn.Module):
    """What evaluation and decoding ask of a model."""

    head: Unembedding
    reads = "h"  # the state that `head` reads

    def states(self, tokens: Tensor, cache: Cache | None = None) -> States:
        """`tokens` stand at positions `cache.length` onward; advancing the length is left to the caller."""
        raise NotImplementedError

    def forward(self, tokens: Tensor, cache: Cache | None = None) -> Tensor:
        """Tokens (B, T) to logits (B, T, V)."""
        logits = self.head(self.states(tokens, cache)[self.reads])
        if cache:
            cache.length += tokens.size(1)
        return logits


class Transformer(LanguageModel):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.head = Unembedding(cfg, cfg.width)
        self.embed = nn.Embedding(cfg.vocab_size, cfg.width, _weight=self.head.weight)
        self.embed.weight = self.head.weight
        self.blocks = nn.ModuleList(Block(cfg) for _ in range(cfg.layers))
        self.norm = RMSNorm(cfg.width)

    def trunk(self, tokens: Tensor, cache: Cache | None = None, mask: Tensor | None = None) -> Tensor:
        """z: the stream before the last block, where extra heads branch off."""
        x = self.embed(tokens)
        for block in list(self.blocks)[:-1]:
            x = block(x, cache, mask)
        return x

    def states(self, tokens: Tensor, cache: Cache | None = None, mask: Tensor | None = None) -> States:
        z = self.trunk(tokens, cache, mask)
        return {"z": z, "h": self.norm(self.blocks[-1](z, cache, mask))}
