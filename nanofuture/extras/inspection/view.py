"""What an inspection finds, as plain data, and the `View` through which a script adds panels to it."""

import codecs
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nanofuture import Batch, UserError
from nanofuture.data.tokenizer import Tokenizer

LISTED = 5  # guesses in a cell
LONGEST_BAG = 16  # predicted tokens in a cell
KEY = "✓ marks a true guess, ␣ a space and ↵ a new line. Surprise is −log₂ of the true token's probability, in bits."


@dataclass
class Item:
    text: str
    share: float | None = None  # its probability
    right: bool = False


@dataclass
class Cell:
    """One panel, at one position. Where the text has ended, there is no truth and there are no metrics."""

    true: list[str] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)
    about: list[int] = field(default_factory=list)  # the positions that it speaks of
    nodes: dict[str, float] = field(default_factory=dict)  # on path-star, each node's probability
    steps: list["Cell"] = field(default_factory=list)  # in the drafts' panel, the guesses 2, 3, ... tokens ahead


@dataclass
class Panel:
    name: str
    heading: str  # of its items
    cells: list[Cell]
    brief: int = LISTED  # how many items a terminal has room for
    explanation: str = ""


@dataclass
class Token:
    id: int
    spelled: str  # by itself
    text: str  # what it adds to the text: nothing, if it leaves a character unfinished

    @property
    def name(self) -> str:
        """With the character that it completes, if that began in an earlier token."""
        whole = f" ({visible(self.text)})" if self.text not in ("", self.spelled) else ""
        return visible(self.spelled) + whole


@dataclass
class Graph:
    """A path-star question, and how the model does at each node of the path over many others."""

    arms: list[str]  # each from the start outwards
    path: str
    tested: int  # graphs
    right: list[float]  # for each node of the path: how often it is the likeliest, given the true nodes before it
    probability: list[float]  # and its mean probability

    def table(self) -> list[str]:
        return [
            f"Over {self.tested:,} test graphs, given the true nodes before it:",
            "  node            " + "".join(f"{step + 1:8}" for step in range(len(self.path))),
            "  is the likeliest" + "".join(f"{x:8.1%}" for x in self.right),
            "  mean probability" + "".join(f"{x:8.1%}" for x in self.probability),
        ]


@dataclass
class Findings:
    objective: str
    tokens: list[Token]
    first: int  # the first position that the model is trained to predict from: on a task, its question's last
    panels: list[Panel]
    graph: Graph | None = None


class View:
    """Each method adds a panel. Their tensors are for the batch that the hook was given, which has one sequence."""

    def __init__(self, batch: Batch, tokenizer: Tokenizer, nodes: str = "") -> None:
        self.panels: list[Panel] = []
        self._batch, self._tokenizer, self._nodes = batch, tokenizer, nodes
        self._true: list[int] = batch.targets[0].tolist()
        self._T = len(self._true) - 1

    def explain(self, text: str) -> None:
        """Replaces the explanation of the latest panel. Say what it shows, and what each of its numbers means."""
        self.panels[-1].explanation = text

    def guess(self, name: str, logits: Tensor, ahead: int, **figures: Tensor) -> None:
        """The likeliest tokens for x_{t+ahead}, from logits (1, T, V), and the surprise at the true one, in bits.

        Each of `figures`, (1, T), is shown beside them by its name.
        """
        cells = self._guesses(name, logits, ahead, figures)
        says = f"The likeliest values of the token {ahead} ahead, and their probabilities."
        self.panels.append(Panel(name, "likeliest", cells, 3 if ahead == 1 else 1, says))

    def drafts(self, name: str, logits: Iterable[Tensor]) -> None:
        """One panel for the guesses 2, 3, ... tokens ahead, from the logits of each, (1, T, V); none without any."""
        by_step = [self._guesses(name, z, ahead, {}) for ahead, z in enumerate(logits, start=2)]
        cells = [Cell(steps=list(steps)) for steps in zip(*by_step)]
        for cell in cells:
            for step in cell.steps:
                cell.true += step.true
                cell.about += step.about
                cell.items.append(step.items[0])
        says = (
            "The rollout, or the extra heads: the likeliest token at each distance from 2 on. A step that reads the "
            "tokens before its target gets the true ones, or its own guesses where the text has ended."
        )
        if cells:
            self.panels.append(Panel(name, "likeliest", cells, len(by_step), says))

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

    def _guesses(self, name: str, logits: Tensor, ahead: int, figures: dict[str, Tensor]) -> list[Cell]:
        log_p = self._row(name, logits, "(1, T, V)").log_softmax(-1)
        cells = self._figures(ahead, figures)
        for t, cell in enumerate(cells):
            true = [self._true[position] for position in cell.about]
            self._list_likeliest(cell, log_p[t].exp(), true, LISTED)
            for token in true:
                cell.figures = {"surprise": 0 - log_p[t, token].item() / math.log(2)} | cell.figures
        return cells

    def _list_likeliest(self, cell: Cell, p: Tensor, true: list[int], n: int) -> None:
        best = p.topk(min(n, len(p))).indices.tolist()
        cell.true = [spell(self._tokenizer, token) for token in true]
        cell.items = [Item(spell(self._tokenizer, token), p[token].item(), token in true) for token in best]
        cell.nodes = {node: p[int(self._tokenizer.encode(node)[0])].item() for node in self._nodes}


def _bytes(tokenizer: Tokenizer, token: int) -> bytes:
    return tokenizer.vocabulary.get(token) or (b"<end>" if token == tokenizer.eot else b"<id %d>" % token)


def spell(tokenizer: Tokenizer, token: int) -> str:
    r"""The text of one token. A byte that is only part of a character there comes out as \xc3."""
    return _bytes(tokenizer, token).decode(errors="backslashreplace")


def completed(tokenizer: Tokenizer, ids: list[int]) -> list[str]:
    """The text that each token completes: a character that is split across tokens goes, whole, to the last of them."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="backslashreplace")
    return [decoder.decode(_bytes(tokenizer, token), final=t == len(ids)) for t, token in enumerate(ids, 1)]


def inert(text: str, keep: str = "") -> str:
    """Codes that a terminal would obey, or that would reorder a line, are written out as escapes."""
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def visible(text: str) -> str:
    """For a token on its own, whose blanks must show too."""
    return inert(text.replace(" ", "␣").replace("\n", "↵"))
