"""Cuts validation out of documents that bring no split of their own, streamed."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from nanofuture.base.errors import UserError
from nanofuture.data.sources import Document

VAL_EVERY = 50  # documents
TRIAL = 2**20  # characters over which that rule must have given a fair share, unless the text ends sooner
PLENTY = 2**17  # characters of validation that suffice, however small a share they are


class Piece(NamedTuple):
    split: str  # "train" or "val"
    text: str
    closes: bool  # whether end-of-text follows


def split_documents(documents: Callable[[], Iterator[Document]]) -> Iterator[Piece]:
    """By document if that is fair to both splits. Few or lopsided documents give the last tenth of their text."""
    total = held = count = 0
    fair = False
    for piece in by_document(documents()):
        total += len(piece.text)
        held += len(piece.text) if piece.split == "val" else 0
        count += piece.closes
        expected = total / min(max(count, 10), VAL_EVERY)
        fair = min(expected / 2, PLENTY) <= held <= total / 8
        if fair and total >= TRIAL:
            break
    yield from by_document(documents()) if fair else last_tenth(documents(), total, lone=count == 1)


def by_document(documents: Iterable[Document], capped: bool = True) -> Iterator[Piece]:
    """The second document, and every 50th after it, is validation.

    Once that is a tenth of the text so far, a long document goes over to training and, if `capped`, no other begins.
    """
    index, sizes = 0, {"train": 0, "val": 0}
    for document in documents:
        room = not capped or sizes["val"] <= sizes["train"] / 9
        split = "val" if index % VAL_EVERY == 1 and room else "train"
        for text, last in _marking_the_last(document):
            sizes[split] += len(text)
            enough = split == "val" and sizes["val"] >= sizes["train"] / 9
            yield Piece(split, text, last or enough)
            split = "train" if enough else split
            index += last


def last_tenth(documents: Iterable[Document], total: int, lone: bool) -> Iterator[Piece]:
    """Of `total` characters."""
    if not total:
        raise UserError("the data holds no text: every file or record in it is empty")
    left = total * 9 // 10
    for document in documents:
        for text, last in _marking_the_last(document):
            train, val = text[:left], text[left:]
            if train:
                yield Piece("train", train, last and not lone and not val)
            if val:
                yield Piece("val", val, last and not lone)
            left -= len(train)


def whole(documents: Iterable[Document], split: str) -> Iterator[Piece]:
    """All of them for one split. As everywhere, a lone document has no end-of-text."""
    marked = itertools.chain.from_iterable(map(_marking_the_last, documents))
    count = 0
    for (text, last), following in itertools.pairwise(itertools.chain(marked, [("", False)])):
        count += last
        yield Piece(split, text, last and (count > 1 or bool(following[0])))


def _marking_the_last(document: Document) -> Iterator[tuple[str, bool]]:
    for text, following in itertools.pairwise(itertools.chain(filter(None, document), [""])):
        yield text, not following
