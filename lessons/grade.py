"""Checks students' notebooks, and exits with 1 unless every exercise is right: python lessons/grade.py NOTEBOOK...

It runs each notebook's code, with your permissions, so use a container for work that you do not trust. Models get two
steps of training. The checks are those beside this file, whatever the notebook's own cells check or print.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

import nbformat
from execute import execute
from nbclient.exceptions import CellTimeoutError, DeadKernelError

from nanofuture.base.console import printable

SECONDS = 300  # for a cell
# It writes to a file, since an answer may print anything.
REPORT = """
import json as _json, pathlib as _pathlib, runpy as _runpy
_checks = _runpy.run_path({checks!r})
_names = [name for name, exercise in _checks["EXERCISES"].items() if {lesson} in exercise.lessons]
_outcomes = {{name: _checks["outcome"](name, globals().get(name)) for name in _names}}
_pathlib.Path({report!r}).write_text(_json.dumps(_outcomes))
"""


def grade(path: Path) -> dict[str, str]:
    """Each exercise's outcome, or one entry that says why there are none."""
    try:
        notebook = nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4)
    except (OSError, ValueError, AttributeError, nbformat.ValidationError) as error:
        return {"notebook": f"It cannot be read: {error}"}
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    if not (heading := re.search(r"^ *# ([1-8])\. ", prose, re.MULTILINE)):
        return {"notebook": "It has no lesson's heading, such as '# 3. ...'."}
    with tempfile.TemporaryDirectory() as folder:
        checks, report = Path(__file__).resolve().with_name("checks.py"), Path(folder, "report.json")
        last_cell = REPORT.format(checks=str(checks), report=str(report), lesson=heading[1])
        notebook.cells.append(nbformat.v4.new_code_cell(last_cell))
        try:
            execute(notebook, dict(LESSON_QUICK="1"), allow_errors=True, timeout=SECONDS)
            return json.loads(report.read_text())
        except (CellTimeoutError, DeadKernelError, FileNotFoundError):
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
    parser.exit(failed)


if __name__ == "__main__":
    main()
