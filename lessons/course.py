"""What the lessons share. Importing it also lets them import the scripts in the folder above."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import matplotlib.pyplot as plt
import torch

import nanofuture as nf
from nanofuture.lab.report import PALETTE
from nanofuture.train.folder import RunFolder
from nanofuture.train.settings import corpus_of

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [os.getcwd(), str(ROOT)]  # a lesson's own mine.py comes before one that is beside the scripts

SEED = int(os.environ.get("LESSON_SEED", "0"))
QUICK = "LESSON_QUICK" in os.environ  # as in the tests: every line runs, but no model has time to learn
# A model of Python's source that trains in under a minute.
SMALL = dict(layers=2, width=64, ffn=192, seq_len=64, batch_size=16, steps=300, eval_every=0, eval_tokens=2**14)
M = TypeVar("M", bound=nf.Objective)
checks: dict[str, Callable[[], None]] = {}

torch.manual_seed(SEED)
plt.rcParams.update({"figure.figsize": (7, 3), "figure.dpi": 80, "figure.constrained_layout.use": True})
plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False})
plt.rc("axes", prop_cycle=plt.cycler(color=PALETTE))


def train(cls: type[M], **flags: Any) -> M:
    """`python SCRIPT --flag value ...`, on the CPU. The run's folder is the result's `cfg.out`."""
    if QUICK:
        flags |= dict(steps=2, eval_tokens=256)
    return nf.train(cls, **dict(seed=SEED, device="cpu") | flags)


def held_out(model: nf.Objective, rows: int) -> nf.Batch:
    """A few rows that the model was not trained on."""
    return next(corpus_of(model.cfg).validation(model.cfg, rows * model.cfg.seq_len))


def logged(model: nf.Objective, key: str) -> tuple[list[int], list[float]]:
    """The steps at which its run logged `key`, and the values."""
    lines = [line for line in RunFolder(str(model.cfg.out)).lines() if key in line]
    return [line["step"] for line in lines], [line[key] for line in lines]


def last(model: nf.Objective, key: str) -> float:
    return logged(model, key)[1][-1]


def expect(seen: object, statement: str) -> None:
    """Training is random, so what a lesson says that you will see is tested on your own run."""
    print(f"✓ {statement}" if seen else f"✗ Not on this run: {statement}")


def check(exercise: Callable[[], None]) -> None:
    """Runs an exercise's check, and says how it went."""
    checks[exercise.__name__] = exercise
    try:
        exercise()
    except NotImplementedError:
        print("Not tried yet.")
    except AssertionError as error:
        print(f"Not yet. {error}")
    else:
        print("Right.")
