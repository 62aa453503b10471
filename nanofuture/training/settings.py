"""The one place where a new run's flags are settled. config.py gives the order."""

import io
import math
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nanofuture.base.arguments import in_own_types
from nanofuture.base.console import notice
from nanofuture.config import CLASSIC, GPU_SIZES, Config
from nanofuture.data.chats import ChatCorpus
from nanofuture.data.corpus import Corpus
from nanofuture.data.examples import TaskCorpus
from nanofuture.data.opening import holds_chats, open_corpus
from nanofuture.data.pairs import fields_of
from nanofuture.data.task_files import UNCONFIRMED, is_task, names_a_task
from nanofuture.flags import UserError, spelled
from nanofuture.objective import Objective
from nanofuture.training.device import machine_flags
from nanofuture.training.loading import FINE_TUNING, describe
from nanofuture.training.scripts import script_and_flags
from nanofuture.training.stored import how_to_read

SHAPE = (
    "size", "layers", "width", "ffn", "heads", "kv_heads", "head_dim", "qk_norm", "norm_eps", "rope_base", "seq_len",
    "max_context", "vocab_size", "tokenizer", "pretrained", "embed_lr_scale", "rope_scaling",
)  # fmt: skip
# These change where, how fast and how verbosely a run goes, never what it computes.
LOGISTICS = (
    "out", "resume", "stop_at", "micro_batch", "recompute", "logit_chunk", "device", "dtype", "compile",
    "log_every", "eval_every", "eval_tokens", "save_every", "keep_every", "tensorboard", "branch", "allow_changed_code",
    "state_cache",
)  # fmt: skip
WHERE_FROM = ("data", "val_data", "encoding", "prompt_field", "answer_field")
SMOKE_TEST = {"steps": 50, "batch_size": 16, "eval_tokens": 2**17}
# With --freeze, a run on a pretrained model is longer than FINE_TUNING's.
FROZEN = dict(lr=1e-3, added_lr=None, warmup=0.03, weight_decay=0.1, batch_size=8, steps=1200)
CLASSIC_SCHEDULES: dict[str | None, dict[str, Any]] = {
    "tiny": dict(steps=700, lr=5e-3, eval_every=350),
    "small": dict(lr=2e-3),
}


def corpus_of(cfg: Config) -> Corpus:
    """The data of a run, as that run reads and splits it."""
    return open_corpus(cfg.data, cfg.tokenizer, cfg.val_data, fields=fields_of(cfg), **how_to_read(cfg))


def is_smoke_test(size: str | None, data: str) -> bool:
    return size in GPU_SIZES and data == "stdlib"


def with_defaults(
    cls: type[Objective], typed: dict[str, Any], inherit: bool = True, opened: Callable[[Config], Corpus] = corpus_of
) -> dict[str, Any]:
    """`typed`, over the flags that the data and, with `inherit`, --init-from bring. `Config` adds the size."""
    config = cls.config_class()
    parent = _inherited(cls, typed) if inherit and typed.get("init_from") else {}
    given = parent | typed
    size, data = given.get("size", config.size), given.get("data", config.data)
    task = _task(config, given, opened)

    pretrained = given.get("pretrained", False)
    flags = dict(FINE_TUNING) if pretrained else {}
    classic = (task and not pretrained) or (parent and given["tie"] and not given["zero_init"])
    if classic:  # with the schedule that was tuned for that recipe
        flags |= CLASSIC | {"decay": 0.6} | CLASSIC_SCHEDULES.get(size, {})
    if task:
        limit = given.get("max_context") if pretrained and "seq_len" not in given else None
        flags |= task.defaults(size, limit or math.inf) | config.task_defaults(task.task, size)
    elif is_smoke_test(size, data):
        flags |= SMOKE_TEST
    if pretrained:
        frozen = given.get("freeze", config.freeze)
        flags |= (FROZEN if frozen else {}) | config.pretrained_defaults(frozen)
    return flags | given


def _task(config: type[Config], given: dict[str, Any], opened: Callable[[Config], Corpus]) -> TaskCorpus | None:
    """Its defaults depend on how long its examples are, so it is opened early, and again with the final flags."""
    cfg = Config(**{name: given.get(name, getattr(config, name)) for name in (*WHERE_FROM, "tokenizer", "data_rules")})
    with redirect_stderr(io.StringIO()):
        corpus = opened(cfg) if is_task(cfg) or holds_chats(cfg.data, cfg.encoding) else None
    return corpus if isinstance(corpus, TaskCorpus) else None


def completed(
    cls: type[Objective], flags: dict[str, Any], opened: Callable[[Config], Corpus] = corpus_of
) -> tuple[Config, Corpus]:
    """The Config of `flags`, with what the machine and the data's tokenizer decide, and its data."""
    config = cls.config_class()
    cfg = config(**flags)
    corpus = opened(cfg)
    vocab_size = corpus.tokenizer.padded_size
    if is_smoke_test(cfg.size, cfg.data):  # it keeps the size's own vocabulary, to test that it fits
        vocab_size = max(vocab_size, cfg.vocab_size)
    found: dict[str, Any] = machine_flags(asdict(cfg))
    found |= {"tokenizer": corpus.tokenizer.name, "chats": isinstance(corpus, ChatCorpus)}
    flags = {"vocab_size": vocab_size} | flags | found
    return config(**flags), corpus


def report_overruled(cfg: Config, typed: dict[str, Any]) -> None:
    """A script that changes a shared default is told when a size, a task or a starting model changes it again."""
    for name in cfg.own_flags():
        default, value = cfg.declared()[name].default, getattr(cfg, name)
        if name in Config.declared() and name not in typed and default not in (None, value):
            notice(f"{spelled(name)} is {value} for this size, data or starting model; type it to use {default}")


def _inherited(cls: type[Objective], typed: dict[str, Any]) -> dict[str, Any]:
    """What --init-from takes over: the shape, recipe, data and seed and, from the same objective, its flags."""
    source, config = describe(typed["init_from"]), cls.config_class()
    theirs, names = source["flags"], list(SHAPE)
    if source["objective"] == cls.__name__:
        names += [name for name in config.own_flags() if name in theirs and _is_handed_on(config, theirs, name)]
    theirs_too = asdict(Config()) | theirs  # with the flags that came after it
    asked = {name: theirs_too[name] for name in (*WHERE_FROM, "data_rules", "seed")}
    asked |= config.init_defaults(script_and_flags(source), theirs_too)
    if source["data"] is None:  # a pretrained model brings none
        asked = {name: value for name, value in asked.items() if name not in (*WHERE_FROM, "data_rules", "seed")}
    elif "data" not in typed:
        notice(f"the data is that of {typed['init_from']}, {asked['data']}; for other or moved data, add --data")
    elif not _same_place(typed["data"], theirs["data"]):
        if asked["val_data"] and "val_data" not in typed:
            notice(f"with other --data, --init-from does not bring its --val-data, {asked['val_data']}")
        asked = {name: value for name, value in asked.items() if name not in (*WHERE_FROM, "data_rules", "seed")}
    before, now = theirs["data"], (asked | typed).get("data", config.data)
    was_a_task = theirs_too["prompt_field"] or theirs_too["chats"] or names_a_task(before)
    is_one = typed.get("prompt_field") or names_a_task(now) or holds_chats(now, typed.get("encoding", "utf-8"))
    if (asked | typed).get("freeze"):  # the backbone stays one that has learned only what follows a prompt
        asked["whole_prompts"] = bool(was_a_task or theirs_too["whole_prompts"])
    if (was_a_task or is_one) and not _same_place(before, now):  # a task's lengths suit no other data
        lengths = ["seq_len"] if theirs["pretrained"] else ["seq_len", "max_context"]
        names = [name for name in SHAPE if name not in lengths]
    if theirs["pretrained"] and theirs_too["freeze"] != (asked | typed).get("freeze", False):
        frozen, tuned = config.pretrained_defaults(True), config.pretrained_defaults(False)
        names = [name for name in names if frozen.get(name) == tuned.get(name)]  # the others depend on --freeze
    kept = {name: value for name, value in theirs.items() if name in names or name in CLASSIC}
    return in_own_types(config, asked | kept, stored=True)


def _same_place(data: str, other: str) -> bool:
    return Path(data.removeprefix(UNCONFIRMED)).resolve() == Path(other.removeprefix(UNCONFIRMED)).resolve()


def _is_handed_on(config: type[Config], theirs: dict[str, Any], name: str) -> bool:
    """Not if its value only followed from that run's other flags: then it must follow from this run's."""
    field = config.declared()[name]
    if not field.metadata.get("inherited", True):
        return False
    others = {other: theirs[other] for other in config.declared() if other in theirs and other != name}
    with suppress(UserError):
        return field.default is not None or getattr(config(**others), name) != theirs[name]
    return True
