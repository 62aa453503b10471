"""Mistakes in a command or an edited script: each either works as meant, or gets a line that names it."""

import copy
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanofuture import Batch, Objective
from nanofuture.base.arguments import needed
from nanofuture.base.console import need, notice
from nanofuture.base.ranks import ranks
from nanofuture.config import GPU_SIZES, SIZES, Config
from nanofuture.data.corpus import Corpus
from nanofuture.data.files import find_files
from nanofuture.fast.compiling import uncompiled
from nanofuture.flags import UserError, spelled
from nanofuture.optim import recipes
from nanofuture.training import provenance
from nanofuture.training.origin import Origin

SAMPLED_BATCHES = 32  # in which a loss must find a target


def check_flags(cfg: Config, origin: Origin, corpus: Corpus, given: dict[str, Any]) -> None:
    """What can be refused before a model is built."""
    if not origin.run:
        _check_new_run(cfg, given)
    if cfg.tensorboard:
        need("tensorboard", "tensorboard")
    size = corpus.tokenizer.size
    cfg.require(cfg.vocab_size >= size, f"--vocab-size must be at least {size}, the tokenizer's")
    cfg.require(cfg.batch_size >= ranks(), f"--batch-size must be at least the number of ranks, {ranks()}")
    next(corpus.validation(cfg, cfg.eval_tokens))  # a bad validation split is refused now, not hours into the run


def _check_new_run(cfg: Config, given: dict[str, Any]) -> None:
    if cfg.size in GPU_SIZES and cfg.device == "cpu" and not given.get("device", type(cfg).device):
        cause = "torch finds none" if torch.version.cuda or torch.version.hip else "this is a CPU build of torch"
        raise UserError(f"--size {cfg.size} needs a GPU, and {cause}; to train on the CPU anyway, add --device cpu")
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "LOCAL_RANK" not in os.environ and not cfg.out:
        raise UserError(
            "each of srun's tasks would train a run of its own; for one run, use one task on each node, as in "
            "`srun --ntasks-per-node 1 torchrun --nproc-per-node gpu SCRIPT ...` (see docs/hilp-1b.md); "
            "for separate runs, give each its own --out"
        )
    cfg.require(cfg.init_from or not given.get("freeze"), "--freeze needs a trained backbone; add --init-from")
    out, data = Path(cfg.out or "").resolve(), Path(cfg.data).resolve()
    if cfg.out and out.is_dir() and out.is_relative_to(data) and not (out / "config.json").exists():
        # A run's folder is left out of the data, so the run could not find its data again.
        cfg.require(out != data and not find_files(out), f"{cfg.out} holds some of --data; choose another --out")
    for name in cfg.own_flags():  # a script that changes a shared default is told when that is changed again
        default, value = cfg.declared()[name].default, getattr(cfg, name)
        if name in Config.declared() and name not in given and default not in (None, value):
            notice(f"{spelled(name)} is {value} for this size, data or starting model; type it to use {default}")


def check_space(model: Objective, origin: Origin) -> None:
    """The checkpoints must fit. Each has the weights, and one more tensor for each under Muon, or two under AdamW."""
    cfg = model.cfg
    later = range(origin.step + 1, min(cfg.stop_at or cfg.steps, cfg.steps))  # the steps before the last
    kept, saved = (later[-later.start % every :: every] if every else () for every in (cfg.keep_every, cfg.save_every))
    count = len({*kept, *sorted([*kept, *saved])[-1:]}) + 1  # the last is written before the previous one goes
    if origin.checkpoint and not origin.branching:  # the one that it resumes from gives its room back
        count = max(count - 1, 1)
    weights = sum(x.nbytes for x in [*model.parameters(), *model.buffers()])
    size = weights + sum(p.nbytes * (1 if recipe.piece else 2) for p, recipe in recipes(model).items())
    folder = Path(cfg.out or "runs").absolute()
    total, _, free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists()))
    cost = f"a checkpoint takes {size / 1e9:.3g} GB, and this run needs room for {count}"
    if total and count * size > free:  # some network disks report no size at all
        raise UserError(f"{cost}, but the disk has {free / 1e9:.3g} GB free; free some space, or choose another --out")
    if size > 1e9:
        notice(f"{cost}, or one more if best.pt is an earlier one")


def try_forward(model: Objective, batch: Batch) -> set[tuple[int, bool]]:
    """Calls `forward` on a few tokens, and leaves no trace in the model. Returns the arguments of `batch.valid`."""
    asked = set()

    class Watched(Batch):
        def valid(self, k: int | Tensor, prompt: bool = False) -> Tensor:
            if isinstance(k, int):
                asked.add((k, prompt))
            return super().valid(k, prompt)

    start = Watched(batch.tokens[:1, :17], batch.document[:1, :17], batch.scored[:1, :17], batch.seeds[:1])
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    # If so short a batch fails, training will show whether a real one does.
    with torch.no_grad(), torch.random.fork_rng(devices=[]), uncompiled(model), suppress(Exception):
        copy.copy(model.eval()).forward(start.to(model.device))
    for buffer, before in buffers:
        buffer.detach().copy_(before)
    model.train()
    return asked


def check_targets(model: Objective, corpus: Corpus) -> None:
    """Refuse a loss that has no target, and would log 0. A trial of `forward` shows how far ahead each looks."""
    cfg = model.cfg
    for k, prompt in sorted(try_forward(model, corpus.batch(cfg, 0))):
        if not any(corpus.batch(cfg, step).valid(k, prompt).any() for step in range(SAMPLED_BATCHES)):
            where = f"the context, --seq-len {cfg.seq_len}" if k > cfg.seq_len else f"every example in {cfg.data}"
            raise UserError(f"a loss has no target: it needs the token {k} ahead, beyond {where}; look less far ahead")


def check_typed_flags(model: Objective, typed: dict[str, Any], stored: dict[str, Any]) -> None:
    """Refuse a flag that is certain to have no effect, unless it only repeats its default or its stored value."""
    cfg = model.cfg
    defaults = {name: f.default for name, f in cfg.declared().items()} | SIZES.get(str(cfg.size), {})
    for name in (name for name, value in typed.items() if value not in (None, defaults[name], stored.get(name))):
        f = cfg.declared()[name]
        if any(getattr(cfg, other) not in values for other, values in f.metadata.get("needs", {}).items()):
            raise UserError(f"{spelled(name)} has no effect without {needed(f)}; leave it out")
        sources = {recipe.source for recipe in recipes(model).values()}
        if name in ("lr", "added_lr") and name not in sources and not _reads_it_itself(model, name):
            own = [spelled(other) for other in cfg.own_flags() if other.endswith("_lr")] if "aux_lr" in sources else []
            others = [*map(spelled, sorted(sources - {"aux_lr"})), *own]
            raise UserError(f"{spelled(name)} applies to no parameter that trains here; use {' or '.join(others)}")


def _reads_it_itself(model: Objective, name: str) -> bool:
    """Whether the script may have another use for a learning rate, such as its own optimizer or a first stage."""
    source = b"".join(provenance.scripts(type(model)).values())
    return f".{name}".encode() in source or b"train_first" in source or b"nf.Optimizer(" not in source
