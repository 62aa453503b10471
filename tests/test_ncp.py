import ncp_ablations
import pytest
import torch
import torch.nn.functional as F
from loops import check_terms, every_chunk, probabilities, rms, token_loss
from methods import EOT, ROOT, build, gradients, needs_packages, same, train, uneven_batch
from ncp_ablations import NCP

import nanofuture as nf
import ncp

every_wiring = pytest.mark.parametrize("residuals", ["none", "irc", "irc+input", "full", "attnres"])


def LN(x):
    x = x - x.mean(-1, keepdim=True)
    return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def over_depth(w, sources):
    return torch.stack([probabilities(rms(v) @ w) @ v for v in torch.stack(sources, dim=1)])


def module(cfg, blocks, links, x, sources, concept=None):
    """One row, (n, D), through one module. Returns its output, each layer's own, and the last layer's input."""

    def cross(link, x):
        for crc, layers in zip(link.crcs, sources, strict=True):
            scores = rms(x, crc.scores[0].weight) @ crc.scores[1].weight.T if len(layers) > 1 else x[:, :1]
            x = x + crc.scale * torch.stack([probabilities(scores[t]) @ layers[:, t] for t in range(len(x))])
        return x

    x = cross(links[0], x) if cfg.residuals == "irc+input" else x
    history = [x]
    if cfg.residuals == "attnres":
        outputs, angles = [], nf.rope_angles(torch.arange(len(x)), cfg.width // cfg.heads)
        for block, link in zip(blocks, links[1:], strict=True):
            z, partial = x, block.attention(rms(x, block.attention_norm.weight)[None], None, None, angles)[0]
            partial = partial + block.mlp(
                rms(over_depth(link.before_mlp.w, [*history, partial]), block.mlp_norm.weight)
            )
            history.append(cross(link.cross, partial if concept is None else partial + link.cross.injection * concept))
            outputs.append(x := over_depth(link.after_block.w, history))
        return x, torch.stack(outputs), z
    for block, link in zip(blocks, links[1:], strict=True):
        z, x = x, block(x[None])[0]
        history.append(x)
        if cfg.residuals != "none":
            norm, first, _, last = link.irc.net
            w = F.gelu(rms(x, norm.weight) @ first.weight.T) @ last.weight.T + link.irc.bias
            x = torch.stack([w[t] @ torch.stack(history)[:, t] for t in range(len(x))])
        x = x if concept is None else x + link.injection * concept
        x = cross(link, x) if cfg.residuals == "full" else x
    return x, torch.stack(history[1:]), z


def reference(model, tokens):
    cfg, lm, k = model.cfg, model.lm, model.cfg.concept_size
    half, books, T = cfg.layers // 2, lm.quantiser.codebooks, len(tokens)

    def pool(x):
        return torch.stack([LN(x[m * k : (m + 1) * k].mean(0)) for m in range(T // k)])

    def shifted(x):
        return torch.stack([x[(p + 1) // k - 1] if p + 1 >= k else 0 * x[0] for p in range(T)])

    h, encoded, _ = module(cfg, lm.blocks[:half], lm.encoder_links, lm.embed.weight[tokens], [])
    c = pool(h)
    x, thought, _ = module(cfg, lm.concept_blocks, lm.concept_links, c, [torch.stack([*map(pool, encoded)])])
    scores = (rms(x, lm.concept_norm.weight) @ lm.quantiser.heads.weight.T).view(len(c), len(books), -1)
    weigh = probabilities if cfg.mixture == "softmax" else lambda z: z
    c_hat = torch.stack([torch.cat([weigh(z) @ book for z, book in zip(row, books)]) for row in scores])
    concept, sources = LN(shifted(c_hat)), [LN(encoded), LN(torch.stack([*map(shifted, thought)]))]
    x, _, z = module(cfg, lm.blocks[half:], lm.decoder_links, LN(h) + lm.a * concept, sources, concept)

    errors = [(c_hat[m - 1] - c[m].detach()).square().mean() for m in range(1, len(c))
              if EOT not in tokens[m * k - 1 : (m + 1) * k - 1]]  # fmt: skip
    nearest = [min((book - segment).square().mean(1)) for row in c.detach()
               for segment, book in zip(row.chunk(len(books)), books)]  # fmt: skip
    closest = [min((part - entry).square().mean(1)) for part, book in zip(c.detach().chunk(len(books), 1), books)
               for entry in book]  # fmt: skip
    return (
        rms(x, lm.norm.weight),
        z,
        rms(shifted(c_hat)),
        *(sum(e) / max(len(e), 1) for e in (errors, nearest, closest)),
    )


@every_chunk
@pytest.mark.parametrize(
    "flags",
    [
        dict(layers=8, future_tokens=3, concept_gate=True),
        dict(residuals="none", mixture="raw", concept_size=3),
        dict(residuals="irc", future_tokens=2, concept_size=1),
        dict(residuals="irc+input", layers=5),
        dict(residuals="attnres", layers=5, future_tokens=2),
    ],
)
def test_against_the_equations(chunk, flags):
    model, batch = (
        build(NCP, logit_chunk=chunk, entries=5, alpha=0.3, beta=0.6, revive_weight=0.2, **flags),
        uneven_batch(T=14),
    )
    h, z, concept, errors, vq, revive = zip(*(reference(model, row) for row in batch.inputs))
    W, z, concept = model.lm.head.weight, torch.stack(z), torch.stack(concept)
    expected = {"ntp": token_loss(batch, W, h, 1), "ncp": sum(errors) / 4, "vq": sum(vq) / 4, "revive": sum(revive) / 4}
    for i, head in enumerate(model.heads):
        state = rms(head(z + model.g[i].tanh() * concept if model.cfg.concept_gate else z), model.lm.norm.weight)
        expected["mtp"] = expected.get("mtp", 0) + token_loss(batch, W, state, i + 2)
    check_terms(model, batch, expected, {"ntp": 1, "ncp": 0.3, "vq": 0.6, "revive": 0.2, "mtp": 1})


@every_wiring
@torch.no_grad()
def test_no_leak_and_cached_equals_uncached_at_every_length_and_after_any_rollback(residuals):
    lm, (tokens, wrong) = build(NCP, residuals=residuals).lm, uneven_batch(rows=2).inputs[:, None, :13]
    full = lm(tokens)
    for n in range(1, 14):
        same(lm(tokens[:, :n]), full[:, :n])
        cache = nf.Cache(16)
        same(lm(tokens[:, :n], cache), full[:, :n])
        if n < 13:
            lm(wrong[:, n:], cache)
            cache.length = n
            same(lm(tokens[:, n:], cache), full[:, n:])


def test_positions_three_to_six_read_the_prediction_made_from_the_first_chunk():
    states, _, c_hat = build(NCP).lm.states_and_concepts(uneven_batch().inputs)
    assert not states["c_hat"][:, :3].any()
    same(states["c_hat"][:, 3:7], c_hat[:, :1].expand(-1, 4, -1))
    same(states["c_hat"][:, 7], c_hat[:, 1])


@every_wiring
def test_vq_moves_only_the_codebooks_and_ncp_reaches_only_earlier_concepts(residuals):
    model, embedded = build(NCP, residuals=residuals), []
    model.lm.embed.register_forward_hook(lambda _, __, e: embedded.append(e))
    terms = model(uneven_batch(rows=1))[1]
    for term in ("vq", "revive"):
        assert [name for name, g in gradients(model, terms[term]).items() if g.any()] == ["lm.quantiser.codebooks"]
    (gradient,) = torch.autograd.grad(terms["ncp"], embedded)
    assert gradient[0].any(-1).tolist() == [True] * 12 + [False] * 4  # the last chunk is only ever a target


def test_the_drafts_are_the_states_that_the_heads_were_trained_on():
    model, batch = build(NCP, future_tokens=3), uneven_batch()
    drafts = list(model.draft(model.lm.states(batch.inputs), batch.ahead))
    losses = [token_loss(batch, model.lm.head.weight, state, k) for k, state in zip((2, 3), drafts, strict=True)]
    same(sum(losses), model(batch)[1]["mtp"])


def test_connections_start_as_the_report_has_them():
    x = [torch.randn(1, 3, 8) for _ in range(3)]
    same(ncp.IRC(8, 3)(x), x[-1], 0)


def test_attnres_starts_as_the_usual_residual_sum_but_for_its_scale():
    lm, tokens = build(NCP, residuals="attnres", layers=4).lm, uneven_batch().inputs
    lm.embed.weight.data *= 10  # or the norms' epsilon would see the scale
    for p in lm.encoder_links.parameters():
        p.data.zero_()
    assert not ncp_ablations.AttnRes(16).w.any()
    same(3 * lm.states(tokens, every_layer=True)["layers"][2], lm.blocks[1](lm.blocks[0](lm.embed(tokens))), 1e-4)


def test_the_matched_baselines_have_20_and_17_layers():
    with torch.device("meta"):
        lm = ncp.NCP(ncp.Config(layers=16)).lm
    assert (len(lm.blocks) + len(lm.concept_blocks), len(lm.blocks) + len(lm.concept_blocks) / lm.k) == (20, 17)


def test_codebook_health():
    model, batch = build(NCP, entries=8), uneven_batch()
    c = model.lm.states_and_concepts(batch.inputs)[1].flatten(0, 1)
    with torch.no_grad():
        model.lm.quantiser.codebooks.fill_(100)[:, 0] = 0
        collapsed = model.evaluate([batch])
        model.lm.quantiser.codebooks.copy_(c[:8].view(8, 2, 8).transpose(0, 1))
        healthy = model.evaluate([batch[:2]])
    assert (collapsed["codebook_used"], collapsed["codebook_perplexity"]) == pytest.approx((1 / 8, 1))
    assert (healthy["codebook_used"], healthy["codebook_perplexity"]) == pytest.approx((1, 8))


@needs_packages("peft")
def test_adaptation(text, tmp_path):
    base, counts = train(NCP, text, tmp_path / "base", residuals="irc").state_dict(), {}
    for adapt in ("vq", "lora", "full"):
        out = str(tmp_path / adapt)
        flags = dict(init_from=str(tmp_path / "base"), adapt=adapt, data=str(ROOT / "README.md"), steps=4, device="cpu")
        nf.train(NCP, **flags, out=out, stop_at=2)
        model = nf.train(NCP, **flags, out=out, resume=True)
        same(nf.load(NCP, out).state_dict(), model.state_dict(), 0)
        after = {name.replace("base_layer.", ""): w for name, w in model.state_dict().items()}
        moved = {name for name in base if not torch.equal(base[name], after[name])}
        assert moved == {"vq": {"lm.quantiser.codebooks", "lm.quantiser.heads.weight"}, "lora": set()}.get(
            adapt, {*base}
        )
        assert all(w.any() for name, w in after.items() if "lora_B" in name)
        counts[adapt] = sum(p.numel() for p in model.parameters() if p.requires_grad)
    assert counts["lora"] == pytest.approx(counts["vq"], rel=0.1)


def test_with_no_flags_the_ablations_are_ncp_py_and_each_opens_what_it_can(text, tmp_path):
    plain = train(ncp.NCP, text, tmp_path / "plain")
    same(train(NCP, text, tmp_path / "none").state_dict(), plain.state_dict(), 0)
    same(nf.load(ncp.NCP, tmp_path / "none").state_dict(), nf.load(NCP, tmp_path / "plain").state_dict(), 0)
    train(NCP, text, tmp_path / "heads", future_tokens=2)
    with pytest.raises(nf.UserError, match="examples/ncp_ablations.py"):
        nf.load(ncp.NCP, tmp_path / "heads")
