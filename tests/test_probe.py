"""Linear probes, on states whose contents are known."""

import json
import math

import numpy as np
import pytest
import torch.nn.functional as F
from methods import build, refusal, train

import nanofuture as nf
from nanofuture.data.opening import open_corpus
from nanofuture.infer.probe import probe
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
