"""All that runs stored by earlier releases need: the flags that they lack, how they read text, and what they computed.

Shards have had one format, so they need nothing.
"""

import itertools
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nanofuture.base.errors import UserError
from nanofuture.config import CLASSIC, Config
from nanofuture.data import files, sources, splits
from nanofuture.data.opening import within_limit
from nanofuture.data.sources import Document
from nanofuture.model import Transformer

# How a run behaved whose config.json lacks one of the shared flags, where that is not the default.
BEFORE_THE_FLAG = {"data_rules": 1} | CLASSIC
RELEASED_LOGITS = [-0.874225, -0.449259, -0.691437, -0.174158]  # what 9b526c8 gives for the model below


@torch.no_grad()
def backbone_is_as_released() -> bool:
    """Checkpoints from 60a3ebc and 9b526c8 hold no logits to compare with, so a small fixed model stands in."""
    with torch.random.fork_rng(devices=[]):
        lm = Transformer(Config(layers=2, width=16, ffn=16, heads=4, kv_heads=2, vocab_size=4)).float().eval()
    for name, p in lm.named_parameters():
        p.copy_(torch.arange(p.numel(), dtype=torch.float64).add(len(name)).square().sin().view_as(p) / 2)
    logits = lm(torch.arange(128).square()[None] // 7 % 4)[0, -1]
    return torch.allclose(logits, logits.new_tensor(RELEASED_LOGITS), atol=1e-4)


def how_to_read(cfg: Config) -> dict[str, Any]:
    """The options of `open_corpus` that give a run the data that it had."""
    encoding = cfg.encoding
    try:
        sources.check_encoding(encoding)
    except UserError:
        if "encoding" in cfg.own_flags():  # its script took the name first, such as for a position encoding
            encoding = "utf-8"
    return {"encoding": encoding, "split_text": _by_the_first_rules if cfg.data_rules == 1 else None}


def _by_the_first_rules(path: Path, encoding: str) -> Iterator[splits.Piece]:
    """As 60a3ebc read and split text."""
    return _split_documents(partial(_read_documents, within_limit(_find_files(path), str(path)), encoding))


def _find_files(path: Path) -> list[Path]:
    """A file counts once for each of its names."""
    if not path.is_dir():
        return files.find_files(path)
    found: list[Path] = []
    for folder, folders, names in os.walk(path, followlinks=True):
        folders[:] = filter(files.shown, folders)
        found += (Path(folder, name) for name in filter(files.shown, names))
    return sorted(found, key=lambda file: file.parts)


def _read_documents(paths: list[Path], encoding: str) -> Iterator[Document]:
    """Tables and .jl files are plain text."""
    for path in paths:
        if sources.kind(path) in (".jl", *sources.TABLES):
            yield sources.read_text(path, encoding)
        else:
            yield from sources.read_documents([path], encoding=encoding)


def _split_documents(documents: Callable[[], Iterator[Document]]) -> Iterator[splits.Piece]:
    """By document, whatever fraction that gives, unless there is only one."""
    lengths = (sum(map(len, document)) for document in documents())
    first = list(itertools.islice(filter(None, lengths), 2))
    if len(first) == 2:
        return splits.by_document(documents(), capped=False)
    return splits.last_tenth(documents(), sum(first), lone=True)
