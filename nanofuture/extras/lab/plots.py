"""The picture of an experiment or a sweep. Every seed shows: a mean would hide that some solve a task and some fail."""

import itertools
import math
import shlex
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nanofuture.base.console import printable
from nanofuture.extras.lab.experiment import Against, Curves, Experiment
from nanofuture.extras.lab.intervals import paired_difference
from nanofuture.extras.lab.report import Row, figure, style
from nanofuture.extras.lab.results import LABELS, against_baseline
from nanofuture.extras.lab.trial import HIGHER_IS_BETTER

Styles = dict[str, dict[str, str]]  # by row
OTHER_LINES = "#999999"  # a panel's last line has its method's colour


def draw(experiment: Experiment, results: list[Row], path: Path, order: Sequence[str], dpi: int = 120) -> None:
    settings = {result["setting"]: [r for r in results if r["setting"] == result["setting"]] for result in results}
    scripts = {result["row"]: Path(shlex.split(result["command"])[0]).stem for result in results}
    styles = dict(zip(scripts, style(list(scripts.values()), order)))
    if isinstance(experiment.plot, Against):
        _draw_against(experiment.plot, results, styles, path)
    elif not isinstance(experiment.plot, Curves):
        _draw_seeds(experiment, experiment.plot or [*experiment.columns], settings, styles, path, dpi)
    elif experiment.plot.by_method:
        _draw_by_method(experiment.plot, results, styles, path)
    else:
        _draw_means(experiment.plot, settings, styles, path)


def draw_runs(
    path: Path, curves: dict[str, list[Row]], looks: list[dict[str, str]], panels: list[tuple[str, str]]
) -> None:
    """A panel for each pair of keys, x and y, with a line through each run's points that have y."""
    with figure(path, len(panels), legend=True, sharey=len({y for _, y in panels}) == 1) as axes:
        for ax, (x, y) in zip(axes, panels):
            for (label, points), look in zip(curves.items(), looks):
                known = [point for point in points if y in point]
                ax.plot([p[x] for p in known], [p[y] for p in known], marker=".", label=label, **look)
            ax.set(xlabel=x, title=LABELS.get(y, y))


def _draw_against(plot: Against, results: list[Row], styles: Styles, path: Path) -> None:
    with figure(path, legend=True) as axes:
        for ax, name in itertools.product(axes, plot.lines):
            rows = [result for result in results if result["row"].rpartition(", ")[0] == name]
            look = styles[rows[0]["row"]]
            xy = np.array([[row[key] for row in rows] for key in (plot.x, plot.y)])  # (2, rows, seeds)
            if plot.paired:
                xy -= np.array([[results[0][plot.x]], [results[0][plot.y]]])
                high = np.apply_along_axis(lambda seeds: paired_difference([*seeds], 0 * seeds).high, 2, xy)
                x_reach, y_reach = high - xy.mean(2)
                ax.errorbar(*xy.mean(2), y_reach, x_reach, fmt="none", color=look["color"], linewidth=1)
            ax.scatter(*xy, s=16, color=look["color"], alpha=0.35, linewidth=0)
            ax.plot(*xy.mean(2), marker="o", label=name, **look)
            ax.set(xlabel=plot.x, ylabel=plot.y, title=f"difference from {results[0]['row']}" if plot.paired else "")
            ax.locator_params(axis="x", integer=True)


def _draw_by_method(plot: Curves, results: list[Row], styles: Styles, path: Path) -> None:
    rows, several = math.ceil(len(results) / 4), len({result["setting"] for result in results}) > 1
    with figure(path, len(results), 0.7 + 1.9 * rows, legend=len(plot.lines) > 1, sharey=True, rows=rows) as axes:
        for ax, result in zip(axes, results):
            for name, curves in result["curves"].items():
                colour = styles[result["row"]]["color"] if name == [*plot.lines][-1] else OTHER_LINES
                for seed, curve in enumerate(filter(None, curves)):
                    ax.plot(*zip(*curve), color=colour, linewidth=1.2, alpha=0.8, label=None if seed else name)
            if chance := result.get("chance"):
                ax.axhline(chance, color="black", linewidth=0.7, linestyle=":", zorder=0)
            ax.set_title(result["row"] + (f", {result['setting']}" if several else ""), fontsize=11)
            ax.figure.supxlabel(plot.x, fontsize=11)
            ax.figure.supylabel(plot.y, fontsize=11)


def _draw_means(plot: Curves, settings: dict[str, list[Row]], styles: Styles, path: Path) -> None:
    """The mean over seeds, in a band from the lowest to the highest. Each kind of curve has a row of panels."""
    names = next(iter(settings.values()))[0]["curves"]
    panels, rows = list(itertools.product(names, settings)), len(names)
    with figure(path, len(panels), 0.7 + 2.7 * rows, legend=True, sharey="row", rows=rows) as axes:
        for ax, (name, setting) in zip(axes, panels):
            for result in settings[setting]:
                if whole := [*filter(None, result["curves"][name])]:
                    x, y = np.array(whole).T  # each (points, seeds)
                    look = styles[result["row"]]
                    ax.plot(x[:, 0], y.mean(1), **look, label=result["row"])
                    ax.fill_between(x[:, 0], y.min(1), y.max(1), color=look["color"], alpha=0.15, linewidth=0)
            ax.set(title=setting, xlabel=plot.x, ylabel=name or plot.y)
            ax.label_outer()


def _draw_seeds(
    experiment: Experiment, columns: list[str], settings: dict[str, list[Row]], styles: Styles, path: Path, dpi: int
) -> None:
    """A dot for each seed and a bar for their mean, in a panel for each setting and column."""
    panels = [(setting, name) for setting in settings for name in columns]
    higher = {*HIGHER_IS_BETTER, *(c.column for c in experiment.claims if c.direction == ">" and c.than != 0)}
    ranked_by = experiment.ranked_by if len(panels) == 1 else None  # then there is room for the differences
    labels = [textwrap.fill(printable(row), 28, break_on_hyphens=False) for row in styles]
    height = 1.6 + len(labels) * (0.27 + 0.15 * max(label.count("\n") for label in labels))
    with figure(path, len(panels) + bool(ranked_by), height, sharey=True, dpi=dpi) as axes:
        for ax, (setting, name) in zip(axes, panels):
            for i, result in enumerate(settings[setting]):
                for value, diverged in zip(result[name], result.get("diverged") or [False] * len(result[name])):
                    ax.plot(value, i, "x" if diverged else "o", color=styles[result["row"]]["color"], alpha=0.7)
                ax.plot(np.mean(result[name]), i, "|", color="black", markersize=14)
            for label, value in experiment.marks.get(name, {}).items():
                ax.axvline(value, color="black", linewidth=0.7, linestyle=":")
                ax.text(value, -0.4, label, rotation=90, ha="right", va="top", fontsize=8)
            better = "higher is better →" if name in higher else "← lower is better"
            ax.set_title(setting.replace(", ", ",\n") if len(settings) > 1 else "", fontsize=10)
            ax.set(xlabel=f"{LABELS.get(name, name)}\n{better}", ylim=(len(styles) - 0.5, -0.5))
            ax.set_yticks(range(len(styles)), labels, parse_math=False)  # a $ in a label is only a $
            ax.grid(axis="y", alpha=0.3)
            if ax is not (first := axes[columns.index(name)]):  # one scale for a metric, in every setting
                ax.sharex(first)
                ax.autoscale(axis="x")
        if axes and ranked_by:
            _draw_differences(axes[1], settings[panels[0][0]], ranked_by, styles)


def _draw_differences(ax: Any, results: list[Row], column: str, styles: Styles) -> None:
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
