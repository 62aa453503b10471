"""A batch of tokens, and which of its positions have a target k steps ahead.

nanoGPT's get_batch returns x and y, where y is x moved by one token. Objectives here look further ahead, so a
Batch keeps B whole sequences of T+1 tokens. `batch.inputs` is nanoGPT's x, and `batch.ahead(1)` is its y.

    tokens      a  b  c  $  d  e        $ is end-of-text, and T = 5
    inputs      a  b  c  $  d
    ahead(2)    c  $  d  e  ?
    valid(2)    1  1  0  0  0           d and e belong to another document, and ? is beyond the sequence
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor


def shift(x: Tensor, k: int) -> Tensor:
    """Position t gets x[:, t + k]. The ends wrap round, which keeps the shape; mask them with `Batch.valid`."""
    return x.roll(-k, dims=1)


def look_ahead(x: Tensor, k: int | Tensor) -> Tensor:
    """From x, (B, T+1), the value at t + k for each position t, (B, T).

    k may also be a tensor of n offsets, (n,), or of n for each position, (B, T, n). The result is then (B, T, n).
    """
    if not isinstance(k, Tensor):
        return shift(x, k)[:, :-1]
    B, T = x.size(0), x.size(1) - 1
    t = torch.arange(T, device=x.device)[:, None]  # (T, 1)
    index = (t + k).clamp(max=T).expand(B, T, -1)  # (B, T, n)
    return x.gather(1, index.flatten(1)).view(index.shape)


def mean_weights(valid: Tensor, dtype: torch.dtype) -> Tensor:
    """Each position's weight, (B, T), in a mean over its sequence's valid positions, then over the sequences.

    Every sequence weighs the same, so the loss does not depend on how a batch is cut into micro-batches.
    """
    dtype = torch.promote_types(dtype, torch.float32)  # bf16 is too coarse for a long sum
    count = valid.sum(1, keepdim=True).clamp(min=1)  # (B, 1); a sequence with no valid position adds 0
    return valid.to(dtype) / (count * len(valid))


def masked_mean(x: Tensor, valid: Tensor) -> Tensor:
    """E_t[x] in the equations: the mean of x, (B, T) or (B, T, channels), where `valid`, (B, T), is True."""
    weights = mean_weights(valid, x.dtype)  # (B, T)
    per_position = x.reshape(*valid.shape, -1).mean(-1, dtype=weights.dtype)  # (B, T)
    return (per_position * weights).sum()


def _send(x: Tensor, device: torch.device | str) -> Tensor:
    if torch.device(device).type == "cuda" and x.is_cpu:
        return x.pin_memory().to(device, non_blocking=True)  # as in nanoGPT: do not wait for the GPU
    return x.to(device)


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # (B, T+1)
    document: Tensor  # (B, T+1): which of its sequence's documents a token is in: 0, 1, ...
    scored: Tensor  # (B, T+1): False on padding, and on the question of a puzzle (--data star-2-4), which is only read
    seeds: Sequence[tuple[int, ...]]  # one for each sequence, for `random`
    labels: Tensor | None = None  # (B, T+1): what is predicted in place of each token, on a task such as --data a5-4

    @staticmethod
    def of(
        tokens: Tensor, eot: int = -1, scored: Tensor | None = None, seeds: Sequence[tuple[int, ...]] | None = None
    ) -> "Batch":
        """The batch of these sequences. `eot` is the id of end-of-text, which is the last token of its document."""
        ends = (tokens == eot).long()
        document = ends.cumsum(1) - ends  # how many documents ended before this token
        if scored is None:
            scored = torch.ones_like(tokens, dtype=torch.bool)
        return Batch(tokens, document, scored, seeds or [(sequence,) for sequence in range(len(tokens))])

    @property
    def inputs(self) -> Tensor:
        """x_t, (B, T)."""
        return self.tokens[:, :-1]

    @property
    def targets(self) -> Tensor:
        return self.tokens if self.labels is None else self.labels

    def ahead(self, k: int | Tensor) -> Tensor:
        """x_{t+k} as a target, (B, T). Here and in `valid`, k may be a tensor, as in `look_ahead`."""
        return look_ahead(self.targets, k)

    def input_ahead(self, k: int) -> Tensor:
        """x_{t+k} as an input, (B, T). It differs from `ahead` only where there are `labels`."""
        return look_ahead(self.tokens, k)

    def valid(self, k: int | Tensor, prompt: bool = False) -> Tensor:
        """Whether x_{t+k} is a target for position t, (B, T). With `prompt`, unscored positions count too."""
        T = self.tokens.size(1) - 1
        t = torch.arange(T, device=self.tokens.device)
        document = self.document[:, :-1]  # of x_t
        scored = self.scored[:, 1:]  # position t is scored if its next token is
        if isinstance(k, Tensor):
            t, document, scored = t[:, None], document[..., None], scored[..., None]
        in_sequence = t + k <= T
        in_document = look_ahead(self.document, k) == document
        valid = in_sequence & (in_document | (k == 1))  # x_{t+1} is a target even across documents, as in nanoGPT
        if prompt:
            return valid
        return valid & scored & look_ahead(self.scored, k)

    def random(self) -> Tensor:
        """Uniform noise in [0, 1), (B, T). It belongs to the sequence, so resuming or splitting cannot change it."""
        T = self.tokens.size(1) - 1
        sequences = [np.random.default_rng(seed).random(T, np.float32) for seed in self.seeds]
        return _send(torch.from_numpy(np.stack(sequences)), self.tokens.device)

    def reversed(self) -> "Batch":
        """The same sequences, right to left."""
        labels = None if self.labels is None else self.labels.flip(1)
        return Batch(self.tokens.flip(1), self.document.flip(1), self.scored.flip(1), self.seeds, labels)

    def to(self, device: torch.device | str) -> "Batch":
        tokens, document, scored = (_send(x, device) for x in (self.tokens, self.document, self.scored))
        labels = None if self.labels is None else _send(self.labels, device)
        return replace(self, tokens=tokens, document=document, scored=scored, labels=labels)

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, part: slice) -> "Batch":
        labels = None if self.labels is None else self.labels[part]
        return Batch(self.tokens[part], self.document[part], self.scored[part], self.seeds[part], labels)

    def split(self, size: int) -> list["Batch"]:
        return [self[start : start + size] for start in range(0, len(self), size)]
