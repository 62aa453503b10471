"""All that runs stored by earlier releases need: the flags that they lack, how they read text, and what they computed.

Shards have had one format, so they need nothing.
"""

import codecs
import hashlib
import itertools
import json
import math
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nanofuture import Transformer, UserError
from nanofuture.base.arguments import kinds
from nanofuture.config import CLASSIC, Config
from nanofuture.data import files, sources, split_names, splits
from nanofuture.data.chats import NO_CHAT, ROLES, ChatCorpus, Turns
from nanofuture.data.examples import TaskCorpus
from nanofuture.data.opening import RULES, Rules
from nanofuture.data.pairs import PairCorpus
from nanofuture.data.puzzles import built_in
from nanofuture.data.sources import Document
from nanofuture.data.splits import HeldOut, Piece
from nanofuture.data.tokenizer import Name, Tokenizer, pieces

# How a run behaved whose config.json lacks one of the shared flags, where that is not the default.
BEFORE_THE_FLAG = {"data_rules": 1, "head_dim": None, "norm_eps": 1e-6, "rope_base": 10_000.0} | CLASSIC
BEFORE_THE_FLAG |= {"pretrained": False, "embed_lr_scale": None}
RELEASED_LOGITS = [-0.874225, -0.449259, -0.691437, -0.174158]  # what 9b526c8 gives for the model below


def as_it_behaved(info: dict[str, Any]) -> dict[str, Any]:
    """The flags in a run's config.json, with those that it lacks."""
    flags = dict(info["flags"])
    chats, data = flags.pop("chats", False), str(flags.get("data"))
    if not flags.get("data_kind"):
        task = info.get("task_stamp") or data.startswith("task instance ") or built_in(data)
        flags["data_kind"] = "task" if task else "pairs" if flags.get("prompt_field") else "chats" if chats else "text"
    if isinstance(flags.get("tokenizer"), str) and flags["tokenizer"].startswith("["):  # a task's tokens, as JSON
        flags["tokenizer"] = json.loads(flags["tokenizer"])
    # 9b526c8 stored `tie="false"` as given, and took it for True.
    switches = [f.name for f, kind in kinds(Config) if kind.item is bool and isinstance(flags.get(f.name), str)]
    if flags["size"] == "pretrained":  # as 0646ccd marked a run that began with a Llama or Qwen3 model
        flags = flags | {"size": None, "pretrained": True, "embed_lr_scale": 1.0}
    return BEFORE_THE_FLAG | flags | {name: bool(flags[name]) for name in switches}


def is_as_released(model_py: Path) -> bool:
    """Whether a run's copy of model.py is that of 0646ccd, unedited."""
    lines = model_py.read_bytes().splitlines() if model_py.is_file() else []
    return hashlib.sha256(b"\n".join(lines)).hexdigest().startswith("3bd7289bde101f66")


@torch.no_grad()
def backbone_is_as_released() -> bool:
    """Checkpoints from 60a3ebc and 9b526c8 hold no logits to compare with, so a small fixed model stands in."""
    shape: dict[str, Any] = {name: BEFORE_THE_FLAG[name] for name in ("head_dim", "norm_eps", "rope_base")}
    with torch.random.fork_rng(devices=[]):
        lm = Transformer(Config(layers=2, width=16, ffn=16, heads=4, kv_heads=2, vocab_size=4, **shape)).float().eval()
    for name, p in lm.named_parameters():
        p.copy_(torch.arange(p.numel(), dtype=torch.float64).add(len(name)).square().sin().view_as(p) / 2)
    logits = lm(torch.arange(128).square()[None] // 7 % 4)[0, -1]
    return torch.allclose(logits, logits.new_tensor(RELEASED_LOGITS), atol=1e-4)


def encoding_of(encoding: str, config: type[Config]) -> str:
    """Of a run's text. Its script may have taken the flag's name first, such as for a position encoding."""
    try:
        codecs.lookup(encoding)
    except (LookupError, TypeError):
        if "encoding" in config.own_flags():
            return "utf-8"
    return encoding


def rules_of(cfg: Config) -> Rules:
    """Those that give a run the data that it had."""
    if cfg.data_rules == 5:
        return RULES
    assign = partial(files.assign, by_name=partial(split_names.by_name, pages=()))
    rules = RULES._replace(assign=assign, pairs=_PlainPairs, chats=_ChatsAsGiven, is_chat=_has_no_text)  # 58ac7f2
    if cfg.data_rules == 4:
        return rules
    rules = rules._replace(
        assign=partial(_tests_unread, assign), tokenizer=_TokenizerJson, pairs=_PaddedPairs
    )  # 0646ccd
    if cfg.data_rules == 3:
        return rules
    rules = rules._replace(  # 9b526c8
        assign=partial(_tests_unread, partial(files.assign, by_name=_by_any_split_word)),
        read=_read_documents,
        split=_split_if_fair,
        as_given=lambda train, val, _: itertools.chain(splits.whole(train, "train"), splits.whole(val, "val")),
        stdlib_val=lambda texts: range(1, len(texts), 50),
    )
    if cfg.data_rules == 1 and not cfg.val_data:  # 60a3ebc, which had no --val-data
        read = partial(_read_documents, plain=(".jl", *sources.TABLES))
        rules = rules._replace(assign=_every_name_trains, read=read, split=_split_unless_lone)
    return rules


def _has_no_text(record: dict[str, Any]) -> bool:
    return "messages" in record and "text" not in record


class _PlainPairs(PairCorpus):
    """A record may have any size. A list or a null is refused, which ends the reading of a test file."""

    most = most_in_all = math.inf
    text_of = staticmethod(partial(sources.text_of, as_text=sources.as_text))


class _ChatsAsGiven(ChatCorpus):
    """The template gets "messages" as they are, every reply is scored, and only last prompts are compared."""

    most = most_in_all = math.inf
    keys, without = PairCorpus.keys, PairCorpus.without
    has_accuracy = True  # by which best.pt was chosen

    def turns_of(self, record: Any, path: Path) -> tuple[Turns, Any]:
        turns = record.get("messages") if isinstance(record, dict) else None
        if not (isinstance(turns, list) and all(map(_is_turn, turns))):
            raise UserError(NO_CHAT)
        return [turn | {"weight": 1} for turn in turns], record.get("tools")

    def left_out(self, *_: Any) -> Iterator[str]:
        return iter(())


def _is_turn(turn: Any) -> bool:
    has_role = isinstance(turn, dict) and turn.get("role") in ROLES
    return has_role and (isinstance(turn.get("content"), str) or bool(turn.get("tool_calls")))


class _TokenizerJson(Tokenizer):
    """A model's tokenizer.json, as it is. Special tokens are text except in a prompt; an answer is encoded alone."""

    def __init__(self, name: Name) -> None:
        super().__init__(name)
        if self.model:
            import tokenizers

            text = self.model.files["tokenizer.json"].decode("utf-8-sig")
            self.for_data, self.for_prompts = (tokenizers.Tokenizer.from_str(text) for _ in range(2))
            for backend in (self.for_data, self.for_prompts):
                backend.no_truncation()
                backend.no_padding()
            self.for_data.encode_special_tokens = True  # which means: as ordinary text
            self.size, marked = max(self.for_data.get_vocab().values()) + 1, self.for_data.encode("a")
            self.start = marked.ids[: marked.sequence_ids.index(0)] if 0 in marked.sequence_ids else []
            self.separator = np.array([self.eot, *self.start], self.dtype)

    def encode(self, text: str) -> np.ndarray:
        if not self.model:
            return super().encode(text)
        return np.array(self.for_data.encode(text, add_special_tokens=False).ids, np.uint32)

    def encode_prompt(self, text: str) -> list[int]:
        if not self.model:
            return super().encode_prompt(text)
        return self.start + self.for_prompts.encode(text, add_special_tokens=False).ids

    def encode_piece(self, text: str, opens: bool, closes: bool) -> np.ndarray:
        return self.encode(text)

    def encode_answer(self, prompt: str, answer: str) -> tuple[list[int], int]:
        return self.encode(answer).tolist(), self.eot

    def without_end(self, answer: str) -> tuple[str, int]:
        return answer, self.eot


class _PaddedPairs(_PlainPairs):
    """Prompts are compared exactly, every batch is padded to the context, and a frozen run reuses no batch."""

    epoch, batched, testing = TaskCorpus.epoch, TaskCorpus.batched, TaskCorpus.testing

    def key(self, prompt: str) -> str:
        return prompt


def _tests_unread(assign: Callable[..., files.Roles], paths: list[Path], val_paths: list[Path]) -> files.Roles:
    return assign(paths, val_paths)._replace(test=())


def _every_name_trains(paths: list[Path], _: list[Path]) -> files.Roles:
    """No name means a split, and a file counts once for each of its names."""
    found: list[Path] = []
    for path in paths:
        found += [] if path.is_dir() else files.find_files(path)
        for folder, folders, inside in os.walk(path, followlinks=True):
            folders[:] = filter(files.shown, folders)
            found += (Path(folder, name) for name in filter(files.shown, inside))
    return files.Roles(sorted(found, key=lambda file: file.parts), [], [])


def _by_any_split_word(paths: split_names.Names) -> split_names.Splits:
    """The names need not be alike, and a title's first word counts."""

    def split_in(name: str) -> str | None:
        words = (word.partition(" ")[0] for word in re.split(r"[-._\d]", name.lower()))
        said = {split_names.WORDS[word] for word in words if word in split_names.WORDS}
        return said.pop() if len(said) == 1 else None

    for outermost in (0, -1):
        found: split_names.Splits = {}
        for file, parts in paths.items():
            said = [] if file.suffix.lower() in split_names.CODE else [split for split in map(split_in, parts) if split]
            found[file] = said[outermost] if said else None
        if split_names.is_split(set(found.values())) and split_names.is_substantial(found):
            return found
    return split_names.plainly_held_out(paths)


def _read_documents(paths: list[Path], encoding: str, plain: tuple[str, ...] = ()) -> Iterator[Document]:
    """Marker lines are text, and a table's rows are taken as they parse. The kinds in `plain` hold no records."""
    for path in paths:
        if sources.kind(path) in plain or not sources.has_records(path, (), encoding):
            yield pieces(sources.read_text(path, encoding))
        else:
            yield from sources.read_documents([path], encoding=encoding, check_rows=False)


def _split_if_fair(documents: Callable[[], Iterator[Document]], _: HeldOut) -> Iterator[Piece]:
    fair, total, count = splits.try_out(_by_document(documents(), capped=True))
    return _by_document(documents(), capped=True) if fair else _last_tenth(documents(), total, lone=count == 1)


def _split_unless_lone(documents: Callable[[], Iterator[Document]], _: HeldOut) -> Iterator[Piece]:
    """By document, whatever fraction that gives, unless there is only one."""
    lengths = (sum(map(len, document)) for document in documents())
    first = list(itertools.islice(filter(None, lengths), 2))
    return _by_document(documents(), capped=False) if len(first) == 2 else _last_tenth(documents(), sum(first), True)


def _by_document(documents: Iterable[Document], capped: bool) -> Iterator[Piece]:
    """Copies count like any other document. Unless `capped`, one may begin to validate however much already does."""
    index, sizes = 0, {"train": 0, "val": 0}
    for document in documents:
        room = not capped or sizes["val"] <= sizes["train"] / 9
        split = "val" if index % 50 == 1 and room else "train"
        for text, last in splits.marking_the_last(document):
            sizes[split] += len(text)
            enough = split == "val" and sizes["val"] >= sizes["train"] / 9
            yield Piece(split, text, last or enough)
            split = "train" if enough else split
            index += last


def _last_tenth(documents: Iterable[Document], total: int, lone: bool) -> Iterator[Piece]:
    return splits.between(documents, deque([total * 9 // 10, total]), 0, lone)
