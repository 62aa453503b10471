"""From what --data and --val-data name to a Corpus."""

import itertools
import sysconfig
import tokenize
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from nanofuture.base.errors import UserError
from nanofuture.config import Config
from nanofuture.data.corpus import Corpus, Stream, TaskCorpus
from nanofuture.data.files import assign, find_files, report
from nanofuture.data.shards import open_shards
from nanofuture.data.sources import Document, check_encoding, check_fields, read_documents
from nanofuture.data.splits import Piece, by_document, split_documents, whole
from nanofuture.data.tasks import find_task
from nanofuture.data.tokenizer import Tokenizer

MAX_TEXT = 2**29  # bytes of text that --data reads whole


def open_corpus(
    data: str | Path,
    tokenizer_name: str | None = None,
    val_data: str | Path | None = None,
    encoding: str = "utf-8",
    split_text: Callable[[Path, str], Iterable[Piece]] | None = None,
) -> Corpus:
    """`split_text(path, encoding)` replaces the rules by which text is read and split."""
    data, held = str(data), [Path(val_data)] if val_data else []
    if held and (find_task(data) or find_task(str(val_data))):
        raise UserError("a task brings its own validation, and validates nothing else; leave --val-data out")
    corpus = _prepared(data, tokenizer_name)
    if isinstance(corpus, TaskCorpus):
        return corpus
    tokenizer = corpus.tokenizer if corpus else Tokenizer(tokenizer_name or "bytes")
    prepared_val = _prepared(str(val_data), tokenizer.name) if held else None
    if prepared_val:
        held = []

    if corpus and held:
        val = whole(_checked_documents(assign([], held).val, encoding), "val")
        corpus = Corpus(corpus.train, _in_memory(val, tokenizer, held[0]).val)
    elif not corpus and split_text and not val_data:
        corpus = _in_memory(split_text(_text_path(data), encoding), tokenizer, data)
    elif not corpus:
        corpus = _in_memory(_text(data, held, encoding, has_val=bool(val_data)), tokenizer, data)
    if prepared_val:
        corpus = Corpus(corpus.train, prepared_val.val)
    if min(len(corpus.train), len(corpus.val)) < 2:
        sizes = f"training has {len(corpus.train)} tokens, validation {len(corpus.val)}"
        raise UserError(f"{val_data if val_data and len(corpus.val) < 2 else data} is too short: {sizes}")
    return corpus


def open_whole(data: str, tokenizer_name: str | None, encoding: str = "utf-8") -> Corpus:
    """For scoring: all of `data` as the validation split."""
    corpus = _prepared(data, tokenizer_name)
    if isinstance(corpus, TaskCorpus):
        return corpus
    if not corpus:
        documents = _checked_documents(find_files(_text_path(data)), encoding)
        corpus = _in_memory(whole(documents, "val"), Tokenizer(tokenizer_name or "bytes"), data)
    everything = Stream([*corpus.train.parts, *corpus.val.parts], corpus.tokenizer)
    Config.require(len(everything) >= 2, f"{data} is too short to score: it has {len(everything)} tokens")
    return Corpus(everything, everything)


def _prepared(data: str, tokenizer_name: str | None) -> Corpus | None:
    """A task, the built-in corpus, or shards: whatever has its split already."""
    if task := find_task(data):
        Config.require(tokenizer_name in (None, "bytes"), f"{data} is spelled in bytes, not in {tokenizer_name}")
        return TaskCorpus(task)
    if data == "stdlib":
        return _in_memory(by_document(stdlib(), capped=False), Tokenizer(tokenizer_name or "bytes"), data)
    if not Path(data).is_dir() or not (shards := open_shards(Path(data))):
        return None
    tokenizer = Tokenizer(shards[2] or tokenizer_name or "gpt2")
    if tokenizer_name not in (None, tokenizer.name):
        raise UserError(f"{data} is tokenised with {tokenizer.name}, but this run uses {tokenizer_name}")
    if tokenizer.dtype.itemsize > 2 and shards[0][0].path.suffix == ".bin":
        raise UserError(f".bin shards are read as uint16, too narrow for {tokenizer.name}; save them as .npy")
    return Corpus(Stream(shards[0], tokenizer), Stream(shards[1], tokenizer))


def stdlib() -> Iterator[Document]:
    """The running Python's own library, less its tests and generated tables."""
    root = Path(sysconfig.get_path("stdlib"))
    skipped = ("site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data")
    for top in sorted(root.iterdir()):
        if top.name in skipped or top.name.startswith(("config-", "_sysconfigdata")):
            continue
        for path in sorted(top.rglob("*.py")) if top.is_dir() else [top]:
            if path.suffix == ".py" and path.parent.name not in skipped and "tests" not in path.relative_to(root).parts:
                with tokenize.open(path) as file:
                    yield [file.read()]


def _text(data: str, held: list[Path], encoding: str, has_val: bool) -> Iterator[Piece]:
    roles = assign([_text_path(data)], held)
    if has_val and not held:  # shards validate instead
        roles = roles._replace(val=[], unused=roles.val + roles.unused)
    report(roles)
    train, val = (_checked_documents(files, encoding) for files in (roles.train, roles.val))
    if has_val or roles.val:
        return itertools.chain(whole(train, "train"), whole(val, "val"))
    return split_documents(partial(read_documents, roles.train, encoding=encoding))


def _text_path(data: str) -> Path:
    path = Path(data)
    if not path.exists() and data.lower().startswith(("star", "sibling")):
        raise UserError(f"{data} is neither a file nor a task; tasks are spelled like star-2-4 and siblings-4")
    if path.suffix in (".bin", ".npy"):
        raise UserError(f"{path} is one shard; pass its folder: --data {path.parent}")
    return path


def _checked_documents(files: list[Path], encoding: str) -> Iterator[Document]:
    check_encoding(encoding)
    check_fields(within_limit(files, "the text"), None, encoding)
    return read_documents(files, encoding=encoding)


def within_limit(files: list[Path], name: str) -> list[Path]:
    if sum(file.stat().st_size for file in files) > MAX_TEXT:
        raise _too_much(files[0] if len(files) == 1 else name)
    return files


def _too_much(name: str | Path) -> UserError:
    return UserError(f"{name} is over {MAX_TEXT >> 20} MiB, the most that --data reads whole; run data.py on it")


def _in_memory(text: Iterable[Piece], tokenizer: Tokenizer, name: str | Path) -> Corpus:
    splits, read = {"train": bytearray(), "val": bytearray()}, 0
    for piece in text:
        if (read := read + len(piece.text)) > MAX_TEXT:  # a compressed file
            raise _too_much(name)
        splits[piece.split] += tokenizer.encode(piece.text).astype(tokenizer.dtype).data
        splits[piece.split] += np.array([tokenizer.eot] * piece.closes, tokenizer.dtype).data
    return Corpus(*(Stream([np.frombuffer(ids, tokenizer.dtype)], tokenizer) for ids in splits.values()))
