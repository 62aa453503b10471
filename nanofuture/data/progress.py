"""How far data.py has got, so that a preparation that was interrupted can go on."""

import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nanofuture import UserError
from nanofuture.base.disk import write_atomically
from nanofuture.data.shards import UNFINISHED, ShardWriter
from nanofuture.data.splits import Piece
from nanofuture.data.tokenizer import Tokenizer


class Place(NamedTuple):
    """Just after a piece. Part 0 is what validation depends on, and all local text; each later one is a download."""

    part: int = 0
    pieces: int = 0  # of that part
    checksum: int = 0  # of part 0's pieces and the later parts' names, so far


def _placed(parts: dict[str, Iterable[Piece]], start: int) -> Iterator[tuple[Piece, Place]]:
    """The downloads before part `start` are neither fetched nor read."""
    checksum = 0
    for part, (name, pieces) in enumerate(parts.items()):
        checksum = zlib.crc32(name.encode(), checksum)
        for count, piece in enumerate(() if 0 < part < start else pieces, 1):
            if part == 0:
                checksum = zlib.crc32(f"{piece.split}{piece.closes}{piece.text}".encode(), checksum)
            yield piece, Place(part, count, checksum)


class Progress:
    """Each split's writer, and their record in UNFINISHED, which is empty until a shard is whole."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, max_tokens: float) -> None:
        self.path, self.tokenizer, self.max_tokens = folder / UNFINISHED, tokenizer.version(), max_tokens
        try:
            self.saved: dict[str, Any] = json.loads(self.path.read_bytes() or "{}")
        except ValueError as error:
            raise UserError(f"{self.path} is damaged, so the preparation cannot go on; delete {folder}") from error
        if self.saved and self.saved["tokenizer"] != self.tokenizer:
            raise self._refusal(f"with --tokenizer {self.saved['tokenizer']}")
        self.train, self.val = (ShardWriter(folder, s, tokenizer.dtype, self.saved.get(s)) for s in ("train", "val"))
        if self.is_full():
            raise self._refusal(f"that has passed this --max-tokens, at {self.train.tokens:,}")

    def is_full(self) -> bool:
        return self.train.tokens >= self.max_tokens

    def save(self, place: Place) -> None:
        record = {"tokenizer": self.tokenizer, "place": place, "train": self.train.state(), "val": self.val.state()}
        write_atomically(self.path, lambda file: file.write(json.dumps(record).encode()))

    def remaining(self, first: Iterable[Piece], later: dict[str, Iterable[Piece]]) -> Iterator[tuple[Piece, Place]]:
        """The pieces not yet written. `first` is read from its start, to prove that it is the same text."""
        done = Place(*self.saved.get("place", ()))
        placed = _placed({"": first} | later, done.part)
        if self.saved and next((place for _, place in placed if place[:2] >= done[:2]), None) != done:
            raise self._refusal("of other text: the sources, their contents, --val, --field or --encoding differ")
        return placed

    def _refusal(self, difference: str) -> UserError:
        return UserError(
            f"{self.path.parent} holds an unfinished preparation {difference}; "
            "run the earlier command to go on, or delete the folder, or choose another --out"
        )
