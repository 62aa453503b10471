"""The one place where a run's data is opened and its flags are settled. config.py gives the order."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from nanofuture import Objective
from nanofuture.config import CLASSIC, GPU_SIZES, Config
from nanofuture.data.corpus import Corpus
from nanofuture.data.examples import TaskCorpus
from nanofuture.data.opening import WHERE_FROM, kind_of, open_corpus
from nanofuture.data.pairs import fields_of
from nanofuture.flags import UserError, spelled
from nanofuture.training.device import has_bf16, machine_flags, pick_device
from nanofuture.training.origin import Origin
from nanofuture.training.parent import FINE_TUNING, Parent
from nanofuture.training.stored import encoding_of, rules_of

DATA = (*WHERE_FROM, "tokenizer", "data_rules", "data_kind")  # all that decides a corpus
# These change where, how fast and how verbosely a run goes, never what it computes.
LOGISTICS = (
    "out", "resume", "stop_at", "micro_batch", "recompute", "logit_chunk", "device", "dtype", "compile",
    "log_every", "eval_every", "eval_tokens", "save_every", "keep_every", "tensorboard", "branch", "allow_changed_code",
    "state_cache",
)  # fmt: skip
ONE_COMMAND = {"resume": False, "stop_at": None, "allow_changed_code": False}  # a run does not keep these
SMOKE_TEST = {"steps": 50, "batch_size": 16, "eval_tokens": 2**17}
# With --freeze, a run on a pretrained model is longer than FINE_TUNING's.
FROZEN = dict(lr=1e-3, added_lr=None, warmup=0.03, weight_decay=0.1, batch_size=8, steps=1200)
CLASSIC_SCHEDULES: dict[str | None, dict[str, Any]] = {
    "tiny": dict(steps=700, lr=5e-3, eval_every=350),
    "small": dict(lr=2e-3),
}
Flags = dict[str, Any]
Opener = Callable[[Config], Corpus]


def corpus_of(cfg: Config) -> Corpus:
    """The data of a run, as that run reads and splits it."""
    encoding = encoding_of(cfg.encoding, type(cfg))
    return open_corpus(cfg.data, cfg.tokenizer, cfg.val_data, encoding, rules_of(cfg), fields_of(cfg), cfg.data_kind)


def is_smoke_test(size: str | None, data: str) -> bool:
    return size in GPU_SIZES and data == "stdlib"


def open_data(cls: type[Objective], origin: Origin, typed: Flags, opened: Opener = corpus_of) -> tuple[Corpus, Flags]:
    """The corpus, and the final values of the flags in DATA."""
    config, given = cls.config_class(), origin.stored | typed
    if origin.parent and not origin.run:
        given = origin.parent.data_flags(typed) | typed
    with suppress(UserError):  # the script may compute a default; its other flags are judged once they are settled
        given = vars(config(**given))
    flags = {name: given.get(name, getattr(config, name)) for name in DATA}
    cfg = Config(**flags)
    cfg.encoding = encoding_of(cfg.encoding, config)
    if not cfg.data_kind or ("data" in typed and "data_kind" not in typed):
        # A task's file runs, so the user must name it.
        cfg.data_kind = kind_of(cfg.data, fields_of(cfg), cfg.encoding, rules_of(cfg))
    elif cfg.prompt_field and cfg.data_kind in ("text", "chats"):  # a parent's files, now read by their fields
        cfg.data_kind = "pairs"
    corpus = opened(cfg)
    return corpus, flags | {"data_kind": cfg.data_kind, "tokenizer": corpus.tokenizer.name}


def settle_flags(cls: type[Objective], origin: Origin, corpus: Corpus, data_flags: Flags, typed: Flags) -> Config:
    config = cls.config_class()
    if origin.run:
        flags = _continued(origin.stored, typed) | data_flags
    else:
        given = (origin.parent.other_flags(typed, data_flags["data_kind"]) if origin.parent else {}) | typed
        flags = given | data_flags | _defaults(config, given | data_flags, corpus, bool(origin.parent))
    cfg = config(**flags)
    for name, value in data_flags.items():
        cfg.require(getattr(cfg, name) == value, f"{spelled(name)} changed after the data was read; type it instead")

    vocab_size = corpus.tokenizer.padded_size
    if is_smoke_test(cfg.size, cfg.data):  # it keeps the size's own vocabulary, to test that it fits
        vocab_size = max(vocab_size, cfg.vocab_size)
    flags = {"vocab_size": vocab_size} | flags | machine_flags(asdict(cfg)) | {"out": origin.out}
    return config(**flags)


def _continued(stored: dict[str, Any], typed: Flags) -> dict[str, Any]:
    """Stored flags stand unless typed again. On a device that they do not suit, two of them are chosen anew."""
    device = pick_device(typed.get("device", stored["device"]))
    lacks_bf16 = stored["dtype"] == "bfloat16" and not has_bf16(device)
    moved = device.type != stored["device"].partition(":")[0]
    unset = {"dtype": None, "compile": None} if moved or lacks_bf16 else {}
    return stored | ONE_COMMAND | unset | typed


def _defaults(config: type[Config], given: dict[str, Any], corpus: Corpus, has_parent: bool) -> dict[str, Any]:
    """What the data and the starting model suggest for the flags that were not given. `Config` adds the size."""
    size, pretrained = given.get("size", config.size), given.get("pretrained", False)
    task = corpus if isinstance(corpus, TaskCorpus) else None
    flags = dict(FINE_TUNING) if pretrained else {}
    if (task and not pretrained) or (has_parent and given["tie"] and not given["zero_init"]):
        flags |= CLASSIC | {"decay": 0.6} | CLASSIC_SCHEDULES.get(size, {})  # the schedule that suits that recipe
    if task:
        limit = given.get("max_context") if pretrained and "seq_len" not in given else None
        flags |= task.defaults(size, limit or math.inf) | config.task_defaults(task.task, size)
    elif is_smoke_test(size, given["data"]):
        flags |= SMOKE_TEST
    if pretrained:
        frozen = given.get("freeze", config.freeze)
        flags |= (FROZEN if frozen else {}) | config.pretrained_defaults(frozen)
    return {name: value for name, value in flags.items() if name not in given or name in DATA}


def configure(
    cls: type[Objective], typed: Flags, inherit: bool = True, opened: Opener = corpus_of
) -> tuple[Config, Corpus]:
    """What a new run would have, for a sweep or a lesson. A parent that is only planned has nothing to `inherit`."""
    origin = Origin(parent=Parent(typed["init_from"], cls) if inherit and typed.get("init_from") else None)
    corpus, data_flags = open_data(cls, origin, typed, opened)
    return settle_flags(cls, origin, corpus, data_flags, typed), corpus
