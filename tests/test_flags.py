"""A flag that is passed from Python gets the value that was meant, or a one-line error."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pytest
import torch
from methods import configure, every_objective

import nanofuture as nf
from nanofuture.base.arguments import in_own_types


@dataclass
class Config(nf.Config):
    offsets: tuple[int, ...] = (2, 3)
    switches: tuple[bool, ...] = (True,)
    depth: Literal[1, 2] = 1
    notes: Path | None = None
    rank: int | str = "auto"
    anything: Any = 1
    misannotated: int = 0.5
    weight: int = 1
    layers_read: frozenset[int] = frozenset()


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
        ("rank", "4", 4),
        ("notes", "a", Path("a")),
        ("layers_read", frozenset([2]), frozenset([2])),
        ("anything", "x", "x"),
        ("misannotated", 0.25, 0.25),
    ],
)
def test_a_value_with_one_meaning_gets_it(name, passed, meant):
    assert repr(getattr(Config(**in_own_types(Config, {name: passed})), name)) == repr(meant)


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
        ("layers_read", "25"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_any_other_is_refused_by_name(name, passed):
    with pytest.raises(nf.UserError, match=f"^--{name.replace('_', '-')} [^\n]*$"):
        in_own_types(Config, {name: passed})


@every_objective
def test_a_scripts_own_values_pass_unchanged(cls):
    flags = asdict(configure(cls))
    assert in_own_types(cls.config_class(), flags) == flags


def test_what_a_run_may_have_stored_still_makes_a_config():
    stored = dict(weight=0.5, eval_every=173.3, tie=None, zero_init=1, notes="a", rank="4", anything="3")
    found = asdict(Config(**in_own_types(Config, stored, stored=True)))
    assert {name: found[name] for name in stored} == stored | {"notes": Path("a")}


@pytest.mark.parametrize("flags", [dict(tie="false"), dict(lr="1e-3"), dict(stop_at="7"), dict(depth=3), dict(steps=0)])
def test_the_constructor_refuses_what_it_would_misread(flags):
    with pytest.raises(nf.UserError, match="^--"):
        Config(**flags)


def test_the_constructor_applies_the_size_under_what_is_given():
    cfg = Config(size="1b", layers=4)
    assert (cfg.layers, cfg.width, cfg.optimizer) == (4, 1536, "adamw")


@every_objective
def test_help_has_the_scripts_own_flags_first_and_the_rest_in_groups(cls, capsys):
    with pytest.raises(SystemExit):
        nf.main(cls, ["--help"])
    text = capsys.readouterr().out.partition("\noptions:")[2]
    own, _, shared = text.partition("\nthe run:\n")
    assert all(f"--{name.replace('_', '-')}" in own for name in cls.config_class().own_flags()) and "  --lr " not in own
    assert shared.index("\nthe optimizer:") < shared.index("  --lr ") < shared.index("\nlogging and saving:")
