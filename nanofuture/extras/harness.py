"""An adapter for lm-evaluation-harness. It cuts long inputs as the harness's own `hf` model does."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from lm_eval import simple_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from nanofuture import Objective, UserError
from nanofuture.data.tokenizer import Tokenizer
from nanofuture.infer.batched import MOST_SEQUENCES
from nanofuture.infer.decode import Sampler, context_length, prompt_ids
from nanofuture.infer.prompts import continue_texts
from nanofuture.infer.validation import evaluating


class Adapter(TemplateLM):
    def __init__(self, model: Objective, head: str = "ntp") -> None:
        super().__init__()
        self.model, self.head, self.T = model, head, context_length(model.cfg)
        self.codec = Tokenizer(model.cfg.tokenizer)
        self.samples = 0  # seeds each one, so that the repeats of pass@k differ

    @property
    def eot_token_id(self) -> int:
        return self.codec.eot

    @property
    def prefix_token_id(self) -> int:
        start = self.codec.model.auto.bos_token_id if self.codec.model else None
        return self.codec.eot if start is None else start

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self.codec.encode(string).tolist()

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Scores from the first token that the continuation changes: all of " river", for "the ri" and "ver"."""
        before, whole = map(self.codec.encode_prompt, (context.rstrip(), context + continuation))
        shared = len(os.path.commonprefix([before, whole]))  # type: ignore[type-var]
        return whole[:shared], whole[shared:]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in tqdm(requests, disable=disable_tqdm):
            ids = self.tok_encode(request.args[0])
            if ids[:1] == [self.prefix_token_id]:  # the first window begins with that already
                del ids[0]
            windows = map(make_disjoint_window, get_rolling_token_windows(ids, self.prefix_token_id, self.T, 1))
            totals.append(sum(log_p for log_p, _ in self._loglikelihood_tokens(windows)))
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        texts = []
        with evaluating(self.model), tqdm(total=len(requests), disable=disable_tqdm) as bar:
            for first in range(0, len(requests), MOST_SEQUENCES):
                jobs = [self._job(*request.args) for request in requests[first : first + MOST_SEQUENCES]]
                prompts, budgets, samplers, stops = map(list, zip(*jobs))
                texts += continue_texts(self.model, self.codec, prompts, budgets, samplers, self.head, stops)
                bar.update(len(jobs))
        return texts

    def _loglikelihood_tokens(self, requests: Iterable[Any], **options: Any) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, and whether greedy decoding would give it."""
        lm, results = self.model.language_model(self.head), []
        with evaluating(self.model):
            for *_, context, continuation in requests:  # the harness puts their text first
                ids, left = (context or [self.prefix_token_id]) + continuation, len(continuation)
                log_p, greedy = 0.0, True
                while left:  # more than once only where the continuation alone outgrows the context
                    n = left if left <= self.T else self.T // 2
                    row = torch.tensor([ids[-self.T - 1 :]], device=lm.head.weight.device)
                    nats, best = lm.head.score(lm.states(row[:, :-1])[lm.reads][:, -n:], row[:, -n:])
                    log_p, greedy = log_p - nats.sum().item(), greedy and torch.equal(best, row[:, -n:])
                    ids, left = ids[:-n], left - n
                results.append((log_p, greedy))
        return results

    def _job(self, context: str, options: dict[str, Any]) -> tuple[list[int], int, Sampler, list[str]]:
        options = normalize_gen_kwargs(options, 256)
        budget, stops = options["max_gen_toks"], [stop for stop in options["until"] if stop]
        prompt = prompt_ids(self.codec, context) if context else [self.prefix_token_id]
        if budget < self.T:  # otherwise `hf` refuses, and we let the context slide
            prompt = prompt[budget - self.T :]
        self.samples += 1
        temperature, top_k, top_p = options.get("temperature", 0.0), options.get("top_k", 0), options.get("top_p", 1.0)
        return prompt, budget, Sampler(temperature, top_k, top_p, self.samples), stops


def run_tasks(
    model: Objective, names: list[str], head: str = "ntp", include_path: str | None = None, **options: Any
) -> dict[str, dict[str, Any]]:
    """Each task's scores. `options` go to the harness's `simple_evaluate`."""
    if include_path and not Path(include_path).is_dir():
        raise UserError(f"--include-path {include_path} is not a folder")
    manager = TaskManager(include_path=include_path, include_defaults=False)
    if not set(names) <= set(manager.all_tasks):  # indexing the harness's own thousands of tasks takes a while
        manager = TaskManager(include_path=include_path)
    if unknown := sorted(set(names) - set(manager.all_tasks)):
        raise UserError(f"the harness has no task {', '.join(unknown)}; `lm-eval ls tasks` lists them")
    try:
        results = simple_evaluate(Adapter(model, head), tasks=names, task_manager=manager, log_samples=False, **options)
    except FileNotFoundError as error:
        if "'code_eval'" not in str(error):  # offline, this metric is reported as one that the Hub does not have
            raise
        raise UserError("this task needs a network the first time, to fetch its metric and data") from error
    except ValueError as error:
        if "confirm_run_unsafe_code" not in str(error) and "HF_ALLOW_CODE_EVAL" not in str(error):
            raise
        raise UserError(
            "this task runs code that the model writes; inside a sandbox, set HF_ALLOW_CODE_EVAL=1 "
            "and pass --confirm-run-unsafe-code"
        ) from error
    return results["results"]
