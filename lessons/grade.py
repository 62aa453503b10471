"""Checks students' notebooks, and exits with 1 unless every exercise is right: python lessons/grade.py NOTEBOOK...

It runs each notebook's code, with your permissions, so use a container for work that you do not trust. Models get two
steps of training. The checks are those beside this file, whatever the notebook's own cells check or print.
"""

import argparse
import json
import re
import sys
from pathlib import Path

import nbformat
from execute import execute, printed
from nbclient.exceptions import CellTimeoutError, DeadKernelError

from nanofuture.base.console import printable

SECONDS = 300  # for a cell
REPORT = """
import json as _json, runpy as _runpy
_checks = _runpy.run_path({path!r})
print(_json.dumps({{name: _checks["outcome"](name, globals().get(name)) for name in _checks["EXERCISES"][{lesson}]}}))
"""


def grade(path: Path) -> dict[str, str]:
    """Each exercise's outcome, or one entry that says why there are none."""
    try:
        notebook = nbformat.read(path, as_version=4)
    except (OSError, ValueError, AttributeError, nbformat.ValidationError) as error:
        return {"notebook": f"It cannot be read: {error}"}
    headings = (cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    if not (found := next(filter(None, (re.match(r"# ([1-8])\. ", text) for text in headings)), None)):
        return {"notebook": "It has no lesson's heading, such as '# 3. ...'."}
    report = REPORT.format(path=str(Path(__file__).resolve().with_name("checks.py")), lesson=found[1])
    notebook.cells.append(nbformat.v4.new_code_cell(report))
    try:
        execute(notebook, dict(LESSON_QUICK="1"), allow_errors=True, timeout=SECONDS)
        return json.loads(printed(notebook.cells[-1:])[-1])
    except (CellTimeoutError, DeadKernelError, IndexError, ValueError):
        return {"notebook": f"It stopped Python, or one of its cells ran for over {SECONDS} s."}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("notebooks", nargs="+", type=Path, metavar="NOTEBOOK")
    failed = False
    for path in parser.parse_args().notebooks:
        print(printable(str(path)))
        for name, outcome in grade(path).items():
            print(printable(f"  {name}: {outcome}"), flush=True)
            failed |= outcome != "Right."
    sys.exit(failed)


if __name__ == "__main__":
    main()
