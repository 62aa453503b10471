import bz2
import csv
import gzip
import hashlib
import http.server
import io
import json
import lzma
import os
import pickle
import sys
import threading
import urllib.parse

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st
from methods import refusal, run, train

import data
import nanofuture as nf
from nanofuture.data import opening, shards, sources, splits, tokenizer
from nanofuture.data.corpus import shuffled
from nanofuture.data.opening import open_corpus
from ntp import NTP

DOCUMENTS = [f"document {i}: naïve 日本語\n<|endoftext|> line two" + " more" * (i % 7) for i in range(120)]
CHAT = [{"role": "user", "content": "Hello"}]
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def json_lines(documents=DOCUMENTS, field="text"):
    return "".join(json.dumps({"id": 1, field: text}, ensure_ascii=False) + "\n" for text in documents).encode()


def parquet(documents=DOCUMENTS, field="text"):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({field: documents}), buffer, row_group_size=50)
    return buffer.getvalue()


def table(documents=DOCUMENTS, field="text", **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows(
        [("id", field, "more"), *((i, text, 'a,"b;') for i, text in enumerate(documents))]
    )
    return buffer.getvalue().encode()


def zstd(content):
    """In two frames, as parallel compressors write it."""
    return b"".join(pyarrow.compress(part, "zstd", asbytes=True) for part in (content[:999], content[999:]))


def tokens(folder, name=None):
    found = open_corpus(str(folder), name)
    return [stream.read(0, len(stream)).tolist() for stream in (found.train, found.val)]


def expected(encode=lambda text: list(text.encode()), eot=256):
    return [
        [i for n, text in enumerate(DOCUMENTS) if (n % 50 == 1) == val for i in [*encode(text), eot]] for val in (0, 1)
    ]


def prepare(tmp_path, name, content, *flags):
    (tmp_path / name).write_bytes(content)
    data.main([str(tmp_path / name), "--out", str(tmp_path / "out"), "--tokenizer", "bytes", *flags])
    return tokens(tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json_lines()),
        ("A.JSONL", b"\xef\xbb\xbf" + json_lines().replace(b"\n", b"\r\n \r\n").rstrip()),
        ("a.json.gz", gzip.compress(json_lines(["", *DOCUMENTS]))),
        ("a.parquet", parquet()),
        ("a.jl", json_lines()),
        ("a.jsonl.zst", zstd(json_lines())),
        ("a.jsonl.bz2", bz2.compress(json_lines())),
        ("a.csv.xz", lzma.compress(table())),
        ("array.json", json.dumps([{"text": text} for text in DOCUMENTS]).encode()),
        ("indented.json", b"\xef\xbb\xbf\n" + json.dumps([{"text": text} for text in DOCUMENTS], indent=1).encode()),
        ("strings.json", json.dumps(DOCUMENTS, indent=1).encode()),
        ("a.csv", table()),
        ("a.tsv", table(delimiter="\t")),
        ("excel.CSV", b"\xef\xbb\xbfA title;;\r\n\r\n" + table(field=" Text", delimiter=";") + b";;\r\n"),
        ("typed.csv", ("id, text\n" + "".join(f'1, "{text}"\n' for text in DOCUMENTS)).encode()),
        ("windows.csv", table(lineterminator="\n").replace(b"\n", b"\r\n")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_format_gives_the_same_tokens(name, content, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 1000)
    monkeypatch.setattr(data, "JOB", 300)
    assert prepare(tmp_path, name, content, "--workers", "3") == tokens(tmp_path / name) == expected()
    meta = json.loads((tmp_path / "out/meta.json").read_text())
    assert (meta["format"], meta["tokenizer"], meta["dtype"]) == (1, "bytes", "uint16")
    assert (meta["val"]["tokens"], meta["val"]["bytes"]) == (len(expected()[1]), len(expected()[1]) - 3)
    assert (
        np.concatenate([np.load(tmp_path / "out" / name) for name in meta["train"]["shards"]]).tolist() == expected()[0]
    )


def test_a_folder_as_windows_saves_it(tmp_path):
    for i, text in enumerate(DOCUMENTS):
        (tmp_path / f"{i:03}.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "000a-empty.txt").touch()
    (tmp_path / ".DS_Store").write_bytes(b"\0\xff")
    assert tokens(tmp_path) == expected()
    data.main([str(tmp_path), "--out", str(tmp_path / "out"), "--tokenizer", "bytes"])
    assert tokens(tmp_path / "out") == expected()


def test_a_single_file_validates_on_whole_lines_from_all_through_it(tmp_path):
    lines = [b"line %014d\n" % i for i in range(20_000)]
    found = prepare(tmp_path, "a.txt", b"".join(lines))
    held = [451 <= i % 1000 <= 550 for i in range(len(lines))]  # the middle tenth of each twentieth
    assert found == tokens(tmp_path / "a.txt")
    assert [*map(bytes, found)] == [b"".join(line for line, h in zip(lines, held) if h == val) for val in (0, 1)]


@pytest.mark.parametrize("block", [7, 40, 2**17])
def test_a_marker_line_ends_a_document(block, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "PIECE", block + 16)
    stories = [f"{text} <|endoftext|>\n" for text in DOCUMENTS]
    content = "<|endoftext|>\n" + "<|endoftext|> \n".join(stories) + "<|endoftext|>\n\n<|endoftext|>"
    found = prepare(tmp_path, "a.txt", ("\ufeff" + content.replace("\n", "\r\n")).encode())
    assert found == tokens(tmp_path / "a.txt") == expected(lambda text: [*f"{text} <|endoftext|>\n".encode()])


def test_a_marker_line_in_a_record_stays_text(tmp_path):
    found = prepare(tmp_path, "a.jsonl", json_lines([f"{text}\n<|endoftext|>\n" for text in DOCUMENTS]))
    assert found == expected(lambda text: [*f"{text}\n<|endoftext|>\n".encode()])


def test_half_an_emoji_is_a_replacement_character(tmp_path):
    content = "".join(json.dumps({"text": f"\ude42{text}🙂\ud83d"}) + "\n" for text in DOCUMENTS).encode()
    found = prepare(tmp_path, "a.jsonl", content)
    assert found == tokens(tmp_path / "a.jsonl") == expected(lambda text: [*f"\ufffd{text}🙂\ufffd".encode()])


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_repeated_field_joins_in_the_order_typed(name, tmp_path):
    records = [{"answer": "yes", "question": text} for text in DOCUMENTS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), buffer := io.BytesIO())
    content = {
        "a.jsonl": "\n".join(map(json.dumps, records)).encode(),
        "a.csv": ("answer,question\n" + "".join(f'yes,"{text}"\n' for text in DOCUMENTS)).encode(),
        "a.parquet": buffer.getvalue(),
    }[name]
    with pytest.raises(SystemExit, match="(no field |needs the columns .)'reply'"):
        prepare(tmp_path, name, content, "--field", "reply", "--field", "answer")
    found = prepare(tmp_path, name, content, "--field", "question", "--field", "answer")
    assert found == expected(lambda text: [*f"{text}\nyes".encode()])


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("text", ["Hail,\nfriend, well met", "News:\n1,000 people came", "if x:\n\tf(a,b)", "a\n\nb"])
def test_a_cell_of_several_lines_is_not_taken_for_merged_rows(text, delimiter, tmp_path):
    for row in ("7{}{}", "{1}{0}7"):
        lines = [row.format(delimiter, cell) for cell in ("text", f'"{text}"')]
        (tmp_path / "a.csv").write_text("\n".join(lines))
        assert ["".join(document) for document in sources.read_documents([tmp_path / "a.csv"])] == [text]


@pytest.mark.parametrize("name", ["gpt2", "cl100k_base"])
def test_tiktoken_ids_survive_and_end_of_text_stays_text(name, tmp_path, reference_data):
    encoding = tiktoken.get_encoding(name)
    found = prepare(tmp_path, "a.jsonl", json_lines(), "--tokenizer", name)
    assert found == expected(encoding.encode_ordinary, encoding.eot_token)
    model = train(NTP, tmp_path / "out", tmp_path / "run", steps=1)
    assert model.cfg.vocab_size == {"gpt2": 50304, "cl100k_base": 100_352}[name]
    line = json.loads((tmp_path / "run/log.jsonl").read_text().splitlines()[-1])
    size = sum(len(encoding.decode_single_token_bytes(i)) if i != encoding.eot_token else 1 for i in found[1][1:])
    assert line["val_bpb"] == pytest.approx(line["val_loss"] * (len(found[1]) - 1) / size / np.log(2))


@pytest.mark.parametrize("name", ["gpt2", "cl100k_base"])
@pytest.mark.parametrize(
    "text", [" " * 10**6 + "x", "\n" * 10**6, "é" * 300_000], ids=["spaces", "newlines", "letters"]
)
def test_long_runs_tokenise_and_decode_back(name, text, reference_data):
    codec = nf.Tokenizer(name)
    assert codec.decode(codec.encode(text)) == text


@pytest.mark.parametrize("name", ["gpt2", "cl100k_base"])
@quick
@given(words=st.lists(st.text("ab1'.é日\n\t ", max_size=8), max_size=30))
def test_pieces_tokenise_as_the_whole(name, reference_data, words):
    text = "x ".join(words)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizer, "PIECE", 16)
        assert nf.Tokenizer(name).encode(text).tolist() == tiktoken.get_encoding(name).encode_ordinary(text)


def test_gaps_and_split_characters(reference_data):
    codec = nf.Tokenizer("cl100k_base")
    assert codec.unusable(100_352) == [100_256, *range(100_258, 100_352)]
    assert codec.decode([100_256, 100_300, *codec.encode("🙂鬱")]) == "🙂鬱"
    assert list(nf.Tokenizer("bytes").stream("a🙂".encode())) == ["a", "", "", "", "🙂", ""]


def test_tiktoken_offline(monkeypatch):
    def offline(name):
        raise ConnectionError

    monkeypatch.setattr(tiktoken, "get_encoding", offline)
    assert "TIKTOKEN_CACHE_DIR" in (message := refusal(NTP, "--tokenizer", "gpt2")) and "bytes" in message


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"", "no text"),
        ("a.txt", b"Hi.", "too short"),
        ("a.txt", "café au lait".encode("cp1252"), "a.txt is not UTF-8"),
        ("a.txt", "hello there".encode("utf-16"), "--encoding cp1252 or utf-16"),
        ("a.txt.gz", gzip.compress("日本語の文章".encode("utf-16")), "--encoding cp1252 or utf-16"),
        ("a.jsonl", "\n{}".encode("utf-16"), "--encoding cp1252 or utf-16"),
        ("a.txt", "hello there".encode("utf-16-le"), "--encoding cp1252 or utf-16"),
        ("a.txt", "hello there".encode("utf-16-be"), "--encoding cp1252 or utf-16"),
        ("a.txt", "hello there".encode("utf-32"), "--encoding cp1252 or utf-16"),
        ("a.txt", "a padded line of a café's menu\0\n".encode(), "has NUL bytes"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "a.png is not UTF-8"),
        (
            "a.txt.zst",
            b"\x28\xb5\x2f\xfd\x00\xa0\x11\x00\x00hi",
            "unpack it first",
        ),  # one raw block, in a window of 1 GiB
        ("a.csv", b"id,text,label\n1,Good morrow, cousin,\n2,Farewell,x\n", "line 2 has 4 cells"),
        ("a.csv", b"id,text,label\n1,Good morrow\ncousin,x\n", "line 2 has 2 cells"),
        ("a.tsv", b'id\ttext\n1\t"Away\n2\tA row\n3\tended"\n4\tLast\n', "line 2 opens a quote"),
        ("a.csv", b'id,text\n0,"a\nb"\n1,"Away\n2,ended"\n', "line 4 opens a quote"),
        ("a.csv", b'text;label\n"Away;pos\nA row;neg\nended";pos\n', "line 2 opens a quote"),
        ("a.jsonl", b'{"text": "a"}\n\n{"body": "b"}\n', "a.jsonl, line 3: it has no field 'text', only ['body']"),
        ("a.jsonl", b'{"text": null}\n', "line 1: it has None"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xe9"}\n', "line 2 is not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"te', "line 2 is not JSON"),
        ("a.json", b'[{"text": "a"},\n{"body": "b"}]', "a.json, item 2: it has no field"),
        ("a.json", b'[{"text": "a"},\n{"te', "as a whole"),
        ("a.json", json.dumps(DOCUMENTS, indent=1).encode(), "limit for one record or JSON array"),
        ("a.jsonl", b'["a", "b"]\n["c", "d"]\n', "line 2: it is ['c', 'd']"),
        ("a.jsonl", json_lines([CHAT], "conversation"), 'or "messages" for chats'),
        ("a.jsonl", json_lines([CHAT]), "in 'text', not text"),
        ("a.json", json.dumps(CHAT).encode(), 'or "messages" for chats'),
        ("a.parquet", parquet([CHAT], "conversation"), 'or "messages" for chats'),
        ("a.csv", b"id,text\n1,fine\n2,one, two\n", "line 3 has 3 cells, but the header has 2"),
        ("a.csv", b'id,text\n1,"never closed\n2,b\n', "line 2 is no row"),
        ("a.csv", "text\ncafé".encode("cp1252"), "line 2 is not UTF-8 text; name its encoding, as in --encoding"),
        ("a.jsonl.zst", zstd(json_lines())[:-20], "fetch it again"),
        ("a.txt.xz", b"not compressed at all", "fetch it again"),
        ("a.jsonl", json_lines(["a" * 2000]), "limit for one record"),
        ("a.jsonl.gz", gzip.compress(json_lines())[:-20], "fetch it again"),
        ("a.parquet", parquet()[:-20], "cannot be read as Parquet"),
        ("a.parquet", parquet(field="body"), "no field 'text', only ['body']"),
        ("a.parquet", parquet(["a", None]), "row 2: it has None"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_cause(name, content, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_RECORD", 1000)
    with pytest.raises(SystemExit) as caught:
        prepare(tmp_path, name, content)
    assert cause in caught.value.code and cause in refusal(NTP, "--data", tmp_path / name)
    if (tmp_path / "out").exists():  # a fault in the first record is found before it is made
        assert "did not finish" in refusal(NTP, "--data", tmp_path / "out")
    assert prepare(tmp_path, "good.jsonl", json_lines(field="body"), "--field", "body") == expected()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
@pytest.mark.parametrize(
    ("name", "write"), [("a.txt", lambda texts: "".join(texts).encode()), ("a.jsonl", json_lines), ("a.csv", table)]
)
def test_an_encoding_gives_the_tokens_of_its_utf8_twin(name, write, encoding, tmp_path):
    content = write([f"“café” number {i} costs 3 €\n" for i in range(60)])
    (tmp_path / f"twin-{name}").write_bytes(content)
    found = prepare(tmp_path, name, content.decode().encode(encoding), "--encoding", encoding)
    assert found == tokens(tmp_path / f"twin-{name}")
    assert open_corpus(tmp_path / name, encoding=encoding).fingerprint == open_corpus(tmp_path / "out").fingerprint
    assert "no text encoding" in refusal(NTP, "--data", tmp_path / name, "--encoding", "base64")


@pytest.mark.parametrize(
    ("name", "content", "flags", "said"),
    [
        ("a.csv", b"id,kind\n" + b"1,text\n" * 9, [], 'a table needs a column "text"'),
        ("a.jsonl.txt", json_lines(), ["--field", "text"], "read as plain text"),
        ("a.jsonl.txt", json_lines(), [], "read as plain text"),
    ],
    ids=["table", "--field", "two endings"],
)
def test_what_stays_plain_text_gets_one_notice(name, content, flags, said, tmp_path, capsys):
    assert sorted(sum(prepare(tmp_path, name, content, *flags), [])) == sorted(content)
    assert capsys.readouterr().err.count(said) == 1


def test_a_typed_field_picks_a_column_or_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="needs the columns .'review'., but its first line is 'id,body,more'"):
        prepare(tmp_path, "a.csv", table(field="body"), "--field", "review")
    assert prepare(tmp_path, "a.csv", table(field="body"), "--field", "body") == expected()


def test_a_name_cannot_drive_the_terminal(tmp_path):
    (tmp_path / "\033[2J.txt").write_bytes(b"\xe9")
    assert r"\x1b[2J.txt" in refusal(NTP, "--data", tmp_path)


def test_short_text(tmp_path):
    (tmp_path / "a.txt").write_text("One sentence is all that this file has in it.")
    assert "too few for --seq-len 128" in refusal(NTP, "--data", tmp_path / "a.txt")
    train(NTP, tmp_path / "a.txt", tmp_path / "run")  # validation is shorter than the context
    assert 7 < json.loads((tmp_path / "run/log.jsonl").read_text().splitlines()[-1])["val_bpb"] < 12


def test_too_much_text_to_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "MAX_TEXT", 1000)
    for name, content in [("a.txt", b"a" * 1001), ("b.txt.gz", gzip.compress(b"a" * 1001))]:
        (tmp_path / name).write_bytes(content)
        assert "run data.py" in refusal(NTP, "--data", tmp_path / name)


def test_caps_and_an_existing_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "MAX_VAL", 10)
    monkeypatch.setattr(splits, "PLENTY", 10)
    found = prepare(tmp_path, "a.jsonl", json_lines(), "--max-tokens", "5e3")
    assert found == [
        [i for text in [DOCUMENTS[0], *DOCUMENTS[2:]] for i in [*text.encode(), 256]][:5000],
        [*DOCUMENTS[1].encode(), 256],
    ]
    with pytest.raises(SystemExit, match="not empty"):
        prepare(tmp_path, "a.jsonl", json_lines())
    assert tokens(tmp_path / "out") == found


def test_shards_take_no_other_tokenizer(tmp_path, reference_data):
    prepare(tmp_path, "a.jsonl", json_lines(), "--tokenizer", "gpt2")
    assert tokens(tmp_path / "out", "gpt2") == tokens(tmp_path / "out")
    for other in ("bytes", "cl100k_base"):
        with pytest.raises(nf.UserError, match="tokenised with gpt2"):
            tokens(tmp_path / "out", other)


def test_damaged_shards(tmp_path):
    prepare(tmp_path, "a.jsonl", json_lines())
    shard, meta = tmp_path / "out/train-00000.npy", tmp_path / "out/meta.json"
    whole = shard.read_bytes()
    for content, cause in [
        (whole[:-2], "truncated"),
        (whole[:9], "truncated"),
        (b"", "truncated"),
        (whole[:-2] + b"\1\2", "id 513"),
    ]:
        shard.write_bytes(content)
        assert cause in (message := refusal(NTP, "--data", shard.parent)) and shard.name in message
    meta.write_text(meta.read_text().replace('"format": 1', '"format": 2'))
    assert "upgrade" in refusal(NTP, "--data", shard.parent)
    meta.unlink()
    assert "meta.json is missing" in refusal(NTP, "--data", shard.parent)


@pytest.mark.parametrize("change", ["overwritten", "swapped, with its time kept", "shortened", "deleted"])
def test_shards_that_change_under_a_run_stop_it(change, tmp_path):
    prepare(tmp_path, "a.jsonl", json_lines())
    corpus, cfg, shard = open_corpus(tmp_path / "out"), nf.Config(seq_len=16), tmp_path / "out/train-00000.npy"
    corpus.batch(cfg, 0)
    ids, then = np.load(shard), shard.stat().st_mtime_ns
    if change == "deleted":
        shard.unlink()
    elif change == "overwritten":
        np.save(shard, np.append(ids[:-1], ids[:1]))
        os.utime(shard, ns=(then, then + 10**9))  # the clock may not have ticked yet
    else:
        np.save(tmp_path / "new.npy", ids[:99] if change == "shortened" else ids[::-1])
        os.utime((tmp_path / "new.npy").replace(shard), ns=(then, then))
    with pytest.raises(nf.UserError, match="train-00000.npy has .* since it was opened"):
        corpus.batch(cfg, 1)


def test_a_stray_array_does_not_make_text_into_shards(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(json_lines())
    np.save(tmp_path / "embeddings-00001.npy", np.ones(9))
    assert "embeddings-00001.npy is not UTF-8 text" in refusal(NTP, "--data", tmp_path)


@pytest.mark.parametrize("error", [MemoryError(), pyarrow.ArrowMemoryError("malloc of size 9 failed")])
def test_a_preparation_out_of_memory_names_its_own_flags(error, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(pyarrow.parquet, "ParquetFile", fail)
    with pytest.raises(SystemExit, match="out of memory; lower --workers"):
        prepare(tmp_path, "a.parquet", parquet())


def llmc(ids, magic=20240520, version=1):
    return np.array([magic, version, len(ids)] + [0] * 253, "<i4").tobytes() + ids.tobytes()


def npy(ids):
    np.save(buffer := io.BytesIO(), ids)
    return buffer.getvalue()


IDS = np.arange(50_000, 50_257, dtype=np.uint16)


@pytest.mark.parametrize(
    "files",
    [
        {"train.bin": IDS[:200].tobytes(), "val.bin": IDS[200:].tobytes(), "prepare.py": b""},
        {
            "fineweb_train_000001.bin": llmc(IDS[:90]),
            "fineweb_train_000002.bin": llmc(IDS[90:200]),
            "fineweb_val_000000.bin": llmc(IDS[200:]),
        },
        {"edufineweb_train_000001.npy": npy(IDS[:200]), "edufineweb_val_000000.npy": npy(IDS[200:].astype(np.int32))},
    ],
    ids=["nanoGPT", "llm.c", "build-nanogpt"],
)
def test_others_shards_are_read_in_place(files, tmp_path, reference_data):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert tokens(tmp_path) == [IDS[:200].tolist(), IDS[200:].tolist()]
    assert {path.name for path in tmp_path.iterdir()} == files.keys()
    if "train.bin" in files:
        assert "too narrow" in refusal(NTP, "--data", tmp_path, "--tokenizer", "cl100k_base")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"train.bin": IDS.tobytes(), "meta.pkl": pickle.dumps({})}, "pass its text"),
        ({"train.bin": IDS.tobytes()[:-1]}, "truncated"),
        ({"train.bin": llmc(IDS)[:-2]}, "truncated"),
        ({"train.bin": llmc(IDS, 20240801, 7)}, "version 7"),
        ({"train.bin": IDS.astype(np.uint32).tobytes()}, "wider than"),
        ({"train.bin": b""}, "too short"),
        ({"train.bin": IDS.tobytes()}, "but bytes has 257"),
        ({"train.npy": npy(np.array([{}]))}, "no array of tokens"),
        ({"train.npy": npy(np.zeros(300))}, "one row of integers"),
        ({}, "both splits"),
    ],
)
def test_others_shards_are_refused(files, cause, tmp_path):
    for name, content in (files | {"val.bin": IDS.tobytes()}).items():
        (tmp_path / name).write_bytes(content)
    assert cause in refusal(NTP, "--data", tmp_path, "--tokenizer", "bytes")


@quick
@given(n=st.integers(1, 300), key=st.integers(0, 2**64))
def test_the_shuffle_is_a_permutation(n, key):
    assert sorted(shuffled(i, n, key) for i in range(n)) == list(range(n))


def test_a_sorted_corpus_gives_mixed_batches_and_ranks_share_no_row(tmp_path, reference_data):
    np.arange(16 * 321, dtype=np.uint16).tofile(tmp_path / "train.bin")
    IDS.tofile(tmp_path / "val.bin")
    found, cfg = open_corpus(str(tmp_path)), nf.Config(seq_len=16, batch_size=32)
    steps = [np.concatenate([found.batch(cfg, step, rank, 3).inputs for rank in range(3)]) for step in range(20)]
    for epoch in (steps[:10], steps[10:]):
        assert len(np.unique(epoch)) == 16 * 320
    assert all(len(np.unique(step // 1284)) >= 4 for step in steps)
    assert sorted(steps[3].tolist()) == sorted(found.batch(cfg, 3).inputs.tolist()) != sorted(steps[13].tolist())


def test_the_built_in_corpus_is_this_pythons_source():
    found = open_corpus("stdlib")
    assert 8e6 < len(found.train) < 16e6 and len(found.val) > 5e4
    training, validation = (stream.parts[0].astype(np.uint8).tobytes() for stream in (found.train, found.val))
    assert b"def namedtuple(" in training + validation
    windows = [validation[start : start + 128] for start in range(0, len(validation) - 128, 384)]
    assert sum(window in training for window in windows) < len(windows) / 100


@pytest.fixture
def server():
    """Enough of the Hugging Face Hub, on loopback."""
    files, fetched = {}, []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = urllib.parse.unquote(urllib.parse.urlparse(self.path).path)
            listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
            body = (
                json.dumps(listing).encode()
                if "/tree/" in path
                else files.get(path.partition("/resolve/")[2].partition("/")[2])
            )
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Length", str(len(body or b"")))
            self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
            self.send_header("X-Repo-Commit", "0" * 40)
            self.end_headers()
            return body or b""

        def do_GET(self):
            fetched.append(self.path)
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}", files, fetched
        httpd.shutdown()


def test_named_corpora_on_the_hub(server, tmp_path):
    url, files, fetched = server
    files |= {
        "README.md": b"no",
        "data/train-00000-of-00004-2d5a1467fff1081b.parquet": parquet(),
        "sample/100BT/000_00000.parquet": parquet(DOCUMENTS[:110]),
        "sample/100BT/000_00001.parquet": parquet(DOCUMENTS[110:]),
        "file-000000000001.json.gz": gzip.compress(json_lines(field="content")),
        "shard_00000.parquet": parquet([f"{i} {text}" for i in range(200) for text in DOCUMENTS]),
        "shard_00001.parquet": b"beyond the cap",
    }
    env = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
        "HF_ENDPOINT": url,
        "HF_HOME": str(tmp_path),
    }
    script = f"""import data
for name in data.NAMED.keys() - {{'tinyshakespeare'}}:
    flags = ["--tokenizer", "bytes", "--max-tokens", "2e4", "--workers", "1"]
    data.main([name, "--out", {str(tmp_path)!r} + "/" + name, *flags])"""
    script += f"\ndata.main(['climbmix', '--out', {str(tmp_path / 'more')!r}, *flags, '--max-tokens', '3e5'])"
    run(sys.executable, "-c", script, env=env | {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"})
    assert tokens(tmp_path / "more")[1] == tokens(tmp_path / "climbmix")[1]
    assert all(tokens(tmp_path / name) == expected() for name in ("tinystories", "fineweb-edu", "codeparrot"))
    assert len(tokens(tmp_path / "climbmix")[0]) == 20_000 and not any("shard_00001" in path for path in fetched)


def test_tiny_shakespeare(server, tmp_path, monkeypatch):
    url, files, _ = server
    monkeypatch.setitem(data.NAMED, "tinyshakespeare", (f"{url}/resolve/master/input.txt", "", ""))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    command = ["tinyshakespeare", "--out", str(tmp_path), "--tokenizer", "bytes"]
    with pytest.raises(SystemExit, match="cannot download"):
        data.main(command)
    files["input.txt"] = b"0123456789" * 10
    data.main(command)
    assert tokens(tmp_path) == [[*b"0123456789"] * 9, [*b"5678901234"]]
