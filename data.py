"""Turn text into token shards that --data reads in place.

python data.py notes/ book.txt crawl.jsonl.gz --out data/mine --tokenizer gpt2
python data.py reviews.csv --field review --val held-out.csv --out data/reviews
python data.py fineweb-edu --out data/fineweb --tokenizer cl100k_base --max-tokens 10e9
"""

import itertools
import json
import math
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event

import numpy as np
from tqdm import tqdm

from nanofuture.base.errors import Parser, UserError, notice, one_line_errors
from nanofuture.base.files import is_empty, sole_writer, write_atomically
from nanofuture.data import named
from nanofuture.data.files import assign, report
from nanofuture.data.shards import FORMAT, UNFINISHED, ShardWriter
from nanofuture.data.sources import Document, check_encoding, check_fields, read_documents
from nanofuture.data.splits import Piece, split_documents, whole
from nanofuture.data.tokenizer import Tokenizer

SHAKESPEARE = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
HUB = {  # dataset, files, text field
    "tinystories": ("roneneldan/TinyStories", "data/train-*.parquet", "text"),
    "fineweb-edu": ("HuggingFaceFW/fineweb-edu", "sample/100BT/*.parquet", "text"),
    "codeparrot": ("codeparrot/codeparrot-clean", "file-*.json.gz", "content"),
    "climbmix": ("karpathy/climbmix-400b-shuffle", "shard_*.parquet", "text"),
}
NAMES = ("tinyshakespeare", *HUB)
MAX_VAL_TOKENS = 10**7  # later documents all go to training
JOB = 2**18  # characters handed to a thread at once


def readers(name: str, scratch: Path) -> list[named.Reader]:
    """One for each file of a named corpus."""
    if name == "tinyshakespeare":
        return [partial(named.from_the_web, SHAKESPEARE, scratch / name)]
    return named.from_the_hub(*HUB[name])


def documents(files: Iterable[named.Reader]) -> Iterator[Document]:
    for read in files:
        yield from read()


def wanted(
    train: list[named.Reader], val: list[named.Reader], rest: list[named.Reader], full: Event
) -> Iterator[Piece]:
    """The text to tokenise. Training text stops once `full` is set, but validation does not depend on when that is.

    With no `val`, validation is cut from `train`. `rest` is for training only.
    """
    if val:
        yield from whole(documents(val), "val")
        rest = train + rest
    else:
        for piece in split_documents(partial(documents, train)):
            if piece.split == "val" or not full.is_set():
                yield piece
    files = itertools.takewhile(lambda _: not full.is_set(), rest)
    yield from itertools.takewhile(lambda _: not full.is_set(), whole(documents(files), "train"))


def tokenised(pieces: Iterator[Piece], tokenizer: Tokenizer, workers: int) -> Iterator[tuple[Piece, np.ndarray]]:
    """In order, with a bounded amount in flight. Threads suffice, since tiktoken releases the GIL."""

    def next_job() -> list[Piece]:
        job, size = [], 0
        while size < JOB and (piece := next(pieces, None)):
            job.append(piece)
            size += len(piece.text) + 64
        return job

    def encode(job: list[Piece]) -> list[tuple[Piece, np.ndarray]]:
        return [(piece, tokenizer.encode(piece.text)) for piece in job]

    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[list[tuple[Piece, np.ndarray]]]] = deque()
        for job in iter(next_job, []):
            pending.append(pool.submit(encode, job))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def write_shards(
    pieces: Iterator[tuple[Piece, np.ndarray]],
    out: Path,
    tokenizer: Tokenizer,
    max_tokens: float,
    full: Event,
    max_val_tokens: float,
) -> dict[str, ShardWriter]:
    """Sets `full` once training has `max_tokens`, and goes on until validation is full too, or the text ends."""
    train, val = (ShardWriter(out, split, tokenizer.dtype) for split in ("train", "val"))
    eot, val_is_full = np.array([tokenizer.eot], tokenizer.dtype), False
    total = None if math.isinf(max_tokens) else max_tokens
    with closing(train), closing(val), tqdm(total=total, unit=" tokens", unit_scale=True, mininterval=0.5) as bar:
        for piece, ids in pieces:
            writer = val if piece.split == "val" and not val_is_full else train
            room = max_tokens - train.tokens if writer is train else math.inf
            kept = ids if len(ids) <= room else ids[: int(room)]
            writer.write(kept)
            writer.bytes += len(piece.text.encode()) if kept is ids else int(tokenizer.lengths[kept].sum())
            if piece.closes and len(ids) < room:
                writer.write(eot)
            if piece.closes:
                val_is_full = val.tokens >= max_val_tokens
            bar.update(train.tokens - bar.n)
            if train.tokens >= max_tokens:
                full.set()
            if val_is_full and train.tokens >= max_tokens:
                break
    if min(train.tokens, val.tokens) < 2:
        raise UserError(f"the data is too short: training has {train.tokens} tokens, validation {val.tokens}")
    return {"train": train, "val": val}


def prepare(
    sources: list[str],
    out: Path,
    tokenizer_name: str,
    field: str | None,
    max_tokens: float,
    workers: int | None,
    val: list[str],
    encoding: str,
) -> dict[str, ShardWriter]:
    marker, tokenizer, full = out / UNFINISHED, Tokenizer(tokenizer_name), Event()
    check_encoding(encoding)
    for source in [*sources, *val]:
        if source in NAMES:
            notice(named.size_of(source, tokenizer, math.inf if source in val else max_tokens))
        elif not Path(source).exists():
            raise UserError(f"{source} is no file, folder or named corpus ({', '.join(NAMES)})")
    if both := set(sources) & set(val):
        raise UserError(f"{both.pop()} is named both for training and for --val")
    paths, val_paths = ([Path(source) for source in group if source not in NAMES] for group in (sources, val))
    report(roles := assign(paths, val_paths, but=out))
    check_fields(roles.train + roles.val, field, encoding)

    def local(files: Iterable[Path]) -> list[named.Reader]:
        return [partial(read_documents, [file], field or "text", encoding) for file in files]

    with sole_writer(out), TemporaryDirectory() as scratch:
        if not (marker.exists() or is_empty(out)):
            raise UserError(f"{out} is not empty; choose another --out, or delete it")
        marker.touch()
        for stale in itertools.chain(out.glob("train-*.npy"), out.glob("val-*.npy"), out.glob("meta.json")):
            stale.unlink()

        held = local(roles.val) + [read for name in val if name in NAMES for read in readers(name, Path(scratch))]
        train, rest, waiting = [], [], roles.train
        for source in dict.fromkeys(sources):  # in the order given
            if source in NAMES:
                files = readers(source, Path(scratch))
                head = len(files) if held else named.head_length(files)
                train += files[:head]
                rest += files[head:]
            else:
                train += local(file for file in waiting if file.is_relative_to(source))
                waiting = [file for file in waiting if not file.is_relative_to(source)]
        pieces = tokenised(wanted(train, held, rest, full), tokenizer, workers or os.cpu_count() or 1)
        splits = write_shards(pieces, out, tokenizer, max_tokens, full, math.inf if held else MAX_VAL_TOKENS)

        meta = {"format": FORMAT, "tokenizer": tokenizer.name, "dtype": tokenizer.dtype.name, "sources": sources}
        meta |= {"val_sources": val} if val else {}
        meta |= {split: {"tokens": w.tokens, "bytes": w.bytes, "shards": w.shards} for split, w in splits.items()}
        write_atomically(out / "meta.json", lambda file: file.write(json.dumps(meta, indent=2).encode()))
        marker.unlink()
    return splits


def main(argv: list[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help=f"a file, a folder, or one of {', '.join(NAMES)}")
    parser.add_argument("--out", type=Path, required=True, help="a new or empty folder")
    parser.add_argument("--tokenizer", default="gpt2", help="bytes, cl100k_base or any tiktoken name (default: gpt2)")
    parser.add_argument("--val", nargs="+", action="extend", default=[], metavar="SOURCE", help="validate on these")
    parser.add_argument("--field", help="where JSON, tables and Parquet keep the text (default: text)")
    parser.add_argument("--encoding", default="utf-8", help="of the text files, such as cp1252 (default: utf-8)")
    parser.add_argument("--max-tokens", type=float, default=math.inf, help="stop at this many training tokens, as 1e9")
    parser.add_argument("--workers", type=int, help="unset: one for each core")
    with one_line_errors():
        args = parser.parse_args(argv)
        if not args.max_tokens >= 2 or (args.workers is not None and args.workers < 1):
            raise UserError("--max-tokens must be at least 2, and --workers at least 1")
        limit = args.max_tokens if math.isinf(args.max_tokens) else int(args.max_tokens)
        options = args.tokenizer, args.field, limit, args.workers, args.val, args.encoding
        for split, w in prepare(args.sources, args.out, *options).items():
            print(f"{split}: {w.tokens:,} tokens from {w.bytes:,} bytes in {args.out}")


if __name__ == "__main__":
    main()
