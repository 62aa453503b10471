"""Turn text into token shards that --data reads in place.

python data.py notes/ book.txt crawl.jsonl.gz --out data/mine --tokenizer gpt2
python data.py reviews.csv --field review --val held-out.csv --out data/reviews
python data.py fineweb-edu --out data/fineweb --tokenizer cl100k_base --max-tokens 10e9

If it is interrupted, run the same command again: it goes on from its last whole shard.
"""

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

from nanofuture.base.arguments import Parser
from nanofuture.base.console import notice, one_line_errors, out_of_memory
from nanofuture.base.disk import is_empty, sole_writer
from nanofuture.data import downloads, shards
from nanofuture.data.files import assign, report
from nanofuture.data.progress import Place, Progress
from nanofuture.data.shards import UNFINISHED, ShardWriter, write_meta
from nanofuture.data.sources import Document, check_encoding, check_fields, read_documents
from nanofuture.data.splits import HeldOut, Piece, as_given, marking_the_last, split_documents, with_openings
from nanofuture.data.tokenizer import Tokenizer
from nanofuture.flags import UserError

SHAKESPEARE = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
HUB = {  # dataset, files, text field
    "tinystories": ("roneneldan/TinyStories", "data/train-*.parquet", "text"),
    "fineweb-edu": ("HuggingFaceFW/fineweb-edu", "sample/100BT/*.parquet", "text"),
    "codeparrot": ("codeparrot/codeparrot-clean", "file-*.json.gz", "content"),
    "climbmix": ("karpathy/climbmix-400b-shuffle", "shard_*.parquet", "text"),
}
NAMES = ("tinyshakespeare", *HUB)
JOB = 2**18  # characters handed to a thread at once
Encoded = tuple[Piece, Place, np.ndarray]


def readers(name: str, scratch: Path) -> dict[str, downloads.Reader]:
    """One for each file of a named corpus."""
    if name == "tinyshakespeare":
        return {name: partial(downloads.from_the_web, SHAKESPEARE, scratch / name)}
    return downloads.from_the_hub(*HUB[name])


def documents(files: Iterable[downloads.Reader]) -> Iterator[Document]:
    for read in files:
        yield from read()


def wanted(
    train: list[downloads.Reader],
    val: list[downloads.Reader],
    rest: dict[str, downloads.Reader],
    held: HeldOut,
    progress: Progress,
    full: Event,
) -> Iterator[tuple[Piece, Place]]:
    """The text to tokenise. Training text stops once `full` is set, but validation does not depend on when that is.

    With no `val`, validation is cut from `train`. `rest` is for training only.
    """

    def for_training(read: downloads.Reader) -> Iterator[Piece]:
        if not full.is_set():  # or it would be downloaded for nothing
            for document in map(held.removed_from, read()):
                yield from (Piece("train", text, last) for text, last in marking_the_last(document))

    first = (
        as_given(documents(train), documents(val), held) if val else split_documents(partial(documents, train), held)
    )
    later: dict[str, Iterable[Piece]] = {name: with_openings(for_training(read)) for name, read in rest.items()}
    for piece, place in progress.remaining(with_openings(first), later):
        if piece.split == "val" or not full.is_set():
            yield piece, place
        elif val or place.part or held.is_full():  # no validation is still to come
            break
    held.report()


def tokenised(pieces: Iterator[tuple[Piece, Place]], tokenizer: Tokenizer, workers: int) -> Iterator[Encoded]:
    """In order, with a bounded amount in flight. Threads suffice, since the tokenizers release the GIL."""

    def next_job() -> list[tuple[Piece, Place]]:
        job, size = [], 0
        while size < JOB and (placed := next(pieces, None)):
            job.append(placed)
            size += len(placed[0].text) + 64
        return job

    def encode(job: list[tuple[Piece, Place]]) -> list[Encoded]:
        return [(piece, place, tokenizer.encode_piece(piece.text, piece.opens, piece.closes)) for piece, place in job]

    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[list[Encoded]]] = deque()
        for job in iter(next_job, []):
            pending.append(pool.submit(encode, job))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def write_shards(
    pieces: Iterator[Encoded], out: Path, tokenizer: Tokenizer, max_tokens: float, full: Event, progress: Progress
) -> list[ShardWriter]:
    """Sets `full` once training has `max_tokens`, and records the progress after each whole shard of it."""
    train, val = (ShardWriter(out, split, tokenizer.dtype, progress.saved.get(split)) for split in ("train", "val"))
    total = None if math.isinf(max_tokens) else max_tokens
    bar = tqdm(total=total, initial=train.tokens, unit=" tokens", unit_scale=True, mininterval=0.5)
    with closing(train), closing(val), bar:
        for piece, place, ids in pieces:
            writer, before = val if piece.split == "val" else train, train.tokens
            room = max_tokens - train.tokens if writer is train else math.inf
            kept = ids if len(ids) <= room else ids[: int(room)]
            writer.write(kept)
            writer.bytes += len(piece.text.encode()) if kept is ids else int(tokenizer.lengths[kept].sum())
            if piece.closes and len(ids) + len(tokenizer.separator) <= room:
                writer.write(tokenizer.separator)
            bar.update(train.tokens - before)
            if train.tokens >= max_tokens:
                full.set()
            elif train.tokens // shards.SHARD_TOKENS > before // shards.SHARD_TOKENS:
                progress.save(place, [train, val])
    if min(train.tokens, val.tokens) < 2:
        raise UserError(f"the data is too short: training has {train.tokens} tokens, validation {val.tokens}")
    return [train, val]


def prepare(
    sources: list[str],
    out: Path,
    tokenizer_name: str,
    fields: list[str],
    max_tokens: float,
    workers: int | None,
    val: list[str],
    encoding: str,
) -> list[ShardWriter]:
    marker, tokenizer, full = out / UNFINISHED, Tokenizer(tokenizer_name), Event()
    check_encoding(encoding)
    for source in [*sources, *val]:
        if source in NAMES:
            notice(downloads.size_of(source, tokenizer, math.inf if source in val else max_tokens))
        elif not Path(source).exists():
            raise UserError(f"{source} is no file, folder or named corpus ({', '.join(NAMES)})")
    if both := set(sources) & set(val):
        raise UserError(f"{both.pop()} is named both for training and for --val")
    paths, val_paths = ([Path(source) for source in group if source not in NAMES] for group in (sources, val))
    report(roles := assign(paths, val_paths, but=out))
    check_fields(roles.train + roles.val, fields, encoding)

    def local(files: Iterable[Path]) -> list[downloads.Reader]:
        return [partial(read_documents, [file], fields or ["text"], encoding) for file in files]

    with sole_writer(out), TemporaryDirectory() as scratch:
        if not (marker.exists() or is_empty(out)):
            raise UserError(f"{out} is not empty; choose another --out, or delete it")
        marker.touch()
        progress = Progress(out, tokenizer.version(), max_tokens)
        if progress.saved:
            notice(f"going on from the {progress.saved['train']['tokens']:,} training tokens in {out}")

        held = local(roles.val)
        held += [read for name in val if name in NAMES for read in readers(name, Path(scratch)).values()]
        rest: dict[str, downloads.Reader] = {}
        train, waiting = [], roles.train
        for source in dict.fromkeys(sources):  # in the order given
            if source in NAMES:
                files = readers(source, Path(scratch))
                head = 1 if held else downloads.head_length(list(files.values()))
                train += list(files.values())[:head]
                rest |= dict(list(files.items())[head:])
            else:
                train += local(file for file in waiting if file.is_relative_to(source))
                waiting = [file for file in waiting if not file.is_relative_to(source)]
        tested = HeldOut()
        tested.add_tests(roles.test, lambda file: documents(local([file])))
        text = wanted(train, held, rest, tested, progress, full)
        pieces = tokenised(text, tokenizer, workers or os.cpu_count() or 1)
        writers = write_shards(pieces, out, tokenizer, max_tokens, full, progress)
        tokenizer.keep_in(out)
        write_meta(out, tokenizer.name, writers, sources=sources, **({"val_sources": val} if val else {}))
        marker.unlink()
    return writers


def main(argv: list[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help=f"a file, a folder, or one of {', '.join(NAMES)}")
    parser.add_argument("--out", type=Path, required=True, help="a new or empty folder, or an unfinished one")
    parser.add_argument("--tokenizer", default="gpt2", help="bytes, a tiktoken name or a model (default: gpt2)")
    parser.add_argument("--val", nargs="+", action="extend", default=[], metavar="SOURCE", help="validate on these")
    parser.add_argument(
        "--field",
        action="append",
        default=[],
        help="where JSON, tables and Parquet keep the text (default: text); repeat it to join fields, one to a line",
    )
    parser.add_argument("--encoding", default="utf-8", help="of the text files, such as cp1252 (default: utf-8)")
    parser.add_argument("--max-tokens", type=float, default=math.inf, help="stop at this many training tokens, as 1e9")
    parser.add_argument("--workers", type=int, help="unset: one for each core")
    with one_line_errors():
        args = parser.parse_args(argv)
        if not args.max_tokens >= 2 or (args.workers is not None and args.workers < 1):
            raise UserError("--max-tokens must be at least 2, and --workers at least 1")
        limit = args.max_tokens if math.isinf(args.max_tokens) else int(args.max_tokens)
        options = args.tokenizer, args.field, limit, args.workers, args.val, args.encoding
        try:
            writers = prepare(args.sources, args.out, *options)
        except (MemoryError, RuntimeError) as error:
            if not out_of_memory(error) and "can't start new thread" not in str(error):
                raise
            raise UserError(
                "out of memory; lower --workers, or save a large JSON array as JSON Lines, then run it again to go on"
            ) from error
        for w in writers:
            print(f"{w.split}: {w.tokens:,} tokens from {w.bytes:,} bytes in {args.out}")


if __name__ == "__main__":
    main()
