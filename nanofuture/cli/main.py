"""The commands of every method file: train, sample, inspect, eval, probe and export."""

import io
import json
import pkgutil
import re
import shlex
import sys
from dataclasses import replace
from pathlib import Path

from nanofuture.base.arguments import Parser, flag_parser
from nanofuture.base.console import notice, one_line_errors
from nanofuture.base.ranks import rank
from nanofuture.cli.sample import print_answers, print_sample
from nanofuture.config import Config
from nanofuture.fast.allocator import tune_process
from nanofuture.infer.decode import can_draft
from nanofuture.infer.validation import evaluating
from nanofuture.objective import Objective
from nanofuture.training.device import process_group
from nanofuture.training.folder import RunFolder
from nanofuture.training.loading import progress
from nanofuture.training.mistakes import is_frozen
from nanofuture.training.scripts import shipped
from nanofuture.training.settings import corpus_of, is_smoke_test
from nanofuture.training.space import checkpoint_bytes, most_checkpoints
from nanofuture.training.starting import train

COMMANDS = {  # each is imported only when it is asked for
    "sample": "nanofuture.cli.sample:sample_command",
    "eval": "nanofuture.cli.evaluate:eval_command",
    "inspect": "nanofuture.extras.inspection.reading:inspect_command",
    "probe": "nanofuture.extras.probe:probe_command",
    "export": "nanofuture.extras.export:export_command",
}
SUGGESTED_TOKENS = 10**9  # for a first real run


def main(cls: type[Objective], argv: list[str] | None = None) -> None:
    """Run the command line, or `argv` in its place. In a notebook, the kernel's own arguments are passed over."""
    if argv is None:
        argv = [] if _in_notebook() else sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a Windows pipe could not carry most of what a model may write
    tune_process()
    with one_line_errors():
        if argv and argv[0] in COMMANDS:
            command = pkgutil.resolve_name(COMMANDS[argv[0]])
            parser = Parser(f"{Path(sys.argv[0]).name} {argv[0]}", description=command.__doc__)
            parser.add_argument("run", help="a run's folder, a checkpoint in it, or a pretrained model")
            anyway = "open it even if its model now computes something else"
            parser.add_argument("--allow-changed-code", action="store_true", help=anyway)
            command(cls, parser, argv[1:])
        else:
            _train(cls, argv)


def _in_notebook() -> bool:
    """Jupyter and Colab start a kernel with `-f FILE.json`, and VS Code with `--f=FILE.json`."""
    return bool(re.search(r"(^| )(-f |--f=).*\.json", " ".join(sys.argv[1:])))


def _train(cls: type[Objective], argv: list[str]) -> None:
    usage = "%(prog)s [flags]  |  %(prog)s {sample,inspect,eval,probe,export} RUN [--help]"
    parser = flag_parser(cls.config_class(), usage=usage, description=sys.modules[cls.__module__].__doc__)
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
    if is_frozen(model):
        own = [
            f"{name} {line[name]:.4f}" for name in line if name[:4] == "val_" and name not in ("val_loss", "val_bpb")
        ]
        print("; ".join([*own, "the language model was frozen, so what follows is as it was before this run"]))
    if "accuracy" in line:
        print("".join(f"{name}: {value:.1%}\n" for name, value in line.items() if "accuracy" in name))
        print_answers(model)
        notice("\nNext: " + command("inspect", cfg.out))
        return
    print(f"validation: {line['val_bpb']:.4f} bits per byte, {line['val_loss']:.4f} nats/token\n")
    if is_smoke_test(cfg.size, cfg.data):
        data = ["--out", "data/fineweb", "--tokenizer", "cl100k_base" if cfg.vocab_size > 2**16 else "gpt2"]
        prepare = command("fineweb-edu", *data, "--max-tokens", SUGGESTED_TOKENS, script="data")
        real = cls.config_class()(size=cfg.size)
        steps = SUGGESTED_TOKENS // (real.batch_size * real.seq_len)
        checkpoints = checkpoint_bytes(model) * most_checkpoints(replace(real, steps=steps), 0)
        notice(
            f"This was a smoke test on the built-in corpus. One pass over real text needs about 7 GB of disk for the "
            f"data, and {checkpoints / 1e9:.0f} GB for checkpoints:\n"
            f"  {prepare}\n  {command('--size', cfg.size, '--data', 'data/fineweb', '--steps', steps)}"
        )
        return
    print_sample(model, _opening(cfg), 300 if cfg.tokenizer == "bytes" else 80, {"temperature": 0.7, "top_p": 0.95})
    with evaluating(model):
        draft = ["--draft", "auto", "--colour"] if can_draft(model) else []
    notice("\nNext: " + command("sample", cfg.out, "--prompt", "class ", *draft))
    notice("  or: " + command("inspect", cfg.out))


def _opening(cfg: Config) -> str:
    """The closing sample's prompt. An empty one starts a document, but a single long text has no such start."""
    if cfg.data == "stdlib":
        return "def "
    corpus = corpus_of(cfg)
    return "" if corpus.tokenizer.eot in corpus.train.read(0, 2**20) else "\n"
