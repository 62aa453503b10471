"""Runs lessons from top to bottom, and fails if one says something that its run did not show.

python lessons/execute.py 1 3 --seed 7     lessons 1 and 3, on another seed
python lessons/execute.py --save           all of them, keeping their outputs for those who only read
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient

HERE = Path(__file__).resolve().parent
LESSONS = {int(path.name[0]): path for path in sorted(HERE.glob("*.ipynb"))}


def execute(notebook: Any, variables: dict[str, str], **options: Any) -> None:
    """Fills in its outputs. What it writes goes to a folder that is thrown away. `options` are nbclient's."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        client = NotebookClient(notebook, kernel_name="python3", record_timing=False, coalesce_streams=True, **options)
        client.execute(cwd=folder, env=os.environ | {"PYTHONPATH": path} | variables)


def printed(cells: list[Any]) -> list[str]:
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    return [line for output in outputs if output.get("name") == "stdout" for line in output.text.splitlines()]


def save(notebook: Any, path: Path) -> None:
    """Without progress bars, and with inspect's tables in place of its page, which GitHub would not show."""
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
            for output in cell.outputs:
                output.get("data", {}).pop("text/html", None)
    nbformat.write(notebook, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lessons", nargs="*", type=int, metavar="N", help="unset: all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", action="store_true", help="write the outputs into the notebooks")
    args, failed = parser.parse_args(), False
    if unknown := set(args.lessons) - LESSONS.keys():
        parser.error(f"there is no lesson {min(unknown)}")
    for number in args.lessons or LESSONS:
        before = os.times()
        notebook = nbformat.read(LESSONS[number], as_version=4)
        execute(notebook, dict(LESSON_SEED=str(args.seed)))
        statements = [line for line in printed(notebook.cells) if line.startswith(("✓ ", "✗ "))]
        seconds = sum(os.times()[2:4]) - sum(before[2:4])  # the user and system time of child processes: the kernel
        print(f"{LESSONS[number].name}, {seconds:.0f} s of CPU time", *statements, sep="\n  ", flush=True)
        failed |= any(line.startswith("✗") for line in statements)
        if args.save:
            save(notebook, LESSONS[number])
    parser.exit(failed)


if __name__ == "__main__":
    main()
