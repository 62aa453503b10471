"""An experiment: rows of scripts over settings and seeds, the figures that they give, and the claims they test."""

import itertools
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from nanofuture.lab.report import Row
from nanofuture.lab.trial import Trial, run_all

Column = tuple[str, Callable[[Trial, Trial], float]]  # a format, and a figure from a trial and its seed's baseline
Grid = dict[tuple[str, str], list[Trial]]  # by setting and row, one for each seed


@dataclass
class Claim:
    """That `row` has a lower (or higher) figure in `column` than another row has, or than a number."""

    text: str
    published: str
    column: str
    row: str | tuple[str, str]  # a row of the first setting, or a setting and a row
    direction: Literal["<", ">"]
    than: str | tuple[str, str] | float


@dataclass
class Experiment:
    claim: str
    cost: str  # on 2 cores
    rows: dict[str, str]  # a label, and a script with its flags; the first is the baseline, whose folder is {baseline}
    settings: dict[str, str]  # a label, and flags for every row; {code} and {prose} are the two corpora
    columns: dict[str, Column]
    plot: list[str] | tuple[str, str, Callable[[Trial], list[tuple[int, float]]]]  # columns, or x, y and a curve
    flags: str = ""  # for every run, unless --size is given
    scaled: dict[str, Any] = field(default_factory=dict)  # the fields that a --size above tiny changes
    equal_flops: tuple[str, ...] = ()  # settings in which each row gets the steps that the baseline's FLOPs buy
    equal: Literal["tokens", "flops"] | None = None  # the same, for all settings
    grid: Sequence[str] = ()  # as --grid takes them: what each row is tuned over
    tuning_seeds: int = 1
    seeds: range = range(5)  # those that are reported; no default was chosen on them
    claims: Sequence[Claim] = ()
    untestable: Sequence[tuple[str, str]] = ()  # claims, with the paper's figures, that need a far larger model
    ranked_by: str | None = None  # a column by which each row is judged against the first
    shows_cost: bool = False  # whether its table has each run's tokens and FLOPs
    tuned_by: str | None = None  # a column that tuning makes least; unset: it goes by the last validation


def carry_out(experiment: Experiment, grid: Grid, jobs: int) -> list[Row]:
    """Train what is unfinished. Returns, for each setting and row, each column's value for each seed."""
    baseline, (first, (form, _)) = next(iter(experiment.rows)), next(iter(experiment.columns.items()))

    def figures(trial: Trial, base: Trial) -> dict[str, float]:
        return {name: column(trial, base) for name, (_, column) in experiment.columns.items()}

    def report(trial: Trial) -> str:
        value = figures(trial, trial)[first]  # scores it now, while other trials train
        return "diverged" if trial.diverged() else f"{first} {value:{form}}"

    run_all(list(itertools.chain(*zip(*grid.values()))), jobs, report)  # seed by seed
    results = []
    for (setting, row), trials in grid.items():
        seeds = [figures(*pair) for pair in zip(trials, grid[setting, baseline])]
        result: Row = {"setting": setting, "row": row, "runs": [str(trial.run.folder) for trial in trials]}
        result["command"] = shlex.join([trials[0].script.name, *trials[0].flags])
        result["seeds"] = [trial.run.describe()["flags"]["seed"] for trial in trials]
        result["diverged"] = [trial.diverged() for trial in trials]
        if trials[0].chance:
            result["chance"] = trials[0].chance
        result |= {name: [values[name] for values in seeds] for name in experiment.columns}
        if isinstance(experiment.plot, tuple):
            result["curves"] = [[] if trial.diverged() else experiment.plot[2](trial) for trial in trials]
        results.append(result)
    return results
