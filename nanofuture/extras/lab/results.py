"""The results of an experiment or a sweep: verdicts and a table."""

import math
import statistics
from collections.abc import Sequence

from nanofuture.base.arguments import as_words
from nanofuture.extras.lab.experiment import Claim, Experiment
from nanofuture.extras.lab.intervals import Interval, paired_difference, proportion, verdict
from nanofuture.extras.lab.report import Row, table
from nanofuture.extras.lab.trial import ACCEPTANCE, HIGHER_IS_BETTER

SOLVED = 0.95  # the accuracy from which a seed has solved its task
BROKEN = "none: the baseline is below chance"
LABELS = {"val_bpb": "bits per byte", ACCEPTANCE: "acceptance length"}  # for a column that is named by its log key
VERDICTS = {
    "claim": "{claim}", "the paper": "{published}", "ours, with 95% interval": "{ours} in {measured}",
    "verdict": "{verdict}",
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
    if claim.unsettled:
        word = f"none: {claim.unsettled}"
    form = "+" + experiment.columns[claim.column][0].lstrip("+")
    return {
        "claim": claim.text,
        "published": claim.published,
        "measured": _measured(claim, form.lstrip("+")),
        "ours": difference.written(form),
        "means": [f"{statistics.fmean(side):{form[1:]}}" for side in (ours, theirs)],
        "verdict": {"better": "holds", "worse": "fails"}.get(word, word),
    }


def is_broken(result: Row) -> bool:
    """Whether its accuracy is clearly below chance. Beating such a baseline shows only that it failed to train."""
    return statistics.mean(result["accuracy"]) < 0.8 * result.get("chance", 0.0)


def _measured(claim: Claim, form: str) -> str:
    """The difference in words. A setting that both sides share is left to the claim's own text."""
    row, than = claim.row, claim.than
    if isinstance(row, tuple) and isinstance(than, tuple) and row[0] == than[0]:
        row, than = row[1], than[1]
    ours = ", ".join(row) if isinstance(row, tuple) else row
    if isinstance(than, int | float):
        return f"{claim.column}, {ours}" + (f" − {than:{form}}" if than else "")
    return f"{claim.column}, {ours} − {', '.join(than) if isinstance(than, tuple) else than}"


def summary(values: list[float], form: str) -> str:
    """Mean ± standard deviation, and for how many seeds there is a value, if not for all."""
    known = [x for x in values if not math.isnan(x)]
    if not known:
        return "-"
    spread = f" ± {statistics.stdev(known):{form.lstrip('+')}}" if len(known) > 1 else ""
    return f"{statistics.mean(known):{form}}{spread}" + f" ({len(known)} of {len(values)})" * (len(known) < len(values))


def solved(accuracies: Sequence[float]) -> Interval:
    return proportion(sum(accuracy >= SOLVED for accuracy in accuracies), len(accuracies))


def against_baseline(result: Row, results: list[Row], column: str | None) -> Row:
    """How a result differs from the first of its setting, seed by seed. Empty for that one, or with no column."""
    baseline = next(other for other in results if other["setting"] == result["setting"])
    if column is None or result is baseline:
        return {}
    difference = paired_difference(result[column], baseline[column])
    found: Row = {"difference": difference.mean, "interval": [difference.low, difference.high]}
    found["verdict"] = verdict(difference, lower_is_better=column not in HIGHER_IS_BETTER)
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
    cells["method"] = result["row"]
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
