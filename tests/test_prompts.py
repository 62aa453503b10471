"""Prompts that end where no token would."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from methods import build, needs_packages, train

import nanofuture as nf
from hilp import HiLP
from nanofuture.infer.prompts import heal
from ntp import NTP

SENTENCE = " we walked along the riverbank until the café closed, and slept."


@pytest.fixture(scope="module")
def run(tmp_path_factory, reference_data):
    folder = tmp_path_factory.mktemp("river")
    (folder / "a.txt").write_text(SENTENCE * 50, encoding="utf-8")
    flags = dict(tokenizer="gpt2", steps=100, lr=0.03, batch_size=2, width=32, eval_tokens=16, latent_weight=1.0)
    return train(HiLP, folder / "a.txt", folder / "run", **flags).cfg.out


@pytest.mark.parametrize("more", [[], ["--draft", "3"]])
@pytest.mark.slow
def test_a_known_sentence_survives_every_cut(run, more, capsys):
    for cut in range(len(" we walked"), len(SENTENCE), 1 if more else 3):
        nf.main(HiLP, ["sample", run, "--prompt", SENTENCE[:cut], "--temperature", "0", "--tokens", "4", *more])
        text = capsys.readouterr().out.removesuffix("\n")
        assert (SENTENCE * 2).startswith(text) and len(text) > cut + 4


def test_the_budget_counts_a_token_that_adds_text(run, capsys):
    for prompt, budget, text in [("ri", 0, "ri"), ("ri", 1, "river"), ("river", 1, "riverbank")]:
        nf.main(
            HiLP,
            ["sample", run, "--prompt", f"we walked along the {prompt}", "--temperature", "0", "--tokens", str(budget)],
        )
        assert capsys.readouterr().out == f"we walked along the {text}\n"


def test_an_ending_is_drawn_by_its_probability_given_the_prompts_text():
    words = [b"x", b"a", b"b", b"ab", b"abc", b"bc", b"c"]
    codec = SimpleNamespace(vocabulary=dict(enumerate(words)), alphabetical=sorted((w, i) for i, w in enumerate(words)))
    codec.model = None
    model, sampler = build(NTP, noise=0.1), nf.Sampler()

    def p(ids):
        return model.lm(torch.tensor([ids[:-1]]))[0].softmax(-1)[range(len(ids) - 1), ids[1:]].prod().item()

    exact = {ids: p(ids) for ids in [(0, 3), (0, 4), (0, 1, 2), (0, 1, 5)]}  # all that spell "xab" and stop there
    drawn = Counter(tuple(ids) for ids, _ in heal(model, codec, [[0, 1, 2]] * 1500, [sampler] * 1500))
    shares = np.array([*exact.values()]) / sum(exact.values())
    assert drawn.keys() <= exact.keys()
    assert np.all(abs([drawn[ids] for ids in exact] - 1500 * shares) < 4 * np.sqrt(1500 * shares * (1 - shares)) + 1)


@needs_packages("lm_eval")
def test_the_harness_scores_a_merged_token_and_continues_a_cut_word(run):
    from nanofuture.extras.harness import Adapter

    model = nf.load(HiLP, run)
    adapter, ids = Adapter(model), nf.Tokenizer("gpt2").encode("we walked along the river").tolist()
    pairs = [("we walked along the", " river"), ("we walked along the ", "river"), ("we walked along the ri", "ver")]
    *right, wrong = adapter.loglikelihood([SimpleNamespace(args=pair) for pair in [*pairs, (pairs[2][0], "ch")]])
    log_p = model.lm(torch.tensor([ids[:-1]]))[0, -1].log_softmax(-1)[ids[-1]].item()
    assert right == [(pytest.approx(log_p, abs=1e-5), True)] * 3 and wrong[0] < -5 and not wrong[1]
    request = SimpleNamespace(args=(pairs[2][0], {"until": [" the"], "max_gen_toks": 5}))
    assert adapter.generate_until([request]) == ["verbank until"]
