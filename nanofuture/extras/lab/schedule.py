"""From an experiment to its runs: which there are, what they cost, and which setting tuning chooses."""

import functools
import math
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from nanofuture import Objective
from nanofuture.base.arguments import as_words
from nanofuture.base.console import notice
from nanofuture.config import GPU_SIZES, Config
from nanofuture.data.corpus import Corpus
from nanofuture.data.examples import TaskCorpus
from nanofuture.extras.lab import keys, search
from nanofuture.extras.lab.experiment import Experiment, Grid, carry_out
from nanofuture.extras.lab.report import Row
from nanofuture.extras.lab.search import Axes, Entry, Flags
from nanofuture.extras.lab.trial import HIGHER_IS_BETTER, Trial, run_all
from nanofuture.flags import UserError, spelled
from nanofuture.training import meter
from nanofuture.training.building import build
from nanofuture.training.folder import RunFolder
from nanofuture.training.resuming import ADJUSTABLE
from nanofuture.training.settings import DATA, configure, corpus_of

FIRST_TUNING_SEED = 1000  # reported seeds lie below it
COUNTED_STEPS = 48  # of a run whose steps differ in cost
Key = tuple[str, str]  # a setting, and a row


def counted_flops(cls: type[Objective], cfg: Config) -> float:
    """FLOPs a token in training, as a mean over the run. Real tensors allow any code; fake ones any size."""
    one_row = replace(cfg, batch_size=1, device="cpu", dtype="float32", compile=False, recompute=False)

    def at(step: int) -> float:
        if cfg.size in GPU_SIZES:
            return meter.estimate(cls, one_row, step)["flops"]
        return meter.metered(build(cls, one_row), meter.random_batch(one_row, 1), step=step)["flops"]

    costs = [at(step) for step in {0, min(cfg.steps // 2 | 1, cfg.steps - 1), cfg.steps - 1}]
    if min(costs) < max(costs):  # such as a curriculum; one step is drawn from each equal part of the run
        n, draw = min(COUNTED_STEPS, cfg.steps), random.Random(0)
        costs = [at(draw.randrange(i * cfg.steps // n, (i + 1) * cfg.steps // n)) for i in range(n)]
    return statistics.fmean(costs)


def opening_once() -> Callable[[Config], Corpus]:
    """A `corpus_of` that remembers: drawing a task's test examples can take seconds, and all runs share them."""
    corpora: dict[str, Corpus] = {}

    def opened(cfg: Config) -> Corpus:
        name = repr([getattr(cfg, flag) for flag in DATA])
        if name not in corpora:
            corpora[name] = corpus_of(cfg)
        return corpora[name]

    return opened


class Schedule:
    """Every run is known, and every mistake refused, before the first one starts."""

    def __init__(
        self,
        experiment: Experiment,
        typed: Sequence[str],
        out: Path,
        jobs: int,
        corpora: dict[str, str],
        flops_a_token: Callable[[type[Objective], Config], float],
    ) -> None:
        self.experiment, self.typed, self.out, self.jobs = experiment, list(typed), out, jobs
        self.corpora, self.count = corpora, flops_a_token
        self.threads = max(torch.get_num_threads() // jobs, 1)
        self.rows = {label: Entry.of(row) for label, row in experiment.rows.items()}
        self.first = next(iter(self.rows))
        self.keys = [(setting, row) for setting in experiment.settings for row in self.rows]
        self.metric: str | None = None  # unset: accuracy on a task or pairs, and otherwise bits per byte
        self._corpus = opening_once()
        self._flops: dict[str, float] = {}
        self._guessing: dict[str, dict[str, float]] = {}
        self.axes: dict[Key, Axes] = {}
        for setting in experiment.settings:
            self.axes |= self._equal_search(setting)

    # One run.

    def _words(self, key: Key, baseline: str = "") -> list[str]:
        """Later wins: the experiment's flags, the setting's, the typed ones, the row's."""
        setting, row = key
        shared = [*self.experiment.flags.split(), *self.experiment.settings[setting].split(), *self.typed]
        names = self.corpora | {"{baseline}": baseline or "{baseline}"}
        if "{half}" in self.rows[row].words:
            names["{half}"] = str(max(self.config((setting, self.first), {})[0].steps // 2, 1))
        return [names.get(word, word) for word in [*shared, *self.rows[row].words]]

    def _configure(self, key: Key, words: list[str]) -> tuple[Config, Corpus]:
        entry = self.rows[key[1]]
        try:
            return configure(entry.objective, entry.flags(words), "{baseline}" not in entry.words, self._corpus)
        except UserError as error:
            raise UserError(f"{key[1]}: {error}" if not str(error).startswith(key[1]) else error) from error

    def config(self, key: Key, chosen: Flags) -> tuple[Config, Corpus]:
        """Before any steps are added or taken away for equality."""
        return self._configure(key, [*self._words(key), *as_words(chosen)])

    def step_cost(self, row: str, cfg: Config, measure: str) -> float:
        """The tokens or FLOPs in one step."""
        tokens = cfg.batch_size * cfg.seq_len
        if measure == "tokens":
            return tokens
        name = repr([self.rows[row].path, replace(cfg, seed=0, lr=1, weight_decay=0, data="")])
        if name not in self._flops:
            self._flops[name] = self.count(self.rows[row].objective, cfg)
        return tokens * self._flops[name]

    def _equal_steps(self, key: Key, chosen: Flags) -> list[str]:
        """The steps that the first row's budget buys. That budget is as typed, whatever its tuning chooses."""
        setting, row = key
        measure = self.experiment.equal
        if measure is None:
            return []
        base, own = self.config((setting, self.first), {})[0], self.config(key, chosen)[0]
        budget = base.steps * self.step_cost(self.first, base, measure)
        steps = own.steps
        for _ in range(8):  # a step's mean cost may depend on how many there are
            cost = self.step_cost(row, replace(own, steps=steps), measure)
            tried, steps = steps, max(round(budget / cost), 1)
            if abs(steps - tried) <= 1 + 0.02 * steps:
                return [] if steps == own.steps else ["--steps", str(steps)]
        raise UserError(f"{row}: no --steps was found that costs the same {measure} as {self.first}; leave --equal out")

    def trial(self, key: Key, chosen: Flags, seed: int, baseline: Trial | None = None) -> Trial:
        planned = str(baseline.run.folder) if baseline else ""
        words = [*self._words(key, planned), *as_words(chosen)]
        words += [*self._equal_steps(key, chosen), "--seed", str(seed)]
        script, (cfg, corpus) = self.rows[key[1]].path, self._configure(key, words)
        run = RunFolder(self.out / keys.folder_name(script, cfg, corpus, planned))
        if run.config.exists() and planned not in words:
            for name in (name for name in ADJUSTABLE if run.describe()["flags"][name] != getattr(cfg, name)):
                raise UserError(f"{run.folder} was resumed with another {spelled(name)}; move it out of {self.out}")
        label = ", ".join(filter(None, [*key, " ".join(as_words(chosen)), f"seed {seed}"]))
        sources, guessing = keys.sources(script), self._guess(cfg, corpus)
        chance = corpus.task.chance if isinstance(corpus, TaskCorpus) else 0.0
        metric = self.metric or ("val_bpb" if cfg.data_kind in ("text", "chats") else "accuracy")
        known = sources, guessing, corpus.fingerprint, chance, metric
        return Trial(script, words, run, self.threads, self.corpora, cfg, label, *known)

    def _guess(self, cfg: Config, corpus: Corpus) -> dict[str, float]:
        """What a model scores that finds every token equally likely."""
        name = repr([corpus.fingerprint, cfg.vocab_size, cfg.seq_len, cfg.eval_tokens])
        if name not in self._guessing:
            corpus.batch(cfg, 0)  # a text too short for one row is refused now
            tokens = size = 0
            for batch in corpus.validation(cfg, cfg.eval_tokens):
                lengths = corpus.tokenizer.lengths[batch.ahead(1)[batch.valid(1)].numpy()]
                tokens, size = tokens + len(lengths), size + int(lengths.sum())
            bits = math.log2(cfg.vocab_size) * tokens / size
            self._guessing[name] = {"val_loss": math.log(cfg.vocab_size), "val_bpb": bits, "accuracy": 0.0}
        return self._guessing[name]

    # Tuning.

    def _equal_search(self, setting: str) -> dict[Key, Axes]:
        shared = search.read_grid(self.experiment.grid)
        for name in shared:
            known = any(entry.has(name) for entry in self.rows.values())
            Config.require(known, f"no method has {spelled(name)}; leave it out of --grid")
        typed = self.rows[self.first].flags(self.typed)
        shared = {name: words for name, words in shared.items() if name not in typed}
        entries = {row: replace(self.rows[row], words=self._own_words(setting, row)) for row in self.rows}
        found = {row: search.axes_of(entry, shared) for row, entry in entries.items()}
        most = max(map(search.size, found.values()))
        for row, axes in found.items():
            if (size := search.size(axes)) == most:
                continue
            lr_is_free = "lr" not in typed | entries[row].flags(entries[row].words)
            if most % size or not lr_is_free:
                why = "" if lr_is_free else ", and its --lr is fixed"
                raise UserError(
                    f"{row} has {size} of another method's {most} settings to try{why}; give it as many, with a "
                    f'--grid of its own inside its quotes, as in "ntp --grid weight-decay=0.1,1"'
                )
            found[row] = search.widened(axes, most // size, self.config((setting, row), {})[0].lr)
            rates = ", ".join(f"{rate:g}" for rate in found[row]["lr"])
            notice(f"{row} has fewer flags to tune, so it spends as many runs on --lr: {rates}")
        return {(setting, row): axes for row, axes in found.items()}

    def _own_words(self, setting: str, row: str) -> list[str]:
        words = self._words((setting, row))
        return words[len(words) - len(self.rows[row].words) :]

    @functools.cached_property
    def tuning(self) -> dict[Key, list[tuple[Flags, list[Trial]]]]:
        """For each row that has a choice to make, its settings, each with a run for every tuning seed."""
        Config.require(self.experiment.tuning_seeds <= 100, "too many --tuning-seeds: the limit is 100")
        seeds = range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + self.experiment.tuning_seeds)
        found: dict[Key, list[tuple[Flags, list[Trial]]]] = {}
        for key in (key for key, axes in self.axes.items() if search.size(axes) > 1):
            first_row = found.get((key[0], self.first))  # a row that builds on its run takes the middle setting's
            baselines = first_row[len(first_row) // 2][1] if first_row else [None] * len(seeds)
            found[key] = [
                (flags, [self.trial(key, flags, *pair) for pair in zip(seeds, baselines)])
                for flags in search.settings(self.axes[key])
            ]
        return found

    def _rank(self, trials: list[Trial]) -> tuple[float, ...]:
        """Lower is better. Of two settings that end equal, as two that solve a task may, the sooner one wins."""
        metric = trials[0].metric
        sign = -1 if metric in HIGHER_IS_BETTER else 1
        along = [statistics.mean([y for _, y in trial.curve(metric)] or [0.0]) for trial in trials]
        final = statistics.mean(trial.last(metric) for trial in trials)
        diverged = sum(trial.diverged() for trial in trials)
        return diverged, self._own_figure(trials), sign * final, sign * statistics.mean(along)

    def _own_figure(self, trials: list[Trial]) -> float:
        """The experiment's `tuned_by`, if it has one. A run without a value there ranks last."""
        if self.experiment.tuned_by is None:
            return 0.0
        mean = statistics.fmean(map(self.experiment.tuned_by, trials))
        return math.inf if math.isnan(mean) else mean

    def tune(self) -> dict[Key, Flags]:
        def report(trial: Trial) -> str:
            return "diverged" if trial.diverged() else f"{trial.metric} {trial.last(trial.metric):.4f}"

        run_all(self._tuning_trials(), self.jobs, report)
        return self._best()

    def _best(self) -> dict[Key, Flags]:
        """Each row's best setting, or its first while there are runs to come."""
        chosen = {key: search.settings(axes)[0] for key, axes in self.axes.items()}
        if all(trial.finished() for trial in self._tuning_trials()):
            chosen |= {key: min(tried, key=lambda pair: self._rank(pair[1]))[0] for key, tried in self.tuning.items()}
        return chosen

    def _tuning_trials(self) -> list[Trial]:
        return [trial for tried in self.tuning.values() for _, trials in tried for trial in trials]

    # The runs that are reported.

    def fresh(self, seeds: Sequence[int], chosen: dict[Key, Flags] | None = None) -> Grid:
        Config.require(seeds[-1] < FIRST_TUNING_SEED, f"too many --seeds: those from {FIRST_TUNING_SEED} on tune")
        grid: Grid = {}
        for key in self.keys:
            baselines = grid.get((key[0], self.first), [None] * len(seeds))
            flags = (chosen or {}).get(key, {})
            grid[key] = [self.trial(key, flags, seed, baseline) for seed, baseline in zip(seeds, baselines)]
        return grid

    def announce(self, seeds: Sequence[int]) -> None:
        """Says what is left to train. Until tuning is over, each row is taken to choose its dearest setting."""
        tuning = self._tuning_trials()
        chosen = self._best()
        if not all(trial.finished() for trial in tuning):
            for key, tried in self.tuning.items():
                costs = [self.flops(key[1], trials[0]) for _, trials in tried]
                chosen[key] = tried[costs.index(max(costs))][0]
        runs = [(key[1], trial) for key, tried in self.tuning.items() for _, trials in tried for trial in trials]
        runs += [(key[1], trial) for key, trials in self.fresh(seeds, chosen).items() for trial in trials]
        runs = list({trial.run.folder: (row, trial) for row, trial in runs}.values())
        left = [(row, trial, 1 - trial.steps_done() / trial.cfg.steps) for row, trial in runs if not trial.finished()]
        for setting in self.experiment.settings:
            cfg, corpus = self.config((setting, self.first), chosen[setting, self.first])
            if not isinstance(corpus, TaskCorpus) and (epochs := self.tokens(cfg) / len(corpus.train)) > 1:
                notice(f"{self.first} reads {cfg.data} {epochs:.1f} times, so overfitting may colour the results")

        split = f"{len(tuning)} to tune, and {len(runs) - len(tuning)} on fresh seeds" if tuning else "none is tuned"
        notice(f"{len(runs)} runs ({split}); {len(runs) - len(left)} are finished and will be reused")
        if left:
            tokens = sum(self.tokens(trial.cfg) * rest for _, trial, rest in left)
            flops = sum(self.flops(row, trial) * rest for row, trial, rest in left)
            notice(f"the other {len(left)} cost {tokens:.3g} tokens and {flops:.3g} FLOPs, {self.jobs} at a time")

    @staticmethod
    def tokens(cfg: Config) -> int:
        return cfg.steps * cfg.batch_size * cfg.seq_len

    def flops(self, row: str, trial: Trial) -> float:
        return trial.cfg.steps * self.step_cost(row, trial.cfg, "flops")

    def carry_out(self, seeds: Sequence[int]) -> list[Row]:
        """Tunes, and trains each row's choice on `seeds`. The results also say what was tried, and at what cost."""
        chosen = self.tune()
        grid = self.fresh(seeds, chosen)
        results = carry_out(self.experiment, grid, self.jobs)
        for result, (key, trials) in zip(results, grid.items()):
            metric, edges = trials[0].metric, search.at_edge(self.axes[key], chosen[key])
            result |= {"chosen": chosen[key], "at_edge": edges, "steps": trials[0].cfg.steps}
            result |= {"tokens": self.tokens(trials[0].cfg), "flops": self.flops(key[1], trials[0])}
            result["tuning"] = [
                {"flags": flags, metric: [t.last(metric) for t in tried], "diverged": [t.diverged() for t in tried]}
                for flags, tried in self.tuning.get(key, [])
            ]
            for name in edges:
                where = ", ".join(filter(None, key))
                notice(f"{where}: the best {spelled(name)}, {chosen[key][name]:g}, is at the edge of its grid")
        return results
