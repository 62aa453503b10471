"""The `inspect` command, and the same from Python."""

from dataclasses import asdict
from pathlib import Path

from nanofuture.base.errors import Parser, notice
from nanofuture.base.files import as_json
from nanofuture.cli.opening import open_run
from nanofuture.infer.inspection.reading import Inspection, read
from nanofuture.objective import Objective
from nanofuture.train.settings import corpus_of


def inspect(model: Objective, text: str | None = None, head: str = "ntp") -> Inspection:
    """What `model` predicts at each position of `text`; unset: of the start of its validation split."""
    return read(model, lambda: corpus_of(model.cfg), text, head)


def inspect_command(cls: type[Objective], parser: Parser, argv: list[str]) -> None:
    """Show, position by position, what the objective predicts, beside the truth."""
    parser.add_argument("--text", help="unset: a piece of the validation split")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a page to point at, instead of printing")
    model, args = open_run(cls, parser, argv)
    if args.html:  # or a mistake could replace a script or a checkpoint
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
