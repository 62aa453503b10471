"""A user's own task: in a file, as an instance, and as pairs. And A5, whose targets are not its inputs."""

import csv
import itertools
import json
import math
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from methods import OBJECTIVES, ROOT, argv, every_objective, needs, plan, python_in, refusal, same
from test_tasks import SMALL, Scripted

import nanofuture as nf
from nanofuture.data.opening import open_corpus
from nanofuture.infer.validation import validate
from nanofuture.training.folder import RunFolder
from nextlat import NextLat
from ntp import NTP

SOURCE = python_in("docs/tasks.md")[0]  # reverses a word
QUICK = SMALL | dict(steps=4, batch_size=4)
FIELDS = dict(prompt_field="q", answer_field="a")


@pytest.fixture
def task(tmp_path, monkeypatch):
    """The documented task, which here leaves a trace whenever it is run."""
    monkeypatch.chdir(tmp_path)
    Path("task.py").write_text(SOURCE + "\nopen('ran', 'a').close()\n")
    return "task.py"


def spelled(batches):
    """Each sequence's prompt, and its scored tokens."""
    pairs = []
    for batch in batches:
        for row, scored in zip(batch.tokens.tolist(), batch.scored.tolist()):
            *answer, end = itertools.compress(row, scored)
            assert end == 256
            pairs.append((bytes(row[: scored.index(True)]).decode(), bytes(answer).decode()))
    return pairs


def test_only_answers_are_scored_and_no_tested_prompt_trains(task):
    cfg, corpus = plan(NTP, dict(data=task))
    train, test = spelled(corpus.batch(cfg, step) for step in range(100)), spelled(corpus.validation(cfg))
    assert all(prompt == answer[::-1] + "=" for prompt, answer in train + test)
    assert {len(answer) for _, answer in train} == {1, 2, 3, 4, 5, 6} and not set(train) & set(test)
    assert (cfg.seq_len, cfg.max_context) == (13, 21)


@pytest.mark.parametrize("micro_batch", [7, 999])
def test_accuracy_needs_the_whole_answer_and_its_end_in_each_split(task, micro_batch):
    def accuracies(answer_to):
        def choices(text):
            word, _, so_far = text.partition("=")
            return answer_to(word)[len(so_far) :][:1]

        model.lm = Scripted(cfg, choices)
        found = validate(model, corpus, 200 * cfg.seq_len)
        return found["accuracy"], found["accuracy_long"]

    cfg, corpus = plan(NTP, dict(data=task, device="cpu", micro_batch=micro_batch))
    model, short = NTP(cfg), np.mean([len(answer) <= 4 for _, answer in corpus.tests["test"][:200]])
    assert accuracies(lambda word: word[::-1]) == (1, 1) and accuracies(lambda word: word[::-1] + "a") == (0, 0)
    assert accuracies(lambda word: word[::-1][:4]) == (pytest.approx(short), 0) and 0 < short < 1


def test_sample_says_when_a_flag_does_not_apply_to_the_test_prompts(task, capsys):
    nf.train(NextLat, data=task, out="run", **QUICK)
    for words, said in [([], False), (["--draft", "2"], True), (["--draft", "2", "--prompt", "abc="], False)]:
        capsys.readouterr()
        nf.main(NextLat, ["sample", "run", *words])
        assert ("--draft applies only with --prompt" in capsys.readouterr().err) == said


def test_a_run_resumes_and_opens_but_never_runs_a_file_that_the_user_has_not_named(task, capsys):
    whole = nf.train(NextLat, data=task, out="whole", **QUICK)
    nf.train(NextLat, data=task, out="run", stop_at=2, **QUICK)
    nf.main(NextLat, ["--resume", "--out", "run"])
    same(nf.load(NextLat, "run").state_dict(), whole.state_dict(), 0)
    assert Path("run/task.py").read_text() == Path(task).read_text() and "accuracy_long" in RunFolder("run").lines()[-1]
    commands = [["eval", "--eval-tokens", "99"], ["inspect"], ["sample"], ["probe", "--tokens", "99", "--ahead", "1"]]
    for command, *words in commands:
        nf.main(NextLat, [command, "run", *words])

    info = json.loads(Path("run/config.json").read_text())
    Path("theirs").mkdir()
    shutil.copy2(task, "theirs/task.py")
    Path("ran").unlink()
    for path in ("run/task.py", "theirs/task.py"):  # as a stranger's run might have it
        Path("run/config.json").write_text(json.dumps(info | {"flags": info["flags"] | {"data": path}}))
        for command, *words in commands:
            assert "name it with --data" in refusal(NextLat, command, "run", *words)
        assert "name it with --data" in refusal(NextLat, "--resume", "--out", "run", "--steps", 9)
        assert "name it with --data" in refusal(NextLat, "--init-from", "run")
        nf.main(NextLat, ["sample", "run", "--prompt", "abc=", "--tokens", "3"])
    assert not Path("ran").exists()
    for command, *words in commands:
        nf.main(NextLat, [command, "run", *words, "--data", "theirs/task.py"])
    nf.main(NextLat, ["--resume", "--out", "run", "--steps", "6", "--data", "theirs/task.py"])


def test_an_edited_task_does_not_resume_a_run(task):
    nf.train(NTP, data=task, out="run", stop_at=2, **QUICK)
    Path(task).write_text(SOURCE.replace("word[::-1]", "word"))
    assert "digest" in refusal(NTP, "--resume", "--out", "run", "--data", task)


def test_init_from_keeps_the_objectives_flags_on_the_same_task_however_it_is_named(task):
    nf.train(NextLat, data=task, out="run", combine="mlp", **QUICK)
    Path("beside_the_task.py").touch()
    Path(task).write_text(SOURCE + "\nimport beside_the_task\n")
    assert plan(NextLat, dict(init_from="run", data="./task.py"))[0].combine == "mlp"


@pytest.mark.parametrize("script", ["nextlat", "hilp"])
def test_a_users_task_keeps_the_width_scaled_weight_of_the_latent_loss(script, task):
    cfg, _ = plan(OBJECTIVES[script], dict(data=task, width=96))
    assert (cfg.latent_weight, cfg.latent_lr) == (10 / 16, 4e-3)


def test_an_instance_trains_as_its_file_does(task):
    instance = runpy.run_path(task)["Reverse"]()
    model = nf.train(NTP, data=instance, out="instance", **QUICK)
    same(model.state_dict(), nf.train(NTP, data=task, out="file", **QUICK).state_dict(), 0)
    assert "=" in str(nf.inspect(model))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("pass", "needs a method example"),
        ("def example(self, rng, split): return 'a', 1", "two strings"),
        ("def example(self, rng, split): return 'a', 'b'", "hold_out = False"),
        ("def example(self, rng, split): return str(random.random()), 'b'", "all randomness from `rng`"),
        ("hold_out = False\n  def example(self, rng, split): return '', 'b'", "empty prompt"),
        ("vocabulary = ['1']\n  def example(self, rng, split): return str(rng.rand()), '1'", "no token for"),
        ("vocabulary = ['1', '1']", "each once"),
        ("splits = 'long'", "must list names"),
        ("def __init__(self, n): pass", "task = Mine(...)"),
        ("def example(:", "line 3"),
    ],
)
def test_a_mistake_in_a_task_is_named(body, cause, tmp_path):
    (tmp_path / "mine.py").write_text(f"import random, nanofuture as nf\nclass Mine(nf.Task):\n  {body}\n")
    assert cause in refusal(NTP, "--data", tmp_path / "mine.py", "--out", tmp_path / "run")


def test_another_python_file_is_text_and_is_not_run(tmp_path):
    (tmp_path / "a.py").write_text(
        "raise SystemExit\nclass Job(Task): pass\n" + "".join(f"x{i} = {i}\n" for i in range(200))
    )
    assert len(open_corpus(tmp_path / "a.py").train) > 1000


def test_a_rare_example_beyond_the_context_is_left_out_whole(capsys):
    class Rare(nf.Task):
        def example(self, rng, split):
            return f"{rng.randint(10**6):06}", "ab" * (20 if rng.rand() < self.chance_of_long else 1)

    task = Rare()
    task.chance_of_long = 0
    cfg, corpus = plan(NTP, dict(data=nf.data.task_files.named(task)))
    task.chance_of_long = 0.5
    assert {answer for _, answer in spelled([corpus.batch(cfg, 0)])} == {"ab"}
    assert "46 tokens is left out" in capsys.readouterr().err


def test_countdown_accepts_any_right_equations_and_no_wrong_ones(tmp_path):
    corpus = open_corpus(ROOT / "examples/countdown.py")
    for prompt, answer in corpus.tests["test"][:300]:
        assert corpus.task.score(prompt, answer, "") and len(corpus.tokenizer.encode(prompt + answer)) == 35
        assert all(eval(equation.replace("=", "==")) for equation in answer.split(","))
    right = ["83-14=69,91-88=3,69/3=23", "91-88=3,83-14=69,69/3=23"]
    wrong = ["", "83-14=69,69/3=23", "83-14=69,91-88=3,69-3=23", "83-14=69,91-88=3,69-3=66", "91-88=3,91-88=3,69/3=23"]
    assert [corpus.task.score("14,83,88,91,23|__", text, "") for text in right + wrong] == [True] * 2 + [False] * 5

    shutil.copy(ROOT / "examples/countdown.py", tmp_path)
    nf.train(NTP, data=tmp_path / "countdown.py", out=tmp_path / "run", **QUICK)
    (tmp_path / "countdown.py").unlink()
    assert nf.Tokenizer(nf.load(NTP, tmp_path / "run").cfg.tokenizer).encode("999,9").tolist() == [998, 1004, 8]


PAIRS = [(f"{a}+{b}=", str(a + b)) for a in range(0, 120, 7) for b in range(0, 120, 9)]


def saved(path, pairs):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([("a", "id", "q"), *((a, i, q) for i, (q, a) in enumerate(pairs))])
        else:
            file.writelines(json.dumps({"q": q, "a": int(a) if len(a) == 2 else a}) + "\r\n" for q, a in pairs)
    return str(path)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_each_pair_trains_once_an_epoch_or_is_tested(name, tmp_path):
    cfg, corpus = plan(NTP, dict(data=saved(tmp_path / name, PAIRS * 2), batch_size=2, **FIELDS))
    test = spelled(corpus.validation(cfg))
    n = len(PAIRS) - len(test) // 2
    first, second = (spelled(corpus.batch(cfg, step) for step in range(i * n, (i + 1) * n)) for i in range(2))
    assert sorted(first + test) == sorted(PAIRS * 2) and not set(first) & set(test) and 20 < len(test) < 100
    assert sorted(first) == sorted(second) and first != second


def test_pairs_validate_on_a_named_file_and_eval_scores_all_of_another(tmp_path, capsys):
    train, val = saved(tmp_path / "a.jsonl", PAIRS), saved(tmp_path / "b.csv", PAIRS[:9])
    nf.train(NTP, data=train, val_data=val, out=tmp_path / "run", **FIELDS, **QUICK)
    assert "9 training pairs have a prompt that is tested" in capsys.readouterr().err
    other = saved(tmp_path / "c.jsonl", [("1000000+1000000=", "2000000"), ("1+1=", "2")])
    for words, tokens in [([], sum(len(a) + 1 for _, a in PAIRS[:9])), (["--data", other], 10)]:
        nf.main(NTP, ["eval", str(tmp_path / "run"), "--json", *words])
        found = json.loads(capsys.readouterr().out)
        assert found["scored_tokens"] == tokens and "accuracy" in found


@pytest.mark.parametrize(
    ("pairs", "flags", "cause"),
    [
        (PAIRS, dict(seq_len=4), "needs --seq-len 11"),
        (PAIRS, dict(answer_field="b"), "no field 'b'"),
        ([*PAIRS, ("", "1")], {}, f"line {len(PAIRS) + 1}"),
        (PAIRS[:1], {}, "too few distinct prompts"),
    ],
)
def test_bad_pairs_are_refused(pairs, flags, cause, tmp_path):
    assert cause in refusal(NTP, *argv(data=saved(tmp_path / "a.jsonl", pairs), out=tmp_path / "run", **FIELDS | flags))


GROUP = [p for p in itertools.permutations(range(5)) if round(np.linalg.det(np.eye(5)[list(p)])) == 1]
LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ01234567"


def product(text):
    """Of the elements that these letters stand for, by following five things through each in turn."""
    places = list(range(5))
    for letter in text:
        places = [GROUP[LETTERS.index(letter)][place] for place in places]
    return LETTERS[GROUP.index(tuple(places))]


def test_a5s_target_at_each_element_is_the_product_so_far():
    cfg, corpus = plan(NTP, dict(data="a5-3"))
    for batch, n in [(corpus.batch(cfg, 0)[:40], 3), (next(corpus.testing(cfg, "long"))[0][:40], 6)]:
        assert batch.valid(1).tolist() == [[False] + [True] * n] * 40
        for x, y, later in zip(*(t.tolist() for t in (batch.inputs, batch.ahead(1), batch.input_ahead(1)))):
            text = bytes(x).decode()
            assert text[0] == "=" and later[:-1] == x[1:]
            assert bytes(y[1:]).decode() == "".join(product(text[1 : t + 1]) for t in range(1, n + 1))


def test_the_dynamics_are_scored_alone_from_the_first_state(monkeypatch):
    cfg, corpus = plan(NextLat, dict(data="a5-2", device="cpu", width=264, layers=1))
    model, table = NextLat(cfg), torch.zeros(264, 264, dtype=torch.long)
    for a, b in itertools.product(LETTERS, LETTERS):
        table[ord(a), ord(b)] = ord(product(a + b))
    table[ord("=")] = torch.arange(264)
    model.lm.embed.weight.data = model.lm.head.weight.data = torch.eye(264)[:257]  # so it predicts its own input
    monkeypatch.setattr(model.dynamics, "forward", lambda h, e: torch.eye(264)[table[h.argmax(-1), e.argmax(-1)]])
    found = validate(model, corpus, 900)
    assert found["dynamics_accuracy"] == found["dynamics_accuracy_long"] == 1
    assert found["accuracy"] == pytest.approx(1 / 60, abs=0.02) and found["accuracy_long"] < 0.01


@every_objective
def test_every_objective_trains_on_a5(cls, tmp_path, capsys):
    nf.main(cls, argv(data="a5-4", out=tmp_path, **QUICK | needs(cls)))
    nf.main(cls, ["inspect", str(tmp_path)])
    capsys.readouterr()
    nf.main(cls, ["eval", str(tmp_path), "--json", "--eval-tokens", "200"])
    found = json.loads(capsys.readouterr().out)
    assert len(found["accuracy_by_position"]) == 8 and math.isfinite(found["val_loss"])
    assert ("dynamics_accuracy_long" in found) == (cls in (OBJECTIVES["nextlat"], OBJECTIVES["hilp"]))
