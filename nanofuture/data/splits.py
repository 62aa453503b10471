"""Cuts validation out of documents that bring no split of their own, and keeps it out of training. All is streamed."""

import hashlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nanofuture import UserError
from nanofuture.base.console import notice
from nanofuture.data.files import each_of
from nanofuture.data.sources import Document

VAL_EVERY = 50  # documents
TRIAL = 2**20  # characters over which that rule must have given a fair share, unless the text ends sooner
PLENTY = 2**17  # characters of validation that suffice, however small a share they are
MAX_VAL = 4 * 10**7  # characters, or about 10M tokens; later documents all go to training
MAX_VAL_DOCUMENTS = 40_000  # since each document up to the last of these must be remembered
PASSAGES = 20  # that a long text gives to validation


class Piece(NamedTuple):
    split: str  # "train" or "val"
    text: str
    closes: bool  # whether end-of-text follows
    opens: bool = False  # whether a start token comes first; `with_openings` fills this in


class HeldOut:
    """Remembers what validates. It compares pieces, as a document may not fit in memory; most have only one."""

    def __init__(self, digests: Iterable[bytes] = ()) -> None:
        self.digests = set(digests)
        self.pieces = self.characters = self.copies = 0

    def add(self, text: str) -> str:
        self.digests.add(_digest(text))
        self.pieces += 1
        self.characters += len(text)
        return text

    def add_tests(self, files: Sequence[Path], read: Callable[[Path], Iterable[Document]]) -> None:
        """Test files validate nothing, but their copies must not train either."""
        self.digests.update(map(_digest, each_of(files, lambda file: itertools.chain.from_iterable(read(file)))))

    def is_full(self) -> bool:
        return self.characters >= MAX_VAL or self.pieces >= MAX_VAL_DOCUMENTS

    def removed_from(self, document: Document) -> Document:
        copied = False
        for text in document:
            if _digest(text) in self.digests:
                copied = True
            else:
                yield text
        self.copies += copied

    def report(self) -> None:
        if self.copies:
            notice(f"documents left out of training, since they repeat held-out text: {self.copies:,}")


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.strip().encode(), digest_size=12).digest()


def split_documents(documents: Callable[[], Iterator[Document]], held: HeldOut) -> Iterator[Piece]:
    """By document if that is fair to both splits. Few or lopsided documents give passages from all through them."""
    fair, total, count = try_out(by_document(_distinct(documents(), HeldOut(held.digests)), HeldOut()))
    if fair:
        yield from by_document(documents(), held)
    else:  # any document may give a passage, so none may come twice
        yield from _by_passage(_distinct(documents(), held), total, lone=count == 1)


def try_out(pieces: Iterable[Piece]) -> tuple[bool, int, int]:
    """Whether a split is fair and, if it is not, all its characters and documents."""
    total = held = count = 0
    fair = False
    for piece in pieces:
        total += len(piece.text)
        held += len(piece.text) if piece.split == "val" else 0
        count += piece.closes
        expected = total / min(max(count, 10), VAL_EVERY)
        fair = min(expected / 2, PLENTY) <= held <= total / 8
        if fair and total >= TRIAL:
            break
    if not total:
        raise UserError("the data holds no text: every file or record in it is empty")
    return fair, total, count


def by_document(documents: Iterable[Document], held: HeldOut) -> Iterator[Piece]:
    """The second distinct document, and every 50th after it, is validation. Their later copies are left out.

    Once validation is a tenth of the text so far, a long document goes over to training, and no other begins.
    """
    seen: set[bytes] = set()
    trained = 0
    for document in documents:
        split = "train"
        for i, (text, last) in enumerate(marking_the_last(held.removed_from(document))):
            if i == 0 and not held.is_full() and (digest := _digest(text)) not in seen:
                if len(seen) % VAL_EVERY == 1 and held.characters <= trained / 9:
                    split = "val"
                seen.add(digest)
            if split == "train":
                trained += len(text)
                yield Piece("train", text, last)
            else:
                held.add(text)
                enough = held.characters >= trained / 9 or held.is_full()
                yield Piece("val", text, last or enough)
                split = "train" if enough else "val"


def _distinct(documents: Iterable[Document], held: HeldOut) -> Iterator[Document]:
    """Each document less what an earlier one had. `held` remembers them, and counts the copies."""

    def unseen(document: Document) -> Document:
        own = HeldOut()
        yield from map(own.add, held.removed_from(document))
        held.digests |= own.digests

    return map(unseen, documents)


def _by_passage(documents: Iterable[Document], total: int, lone: bool) -> Iterator[Piece]:
    """Divides `total` characters into equal parts. The middle tenth of each is validation."""
    n = min(max(total // 500, 1), PASSAGES)
    length = min(total / 10, MAX_VAL) / n
    cuts = [round((i + 0.5) * total / n + side * length / 2) for i in range(n) for side in (-1, 1)]
    return between(documents, deque(cuts), int(length / 4), lone)


def between(documents: Iterable[Document], cuts: deque[int], slack: int, lone: bool) -> Iterator[Piece]:
    """Validation runs from the first cut to the second, from the third to the fourth, and so on."""
    offset = 0
    for document in documents:
        for text, last in marking_the_last(document):
            start = 0
            while start < len(text):
                split = "val" if len(cuts) % 2 else "train"
                end = len(text)
                if cuts and cuts[0] < offset + end:
                    end = _boundary(text, cuts.popleft() - offset, slack)
                if end > start:
                    yield Piece(split, text[start:end], last and end == len(text) and not lone)
                    start = end
            offset += len(text)


def _boundary(text: str, at: int, slack: int) -> int:
    """The start of the next line, or else of the next word, if one is near."""
    at = max(at, 0)
    for separator in "\n ":
        if (found := text.find(separator, at, at + slack)) >= 0:
            return found + (separator == "\n")  # a token holds the space before its word
    return at


def whole(documents: Iterable[Document], split: str) -> Iterator[Piece]:
    """All of them for one split. As everywhere, a lone document has no end-of-text."""
    marked = itertools.chain.from_iterable(map(marking_the_last, documents))
    count = 0
    for (text, last), following in itertools.pairwise(itertools.chain(marked, [("", False)])):
        count += last
        yield Piece(split, text, last and (count > 1 or bool(following[0])))


def as_given(train: Iterable[Document], val: Iterable[Document], held: HeldOut) -> Iterator[Piece]:
    """A split that the user made. Validation comes first, so that training can go without its copies."""
    yield from whole((map(held.add, document) for document in val), "val")
    yield from whole(map(held.removed_from, train), "train")


def with_openings(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """A piece opens a document if it is the first of its split, or follows one that closes."""
    closed = {"train": True, "val": True}
    for piece in pieces:
        yield piece._replace(opens=closed[piece.split])
        closed[piece.split] = piece.closes


def marking_the_last(document: Document) -> Iterator[tuple[str, bool]]:
    for text, following in itertools.pairwise(itertools.chain(filter(None, document), [""])):
        yield text, not following
