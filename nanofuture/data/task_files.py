"""From --data to a Task: one of ours, one in a Python file, or an instance that was given to `nf.train`.

A task's file is code. It runs when the user names it, and never merely because a run, perhaps a stranger's, does.
"""

import hashlib
import runpy
import sys
from pathlib import Path

from numpy.random import RandomState

from nanofuture import Config, UserError
from nanofuture.base.disk import write_atomically
from nanofuture.base.syntax import check_neighbours, imports_of, with_its_neighbours
from nanofuture.data.puzzles import built_in
from nanofuture.data.task import Task

KEPT = "task.py"  # a run's copy, for the record
_instances: dict[str, Task] = {}  # a flag can hold only a name


def is_task_file(data: str) -> bool:
    """Whether it imports nanofuture, itself or through a module beside it. Any other file is text, and never runs."""
    if not data.endswith(".py") or not Path(data).is_file():
        return False
    return any("nanofuture" in imports_of(file) for file in with_its_neighbours(Path(data)))


def names_a_task(data: str) -> bool:
    return data in _instances or is_task_file(data) or built_in(data) is not None


def is_task(cfg: Config) -> bool:
    """Whether the run's data is prompts and answers."""
    return cfg.data_kind not in (None, "text")


def find_task(data: str) -> Task:
    task = _task_in(Path(data)) if is_task_file(data) else _instances.get(data) or built_in(data)
    if task is None:
        raise UserError(f"this run was given a {data}; pass it again, or save it in a file and name that with --data")
    return task


def _task_in(path: Path) -> Task:
    """The file's one instance of a Task, or else one of its last class."""
    check_neighbours(path)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)  # for the modules beside it, which `example` may import later
    try:
        names = runpy.run_path(str(path), run_name="task").values()
    except SyntaxError as error:
        raise UserError(f"{error.filename}, line {error.lineno}: {error.msg}") from error
    instances = [x for x in names if isinstance(x, Task)]
    classes = [x for x in names if isinstance(x, type) and issubclass(x, Task) and x.__module__ == "task"]
    Config.require(
        len(instances) == 1 or (classes and not instances),
        f"{path} imports nanofuture, so it must define one task: a subclass of nf.Task; to train on its text, "
        "copy it to a .txt file",
    )
    try:
        return instances[0] if instances else classes[-1]()
    except TypeError as error:
        raise UserError(
            f"{error}; if it needs arguments, end {path} with: task = {classes[-1].__name__}(...)"
        ) from error


def named(task: Task) -> str:
    """A name for --data, by which this process finds the instance."""
    drawn = repr(task.examples(RandomState(0), 64, "train")).encode()
    name = f"task instance {type(task).__name__} {hashlib.sha256(drawn).hexdigest()[:8]}"
    _instances[name] = task
    return name


def stamp(data: str) -> list[int] | None:
    """Identifies this very file as it is now. Nobody elsewhere can know it, so it shows that the user ran it here."""
    if not is_task_file(data):
        return None
    status = Path(data).stat()
    return [status.st_ino, status.st_ctime_ns, status.st_mtime_ns]


def keep_in(folder: Path, data: str) -> None:
    kept, source = folder / KEPT, Path(data).read_bytes() if is_task_file(data) else b""
    if source and not (kept.exists() and kept.read_bytes() == source):  # it may be the very file that was named
        write_atomically(kept, lambda file: file.write(source))
