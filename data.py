"""Turn text into token shards that --data reads in place.

python data.py notes/ book.txt crawl.jsonl.gz --out data/mine --tokenizer gpt2
python data.py reviews.csv --field review --val held-out.csv --out data/reviews
python data.py fineweb-edu --out data/fineweb --tokenizer cl100k_base --max-tokens 10e9

If it is interrupted, run the same command again: it goes on from its last whole shard.
"""

import argparse
import fnmatch
import math
import os
import urllib.request
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from nanofuture.base.arguments import Parser
from nanofuture.base.console import need, notice, one_line_errors, out_of_memory
from nanofuture.base.disk import is_empty, sole_writer
from nanofuture.data import shards
from nanofuture.data.chats import holds_chats
from nanofuture.data.files import assign, report
from nanofuture.data.progress import Place, Progress
from nanofuture.data.shards import UNFINISHED, write_meta
from nanofuture.data.sources import Document, read_documents, report_plain_text
from nanofuture.data.splits import HeldOut, Piece, as_given, split_documents, whole, with_openings
from nanofuture.data.tokenizer import Tokenizer, pieces
from nanofuture.flags import UserError

SHAKESPEARE = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
NAMED = {  # each corpus's Hub data set, files and text field
    "tinyshakespeare": (SHAKESPEARE, "", ""),
    "tinystories": ("roneneldan/TinyStories", "data/train-*.parquet", "text"),
    "fineweb-edu": ("HuggingFaceFW/fineweb-edu", "sample/100BT/*.parquet", "text"),
    "codeparrot": ("codeparrot/codeparrot-clean", "file-*.json.gz", "content"),
    "climbmix": ("karpathy/climbmix-400b-shuffle", "shard_*.parquet", "text"),
}
JOB = 2**18  # characters handed to a thread at once
Encoded = tuple[Piece, Place, np.ndarray]
Reader = Callable[[], Iterator[Document]]  # one file's documents; the first call fetches it


@contextmanager
def downloading(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each HTTP library has exceptions of its own
        way_out = "run the same command again to go on, or fetch its files and pass them instead"
        raise UserError(f"cannot download {what} ({error}); {way_out}") from error


def readers(name: str) -> dict[str, Reader]:
    """One for each file of a named corpus."""
    repo, pattern, field = NAMED[name]
    if name == "tinyshakespeare":
        with downloading(repo), urllib.request.urlopen(repo, timeout=60) as response:
            text = response.read().decode()
        return {name: lambda: iter([pieces([text])])}
    need("data", "huggingface_hub")
    import huggingface_hub as hub

    def read(file: str) -> Iterator[Document]:
        with downloading(repo):
            path = Path(hub.hf_hub_download(repo, file, repo_type="dataset"))
        return read_documents([path], [field])

    with downloading(repo):
        files = sorted(fnmatch.filter(hub.list_repo_files(repo, repo_type="dataset"), pattern))
    return {f"{repo}/{file}": partial(read, file) for file in files}


def documents(files: Iterable[Reader]) -> Iterator[Document]:
    for read in files:
        yield from read()


def wanted(
    train: list[Reader], val: list[Reader], rest: dict[str, Reader], held: HeldOut, progress: Progress
) -> Iterator[tuple[Piece, Place]]:
    """The text to tokenise. Training text stops at --max-tokens, but validation does not depend on when that is.

    With no `val`, validation is cut from `train`. `rest` is for training only.
    """

    def for_training(read: Reader) -> Iterator[Piece]:
        if not progress.is_full():  # or it would be downloaded for nothing
            yield from with_openings(whole(map(held.removed_from, read()), "train"))

    texts = partial(documents, train)
    first = as_given(texts(), documents(val), held) if val else split_documents(texts, held)
    later: dict[str, Iterable[Piece]] = {name: for_training(read) for name, read in rest.items()}
    for piece, place in progress.remaining(with_openings(first), later):
        if piece.split == "val" or not progress.is_full():
            yield piece, place
        elif val or place.part or held.is_full():  # no validation is still to come
            break
    held.report()


def tokenised(text: Iterator[tuple[Piece, Place]], tokenizer: Tokenizer, workers: int) -> Iterator[Encoded]:
    """In order, with a bounded amount in flight. Threads suffice, since the tokenizers release the GIL."""

    def next_job() -> list[tuple[Piece, Place]]:
        job, size = [], 0
        while size < JOB and (placed := next(text, None)):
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


def write_shards(encoded: Iterator[Encoded], tokenizer: Tokenizer, progress: Progress) -> None:
    """Records the progress after each whole shard of the training split."""
    train, val, max_tokens = progress.train, progress.val, progress.max_tokens
    with tqdm(total=max_tokens, initial=train.tokens, unit=" tokens", unit_scale=True, mininterval=0.5) as bar:
        for piece, place, ids in encoded:
            writer, before = val if piece.split == "val" else train, train.tokens
            room = max_tokens - train.tokens if writer is train else math.inf
            kept = ids if len(ids) <= room else ids[: int(room)]
            writer.write(kept)
            writer.bytes += len(piece.text.encode()) if kept is ids else int(tokenizer.lengths[kept].sum())
            if piece.closes and len(ids) + len(tokenizer.separator) <= room:
                writer.write(tokenizer.separator)
            bar.update(train.tokens - before)
            if train.tokens // shards.SHARD_TOKENS > before // shards.SHARD_TOKENS and not progress.is_full():
                progress.save(place)
    if min(train.tokens, val.tokens) < 2:
        raise UserError(f"the data is too short: training has {train.tokens} tokens, validation {val.tokens}")


def prepare(args: argparse.Namespace) -> None:
    sources, val, out, encoding = args.sources, args.val, args.out, args.encoding
    marker, tokenizer = out / UNFINISHED, Tokenizer(args.tokenizer)
    for source in [*sources, *val]:
        if source not in NAMED and not Path(source).exists():
            raise UserError(f"{source} is no file, folder or named corpus ({', '.join(NAMED)})")
    if both := set(sources) & set(val) & set(NAMED):
        raise UserError(f"{both.pop()} is named both for training and for --val")
    paths, val_paths = ([Path(source) for source in group if source not in NAMED] for group in (sources, val))
    report(roles := assign(paths, val_paths, but=out))
    report_plain_text(roles.train + roles.val, args.field, encoding)
    if not args.field and holds_chats(roles.train, encoding):
        raise UserError("these records are chats, which need no shards; pass them straight to --data")

    def local(files: Iterable[Path]) -> list[Reader]:
        return [partial(read_documents, [file], args.field, encoding) for file in files]

    with sole_writer(out):
        if not (marker.exists() or is_empty(out)):
            raise UserError(f"{out} is not empty; choose another --out, or delete it")
        marker.touch()
        progress = Progress(out, tokenizer, args.max_tokens)
        if progress.saved:
            notice(f"going on from the {progress.train.tokens:,} training tokens in {out}")

        train, held, rest = local(roles.train), local(roles.val), dict[str, Reader]()
        held += [read for name in val if name in NAMED for read in readers(name).values()]
        for name in filter(NAMED.__contains__, dict.fromkeys(sources)):
            # Validation is cut from a corpus's first file alone, so that --max-tokens caps the download.
            (_, first), *others = readers(name).items()
            train.append(first)
            rest.update(others)
        tested = HeldOut()
        tested.add_tests(roles.test, lambda file: documents(local([file])))
        text = wanted(train, held, rest, tested, progress)
        write_shards(tokenised(text, tokenizer, args.workers), tokenizer, progress)
        tokenizer.keep_in(out)
        writers = [progress.train, progress.val]
        write_meta(out, tokenizer.name, writers, sources=sources, **({"val_sources": val} if val else {}))
        marker.unlink()
    for w in writers:
        print(f"{w.split}: {w.tokens:,} tokens from {w.bytes:,} bytes in {out}")


def main(argv: list[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help=f"a file, a folder, or one of {', '.join(NAMED)}")
    parser.add_argument("--out", type=Path, required=True, help="a new or empty folder, or an unfinished one")
    parser.add_argument("--tokenizer", default="gpt2", help="bytes, a tiktoken name or a model (default: gpt2)")
    parser.add_argument("--val", nargs="+", action="extend", default=[], metavar="SOURCE", help="validate on these")
    fields = "where JSON, tables and Parquet keep the text (default: text); repeat it to join fields, one to a line"
    parser.add_argument("--field", action="append", default=[], help=fields)
    parser.add_argument("--encoding", default="utf-8", help="of the text files, such as cp1252 (default: utf-8)")
    parser.add_argument("--max-tokens", type=int, default=math.inf, help="stop at this many training tokens, as 1e9")
    parser.add_argument("--workers", type=int, default=os.cpu_count() or 1, help="unset: one for each core")
    with one_line_errors():
        args = parser.parse_args(argv)
        if args.max_tokens < 2 or args.workers < 1:
            raise UserError("--max-tokens must be at least 2, and --workers at least 1")
        try:
            prepare(args)
        except (MemoryError, RuntimeError) as error:
            if not out_of_memory(error) and "can't start new thread" not in str(error):
                raise
            raise UserError(
                "out of memory; lower --workers, or save a large JSON array as JSON Lines, then run it again to go on"
            ) from error


if __name__ == "__main__":
    main()
