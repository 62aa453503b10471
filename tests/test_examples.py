"""examples/top.py and examples/block_drafter.py, against their equations and as users run them."""

import json
import math
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from block_drafter import BlockDrafter
from loops import check_terms, every_chunk, expectation, is_target, probabilities, rms, swiglu, token_loss
from methods import EOT, OBJECTIVES, ROOT, SHAPE, argv, build, refusal, run, same, train, uneven_batch
from ncp_ablations import NCP
from top import TOP

import nanofuture as nf
from nanofuture.training.meter import estimate

RELEASED = Path(__file__).parent / "released/60a3ebc"


@every_chunk
@pytest.mark.parametrize("W", [1, 5, 20])
def test_top_against_dense_targets(chunk, W):
    model, batch = build(TOP, logit_chunk=chunk, window=W, top_weight=0.7), uneven_batch(T=12)
    h = model.lm.states(batch.inputs)["h"]

    def listwise(b, t):
        y = torch.full((11,), -math.inf, dtype=torch.float64)
        for j in range(W, 0, -1):  # a nearer appearance overwrites a later one
            if is_target(batch, b, t, j):
                y[batch.tokens[b, t + j]] = W - j
        return -(probabilities(y) * probabilities(model.top_head.weight @ h[b, t]).log()).sum()

    expected = {"ntp": token_loss(batch, model.lm.head.weight, h, 1), "top": expectation(batch, 1, listwise)}
    check_terms(model, batch, expected, {"ntp": 1, "top": 0.7})


def test_top_never_holds_the_logits_of_a_real_vocabulary():
    cfg = TOP.config_class()(vocab_size=100_352, seq_len=512, device="cpu")
    assert estimate(TOP, cfg)["activation_bytes"] < 0.5 * 4 * 8 * 512 * 100_352


def turned(x, position):
    """RoPE, as a product of complex numbers."""
    half = len(x) // 2
    z = torch.complex(x[:half], x[half:]) * torch.exp(1j * position * 10_000 ** (-torch.arange(half) / half))
    return torch.cat([z.real, z.imag])


def one_block(model, tokens):
    """s_1 ... s_K after `tokens`, whose last is the anchor. It is given nothing later, so it cannot leak."""
    states, n = model.lm.states(tokens[None, :-1]), len(tokens) - 1
    context = rms(torch.cat([rms(states["z"][0]), states["h"][0]], 1) @ model.W_c.weight.T, model.context_norm.weight)
    x = torch.stack([rms(model.lm.embed.weight[tokens[-1]]), *[model.mask] * model.cfg.block_tokens])
    for layer in model.draft_layers:
        x = x + layer.g * rms(states["c_hat"][0, -1]) if model.cfg.concept_gate else x
        slots, heads = rms(x, layer.attention_norm.weight), []
        k, v = (torch.cat([context, slots]) @ layer.kv.weight.T).chunk(2, 1)
        for q_h, k_h, v_h in zip((slots @ layer.q.weight.T).chunk(2, 1), k.chunk(2, 1), v.chunk(2, 1)):
            keys = torch.stack([turned(rms(key, layer.k_norm.weight), p) for p, key in enumerate(k_h)])
            queries = [turned(rms(q, layer.q_norm.weight), n + j) for j, q in enumerate(q_h)]
            heads.append(torch.stack([probabilities(keys @ q / 8**0.5) @ v_h for q in queries]))
        x = x + torch.cat(heads, 1) @ layer.out.weight.T
        x = x + torch.stack([swiglu(layer.mlp, rms(slot, layer.mlp_norm.weight)) for slot in x])
    return rms(x[1:], model.draft_norm.weight)


@pytest.mark.parametrize(
    "flags", [{}, dict(target_script="ncp.py --concept-size 2", concept_gate=True, draft_layers=2)]
)
def test_the_drafter_against_one_block_at_a_time(flags):
    model, batch = build(BlockDrafter, block_tokens=3, gamma=2, anchors=3, **flags), uneven_batch(T=9)
    s = [[one_block(model, row[: t + 2]) for t in range(9)] for row in batch.tokens]
    drafts = torch.stack(list(model.draft(model.lm.states(batch.inputs), batch.ahead)), dim=2)
    same(drafts, torch.stack([torch.stack(row) for row in s]), 1e-5)  # the angles are in fp32

    total, w = 0, probabilities(torch.tensor([-0.5, -1, -1.5]))
    for b, noise in enumerate(batch.random()):
        drawn = sorted((t for t in range(9) if is_target(batch, b, t, 2)), key=lambda t: -noise[t])[:3]
        for j in (1, 2, 3):
            p = [probabilities(model.lm.head.weight @ s[b][t][j - 1])[batch.tokens[b, t + 1 + j]]
                 for t in drawn if is_target(batch, b, t, 1 + j)]  # fmt: skip
            total += w[j - 1] * sum(-x.log() for x in p) / max(len(p), 1) / 4
    same(model(batch)[0], total, 1e-5)


def test_the_gate_starts_shut():
    gated, plain = (
        build(BlockDrafter, noise=0, tie=True, target_script="ncp.py", concept_gate=g) for g in (True, False)
    )
    same(gated(uneven_batch())[0], plain(uneven_batch())[0], 0)
    assert gated.draft_layers[0].g is not None


def test_no_guess_reads_a_later_token():
    model, tokens = build(BlockDrafter, target_script="ncp.py", concept_gate=True), uneven_batch().tokens

    def guesses(tokens):
        batch = nf.Batch.of(tokens)
        return torch.stack(list(model.draft(model.lm.states(batch.inputs), batch.ahead)), dim=2)

    before = guesses(tokens)
    for anchor in range(1, 17):
        changed = tokens.clone()
        changed[:, anchor] = (changed[:, anchor] + 1) % EOT
        after = guesses(changed)
        same(after[:, : anchor - 1], before[:, : anchor - 1])
        assert (after[:, anchor - 1] - before[:, anchor - 1]).abs().max() > 1e-3


def drafter_for(target, out, **flags):
    return nf.train(BlockDrafter, init_from=str(target), out=str(out), **dict(steps=3, batch_size=2) | flags)


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        *((script, {}) for script in ("ntp", "mtp", "nextlat", "hilp", "top")),
        ("fsp", dict(summary="revlm")),
        ("ncp_ablations", dict(residuals="attnres", concept_size=2, entries=7)),
    ],
)
def test_any_run_gets_a_drafter_that_leaves_it_alone_and_opens_by_itself(script, flags, text, tmp_path, capsys):
    def sample(cls, folder, *words):
        capsys.readouterr()
        nf.main(
            cls, ["sample", str(tmp_path / folder), "--prompt", "def", "--temperature", "0", "--tokens", "30", *words]
        )
        return capsys.readouterr().out

    target = train(OBJECTIVES[script], text, tmp_path / "target", **flags)
    expected = sample(OBJECTIVES[script], "target")
    model = drafter_for(tmp_path / "target", tmp_path / "drafter", stop_at=2, concept_gate="ncp" in script)
    assert model.cfg.data == text and "differs" not in capsys.readouterr().err
    shutil.rmtree(tmp_path / "target")
    (tmp_path / "drafter").rename(tmp_path / "moved")
    nf.train(BlockDrafter, out=str(tmp_path / "moved"), resume=True)
    same(nf.load(BlockDrafter, tmp_path / "moved").lm.state_dict(), target.lm.state_dict(), 0)
    assert sample(BlockDrafter, "moved", "--draft", "7") == expected


def test_a_released_run_gets_one_too(text, tmp_path):
    model = drafter_for(RELEASED / "ncp", tmp_path / "first", data=text, concept_gate=True)
    same(model.lm.state_dict(), nf.load(NCP, RELEASED / "ncp").lm.state_dict(), 0)
    same(drafter_for(tmp_path / "first", tmp_path / "further", lr=0).state_dict(), model.state_dict(), 0)


@pytest.mark.slow
def test_a_drafter_learns_to_draft_for_a_plain_model(text, tmp_path, capsys):
    train(OBJECTIVES["ntp"], text, tmp_path / "ntp", steps=150, lr=0.03)
    found = []
    for steps in (1, 200):
        drafter_for(tmp_path / "ntp", tmp_path / str(steps), steps=steps, batch_size=4, lr=0.03)
        nf.main(BlockDrafter, ["eval", str(tmp_path / str(steps)), "--json"])
        found.append(json.loads(capsys.readouterr().out))
    assert found[1]["rollout_ce"][0] < found[0]["rollout_ce"][0] - 2
    assert found[1]["accepted_per_step_sampled"] > found[0]["accepted_per_step_sampled"] + 0.3


def test_the_drafter_refuses(text, tmp_path):
    target = train(OBJECTIVES["ntp"], text, tmp_path / "ntp").cfg.out
    assert "add --init-from RUN" in refusal(BlockDrafter, "--out", tmp_path / "none")
    assert "a run of ncp.py" in refusal(
        BlockDrafter, "--init-from", target, "--concept-gate", "--out", tmp_path / "none"
    )
    assert "--block-tokens must be" in refusal(BlockDrafter, "--init-from", target, "--seq-len", 4)
    assert "not a script's name" in refusal(BlockDrafter, "--target-script", "ntp.py '", "--data", text)
    train(OBJECTIVES["fsp"], text, tmp_path / "fsp", summary="revlm")
    words = ["--init-from", tmp_path / "fsp/teacher", "--out", tmp_path / "none"]
    assert "a run of ReverseLM" in refusal(BlockDrafter, *words)
    assert not (tmp_path / "none").exists()


def test_a_drafter_says_whose_data_and_loss_it_reports_and_keeps_its_targets_script(text, tmp_path, capsys):
    target = train(OBJECTIVES["ntp"], text, tmp_path / "ntp").cfg.out
    nf.main(BlockDrafter, argv(init_from=target, steps=1, out=tmp_path / "drafter"))
    out, err = capsys.readouterr()
    assert out.startswith("val_draft ") and "was frozen" in out and f"the data is that of {target}" in err
    assert (tmp_path / "drafter/ntp.py").read_text() == (ROOT / "ntp.py").read_text()
    again = drafter_for(tmp_path / "drafter", tmp_path / "task", data="star-2-3", eval_tokens=64).cfg
    assert (again.target_script, again.block_tokens) == ("ntp.py", 2)


def test_a_users_own_model_is_found_by_name_kept_and_never_run_from_a_stored_path(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text((ROOT / "ncp.py").read_text().replace("r + self.a", "r - self.a"))
    options = dict(cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    run(sys.executable, "mine.py", *argv(**SHAPE, data=text, steps=2, out="target"), **options)
    model = drafter_for("target", "drafter")
    tokens = uneven_batch().inputs
    assert (model.lm(tokens) - nf.load(NCP, "target", allow_changed_code=True).lm(tokens)).abs().max() > 1e-4
    assert Path("drafter/mine.py").read_text() == Path("mine.py").read_text()

    Path("mine.py").unlink()
    config = Path("drafter/config.json")
    config.write_text(config.read_text().replace('"mine.py --', '"drafter/mine.py --'))
    assert "to ./mine.py" in refusal(BlockDrafter, "sample", "drafter")
    assert (
        "were drafted" in run(sys.executable, "drafter/method.py", "sample", "drafter", "--draft", 2, **options).stderr
    )
