"""`reproduce.py sweep`: any scripts, tuned alike, and judged against the first on fresh seeds."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from nanofuture import Config
from nanofuture.base.console import notice
from nanofuture.extras.lab import search
from nanofuture.extras.lab.experiment import Experiment
from nanofuture.extras.lab.intervals import RULE
from nanofuture.extras.lab.report import Row
from nanofuture.extras.lab.results import SOLVED, against_baseline, solved, tabulate
from nanofuture.extras.lab.schedule import FIRST_TUNING_SEED, Schedule
from nanofuture.extras.lab.trial import ACCEPTANCE
from nanofuture.flags import UserError, spelled
from nanofuture.infer.validation import has_acceptance_length
from nanofuture.training.building import ON_THE_CPU, build_aside, is_frozen

FORMATS = {"val_bpb": ".4f", "accuracy": ".1%", ACCEPTANCE: ".2f"}
FIGURES = (".png", ".svg", ".pdf")
SET_BY_THE_SWEEP = ("seed", "out", "resume", "stop_at", "branch")


def as_experiment(
    rows: Sequence[str], grid: Sequence[str], equal: Literal["tokens", "flops"] | None, tuning_seeds: int
) -> Experiment:
    Config.require(rows, 'name the methods, the baseline first: reproduce.py sweep ntp "mine.py --weight 0.1"')
    labels = [row if row not in rows[:i] else f"{row} ({rows[:i].count(row) + 1})" for i, row in enumerate(rows)]
    return Experiment(
        cost="",
        rows=dict(zip(labels, rows)),
        settings={"": ""},
        columns={},  # `check` adds one, once the data says whether it is a task
        plot=[],
        equal=equal,
        grid=grid,
        tuning_seeds=tuning_seeds,
        shows_cost=True,
    )


def check(schedule: Schedule) -> None:
    """Refuses a sweep that would not be a controlled comparison, and gives it the metric that it is judged by."""
    experiment, first = schedule.experiment, schedule.rows[schedule.first]
    typed = first.flags(schedule.typed)
    search.refuse_both(typed, experiment.grid)
    base = schedule.config(("", schedule.first), {})[0]
    for label, entry in schedule.rows.items():
        own, cfg = entry.flags(entry.words), schedule.config(("", label), {})[0]
        for name in SET_BY_THE_SWEEP:
            Config.require(name not in typed | own, f"a sweep sets {spelled(name)} itself; see --help for --seeds")
        if experiment.equal and ("steps" in schedule.axes["", label] or ("steps" in own and entry is not first)):
            raise UserError(f"--equal sets the steps of {label}; leave out its --steps, or --equal")
        scored = [(Path(c.val_data or c.data).resolve(), c.eval_tokens, c.data_rules) for c in (base, cfg)]
        Config.require(
            scored[0] == scored[1],
            f"{label} and {schedule.first} would be scored on different text; "
            "give --data or --val-data, and --eval-tokens, once for all methods",
        )
    _score_the_same_tokens(schedule)
    if all(_is_a_drafter(schedule, label) for label in schedule.rows):
        schedule.metric = ACCEPTANCE
    metric = schedule.trial(("", schedule.first), {}, 0).metric
    experiment.columns = {metric: (FORMATS[metric], lambda trial, _: trial.last(metric))}
    experiment.ranked_by, experiment.plot = metric, [metric]


def _is_a_drafter(schedule: Schedule, label: str) -> bool:
    """Whether only its drafts can improve, so that the language model's scores would tell nothing."""
    cfg, corpus = schedule.config(("", label), {})
    if not cfg.init_from:
        return False
    model = build_aside(schedule.rows[label].objective, replace(cfg, **ON_THE_CPU))
    return (cfg.freeze or is_frozen(model)) and has_acceptance_length(model, corpus)


def _score_the_same_tokens(schedule: Schedule) -> None:
    """--eval-tokens takes a sample of whole rows, which depends on the context and the tokenizer."""
    configs = [schedule.config(key, flags)[0] for key, axes in schedule.axes.items() for flags in search.settings(axes)]
    if len({(cfg.seq_len, cfg.tokenizer) for cfg in configs}) > 1 and configs[0].eval_tokens:
        notice("methods differ in context or tokenizer, so --eval-tokens is 0 unless given: samples would differ")
        schedule.typed = ["--eval-tokens", "0", *schedule.typed]  # one that was typed wins


def findings(experiment: Experiment, results: list[Row]) -> Row:
    """What --json prints."""
    metric, rows = str(experiment.ranked_by), []
    for result in results:
        row = {name: value for name, value in result.items() if name != "setting"}
        row |= {"mean": statistics.fmean(result[metric])} | against_baseline(result, results, metric)
        if metric == "accuracy":
            fraction, *interval = solved(result[metric])
            row |= {"solved": fraction, "solved_interval": interval}
        rows.append(row)
    tuning_seeds = _tuning_seeds(experiment, results)
    return {"metric": metric, "rule": RULE, "equal": experiment.equal, "tuning_seeds": tuning_seeds, "rows": rows}


def _tuning_seeds(experiment: Experiment, results: list[Row]) -> list[int]:
    return [FIRST_TUNING_SEED + i for i in range(experiment.tuning_seeds)] if results[0]["tuning"] else []


def markdown(experiment: Experiment, results: list[Row]) -> str:
    """The table, and how to read it."""
    first, tuning_seeds = results[0], _tuning_seeds(experiment, results)
    notes = [f"Mean ± standard deviation over {_seeds(first['seeds'])}."]
    if tuning_seeds:
        notes.append(f"Each method tried {len(first['tuning'])} settings on {_seeds(tuning_seeds)}.")
    else:
        notes.append("No method was tuned (see --grid), so a verdict holds for these settings alone.")
    if len(results) > 1:
        notes.append(f"A difference is from the first method, seed by seed, with its 95% interval. A method is {RULE}.")
    if any(row["at_edge"] for row in results):
        notes.append("(edge): the best value was at the edge of the grid, so a better one may lie beyond it.")
    if "accuracy" in first:
        notes.append(f"A seed has solved the task at an accuracy of {SOLVED:.0%}.")
    if any(any(row["diverged"]) for row in results):
        notes.append("A run that diverged scores as a uniform guess would, which widens its interval greatly.")
    return tabulate(experiment, results) + "\n\n" + "\n".join(notes)


def _seeds(seeds: list[int]) -> str:
    return f"seeds {seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else f"seed {seeds[0]}"
