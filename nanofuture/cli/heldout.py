"""What `eval` scores: a run's own validation split, or all of data that it did not train on."""

import io
import json
from collections.abc import Iterator
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanofuture import Config, UserError
from nanofuture.base.console import listed, notice
from nanofuture.data.corpus import Corpus
from nanofuture.data.examples import TaskCorpus
from nanofuture.data.files import find_files, identity
from nanofuture.data.opening import RULES, kind_of, open_corpus
from nanofuture.data.pairs import PairCorpus, fields_of
from nanofuture.training.folder import RunFolder
from nanofuture.training.parent import describe
from nanofuture.training.settings import DATA, corpus_of
from nanofuture.training.stored import rules_of


def to_score(cfg: Config, run: str, data: str | None, split: str | None, encoding: str | None) -> Corpus:
    """A corpus whose validation split is what these flags of `eval` mean."""
    if not data and split != "all":
        corpus = corpus_of(replace(cfg, encoding=encoding or cfg.encoding))
        if describe(run)["data"] not in (None, corpus.fingerprint):
            notice(f"{cfg.data} has changed since this run trained on it")
        return corpus
    kind = kind_of(data, None, encoding or "utf-8") if data else cfg.data_kind
    if not data:
        data, encoding = cfg.data, encoding or cfg.encoding
    if split != "all" and (corpus_there := _as_trained_on(run, data, encoding)):
        if not isinstance(corpus_there, TaskCorpus):
            notice(f"this run trained on {data}, so its validation split is scored; --split all scores everything")
        return corpus_there
    rules = RULES._replace(tokenizer=rules_of(cfg).tokenizer)
    fields = fields_of(cfg) if kind in ("text", "pairs") else None  # the run's fields apply to any file of records
    kind, whole = "pairs" if fields else kind, split != "val"
    corpus = open_corpus(data, cfg.tokenizer, None, encoding or "utf-8", rules, fields, kind, whole)
    if isinstance(corpus, PairCorpus):
        _report_trained_prompts(run, corpus)
    elif whole and not isinstance(corpus, TaskCorpus):
        notice(f"all of {data} counts, {len(corpus.val):,} tokens; --split val or --eval-tokens scores less")
        if seen := _trained_files(run, data):
            notice(f"this run trained on {listed(seen)}, so the score is not held out")
    return corpus


def _report_trained_prompts(run: str, corpus: PairCorpus) -> None:
    trained = set()
    for info in _lineage(run):
        flags = info["flags"]
        if flags["data_kind"] in ("pairs", "chats"):
            theirs = None
            with suppress(UserError), redirect_stderr(io.StringIO()):
                theirs = corpus_of(Config(**_data_flags(info)))
            if not isinstance(theirs, PairCorpus) or theirs.fingerprint != info["data"]:
                notice(f"{flags['data']} has gone or changed, so which of these {corpus.noun} trained is unknown")
                return
            trained |= {key for pair in theirs.within(flags["seq_len"])[0] for key in corpus.keys(pair)}
    if trained:
        seen = sum(not trained.isdisjoint(corpus.keys(pair)) for pair in corpus.tests["test"])
        caveat = ", so the score is not held out" if seen else ""
        notice(f"{seen:,} of these {len(corpus.tests['test']):,} {corpus.noun} have a prompt that trained{caveat}")


def _data_flags(info: dict[str, Any]) -> dict[str, Any]:
    return {name: info["flags"].get(name) for name in DATA}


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
        flags = _data_flags(info)
        here: dict[str, Any] = {"data": data, "data_kind": None, "encoding": encoding or flags["encoding"] or "utf-8"}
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
            rules = rules_of(Config(data_rules=info["flags"]["data_rules"]))
            trained |= {identity(file) for file in rules.assign(there[0], there[1]).train}
    return [file for file in find_files(Path(data)) if identity(file) in trained] if Path(data).exists() else []
