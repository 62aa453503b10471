"""Texts that the releases read and split in other ways than today's code does.

To record a release's fingerprints: PYTHONPATH=ITS_CHECKOUT python tests/stored_texts.py EMPTY_FOLDER
"""

import json
import os
import sys
import sysconfig
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

BOOK = "".join(f"line {i} of a book\n" for i in range(20_000))
RECORDS = "".join(json.dumps({"text": f"record {i % 70}"}) + "\n" for i in range(300))
FILES = {
    "book.txt": BOOK,
    "copies/a.txt": BOOK,
    "copies/b.txt": BOOK,
    "long-second/a.txt": BOOK * 2,
    "long-second/b.txt": BOOK.upper(),
    "records.jsonl": RECORDS,
    "held.jsonl": RECORDS[: RECORDS.index('{"text": "record 9"')],
    "markers.txt": "".join(f"story {i}\n<|endoftext|>\n" for i in range(60)),
    "quotes.tsv": 'id\ttext\n1\t"Away, she cried\n2\tA plain row\n3\tand so it ended"\n4\tThe last row\n',
    "cells.csv": "id,text,label\n1,Good morrow, cousin,\n2,Farewell\n3,A whole row,x\n",
    "plain.csv": "id,body\n1,a\n<|endoftext|>\n2,b\n" * 9,
    **{f"titles/{name}.txt": name * 40 for name in ("Hamlet", "Train of Kings", "Test of Loyalty")},
    **{f"named/{name}.jsonl": RECORDS[: 21 * size] for name, size in {"train": 9, "dev": 3, "test": 2}.items()},
    **{f"blank/{i}.txt": "\n" * i if i < 3 else f"text {i} " * 9 for i in range(60)},
    **{
        f"lib/m{i:03}.py": f"name = 'a line that every module of this library has'\nx = {i}\n" * (i > 0)
        for i in range(120)
    },
}
CASES = [  # --data, and --val-data
    *((name, None) for name in dict.fromkeys(name.partition("/")[0] for name in FILES)),
    ("stdlib", None),
    ("stdlib", "lib/m005.py"),
    ("book.txt", "stdlib"),
    ("records.jsonl", "held.jsonl"),
    ("named", "markers.txt"),
    ("book.txt", "named"),
    ("book.txt", "titles"),
]


@contextmanager
def written(folder):
    """Works in `folder`, whose lib/ stands in for Python's library, since that differs between versions."""
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    before = Path.cwd()
    os.chdir(folder)
    try:
        with patch.object(sysconfig, "get_path", lambda _: "lib"):
            yield
    finally:
        os.chdir(before)


if __name__ == "__main__":
    from nanofuture.corpora.opening import corpus_of  # where 9b526c8 has it

    from nanofuture import Config

    with written(Path(sys.argv[1])):
        cases = [(rules, data, val) for rules in (1, 2) for data, val in CASES]
        found = {f"{r} {d} {v}": corpus_of(Config(data=d, val_data=v, data_rules=r)).fingerprint for r, d, v in cases}
    print(json.dumps({case: fingerprint["digest"] for case, fingerprint in found.items()}, indent=1))
