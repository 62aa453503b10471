"""The `probe` command."""

import json

from nanofuture.base.errors import Parser
from nanofuture.cli.opening import open_run
from nanofuture.infer.probe import AHEAD, TOKENS, probe
from nanofuture.objective import Objective
from nanofuture.train.settings import corpus_of


def probe_command(cls: type[Objective], parser: Parser, argv: list[str]) -> None:
    """Fit a linear probe on the frozen states for each of the next K tokens, and score it on the validation split."""
    parser.add_argument("--ahead", type=int, metavar="K", help=f"unset: {AHEAD}, or as far as a task's answers reach")
    parser.add_argument("--tokens", type=int, default=TOKENS, help=f"to fit on, and to score (default: {TOKENS})")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    model, args = open_run(cls, parser, argv)
    found = probe(model, corpus_of(model.cfg), args.ahead, args.tokens, args.head)
    if args.json:
        print(json.dumps(found))
        return
    print("tokens ahead  accuracy  loss, nats")
    for k, (accuracy, loss) in enumerate(zip(found["accuracy"], found["loss"]), 1):
        print(f"{k:>12}  {accuracy:>8.1%}  {loss:>10.4f}")
