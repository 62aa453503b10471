"""What `eval` scores: a run's own validation split, or all of data that it did not train on."""

import io
import json
from collections.abc import Iterator
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanofuture.base.console import listed, notice
from nanofuture.config import Config
from nanofuture.data.corpus import Corpus
from nanofuture.data.examples import TaskCorpus
from nanofuture.data.files import Roles, find_files, identity
from nanofuture.data.opening import open_corpus, open_whole
from nanofuture.data.pairs import PairCorpus
from nanofuture.data.tokenizer import Tokenizer
from nanofuture.flags import UserError
from nanofuture.training.folder import RunFolder
from nanofuture.training.loading import describe
from nanofuture.training.settings import WHERE_FROM, corpus_of
from nanofuture.training.stored import how_to_read


def to_score(cfg: Config, run: str, data: str | None, split: str | None, encoding: str | None) -> Corpus:
    """A corpus whose validation split is what these flags of `eval` mean."""
    if not data and split != "all":
        corpus = corpus_of(replace(cfg, encoding=encoding or cfg.encoding))
        if describe(run)["data"] not in (None, corpus.fingerprint):
            notice(f"{cfg.data} has changed since this run trained on it")
        return corpus
    if cfg.prompt_field and not (split != "all" and data and _as_trained_on(run, data, encoding)):
        return _pairs_to_score(cfg, run, data or cfg.data, split, encoding or (None if data else cfg.encoding))
    if not data:
        data, encoding = cfg.data, encoding or cfg.encoding
    if split != "all" and (corpus_there := _as_trained_on(run, data, encoding)):
        if not isinstance(corpus_there, TaskCorpus):
            notice(f"this run trained on {data}, so its validation split is scored; --split all scores everything")
        return corpus_there
    if split == "val":
        return open_corpus(data, cfg.tokenizer, encoding=encoding or "utf-8")
    corpus = open_whole(data, cfg.tokenizer, encoding or "utf-8")
    if not isinstance(corpus, TaskCorpus):
        notice(f"all of {data} counts, {len(corpus.val):,} tokens; --split val or --eval-tokens scores less")
    if seen := _trained_files(run, data):
        notice(f"this run trained on {listed(seen)}, so the score is not held out")
    return corpus


def _pairs_to_score(cfg: Config, run: str, data: str, split: str | None, encoding: str | None) -> Corpus:
    """Files with the run's two fields: all of their pairs, unless only their test split is asked for."""
    fields = str(cfg.prompt_field), str(cfg.answer_field)
    if split == "val":
        return open_corpus(data, cfg.tokenizer, encoding=encoding or "utf-8", fields=fields)
    if seen := _trained_files(run, data):
        notice(f"this run trained on {listed(seen)}, so the score is not held out")
    roles = Roles([], find_files(Path(data)), [])
    return PairCorpus(roles, fields, encoding or "utf-8", Tokenizer(str(cfg.tokenizer)))


def _lineage(run: str | None) -> Iterator[dict[str, Any]]:
    """config.json of the run, then of those that it started from, as far as they are still there."""
    seen = set()
    with suppress(UserError):
        while run and run not in seen:
            seen.add(run)
            yield (info := RunFolder(run).describe())
            run = info["flags"]["init_from"]


def _place(info: dict[str, Any], path: str | None) -> Path | None:
    """Where a path in a run's flags led when it trained. Early runs did not record the folder that they began in."""
    if not path or not ("cwd" in info or Path(path).is_absolute()):
        return None
    return Path(info.get("cwd", ""), path).resolve()


def _as_trained_on(run: str, data: str, encoding: str | None) -> Corpus | None:
    """`data`, split as the run split it, if it is the run's data: in place, moved, or shards of another length."""
    for info in _lineage(run):
        flags = {name: info["flags"].get(name) for name in (*WHERE_FROM, "data_rules", "tokenizer")}
        here: dict[str, Any] = {"data": data, "encoding": encoding or flags["encoding"] or "utf-8"}
        cfg = Config(**flags | here)
        with suppress(UserError), redirect_stderr(io.StringIO()):  # as yet, this is only a guess
            corpus = corpus_of(cfg)
            ours, theirs = str(corpus.fingerprint["digest"]), info["data"]["digest"]  # each: training, then validation
            same_val = not cfg.val_data and ours[16:] == theirs[16:]
            if ours[:16] == theirs[:16] or same_val or Path(data).resolve() == _place(info, flags["data"]):
                return corpus
    return None


def _trained_files(run: str, data: str) -> list[Path]:
    """The files of `data` that the run read for training, directly or through data.py."""
    trained = set()
    for info in _lineage(run):
        with suppress(UserError, OSError, ValueError, KeyError):  # they may be gone
            sources, held = ([_place(info, info["flags"].get(name))] for name in ("data", "val_data"))
            if sources[0] and (meta := sources[0] / "meta.json").is_file():
                described = json.loads(meta.read_bytes())
                sources, held = described["sources"], described.get("val_sources", [])
            there = [[Path(name) for name in names if name and Path(name).exists()] for names in (sources, held)]
            rules = how_to_read(Config(data_rules=info["flags"]["data_rules"]))["rules"]
            trained |= {identity(file) for file in rules.assign(there[0], there[1]).train}
    return [file for file in find_files(Path(data)) if identity(file) in trained] if Path(data).exists() else []
