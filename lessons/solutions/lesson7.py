"""Lesson 7's solutions."""

import numpy as np


def acceptance(p: np.ndarray, q: np.ndarray) -> float:
    return np.minimum(p, q).sum()


def tempting_distribution(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    kept = np.minimum(p, q)
    return kept + (1 - kept.sum()) * p  # a token that q favours has all of its p already, and now gets more


def best_length(a: float, cost: float) -> int:
    def speed(K: int) -> float:
        tokens = sum(a**i for i in range(K + 1))  # the model's own, and draft i if it and all before it are accepted
        return tokens / (1 + K * cost)

    return max(range(17), key=speed)
