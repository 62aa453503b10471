"""Fitting a run into its device: how much memory there is, and which --micro-batch and --recompute it allows."""

import bisect
import functools
import math
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch

from nanofuture import Objective, UserError
from nanofuture.base.console import notice, out_of_memory
from nanofuture.base.ranks import of_every_rank, ranks
from nanofuture.config import GPU_SIZES, Config
from nanofuture.training.device import pick_device
from nanofuture.training.meter import Metrics, estimate

USABLE = 0.88  # of the memory; the rest is for the estimate's error, fragmentation, and the device's own libraries
HOPELESS = 1.5  # times the memory; an estimate above this is refused
RAN_OUT = "out-of-memory-at-micro-batch-"


class TryLeaner(Exception):
    """The run of this Config ran out of memory, and a leaner setting is left to try."""


def container_limits(root: Path = Path("/")) -> list[int]:
    """The bytes that Docker, Slurm or systemd allow: the limits of this process's cgroup and of those above it."""
    groups = ["/"]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                groups.append(group)
    limits = []
    for own in (Path(group.lstrip("/")) for group in groups):
        for above in (own, *own.parents):
            for file in (above / "memory.max", "memory" / above / "memory.limit_in_bytes"):  # cgroup v2, and v1
                with suppress(OSError, ValueError):  # absent, or "max"
                    limits.append(int((root / "sys/fs/cgroup" / file).read_text()))
    return limits


def available_bytes(cfg: Config) -> float:
    """For each rank: the least that any of them has, so that all decide alike."""
    device, here = pick_device(cfg.device), math.inf  # Windows does not overcommit: there an allocation fails cleanly
    if device.type == "cuda":
        here = torch.cuda.get_device_properties(device).total_memory
        if torch.cuda.is_initialized():  # the GPU may be capped, or shared
            free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
            here = min(here * torch.cuda.get_per_process_memory_fraction(device), free)
    elif hasattr(os, "sysconf"):
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        here = min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *container_limits()]) // ranks_here
    return min(of_every_rank(here))


def needed(cls: type[Objective], cfg: Config, processes: int) -> Metrics:
    """`estimate`, for one rank. Two micro-batches show it all: the second meets the gradients."""
    rows = min(_rows_a_rank(cfg, processes), 2 * cfg.micro_batch)
    found = estimate(cls, replace(cfg, batch_size=rows))
    if processes > 1:
        found["peak_bytes"] += found["gradient_bytes"]  # DDP's buckets
    return found


def choose(
    cls: type[Objective], cfg: Config, available: float, processes: int, fixed: Collection[str] = ()
) -> tuple[Config, Metrics]:
    """The largest micro-batch up to cfg's that fits, recomputing only if none does, and its estimate.

    The flags named in `fixed` stay as they are. If nothing fits, this is the leanest setting.
    """
    sizes = [cfg.micro_batch]
    if "micro_batch" not in fixed:
        # Powers of two mostly divide a batch evenly, and every other shape of micro-batch would be compiled anew.
        most = min(cfg.micro_batch, _rows_a_rank(cfg, processes))
        sizes = [2**power for power in range((most - 1).bit_length())] + sizes

    @functools.cache
    def tried(rows: int, recompute: bool | None) -> tuple[Config, Metrics]:
        trial = replace(cfg, micro_batch=rows, recompute=recompute)
        return trial, needed(cls, trial, processes)

    ways = [cfg.recompute] if cfg.recompute or "recompute" in fixed else [False, True]
    if tried(sizes[0], ways[0])[1]["state_bytes"] > available:  # no choice helps
        return tried(sizes[0], ways[0])
    for way in ways:
        fitting = bisect.bisect_left(sizes, USABLE * available, key=lambda rows: tried(rows, way)[1]["peak_bytes"])
        if fitting:
            return tried(sizes[fitting - 1], way)
    return tried(sizes[0], way)


def fitted(cls: type[Objective], cfg: Config, fixed: Collection[str], grow: bool = False) -> Config:
    """`cfg`, made to fit its device, or refused before anything is allocated. With `grow`, micro-batches may grow."""
    available = available_bytes(cfg)
    grow &= cfg.size in GPU_SIZES and pick_device(cfg.device).type == "cuda"  # nothing else gains from larger ones
    widest = replace(cfg, micro_batch=_rows_a_rank(cfg, ranks())) if grow and "micro_batch" not in fixed else cfg
    if _backbone_bytes(widest) < available / 6:  # there is surely room, and an estimate takes seconds
        return widest
    try:
        chosen, found = choose(cls, widest, available, ranks(), fixed)
    except UserError:
        raise
    except Exception as error:  # fake tensors have no values to read; a real fault will show itself in the first step
        notice(f"this script's memory cannot be estimated ({type(error).__name__}); --micro-batch is {cfg.micro_batch}")
        if _backbone_bytes(cfg) > HOPELESS * available and not cfg.init_from:  # a starting model may be frozen
            raise UserError(f"its backbone alone will not fit in {available / 1e9:.1f} GB; {_advice(cfg)}") from error
        return cfg
    state, peak = found["state_bytes"], found["peak_bytes"]
    if state > available or peak > HOPELESS * available:
        raise UserError(
            f"this run needs {state / 1e9:.1f} GB for weights, gradients and optimizer state and an estimated "
            f"{peak / 1e9:.1f} GB in all, but {cfg.device} has {available / 1e9:.1f} GB; "
            + ("choose a smaller --size" if state > available else _advice(chosen))
        )
    rows, recompute = _rows_a_pass(chosen), " --recompute" if chosen.recompute else ""
    verdict = "" if peak < USABLE * available else ", which may not fit"
    notice(f"--micro-batch {rows}{recompute}: an estimated {peak / 1e9:.1f} GB of {available / 1e9:.1f}{verdict}")
    return chosen


@contextmanager
def watched(cfg: Config, fixed: Collection[str]) -> Iterator[None]:
    """If memory runs out, leave word for the next start: an empty file, since several ranks may do so at once."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        with suppress(OSError):
            Path(str(cfg.out), f"{RAN_OUT}{_rows_a_pass(cfg)}").touch()
        leaner = after_running_out(cfg, fixed)
        if leaner is None:
            raise UserError(f"out of memory; {_advice(cfg)}") from error
        setting = f"--micro-batch {leaner.micro_batch}" + (" --recompute" if leaner.recompute else "")
        if ranks() > 1:  # the others may be waiting for this one, so all must start again
            raise UserError(f"out of memory; --resume --out {cfg.out} goes on with {setting}") from error
        notice(f"out of memory; going on from the last checkpoint with {setting}")
        raise TryLeaner(cfg) from error


def _advice(cfg: Config) -> str:
    """The ways to save memory that are still open."""
    ways = {
        "lower --micro-batch": _rows_a_pass(cfg) > 1,
        "add --recompute": not cfg.recompute,
        "leave out --logit-chunk": cfg.logit_chunk == 0,
        "start a run with a shorter --seq-len or a smaller model": True,
    }
    return ", or ".join(way for way, is_open in ways.items() if is_open)


def after_running_out(cfg: Config, fixed: Collection[str]) -> Config | None:
    """A leaner `cfg`, if its last start ran out of memory and there is a flag left that the user did not set."""
    found = Path(str(cfg.out)).glob(f"{RAN_OUT}*")
    sizes = [int(size) for path in found if (size := path.name[len(RAN_OUT) :]).isdecimal()]
    if sizes and min(sizes) > 1 and "micro_batch" not in fixed:
        return replace(cfg, micro_batch=min(sizes) // 2)
    if sizes and not cfg.recompute and "recompute" not in fixed:
        return replace(cfg, recompute=True)
    return None


def forget_running_out(folder: Path) -> None:
    for path in folder.glob(f"{RAN_OUT}*"):
        path.unlink()


def _rows_a_rank(cfg: Config, processes: int) -> int:
    return math.ceil(cfg.batch_size / processes)


def _rows_a_pass(cfg: Config) -> int:
    return min(cfg.micro_batch, _rows_a_rank(cfg, ranks()))


def _backbone_bytes(cfg: Config) -> int:
    """From the flags alone, and only to its order of magnitude: weights, their training state, and activations."""
    D, tokens = cfg.width, _rows_a_pass(cfg) * cfg.seq_len
    weights = cfg.layers * D * (4 * D + 3 * cfg.ffn) + cfg.vocab_size * D
    channels = D if cfg.recompute else 6 * D + 2 * cfg.ffn  # that a block keeps for each token
    return 16 * weights + tokens * cfg.layers * channels * (2 if cfg.dtype == "bfloat16" else 4)
