"""What trains, what validates, and what `eval` scores."""

import json
import math
import os

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from methods import refusal, train
from test_data import DOCUMENTS, expected, json_lines, parquet, quick, tokens

import data
import nanofuture as nf
from nanofuture.data import splits, tokenizer
from nanofuture.data.opening import open_corpus
from nanofuture.training.settings import corpus_of
from ntp import NTP


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def prepared(out, *words):
    data.main([*map(str, words), "--out", str(out), "--tokenizer", "bytes"])
    return tokens(out)


def letters(found):
    """Of each split, the letters in it. Each file below repeats one."""
    return ["".join(sorted(map(chr, set(split) - {256}))) for split in found]


@quick
@given(sizes=st.lists(st.integers(0, 30) | st.integers(1000, 400_000), min_size=1, max_size=120))
@example(sizes=[216, 30_000])
@example(sizes=[30_000, 216])
@example(sizes=[10, 100_000, *[10] * 49] * 20)
@example(sizes=[2_000_000, *[10] * 200])
def test_whatever_the_sizes_and_order_most_text_trains_and_some_validates(sizes):
    def documents():
        return (tokenizer.pieces([chr(256 + i) * size]) for i, size in enumerate([*sizes, 100]))

    pieces = list(splits.split_documents(documents, splits.HeldOut()))
    assert "".join(piece.text for piece in pieces) == "".join("".join(document) for document in documents())
    held, total = sum(len(piece.text) for piece in pieces if piece.split == "val"), sum(sizes) + 100
    assert min(total / 100, 10_000) <= held <= total / 4


@pytest.mark.parametrize("book", ["a book.txt", "book.txt"])
def test_a_readme_and_a_book(book, tmp_path):
    folder = write(tmp_path / "text", {"about.md": b"r" * 200, book: b"b" * 29_800})
    training, validation = ([i for i in split if i != 256] for split in tokens(folder))
    assert (len(training), len(validation)) == (27_000, 3_000) and prepared(tmp_path / "out", folder) == tokens(folder)


@pytest.mark.parametrize(
    "names",
    [
        "train.txt valid.txt test.txt",
        "wiki.train.tokens wiki.valid.tokens wiki.test.tokens",
        "TinyStories-Train.txt TinyStories-Val.txt TinyStories-Test.txt",
        "data/train-00000-of-00001.txt data/validation-00000-of-00001.txt data/test-00000-of-00001.txt",
        "train/test_notes.txt dev/1.txt test/train.txt",
        "training_data/train.txt training_data/valid.txt training_data/test.txt",
        "train-0-of-4-2d5a1467fff1081b.txt validation-0-of-1-869c898b519ad725.txt test_hard.txt",
        "training_data/train_big.txt training_data/dev_small.txt training_data/test_set.txt",
    ],
)
def test_a_folders_own_split_is_honoured(names, tmp_path, capsys):
    files = dict(zip(names.split(), [b"t" * 300, b"v" * 400, b"x" * 200])) | {"README.md": b"r" * 50}
    folder = write(tmp_path / "text", files)
    assert prepared(tmp_path / "out", folder) == tokens(folder) == [[*b"t" * 300], [*b"v" * 400]]
    training, validation, test = (folder / name for name in names.split())
    assert f"training: {training}; validation: {validation}; left out: " in (said := capsys.readouterr().err)
    assert str(test) in said


@pytest.mark.parametrize(
    ("files", "found"),
    [
        ({"train.txt": b"t" * 90, "test.txt": b"x" * 90}, ["t", "t"]),
        ({"a.txt": b"a" * 90, "b.txt": b"b" * 90, "valid.txt": b"v" * 9}, ["ab", "v"]),
        ({"test.txt": b"x" * 90}, ["x", "x"]),
        ({"model.py": b"m" * 90, "test.py": b"x" * 90, "train.py": b"t" * 90}, ["mtx", "x"]),
        ({"a.txt": b"a" * 90, "Test of Loyalty.txt": b"x" * 90, "Train of Kings.txt": b"t" * 90}, ["atx", "t"]),
        ({"a.txt": b"a" * 90, "test-of-loyalty.txt": b"x" * 90, "train-of-kings.txt": b"t" * 90}, ["atx", "x"]),
        ({"Test of Loyalty.txt": b"x" * 90, "Train of Kings.txt": b"t" * 90}, ["tx", "tx"]),
        ({"Train set.txt": b"t" * 90, "Dev set.txt": b"v" * 90, "Test set.txt": b"x" * 90}, ["t", "v"]),
        ({"a.txt": b"a" * 900, "w.train": b"t" * 9, "w.dev": b"v" * 9, "w.test": b"x" * 9}, ["at", "v"]),
        ({"train.md": b"t" * 90, "dev.md": b"v" * 90, "README.md": b"r" * 9}, ["t", "v"]),
        ({"train/a.md": b"t" * 90, "dev/a.md": b"v" * 90, "notes.txt": b"n" * 9}, ["t", "v"]),
        ({"a.txt": b"a" * 90, "acid_test.txt": b"x" * 9, "night_train.txt": b"t" * 9}, ["at", "x"]),
    ],
)
def test_which_names_mean_a_split(files, found, tmp_path):
    assert letters(tokens(write(tmp_path, files))) == found


@pytest.mark.parametrize("names", ["data.md evaluation.md training.md", "dev.rst eval.rst index.rst train.rst"])
def test_a_manuals_pages_all_count_whatever_they_are_about(names, tmp_path):
    folder = write(tmp_path / "docs", {name: name.encode() * 40 for name in names.split()})
    for found in (tokens(folder), prepared(tmp_path / "out", *sorted(folder.iterdir()))):
        assert all(name.encode() in bytes(i for i in found[0] if i != 256) for name in names.split())
    stored = corpus_of(nf.Config(data=str(folder), data_rules=4))
    assert "eval" not in stored.tokenizer.decode(stored.train.read(0, 9999))  # a stored run keeps its split


def test_a_file_that_a_pattern_also_names_may_validate(tmp_path):
    files = sorted(write(tmp_path, {"a.txt": b"a" * 90, "b.txt": b"b" * 90}).iterdir())
    assert letters(prepared(tmp_path / "out", *files, "--val", files[1])) == ["a", "b"]


def test_files_named_one_by_one_keep_their_split_too(tmp_path):
    files = {
        "test.parquet": parquet(["xx"] * 9),
        "train.jsonl": json_lines(["tt"] * 9),
        "valid.txt": b"vv",
        "more.txt": b"mm",
    }
    write(tmp_path, files)
    assert letters(prepared(tmp_path / "out", *(tmp_path / name for name in files))) == ["mt", "v"]


@pytest.mark.parametrize("pattern", ["*/*.jsonl", "*"])
def test_files_named_one_by_one_keep_their_folders_split(pattern, tmp_path):
    parts = {"train": "tt", "validation": "vv", "test": "xx"}
    folder = write(tmp_path / "dev", {f"{name}/part-0.jsonl": json_lines([text] * 9) for name, text in parts.items()})
    found = prepared(tmp_path / "out", *sorted(folder.glob(pattern)))
    assert found == tokens(folder) and letters(found) == ["t", "v"]


def documents_in(ids):
    return "".join(map(chr, ids)).split(chr(256))[:-1]


@pytest.mark.parametrize("way", ["--val", "names", "shards", "by document"])
def test_a_document_that_validates_does_not_train(way, tmp_path, capsys):
    texts = [f"document {i}" for i in range(100, 220)]
    held, copies = (texts[1::50], 6) if way == "by document" else (texts[20:40], 60)
    files = {
        "train.jsonl": json_lines([*texts, *texts, *(text + "\n" for text in texts)]),
        "val.jsonl": json_lines(held),
    }
    folder = write(tmp_path / "text", files)
    source = folder if way == "names" else folder / "train.jsonl"
    val = ["--val", folder / "val.jsonl"] if way in ("--val", "shards") else []
    training, validation = prepared(tmp_path / "out", source, *val)
    assert documents_in(validation) == held
    assert [text.strip() for text in documents_in(training)] == [text for text in texts if text not in held] * 3
    corpus = open_corpus(source, None, tmp_path / "out" if way == "shards" else val[1] if val else None)
    assert corpus.fingerprint == open_corpus(tmp_path / "out").fingerprint
    assert capsys.readouterr().err.count(f"repeat held-out text: {copies}\n") == 2


def test_a_second_copy_of_a_book_does_not_train_on_its_passages(tmp_path):
    book = " ".join(map(str, range(60_000))).encode()  # several pieces long
    folder = write(tmp_path / "text", {"a.txt": book, "a (copy).txt": book})
    assert tokens(folder) == prepared(tmp_path / "out", folder) == tokens(folder / "a.txt")


def test_our_own_runs_are_not_data(tmp_path, monkeypatch):
    monkeypatch.chdir(
        write(tmp_path, {"a.jsonl": json_lines(DOCUMENTS[:-1]), "z/runs/diary.txt": DOCUMENTS[-1].encode()})
    )
    write(tmp_path, {"runs/bench/memory.png": b"\0\0\0"})
    train(NTP, ".", "runs/first", stop_at=1)
    train(NTP, ".", "elsewhere")
    write(tmp_path, {"runs/reproduce/text.md": b"| a table |"})
    nf.train(NTP, out="runs/first", resume=True)
    (tmp_path / "runs/bench/memory.png").unlink()
    assert tokens(".") == prepared(tmp_path / "out", ".") == expected()


def test_validation_data_of_your_choice(tmp_path, text):
    folder = write(tmp_path / "text", {"a.txt": b"a" * 90, "b.txt": b"b" * 90, "valid.txt": b"v" * 90})
    other = write(tmp_path / "other", {"train.txt": b"t" * 90, "valid.txt": b"w" * 90})
    prepared(tmp_path / "shards", other)

    def opened(*where):
        corpus = open_corpus(where[0], None, where[1])
        return letters(stream.read(0, len(stream)).tolist() for stream in (corpus.train, corpus.val))

    for i, (val, found) in enumerate(
        [(other / "train.txt", ["ab", "t"]), (other, ["ab", "w"]), (folder / "b.txt", ["a", "b"])]
    ):
        assert opened(folder, val) == letters(prepared(tmp_path / str(i), folder, "--val", val)) == found
    assert opened(folder, tmp_path / "shards") == ["ab", "w"] and opened(tmp_path / "shards", folder / "a.txt") == [
        "t",
        "a",
    ]
    assert "nothing is left to train on" in refusal(NTP, "--data", folder / "a.txt", "--val-data", folder / "a.txt")
    assert "leave --val-data out" in refusal(NTP, "--data", "star-2-4", "--val-data", folder)

    train(NTP, text, tmp_path / "run", val_data=folder / "a.txt", stop_at=2)
    assert "digest" in refusal(NTP, "--resume", "--out", tmp_path / "run", "--val-data", folder / "b.txt")
    nf.train(NTP, out=tmp_path / "run", resume=True, val_data=(folder / "a.txt").rename(tmp_path / "moved.txt"))


@pytest.mark.parametrize("shape", ["records", "one file", "two files"])
def test_validation_does_not_depend_on_max_tokens(shape, tmp_path, monkeypatch):
    monkeypatch.setattr(data, "JOB", 100)
    book = " ".join(map(str, range(3000))).encode()
    files = {
        "records": {"a.jsonl": json_lines()},
        "one file": {"a.txt": book},
        "two files": {"a.txt": book, "b.txt": book[::-1]},
    }
    folder = write(tmp_path / "text", files[shape])
    training, validation = prepared(tmp_path / "all", folder)
    for cap in (2, 100, 3000):
        assert prepared(tmp_path / str(cap), folder, "--max-tokens", cap) == [training[:cap], validation]


def test_each_file_counts_once_however_it_is_linked(tmp_path):
    folder = write(tmp_path / "text", {"m/a.jsonl": json_lines(), "../outside.txt": b"not asked for"})
    for name, target in {"again": "m", "b.jsonl": "m/a.jsonl", "m/up": "..", "parent": ".."}.items():
        (folder / name).symlink_to(target)
    os.link(folder / "m/a.jsonl", folder / "z.jsonl")
    assert tokens(folder) == prepared(tmp_path / "out", folder, folder / "b.jsonl") == expected()
    for target in ("nowhere", "lost"):
        (folder / "lost").symlink_to(target)
        with pytest.raises(nf.UserError, match="lost is a broken link"):
            tokens(folder)
        (folder / "lost").unlink()


def test_eval_scores_all_of_new_data_and_only_the_held_out_part_of_the_runs_own(tmp_path, capsys):
    book, new = (" ".join(map(str, range(start, start + 200))).encode() for start in (100, 500))
    write(tmp_path, {"text/book.txt": book, "copy.txt": book, "new.txt": new, "mixed/new.txt": new})
    (tmp_path / "mixed/old.txt").symlink_to(tmp_path / "text/book.txt")
    model = train(NTP, tmp_path / "text", tmp_path / "run")
    train(NTP, tmp_path / "new.txt", tmp_path / "tuned", init_from=tmp_path / "run")
    write(tmp_path, {"parts/train.txt": new[:700], "parts/val.txt": new[700:]})
    prepared(tmp_path / "shards", tmp_path / "parts")

    def scores(name, *more, run="run"):
        capsys.readouterr()
        nf.main(NTP, ["eval", str(tmp_path / run), "--json", "--data", str(tmp_path / name), *more])
        printed = capsys.readouterr()
        return json.loads(printed.out) | {"said": printed.err}

    ids = torch.tensor([*new])
    rows = [ids[start : start + 17] for start in range(0, len(ids) - 1, 16)]
    nats = sum(F.cross_entropy(model.lm(row[None, :-1])[0], row[1:], reduction="sum").item() for row in rows)
    for name in ("new.txt", "shards"):
        found = scores(name)
        assert (found["scored_tokens"], found["val_bpb"]) == (798, pytest.approx(nats / 798 / math.log(2)))
        assert "not held out" not in found["said"]
    for found in (
        scores("text"),
        scores("copy.txt"),
        scores("copy.txt", run="tuned"),
        scores("new.txt", "--split", "val"),
    ):
        assert found["scored_tokens"] == 75  # the 19 numbers in the middle
    assert scores("text", "--split", "all")["scored_tokens"] == 798
    assert f"trained on {tmp_path / 'mixed/old.txt'}, so the score is not held out" in scores("mixed")["said"]
