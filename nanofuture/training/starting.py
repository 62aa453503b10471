"""From flags to a trained model. `_start` tells the whole story."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from nanofuture import Config, Objective
from nanofuture.base.arguments import in_own_types
from nanofuture.base.console import notice
from nanofuture.base.disk import link_atomically, sole_writer
from nanofuture.base.ranks import of_every_rank, rank
from nanofuture.data.corpus import Corpus
from nanofuture.data.task import Task
from nanofuture.data.task_files import named
from nanofuture.data.tokenizer import Tokenizer
from nanofuture.flags import UserError, spelled
from nanofuture.training import memory, mistakes, resuming
from nanofuture.training.building import build, is_frozen
from nanofuture.training.device import place, process_group
from nanofuture.training.folder import RunFolder
from nanofuture.training.loading import M, load, progress
from nanofuture.training.origin import Origin, find_origin
from nanofuture.training.recording import StoredRun
from nanofuture.training.settings import open_data, settle_flags


def train(cls: type[M], **flags: Any) -> M:
    """Train as the command line would with these flags. The run's folder is the result's `cfg.out`."""
    return train_with(cls, flags)[0]


def train_with(cls: type[M], flags: dict[str, Any], first_stage: bool = False) -> tuple[M, Corpus, int]:
    """The model, its data, and the step that it reached. A run that runs out of memory starts again, leaner."""
    if isinstance(flags.get("data"), Task):
        flags["data"] = named(flags["data"])
    flags = in_own_types(cls.config_class(), flags)
    with process_group(flags.get("device")):
        while True:
            try:
                return _start(cls, flags, first_stage)
            except memory.TryLeaner as error:
                cfg = error.args[0]
            flags |= {"out": cfg.out, "resume": True}
            _free_memory(cfg)


def _start(cls: type[M], typed: dict[str, Any], first_stage: bool) -> tuple[M, Corpus, int]:
    """From the flags that were typed to a trained model. Nothing is written before step 5."""
    # 1. Where from: a new run, --resume, --branch or --init-from.
    origin = find_origin(cls, typed)

    # 2. The data.
    corpus, data_flags = open_data(cls, origin, typed)

    # 3. The flags.
    cfg = settle_flags(cls, origin, corpus, data_flags, typed)
    if origin.run:  # it is resumed, or branched from
        cfg = resuming.checked(cls, origin, cfg, corpus)
    elif origin.parent:
        origin.parent.check(cfg, corpus)
        cfg.first_batch = typed.get("first_batch", origin.parent.batches_seen(cfg, corpus))
    mistakes.check_flags(cfg, origin, corpus, typed)
    fixed = [name for name, value in typed.items() if value is not None]  # saving memory leaves these alone
    if origin.run:  # it keeps its micro-batch, unless that ran out of memory or no longer fits
        cfg = memory.after_running_out(cfg, fixed) or cfg
    cfg = memory.fitted(cls, cfg, fixed, grow=not origin.run)

    # 4. The model.
    torch.manual_seed(cfg.seed)
    model = build(cls, cfg)
    if not first_stage:  # `train_first` hands on all of a run's flags, whether or not they were typed
        mistakes.check_typed_flags(model, typed, origin.stored)
    if origin.run and origin.checkpoint:
        place(model)  # first, so that float64 weights stay whole
        origin.run.load_weights(model, origin.checkpoint, cfg.allow_changed_code)
    else:
        if origin.parent:
            origin.parent.fill(model)
        mistakes.check_targets(model, corpus)

    # 5. The folder. `prepare` comes after it, since it may train another model there.
    with _own_folder(model, corpus, origin), memory.watched(cfg, fixed):
        if not origin.checkpoint:
            _prepare(model, corpus)

        # 6. The script's own loop, `fit`. The optimizer that it makes is restored by its first call of `run.steps`.
        run = _run_of(model.train(), corpus, origin)
        del origin  # it maps the checkpoint's file, which the next save replaces
        run.carry_out()
    return model.eval(), corpus, run.done


@contextmanager
def _own_folder(model: Objective, corpus: Corpus, origin: Origin) -> Iterator[None]:
    """The first rank locks the folder until the run ends, and records this start in it."""
    cfg = model.cfg
    if not resuming.is_over(cfg, origin.step):
        mistakes.check_space(model, origin)
    # This also holds the first rank back from writing until the others have read.
    agreed = len(set(of_every_rank(origin.step))) == 1
    cfg.require(agreed, f"only some ranks see a checkpoint in {cfg.out}; put --out on a shared file system")
    with ExitStack() as until_the_end:
        if rank() == 0:
            cfg.out = cfg.out or str(RunFolder.fresh(type(model)).folder)
            until_the_end.enter_context(sole_writer(Path(cfg.out)))
            _record_the_start(model, corpus, origin)
        cfg.out = of_every_rank(cfg.out)[0]
        del origin  # as above
        yield


def _record_the_start(model: Objective, corpus: Corpus, origin: Origin) -> None:
    cls, cfg, done = type(model), model.cfg, origin.step
    folder = RunFolder(str(cfg.out))
    untouched = folder.stamp() == origin.out_stamp
    cfg.require(untouched, f"another process has just trained in {cfg.out}; choose another --out, or try again")
    resumed = origin.checkpoint and not origin.branching
    if resumed:
        folder.make_copies(origin.checkpoint)
    if resuming.is_over(cfg, done):
        notice(f"{cfg.out} is already at step {done}, so there is nothing to train")
        return
    if resumed and done == folder.flags(cls, at=done - 1)["steps"]:
        link_atomically(folder.checkpoint, folder.kept(done))
        notice(f"the finished model is kept as {folder.kept(done)}")
    changes = resuming.history(cls, origin.run, done, cfg) if origin.run and origin.checkpoint else []
    folder.start(model, corpus.fingerprint, changes, done if resumed else 0)
    if origin.run and origin.branching:
        folder.copy_from(origin.run, origin.checkpoint)
    memory.forget_running_out(folder.folder)


def _prepare(model: Objective, corpus: Corpus) -> None:
    """A new model goes to its device only now, since `prepare` may have needed all of that."""
    model.prepare(corpus)
    place(model)
    if model.cfg.pretrained:
        from nanofuture.extras.standardising import measure_states

        measure_states(model, corpus)


def _run_of(model: Objective, corpus: Corpus, origin: Origin) -> StoredRun:
    state = {"step": 0, "seconds": 0.0, "log_size": 0} | origin.checkpoint | {"branched": origin.branching}
    if model.cfg.freeze and is_frozen(model):
        from nanofuture.extras.freezing import FrozenRun

        return FrozenRun(model, corpus, state)
    return StoredRun(model, corpus, state)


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
        train_with(cls, shared | own, first_stage=True)
        _free_memory(cfg)
    whose = f"the {name} in {folder}"
    seen = of_every_rank(stage.config.exists())
    cfg.require(len(set(seen)) == 1, f"not every rank sees {whose}; put it on a shared file system")
    data = stage.describe(cls)["data"]  # which refuses a folder that is no run, before `load` asks the Hub for it
    model = load(cls, folder, cfg.allow_changed_code)
    cost = progress(folder)
    finished = cost["step"] == model.cfg.steps or stage.names_a_checkpoint
    cfg.require(finished, f"{whose} is unfinished; resume the run above it")
    for flag in ("layers", "width", "ffn", "heads", "kv_heads", "qk_norm", "vocab_size"):
        ours, theirs = getattr(cfg, flag), getattr(model.cfg, flag)
        cfg.require(ours == theirs, f"{whose} has {spelled(flag)} {theirs}, but this run has {ours}")
    same_ids = Tokenizer(cfg.tokenizer).shares_ids_with(model.cfg.tokenizer)
    cfg.require(same_ids, f"{whose} has --tokenizer {model.cfg.tokenizer}, but this run has {cfg.tokenizer}")
    if reuse and not other_data and data != RunFolder(str(cfg.out)).describe()["data"]:
        raise UserError(
            f"{whose} was trained on other data, or another split of it ({model.cfg.data}); "
            f"leave --{name} out to train one on this data, or add --{name}-from-other-data"
        )
    notice(f"{whose} cost {cost['tokens']:,} tokens and {cost['seconds']:.0f} s of training")
    return model
