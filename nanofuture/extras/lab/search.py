"""The settings that tuning tries: as many for each row as for any other."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from nanofuture import Config
from nanofuture.base.arguments import Parser, in_own_types
from nanofuture.flags import UserError, spelled
from nanofuture.training.scripts import Script
from nanofuture.training.settings import LOGISTICS

Flags = dict[str, Any]
Axes = dict[str, list[Any]]  # a flag's name, and the values to try
MOST_SETTINGS = 1000
NOT_TUNED = {*LOGISTICS, "seed", "data", "val_data", "encoding", "data_rules"}


@dataclass
class Entry(Script):
    """A script as it was typed, with any grid of its own: `ntp`, or `mine.py --weight 0.1 --grid tau=4,8`."""

    grid: Sequence[str] = ()

    @classmethod
    def of(cls, text: str) -> Self:
        entry, parser = super().of(text), Parser(add_help=False)
        parser.add_argument("--grid", action="append", default=[])
        own, words = parser.parse_known_args(entry.words)
        return cls(entry.path, words, own.grid)

    def has(self, name: str) -> bool:
        return name in self.objective.config_class().declared()


def read_grid(texts: Sequence[str]) -> dict[str, list[str]]:
    """["lr=1e-3,3e-3"] gives {"lr": ["1e-3", "3e-3"]}."""
    grid: dict[str, list[str]] = {}
    for text in texts:
        flag, _, values = text.partition("=")
        name, words = flag.strip().lstrip("-").replace("-", "_"), [word.strip() for word in values.split(",")]
        Config.require(name and all(words), f"--grid takes FLAG=V,V..., such as lr=3e-3,1e-2, and not {text!r}")
        Config.require(name not in grid, f"--grid has {spelled(name)} twice")
        Config.require(name not in NOT_TUNED, f"{spelled(name)} is not a setting to tune; leave it out of --grid")
        grid[name] = words
    return grid


def refuse_both(typed: Flags, grid: Sequence[str]) -> None:
    for name in sorted(typed.keys() & read_grid(grid).keys()):
        raise UserError(f"{spelled(name)} is both given and in --grid; leave one out")


def axes_of(entry: Entry, shared: dict[str, list[str]]) -> Axes:
    """The row's own grid, and the shared one but for the flags that the row lacks or sets itself."""
    own, fixed = read_grid(entry.grid), entry.flags(entry.words)
    for name in own:
        Config.require(entry.has(name), f"{entry.path.name} has no {spelled(name)} for its --grid")
        Config.require(name not in fixed, f"{entry.path.name} has both {spelled(name)} and a --grid for it")
    grid = {name: words for name, words in shared.items() if entry.has(name) and name not in fixed} | own
    config = entry.objective.config_class()
    axes = {name: [in_own_types(config, {name: word})[name] for word in words] for name, words in grid.items()}
    for name, values in axes.items():
        Config.require(len(set(map(repr, values))) == len(values), f"--grid has one value of {spelled(name)} twice")
    Config.require(size(axes) <= MOST_SETTINGS, f"--grid makes {size(axes):,} settings; the limit is {MOST_SETTINGS:,}")
    return axes


def size(axes: Axes) -> int:
    return math.prod(map(len, axes.values()))


def widened(axes: Axes, factor: int, lr: float) -> Axes:
    """`factor` times as many settings: a row with fewer flags to tune spends the same runs on the learning rate."""
    rates = axes.get("lr", [lr])
    Config.require(min(rates) > 0, "a method with fewer flags to tune tries more values of --lr, which must be above 0")
    # In octaves: between a grid's rates, or around the row's own in steps of 2 that never pass a factor of 4.
    step = 1 / factor if len(rates) > 1 else min(1, 2 / (factor // 2))
    around = [rate * 2 ** (step * (i - factor // 2)) for rate in rates for i in range(factor)]
    return axes | {"lr": sorted(rate if rate in rates else float(f"{rate:.4g}") for rate in around)}


def settings(axes: Axes) -> list[Flags]:
    return [dict(zip(axes, values)) for values in itertools.product(*axes.values())]


def at_edge(axes: Axes, chosen: Flags) -> list[str]:
    """The numbers whose best value is their grid's least or greatest, so that a better one may lie beyond."""
    numbers = [name for name, values in axes.items() if len(values) > 1 and type(values[0]) in (int, float)]
    return [name for name in numbers if chosen[name] in (min(axes[name]), max(axes[name]))]
