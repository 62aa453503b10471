"""--freeze, and what makes it quick: reused states, a shortlist of tokens, and packed weights."""

import collections

import pytest
import torch
import torch.nn.functional as F
from methods import OBJECTIVES, VARIANTS, build, refusal, same, train

import nanofuture as nf
from nanofuture.data.opening import open_corpus
from nanofuture.fast import onednn
from nanofuture.infer.validation import evaluating
from nanofuture.training.folder import RunFolder
from ncp import NCP
from nextlat import NextLat
from ntp import NTP

TOKENS = torch.randint(257, (2, 16), generator=torch.Generator().manual_seed(0))
WITH_OWN_PARTS = {
    name: (cls, flags)
    for name, (cls, flags) in VARIANTS.items()
    if cls is not NTP and flags.get("future_tokens") != 1 and flags.get("residuals") != "attnres"
    if not flags.keys() & {"layers", "qk_norm", "target_script"}
}


@pytest.fixture(scope="module")
def parent(text, tmp_path_factory):
    return train(NTP, text, tmp_path_factory.mktemp("parent"), steps=40, lr=0.03)


@pytest.mark.parametrize(("cls", "flags"), WITH_OWN_PARTS.values(), ids=WITH_OWN_PARTS)
def test_only_the_objectives_own_parts_train(cls, flags, parent, text, tmp_path):
    flags = dict(flags, init_from=parent.cfg.out, freeze=True, keep_every=1, draft_vocab=100)
    model, backbone = train(cls, text, tmp_path, **flags), parent.lm.state_dict()
    same({name: model.lm.state_dict()[name] for name in backbone}, backbone, 0)
    first, saved = nf.load(cls, tmp_path / "checkpoint-1.pt").state_dict(), RunFolder(tmp_path).restore()
    assert any(not torch.equal(first[name], weight) for name, weight in model.state_dict().items())
    assert not {f"lm.{name}" for name in backbone} & saved["optimizer"].keys()


def test_freeze_needs_a_backbone_and_something_to_train(parent, tmp_path):
    assert "--init-from" in refusal(NextLat, "--freeze", "--out", tmp_path)
    assert "nothing left to train" in refusal(NTP, "--freeze", "--init-from", parent.cfg.out, "--out", tmp_path)


@pytest.mark.parametrize("residuals", ["none", "irc", "irc+input", "full"])
def test_ncp_starts_as_the_ntp_run_that_it_is_added_to_and_then_uses_its_concepts(residuals, parent, text, tmp_path):
    flags = dict(init_from=parent.cfg.out, residuals=residuals, freeze=True)
    same(train(NCP, text, tmp_path / "still", lr=1e-12, **flags).lm(TOKENS), parent.lm(TOKENS), 1e-5)
    model = train(NCP, text, tmp_path / "run", **flags)
    assert model.lm.a != 0 and not torch.allclose(model.lm(TOKENS), parent.lm(TOKENS), atol=1e-4)
    drafter = train(OBJECTIVES["block_drafter"], text, tmp_path / "drafter", init_from=model.cfg.out)
    for source in (model, drafter):
        child = train(
            NCP, text, tmp_path / "child" / type(source).__name__, lr=1e-12, **flags | {"init_from": source.cfg.out}
        )
        same(child.lm(TOKENS), model.lm(TOKENS), 1e-5)


@pytest.mark.parametrize(("script", "flags"), [("nextlat", {}), ("mtp", {}), ("mtp", {"variant": "deepseek"})])
def test_states_are_computed_once_up_to_the_limit_and_change_no_update(
    script, flags, parent, text, tmp_path, monkeypatch
):
    passes, embed_input = collections.Counter(), nf.Transformer.embed_input

    def counted(lm, tokens, positions):
        passes[limit] += lm.training and len(tokens) == 32
        return embed_input(lm, tokens, positions)

    monkeypatch.setattr(nf.Transformer, "embed_input", counted)
    epoch = -(-open_corpus(text).sequences(16) // 32)
    one_batch = 32 * 16 * 16 * 4 * (2 if flags or script == "nextlat" else 1) / 1e9  # h and z, or z alone
    flags = dict(flags, init_from=parent.cfg.out, freeze=True, batch_size=32, steps=3 * epoch)
    weights = []
    for limit in (1, 2.5 * one_batch, 0):
        weights.append(train(OBJECTIVES[script], text, tmp_path / str(limit), state_cache=limit, **flags).state_dict())
        same(weights[-1], weights[0], 0)
    assert [*passes.values()] == [epoch, 3 * epoch - 2 * 2, 3 * epoch]


def test_the_losses_are_over_the_commonest_tokens_and_drafts_stay_exact(parent, text, tmp_path):
    flags = dict(init_from=parent.cfg.out, freeze=True, draft_vocab=6, first_batch=0, batch_size=16, log_every=1)
    start = train(NextLat, text, tmp_path / "start", **flags, steps=60, latent_lr=0.0)
    corpus = open_corpus(text)
    commonest = sorted(i for i, _ in collections.Counter(corpus.train.read(0, 10**6).tolist()).most_common(6))
    assert len(set(start.shortlist.tolist()) & set(commonest)) >= 5  # an epoch leaves a few tokens out

    batch, W = corpus.batch(start.cfg, 0), parent.lm.head.weight[start.shortlist]
    h = parent.lm.states(batch.inputs)["h"]
    h_hat = start.dynamics(h, parent.lm.embed(batch.ahead(1)))
    kl = F.kl_div((h_hat @ W.T).log_softmax(-1), (h.roll(-1, 1) @ W.T).softmax(-1), reduction="none").sum(-1)
    assert RunFolder(tmp_path / "start").lines()[0]["kl"] == pytest.approx(
        nf.masked_mean(kl, batch.valid(2)).item(), 1e-4
    )

    model = nf.load(NextLat, train(NextLat, text, tmp_path / "run", **flags, steps=60).cfg.out)
    plain, drafted = ([*nf.generate(model, "def f", 60, nf.Sampler(0), draft)] for draft in (0, 3))
    assert [token.id for token in plain] == [token.id for token in drafted]
    assert {token.id for token in drafted if token.origin == "drafted"} <= set(model.shortlist.tolist())
    assert {token.origin for token in drafted} >= {"drafted", "corrected"}

    # The second new token is the first that can be drafted; the shortlist must not change how it is distributed.
    p = model.lm(torch.tensor([[*b"def f"]]))[0, -1].softmax(-1)
    rows = torch.cat([torch.tensor([*b"def f"]).expand(257, -1), torch.arange(257)[:, None]], 1)
    inside = (p @ model.lm(rows)[:, -1].softmax(-1))[model.shortlist].sum().item()
    seconds = [[*nf.generate(model, "def f", 3, nf.Sampler(seed=seed), 1)][1].id for seed in range(400)]
    assert 0.05 < inside < 0.85 and sum(i in model.shortlist for i in seconds) / 400 == pytest.approx(inside, abs=0.08)


def test_the_best_checkpoint_of_a_frozen_run_is_chosen_by_its_own_loss(parent, text, tmp_path):
    train(NextLat, text, tmp_path, init_from=parent.cfg.out, freeze=True, steps=20, eval_every=5)
    scores = {line["step"]: line["val_objective"] for line in RunFolder(tmp_path).lines() if "val_loss" in line}
    assert nf.progress(tmp_path / "best.pt")["step"] == min(scores, key=scores.get) > 5


def test_a_standardised_module_sees_channels_of_mean_0_and_deviation_1(text):
    from nanofuture.extras.standardising import measure_states

    model, corpus = build(NextLat, pretrained=True, vocab_size=257, batch_size=4, steps=8), open_corpus(text)
    model.lm.norm.weight.data[3] = 100
    measure_states(model, corpus)
    h, seen = torch.cat([model.lm.states(corpus.batch(model.cfg, i).inputs)["h"] for i in range(8)]), []
    model.dynamics.f.forward = lambda x, e: seen.append(x) or x
    same(model.dynamics(h, None), h)
    same(torch.std_mean(seen[0].flatten(0, 1), 0), (h.new_ones(16), h.new_zeros(16)))


@pytest.mark.skipif(not onednn.AVAILABLE, reason="needs MKL and oneDNN")
def test_packed_weights_give_the_same_text_and_never_outlive_an_update(monkeypatch):
    def greedy(draft):
        return [token.id for token in nf.generate(model, [1, 2], 30, nf.Sampler(0), draft)]

    model, expected = build(NextLat, torch.float32, noise=0.5), []
    onednn.accelerate(model)
    for _ in range(2):
        monkeypatch.setattr(onednn, "LEAST_WEIGHTS", 2**18)
        expected.append(greedy(0))
        monkeypatch.setattr(onednn, "LEAST_WEIGHTS", 1)
        with evaluating(model), onednn.packing() as copies:
            assert greedy(0) == greedy(3) == expected[-1]
            assert model.lm.head.weight in copies
        model.lm.head.weight.data.neg_()  # which PyTorch's version counter does not see
    assert expected[0] != expected[1]


def test_an_epoch_that_repeats_the_tokens_has_new_noise(parent, text, tmp_path):
    seen, epoch = [], -(-open_corpus(text).sequences(16) // 32)

    class Watching(NextLat):
        def forward(self, batch):
            seen.extend([batch] if self.training else [])
            return super().forward(batch)

    train(Watching, text, tmp_path, init_from=parent.cfg.out, freeze=True, batch_size=32, steps=epoch + 1)
    assert torch.equal(seen[0].tokens, seen[-1].tokens) and not torch.equal(seen[0].random(), seen[-1].random())


@pytest.mark.parametrize("way", ["head.loss", "logits"])
def test_every_loss_sees_the_same_vocabulary(way, parent, text, tmp_path):
    def nats(logits, y):
        return F.cross_entropy(logits, y, reduction="none")

    class Both(NextLat):
        def forward(self, batch):
            (loss, terms), head = super().forward(batch), self.lm.head
            h, y, valid = self.lm.states(batch.inputs)["h"], batch.ahead(1), batch.valid(1)
            own = head.loss(nats, h, valid, y) if way == "head.loss" else nf.masked_mean(nats(head(h).mT, y), valid)
            return loss, terms | {"own": own}

    flags, lines = dict(init_from=parent.cfg.out, freeze=True, draft_vocab=6, log_every=1), []
    for cls in (Both, NextLat):
        train(cls, text, tmp_path / cls.__name__, **flags, stop_at=2)
        nf.train(cls, out=tmp_path / cls.__name__, resume=True)
        lines.append(RunFolder(tmp_path / cls.__name__).lines()[:4])
    for both, short in zip(*lines):
        assert both["own"] == pytest.approx(both["ntp"], 1e-5) and short["ntp"] < both["ntp"] - 0.05


def test_a_frozen_hilp_run_branches_with_any_weight(text, tmp_path):
    parent = train(OBJECTIVES["ntp"], text, tmp_path / "parent").cfg.out
    for weight, other in [(0.5, 0), (0, 0.5)]:
        flags = dict(init_from=parent, freeze=True, combined_weight=weight, stop_at=2)
        trunk = train(OBJECTIVES["hilp"], text, tmp_path / f"{weight}", **flags)
        branch = nf.train(type(trunk), branch=trunk.cfg.out, out=tmp_path / f"to {other}", combined_weight=other)
        assert branch.state_dict().keys() == trunk.state_dict().keys() and branch.cfg.combined_weight == other
