"""The commands of every method file: train, sample, inspect, eval and export."""

import argparse
import contextlib
import io
import json
import re
import shlex
import sys
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from nanofuture.corpora.corpus import TaskCorpus
from nanofuture.corpora.opening import open_corpus
from nanofuture.corpora.tasks import find_task
from nanofuture.corpora.tokenizer import Tokenizer
from nanofuture.fast.allocator import tune_process
from nanofuture.inference.decode import Sampler, can_draft, generate, prompt_ids
from nanofuture.inference.evaluate import (
    accepted_per_step,
    draft_on_real_text,
    evaluating,
    max_attention_logit,
    validate,
)
from nanofuture.inference.export import export
from nanofuture.inference.heldout import to_score
from nanofuture.inference.inspection.reading import inspect
from nanofuture.inference.prompts import continue_text
from nanofuture.lab.report import as_json
from nanofuture.objective import Objective
from nanofuture.runtime.device import machine_flags, pick_device, process_group
from nanofuture.runtime.errors import Parser, UserError, need, notice, one_line_errors, whole_number
from nanofuture.runtime.folder import RunFolder, load, progress
from nanofuture.runtime.plan import is_smoke_test
from nanofuture.runtime.ranks import rank
from nanofuture.runtime.scripts import shipped
from nanofuture.runtime.training import train

SUGGESTED_TOKENS = 10**9  # for a first real run
COLOURS = {"drafted": "\033[32m", "corrected": "\033[31m", "plain": ""}


def main(cls: type[Objective], argv: list[str] | None = None) -> None:
    """Run the command line, or `argv` in its place. In a notebook, the kernel's own arguments are passed over."""
    if argv is None:
        argv = [] if _in_notebook() else sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a Windows pipe could not carry most of what a model may write
    tune_process()
    commands = {"sample": _sample, "inspect": _inspect, "eval": _eval, "export": _export}
    with one_line_errors():
        if argv and argv[0] in commands:
            command = commands[argv[0]]
            parser = Parser(f"{Path(sys.argv[0]).name} {argv[0]}", description=command.__doc__, allow_abbrev=False)
            parser.add_argument("run", help="a run's folder")
            command(cls, parser, argv[1:])
        else:
            _train(cls, argv)


def _in_notebook() -> bool:
    """Jupyter and Colab start a kernel with `-f FILE.json`, and VS Code with `--f=FILE.json`."""
    return bool(re.search(r"(^| )(-f |--f=).*\.json", " ".join(sys.argv[1:])))


def _train(cls: type[Objective], argv: list[str]) -> None:
    parser = Parser(
        usage="%(prog)s [flags]  |  %(prog)s {sample,inspect,eval,export} RUN [--help]",
        description=sys.modules[cls.__module__].__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # or a new flag could break a command that worked
    )
    cls.config_class().add_flags(parser)
    flags = vars(parser.parse_args(argv))
    with process_group(flags.get("device")):
        model, first = train(cls, **flags), rank() == 0
    if not first:
        return
    cfg = model.cfg

    def command(*words: object, script: str = "") -> str:
        """How the user would run this script, or one of ours."""
        typed, path = [*map(str, words)], Path(sys.argv[0])
        if _in_notebook() and not script:
            return f"nf.main({cls.__name__}, {json.dumps(typed)})"
        if Path(__file__).parents[1] in path.parents or _in_notebook():
            return shlex.join(["nanofuture", script or path.stem, *typed])
        if script:
            beside = path.with_stem(script)
            path = beside if beside.exists() else shipped()[script]
        return shlex.join(["python", str(path), *typed])

    step, line = progress(str(cfg.out))["step"], RunFolder(str(cfg.out)).lines()[-1]
    if step < cfg.steps or "val_loss" not in line:
        where = f"--stop-at {step}" if step == cfg.stop_at else f"step {step}"
        notice(f"stopped at {where}; continue with: {command('--resume', '--out', cfg.out)}")
        return
    if not any(p.requires_grad for p in model.lm.parameters()):
        own = [
            f"{name} {line[name]:.4f}" for name in line if name[:4] == "val_" and name not in ("val_loss", "val_bpb")
        ]
        print("; ".join([*own, "the language model was frozen, so what follows is as it was before this run"]))
    if "accuracy" in line:
        print(f"accuracy: {line['accuracy']:.1%}\n")
        _answer(model)
        notice("\nNext: " + command("inspect", cfg.out))
        return
    print(f"validation: {line['val_bpb']:.4f} bits per byte, {line['val_loss']:.4f} nats a token\n")
    if is_smoke_test(asdict(cfg)):
        data = ["--out", "data/fineweb", "--tokenizer", "cl100k_base" if cfg.vocab_size > 2**16 else "gpt2"]
        prepare = command("fineweb-edu", *data, "--max-tokens", SUGGESTED_TOKENS, script="data")
        real = cls.config_class().sized(size=cfg.size)
        steps = SUGGESTED_TOKENS // (real.batch_size * real.seq_len)
        notice(
            f"This was a smoke test on the built-in corpus. For one pass over real text (under 10 GB of disk):\n"
            f"  {prepare}\n  {command('--size', cfg.size, '--data', 'data/fineweb', '--steps', steps)}"
        )
        return
    _write(model, "def " if cfg.data == "stdlib" else "\n", 300, {"temperature": 0.7, "top_p": 0.95})
    with evaluating(model):
        draft = ["--draft", "auto", "--colour"] if can_draft(model) else []
    notice("\nNext: " + command("sample", cfg.out, "--prompt", "class ", *draft))
    notice("  or: " + command("inspect", cfg.out))


def _answer(model: Objective) -> None:
    """A few of a task's test prompts, as the model completes them."""
    corpus = open_corpus(model.cfg.data)
    assert isinstance(corpus, TaskCorpus)
    task = corpus.task
    with evaluating(model):
        for seed, (prompt, drawn) in enumerate(np.split(row, [task.prompt]) for row in corpus.test[:8]):
            written = [
                t.id for t in generate(model, prompt.tolist(), task.answer, Sampler(task.temperature, seed=seed))
            ]
            verdict = "right" if task.solved(np.array([written]), drawn[None])[0] else "wrong"
            print(f"{corpus.tokenizer.decode([*prompt, *written])}  {verdict}")


def _open(cls: type[Objective], parser: Parser, argv: list[str]) -> tuple[Objective, argparse.Namespace]:
    parser.add_argument("--head", default="ntp", help="the output head, if the objective has several (default: ntp)")
    parser.add_argument("--device", help="unset: the first of cuda, mps and cpu that is present")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="unset: bfloat16 for GPU sizes on CUDA")
    args = parser.parse_args(argv)
    model = load(cls, args.run)
    model.language_model(args.head)
    chosen = machine_flags({"size": model.cfg.size, "device": args.device, "dtype": args.dtype, "compile": False})
    model.cfg.device, model.cfg.dtype = chosen["device"], chosen["dtype"]
    return model.to(pick_device(args.device)), args


def draft_length(word: str) -> int | str:
    if word == "auto":
        return word
    with contextlib.suppress(argparse.ArgumentTypeError):
        if whole_number(word) >= 0:
            return whole_number(word)
    raise argparse.ArgumentTypeError(f"{word!r} is neither auto nor a whole number of at least 0")


def _sample(cls: type[Objective], parser: Parser, argv: list[str]) -> None:
    """Print a prompt and its continuation."""
    parser.add_argument("--prompt", default="", help="unset: the start of a document, or a task's test prompts")
    parser.add_argument("--tokens", type=int, default=400, help="the most to add (default: 400)")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy (default: 0.8)")
    parser.add_argument("--top-k", type=int, default=0, help="keep only this many likeliest tokens")
    parser.add_argument("--top-p", type=float, default=1.0, help="keep only the likeliest tokens that reach this mass")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--draft", type=draft_length, default=0, metavar="K", help="draft up to K tokens a pass, or auto; still exact"
    )
    parser.add_argument("--confidence", type=float, default=0.0, help="end a draft where no token is this likely")
    parser.add_argument("--colour", "--color", action="store_true", help="drafted tokens green, corrected ones red")
    model, args = _open(cls, parser, argv)
    model.cfg.require(args.tokens >= 0, "--tokens must be at least 0")
    model.cfg.require(0 <= args.confidence <= 1, "--confidence must be between 0 and 1")
    model.cfg.require(not args.draft or can_draft(model), f"{args.run} has no parts that draft; leave --draft out")
    if not args.prompt and find_task(model.cfg.data):
        _answer(model)
        return
    sampling = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "seed")}
    options = {name: getattr(args, name) for name in ("draft", "confidence", "head")}
    _write(model, args.prompt, args.tokens, sampling, args.colour, **options)


def _write(
    model: Objective, prompt: str, budget: int, sampling: dict[str, Any], colour: bool = False, **options: Any
) -> None:
    tokenizer = Tokenizer(str(model.cfg.tokenizer))
    sampler = Sampler(**sampling, banned=tokenizer.unusable(model.cfg.vocab_size))
    try:
        ids = prompt_ids(tokenizer, prompt)
    except UnicodeError as error:
        raise UserError("--prompt is not valid UTF-8") from error
    if len(ids) > model.cfg.seq_len:
        notice(f"the prompt has {len(ids)} tokens; the model reads its last {model.cfg.seq_len}")
    print(prompt, end="", flush=True)
    counts: Counter[str] = Counter()
    started = time.perf_counter()
    with evaluating(model):
        for text, token in continue_text(model, tokenizer, ids, budget, sampler, **options):
            counts.update([token.origin] if token else [])
            paint = COLOURS[token.origin] if colour and token and text else ""
            print(f"{paint}{text}\033[0m" if paint else text, end="", flush=True)
    print()
    if options.get("draft"):
        speed = counts.total() / (time.perf_counter() - started)
        notice(f"{counts['drafted']} of {counts.total()} tokens were drafted; {speed:.0f} tokens a second")


def _inspect(cls: type[Objective], parser: Parser, argv: list[str]) -> None:
    """Show, position by position, what the objective predicts, beside the truth."""
    parser.add_argument("--text", help="unset: a piece of the validation split")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a page to point at, instead of printing")
    model, args = _open(cls, parser, argv)
    if args.html:  # or a slip could replace a script or a checkpoint
        model.cfg.require(args.html.suffix.lower() in (".html", ".htm"), "--html must name a file that ends in .html")
    found = inspect(model, args.text, args.head)
    if args.html:
        args.html.parent.mkdir(parents=True, exist_ok=True)
        args.html.write_text(found.html(), encoding="utf-8")
        notice(f"wrote {args.html}; open it in a browser")
    if args.json:
        print(as_json(asdict(found)))
    elif not args.html:
        print(found)


def _eval(cls: type[Objective], parser: Parser, argv: list[str]) -> None:
    """Score a run on its validation split, on other data or, with --tasks, in lm-evaluation-harness."""
    parser.add_argument("--data", help="unset: the run's own")
    parser.add_argument("--split", choices=["val", "all"], help="unset: val of data that the run trained on, else all")
    parser.add_argument("--encoding", help="of the text files in --data; unset: utf-8")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--eval-tokens", type=int, default=0, help="score only about this many, evenly spread")
    parser.add_argument("--micro-batch", type=int, help="rows in one forward pass; unset: the run's own")
    parser.add_argument("--prompts", type=int, default=16, help="decoded to count accepted drafts (default: 16)")
    group = parser.add_argument_group("lm-evaluation-harness")
    group.add_argument("--tasks", help="names, separated by commas")
    group.add_argument("--include-path", help="a folder of your own task files")
    group.add_argument("--limit", type=int, help="score only this many examples of each task")
    group.add_argument("--num-fewshot", type=int, help="unset: each task's own")
    group.add_argument("--confirm-run-unsafe-code", action="store_true", help="let tasks run code that the model wrote")
    model, args = _open(cls, parser, argv)
    for name, least in {"eval_tokens": 0, "micro_batch": 1, "prompts": 1, "limit": 1, "num_fewshot": 0}.items():
        value = getattr(args, name)
        model.cfg.require(value is None or value >= least, f"--{name.replace('_', '-')} must be at least {least}")
    model.cfg.micro_batch = args.micro_batch or model.cfg.micro_batch
    figures = progress(args.run) | (_harness_figures if args.tasks else _validation_figures)(model, args)
    print(json.dumps(figures) if args.json else "\n".join(_rows(figures)))


def _validation_figures(model: Objective, args: argparse.Namespace) -> dict[str, Any]:
    corpus = to_score(model.cfg, args.run, args.data, args.split, args.encoding)
    scored = sum(int(batch.valid(1).sum()) for batch in corpus.validation(model.cfg, args.eval_tokens))
    figures: dict[str, Any] = {"scored_tokens": scored} | validate(model, corpus, args.eval_tokens, args.head)
    figures["max_attention_logit"] = max_attention_logit(model, corpus)
    if args.head == "ntp" and can_draft(model) and not isinstance(corpus, TaskCorpus):
        figures["accepted_per_step"] = accepted_per_step(model, corpus, temperature=0, prompts=args.prompts)
        figures["accepted_per_step_sampled"] = accepted_per_step(model, corpus, temperature=1, prompts=args.prompts)
        figures |= draft_on_real_text(model, corpus, args.eval_tokens)
    return figures


def _harness_figures(model: Objective, args: argparse.Namespace) -> dict[str, Any]:
    need("eval", "lm_eval", "transformers")
    options = {
        name: getattr(args, name) for name in ("include_path", "limit", "num_fewshot", "confirm_run_unsafe_code")
    }
    with contextlib.redirect_stdout(sys.stderr):  # the harness prints as it goes
        from nanofuture.inference.harness import run_tasks

        return {"tasks": run_tasks(model, [name.strip() for name in args.tasks.split(",")], args.head, **options)}


def _rows(figures: dict[str, Any], prefix: str = "") -> list[str]:
    rows = []
    for name, value in figures.items():
        if isinstance(value, dict):
            rows += _rows(value, f"{name} ")
        else:
            cells = [
                f"{x:.4f}" if isinstance(x, float) else str(x) for x in (value if type(value) is list else [value])
            ]
            rows.append(f"{prefix + name:<26} {'  '.join(cells)}")
    return rows


def _export(cls: type[Objective], parser: Parser, argv: list[str]) -> None:
    """Write the inference model and its tokenizer for Hugging Face transformers."""
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    args = parser.parse_args(argv)
    export(load(cls, args.run), args.folder)
    notice(f"wrote {args.folder}; load it with AutoModelForCausalLM and AutoTokenizer")
