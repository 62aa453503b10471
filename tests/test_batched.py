"""Sampling many sequences at once gives what one at a time gives."""

import json

import pytest
from methods import build, every_variant, refusal, train

import nanofuture as nf
from hilp import HiLP
from nanofuture.infer import batched
from ntp import NTP

PROMPTS = [[1], [2, 3, 4, 5, 6], [3] * 16, [7, 1], [*range(10)] * 3, [2, 3, 4, 5, 6], [9, 8, 7]]


def one_at_a_time(model, budgets, temperature, **options):
    jobs = enumerate(zip(PROMPTS, budgets))
    made = (nf.generate(model, prompt, n, nf.Sampler(temperature, stream=i), **options) for i, (prompt, n) in jobs)
    return [[token.id for token in tokens] for tokens in made]


def together(model, budgets, temperature, **options):
    samplers = [nf.Sampler(temperature, stream=i) for i in range(len(PROMPTS))]
    return nf.generate_batch(model, PROMPTS, budgets, samplers, **options)


@every_variant
def test_prompts_of_any_length_past_the_end_of_the_context(cls, flags):
    model, budgets = build(cls, **flags), [30, 3, 12, 0, 9, 20, 1]
    made = together(model, budgets, 1.0)
    assert made == one_at_a_time(model, budgets, 1.0) and [*map(len, made)] == budgets


@pytest.mark.parametrize("options", [{}, {"stop": 4}, {"head": "combined"}])
@pytest.mark.parametrize("temperature", [0, 1.0])
@pytest.mark.parametrize("most", [3, 512])
def test_stopping_other_heads_and_several_batches(options, temperature, most, monkeypatch):
    monkeypatch.setattr(batched, "MOST_SEQUENCES", most)
    model = build(HiLP, noise=0.3)
    assert together(model, 25, temperature, **options) == one_at_a_time(model, [25] * 7, temperature, **options)


def test_the_model_runs_once_a_token_and_not_once_a_sequence():
    model, passes = build(NTP), []
    nf.generate_batch(model, [[1]], 1, [nf.Sampler()])  # the first use also checks the cache
    model.lm.blocks[0].register_forward_hook(lambda *_: passes.append(1))
    made = nf.generate_batch(model, [[1]] * 200, 10, [nf.Sampler(stream=i) for i in range(200)])
    assert len(passes) == 10 and len(set(map(tuple, made))) > 190


@pytest.fixture(scope="module")
def run(text, tmp_path_factory):
    return train(HiLP, text, tmp_path_factory.mktemp("run"), steps=60, lr=0.03).cfg.out


def sampled(capsys, run, *words):
    capsys.readouterr()
    nf.main(HiLP, ["sample", run, "--tokens", "20", *map(str, words)])
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffdef \r\n\r\n    x +=\r\nré"),
        ("a.jsonl", '{"prompt": "def "}\n{"prompt": "    x +=", "text": "no"}\n{"prompt": "ré"}\n'),
        ("a.jsonl", '{"text": "def "}\n{"text": "    x +="}\n{"text": "ré"}\n'),
        ("a.csv", "id,prompt\n1,def \n2,    x +=\n3,ré\n"),
    ],
)
@pytest.mark.parametrize("more", [[], ["--draft", "2"]])
def test_a_file_of_prompts_gives_each_ones_greedy_text_in_order(name, content, more, run, tmp_path, capsys):
    (tmp_path / name).write_bytes(content.encode())
    alone = [sampled(capsys, run, "--prompt", p, "--temperature", 0)[:-1] for p in ("def ", "    x +=", "ré")]
    words = ["--prompts", tmp_path / name, "--temperature", 0, *more]
    lines = sampled(capsys, run, *words, "--num-samples", 2, "--jsonl").splitlines()
    assert [*map(json.loads, lines)] == [{"text": text} for text in alone for _ in range(2)]
    assert sampled(capsys, run, *words).split(f"\n{'-' * 15}\n") == [*alone, ""]


def test_samples_differ_within_and_between_seeds_and_can_be_trained_on(run, tmp_path, capsys):
    words = ["--prompt", "def f", "--temperature", 2, "--jsonl", "--num-samples"]
    first, again, other = (
        sampled(capsys, run, *words, n, "--seed", s).splitlines() for n, s in [(60, 0), (5, 0), (9, 1)]
    )
    assert first[:5] == again and len({*first, *other}) > 65
    (tmp_path / "own.jsonl").write_text("\n".join(first))
    assert train(NTP, tmp_path / "own.jsonl", tmp_path / "run").cfg.tokenizer == "bytes"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("a.txt", b"\n \n", "no prompts"), ("a.jsonl", b'{"q": "a"}', "'prompt'"), ("a.txt", b"caf\xe9", "not UTF-8")],
)
def test_a_bad_file_of_prompts_is_named(name, content, cause, run, tmp_path):
    assert "not a file" in refusal(HiLP, "sample", run, "--prompts", tmp_path / name)
    (tmp_path / name).write_bytes(content)
    message = refusal(HiLP, "sample", run, "--prompts", tmp_path / name)
    assert cause in message and name in message
