"""From the flags that were typed to the run that they mean, with everything refused that should be."""

import math
from pathlib import Path
from typing import Any

from nanofuture.base.console import need, notice
from nanofuture.base.ranks import ranks
from nanofuture.config import GPU_SIZES, Config
from nanofuture.data.corpus import Corpus
from nanofuture.data.examples import TaskCorpus
from nanofuture.flags import UserError, spelled
from nanofuture.objective import Objective
from nanofuture.training import resuming
from nanofuture.training.device import check_compiler, pick_device
from nanofuture.training.folder import RunFolder
from nanofuture.training.loading import describe
from nanofuture.training.memory import after_running_out, fitted
from nanofuture.training.settings import completed, report_overruled, with_defaults


def plan(cls: type[Objective], typed: dict[str, Any]) -> tuple[Config, Corpus]:
    """Nothing is written or allocated here."""
    if typed.get("resume") and not typed.get("out"):
        Config.require(not typed.get("branch"), "--branch with --resume needs an --out")
        typed = typed | {"out": str(RunFolder.latest(cls).folder)}
    run = _run_to_resume(typed)
    source = resuming.source_of(typed.get("out"), typed.get("branch")) or run
    fixed = [name for name, value in typed.items() if value is not None]
    if source:
        source.describe(cls)
        branching = bool(typed.get("branch")) and not (run and run.checkpoint.exists())
        if branching:
            source.restore(weights=False)  # which refuses a run with no checkpoint
        cfg, corpus = completed(cls, resuming.continued(cls, source, typed))
        cfg = resuming.checked(cls, source, cfg, corpus, branching)
        cfg.require(branching or not cfg.branch or source.step(), f"{cfg.out} has no checkpoint; add --branch again")
    else:
        flags = with_defaults(cls, typed)
        cfg, corpus = completed(cls, flags)
        report_overruled(cls.config_class()(**flags), typed)
        cfg.require(cfg.init_from or not typed.get("freeze"), "--freeze needs a trained backbone; add --init-from")
        if cfg.init_from:
            _check_same_meaning(cfg, corpus)
        if cfg.init_from and "first_batch" not in typed:
            cfg.first_batch = _batches_seen(cfg.init_from, cfg, corpus)
    if run:
        cfg = after_running_out(cfg, run.folder, fixed) or cfg
    if cfg.tensorboard:
        need("tensorboard", "tensorboard")
    tokenizer = corpus.tokenizer
    cfg.require(cfg.vocab_size >= tokenizer.size, f"--vocab-size must be at least {tokenizer.size}, the tokenizer's")
    cfg.require(cfg.batch_size >= ranks(), f"--batch-size must be at least the number of ranks, {ranks()}")
    corpus.batch(cfg, 0)
    for _ in corpus.validation(cfg, cfg.eval_tokens):
        pass  # bad data is refused now, not hours into the run
    check_compiler(cfg)
    # Only a GPU gains from larger micro-batches, and a resumed run keeps its own unless that no longer fits.
    cfg = fitted(cls, cfg, fixed, grow=not source and cfg.size in GPU_SIZES and pick_device(cfg.device).type == "cuda")
    return cfg, corpus


def _run_to_resume(typed: dict[str, Any]) -> RunFolder | None:
    """The run in --out, if there is one. Only --resume may touch it."""
    if not typed.get("out"):
        return None
    run = RunFolder(typed["out"])
    if run.names_a_checkpoint:
        raise UserError(f"--out names a folder; to continue from a checkpoint, use --branch {typed['out']} --out NEW")
    if not run.occupied() or (run.never_trained() and not typed.get("resume")):
        if typed.get("resume") and not typed.get("branch"):
            notice(f"{run.folder} holds no run, so nothing was resumed; a new one starts there")
        return None
    if not typed.get("resume"):
        raise UserError(f"{run.folder} already holds a run; continue it with --resume, or choose another --out")
    if typed.get("branch") and run.checkpoint.exists():  # the command that began a branch may be run again
        began = run.describe()["flags"].get("branch")
        if not began or Path(began).resolve() != Path(typed["branch"]).resolve():
            raise UserError(f"{run.folder} holds a run that --branch would replace; branch into another --out")
    if not run.checkpoint.exists():
        resuming.check_nothing_is_lost(run)
        if not run.describe()["flags"].get("branch"):
            notice(f"{run.folder} has no checkpoint yet, so it starts again from step 0")
    return run


def _batches_seen(parent: str, cfg: Config, corpus: Corpus) -> int:
    """How many of this run's batches the parent has already trained on, if the data is the same."""
    info = describe(parent)
    if info["data"] != corpus.fingerprint:
        return 0
    theirs = info["flags"]
    steps = theirs.get("first_batch", 0) + RunFolder(parent).step()
    if type(corpus) is TaskCorpus:  # it draws by the step, and text by the sequence
        return steps
    return math.ceil(steps * theirs["batch_size"] / cfg.batch_size)


def _check_same_meaning(cfg: Config, corpus: Corpus) -> None:
    """Weights may fit in shape and still mean something else."""
    info, whose = describe(str(cfg.init_from)), f"--init-from {cfg.init_from}"
    theirs = info["flags"]
    has_none = not info.get("has_tokenizer", True)  # then --tokenizer must be trusted
    cfg.require(
        has_none or corpus.tokenizer.shares_ids_with(theirs["tokenizer"]),
        f"{whose} has the tokenizer {theirs['tokenizer']}, whose ids mean other text than those of {cfg.tokenizer}; "
        "leave --tokenizer out",
    )
    tied = "ties its head to its embeddings" if theirs["tie"] else "has a head of its own"
    cfg.require(theirs["tie"] == cfg.tie, f"{whose} {tied}; leave --tie and --no-tie out")
    cfg.require(not (theirs["pretrained"] and cfg.size), f"{whose} brings its own shape; leave --size out")
    for name in ("size", "layers", "width", "ffn", "heads", "kv_heads", "head_dim"):
        ours = getattr(cfg, name)
        differs = f"{spelled(name)} {theirs[name]}, not {ours}; leave {spelled(name)} out"
        cfg.require(theirs[name] == ours, f"{whose} has another shape: {differs}")
