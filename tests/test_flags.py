"""A flag that is passed from Python gets the value that was meant, or a one-line error."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pytest
import torch
from methods import configure, every_objective

import nanofuture as nf


class Config(nf.Config):
    offsets: tuple[int, ...] = (2, 3)
    switches: tuple[bool, ...] = (True,)
    depth: Literal[1, 2] = 1
    notes: Path | None = None
    rank: int | str = "auto"
    anything: Any = 1
    misannotated: int = 0.5
    weight = 1


@pytest.mark.parametrize(
    ("name", "passed", "meant"),
    [
        ("tie", "false", False),
        ("tie", "True", True),
        ("zero_init", "0", False),
        ("compile", "no", False),
        ("lr", "1e-3", 0.001),
        ("lr", torch.tensor(0.5), 0.5),
        ("steps", "1e4", 10_000),
        ("steps", 1e4, 10_000),
        ("steps", np.int64(3), 3),
        ("stop_at", "7", 7),
        ("stop_at", None, None),
        ("out", Path("a"), "a"),
        ("out", "1", "1"),
        ("dtype", torch.bfloat16, "bfloat16"),
        ("offsets", "2,5", (2, 5)),
        ("offsets", ["2", 5.0], (2, 5)),
        ("switches", ["false"], (False,)),
        ("depth", "2", 2),
        ("rank", "full", "full"),
        ("rank", 4, 4),
        ("anything", "x", "x"),
        ("misannotated", 0.25, 0.25),
    ],
)
def test_a_value_with_one_meaning_gets_it(name, passed, meant):
    for found in (Config.given({name: passed})[name], getattr(Config(**{name: passed}), name)):
        assert repr(found) == repr(meant)


@pytest.mark.parametrize(
    ("name", "passed"),
    [
        ("tie", "maybe"),
        ("tie", 2),
        ("tie", None),
        ("lr", "fast"),
        ("lr", "nan"),
        ("lr", "-1"),
        ("lr", True),
        ("lr", [0.1, 0.2]),
        ("lr", torch.eye(9)),
        ("clip", None),
        ("steps", 2.5),
        ("steps", "2.5"),
        ("steps", float("inf")),
        ("size", ["tiny"]),
        ("data", ["a.txt", "b.txt"]),
        ("device", 0),
        ("offsets", (1, 2.5)),
        ("offsets", "2,x"),
        ("notes", 5),
        ("weight", 0.5),
    ],
    ids=lambda value: str(value)[:12],
)
def test_any_other_is_refused_by_name(name, passed):
    with pytest.raises(nf.UserError, match=f"^--{name} [^\n]*$"):
        Config.given({name: passed})


@every_objective
def test_a_scripts_own_values_pass_unchanged(cls):
    flags = asdict(configure(cls))
    assert cls.config_class().given(flags | {"unknown": Path("a")}) == flags | {"unknown": "a"}


def test_what_a_run_may_have_stored_still_makes_a_config():
    stored = dict(weight=0.5, eval_every=173.3, tie=None, zero_init=1, notes="a")
    found = asdict(Config(**stored))
    assert {name: found[name] for name in stored} == stored | {"notes": Path("a")}
