"""The commands of every method file: train, sample, inspect, eval, probe and export."""

import io
import pkgutil
import sys
from pathlib import Path

from nanofuture import Objective
from nanofuture.base.arguments import Parser, flag_parser
from nanofuture.base.console import in_notebook, is_first_rank, one_line_errors
from nanofuture.cli.closing import close
from nanofuture.fast.allocator import tune_process
from nanofuture.training.starting import train_with

COMMANDS = {  # each is imported only when it is asked for
    "sample": "nanofuture.cli.sample:sample_command",
    "eval": "nanofuture.cli.evaluate:eval_command",
    "inspect": "nanofuture.extras.inspection.reading:inspect_command",
    "probe": "nanofuture.extras.probe:probe_command",
    "export": "nanofuture.extras.export:export_command",
}


def main(cls: type[Objective], argv: list[str] | None = None) -> None:
    """Run the command line, or `argv` in its place. In a notebook, the kernel's own arguments are passed over."""
    if argv is None:
        argv = [] if in_notebook() else sys.argv[1:]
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
            usage = "%(prog)s [flags]  |  %(prog)s {sample,inspect,eval,probe,export} RUN [--help]"
            parser = flag_parser(cls.config_class(), usage=usage, description=sys.modules[cls.__module__].__doc__)
            trained = train_with(cls, vars(parser.parse_args(argv)))
            if is_first_rank():
                close(*trained)
