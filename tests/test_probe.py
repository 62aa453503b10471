"""Linear probes, on states whose contents are known."""

import json
import math

import numpy as np
import pytest
import topics
import torch
import torch.nn.functional as F
from methods import build, needs_packages, refusal, train

import nanofuture as nf
import reproduce
from nanofuture.data.opening import open_corpus
from nanofuture.extras.probe import probe
from ntp import NTP


def test_a_probe_finds_what_the_state_holds_and_no_more(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("".join(np.random.default_rng(0).choice(list("abcd"), 40_000)))
    model = build(NTP, vocab_size=257, batch_size=64, seq_len=64)
    # The state at t is made to hold x_{t+2}, on a scale that would defeat a probe that did not standardise it.
    monkeypatch.setattr(model.lm, "states", lambda x: {"h": 1e-3 * F.one_hot(x.roll(-2, 1) % 4, 4) + 5})
    found = probe(model, open_corpus(tmp_path / "a.txt"), 3, 2**14)
    assert found["accuracy"] == pytest.approx([0.25, 0.99, 0.25], abs=0.03)
    assert found["loss"] == pytest.approx([math.log(4), 0.1, math.log(4)], abs=0.1)


def test_the_command_matches_the_models_own_head_one_token_ahead(text, tmp_path, capsys):
    train(NTP, text, tmp_path, steps=150, lr=0.03, batch_size=16)
    nf.main(NTP, ["eval", str(tmp_path), "--json"])
    own = json.loads(capsys.readouterr().out)["val_loss"]
    nf.main(NTP, ["probe", str(tmp_path), "--ahead", "4", "--tokens", "4000", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert found.keys() == {"accuracy", "loss"} and len(found["loss"]) == 4
    assert found["loss"][0] == pytest.approx(own, abs=0.15) and found["loss"][3] > found["loss"][0]
    assert "the context, 16" in refusal(NTP, "probe", tmp_path, "--ahead", 17)


@needs_packages("matplotlib")
def test_several_runs_are_plotted_and_a_strangers_script_is_not_run(text, tmp_path):
    runs = [str(train(NTP, text, tmp_path / name, batch_size=64, seq_len=64).cfg.out) for name in "ab"]
    reproduce.main(["compare", *runs, "--probe", "--out", str(tmp_path)])
    assert (tmp_path / "probes.png").stat().st_size > 10_000
    config = tmp_path / "b/config.json"
    config.write_text(config.read_text().replace('"ntp.py"', '"theirs.py"'))
    with pytest.raises(SystemExit, match="theirs.py; use that script's own probe"):
        reproduce.main(["compare", runs[1], "--probe", "--out", str(tmp_path)])


def test_the_topics_text_follows_the_tables_that_its_ideal_observer_uses():
    hidden, words = topics.draw(4000, 40, seed=0)
    for table, before, after in [(topics.WORD, hidden, words), (topics.NEXT_TOPIC, hidden[:, :-1], hidden[:, 1:])]:
        counts = np.zeros(table.shape)
        np.add.at(counts, (before, after), 1)
        assert counts / counts.sum(1, keepdims=True) == pytest.approx(table, abs=0.012)
    beliefs = topics.ideal_beliefs(words)  # true probabilities are calibrated
    assert (beliefs.argmax(-1) == hidden).mean() == pytest.approx(beliefs.max(-1).mean(), abs=0.005)
    labels = torch.arange(64)
    assert [topics.information(labels % 8, other) for other in (labels % 4, labels // 8)] == pytest.approx(
        [2, 0], abs=1e-5
    )


def test_the_topics_measures_read_the_right_positions(monkeypatch):
    model = build(NTP, torch.float32, vocab_size=257, seq_len=32)
    hidden = torch.from_numpy(topics.draw(64, 8, seed=1)[0]).repeat_interleave(4, dim=1)
    hidden[:, 3::4] = 0  # at a word's end, which the probe must leave out
    monkeypatch.setattr(model.lm, "states", lambda x: {"h": F.one_hot(hidden, 8).float()})
    monkeypatch.setattr(model.lm.head, "forward", lambda h: 50 * h)
    model.draft = lambda _, ahead: (F.one_hot(ahead(k + 1), 257).float() for k in range(1, 9))  # it cheats
    found = topics.measure(model, 64)
    assert found["probe"] == 1 and found["rollout"] < 1e-6
