"""Lesson 2's solutions."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor


def head_loss(logits: Tensor, tokens: Tensor, k: int) -> Tensor:
    targets = tokens[:, k:]  # x_{t+k}, (B, T+1-k)
    scored = logits[:, : targets.size(1)]  # the last k-1 positions have no target, (B, T+1-k, V)
    return F.cross_entropy(scored.flatten(0, 1), targets.flatten())


def per_head_backward(trunk: Callable, heads: list[Callable], x: Tensor) -> float:
    z = trunk(x)  # (B, T, D)
    leaf = z.detach().requires_grad_()  # the same numbers, but a backward pass stops here
    total = 0.0
    for head in heads:
        loss = head(leaf)
        loss.backward()  # adds to leaf.grad, and frees this head's logits
        total += loss.item()
    z.backward(leaf.grad)  # carries the sum on through the trunk
    return total


def shift(x: Tensor, k: int) -> Tensor:
    return x.roll(-k, dims=1)


def valid(tokens: Tensor, k: int, end_of_text: int) -> Tensor:
    ends = (tokens == end_of_text).long()  # (B, T+1)
    document = ends.cumsum(1) - ends  # how many documents ended before each token, (B, T+1)
    mask = shift(document, k) == document  # (B, T+1)
    mask[:, -k:] = False  # these wrapped round
    return mask[:, :-1]  # the last token is no input, (B, T)


def masked_head_loss(logits: Tensor, tokens: Tensor, k: int, end_of_text: int) -> Tensor:
    targets = shift(tokens, k)[:, :-1]  # (B, T)
    mask = valid(tokens, k, end_of_text)  # (B, T)
    return F.cross_entropy(logits[mask], targets[mask])
