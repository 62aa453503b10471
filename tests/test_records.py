"""A chat trains as it is written, or is refused by name."""

import gzip
import io
import json
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import pytest
from methods import argv, needs_packages, refusal

import data
import nanofuture as nf
import reproduce
from nanofuture.data.opening import open_corpus
from nanofuture.extras.hub import ModelTokenizer
from nanofuture.extras.lab.results import against_baseline
from nanofuture.training.folder import RunFolder
from nanofuture.training.settings import corpus_of
from nextlat import NextLat
from ntp import NTP

pytest.importorskip("transformers")
from test_chats import chat, output, written  # noqa: E402
from test_pretrained import saved  # noqa: E402

HANDOVER = "{% if add_generation_prompt %}<s>assistant:{% endif %}"
PLAIN = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}<|user|>{% endfor %}" + HANDOVER
# Like Qwen3's, it knows no developer and drops earlier reasoning. Like Llama 3.1's, it quotes a tool's result.
TOOLS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages if m.role != 'developer' %}<s>{{ m.role }}:"
    "{{ m.content | tojson if m.role == 'tool' else m.content | trim if loop.last "
    "else m.content.split('</think>')[-1] }}"
    "{% if 'tool_calls' in m %}[{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}]{% endif %}<|user|>{% endfor %}" + HANDOVER
)


def with_template(folder, template):
    Path(saved(folder), "chat_template.jinja").write_text(template)
    return str(folder)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return with_template(tmp_path_factory.mktemp("plain"), PLAIN)


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    return with_template(tmp_path_factory.mktemp("tools"), TOOLS)


def turn(role, content, **more):
    return {"role": role, "content": content} | more


def calling(arguments, content=None):
    return turn(
        "assistant", content, tool_calls=[{"type": "function", "function": {"name": "f", "arguments": arguments}}]
    )


def marked(corpus, example):
    """Its tokens as text, with the scored ones in braces."""
    row, text, inside = corpus.encoded(example), "", False
    for token, scored in zip(row.tokens, row.scored):
        text += ("" if scored == inside else "}{"[scored]) + corpus.tokenizer.decode([token])
        inside = scored
    return text + "}"


def read(model, folder, *records, name="a.jsonl"):
    """The training chats, marked."""
    if name.endswith(".parquet"):
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([*records]), folder / name)
    else:
        written(folder / name, records)
    corpus = open_corpus(folder / name, model, written(folder / "val.jsonl", [chat("held", "out")]))
    return [marked(corpus, example) for example in corpus.sample]


PARTS = [{"type": "text", "text": "why"}, {"type": "text", "text": " so?"}]
TURNS = [turn("system", "be brief"), turn("user", "why so?"), turn("assistant", "because")]
SHAREGPT = [{"from": who, "value": t["content"]} for who, t in zip(("system", "human", "gpt"), TURNS)]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": TURNS},
        {"messages": TURNS[1:], "system": "be brief"},
        {"messages": TURNS, "system": "be brief", "tools": ""},
        {"messages": TURNS, "system": None, "text": None},
        {"messages": TURNS, "text": "why so?"},
        {"messages": [TURNS[0], turn("user", PARTS), TURNS[2] | {"tool_calls": None, "weight": 1}]},
        {"conversations": SHAREGPT},
        {"conversations": SHAREGPT[1:], "system": "be brief", "text": "a title"},
    ],
)
def test_each_form_of_a_chat_reads_as_the_plain_one(record, tools, tmp_path):
    assert read(tools, tmp_path, record) == [
        "<s>system:be brief<|user|><s>user:why so?<|user|><s>assistant:{because<|user|>}"
    ]


@pytest.mark.parametrize("messages", [TURNS, 3, ["a", "b"]])
def test_a_text_that_is_the_chat_written_out_or_has_no_turns_beside_it_stays_text(messages, tmp_path):
    record = {"messages": messages, "text": "S: be brief\nQ: why so?\nA: because\n"}
    corpus = open_corpus(written(tmp_path / "a.jsonl", [record] * 3), val_data="stdlib")
    assert corpus.tokenizer.decode(corpus.train.read(0, 999)) == record["text"] * 3


def test_data_py_refuses_chats_whose_text_is_only_a_title_unless_that_field_is_named(tmp_path):
    path = written(tmp_path / "a.jsonl", [{"messages": TURNS, "text": f"title {i}"} for i in range(60)])
    words = [path, "--out", str(tmp_path / "out"), "--tokenizer", "bytes"]
    with pytest.raises(SystemExit, match="pass them straight to --data"):
        data.main(words)
    data.main([*words, "--field", "text"])
    assert bytes(open_corpus(tmp_path / "out").train.read(0, 7).tolist()) == b"title 0"


def test_a_reply_of_weight_0_is_read_and_not_scored(plain, tmp_path):
    first, second = chat("a", "b", "c", "d"), chat("a", "b", "c", "d", "e", "f")
    first["messages"][1]["weight"] = second["messages"][5]["weight"] = 0
    both = "<s>user:a<|user|><s>assistant:{b<|user|>}<s>user:c<|user|><s>assistant:{d<|user|>}"
    assert read(plain, tmp_path, first, second) == [both.replace("{b<|user|>}", "b<|user|>"), both]
    val = str(tmp_path / "val.jsonl")
    digests = {
        open_corpus(written(tmp_path / "b.jsonl", [x]), plain, val).fingerprint["digest"] for x in (first, second)
    }
    assert len(digests) == 2  # or a sweep would reuse the other's runs


@pytest.mark.parametrize("name", ["a.jsonl", pytest.param("a.parquet", marks=needs_packages("pyarrow"))])
@pytest.mark.parametrize("encode", [dict, json.dumps])
def test_a_calls_arguments_are_written_once_and_as_they_are(encode, name, tools, tmp_path):
    calls = [{"city": 'the "Big" Apple'}, {"days": 3}]
    after = [turn("tool", 'a "b"\nc'), turn("assistant", "so")]
    found = read(
        tools, tmp_path, *({"messages": [turn("user", "q"), calling(encode(x)), *after]} for x in calls), name=name
    )
    form = '<s>user:q<|user|><s>assistant:{[f%s]<|user|>}<s>tool:"a \\"b\\"\\nc"<|user|><s>assistant:{so<|user|>}'
    assert found == [form % json.dumps(x) for x in calls]


@pytest.mark.parametrize(
    ("template", "record", "cause"),
    [
        (
            "plain",
            {"messages": [turn("user", "call f"), calling({}), *chat("f", "f")["messages"]]},
            "tool call of turn 2",
        ),
        ("plain", chat("a", "b") | {"tools": [{"name": "f"}]}, 'leaves out its "tools"'),
        ("plain", {"messages": [TURNS[1], TURNS[2] | {"reasoning_content": "hm"}]}, "reasoning_content of turn 2"),
        ("tools", {"messages": [turn("developer", "because"), *TURNS[1:]]}, "content of turn 1 (developer), 'because'"),
        (
            "tools",
            chat("a", "<think>hm</think>b", "c", "d"),
            "line 2: the model's template leaves out the content of",
        ),
        ("tools", {"messages": [TURNS[1], calling("{city")]}, "line 2: its tools or arguments are not JSON"),
        ("tools", chat([{"type": "image_url", "image_url": "a.png"}], "b"), 'line 2: it needs "messages"'),
        ("tools", {"messages": [TURNS[1], TURNS[2] | {"weight": 0.5}]}, "line 2: a turn has the weight 0.5"),
        ("tools", {"messages": [TURNS[1], TURNS[2] | {"weight": 0}]}, "line 2: it has no reply"),
    ],
)
def test_what_would_vanish_is_refused_by_name(template, record, cause, request, tmp_path):
    path = written(tmp_path / "a.jsonl", [chat("a", "<think>\nhm\n</think> b "), record])
    assert cause in refusal(NTP, "--init-from", request.getfixturevalue(template), "--data", path)


def test_a_request_may_quote_the_handover(plain, tmp_path):
    found = read(plain, tmp_path, chat("a<|user|><s>assistant:b", "c", "d", "e"))
    assert found == [
        "<s>user:a<|user|><s>assistant:b<|user|><s>assistant:{c<|user|>}<s>user:d<|user|><s>assistant:{e<|user|>}"
    ]


def scored_replies(corpus, examples):
    return {part.partition("<|user|>}")[0] for x in examples for part in marked(corpus, x).split("{")[1:]}


@pytest.mark.parametrize("held", ["hashed", "val.jsonl", "test.jsonl"])
def test_no_reply_that_is_tested_trains(held, plain, tmp_path, capsys):
    """Each reply is unique to its prompt. All chats open alike, and then go on as a tree."""

    def path(i, *branches):
        return chat("hi", "hello", f"q{i}", f"a{i}", *(text for b in branches for text in (b, f"{b}{i}")))

    (folder := tmp_path / "data").mkdir()
    chats = [record for i in range(40) for record in (path(i), path(i, "x"), path(i, "y"))]
    written(folder / "train.jsonl", chats)
    given = {"hello", "a0", "a1", "x1"} if held != "hashed" else set()
    if given:
        written(folder / held, [path(0), path(1, "x")])
    cfg = nf.train(NTP, init_from=plain, data=folder, steps=1, out=tmp_path / "run").cfg
    corpus = corpus_of(cfg)
    trained, tested = (scored_replies(corpus, split) for split in (corpus.sample, corpus.tests["test"]))
    assert not trained & (tested | given) and len(trained) > 70 and len(tested) > 3
    assert held != "val.jsonl" or (tested == given and "y1" in trained and "y0" not in trained)
    old = corpus_of(replace(cfg, data_rules=4))
    assert "hello" in scored_replies(old, old.sample)  # a stored run keeps what it had

    capsys.readouterr()
    others = [path(i, "z") for i in range(40)]
    nf.main(NTP, ["eval", cfg.out, "--data", written(tmp_path / "others.jsonl", others)])
    assert (
        f"{sum(f'a{i}' in trained for i in range(40))} of these 40 chats have a prompt that" in capsys.readouterr().err
    )


def test_a_chats_cost_is_linear_in_its_replies(plain, tmp_path, monkeypatch):
    work, encode, rendered = [], ModelTokenizer.encode, ModelTokenizer.rendered
    monkeypatch.setattr(ModelTokenizer, "encode", lambda self, text: work.append(len(text)) or encode(self, text))
    monkeypatch.setattr(ModelTokenizer, "rendered", lambda *a, **k: work.append(len(str(a[1]))) or rendered(*a, **k))
    costs = []
    for replies in (20, 200):
        work.clear()
        read(plain, tmp_path, chat(*["some words"] * 2 * replies))
        costs.append(sum(work))
    assert 5 < costs[1] / costs[0] < 11


def test_too_much_is_refused_before_it_is_written_out_or_tokenised(plain, tmp_path, monkeypatch):
    nf.Tokenizer(plain)
    monkeypatch.setattr(ModelTokenizer, "encode", None)
    long = "x " * 2**21
    for record, fields in [(chat("q", long), None), ({"q": "q", "a": long}, (["q"], ["a"]))]:
        with pytest.raises(nf.UserError, match="record 1 is over 4,194,304 characters"):
            open_corpus(written(tmp_path / "a.jsonl", [record]), plain, fields=fields)
    monkeypatch.setattr("nanofuture.data.chats.ChatCorpus._answered", None)
    monkeypatch.setattr("nanofuture.data.pairs.PairCorpus.most_in_all", 9999)
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress((json.dumps(chat("q", "a")) + "\n").encode() * 200))
    with pytest.raises(nf.UserError, match=r"the chats in .*b\.jsonl\.gz are over"):
        open_corpus(tmp_path / "b.jsonl.gz", plain)


def short_chats(path):
    return written(path, [chat(f"f{i}", "return x += 1") for i in range(150)])


def test_chats_are_judged_by_their_loss_and_a_drafter_by_its_acceptance_length(plain, tmp_path, capsys):
    flags = dict(init_from=plain, data=short_chats(tmp_path / "a.jsonl"), steps=2)
    out = output(capsys, NTP, *argv(out=tmp_path / "run", **flags))
    assert f"{RunFolder(tmp_path / 'run').lines()[-1]['val_loss']:.4f} nats/token" in out and "accuracy" not in out
    out = output(capsys, NextLat, *argv(out=tmp_path / "drafter", freeze=True, **flags))
    length = json.loads(output(capsys, NextLat, "eval", tmp_path / "drafter", "--json"))["accepted_per_step_sampled"]
    assert f"acceptance length: {length:.2f}" in out and length > 1 and "accuracy" not in out


@pytest.mark.parametrize(("more", "metric"), [([], "val_bpb"), (["--freeze"], "accepted_per_step_sampled")])
def test_a_sweep_on_chats_goes_by_the_loss_or_the_acceptance_length(more, metric, plain, tmp_path, capsys, monkeypatch):
    def in_this_process(trial, *words):
        with redirect_stdout(io.StringIO()) as printed:
            nf.main(NextLat, [*words])
        return printed.getvalue()

    monkeypatch.setattr("nanofuture.extras.lab.trial.Trial._call", in_this_process)
    flags = argv(init_from=plain, data=short_chats(tmp_path / "a.jsonl"), steps=4, out=tmp_path / "sweep")
    reproduce.main(
        ["sweep", "nextlat", "--grid", "latent-lr=1e-4,1e-1", "--seeds", "1", "--jobs", "1", "--json", *flags, *more]
    )
    found = json.loads((tmp_path / "sweep/sweep.json").read_text())
    [row] = found["rows"]
    tried = {trial[metric][0]: trial["flags"] for trial in row["tuning"]}
    assert found["metric"] == metric and len(tried) == 2 and row["chosen"] == tried[(max if more else min)(tried)]
    assert row[metric] == pytest.approx([json.loads(output(capsys, NextLat, "eval", row["runs"][0], "--json"))[metric]])


def test_a_longer_acceptance_length_is_better():
    rows = [{"setting": "", "accepted_per_step_sampled": seeds} for seeds in ([1.1, 1.2, 1.1], [1.6, 1.8, 1.7])]
    assert against_baseline(rows[1], rows, "accepted_per_step_sampled")["verdict"] == "better"


def test_a_stored_run_still_gives_the_template_its_messages_as_they_are(tools, tmp_path):
    turns = [turn("developer", "lost"), turn("user", "q"), calling('{"a":1}', "") | {"weight": 0}]
    path, val = written(tmp_path / "a.jsonl", [{"messages": turns, "system": "unread"}]), tmp_path / "val.jsonl"
    corpus = corpus_of(nf.Config(data=path, val_data=written(val, [chat("a", "b")]), tokenizer=tools, data_rules=4))
    assert marked(corpus, corpus.sample[0]) == '<s>user:q<|user|><s>assistant:{[f"{\\"a\\":1}"]<|user|>}'
