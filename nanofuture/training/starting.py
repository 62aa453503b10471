"""From flags to a trained model: everything that comes before a script's loop."""

import gc
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from nanofuture.base.arguments import in_own_types
from nanofuture.base.console import notice, out_of_memory
from nanofuture.base.disk import link_atomically, sole_writer
from nanofuture.base.ranks import from_first_rank, rank, ranks, summed
from nanofuture.config import Config
from nanofuture.data.corpus import Corpus
from nanofuture.data.task import Task
from nanofuture.data.task_files import named
from nanofuture.data.tokenizer import Tokenizer
from nanofuture.flags import UserError, spelled
from nanofuture.infer.checks import check_causality
from nanofuture.objective import Objective
from nanofuture.training import memory, resuming
from nanofuture.training.device import place, process_group
from nanofuture.training.folder import RunFolder
from nanofuture.training.loading import M, load, progress, start_from
from nanofuture.training.mistakes import build, check_targets, check_typed_flags, is_frozen
from nanofuture.training.plan import plan
from nanofuture.training.recording import StoredRun
from nanofuture.training.space import check_space


def train(cls: type[M], **flags: Any) -> M:
    """Train as the command line would with these flags. The run's folder is the result's `cfg.out`."""
    if isinstance(flags.get("data"), Task):
        flags["data"] = named(flags["data"])
    flags = in_own_types(cls.config_class(), flags)
    return _train_until_it_fits(cls, flags, typed=flags.copy())


def _train_until_it_fits(cls: type[M], flags: dict[str, Any], typed: dict[str, Any]) -> M:
    with process_group(flags.get("device")):
        while True:
            cfg, corpus = plan(cls, flags)
            try:
                return _train(cls, cfg, corpus, typed)
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error) or not cfg.out or not RunFolder(cfg.out).config.exists():
                    raise
                memory.note_running_out(cfg)
                fixed = [name for name, value in flags.items() if value is not None]
                leaner = memory.after_running_out(cfg, Path(cfg.out), fixed)
                if leaner is None:
                    raise
                setting = f"--micro-batch {leaner.micro_batch}" + (" --recompute" if leaner.recompute else "")
                if ranks() > 1:  # the others may be waiting for this one, so all must start again
                    raise UserError(f"out of memory; --resume --out {cfg.out} goes on with {setting}") from error
                notice(f"out of memory; going on from the last checkpoint with {setting}")
            flags |= {"out": cfg.out, "resume": True}
            _free_memory(cfg)


def _train(cls: type[M], cfg: Config, corpus: Corpus, typed: dict[str, Any]) -> M:
    torch.manual_seed(cfg.seed)
    model = build(cls, cfg)
    check_typed_flags(model, typed)
    source = resuming.source_of(cfg.out, cfg.branch)
    state: dict[str, Any] = {"step": 0, "seconds": 0.0, "log_size": 0}
    if source:
        place(model)  # first, so that float64 weights stay whole
        state = source.restore()
        source.load_weights(model, state, cfg.allow_changed_code)
    else:
        if cfg.init_from:
            start_from(model, cfg.init_from)
        check_targets(model, corpus)
    check_causality(model)
    branching = source is not None and source.folder != Path(cfg.out or "")
    if not resuming.is_over(cfg, state["step"]):
        check_space(model, state["step"], branching)
    # This also holds the first rank back from writing until the others have read.
    agreed = summed(torch.tensor(state["step"])) == state["step"] * ranks()
    cfg.require(agreed, f"only some ranks see a checkpoint in {cfg.out}; put --out on a shared file system")
    with ExitStack() as until_the_end:
        if rank() == 0:
            cfg.out = cfg.out or str(RunFolder.fresh(cls).folder)
            until_the_end.enter_context(sole_writer(Path(cfg.out)))
            _record_the_start(model, corpus, source, state, branching)
        cfg.out = from_first_rank(cfg.out)
        if not source:
            model.prepare(corpus)
            place(model)
        state["branched"] = branching
        if cfg.pretrained and not source:
            from nanofuture.extras.standardising import measure_states

            measure_states(model, corpus)
        if cfg.freeze and is_frozen(model):
            from nanofuture.extras.freezing import FrozenRun

            run: StoredRun = FrozenRun(model.train(), corpus, state)
        else:
            run = StoredRun(model.train(), corpus, state)
        del state  # it maps the checkpoint's file, which the next save replaces
        run.carry_out()
    return model.eval()


def _record_the_start(
    model: Objective, corpus: Corpus, source: RunFolder | None, state: dict[str, Any], branching: bool
) -> None:
    cls, cfg, done = type(model), model.cfg, state["step"]
    folder = RunFolder(str(cfg.out))
    vacant = cfg.resume or not folder.occupied() or folder.never_trained()
    untouched = vacant and folder.step() == (0 if branching else done)
    cfg.require(untouched, f"another process has just trained in {cfg.out}; choose another --out, or try again")
    if source and not branching:
        folder.make_copies(state)
    if resuming.is_over(cfg, done):
        notice(f"{cfg.out} is already at step {done}, so there is nothing to train")
        return
    if source and not branching and done == folder.flags(cls, at=done - 1)["steps"]:
        link_atomically(folder.checkpoint, folder.kept(done))
        notice(f"the finished model is kept as {folder.kept(done)}")
    folder.start(model, corpus.fingerprint, resuming.history(cls, source, cfg) if source else [])
    if source and branching:
        folder.copy_from(source, state)
    memory.forget_running_out(folder.folder)


def _free_memory(cfg: Config) -> None:
    """Of a model that is no longer needed. Compiled code holds on to it, and so do cycles of references."""
    if cfg.compile:
        torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def train_first(cls: type[M], cfg: Config, name: str, reuse: str | None = None, other_data: bool = False) -> M:
    """A model that the run of `cfg` needs before it starts, trained with the same size, steps and data.

    It is a run of its own in the subfolder `name`, so it resumes like any other. `reuse` names a finished one instead,
    which must have had the same data, unless `other_data` allows another.
    """
    folder = reuse or str(Path(str(cfg.out), name))
    stage = RunFolder(folder)
    if not reuse and stage.step() != cfg.steps:
        shared = {flag: getattr(cfg, flag) for flag in Config.declared()}
        own = {"out": folder, "resume": stage.occupied(), "stop_at": None, "init_from": None, "keep_every": 0}
        own |= {"freeze": False, "lr": cfg.added_lr or cfg.lr}  # it starts from nothing
        shared.pop("warmup_from")
        _train_until_it_fits(cls, shared | own, typed={})
        _free_memory(cfg)
    model, cost, whose = load(cls, folder, cfg.allow_changed_code), progress(folder), f"the {name} in {folder}"
    finished = cost["step"] == model.cfg.steps or stage.names_a_checkpoint
    cfg.require(finished, f"{whose} is unfinished; resume the run above it")
    for flag in ("layers", "width", "ffn", "heads", "kv_heads", "qk_norm", "vocab_size"):
        ours, theirs = getattr(cfg, flag), getattr(model.cfg, flag)
        cfg.require(ours == theirs, f"{whose} has {spelled(flag)} {theirs}, but this run has {ours}")
    same_ids = Tokenizer(str(cfg.tokenizer)).shares_ids_with(model.cfg.tokenizer)
    cfg.require(same_ids, f"{whose} has --tokenizer {model.cfg.tokenizer}, but this run has {cfg.tokenizer}")
    if reuse and not other_data and stage.describe()["data"] != RunFolder(str(cfg.out)).describe()["data"]:
        raise UserError(
            f"{whose} was trained on other data, or another split of it ({model.cfg.data}); "
            f"leave --{name} out to train one on this data, or add --{name}-from-other-data"
        )
    notice(f"{whose} cost {cost['tokens']:,} tokens and {cost['seconds']:.0f} s of training")
    return model
