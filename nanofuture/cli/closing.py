"""What the command line says when training ends: the result, a sample, and what to try next."""

import json
import shlex
import sys
from pathlib import Path

from nanofuture import Objective
from nanofuture.base.console import in_notebook, notice
from nanofuture.cli.sample import print_answers, print_sample
from nanofuture.data.corpus import Corpus
from nanofuture.data.examples import TaskCorpus
from nanofuture.infer.validation import accepted_per_step, has_acceptance_length
from nanofuture.training.building import is_frozen
from nanofuture.training.folder import RunFolder
from nanofuture.training.reporting import in_words
from nanofuture.training.settings import is_smoke_test


def close(model: Objective, corpus: Corpus, step: int) -> None:
    cfg, line = model.cfg, RunFolder(str(model.cfg.out)).lines()[-1]
    if step < cfg.steps or "val_loss" not in line:
        where = f"--stop-at {step}" if step == cfg.stop_at else f"step {step}"
        notice(f"stopped at {where}; continue with: {_command(model, '--resume', '--out', cfg.out)}")
        return
    if is_frozen(model):
        own = {name: x for name, x in line.items() if name[:4] == "val_" and name not in ("val_loss", "val_bpb")}
        print(f"{in_words(own)}; the language model was frozen, so what it writes is as it was before this run")
    draft = ["--draft", "auto", "--colour"] if has_acceptance_length(model, corpus) else []
    if is_frozen(model) and draft:
        print(f"acceptance length: {accepted_per_step(model, corpus, temperature=1):.2f} at temperature 1\n")
    elif "accuracy" in line and cfg.data_kind != "chats":
        print("".join(f"{name}: {value:.1%}\n" for name, value in line.items() if "accuracy" in name))
    else:
        print(f"validation: {line['val_bpb']:.4f} bits per byte, {line['val_loss']:.4f} nats/token\n")
    if is_smoke_test(cfg.size, cfg.data):
        notice("This was a smoke test on the built-in corpus. For a real run, add --data; see docs/hilp-1b.md.")
        return
    steps = [_command(model, "inspect", cfg.out)]
    if isinstance(corpus, TaskCorpus):
        print_answers(model, corpus)
    else:
        # An empty prompt starts a document, but a single long text has no such start.
        prompt = "def " if cfg.data == "stdlib" else "" if corpus.tokenizer.eot in corpus.train.read(0, 2**20) else "\n"
        print_sample(model, prompt, 300 if cfg.tokenizer == "bytes" else 80, {"temperature": 0.7, "top_p": 0.95})
        steps.insert(0, _command(model, "sample", cfg.out, "--prompt", "class ", *draft))
    notice("\nNext: " + "\n  or: ".join(steps))


def _command(model: Objective, *words: object) -> str:
    """How the user would run this script."""
    typed, path = [*map(str, words)], Path(sys.argv[0])
    if in_notebook():
        return f"nf.main({type(model).__name__}, {json.dumps(typed)})"
    installed = Path(__file__).parents[1] in path.parents
    return shlex.join(["nanofuture", path.stem, *typed] if installed else ["python", str(path), *typed])
