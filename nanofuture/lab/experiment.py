"""An experiment: rows of scripts over settings and seeds, the figures that they give, and the claims they test."""

import itertools
import math
import shlex
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from nanofuture.lab.intervals import paired_difference, share, verdict
from nanofuture.lab.keys import digest, fingerprint, folder_name  # noqa: F401  (released under this module)
from nanofuture.lab.report import Row, figure, style, table
from nanofuture.lab.trial import Trial, run_all
from nanofuture.runtime.flags import as_words

SOLVED = 0.95  # the accuracy from which a seed has solved its task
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
    ranked_by: str | None = None  # a column, lower being better, by which each row is judged against the first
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
        result |= {name: [values[name] for values in seeds] for name in experiment.columns}
        if isinstance(experiment.plot, tuple):
            result["curves"] = [[] if trial.diverged() else experiment.plot[2](trial) for trial in trials]
        results.append(result)
    return results


def judged(claim: Claim, experiment: Experiment, results: list[Row]) -> Row:
    """The claim's paired difference, and what follows from its interval. Empty if these results lack its rows."""
    by_key = {(result["setting"], result["row"]): result[claim.column] for result in results}

    def values(side: str | tuple[str, str] | float) -> list[float] | None:
        if isinstance(side, int | float):
            return [side] * len(results[0][claim.column])
        return by_key.get((results[0]["setting"], side) if isinstance(side, str) else side)

    ours, theirs = values(claim.row), values(claim.than)
    if ours is None or theirs is None:
        return {}
    difference = paired_difference(ours, theirs)
    word = verdict(difference, lower_is_better=claim.direction == "<")
    form = "+" + experiment.columns[claim.column][0].lstrip("+")
    return {
        "claim": claim.text,
        "published": claim.published,
        "measured": _measured(claim, form.lstrip("+")),
        "ours": difference.written(form),
        "verdict": {"better": "holds", "worse": "fails"}.get(word, word),
    }


def _measured(claim: Claim, form: str) -> str:
    """The difference in words. A setting that both sides share is named once."""
    row, than = claim.row, claim.than
    if isinstance(row, tuple) and isinstance(than, tuple) and row[0] == than[0]:
        return f"{claim.column} ({row[0]}): {row[1]} less {than[1]}"
    if isinstance(than, int | float):
        than = f"{than:{form}}"
    ours, theirs = (", ".join(side) if isinstance(side, tuple) else side for side in (row, than))
    return f"{claim.column}: {ours} less {theirs}"


def summary(values: list[float], form: str) -> str:
    """Mean ± standard deviation, and for how many seeds there is a value, if not for all."""
    known = [x for x in values if not math.isnan(x)]
    if not known:
        return "-"
    spread = f" ± {statistics.stdev(known):{form.lstrip('+')}}" if len(known) > 1 else ""
    return f"{statistics.mean(known):{form}}{spread}" + f" ({len(known)} of {len(values)})" * (len(known) < len(values))


def solved(accuracies: Sequence[float]) -> str:
    count, n = sum(accuracy >= SOLVED for accuracy in accuracies), len(accuracies)
    _, low, high = share(count, n)
    return f"{count} of {n} [{low:.0%}, {high:.0%}]"


def remarks(result: Row) -> Row:
    """The cells that only some tables have: what tuning chose, and how many seeds solved a task or diverged."""
    cells = {}
    if result.get("tuning"):
        chosen = [(as_words({name: value}), name in result["at_edge"]) for name, value in result["chosen"].items()]
        cells["tuned to"] = " ".join(" ".join(words) + " (edge)" * edge for words, edge in chosen)
        if all(any(tried["diverged"]) for tried in result["tuning"]):
            cells["tuned to"] = "every setting diverged"
    if "accuracy" in result:
        cells["solved"] = solved(result["accuracy"])
    if any(result.get("diverged", ())):
        cells["diverged"] = f"{sum(result['diverged'])} of {len(result['diverged'])}"
    return cells


def against_first(experiment: Experiment, result: Row, results: list[Row]) -> Row:
    """The cells that set a row beside the first of its setting: its steps at equal FLOPs, and its verdict."""
    cells = {}
    if experiment.equal_flops:
        cells["steps"] = str(result["steps"])
    first = next(other for other in results if other["setting"] == result["setting"])
    if (column := experiment.ranked_by) and result is not first:
        difference = paired_difference(result[column], first[column])
        cells[f"less {first['row']}, with 95% interval"] = difference.written("+" + experiment.columns[column][0])
        cells["verdict"] = verdict(difference, lower_is_better=True)
    return cells


def tabulate(experiment: Experiment, results: list[Row]) -> str:
    labels = ["setting", "row"] if len({row["setting"] for row in results}) > 1 else ["row"]
    rows = [row | {name: summary(row[name], form) for name, (form, _) in experiment.columns.items()} for row in results]
    extra = [remarks(result) | against_first(experiment, result, results) for result in results]
    rows = [{name: row[name] for name in [*labels, *experiment.columns]} | cells for row, cells in zip(rows, extra)]
    return table(rows, {name: f"{{{name}}}" for row in rows for name in row})


def verdicts(experiment: Experiment, results: list[Row]) -> list[Row]:
    return [row for claim in experiment.claims if (row := judged(claim, experiment, results))]


def draw(experiment: Experiment, grid: Grid, results: list[Row], path: Path, order: Sequence[str] = ()) -> None:
    """A panel for each setting. Every seed is drawn: a mean would hide that some solve a task and some fail.

    `grid` may be empty if `results` hold their curves, as those of `carry_out` do.
    """
    settings = list(dict.fromkeys(result["setting"] for result in results))
    scripts = {result["row"]: Path(shlex.split(result["command"])[0]).stem for result in results}
    styles = dict(zip(scripts, style(list(scripts.values()), order)))
    if isinstance(experiment.plot, tuple):
        x, y, curve_of = experiment.plot
        with figure(path, len(settings), legend=True, sharey=True) as axes:
            for ax, setting in zip(axes, settings):
                for result in (result for result in results if result["setting"] == setting):
                    curves = result.get("curves") or map(curve_of, grid[setting, result["row"]])
                    for seed, curve in enumerate(filter(None, curves)):
                        label = None if seed else result["row"]
                        ax.plot(*zip(*curve), **styles[result["row"]], linewidth=1.2, label=label)
                ax.set(title=setting, xlabel=x)
                axes[0].set(ylabel=y)
        return
    panels = [(setting, name) for setting in settings for name in experiment.plot]
    with figure(path, len(panels), height=1.4 + 0.27 * len(experiment.rows), sharey=True) as axes:
        for ax, (setting, name) in zip(axes, panels):
            for i, result in enumerate(result for result in results if result["setting"] == setting):
                ax.plot(result[name], [i] * len(result[name]), "o", color=styles[result["row"]]["color"], alpha=0.7)
            ax.set_title(setting.replace(", ", ",\n") if len(settings) > 1 else "", fontsize=10)
            ax.set(xlabel=name, ylim=(len(styles) - 0.5, -0.5))
            ax.set_yticks(range(len(styles)), list(styles))
            ax.grid(axis="y", alpha=0.3)
