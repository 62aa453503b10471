"""Which files a source holds, and which of them are for training and for validation."""

import errno
import os
import re
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from nanofuture.base.errors import UserError, notice

HIDDEN = ("__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini")
WORDS = {  # as the Hugging Face Hub spells them
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
CODE = (".py", ".ipynb", ".sh", ".c", ".h", ".cpp", ".go", ".rs", ".java", ".js", ".ts", ".yaml", ".yml")


class Roles(NamedTuple):
    train: list[Path]  # if `val` is empty, validation is still to be cut from these
    val: list[Path]
    unused: list[Path]


def shown(name: str) -> bool:
    return not name.startswith(".") and name not in HIDDEN


def identity(path: Path) -> Hashable:
    """The same for every name of one file. Some network drives have no inode numbers."""
    status = path.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()


def find_files(path: Path, but: Path | None = None) -> list[Path]:
    """A file, or each file below a folder once, but for the hidden ones, in the same order on every system."""
    if not path.exists():
        raise UserError(f"{path} does not exist")
    seen = {identity(folder) for folder in [*path.resolve().parents, but] if folder and folder.exists()}
    found: list[Path] = []
    waiting: list[Path] = [path]
    links: list[Path] = []  # followed last, so that a file goes by its own name
    while waiting or links:
        here = waiting.pop() if waiting else links.pop(0)
        try:
            key = identity(here)
        except OSError as error:
            if error.errno == errno.ELOOP:  # a link that leads only to itself
                continue
            if here.is_symlink():
                raise UserError(f"{here} links to {os.readlink(here)}, which is missing; mend or delete it") from error
            raise
        if key in seen:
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


def assign(sources: Sequence[Path], val_sources: Sequence[Path] = (), but: Path | None = None) -> Roles:
    """Follows `val_sources` if there are any, and else the files' own names. No file has two roles."""
    chosen = []
    for source in val_sources:
        files = find_files(source, but)
        named = _by_name({file: file.relative_to(source).parts for file in files})
        chosen += [file for file in named if named[file] == "val"] or files
        if not files:
            raise UserError(f"{source} holds no file to validate on")

    splits: dict[Path, str | None] = {}
    loose: dict[Path, tuple[str, ...]] = {}  # of sources with no split inside them, as in: data.py train.txt valid.txt
    for source in sources:
        files = find_files(source, but)
        named = _by_name({file: file.relative_to(source).parts for file in files})
        splits |= named or dict.fromkeys(files, "train")
        loose |= {} if named else dict.fromkeys(files, (source.name,))
    splits |= {file: split for file, split in _by_name(loose).items() if split}

    roles, seen = Roles([], [], []), set()
    for file, split in [*((file, "chosen") for file in chosen), *splits.items()]:
        if (key := identity(file)) in seen:
            continue
        seen.add(key)
        validates = split == "chosen" or (split == "val" and not val_sources)
        (roles.val if validates else roles.train if split == "train" else roles.unused).append(file)
    if splits and not roles.train:
        raise UserError(f"every file of {listed(sources)} is held out, so nothing is left to train on")
    return roles


def report(roles: Roles) -> None:
    if roles.val or roles.unused:
        labels = zip(("training", "validation", "left out"), roles)
        notice("; ".join(f"{label}: {listed(files)}" for label, files in labels if files))


def listed(paths: Iterable[Path | str]) -> str:
    names = [str(path) for path in paths]
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def _by_name(names: dict[Path, tuple[str, ...]]) -> dict[Path, str | None]:
    """Each file's split, from the parts of its path, or None if it has none. Empty, if the names mean no split."""
    for outermost in (0, -1):
        found: dict[Path, str | None] = {}
        for file, parts in names.items():
            said = [] if file.suffix.lower() in CODE else [split for split in map(_split_in, parts) if split]
            found[file] = said[outermost] if said else None
        if "train" in found.values() and {"val", "test"} & set(found.values()):
            named_bytes = sum(file.stat().st_size for file in found if found[file])
            if 3 * named_bytes >= sum(file.stat().st_size for file in found):  # and not two stray titles in a library
                return found
    # With no file named for training, only an unmistakable name is held out: valid.txt beside some books.
    found = dict.fromkeys(names, "train")
    for file, parts in names.items():
        stem = parts[0].lower().partition(".")[0] if parts and parts[0] == file.name else ""
        if stem in ("validation", "valid", "val", "test") and file.suffix.lower() not in CODE:
            found[file] = WORDS[stem]
    return found if "train" in found.values() and len(set(found.values())) > 1 else {}


def _split_in(name: str) -> str | None:
    """wiki.valid.tokens and validation-00000-of-00001.parquet give "val". "The Last Train.txt" gives None."""
    words = (word.partition(" ")[0] for word in re.split(r"[-._\d]", name.lower()))
    splits = {WORDS[word] for word in words if word in WORDS}
    return splits.pop() if len(splits) == 1 else None
