"""An interrupted data.py goes on from its last whole shard, to the shards that an unbroken one writes."""

import json
from functools import partial

import pytest

import data
from nanofuture.data import shards, splits
from nanofuture.data.tokenizer import Tokenizer
from nanofuture.flags import UserError

TEXTS = [f"document {i % 250}" + " more" * (i % 5) for i in range(300)]  # the last 50 are copies


@pytest.fixture(autouse=True)
def small_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 200)
    monkeypatch.setattr(data, "JOB", 100)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text(records(TEXTS))
    (tmp_path / "held.jsonl").write_text(records(TEXTS[100:115]))
    (tmp_path / "book.txt").write_text("\n".join(TEXTS))


def records(texts):
    return "".join(json.dumps({"text": text, "other": text.upper()}) + "\n" for text in texts)


def prepare(out, words):
    data.main(["--out", str(out), "--tokenizer", "bytes", "--workers", "1", *words.split()])
    return contents(out)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def interrupt(out, words, after):
    """Stops once `after` tokens are in training shards."""
    write = shards.ShardWriter.write

    def failing(self, tokens):
        write(self, tokens)
        if self.split == "train" and self.tokens >= after:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(shards.ShardWriter, "write", failing)
        prepare(out, words)


@pytest.mark.parametrize("words", ["a.jsonl", "book.txt", "a.jsonl --val held.jsonl", "a.jsonl --max-tokens 5000"])
def test_it_goes_on_to_the_same_shards(words, tmp_path, monkeypatch):
    unbroken = prepare(tmp_path / "unbroken", words)
    for after in (100, 1000, 1150, 4500):
        interrupt(tmp_path / "out", words, after)
    encoded, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text: encoded.append(text) or encode(self, text))
    assert prepare(tmp_path / "out", words) == unbroken
    assert 0 < len("".join(encoded)) < len("".join(TEXTS)) / 2


@pytest.mark.parametrize("val", ["", "--val held.jsonl"])
def test_a_failed_download_costs_no_earlier_one(val, tmp_path, monkeypatch):
    fetched, broken = [], set()

    def read(i):
        if i in broken:
            raise UserError("cannot download")
        fetched.append(i)
        return ([text] for text in TEXTS[30 * i : 30 * i + 30])

    monkeypatch.setattr(data, "readers", lambda *_: {f"file-{i}": partial(read, i) for i in range(10)})
    monkeypatch.setattr(splits, "PLENTY", 10)
    unbroken = prepare(tmp_path / "unbroken", f"climbmix {val}")
    broken.add(7)
    with pytest.raises(SystemExit, match="cannot download"):
        prepare(tmp_path / "out", f"climbmix {val}")
    broken.clear()
    fetched.clear()
    assert prepare(tmp_path / "out", f"climbmix {val}") == unbroken
    assert not {2, 3, 4, 5} & set(fetched)


def test_a_bad_record_can_be_mended(tmp_path):
    unbroken = prepare(tmp_path / "unbroken", "a.jsonl --val held.jsonl")
    (tmp_path / "a.jsonl").write_text(records(TEXTS[:200]) + "{broken\n")
    with pytest.raises(SystemExit, match="line 201"):
        prepare(tmp_path / "out", "a.jsonl --val held.jsonl")
    first = (tmp_path / "out/train-00000.npy").stat().st_mtime_ns
    (tmp_path / "a.jsonl").write_text(records(TEXTS))
    assert prepare(tmp_path / "out", "a.jsonl --val held.jsonl") == unbroken
    assert (tmp_path / "out/train-00000.npy").stat().st_mtime_ns == first


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("edited.jsonl", "other text"),
        ("held.jsonl", "other text"),
        ("a.jsonl --field other", "other text"),
        ("a.jsonl --val held.jsonl", "other text"),
        ("a.jsonl --max-tokens 500", "passed this --max-tokens"),
    ],
)
def test_other_sources_or_options_are_refused_and_nothing_is_lost(words, cause, tmp_path):
    (tmp_path / "edited.jsonl").write_text(records(["Document 0", *TEXTS[1:]]))
    interrupt(tmp_path / "out", "a.jsonl", 3000)
    with pytest.raises(SystemExit, match=cause):
        prepare(tmp_path / "out", words)
    assert prepare(tmp_path / "out", "a.jsonl") == prepare(tmp_path / "unbroken", "a.jsonl")


def test_another_tokenizer_or_a_lost_shard_is_refused(tmp_path):
    interrupt(tmp_path / "out", "a.jsonl", 3000)
    (tmp_path / "out/train-00001.npy").unlink()
    with pytest.raises(SystemExit, match="train-00001.npy is missing"):
        prepare(tmp_path / "out", "a.jsonl")
    marker = tmp_path / "out/UNFINISHED"
    marker.write_text(marker.read_text().replace('"bytes",', '"gpt2",'))
    with pytest.raises(SystemExit, match="with --tokenizer gpt2"):
        prepare(tmp_path / "out", "a.jsonl")
