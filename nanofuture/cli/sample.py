"""The `sample` command."""

import argparse
import contextlib
import sys
import time
from collections import Counter
from typing import Any

import numpy as np

from nanofuture.base.errors import Parser, notice, printable, whole_number
from nanofuture.cli.opening import open_run
from nanofuture.data.corpus import TaskCorpus
from nanofuture.data.opening import open_corpus
from nanofuture.data.tasks import find_task
from nanofuture.data.tokenizer import Tokenizer
from nanofuture.infer.decode import Sampler, can_draft, generate, prompt_ids
from nanofuture.infer.evaluate import evaluating
from nanofuture.infer.prompts import continue_text
from nanofuture.objective import Objective

COLOURS = {"drafted": "\033[32m", "corrected": "\033[31m", "plain": ""}


def draft_length(word: str) -> int | str:
    if word == "auto":
        return word
    with contextlib.suppress(argparse.ArgumentTypeError):
        if whole_number(word) >= 0:
            return whole_number(word)
    raise argparse.ArgumentTypeError(f"{word!r} is neither auto nor a whole number of at least 0")


def sample_command(cls: type[Objective], parser: Parser, argv: list[str]) -> None:
    """Print a prompt and its continuation."""
    parser.add_argument("--prompt", default="", help="unset: the start of a document, or a task's test prompts")
    parser.add_argument("--tokens", type=int, default=400, help="the most to add (default: 400)")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy, in float32 (default: 0.8)")
    parser.add_argument("--top-k", type=int, default=0, help="keep only this many likeliest tokens")
    parser.add_argument("--top-p", type=float, default=1.0, help="keep only the likeliest tokens that reach this mass")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--draft", type=draft_length, default=0, metavar="K", help="draft up to K tokens per pass, or auto; still exact"
    )
    parser.add_argument("--confidence", type=float, default=0.0, help="end a draft where no token is this likely")
    parser.add_argument("--colour", "--color", action="store_true", help="drafted tokens green, corrected ones red")
    model, args = open_run(cls, parser, argv)
    model.cfg.require(args.tokens >= 0, "--tokens must be at least 0")
    model.cfg.require(0 <= args.confidence <= 1, "--confidence must be between 0 and 1")
    model.cfg.require(not args.draft or can_draft(model), f"{args.run} has no parts that draft; leave --draft out")
    if args.temperature == 0 and not args.dtype:  # bf16 logits often tie, so drafting would change the text
        model.cfg.dtype = "float32"
    options = {name: getattr(args, name) for name in ("draft", "confidence", "head")}
    if not args.prompt and find_task(model.cfg.data):
        print_answers(model, **options)
        return
    sampling = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "seed")}
    print_sample(model, args.prompt, args.tokens, sampling, args.colour, **options)


def _shown(text: str) -> str:
    """A terminal would obey control codes, so it gets them written out. A pipe or a file gets the text itself."""
    return printable(text) if sys.stdout.isatty() else text


def print_sample(
    model: Objective, prompt: str, budget: int, sampling: dict[str, Any], colour: bool = False, **options: Any
) -> None:
    tokenizer = Tokenizer(str(model.cfg.tokenizer))
    sampler, ids = Sampler(**sampling), prompt_ids(tokenizer, prompt)
    if len(ids) > model.cfg.seq_len:
        notice(f"the prompt has {len(ids)} tokens; the model reads its last {model.cfg.seq_len}")
    print(_shown(prompt), end="", flush=True)
    counts: Counter[str] = Counter()
    started = time.perf_counter()
    with evaluating(model):
        for text, token in continue_text(model, tokenizer, ids, budget, sampler, **options):
            counts.update([token.origin] if token else [])
            paint = COLOURS[token.origin] if colour and token and text else ""
            print(f"{paint}{_shown(text)}\033[0m" if paint else _shown(text), end="", flush=True)
    print()
    if options.get("draft"):
        speed = counts.total() / (time.perf_counter() - started)
        notice(f"{counts['drafted']} of {counts.total()} tokens were drafted; {speed:.0f} tokens/s")


def print_answers(model: Objective, **options: Any) -> None:
    """A few of a task's test prompts, as the model completes them. `options` are those of `generate`."""
    corpus = open_corpus(model.cfg.data)
    assert isinstance(corpus, TaskCorpus)
    task = corpus.task
    with evaluating(model):
        for seed, (prompt, drawn) in enumerate(np.split(row, [task.prompt]) for row in corpus.test[:8]):
            sampler = Sampler(task.temperature, seed=seed)
            written = [token.id for token in generate(model, prompt.tolist(), task.answer, sampler, **options)]
            verdict = "right" if task.solved(np.array([written]), drawn[None])[0] else "wrong"
            print(f"{_shown(corpus.tokenizer.decode([*prompt, *written]))}  {verdict}")
