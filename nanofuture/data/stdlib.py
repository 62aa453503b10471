"""The built-in corpus: the running Python's own library."""

import sysconfig
import tokenize
from collections import Counter
from pathlib import Path

from nanofuture.data.splits import VAL_EVERY

LONG_LINE = 40  # characters; shorter lines recur by chance


def modules() -> list[str]:
    """The source of each, less tests, generated tables and empty files."""
    root, texts = Path(sysconfig.get_path("stdlib")), []
    skipped = ("site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data")
    for top in sorted(root.iterdir()):
        if top.name in skipped or top.name.startswith(("config-", "_sysconfigdata")):
            continue
        for path in sorted(top.rglob("*.py")) if top.is_dir() else [top]:
            if path.suffix == ".py" and path.parent.name not in skipped and "tests" not in path.relative_to(root).parts:
                with tokenize.open(path) as file:
                    texts.append(file.read())
    return [text for text in texts if text]


def held_out(texts: list[str]) -> list[int]:
    """Every 50th, unless a tenth of its long lines are in one other module. Which those are depends on the Python."""
    candidates = range(1, len(texts), VAL_EVERY)
    lines = {i: {line for line in texts[i].split("\n") if len(line.strip()) >= LONG_LINE} for i in candidates}
    watched = set().union(*lines.values())
    shared: Counter[int] = Counter()
    for other, text in enumerate(texts):
        found = watched.intersection(text.split("\n"))
        shared |= Counter({i: len(lines[i] & found) for i in candidates if i != other})  # keeps the larger count
    return [i for i in candidates if shared[i] <= len(lines[i]) / 10]
