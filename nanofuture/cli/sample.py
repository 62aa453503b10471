"""The `sample` command."""

import argparse
import itertools
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nanofuture import Objective
from nanofuture.base.arguments import Parser
from nanofuture.base.console import notice, printable
from nanofuture.cli.runs import open_run
from nanofuture.data.corpus import Corpus
from nanofuture.data.examples import TaskCorpus
from nanofuture.data.sources import read_prompts
from nanofuture.data.task_files import is_task
from nanofuture.data.tokenizer import Tokenizer
from nanofuture.flags import spelled
from nanofuture.infer.answers import answers, predictions, scores
from nanofuture.infer.batched import MOST_SEQUENCES
from nanofuture.infer.decode import Sampler, can_draft, context_length, prompt_ids
from nanofuture.infer.prompts import continue_text, continue_texts
from nanofuture.infer.validation import evaluating
from nanofuture.training.settings import corpus_of

COLOURS = {"drafted": "\033[32m", "corrected": "\033[31m", "plain": ""}
DIVIDER = "-" * 15  # after each of several samples, as in nanoGPT


def draft_length(word: str) -> int | str:
    if word != "auto" and not word.isdecimal():
        raise argparse.ArgumentTypeError(f"{word!r} is neither auto nor a whole number of at least 0")
    return word if word == "auto" else int(word)


def sample_command(cls: type[Objective], parser: Parser, argv: list[str]) -> None:
    """Print a prompt and its continuation."""
    parser.add_argument("--prompt", default="", help="unset: the start of a document, or a task's test prompts")
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="one on each line, or in each JSON record")
    parser.add_argument("--chat", action="store_true", help="each prompt is a user's turn; print the model's reply")
    parser.add_argument("--encoding", default="utf-8", help="of that file (default: utf-8)")
    parser.add_argument("--num-samples", type=int, default=1, metavar="N", help="for each prompt, drawn in batches")
    parser.add_argument("--jsonl", action="store_true", help='print a "text" or "messages" on each line, for --data')
    parser.add_argument("--tokens", type=int, default=400, help="the most to add (default: 400)")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy, in float32 (default: 0.8)")
    parser.add_argument("--top-k", type=int, default=0, help="keep only this many likeliest tokens")
    parser.add_argument("--top-p", type=float, default=1.0, help="keep only the likeliest tokens that reach this mass")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draft", type=draft_length, default=0, metavar="K", help="tokens to draft per pass, or auto")
    parser.add_argument("--confidence", type=float, default=0.0, help="end a draft where no token is this likely")
    parser.add_argument("--colour", "--color", action="store_true", help="drafted tokens green, corrected ones red")
    model, args = open_run(cls, parser, argv)
    model.cfg.require(args.tokens >= 0, "--tokens must be at least 0")
    model.cfg.require(args.num_samples >= 1, "--num-samples must be at least 1")
    model.cfg.require(not (args.prompt and args.prompts), "give --prompt or --prompts, not both")
    model.cfg.require(0 <= args.confidence <= 1, "--confidence must be between 0 and 1")
    model.cfg.require(not args.draft or can_draft(model), f"{args.run} has no parts that draft; leave --draft out")
    model.cfg.require(not args.chat or args.prompt or args.prompts, "--chat needs a --prompt or --prompts")
    model.cfg.whole_prompts |= args.chat
    if model.cfg.data_kind == "chats" and not args.chat and (args.prompt or args.prompts):
        notice("this run trained on chats; add --chat to put a prompt into the model's template")
    if args.temperature == 0 and not args.dtype:  # bf16 logits often tie, so drafting would change the text
        model.cfg.dtype = "float32"
    options = {name: getattr(args, name) for name in ("draft", "confidence", "head")}
    sampling = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "seed")}
    if args.prompts or args.num_samples > 1 or args.jsonl:
        model.cfg.require(not (args.colour and args.jsonl), "--jsonl has no colours; leave --colour out")
        prompts = read_prompts(args.prompts, args.encoding) if args.prompts else [args.prompt]
        print_samples(model, prompts, args, sampling, options)
    elif not args.prompt and is_task(model.cfg):
        unused = [name for name in (*sampling, "tokens", "draft") if getattr(args, name) != parser.get_default(name)]
        if unused:
            notice(f"test prompts are answered as in validation; {spelled(unused[0])} applies only with --prompt")
        print_answers(model, corpus_of(model.cfg), args.head)
    else:
        print_sample(model, args.prompt, args.tokens, sampling, args.colour, args.chat, **options)


def print_samples(
    model: Objective, prompts: list[str], args: argparse.Namespace, sampling: dict[str, Any], options: dict[str, Any]
) -> None:
    """--num-samples for each prompt, in order. Drafts differ in length, so with them the samples come one at a time."""
    tokenizer = Tokenizer(model.cfg.tokenizer)
    ids = {prompt: _checked_ids(model, tokenizer, prompt, args.chat) for prompt in prompts}
    jobs = enumerate(prompt for prompt in prompts for _ in range(args.num_samples))
    bar = tqdm(total=len(prompts) * args.num_samples, unit=" samples", disable=sys.stdout.isatty(), delay=2)
    with evaluating(model), bar:
        while some := list(itertools.islice(jobs, 1 if args.draft else MOST_SEQUENCES)):
            if args.draft and not args.jsonl:
                stream, prompt = some[0]
                its_own = sampling | {"stream": stream}
                print_sample(model, prompt, args.tokens, its_own, args.colour, args.chat, **options)
                print(DIVIDER)
                continue
            given, samplers = [ids[prompt] for _, prompt in some], [Sampler(**sampling, stream=i) for i, _ in some]
            if args.draft:
                pieces = continue_text(model, tokenizer, given[0], args.tokens, samplers[0], **options)
                texts = ["".join(text for text, _ in pieces)]
            else:
                texts = continue_texts(model, tokenizer, given, [args.tokens] * len(some), samplers, args.head)
            for (_, prompt), text in zip(some, texts):
                print(_record(prompt, text, args.chat, args.jsonl))
            sys.stdout.flush()
            bar.update(len(some))


def _record(prompt: str, text: str, chat: bool, jsonl: bool) -> str:
    if not jsonl:
        return f"{_shown(text if chat else prompt + text)}\n{DIVIDER}"
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": text}]
    return json.dumps({"messages": turns} if chat else {"text": prompt + text})


def _checked_ids(model: Objective, tokenizer: Tokenizer, prompt: str, chat: bool) -> list[int]:
    ids, T = prompt_ids(tokenizer, prompt, chat), context_length(model.cfg)
    if len(ids) > T:
        notice(f"the prompt has {len(ids)} tokens; the model reads its last {T}")
    return ids


def _shown(text: str) -> str:
    """A terminal would obey control codes, so it gets them written out. A pipe or a file gets the text itself."""
    return printable(text) if sys.stdout.isatty() else text


def print_sample(
    model: Objective,
    prompt: str,
    budget: int,
    sampling: dict[str, Any],
    colour: bool = False,
    chat: bool = False,
    **options: Any,
) -> None:
    tokenizer = Tokenizer(model.cfg.tokenizer)
    sampler, ids = Sampler(**sampling), _checked_ids(model, tokenizer, prompt, chat)
    print("" if chat else _shown(prompt), end="", flush=True)
    counts: Counter[str] = Counter()
    with evaluating(model):
        for text, token in continue_text(model, tokenizer, ids, budget, sampler, **options):
            counts.update([token.origin] if token else [])
            paint = COLOURS[token.origin] if colour and token and text else ""
            print(f"{paint}{_shown(text)}\033[0m" if paint else _shown(text), end="", flush=True)
    print()
    if options.get("draft"):
        notice(f"{counts['drafted']} of {counts.total()} tokens were drafted")


def print_answers(model: Objective, corpus: Corpus, head: str = "ntp") -> None:
    """A few of a task's test prompts, as the model answers them."""
    assert isinstance(corpus, TaskCorpus)
    examples = [example for example in corpus.tests["test"] if corpus.lengths[example] <= model.cfg.seq_len][:8]
    model.cfg.require(examples, f"no test example of {model.cfg.data} fits in the run's context; give a --prompt")
    if model.cfg.data_kind == "chats":  # a reply is long, and is not wrong for differing from the file's
        examples = examples[:1]
    batch = corpus.padded(examples, model.cfg.seq_len)
    with evaluating(model):
        ids = next(predictions(model, model.language_model(head), corpus, batch.to(model.device)))
    written = answers(corpus, examples, batch, ids)
    for (prompt, _), text, score in zip(examples, written, scores(corpus, examples, written)):
        verdict = {0: "wrong", 1: "right"}.get(score, f"{score:.2f}")  # type: ignore[call-overload]
        print(_shown(corpus.shown((prompt, text))) + ("" if model.cfg.data_kind == "chats" else f"  {verdict}"))
