"""An experiment: scripts over settings and seeds, the metrics that they give, and the claims they test."""

import itertools
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from nanofuture.extras.lab.report import Row, table
from nanofuture.extras.lab.trial import Trial, run_all

Column = tuple[str, Callable[[Trial, Trial], float]]  # a format, and a metric from a trial and its seed's baseline
Grid = dict[tuple[str, str], list[Trial]]  # by setting and row, one for each seed


@dataclass
class Curves:
    x: str
    y: str
    lines: dict[str, Callable[[Trial], list[tuple[int, float]]]]  # by name; a single line needs none
    by_method: bool = False  # a panel for each, with a line for each seed; otherwise a panel for each setting


@dataclass
class Against:
    """One column against another, with a point for each row."""

    x: str
    y: str
    lines: list[str]  # a line joins the rows whose labels are its name, up to their last comma
    paired: bool = False  # each seed's difference from the first row, and 95% intervals


@dataclass
class Claim:
    """That `row` has a lower (or higher) value in `column` than another row has, or than a number."""

    text: str
    published: str
    column: str
    row: str | tuple[str, str]  # a row of the first setting, or a setting and a row
    direction: Literal["<", ">"]
    than: str | tuple[str, str] | float
    unsettled: str = ""  # why the experiment can give no verdict on it


@dataclass
class Published:
    """A table of a paper."""

    caption: str
    columns: dict[str, tuple[str, str]]  # by the metric's key, a heading and a format
    rows: dict[str, list[float]]  # by model; a short one has none of the last columns
    heading: str = "Model"  # of the first column

    def beside(self, ours: list[Row]) -> list[Row]:
        """Each of the paper's rows, followed by ours for that model."""
        rows = [
            {"model": name, "source": "the paper", **dict(zip(self.columns, row))} for name, row in self.rows.items()
        ]
        rows += [{key: row[key] for key in ("model", "source", "error", *self.columns) if key in row} for row in ours]
        models = [row["model"] for row in rows]
        return sorted(rows, key=lambda row: models.index(row["model"]))

    def markdown(self, rows: list[Row]) -> str:
        metrics = {heading: f"{{{key}:{form}}}" for key, (heading, form) in self.columns.items()}
        return f"{self.caption}\n\n" + table(rows, {self.heading: "{model}", "Source": "{source}"} | metrics)


@dataclass
class Experiment:
    cost: str  # on 2 cores
    rows: dict[str, str]  # a label, and a script with its flags; the first is the baseline, whose folder is {baseline}
    settings: dict[str, str]  # a label, and flags for every row; {code} and {prose} are the two corpora
    columns: dict[str, Column]
    plot: list[str] | Curves | Against | None = None  # a list names the columns to draw; unset: all of them
    marks: dict[str, dict[str, float]] = field(default_factory=dict)  # for a column's plot, named reference values
    flags: str = ""  # for every run, unless --size is given
    scaled: dict[str, Any] = field(default_factory=dict)  # the fields that a --size above tiny changes
    equal: Literal["tokens", "flops"] | None = None  # the baseline's budget in these sets each row's steps
    grid: Sequence[str] = ()  # as --grid takes them: what each row is tuned over
    tuning_seeds: int = 1
    seeds: range = range(5)  # those that are reported; no default was chosen on them
    claims: Sequence[Claim] = ()  # the main one first
    ranked_by: str | None = None  # a column by which each row is judged against the first
    shows_cost: bool = False  # whether its table has each run's tokens and FLOPs
    tuned_by: Callable[[Trial], float] | None = None  # what tuning makes least; unset: the last validation


def carry_out(experiment: Experiment, grid: Grid, jobs: int) -> list[Row]:
    """Train what is unfinished. Returns, for each setting and row, each column's value for each seed."""
    baseline, (first, (form, _)) = next(iter(experiment.rows)), next(iter(experiment.columns.items()))

    def metrics(trial: Trial, base: Trial) -> dict[str, float]:
        return {name: column(trial, base) for name, (_, column) in experiment.columns.items()}

    def report(trial: Trial) -> str:
        value = metrics(trial, trial)[first]  # scores it now, while other trials train
        return "diverged" if trial.diverged() else f"{first} {value:{form}}"

    run_all(list(itertools.chain(*zip(*grid.values()))), jobs, report)  # seed by seed
    results = []
    for (setting, row), trials in grid.items():
        seeds = [metrics(*pair) for pair in zip(trials, grid[setting, baseline])]
        result: Row = {"setting": setting, "row": row, "runs": [str(trial.run.folder) for trial in trials]}
        result["command"] = shlex.join([trials[0].script.name, *trials[0].flags])
        result["seeds"] = [trial.run.describe()["flags"]["seed"] for trial in trials]
        result["diverged"] = [trial.diverged() for trial in trials]
        if trials[0].chance:
            result["chance"] = trials[0].chance
        result |= {name: [values[name] for values in seeds] for name in experiment.columns}
        if isinstance(experiment.plot, Curves):
            lines = experiment.plot.lines.items()
            result["curves"] = {name: [line(trial) for trial in trials if not trial.diverged()] for name, line in lines}
        results.append(result)
    return results
