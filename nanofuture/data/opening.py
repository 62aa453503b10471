"""From what --data and --val-data name to a Corpus."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nanofuture import Config, UserError
from nanofuture.data import stdlib
from nanofuture.data.chats import ChatCorpus, holds_chats, is_chat
from nanofuture.data.corpus import Corpus, Stream
from nanofuture.data.examples import TaskCorpus
from nanofuture.data.files import Roles, assign, find_files, report
from nanofuture.data.pairs import Fields, PairCorpus
from nanofuture.data.shards import open_shards
from nanofuture.data.sources import MAX_TEXT, Document, read_documents, report_plain_text
from nanofuture.data.splits import MAX_VAL, HeldOut, Piece, as_given, split_documents, with_openings
from nanofuture.data.task import Task
from nanofuture.data.task_files import find_task, names_a_task
from nanofuture.data.tokenizer import PIECE, Name, Tokenizer, pieces

WHERE_FROM = ("data", "val_data", "encoding", "prompt_field", "answer_field")  # the flags that name a run's data


class Rules(NamedTuple):
    """How text is read and split. A stored run brings the rules that it was started under."""

    assign: Callable[[list[Path], list[Path]], Roles] = assign
    read: Callable[..., Iterator[Document]] = read_documents
    split: Callable[[Callable[[], Iterator[Document]], HeldOut], Iterable[Piece]] = split_documents
    as_given: Callable[[Iterable[Document], Iterable[Document], HeldOut], Iterable[Piece]] = as_given
    stdlib_val: Callable[[list[str]], Iterable[int]] = stdlib.held_out
    tokenizer: type[Tokenizer] = Tokenizer
    pairs: type[PairCorpus] = PairCorpus
    chats: type[ChatCorpus] = ChatCorpus
    is_chat: Callable[[dict[str, Any]], bool] = is_chat


RULES = Rules()


def kind_of(data: str, fields: Fields | None, encoding: str, rules: Rules = RULES) -> Any:
    """What --data is: a "task", "pairs", "chats", or "text", which may be in shards. A run stores it as `data_kind`."""
    if names_a_task(data):
        return "task"
    if fields:
        return "pairs"
    with suppress(UserError):  # opening the data will name its fault
        if data != "stdlib" and holds_chats(assign([Path(data)]).train, encoding, rules.is_chat):
            return "chats"
    return "text"


def open_corpus(
    data: str | Path,
    tokenizer_name: Name = None,
    val_data: str | Path | None = None,
    encoding: str = "utf-8",
    rules: Rules = RULES,
    fields: Fields | None = None,
    kind: str | None = None,
    whole: bool = False,
) -> Corpus:
    """`fields` name a pair's prompt and answer. `kind` is from `kind_of`. With `whole`, all of the data validates."""
    data, val_data = str(data), str(val_data or "")
    kind = kind or kind_of(data, fields, encoding, rules)
    if kind == "unconfirmed task":
        raise UserError(
            f"this run's task is the code in {data}, which has been edited, moved or copied since; "
            "if you trust it, name it with --data"
        )
    if val_data and (kind == "task" or names_a_task(val_data)):
        raise UserError("a task brings its own validation, and validates nothing else; leave --val-data out")
    if kind == "task":
        task = find_task(data)
        return TaskCorpus(task, rules.tokenizer(_tokenizer_for(task, data, tokenizer_name)))
    if whole:
        rules = rules._replace(assign=lambda paths, _: Roles([], [f for path in paths for f in find_files(path)], []))
    if kind == "text":
        return _open_text(data, val_data, tokenizer_name, encoding, rules, whole)
    report(roles := rules.assign([Path(data)], [Path(val_data)] if val_data else []))
    tokenizer = rules.tokenizer(tokenizer_name)
    return rules.pairs(roles, fields, encoding, tokenizer) if fields else rules.chats(roles, encoding, tokenizer)


def _open_text(data: str, val_data: str, tokenizer_name: Name, encoding: str, rules: Rules, whole: bool) -> Corpus:
    corpus = _shards(data, tokenizer_name, rules)
    tokenizer = corpus.tokenizer if corpus else rules.tokenizer(tokenizer_name)
    val_shards = _shards(val_data, tokenizer.name, rules) if val_data else None
    held = HeldOut()
    if val_shards and not corpus:
        for piece in _decoded(val_shards.val):
            held.add(piece)
    as_text = _text("" if corpus else data, "" if val_shards else val_data, bool(val_data), encoding, rules, held)
    text = _in_memory(as_text, tokenizer)
    held.report()

    corpus = corpus or text
    if val_data:
        corpus = Corpus(corpus.train, (val_shards or text).val)
    if whole:  # shards and the built-in corpus come in two splits all the same
        everything = Stream([*corpus.train.parts, *corpus.val.parts], tokenizer)
        corpus = Corpus(everything, everything)
    if min(len(corpus.train), len(corpus.val)) < 2:
        sizes = f"training has {len(corpus.train)} tokens, validation {len(corpus.val)}"
        sizes += ", once what repeats validation text is left out" if held.copies else ""
        raise UserError(f"{val_data if val_data and len(corpus.val) < 2 else data} is too short: {sizes}")
    return corpus


def _shards(data: str, tokenizer_name: Name, rules: Rules) -> Corpus | None:
    if data == "stdlib" or not Path(data).is_dir() or not (shards := open_shards(Path(data))):
        return None
    tokenizer = rules.tokenizer(shards[2] or tokenizer_name or "gpt2")
    if tokenizer_name not in (None, tokenizer.name):
        if not tokenizer.shares_ids_with(tokenizer_name):
            raise UserError(f"{data} is tokenised with {tokenizer.name}, but this run uses {tokenizer_name}")
        tokenizer = rules.tokenizer(tokenizer_name)
    if tokenizer.dtype.itemsize > 2 and shards[0][0].path.suffix == ".bin":
        raise UserError(f".bin shards are read as uint16, too narrow for {tokenizer.name}; save them as .npy")
    return Corpus(Stream(shards[0], tokenizer), Stream(shards[1], tokenizer))


def _tokenizer_for(task: Task, data: str, name: Name) -> Name:
    words = [*task.vocabulary]
    if words:
        distinct = all(isinstance(word, str) and word for word in words) and len(set(words)) == len(words)
        Config.require(distinct, f"the vocabulary of {data} must list strings, each once and none empty")
        Config.require(name in (None, words), f"{data} has tokens of its own, which are not this run's")
        return words
    Config.require(not task.kind or name in (None, "bytes"), f"{data} is spelled in bytes, not in {name!s:.60}")
    return name


def _text(data: str, val_data: str, has_val: bool, encoding: str, rules: Rules, held: HeldOut) -> Iterable[Piece]:
    """Both splits, as far as they come from text. `data` or `val_data` is empty where shards stand in its place."""
    paths, val_paths = ([] if name in ("", "stdlib") else [Path(name)] for name in (data, val_data))
    if paths and not paths[0].exists():
        raise UserError(f"{data} does not exist, and is no task; those are spelled like star-2-4, siblings-4 and a5-4")
    roles = rules.assign(paths, val_paths)
    if has_val and not val_paths:  # the folder's own validation files give way
        roles = roles._replace(val=[], unused=roles.val + roles.unused)
    report(roles)
    held.add_tests(roles.test, lambda file: rules.read([file], encoding=encoding))
    train, val = (_checked_documents(files, encoding, rules) for files in (roles.train, roles.val))
    if data == "stdlib":
        train, own_val = _stdlib(rules)
        val = val if has_val else own_val
    if val_data == "stdlib":
        val = _stdlib(rules)[1]
    if paths and not has_val and not roles.val:
        return rules.split(partial(rules.read, roles.train, encoding=encoding), held)
    return rules.as_given(train, val, held)


def _stdlib(rules: Rules) -> tuple[Iterator[Document], Iterator[Document]]:
    texts = stdlib.modules()
    val = sorted(rules.stdlib_val(texts))
    return ([text] for i, text in enumerate(texts) if i not in val), ([texts[i]] for i in val)


def _decoded(stream: Stream) -> Iterator[str]:
    """The pieces of text that its documents were made from, as far as data.py ever cuts validation."""
    tokenizer = stream.tokenizer
    ids = stream.read(0, MAX_VAL) if len(stream) else np.zeros(0, int)
    ends = np.flatnonzero(ids == tokenizer.eot)
    for start, end in itertools.pairwise([-1, *ends, len(ids)]):
        blocks = (ids[i : min(i + PIECE, end)].tolist() for i in range(start + 1, end, PIECE))
        yield from pieces(tokenizer.stream_bytes(b"".join(tokenizer.vocabulary.get(i, b"") for i in b) for b in blocks))


def _checked_documents(files: list[Path], encoding: str, rules: Rules) -> Iterator[Document]:
    _check_size(sum(file.stat().st_size for file in files))
    report_plain_text(files, [], encoding)
    return rules.read(files, encoding=encoding)


def _check_size(size: int) -> None:
    if size > MAX_TEXT:
        raise UserError(f"the text is over {MAX_TEXT >> 20} MiB, the most that --data reads whole; run data.py on it")


def _in_memory(text: Iterable[Piece], tokenizer: Tokenizer) -> Corpus:
    splits, read = {"train": bytearray(), "val": bytearray()}, 0
    for piece in with_openings(text):
        _check_size(read := read + len(piece.text))  # a compressed file may have passed the first check
        ids = tokenizer.encode_piece(piece.text, piece.opens, piece.closes)
        splits[piece.split] += ids.astype(tokenizer.dtype).data
        if piece.closes:
            splits[piece.split] += tokenizer.separator.data
    return Corpus(*(Stream([np.frombuffer(ids, tokenizer.dtype)], tokenizer) for ids in splits.values()))
