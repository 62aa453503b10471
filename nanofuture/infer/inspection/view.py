"""What a script's `inspect` hook fills in: panels, each with a cell for every position of one sequence."""

import codecs
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nanofuture.base.errors import UserError
from nanofuture.batch import Batch
from nanofuture.data.tokenizer import Tokenizer

LISTED = 5  # guesses, or other chunks, in a cell
LONGEST_BAG = 16  # predicted tokens in a cell
PASSAGE = 24  # tokens
NEAREST = 3  # passages in a cell
SEARCHED = 512  # the nearest places, among which those different passages are looked for


@dataclass
class Item:
    text: str
    share: float | None = None  # a probability or a weight
    right: bool = False


@dataclass
class Cell:
    """One panel, at one position. Where the text has ended, there is no truth and there are no metrics."""

    true: list[str] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)
    about: list[int] = field(default_factory=list)  # the positions that it speaks of
    nodes: dict[str, float] = field(default_factory=dict)  # on path-star, each node's probability


@dataclass
class Panel:
    name: str
    heading: str  # of its items
    cells: list[Cell]
    brief: int = LISTED  # how many items a terminal has room for
    explanation: str = ""


class View:
    """Each method adds a panel. Their tensors are for the batch that the hook was given, which has one sequence."""

    def __init__(self, batch: Batch, tokenizer: Tokenizer, other_text: Callable[[], Batch], nodes: str = "") -> None:
        self.panels: list[Panel] = []
        self._batch, self._tokenizer, self._other_text, self._nodes = batch, tokenizer, other_text, nodes
        self._ids: list[int] = batch.tokens[0].tolist()
        self._true: list[int] = batch.targets[0].tolist()
        self._T = len(self._ids) - 1

    @functools.cached_property
    def other_text(self) -> Batch:
        """Sequences of the validation split, in which to look for what is like the inspected text."""
        return self._other_text()

    def explain(self, text: str) -> None:
        """Replaces the explanation of the latest panel. Say what it shows, and what each of its numbers means."""
        self.panels[-1].explanation = text

    def guess(self, name: str, logits: Tensor, ahead: int, **figures: Tensor) -> None:
        """The likeliest tokens for x_{t+ahead}, from logits (1, T, V), and the surprise at the true one, in bits.

        Each of `figures`, (1, T), is shown beside them by its name.
        """
        log_p = self._row(name, logits, "(1, T, V)").log_softmax(-1)
        cells = self._figures(ahead, figures)
        for t, cell in enumerate(cells):
            true = [self._true[position] for position in cell.about]
            self._list_likeliest(cell, log_p[t].exp(), true, LISTED)
            for token in true:
                cell.figures = {"surprise": 0 - log_p[t, token].item() / math.log(2)} | cell.figures
        which = "the next token" if ahead == 1 else f"the token {ahead} ahead"
        says = f"The likeliest values of {which}. Surprise is −log₂ of the true token's probability, in bits."
        self.panels.append(Panel(name, "likeliest", cells, 3 if ahead == 1 else 1, says))

    def bag(self, name: str, probabilities: Tensor, first: int, last: int) -> None:
        """The likeliest tokens, from probabilities (1, T, V), against the set x_{t+first} ... x_{t+last}."""
        p = self._row(name, probabilities, "(1, T, V)")
        cells = [Cell(about=about) for about in self._targets(range(first, last + 1))]
        for t, cell in enumerate(cells):
            true = list(dict.fromkeys(self._true[position] for position in cell.about))
            self._list_likeliest(cell, p[t], true, min(last - first + 1, LONGEST_BAG))
        says = f"The probability that each token occurs anywhere from {first} to {last} tokens ahead, in any order."
        self.panels.append(Panel(name, "likeliest", cells, explanation=says))

    def numbers(self, name: str, ahead: int, **figures: Tensor) -> None:
        """Metrics, each (1, T), that are about position t + ahead."""
        self.panels.append(Panel(name, "", self._figures(ahead, figures)))

    def attention(self, name: str, weights: Tensor) -> None:
        """weights[0, t, j], (1, T, n), is what position t gives to position t - j."""
        cells = []
        for t, row in enumerate(self._row(name, weights, "(1, T, n)").tolist()):
            about = list(range(max(t - len(row) + 1, 0), t + 1))
            cells.append(Cell(items=[Item(self._spell([self._ids[s]]), row[t - s]) for s in about], about=about))
        says = "The attention that this position pays to itself and to the positions before it."
        self.panels.append(Panel(name, "weights", cells, weights.size(-1), says))

    def nearest(
        self, name: str, predicted: Tensor, summaries: Tensor, ahead: int, length: int = PASSAGE, **figures: Tensor
    ) -> None:
        """The passages of `other_text` whose summaries, (B, T', D), are nearest to the predicted one, (1, T, D).

        The summary at position s stands for `length` tokens from s + ahead on; one that is NaN is skipped.
        """
        other = self.other_text
        usable = other.valid(ahead) & summaries.isfinite().all(-1)  # (B, T')
        places = usable.nonzero().tolist()

        def passage(i: int) -> str:
            return self._passage(other, places[i][0], places[i][1] + ahead, length)

        found = _nearest_texts(self._row(name, predicted, "(1, T, D)"), summaries[usable], passage)
        cells = self._figures(ahead + length - 1, figures)
        for cell, about, texts in zip(cells, self._targets(range(ahead, ahead + length)), found):
            cell.true = [self._spell(self._ids[position] for position in about)] if about else []
            cell.items, cell.about = [Item(text, right=text in cell.true) for text in texts], about
        says = "A predicted vector cannot be read, so these are the passages of other text whose vectors are nearest."
        self.panels.append(Panel(name, "nearest held-out text", cells, 1, says))

    def nearest_chunks(self, name: str, predicted: Tensor, others: Tensor, size: int) -> None:
        """The chunks of `other_text` whose vectors, (B, M', D), are nearest to that predicted for x_{t+1}'s chunk.

        A chunk has `size` tokens, and predicted[:, m], of (1, M, D), is the prediction for chunk m + 1.
        """
        real, texts = self._other_chunks(others.size(1), size)
        found = _nearest_texts(predicted[0].float().cpu(), others[real], texts.__getitem__)
        cells = []
        for t in range(self._T):
            m = (t + 1) // size
            about = list(range(m * size, (m + 1) * size)) if m < len(found) else []
            true = [self._spell(self._ids[position] for position in about)] if about else []
            items = [Item(text, right=text in true) for text in found[m - 1]] if m > 0 else []
            cells.append(Cell(true, items, about=about))
        says = f"The chunks of {size} tokens in other text whose vectors are nearest to the one that is predicted."
        self.panels.append(Panel(name, "nearest held-out chunks", cells, NEAREST, says))

    def codes(self, predicted: Tensor, true: Tensor, others: Tensor, size: int) -> None:
        """For chunks of `size` tokens with S codes each: the chunk that holds x_{t+1}, and what was predicted for it.

        `true` is (1, M, S), and predicted[:, m] is the guess at true[:, m + 1]. `others`, (B, M', S), are the codes of
        `other_text`.
        """
        ours, guessed = true[0].tolist(), predicted[0].tolist()
        alike = self._alike(true[0], others, size)
        codes, similar = ([Cell() for _ in range(self._T)] for _ in range(2))
        for t in range(self._T):
            m = (t + 1) // size
            if m < len(ours):
                about = list(range(m * size, (m + 1) * size))
                codes[t] = Cell([str(code) for code in ours[m]], about=about)
                similar[t] = Cell([self._spell(self._ids[position] for position in about)], alike[m], about=about)
            if m > 0:
                codes[t].items = [Item(str(code)) for code in guessed[m - 1]]
            for item, code in zip(codes[t].items, codes[t].true):
                item.right = item.text == code
        says = (
            "A code is the number of the nearest entry in a codebook, a learned list of vectors. These are the codes "
            "of the next token's chunk, one for each codebook, and of the prediction."
        )
        self.panels.append(Panel("codes", "predicted", codes, true.size(-1), says))
        says = "What the true codes mean: the chunks of other text that have the largest fraction of them in common."
        self.panels.append(Panel("chunks with the same codes", "codes in common", similar, 3, says))

    def _other_chunks(self, M: int, size: int) -> tuple[Tensor, list[str]]:
        """Which of the M chunks in each sequence of `other_text` are not padding, (B, M), and their texts."""
        real = self.other_text.scored[:, size - 1 : M * size : size]
        chunks = self.other_text.tokens[:, : M * size].unflatten(1, (M, size))[real].tolist()
        return real, [self._spell(chunk) for chunk in chunks]

    def _alike(self, codes: Tensor, others: Tensor, size: int) -> list[list[Item]]:
        """For each chunk's codes, (M, S), the differently spelled chunks of `other_text` that share most of them."""
        real, texts = self._other_chunks(others.size(1), size)
        found = []
        for m, own in enumerate(codes):
            shares = (others[real] == own).float().mean(-1).tolist()
            best: dict[str, float] = {}
            for share, text in sorted(zip(shares, texts), key=lambda pair: -pair[0]):
                if share == 0 or len(best) == LISTED:
                    break
                if text != self._spell(self._ids[m * size : (m + 1) * size]):
                    best.setdefault(text, share)
            found.append([Item(text, share) for text, share in best.items()])
        return found

    def _row(self, name: str, x: Tensor, shape: str) -> Tensor:
        if x.dim() != shape.count(",") + 1 or x.shape[:2] != (1, self._T):
            raise UserError(f"inspect's {name!r} has shape {tuple(x.shape)}; it must be {shape}, with T = {self._T}")
        return x[0].float().cpu()

    def _targets(self, offsets: Sequence[int]) -> list[list[int]]:
        """For each position, those at these offsets that are its targets."""
        valid = self._batch.valid(torch.tensor(offsets, device=self._batch.tokens.device))[0].tolist()
        return [[t + k for k, counts in zip(offsets, row) if counts] for t, row in enumerate(valid)]

    def _figures(self, ahead: int, figures: dict[str, Tensor]) -> list[Cell]:
        rows = {name.replace("_", " "): self._row(name, x, "(1, T)").tolist() for name, x in figures.items()}
        return [
            Cell(figures={name: row[t] for name, row in rows.items() if about}, about=about)
            for t, about in enumerate(self._targets([ahead]))
        ]

    def _list_likeliest(self, cell: Cell, p: Tensor, true: list[int], n: int) -> None:
        best = p.topk(min(n, len(p))).indices.tolist()
        cell.true = [self._spell([token]) for token in true]
        cell.items = [Item(self._spell([token]), p[token].item(), token in true) for token in best]
        cell.nodes = {node: p[int(self._tokenizer.encode(node)[0])].item() for node in self._nodes}

    def _passage(self, batch: Batch, row: int, start: int, length: int) -> str:
        span = slice(start, start + length)
        same_document = batch.document[row, span] == batch.document[row, start]
        return self._spell(batch.tokens[row, span][same_document].tolist())

    def _spell(self, ids: Iterable[int]) -> str:
        return spell(self._tokenizer, ids)


def _nearest_texts(predicted: Tensor, vectors: Tensor, text_of: Callable[[int], str]) -> list[list[str]]:
    """For each of `predicted`, (n, D), the different texts of the nearest `vectors`, (m, D)."""
    distances, text_of = torch.cdist(predicted, vectors.float().cpu()), functools.cache(text_of)
    found = []
    for nearest in distances.topk(min(SEARCHED, len(vectors)), largest=False).indices.tolist():
        texts: dict[str, None] = {}
        for i in nearest:
            texts[text_of(i)] = None
            if len(texts) == NEAREST:
                break
        found.append(list(texts))
    return found


def _bytes(tokenizer: Tokenizer, token: int) -> bytes:
    return tokenizer.vocabulary.get(token) or (b"<end>" if token == tokenizer.eot else b"<id %d>" % token)


def spell(tokenizer: Tokenizer, ids: Iterable[int]) -> str:
    r"""The text of these tokens. A byte that is only part of a character there comes out as \xc3."""
    return b"".join(_bytes(tokenizer, token) for token in ids).decode(errors="backslashreplace")


def completed(tokenizer: Tokenizer, ids: list[int]) -> list[str]:
    """The text that each token completes: a character that is split across tokens goes, whole, to the last of them."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="backslashreplace")
    return [decoder.decode(_bytes(tokenizer, token), final=t == len(ids)) for t, token in enumerate(ids, 1)]
