"""What the lessons share. Importing it also lets them import the scripts in the folder above."""

import functools
import os
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
from checks import RIGHT, SOLUTIONS, Answer, outcome
from IPython.display import Image

import nanofuture as nf
from nanofuture.extras.lab.report import PALETTE
from nanofuture.training.settings import configure

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [os.getcwd(), str(ROOT)]  # a lesson's own mine.py comes first

SEED = int(os.environ.get("LESSON_SEED", "0"))
QUICK = "LESSON_QUICK" in os.environ  # for tests and grading: every line runs, but no model has time to learn
# A model of text that trains in under a minute.
SMALL = dict(layers=2, width=64, ffn=192, seq_len=64, batch_size=16, steps=300)

torch.manual_seed(SEED)
plt.rcParams.update({"figure.figsize": (7, 3), "figure.dpi": 80, "figure.constrained_layout.use": True})
plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False})
plt.rc("axes", prop_cycle=plt.cycler(color=PALETTE))


def _flags(flags: dict[str, Any]) -> dict[str, Any]:
    return dict(seed=SEED, device="cpu") | flags | (dict(steps=2, eval_tokens=256) if QUICK else {})


def setup(script: type[nf.Objective], **flags: Any) -> tuple[Any, nf.Corpus]:
    """The settings and the data that `python SCRIPT --flag value ...` would use. Nothing is trained."""
    return configure(script, _flags(flags))


def train(script: type[nf.Objective], **flags: Any) -> Any:
    """`python SCRIPT --flag value ...`, on the CPU."""
    return nf.train(script, **_flags(flags))


def held_out(data: nf.Corpus, cfg: nf.Config, sequences: int) -> nf.Batch:
    """A batch that training never sees."""
    parts = list(data.validation(cfg, sequences * cfg.seq_len))
    return parts[0] if len(parts) == 1 else nf.Batch.of(torch.cat([part.tokens for part in parts]))


def diagram(name: str, alt: str = "") -> Image:
    return Image(ROOT / f"docs/diagrams/{name}.png", alt=alt or f"The parts and losses of {name}.py")


def expect(seen: object, statement: str) -> None:
    """Training is random, so what a lesson says that you will see is tested on your own run."""
    print(f"✓ {statement}" if seen else f"✗ Not on this run: {statement}")


def check(answer: Answer) -> None:
    """Tries your function on the worked example and on new random inputs, and says how it went."""
    print(outcome(answer.__name__, answer))


def exercise(answer: Answer) -> Answer:
    """Checks a function that the lesson goes on to use. Until it is right, the solution stands in for it."""
    result = outcome(answer.__name__, answer)
    print(result)
    if result == RIGHT or answer.__name__ not in SOLUTIONS:
        return answer
    print("The solution stands in for it.")
    stand_in: Any = functools.partial(SOLUTIONS[answer.__name__])
    stand_in.__name__ = answer.__name__
    stand_in.attempt = answer  # this, and not the solution, is what gets graded
    return stand_in
