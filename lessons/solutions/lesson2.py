"""Lesson 2's solutions."""

from typing import Any

from torch import Tensor


def has_target(row: list[int], k: int, end_of_text: int) -> list[bool]:
    return [t + k < len(row) and end_of_text not in row[t : t + k] for t in range(len(row) - 1)]


def weighted_backward(model: Any, tokens: Tensor, w: list[float]) -> None:
    z = model.lm.trunk(tokens[:, :-1])
    leaf = z.detach().requires_grad_()
    for k, w_k in enumerate(w, start=1):
        (w_k * model.head_loss(k, leaf, tokens)).backward()  # the weight reaches the head's gradients and the trunk's
    z.backward(leaf.grad)


def logit_gigabytes(B: int, T: int, V: int, n: int, per_head: bool) -> float:
    waiting = 1 if per_head else n
    return waiting * B * T * V * 4 / 1e9
