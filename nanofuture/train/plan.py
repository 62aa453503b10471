"""From the flags that were typed to the run that they mean, with everything refused that should be."""

from dataclasses import asdict
from typing import Any

from nanofuture.base.errors import UserError, notice
from nanofuture.base.flags import spelled
from nanofuture.base.ranks import ranks
from nanofuture.config import GPU_SIZES, Config
from nanofuture.data.corpus import Corpus
from nanofuture.objective import Objective
from nanofuture.train.device import check_compiler, pick_device
from nanofuture.train.folder import RunFolder
from nanofuture.train.memory import fitted
from nanofuture.train.settings import LOGISTICS, WHERE_FROM, completed, report_overruled, with_defaults

ADJUSTABLE = ("steps", "lr", "clip")  # on resuming: to train longer, or to get past a divergence


def plan(cls: type[Objective], typed: dict[str, Any]) -> tuple[Config, Corpus]:
    """Nothing is written or allocated here."""
    if typed.get("resume") and not typed.get("out"):
        typed = typed | {"out": str(RunFolder.latest(cls).folder)}
    stored = None
    if typed.get("out") and (run := RunFolder(typed["out"])).occupied():
        if not typed.get("resume"):
            raise UserError(f"{run.folder} already holds a run; continue it with --resume, or choose another --out")
        stored = run.flags(cls)
        flags = _resumed(stored, typed)
    else:
        flags = with_defaults(cls, typed)
    cfg, corpus = completed(cls, flags)
    tokenizer = corpus.tokenizer
    if stored:
        _check_same_run(stored, cfg, corpus)
    else:
        report_overruled(cls.config_class().sized(**flags), typed)
        if cfg.init_from:
            _check_same_meaning(cfg, corpus)
    cfg.require(cfg.vocab_size >= tokenizer.size, f"--vocab-size must be at least {tokenizer.size}, the tokenizer's")
    cfg.require(cfg.batch_size >= ranks(), f"--batch-size must be at least the number of ranks, {ranks()}")
    corpus.batch(cfg, 0)
    for _ in corpus.validation(cfg, cfg.eval_tokens):
        pass  # bad data is refused now, not hours into the run
    check_compiler(cfg)
    fixed = [name for name, value in typed.items() if value is not None]
    # Only a GPU gains from larger micro-batches, and a resumed run keeps its own unless that no longer fits.
    cfg = fitted(cls, cfg, fixed, grow=not stored and cfg.size in GPU_SIZES and pick_device(cfg.device).type == "cuda")
    return cfg, corpus


def _check_same_meaning(cfg: Config, corpus: Corpus) -> None:
    """Weights may fit in shape and still mean something else."""
    theirs, whose = RunFolder(str(cfg.init_from)).describe()["flags"], f"--init-from {cfg.init_from}"
    cfg.require(
        corpus.tokenizer.shares_ids_with(theirs["tokenizer"]),
        f"{whose} has the tokenizer {theirs['tokenizer']}, whose ids mean other text than those of {cfg.tokenizer}; "
        "leave --tokenizer out",
    )
    tied = "ties its head to its embeddings" if theirs["tie"] else "has a head of its own"
    cfg.require(theirs["tie"] == cfg.tie, f"{whose} {tied}; leave --tie and --no-tie out")
    for name in ("heads", "kv_heads"):
        ours = getattr(cfg, name)
        cfg.require(theirs[name] == ours, f"{whose} has another shape: {spelled(name)} {theirs[name]}, not {ours}")


def _resumed(stored: dict[str, Any], typed: dict[str, Any]) -> dict[str, Any]:
    """Stored flags stand unless typed again. On another kind of device, precision and compilation are chosen anew."""
    moved = pick_device(typed.get("device", stored["device"])).type != stored["device"].partition(":")[0]
    unset = {"dtype": None, "compile": None} if moved else {}
    return stored | {"stop_at": None, "allow_changed_code": False} | unset | typed


def _check_same_run(stored: dict[str, Any], cfg: Config, corpus: Corpus) -> None:
    """The data's paths may change, so long as its tokens do not."""
    before, now = asdict(cfg.sized(**stored)), asdict(cfg)
    data, found = RunFolder(str(cfg.out)).describe()["data"], corpus.fingerprint
    changes = {k: f"{spelled(k)} was {before[k]}, now {now[k]}" for k in stored if before[k] != now[k]}
    refused = [change for name, change in changes.items() if name not in (*LOGISTICS, *ADJUSTABLE, *WHERE_FROM)]
    refused += [f"the data's {k} was {v}, now {found[k]}" for k, v in data.items() if v != found[k]][:1]
    done = RunFolder(str(cfg.out)).step()
    if refused:
        way_out = "start anew with --init-from" if done else "choose another --out"
        raise UserError(f"cannot resume {cfg.out}: {'; '.join(refused)}; undo that, or {way_out}")
    cfg.require("steps" not in changes or cfg.steps > done, f"{cfg.out} is already at step {done}; raise --steps")
    for name in changes.keys() & ADJUSTABLE:
        notice(f"{changes[name]}, from step {done} on")
