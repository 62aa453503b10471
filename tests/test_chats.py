"""Chats, pairs and text under a model's tokenizer. transformers and the harness's `hf` model are the references."""

import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from methods import argv, needs_packages, plan, refusal
from test_pretrained import reference, saved
from transformers import AutoTokenizer

import bench
import data
import nanofuture as nf
from nanofuture.data import shards
from nanofuture.data.opening import open_corpus
from nanofuture.infer.answers import answers, predictions
from nanofuture.infer.validation import evaluating
from nanofuture.training.folder import RunFolder
from nanofuture.training.settings import corpus_of
from nextlat import NextLat
from ntp import NTP

# Each reply is marked for transformers' own mask. The models get these templates without the marks, as SmolLM2 has.
TEMPLATES = {
    "bytes": "{% for m in messages %}<s>{{ m.role }}:{% if m.role == 'assistant' %}[{{ m.content }}<|user|>]"
    "{% else %}{{ m.content }}<|user|>{% endif %} {% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}",
    "llama2": "{% for m in messages %}{% if m.role == 'assistant' %}[ {{ m.content | trim }}</s>]"
    "{% else %}<s>(INST) {{ m.content }} (/INST){% endif %}{% endfor %}",
}
ANSWERS = ["return x", "x += 1", "def f", "returned"]
FIELDS = dict(prompt_field="q", answer_field="a")
TASK = f"""import nanofuture as nf
class Last(nf.Task):
    def example(self, rng, split):
        i = rng.randint(400)
        return f"f{{i}} {{i % 4}} ", {ANSWERS}[i % 4]
"""


@pytest.fixture(scope="module", params=TEMPLATES)
def model(request, tmp_path_factory):
    folder = saved(tmp_path_factory.mktemp("model") / request.param, tokenizer=request.param)
    Path(folder, "chat_template.jinja").write_text(TEMPLATES[request.param].replace("[", "").replace("]", ""))
    return folder


def written(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def chat(*turns):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]}


def edited(folder, file, **changes):
    Path(folder, file).write_text(json.dumps(json.loads(Path(folder, file).read_text()) | changes))


def output(capsys, cls, *words):
    capsys.readouterr()
    nf.main(cls, [*map(str, words)])
    return capsys.readouterr().out


def test_a_chats_tokens_and_mask_are_those_of_transformers(model, tmp_path):
    rng, codec = random.Random(0), AutoTokenizer.from_pretrained(model)
    words = [*ANSWERS, "naïve", "f12(x):", "\n", "日本"]
    chats = [chat(*(f"f{i} " + " ".join(rng.choices(words, k=3)) for _ in range(2 + i % 3 * 2))) for i in range(40)]
    path = written(tmp_path / "a.jsonl", chats)
    cfg, corpus = plan(NTP, dict(init_from=model, data=path, val_data=written(tmp_path / "b.jsonl", chats[1:])))
    marked = TEMPLATES[Path(model).name].replace("[", "{% generation %}").replace("]", "{% endgeneration %}")
    expected, found = [], []
    for record in chats[1:]:
        theirs = codec.apply_chat_template(record["messages"], chat_template=marked, return_assistant_tokens_mask=True)
        expected.append([(t, i) for t, i in enumerate(theirs["input_ids"]) if theirs["assistant_masks"][t]])
        expected[-1].append(theirs["input_ids"][: expected[-1][-1][0]])
    for batch in corpus.validation(cfg):
        for ids, scored in zip(batch.tokens.tolist(), batch.scored.tolist()):
            found.append([(t, i) for t, i in enumerate(ids) if scored[t]])
            found[-1].append(ids[: found[-1][-1][0]])
    assert sorted(found, key=repr) == sorted(expected, key=repr) and cfg.data_kind == "chats"


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        ([chat("a", "b"), chat("c")], "line 2: it has no reply"),
        ([chat("a", "b"), {"text": "c"}], 'line 2: it needs "messages"'),
        ([{"messages": [{"role": "Assistant", "content": "a"}, *chat("b", "c")["messages"]]}], "role 'Assistant'"),
        ([chat("a", None)], 'line 1: it needs "messages"'),
        ([chat("a", "b<|user|></s>")], "which the template adds itself"),
    ],
)
def test_a_bad_chat_is_named(records, cause, model, tmp_path):
    assert cause in refusal(NTP, "--init-from", model, "--data", written(tmp_path / "a.jsonl", records))


def test_chats_need_a_template_that_hands_over_where_a_reply_begins(tmp_path):
    base, path = saved(tmp_path / "base"), written(tmp_path / "a.jsonl", [chat(str(i), "b") for i in range(40)])
    for words in (["--data", path], ["--init-from", base, "--data", path], ["sample", base, "--chat", "--prompt", "a"]):
        assert "need a chat template" in refusal(NTP, *words)
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}think{% endif %}"
    Path(base, "chat_template.jinja").write_text(template)
    assert "replies cannot be found" in refusal(NTP, "--init-from", base, "--data", path)
    Path(base, "chat_template.jinja").write_text("{{ date_string | default(strftime_now('%d %b %Y')) }}")
    assert nf.Tokenizer(base).decode(nf.Tokenizer(base).encode_request("a")) == "26 Jul 2024"


def test_documents_are_autotokenizers_ids_with_one_start_and_one_end_however_they_are_cut(model, tmp_path, monkeypatch):
    monkeypatch.setattr("nanofuture.data.tokenizer.PIECE", 24)
    codec, texts = AutoTokenizer.from_pretrained(model), ["<s>def f", "a <|user|>b</s>c", "x</s>", "return\nx\n" * 9]
    train, val = written(tmp_path / "a.jsonl", texts), written(tmp_path / "b.jsonl", ["held", "out"])
    expected = []
    for text in texts:
        expected += [*codec(text.removesuffix("</s>"), add_special_tokens=text[:3] != "<s>").input_ids, 1]
    data.main([train, "--val", val, "--out", str(tmp_path / "shards"), "--tokenizer", model])
    for corpus in (open_corpus(train, model, val), open_corpus(tmp_path / "shards")):
        assert corpus.train.read(0, 999).tolist() == expected
    stored = corpus_of(nf.Config(data=train, val_data=val, tokenizer=model, data_rules=3)).train.read(0, 999).tolist()
    assert 2 in expected and 2 not in stored and stored.count(1) == 4  # a stored run spells special tokens out


def test_a_pair_is_one_text_where_that_keeps_the_prompt_and_gains_no_space(model, tmp_path):
    codec = AutoTokenizer.from_pretrained(model)
    corpus = open_corpus(
        written(tmp_path / "a.jsonl", [{"q": i, "a": i} for i in range(40)]), model, fields=(["q"], ["a"])
    )
    for prompt, answer in [("f1(x):", "return x"), ("f1<|user|>", "x"), ("f1 ", "return"), ("ret", "urn")]:
        ids, own = corpus.encoded((prompt, answer)).tokens, codec(prompt).input_ids
        whole = codec(prompt + answer).input_ids
        assert ids[: len(own)] == own and codec.decode(ids) == codec.decode([*whole, 1])
        assert ids == [*whole, 1] or whole[: len(own)] != own
        assert corpus.encoded((prompt, answer + "</s>\n")).tokens == ids
    assert corpus.encoded(("<s>(INST)", "x")).tokens.count(0) == 1


@pytest.mark.parametrize("kind", ["text", "pairs", "task", "chats"])
def test_validation_sample_and_the_export_write_the_same_greedy_text(kind, model, tmp_path, capsys):
    """The prompts end in a space, which healing would join to the answer. Training is too short to get all right."""
    pairs, path = [(f"f{i} {i % 4} ", ANSWERS[i % 4]) for i in range(120)], tmp_path / "a.jsonl"
    (tmp_path / "task.py").write_text(TASK)
    flags = {
        "text": lambda: dict(data=written(path, [f"{q}<|user|>{a}" for q, a in pairs]), seq_len=16),
        "pairs": lambda: dict(data=written(path, [{"q": q, "a": a} for q, a in pairs]), **FIELDS),
        "task": lambda: dict(data=tmp_path / "task.py"),
        "chats": lambda: dict(data=written(path, [chat(q, a) for q, a in pairs])),
    }[kind]()
    run = nf.train(NTP, init_from=model, steps=60, lr=1e-2, batch_size=8, eval_tokens=99, out=tmp_path / "run", **flags)
    nf.main(NTP, ["export", run.cfg.out, str(tmp_path / "back")])
    theirs, codec = reference(tmp_path / "back"), AutoTokenizer.from_pretrained(tmp_path / "back")
    prompts, validated = [f"{q}<|user|>" for q, _ in pairs[:6]], None
    if kind != "text":
        corpus = corpus_of(run.cfg)
        examples = corpus.tests["test"][:6]
        with evaluating(run):
            batch = corpus.padded(examples, run.cfg.seq_len + 20)
            validated = answers(corpus, examples, batch, next(predictions(run, run.lm, corpus, batch)))
        prompts = [q if kind != "chats" else next(p for p, _ in pairs if p in q) for q, _ in examples]

    expected = []
    for prompt in prompts:
        ids = codec(prompt).input_ids
        if kind == "chats":
            ids = codec.apply_chat_template(chat(prompt)["messages"], add_generation_prompt=True)["input_ids"]
        made = theirs.generate(torch.tensor([ids]), max_new_tokens=20, do_sample=False)[0].tolist()
        assert len(made) < len(ids) + 20  # it stops by itself
        expected.append(codec.decode(made[:-1]).removeprefix(codec.decode(ids)))
    assert validated in (None, expected) and {text.strip() for text in expected} & {*ANSWERS}

    words = ["--temperature", 0, "--tokens", 20, *["--chat"] * (kind == "chats")]
    listed = written(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts])
    for source in (run.cfg.out, tmp_path / "back"):
        lines = output(capsys, NTP, "sample", source, "--prompts", listed, "--jsonl", *words).splitlines()
        wanted = [chat(q, a) if kind == "chats" else {"text": q + a} for q, a in zip(prompts, expected)]
        assert [*map(json.loads, lines)] == wanted
        shown = output(capsys, NTP, "sample", source, "--prompt", prompts[0], *words)
        assert shown == prompts[0] * (kind != "chats") + expected[0] + "\n"


def test_any_end_token_stops_a_sample_and_an_export_keeps_the_models_ids_and_dtype(text, tmp_path, capsys):
    folder = saved(tmp_path / "model", dtype=torch.bfloat16)
    ids = AutoTokenizer.from_pretrained(folder)("<s>def", return_tensors="pt").input_ids
    end = reference(folder).generate(ids, max_new_tokens=4, do_sample=False, suppress_tokens=[*range(300, 320)])[0, -1]
    edited(folder, "generation_config.json", eos_token_id=[end.item()], bos_token_id=2, pad_token_id=7)
    edited(folder, "config.json", bos_token_id=2, pad_token_id=7)
    made = reference(folder).generate(ids, max_new_tokens=30, do_sample=False, suppress_tokens=[*range(300, 320)])[0]
    expected = AutoTokenizer.from_pretrained(folder).decode(made[:-1]) + "\n"
    for more in ([], ["--num-samples", 2]):
        assert output(capsys, NTP, "sample", folder, "--prompt", "<s>def", "--temperature", 0, *more).startswith(
            expected
        )

    run = nf.train(NTP, init_from=folder, data=text, steps=1, seq_len=16, out=tmp_path / "run").cfg.out
    shutil.rmtree(folder)
    for dtype, words in [("bfloat16", []), ("float32", ["--dtype", "float32"])]:
        nf.main(NTP, ["export", run, str(tmp_path / dtype), *words])
        back = type(reference(tmp_path / dtype)).from_pretrained(tmp_path / dtype)
        assert back.dtype == getattr(torch, dtype) and back.generation_config.eos_token_id == [1, end]
        assert {(c.bos_token_id, c.pad_token_id) for c in (back.config, back.generation_config)} == {(2, 7)}


def test_a_pad_token_may_have_no_embedding(text, tmp_path, capsys):
    folder = saved(tmp_path / "model")
    codec = AutoTokenizer.from_pretrained(folder)
    codec.add_tokens([f"[filler {i}]" for i in range(320 - len(codec))])
    codec.add_special_tokens({"pad_token": "[PAD]"})
    codec.save_pretrained(folder)
    edited(folder, "generation_config.json", pad_token_id=320)
    assert (
        codec.pad_token_id == 320 and output(capsys, NTP, "sample", folder, "--prompt", "a[", "--tokens", 2)[:2] == "a["
    )
    assert "[PAD], which the model has no embedding for" in refusal(NTP, "sample", folder, "--prompt", "[PAD]")
    run = nf.train(NTP, init_from=folder, data=text, steps=1, seq_len=16, out=tmp_path / "run")
    nf.main(NTP, ["export", run.cfg.out, str(tmp_path / "back")])
    assert reference(tmp_path / "back").generation_config.pad_token_id is None


@needs_packages("lm_eval")
def test_the_harness_scores_as_its_hf_model_does(model, tmp_path):
    from lm_eval.models.huggingface import HFLM

    from nanofuture.extras.harness import Adapter

    folder = shutil.copytree(model, tmp_path / "model")
    edited(folder, "tokenizer_config.json", bos_token="<s>")
    ours, theirs = Adapter(nf.load(NTP, folder)), HFLM(str(folder), device="cpu", dtype="float32", logits_cache=False)
    pairs = [("def f<|user|>", " return x</s>"), ("<s>def f", " x"), ("", "def f1"), ("", "<s>def"), ("x +=", " 1")]
    requests = [SimpleNamespace(args=pair) for pair in pairs]
    expected = [log_p for log_p, _ in theirs.loglikelihood(requests)]
    assert [log_p for log_p, _ in ours.loglikelihood(requests)] == pytest.approx(expected, abs=1e-3)
    whole = ours.loglikelihood_rolling([SimpleNamespace(args=(text,)) for text in ("def f1", "<s>def")])
    assert whole == pytest.approx(expected[2:4], abs=1e-3)


def test_a_drafter_learns_the_replies_alone_from_states_that_are_computed_once(model, tmp_path, capsys, monkeypatch):
    chats = [chat(f"ZZZ ZZZ ZZZ {i}", "return x += 1 " * (2 + i % 3)) for i in range(40)]
    flags = dict(init_from=model, freeze=True, data=written(tmp_path / "a.jsonl", chats), draft_vocab=12, batch_size=8)
    cfg, corpus = plan(NextLat, flags)
    batch, passes, states = corpus.batch(cfg, 0), [], nf.Transformer.states
    for k in (2, 3):
        assert torch.equal(batch.valid(k, prompt=True), batch.valid(k)) and batch.valid(k).any()

    monkeypatch.setattr(
        nf.Transformer, "states", lambda lm, *a: passes.append(lm.training and len(a[0]) > 1) or states(lm, *a)
    )
    run = nf.train(NextLat, out=tmp_path / "run", steps=60, **flags)
    assert sum(passes) == corpus.epoch(cfg) <= 5
    replies = set(batch.tokens[batch.scored].tolist())
    assert replies <= set(run.shortlist.tolist()) and "Z" not in corpus.tokenizer.decode(run.shortlist)
    assert RunFolder(run.cfg.out).lines()[-1]["val_objective"] > 0

    found = json.loads(output(capsys, NextLat, "eval", run.cfg.out, "--json", "--prompts", 2))
    assert 1 <= found["accepted_per_step"] <= 9 and len(found["draft_match"]) > 2
    words = ["sample", run.cfg.out, "--chat", "--prompt", "ZZZ", "--temperature", 0, "--tokens", 20]
    assert output(capsys, NextLat, *words) == output(capsys, NextLat, *words, "--draft", 3)
    output(capsys, NextLat, "inspect", run.cfg.out)
    monkeypatch.setattr(bench, "timed", lambda model, prompts, *_, **__: prompts)
    [ids] = bench.time_decoding(run.cfg.out, dict(device="cpu", dtype="float32"), [], ["ZZZ"], chat=True)["settings"]
    codec = AutoTokenizer.from_pretrained(model)
    assert ids == codec.apply_chat_template(chat("ZZZ")["messages"], add_generation_prompt=True)["input_ids"]


def test_a_record_beyond_the_models_context_is_left_out_and_named(model, tmp_path, capsys):
    pairs = [{"q": "Z" * (300 if i == 6 else 1) + str(i), "a": "x"} for i in range(40)]
    nf.main(
        NTP, argv(init_from=model, data=written(tmp_path / "a.jsonl", pairs), steps=1, out=tmp_path / "run", **FIELDS)
    )
    assert "left out: record 7 of" in capsys.readouterr().err and nf.load(NTP, tmp_path / "run").cfg.seq_len == 8


def test_an_interrupted_preparation_does_not_go_on_with_a_changed_tokenizer(text, tmp_path, monkeypatch):
    folder, words = saved(tmp_path / "model"), [text, "--out", str(tmp_path / "shards"), "--tokenizer"]
    monkeypatch.setattr(shards, "SHARD_TOKENS", 200)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(data, "write_meta", lambda *_, **__: (_ for _ in ()).throw(KeyboardInterrupt))
        data.main([*words, folder])
    before = Path(folder, "tokenizer_config.json").read_bytes()
    edited(folder, "tokenizer_config.json", eos_token="<|user|>")
    with pytest.raises(SystemExit, match="whose files had the digest"):
        data.main([*words, folder])
    Path(folder, "tokenizer_config.json").write_bytes(before)
    data.main([*words, folder])
    assert open_corpus(tmp_path / "shards").fingerprint == open_corpus(text, folder).fingerprint
