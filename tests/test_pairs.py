"""Pairs as people have them, and what is kept out of training."""

import csv
import gzip
import json
from dataclasses import replace

import pytest
from methods import OBJECTIVES, SHAPE, argv, every_objective, needs, needs_packages, plan, refusal

import bench
import data
import nanofuture as nf
from nanofuture.base.arguments import as_words, flag_parser
from nanofuture.data.opening import open_corpus
from nanofuture.data.sources import read_prompts
from nanofuture.training.folder import RunFolder
from nanofuture.training.settings import corpus_of
from nextlat import NextLat
from ntp import NTP

FIELDS = dict(prompt_field="q", answer_field="a")
SMALL = {name: value for name, value in SHAPE.items() if name != "seq_len"} | dict(steps=2, device="cpu")
SUMS = [{"q": f"{i}+1=", "a": str(i + 1)} for i in range(200)]


def written(path, records):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        import pyarrow.parquet

        table = pyarrow.Table.from_pylist(records)
        if table["a"].type == "float64":
            table = table.set_column(1, "a", table["a"].cast("float32"))
        pyarrow.parquet.write_table(table, path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([records[0], *([str(x).lower() for x in r.values()] for r in records)])
    else:
        lines = "".join(json.dumps(record) + "\n" for record in records).encode()
        path.write_bytes(gzip.compress(lines) if path.suffix == ".gz" else lines)
    return str(path)


def everything(corpus):
    return sorted(corpus.sample + corpus.tests["test"])


def test_repeated_fields_join_in_order_and_empty_answers_are_counted(tmp_path, capsys):
    records = [{"more, if any": "x" * (i % 2), "q": f"q{i}", "a": "y" * (i > 2)} for i in range(40)]
    words = ["--prompt-field", "q", "--prompt-field", "more, if any", "--answer-field", "a"]
    nf.main(NTP, [*argv(data=written(tmp_path / "a.jsonl", records), out=tmp_path / "run", stop_at=1, **SMALL), *words])
    assert "3 of the 40 pairs have an empty answer" in capsys.readouterr().err
    cfg = nf.train(NTP, out=tmp_path / "run", resume=True).cfg
    assert everything(corpus_of(cfg)) == sorted((f"q{i}" + "\nx" * (i % 2), "y" * (i > 2)) for i in range(40))
    parse = flag_parser(nf.Config).parse_args
    assert parse(as_words(vars(parse(words)))) == parse(words)  # as a sweep hands them on


def test_the_same_command_resumes_a_run_that_stored_its_field_as_a_string(tmp_path):
    flags = dict(data=written(tmp_path / "a.jsonl", SUMS), out=tmp_path / "run", **FIELDS, **SMALL)
    nf.train(NTP, stop_at=1, data_rules=3, **flags)
    nf.main(NTP, argv(resume=True, **flags))
    assert nf.progress(tmp_path / "run")["step"] == 2


@needs_packages("pyarrow")
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(("value", "text"), [(7, "7"), (0, "0"), (0.1, "0.1"), (2.0, "2.0"), (False, "false")])
def test_numbers_and_booleans_are_answers(name, value, text, tmp_path):
    path = written(tmp_path / name, [{"q": f"q{i}", "a": value} for i in range(40)])
    assert {answer for _, answer in everything(corpus_of(nf.Config(data=path, **FIELDS)))} == {text}


@needs_packages("pyarrow")
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_list_is_its_items_and_a_null_part_is_empty(name, tmp_path):
    records = [{"q": f"q{i}", "more": "x" if i % 2 else None, "a": ["so", f"{i}"][: i % 3]} for i in range(40)]
    cfg = nf.Config(data=written(tmp_path / name, records), prompt_field=["q", "more"], answer_field="a")
    expected = [(f"q{i}" + "\nx" * (i % 2), ["", "so", f"so\n{i}"][i % 3]) for i in range(40)]
    assert everything(corpus_of(cfg)) == sorted(expected)
    for flags in (dict(prompt_field="more"), dict(prompt_field="q", answer_field="more")):
        with pytest.raises(nf.UserError, match="1: it has None in 'more', not text"):
            corpus_of(replace(cfg, **flags))


def test_a_stored_run_reads_no_more_of_a_test_file_than_it_did(tmp_path):
    written(tmp_path / "d/train.jsonl", [pair | {"more": ""} for pair in SUMS])
    written(tmp_path / "d/test.jsonl", [pair | {"more": None} for pair in SUMS[:50]])
    cfg = nf.Config(data=str(tmp_path / "d"), prompt_field=["q", "more"], answer_field="a")
    assert [len(everything(corpus_of(replace(cfg, data_rules=rules)))) for rules in (4, 5)] == [200, 150]


@pytest.mark.parametrize("script", ["ncp", "ncp_ablations"])
@pytest.mark.parametrize("k", [12, 20])  # a batch of 16 positions has one chunk, or none
def test_ncp_takes_pairs_that_are_shorter_than_two_chunks(script, k, tmp_path):
    """The reference is the same pairs, padded to the whole context. Only vq and revive read the padding."""
    flags = dict(data=written(tmp_path / "a.jsonl", SUMS), concept_size=k, seq_len=48, batch_size=4)
    model = nf.train(OBJECTIVES[script], out=tmp_path / "run", **flags, **FIELDS, **SMALL)
    corpus = corpus_of(model.cfg)
    short, whole = model(corpus.batch(model.cfg, 0))[1], model(corpus.padded(corpus.training(model.cfg, 0), 48))[1]
    assert short["ntp"].item() == pytest.approx(whole["ntp"].item()) and short["ncp"] == whole["ncp"] == 0
    assert 0 < RunFolder(tmp_path / "run").lines()[-1]["codebook_used"] <= 1


def test_a_long_pair_pads_only_its_own_batch_or_is_left_out_by_name(tmp_path, capsys):
    path = written(tmp_path / "a.jsonl", [*SUMS, {"q": "long=", "a": "x" * 1000}])
    cfg, corpus = plan(NTP, dict(data=path, batch_size=8, **FIELDS))
    widths = sorted(corpus.batch(cfg, step).inputs.size(1) for step in range(corpus.epoch(cfg) - 1))
    assert widths[-1] == cfg.seq_len == 1005 and set(widths[:-1]) == {16}
    cfg, corpus = plan(NTP, dict(data=path, seq_len=12, **FIELDS))
    assert "left out: record 201 of" in capsys.readouterr().err
    assert all(ord("x") not in corpus.batch(cfg, step).tokens for step in range(2 * corpus.epoch(cfg)))


def test_a_compiled_run_meets_few_shapes(tmp_path):
    path = written(tmp_path / "a.jsonl", [{"q": f"{i}=", "a": "x" * i} for i in range(200)])
    cfg, corpus = plan(NTP, dict(data=path, batch_size=1, **FIELDS))
    widths = {corpus.batch(cfg, step).inputs.size(1) for step in range(200)}
    assert widths == {16, 24, 32, 48, 64, 96, 128, 192, cfg.seq_len}


@every_objective
def test_every_objective_trains_on_batches_far_shorter_than_its_context(cls, tmp_path):
    path = written(tmp_path / "a.jsonl", [{"q": f"{i}=", "a": "abcdefghij"[i % 3 :]} for i in range(40)])
    flags = SMALL | dict(seq_len=64, batch_size=4, steps=10, log_every=1)
    nf.train(cls, data=path, out=tmp_path / "run", **FIELDS, **flags, **needs(cls))
    losses = [line["loss"] for line in RunFolder(tmp_path / "run").lines() if "loss" in line]
    assert losses[-1] < losses[0]


def test_the_size_limit_applies_after_decompression(tmp_path, monkeypatch):
    path = written(tmp_path / "a.jsonl.gz", [{"q": str(i), "a": "x" * 999} for i in range(40)])
    monkeypatch.setattr("nanofuture.data.pairs.PairCorpus.most_in_all", 9999)
    assert (tmp_path / "a.jsonl.gz").stat().st_size < 9999
    with pytest.raises(nf.UserError, match="the limit"):
        corpus_of(nf.Config(data=path, **FIELDS))


@needs_packages("pyarrow")
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_missing_field_is_named_beside_those_that_are_there(name, tmp_path):
    message = refusal(NTP, *argv(data=written(tmp_path / name, SUMS), prompt_field="p", answer_field="a"))
    assert "'p'" in message and ("['q', 'a']" in message or "'q,a'" in message) and "data.py" not in message


@pytest.mark.parametrize("lacking", [0, 2])
def test_prompts_keep_their_field_though_one_record_lacks_it(lacking, tmp_path):
    records = [{"text": "t"} | ({} if i == lacking else {"prompt": "p"}) for i in range(3)]
    written(tmp_path / "a.jsonl", records)
    with pytest.raises(nf.UserError, match=f"line {lacking + 1}: it has no field 'prompt'"):
        read_prompts(tmp_path / "a.jsonl")


def test_no_prompt_of_a_test_file_trains_whatever_space_is_at_its_ends(tmp_path, capsys):
    spaced = [{"q": f" {pair['q']}\n", "a": pair["a"]} for pair in SUMS]
    written(tmp_path / "d/train.jsonl", SUMS + spaced)
    written(tmp_path / "d/test.jsonl", [{"q": pair["q"]} for pair in SUMS[:50]])  # it withholds its answers
    run = nf.train(NextLat, data=tmp_path / "d", out=tmp_path / "run", **FIELDS, **SMALL)
    corpus = corpus_of(run.cfg)
    trained, tested = ({q.strip() for q, _ in split} for split in (corpus.sample, corpus.tests["test"]))
    assert not trained & tested and trained | tested == {pair["q"] for pair in SUMS[50:]}
    assert len(everything(corpus_of(replace(run.cfg, data_rules=3)))) == 400  # a stored run keeps its split

    capsys.readouterr()
    nf.main(NextLat, ["eval", run.cfg.out, "--json", "--data", written(tmp_path / "b.jsonl", spaced[:100])])
    out, err = capsys.readouterr()
    seen = sum(pair["q"] in trained for pair in SUMS[:100])
    assert 30 < seen < 50 and f"{seen} of these 100 pairs have a prompt that trained" in err
    assert "accepted_per_step" in json.loads(out)


@pytest.mark.parametrize("count", [12, 300])  # split by passage, and by document
def test_no_document_of_a_test_file_trains(count, tmp_path):
    texts = [f"document {i} " * 9 for i in range(count)]
    written(tmp_path / "d/train.jsonl", ["SECRET one", *texts[:5], " SECRET two\n", *texts[5:]])
    written(tmp_path / "d/test.jsonl", ["SECRET one", "SECRET two"])
    data.main([str(tmp_path / "d"), "--out", str(tmp_path / "shards"), "--tokenizer", "bytes"])
    stored = corpus_of(nf.Config(data=str(tmp_path / "d"), data_rules=3))
    for corpus, copies in [(open_corpus(tmp_path / "d"), 0), (open_corpus(tmp_path / "shards"), 0), (stored, 2)]:
        assert corpus.tokenizer.decode(corpus.train.read(0, 10**6)).count("SECRET") == copies


def test_acceptance_length_counts_up_to_an_answers_end(tmp_path, capsys):
    """A perfect drafter gets all but the first of "abcd" and its end in one pass."""
    path = written(tmp_path / "a.jsonl", [{"q": f"{i}=", "a": "abcd"} for i in range(99)])
    flags = SMALL | dict(steps=150, lr=0.02, horizon=3, kl_weight=1.0, seq_len=24, batch_size=8)
    nf.train(NextLat, data=path, out=tmp_path / "run", **FIELDS, **flags)
    nf.main(NextLat, ["eval", str(tmp_path / "run"), "--json"])
    assert json.loads(capsys.readouterr().out)["accepted_per_step"] == 4


def test_bench_takes_an_objective_in_a_file_named_like_nanogpts(tmp_path):
    (tmp_path / "my_model.py").write_text((bench.HERE / "ntp.py").read_text())
    assert bench.configured(str(tmp_path / "my_model.py"), {})[0].__name__ == OBJECTIVES["ntp"].__name__
