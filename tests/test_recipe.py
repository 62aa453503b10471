"""How a model starts and learns, which defaults follow the width, and that a stored run keeps what it had."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import pytest
import torch
from methods import OBJECTIVES, build, needs, plan, refusal, same, train, uneven_batch

import nanofuture as nf
from ntp import NTP

RELEASED_RUN = Path(__file__).parent / "released/60a3ebc/ntp"
AS_RELEASED = dict(tie=True, zero_init=False, split_qkv=False, muon_momentum=0.95)


def sized(script, **flags):
    return OBJECTIVES[script].config_class()(**flags)


@pytest.mark.parametrize("cls", [cls for cls in OBJECTIVES.values() if not needs(cls)])
def test_the_first_loss_is_ln_v(cls):
    model = build(cls, noise=0)
    model.prepared = True  # only its first term is read
    first_term = next(iter(model(uneven_batch())[1].values()))
    assert first_term.item() == pytest.approx(math.log(11))


def test_tie_is_one_matrix_and_a_new_block_changes_nothing():
    tied, untied = (build(NTP, noise=0, tie=tie).lm for tie in (True, False))
    assert tied.head.weight is tied.embed.weight and untied.head.weight is not untied.embed.weight
    x = torch.randn(2, 16, 16, dtype=torch.float64)
    assert torch.equal(untied.blocks[0](x), x)
    assert not torch.equal(build(NTP, noise=0, zero_init=False).lm.blocks[0](x), x)


@pytest.mark.parametrize("size", ["124m", "350m", "1b"])
def test_the_gpu_sizes_keep_their_recipe(size):
    assert (AS_RELEASED | {"optimizer": "adamw", "decay": 0.6}).items() <= asdict(nf.Config(size=size)).items()


def test_starting_from_a_released_run_keeps_its_recipe(text):
    cfg = plan(NTP, dict(init_from=str(RELEASED_RUN), data=text, device="cpu"))[0]
    assert (AS_RELEASED | dict(steps=700, lr=5e-3, decay=0.6)).items() <= asdict(cfg).items()
    assert "--tie True, not False" in refusal(NTP, "--init-from", RELEASED_RUN, "--data", text, "--no-tie")


def test_starting_from_a_new_run_keeps_its_recipe(text, tmp_path):
    first = train(NTP, text, tmp_path / "first", muon_momentum=0.8)
    second = train(OBJECTIVES["hilp"], text, tmp_path / "second", init_from=first.cfg.out, lr=0)
    assert (second.cfg.tie, second.cfg.muon_momentum) == (False, 0.8)
    same(second.lm.state_dict(), first.lm.state_dict(), 0)


@pytest.mark.parametrize("script", ["nextlat", "hilp"])
def test_latent_defaults_are_the_papers_at_1b_and_follow_the_width(script):
    paper, narrow = sized(script, size="1b"), sized(script, width=96)  # a sixteenth of the channels
    assert (paper.latent_weight, paper.kl_weight, paper.latent_lr) == (10, 0.1, 1e-3)
    assert (narrow.latent_weight, narrow.kl_weight, narrow.latent_lr) == (10 / 16, 0.1, 4e-3)
    if script == "hilp":
        assert (paper.upper_weight, narrow.upper_weight) == (1, 1 / 16)
    typed = sized(script, width=96, latent_weight=10, latent_lr=1e-3)
    assert (typed.latent_weight, typed.latent_lr) == (10, 1e-3)


def test_linear_heads_weigh_by_the_width_unless_a_task_says_otherwise():
    config = OBJECTIVES["mtp"].config_class()
    assert [config(variant="linear", **flags).mtp_weight for flags in ({"size": "1b"}, {"width": 96})] == [1, 1 / 16]
    assert config().mtp_weight == 1
    assert plan(OBJECTIVES["mtp"], dict(variant="linear", data="star-2-4"))[0].mtp_weight == 1


@pytest.mark.parametrize("released", [False, True])
def test_a_computed_default_is_computed_again_and_a_typed_one_is_handed_on(released, text, tmp_path):
    def weight(parent, **flags):
        return plan(OBJECTIVES["mtp"], dict(init_from=str(parent), data=text, **flags))[0].mtp_weight

    parent = RELEASED_RUN.parents[1] / "9b526c8/linear"
    if not released:
        parent = train(OBJECTIVES["mtp"], text, tmp_path / "a", variant="linear", width=8).cfg.out
    assert [weight(parent), weight(parent, variant="parallel"), weight(parent, variant="deepseek")] == [
        8 / 1536,
        1,
        0.3,
    ]
    typed = train(OBJECTIVES["mtp"], text, tmp_path / "b", variant="linear", mtp_weight=0.5).cfg.out
    assert weight(typed, variant="parallel") == 0.5


@pytest.mark.parametrize("script", ["ntp", "hilp", "ncp"])
def test_the_constructor_applies_the_size(script):
    config = OBJECTIVES[script].config_class()
    assert (config(size="1b").layers, config(size="1b").width, config(size="1b", layers=2).layers) == (24, 1536, 2)
    assert config(size="1b") == replace(config(size="1b"))


def test_the_order_is_the_script_the_size_the_task_the_starting_model_and_what_was_typed(text, tmp_path, capsys):
    @dataclass
    class Config(nf.Config):
        seq_len: int = 24
        tau: int = 9
        horizon: int = 5
        kl_weight: float = 0.25

    class Mine(nf.Objective):  # with no loop of its own, as in lesson 6
        def __init__(self, cfg: Config):
            super().__init__(cfg)

    def settled(**typed):
        return plan(Mine, dict(device="cpu") | typed)[0]

    assert settled(data=text).seq_len == 24 and "--seq-len" not in capsys.readouterr().err
    assert Config(size="small").seq_len == 512
    on_task = settled(size="small", data="star-2-4")
    assert (on_task.seq_len, on_task.tau, on_task.horizon, on_task.kl_weight) == (20, 9, 5, 0.25)
    assert "--seq-len is 20 for this size, data or starting model; type it to use 24" in capsys.readouterr().err
    parent = train(NTP, "star-2-4", tmp_path, seq_len=22, eval_tokens=64).cfg.out
    assert settled(data="star-2-4", init_from=parent).seq_len == 22
    assert settled(data="star-2-4", init_from=parent, seq_len=30).seq_len == 30


def test_a_script_may_change_part_of_the_size_that_it_defaults_to():
    @dataclass
    class Config(nf.Config):
        size: str = "small"
        layers: int = 2

    assert (Config().width, Config().layers, Config(size="small").layers) == (384, 2, 6)
