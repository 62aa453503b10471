"""Files that are whole or absent, and folders with one writer."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from nanofuture.base.console import notice
from nanofuture.flags import UserError

LOCK = ".lock"


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Whenever the process dies, `path` holds the old file or the new one, whole."""
    temporary = path.with_name(path.name + ".tmp")
    try:
        with temporary.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save wraps a failed write in the latter
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise UserError(
            f"could not write {path} ({cause}); any earlier one is intact: free space, then retry"
        ) from error
    finally:
        temporary.unlink(missing_ok=True)


def link_atomically(source: Path, path: Path) -> None:
    """Give a file that is never changed in place a second name. It takes no more room, if the disk has hard links."""
    temporary = path.with_name(path.name + ".tmp")
    try:
        temporary.unlink(missing_ok=True)
        temporary.hardlink_to(source)
        temporary.replace(path)
        temporary.unlink(missing_ok=True)  # renaming does nothing if both were already names of one file
    except OSError:
        with source.open("rb") as original:
            write_atomically(path, lambda file: shutil.copyfileobj(original, file))


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """The system frees the lock when its owner dies, however it dies."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(folder / LOCK, timeout=0))
        except filelock.Timeout as error:
            raise UserError(
                f"{folder} is in use by another process; wait for it or stop it, or choose another --out"
            ) from error
        except (NotImplementedError, OSError) as error:  # some cluster file systems are mounted without locks
            notice(f"cannot lock {folder} ({error}); see to it that no other process writes there")
        yield


def is_empty(folder: Path, *leftovers: str) -> bool:
    """Or absent. The top of a mounted disk has a lost+found, and a folder that a Mac has shown has a .DS_Store."""
    ignored = (LOCK, "lost+found", ".DS_Store", *leftovers)
    return not folder.exists() or (folder.is_dir() and all(path.name in ignored for path in folder.iterdir()))


def as_json(value: Any) -> str:
    """Strict JSON, in which a number that is not finite is null."""
    return json.dumps(json.loads(json.dumps(value, default=str), parse_constant=lambda _: None))
