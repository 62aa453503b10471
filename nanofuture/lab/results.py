"""The results of an experiment or a sweep: verdicts, a table and a plot."""

import math
import shlex
import statistics
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nanofuture.base.errors import printable
from nanofuture.base.flags import as_words
from nanofuture.lab.experiment import Claim, Experiment
from nanofuture.lab.intervals import Interval, paired_difference, share, verdict
from nanofuture.lab.report import Row, figure, style, table

SOLVED = 0.95  # the accuracy from which a seed has solved its task
BROKEN = "none: the baseline is below chance"
LABELS = {"val_bpb": "bits per byte"}  # for a column that is named by its log key
VERDICTS = {
    "claim": "{claim}", "the paper's figure": "{published}", "what we measured": "{measured}",
    "ours, with 95% interval": "{ours}", "verdict": "{verdict}",
}  # fmt: skip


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
    baseline = (results[0]["setting"], claim.than) if isinstance(claim.than, str) else claim.than
    if claim.column == "accuracy" and any(is_broken(r) for r in results if (r["setting"], r["row"]) == baseline):
        word = BROKEN
    form = "+" + experiment.columns[claim.column][0].lstrip("+")
    return {
        "claim": claim.text,
        "published": claim.published,
        "measured": _measured(claim, form.lstrip("+")),
        "ours": difference.written(form),
        "verdict": {"better": "holds", "worse": "fails"}.get(word, word),
    }


def is_broken(result: Row) -> bool:
    """Whether its accuracy is clearly below chance. Beating such a baseline shows only that it failed to train."""
    return statistics.mean(result["accuracy"]) < 0.8 * result.get("chance", 0.0)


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


def solved(accuracies: Sequence[float]) -> Interval:
    return share(sum(accuracy >= SOLVED for accuracy in accuracies), len(accuracies))


def against_baseline(result: Row, results: list[Row], column: str | None) -> Row:
    """How a result differs from the first of its setting, seed by seed. Empty for that one, or with no column."""
    baseline = next(other for other in results if other["setting"] == result["setting"])
    if column is None or result is baseline:
        return {}
    difference = paired_difference(result[column], baseline[column])
    found: Row = {"difference": difference.mean, "interval": [difference.low, difference.high]}
    found["verdict"] = verdict(difference, lower_is_better=column != "accuracy")
    if column == "accuracy" and is_broken(baseline):
        found["verdict"] = BROKEN
    lost = [any(pair) for pair in zip(result.get("diverged", ()), baseline.get("diverged", ()))]
    if any(lost):  # a uniform guess is so far off that it hides what the other seeds show
        others = [math.nan if gone else value for value, gone in zip(result[column], lost)]
        found["without_diverged"] = list(paired_difference(others, baseline[column]))
    return found


def _cells(experiment: Experiment, result: Row, results: list[Row]) -> Row:
    """One line of the table. Most cells after the metrics appear only where they apply."""
    cells = {"setting": result["setting"]} if len({other["setting"] for other in results}) > 1 else {}
    cells["row"] = result["row"]
    cells |= {LABELS.get(name, name): summary(result[name], form) for name, (form, _) in experiment.columns.items()}
    if result.get("tuning"):
        chosen = [(as_words({name: value}), name in result["at_edge"]) for name, value in result["chosen"].items()]
        cells["tuned to"] = " ".join(" ".join(words) + " (edge)" * edge for words, edge in chosen)
        if all(any(tried["diverged"]) for tried in result["tuning"]):
            cells["tuned to"] = "every setting diverged"
    if "accuracy" in result:
        n, (fraction, low, high) = len(result["accuracy"]), solved(result["accuracy"])
        cells["solved"] = f"{round(fraction * n)} of {n} [{low:.0%}, {high:.0%}]"
    if any(result.get("diverged", ())):
        cells["diverged"] = f"{sum(result['diverged'])} of {len(result['diverged'])}"
    if experiment.equal_flops:
        cells["steps"] = str(result["steps"])
    if experiment.shows_cost:
        cells |= {"tokens": f"{result['tokens']:,}", "FLOPs": f"{result['flops']:.3g}"}
    if found := against_baseline(result, results, experiment.ranked_by):
        form = "+" + experiment.columns[str(experiment.ranked_by)][0]
        cells["difference, with 95% interval"] = Interval(found["difference"], *found["interval"]).written(form)
        cells["verdict"] = found["verdict"]
        if "without_diverged" in found:
            cells["on the other seeds"] = Interval(*found["without_diverged"]).written(form)
    return cells


def tabulate(experiment: Experiment, results: list[Row]) -> str:
    return table([_cells(experiment, result, results) for result in results])


def verdicts(experiment: Experiment, results: list[Row]) -> list[Row]:
    return [row for claim in experiment.claims if (row := judged(claim, experiment, results))]


def draw(experiment: Experiment, results: list[Row], path: Path, order: Sequence[str], dpi: int = 120) -> None:
    """A panel for each setting. Every seed is drawn: a mean would hide that some solve a task and some fail."""
    settings = {result["setting"]: [r for r in results if r["setting"] == result["setting"]] for result in results}
    scripts = {result["row"]: Path(shlex.split(result["command"])[0]).stem for result in results}
    styles = dict(zip(scripts, style(list(scripts.values()), order)))
    if isinstance(experiment.plot, tuple):
        x, y, _ = experiment.plot
        with figure(path, len(settings), legend=True, sharey=True) as axes:
            for ax, (setting, group) in zip(axes, settings.items()):
                for result in group:
                    for seed, curve in enumerate(filter(None, result["curves"])):
                        label = None if seed else result["row"]
                        ax.plot(*zip(*curve), **styles[result["row"]], linewidth=1.2, label=label)
                ax.set(title=setting, xlabel=x)
                axes[0].set(ylabel=y)
        return

    panels = [(setting, name) for setting in settings for name in experiment.plot]
    ranked_by = experiment.ranked_by if len(panels) == 1 else None  # then there is room for the differences
    labels = [textwrap.fill(printable(row), 28, break_on_hyphens=False) for row in styles]
    height = 1.4 + len(labels) * (0.27 + 0.15 * max(label.count("\n") for label in labels))
    with figure(path, len(panels) + bool(ranked_by), height, sharey=True, dpi=dpi) as axes:
        for ax, (setting, name) in zip(axes, panels):
            for i, result in enumerate(settings[setting]):
                for value, diverged in zip(result[name], result.get("diverged") or [False] * len(result[name])):
                    ax.plot(value, i, "x" if diverged else "o", color=styles[result["row"]]["color"], alpha=0.7)
            ax.set_title(setting.replace(", ", ",\n") if len(settings) > 1 else "", fontsize=10)
            ax.set(xlabel=LABELS.get(name, name), ylim=(len(styles) - 0.5, -0.5))
            ax.set_yticks(range(len(styles)), labels, parse_math=False)  # a $ in a label is only a $
            ax.grid(axis="y", alpha=0.3)
        if axes and ranked_by:
            _draw_differences(axes[1], results, ranked_by, styles)


def _draw_differences(ax: Any, results: list[Row], column: str, styles: dict[str, dict[str, str]]) -> None:
    compared = [against_baseline(result, results, column) for result in results]
    for i, (result, found) in enumerate(zip(results, compared)):
        if found:
            mean, high = found["difference"], found["interval"][1]
            reach = high - mean if math.isfinite(high) else None
            ax.errorbar(mean, i, xerr=reach, fmt="D", color=styles[result["row"]]["color"], capsize=3, markersize=5)
    ax.axvline(0, color="#555555", linewidth=0.8, linestyle="--", zorder=0)
    ax.set(xlabel="paired difference, with 95% interval")
    ax.grid(axis="y", alpha=0.3)
    margin = ax.secondary_yaxis("right")
    margin.set_yticks(range(len(results)), [found.get("verdict", "baseline") for found in compared])
    for side in ax.figure.axes:
        side.locator_params(axis="x", nbins=4)
