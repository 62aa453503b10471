"""The split that files' names declare, as in train/ and test/, or wiki.train.tokens and wiki.valid.tokens."""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from pathlib import Path

WORDS = {  # as the Hugging Face Hub spells them
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
CODE = (".py", ".ipynb", ".sh", ".c", ".h", ".cpp", ".go", ".rs", ".java", ".js", ".ts", ".yaml", ".yml")
PAGES = (".md", ".mdx", ".rst", ".html", ".tex")  # a manual may well have both training.md and evaluation.md
ABOUT = ("readme", "license", "licence", "dataset_info", "dataset_dict")  # how files about a data set begin
Names = dict[Path, tuple[str, ...]]  # the parts of each file's path that may name its split
Splits = dict[Path, str | None]  # "train", "val", "test", or None for a file outside the split


def by_name(names: Names, pages: tuple[str, ...] = PAGES) -> Splits:
    """Each file's split, by the strongest evidence that there is. Empty, if the names mean no split."""
    data = {file: parts for file, parts in names.items() if file.suffix.lower() not in CODE}
    if twins := _twins({file: parts[:-1] if file.suffix.lower() in pages else parts for file, parts in data.items()}):
        named = {file: twins.get(file) or _first_word(parts) for file, parts in data.items()}
        return dict.fromkeys(names) | named if is_substantial(named) else dict.fromkeys(names, "train") | twins
    # Names that are not alike, such as train_big and dev_small, count only if no file lacks one. Titles rarely do that.
    data = {file: parts for file, parts in data.items() if not file.name.lower().startswith(ABOUT)}
    shared = len(os.path.commonprefix(list(data.values())))
    named = {file: _first_word(parts[shared:]) for file, parts in data.items()}
    if all(named.values()) and is_split(set(named.values())):
        return dict.fromkeys(names) | named
    return plainly_held_out(names)


def is_split(splits: set[str | None]) -> bool:
    return "train" in splits and bool(splits & {"val", "test"})


def is_substantial(named: Splits) -> bool:
    """Whether the files with a split are the data set, and the rest only came with it."""
    sizes = {file: file.stat().st_size for file in named}
    return 3 * sum(sizes[file] for file in named if named[file]) >= sum(sizes.values())


def plainly_held_out(names: Names) -> Splits:
    """With no file named for training, only an unmistakable name is held out: valid.txt beside some books."""
    found: Splits = dict.fromkeys(names, "train")
    for file, parts in names.items():
        stem = parts[0].lower().partition(".")[0] if parts and parts[0] == file.name else ""
        if stem in ("validation", "valid", "val", "test") and file.suffix.lower() not in CODE:
            found[file] = WORDS[stem]
    return found if is_split(set(found.values())) else {}


def _twins(names: Names) -> Splits:
    """The files whose name, or whose folder's, differs only in the split word from that of another split."""
    said = {file: list(_patterns(parts)) for file, parts in names.items()}
    splits: dict[Hashable, set[str | None]] = defaultdict(set)
    for patterns in said.values():
        for pattern, split in patterns:
            splits[pattern].add(split)
    found: Splits = {}
    for file, patterns in said.items():
        for pattern, split in patterns:
            if is_split(splits[pattern]):
                found.setdefault(file, split)  # the outermost, so that train/test_notes.txt trains
    return found


def _patterns(parts: tuple[str, ...]) -> Iterator[tuple[Hashable, str]]:
    """For each split word in a path: what stands around it, less endings, numbers and hashes; and its split."""
    for depth, name in enumerate(part.lower() for part in parts):
        for word in re.finditer(r"[^\W\d_]+", name):
            if word[0] in WORDS:
                around = name[: word.start()], name[word.end() :].partition(".")[0]
                bare = (re.sub(r"[0-9a-f]{8,}|\d+(-of-)?|[\W_]", "", side) for side in around)
                yield (parts[:depth], *bare), WORDS[word[0]]


def _first_word(parts: tuple[str, ...]) -> str | None:
    """The split of the outermost name that has one. A space sets no word off: "Train of Kings" has none."""
    for name in parts:
        splits = {WORDS[word] for word in re.split(r"[-._\d]", name.lower()) if word in WORDS}
        if len(splits) == 1:
            return splits.pop()
    return None
