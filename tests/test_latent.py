"""NTP, NextLat and HiLP against their equations."""

import functools

import pytest
import torch
import torch.nn.functional as F
from loops import check_terms, every_chunk, expectation, probabilities, rms, smooth_l1, swiglu, token_loss
from methods import build, gradients, same, train, uneven_batch

import hilp
import nanofuture as nf
from hilp import HiLP
from nextlat import NextLat
from ntp import NTP

WEIGHTS = {"ntp": 1, "latent": 10 / 96, "kl": 0.1, "upper": 1 / 96, "combined": 0.5}  # 16 of the paper's 1,536 channels


def combine(m, kind, a, b):
    return torch.cat([a, b]) if kind == "concat" else (m.W_h.weight @ a) / (1 + (-m.W_e.weight @ b).exp())


def f(m, kind, h, e):
    if kind == "mlp":
        W1, W2, W3 = (m.mlp[i].weight for i in (0, 2, 4))
        return W3 @ F.gelu(W2 @ F.gelu(W1 @ rms(torch.cat([e, h]), m.norm.weight)))
    return swiglu(m.mlp, combine(m.combine, kind, rms(h, m.h_norm.weight), rms(e, m.e_norm.weight)))


def swa(m, window):
    """The window's last state attends over all of it."""
    q, k, v = (window @ m.qkv.weight.T).chunk(3, -1)
    heads, C = [], q.size(1) // m.heads
    for head in range(m.heads):
        part = slice(head * C, (head + 1) * C)
        scores = k[:, part] @ q[-1, part] / C**0.5 + m.order[: len(window), head].flip(0)
        heads.append(probabilities(scores) @ v[:, part])
    return rms(window[-1] + m.out.weight @ torch.cat(heads))


def lower_level(model, batch, h):
    W, d = model.lm.head.weight, model.cfg.horizon

    @functools.cache
    def h_hat(b, t, i):
        if i == 0:
            return h[b, t]
        e = model.lm.embed.weight[batch.tokens[b, t + i]]
        return h_hat(b, t, i - 1) + f(model.dynamics, model.cfg.combine, h_hat(b, t, i - 1), e)

    def latent(i, b, t):
        return smooth_l1(h[b, t + i].detach(), h_hat(b, t, i))

    def kl(i, b, t):
        p, q = probabilities(W.detach() @ h[b, t + i].detach()), probabilities(W.detach() @ h_hat(b, t, i))
        return (p * (p / q).log()).sum()

    steps = range(1, d + 1)
    return {
        "ntp": token_loss(batch, W, h, 1),
        "latent": sum(expectation(batch, i + 1, functools.partial(latent, i), prompt=True) for i in steps) / d,
        "kl": sum(expectation(batch, i + 1, functools.partial(kl, i)) for i in steps) / d,
    }


@every_chunk
def test_ntp(chunk):
    model, batch = build(NTP, logit_chunk=chunk), uneven_batch()
    h = model.lm.states(batch.inputs)["h"]
    check_terms(model, batch, {"ntp": token_loss(batch, model.lm.head.weight, h, 1)}, WEIGHTS)


@every_chunk
@pytest.mark.parametrize(("kind", "horizon"), [("glu_cross", 1), ("concat", 2), ("mlp", 3), ("glu_cross", 18)])
def test_nextlat(chunk, kind, horizon):
    model = build(NextLat, noise=0.2 / horizon, logit_chunk=chunk, combine=kind, horizon=horizon)
    batch = uneven_batch(T=6 if horizon > 16 else 12)
    check_terms(model, batch, lower_level(model, batch, model.lm.states(batch.inputs)["h"]), WEIGHTS)


@every_chunk
@pytest.mark.parametrize("flags", [{}, dict(combine="concat", horizon=2, window=3, lookahead=2)])
def test_hilp(chunk, flags):
    model, batch = build(HiLP, logit_chunk=chunk, **flags), uneven_batch(T=12)
    cfg, h = model.cfg, model.lm.states(batch.inputs)["h"]

    def u(b, t, h=h):
        return swa(model.swa, h[b, max(t - cfg.window + 1, 0) : t + 1])

    def upper(b, t):
        return smooth_l1(u(b, t + cfg.lookahead).detach(), u(b, t) + swiglu(model.upper_dynamics.mlp, u(b, t)))

    sg_h = h.detach()
    fused = [[combine(model.combine, cfg.combine, sg_h[b, t], u(b, t, sg_h)) for t in range(12)] for b in range(4)]
    expected = lower_level(model, batch, h) | {
        "upper": expectation(batch, cfg.lookahead + 1, upper, prompt=True),
        "combined": token_loss(batch, model.combined_head.weight, fused, 1),
    }
    check_terms(model, batch, expected, WEIGHTS)


@every_chunk
@pytest.mark.parametrize("kind", ["glu_cross", "concat"])
def test_who_gets_gradient_from_what(chunk, kind):
    model = build(HiLP, logit_chunk=chunk, combine=kind, horizon=2)
    model.lm.head.weight = torch.nn.Parameter(model.lm.head.weight.detach().clone())
    columns = {
        "backbone": ("lm.embed", "lm.blocks", "lm.norm"),
        "unembedding": ("lm.head",),
        "lower": ("dynamics",),
        "swa": ("swa",),
        "upper": ("upper_dynamics",),
        "combined head": ("combine.", "combined_head"),
    }
    table = {
        "ntp": {"backbone", "unembedding"},
        "latent": {"backbone", "lower"},
        "kl": {"backbone", "lower"},
        "upper": {"backbone", "swa", "upper"},
        "combined": {"swa", "combined head"},
    }
    for term, value in model(uneven_batch())[1].items():
        for name, gradient in gradients(model, value).items():
            (column,) = (column for column, prefixes in columns.items() if name.startswith(prefixes))
            assert bool(gradient.any()) == (column in table[term]), (term, name)


@pytest.mark.parametrize("flags", [{}, dict(combine="concat", horizon=2, optimizer="adamw")])
def test_hilp_without_its_hierarchy_trains_as_nextlat(flags, text, tmp_path):
    flags = flags | dict(dtype="float64", steps=8)
    ours = train(HiLP, text, tmp_path / "a", upper_weight=0, combined_weight=0, **flags).state_dict()
    theirs = train(NextLat, text, tmp_path / "b", **flags).state_dict()
    same({name: ours[name] for name in theirs}, theirs, 1e-9)


def test_the_latent_rate_moves_the_auxiliary_modules_only(text, tmp_path):
    start = train(HiLP, text, tmp_path / "0", lr=0, latent_lr=0).state_dict()
    for backbone in (True, False):
        model = train(HiLP, text, tmp_path / str(backbone), lr=0.01 * backbone, latent_lr=0.01 * (not backbone))
        for name, weight in model.state_dict().items():
            assert torch.equal(weight, start[name]) == (name.startswith("lm.") != backbone), name


@pytest.mark.parametrize(("kind", "predictor"), [("glu_cross", 18_874_368), ("concat", 47_185_920)])
@pytest.mark.parametrize("cls", [NextLat, HiLP])
def test_parameter_counts_at_1b(cls, kind, predictor):
    with torch.device("meta"):
        model = cls(cls.config_class()(size="1b", combine=kind))
    assert sum(p.numel() for p in model.lm.parameters()) == 1_060_190_208
    assert sum(p.numel() for p in model.dynamics.parameters() if p.dim() == 2) == predictor
    if cls is HiLP and kind == "glu_cross":
        assert 190e6 < sum(p.numel() for p in model.parameters()) - 1_060_190_208 < 210e6


def test_window_attention_needs_no_square_tensor():
    with torch.device("meta"):
        module, saved = hilp.SWA(hilp.Config()), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), lambda x: x):
            module(torch.zeros(1, 10**5, 128, requires_grad=True))
    assert max(saved) <= 10**5 * 128


def test_the_combined_head_is_causal_cached_and_scores_its_own_term():
    model, batch, cache = build(HiLP), uneven_batch(rows=1), nf.Cache(16)
    lm = model.language_model("combined")
    with torch.no_grad():
        logits = lm(batch.inputs)
        same(torch.cat([lm(part, cache) for part in batch.inputs.split([2, 1, 6, 1, 6], 1)], 1), logits)
        same(F.cross_entropy(logits[0], batch.tokens[0, 1:]), model(batch)[1]["combined"])
