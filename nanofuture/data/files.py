"""Which files a source holds, and which of them are for training and for validation."""

import json
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from nanofuture import UserError
from nanofuture.base.console import listed, notice
from nanofuture.data.split_names import Names, Splits, by_name, plainly_held_out

HIDDEN = ("__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini")
T = TypeVar("T")


class Roles(NamedTuple):
    train: list[Path]  # if `val` is empty, validation is still to be cut from these
    val: list[Path]
    unused: list[Path]
    test: tuple[Path, ...] = ()  # those of `unused` that are held out by name; copies of their records must not train


def shown(name: str) -> bool:
    return not name.startswith(".") and name not in HIDDEN


def identity(path: Path) -> Hashable:
    """The same for every name of one file. Some network drives have no inode numbers."""
    status = path.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()


def is_output(folder: Path) -> bool:
    """Whether it is one of our runs, or a runs/ in which we keep runs, tables and figures."""
    if folder.name == "runs" and (any(folder.rglob("*.png")) or any(map(describes_a_run, folder.rglob("config.json")))):
        return True
    return describes_a_run(folder / "config.json")


def describes_a_run(path: Path) -> bool:
    try:
        return json.loads(path.read_bytes()).keys() >= {"format", "objective", "script", "flags"}
    except (OSError, ValueError, AttributeError):
        return False


def find_files(path: Path, but: Path | None = None) -> list[Path]:
    """A file, or each file below a folder once, in the same order on every system. Not hidden ones, nor our runs."""
    seen = {identity(folder) for folder in [*Path(os.path.realpath(path)).parents, but] if folder and folder.exists()}
    found: list[Path] = []
    waiting: list[Path] = [path]
    links: list[Path] = []  # followed last, so that a file goes by its own name
    while waiting or links:
        here = waiting.pop() if waiting else links.pop(0)
        if not here.exists():
            raise UserError(f"{here} is a broken link; mend it" if here.is_symlink() else f"{here} does not exist")
        key = identity(here)
        if key in seen or (here != path and here.is_dir() and is_output(here)):
            continue
        seen.add(key)
        if here.is_dir():
            children = sorted((child for child in here.iterdir() if shown(child.name)), key=lambda child: child.name)
            waiting += [child for child in reversed(children) if not child.is_symlink()]
            links += [child for child in children if child.is_symlink()]
        elif here.is_file():
            found.append(here)
        else:
            raise UserError(f"{here} is a pipe or a device, which cannot be read twice; save it to a file first")
    return sorted(found, key=lambda file: file.parts)


def assign(
    sources: Sequence[Path],
    val_sources: Sequence[Path] = (),
    but: Path | None = None,
    by_name: Callable[[Names], Splits] = by_name,
) -> Roles:
    """Follows `val_sources` if there are any, and else the files' own names. No file has two roles."""
    chosen = []
    for source in val_sources:
        files = find_files(source, but)
        named = by_name({file: file.relative_to(source).parts for file in files})
        chosen += [file for file in named if named[file] == "val"] or files
        if not files:
            raise UserError(f"{source} holds no file to validate on")

    splits: Splits = {}
    loose: Names = {}  # of sources with no split inside them, as in: data.py train/*.txt valid/*.txt
    for source in sources:
        files = find_files(source, but)
        named = by_name({file: file.relative_to(source).parts for file in files})
        splits |= named or dict.fromkeys(files, "train")
        loose |= {} if named else dict.fromkeys(files, Path(os.path.abspath(source)).parts)
    shared = len(os.path.commonprefix([parts[:-1] for parts in loose.values()]))
    named = by_name({file: parts[shared:] for file, parts in loose.items()})
    named = named or plainly_held_out({file: parts[-1:] for file, parts in loose.items()})
    splits |= {file: split for file, split in named.items() if split}  # the others were asked for, so they train

    roles, seen = Roles([], [], []), set()
    for file, split in [*((file, "chosen") for file in chosen), *splits.items()]:
        if (key := identity(file)) in seen:
            continue
        seen.add(key)
        validates = split == "chosen" or (split == "val" and not val_sources)
        (roles.val if validates else roles.train if split == "train" else roles.unused).append(file)
    if splits and not roles.train:
        raise UserError(f"every file of {listed(sources)} is held out, so nothing is left to train on")
    return roles._replace(test=tuple(file for file in roles.unused if splits[file]))


def each_of(files: Sequence[Path], read: Callable[[Path], Iterable[T]]) -> Iterator[T]:
    """For test files, which are read only to keep their copies out of training. One that cannot be is no obstacle."""
    for file in files:
        try:
            yield from read(file)
        except UserError as error:
            notice(f"copies of what {file} holds may train, since it cannot be read: {error}")


def report(roles: Roles) -> None:
    if roles.train and (roles.val or roles.unused):
        labels = zip(("training", "validation", "left out"), roles)
        notice("; ".join(f"{label}: {listed(files)}" for label, files in labels if files))
