"""Keeping, extending and branching runs, starting from one, and a record that stays true."""

import gc
import json
import os
import shutil
import sys
import weakref
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from block_drafter import BlockDrafter
from methods import (
    OBJECTIVES,
    ROOT,
    SHAPE,
    argv,
    every_objective,
    needs_a_compiler,
    needs_packages,
    plan,
    refusal,
    run,
    same,
    torchrun,
    train,
)

import fsp
import nanofuture as nf
import reproduce
from hilp import HiLP
from nanofuture.training.folder import RunFolder
from ntp import NTP

EACH_STEP = dict(steps=20, log_every=1, eval_every=5, eval_tokens=64, warmup=0.2, lr=0.01)


def logged(folder, key=None):
    lines = [line | {"seconds": 0} for line in RunFolder(folder).lines()]
    return [line[key] for line in lines if key in line] if key else lines


def weights(path, cls=NTP):
    return nf.load(cls, path).state_dict()


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*.*")}


def test_extending_a_finished_run_keeps_its_model_and_warms_up_again(text, tmp_path, capsys):
    finished = train(NTP, text, tmp_path / "a", **EACH_STEP).state_dict()
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    nf.train(NTP, out=tmp_path / "a", resume=True, steps=40)
    said = capsys.readouterr().err
    assert "warms up again from step 20" in said and "checkpoint-20.pt" in said
    same(weights(tmp_path / "a/checkpoint-20.pt"), finished, 0)
    lr = logged(tmp_path / "a", "lr")
    assert lr[:5] == pytest.approx([0.0025, 0.005, 0.0075, 0.01, 0.01]) and lr[19] == pytest.approx(0.01 / 16)
    assert [b - a for a, b in pairwise(lr[19:23])] == pytest.approx([0.01 / 8] * 3) and lr[-1] == pytest.approx(
        0.01 / 32
    )

    nf.train(NTP, out=tmp_path / "b", resume=True, steps=40, stop_at=22)  # within the new warm-up
    nf.train(NTP, out=tmp_path / "b", resume=True)
    nf.train(NTP, branch=tmp_path / "a/checkpoint-20.pt", out=tmp_path / "c")
    assert logged(tmp_path / "a") == logged(tmp_path / "b") == logged(tmp_path / "c")


@every_objective
def test_a_branch_with_nothing_changed_matches_its_parent(cls, text, tmp_path):
    parent = train(cls, text, tmp_path / "a", steps=6, keep_every=2, log_every=1, eval_tokens=64)
    assert {path.name for path in tmp_path.glob("a/checkpoint-*")} == {f"checkpoint-{n}.pt" for n in (2, 4, 6)}
    before, words = files(tmp_path / "a"), dict(branch=tmp_path / "a/checkpoint-2.pt", out=tmp_path / "b", resume=True)
    nf.train(cls, **words, stop_at=3)
    same(nf.train(cls, **words).state_dict(), parent.state_dict(), 0)
    assert logged(tmp_path / "a") == logged(tmp_path / "b") and files(tmp_path / "a") == before


def test_a_branch_may_change_its_schedule_and_nothing_else(text, tmp_path):
    train(NTP, text, tmp_path / "a", **EACH_STEP, decay=0, keep_every=10, stop_at=15)
    nf.train(NTP, out=tmp_path / "a", resume=True, lr=0.001)
    kept = tmp_path / "a/checkpoint-10.pt"
    nf.train(NTP, branch=kept, out=tmp_path / "b", steps=14, decay=2 / 7)
    assert logged(tmp_path / "b", "lr")[9:] == pytest.approx([0.01, 0.01, 0.0075, 0.005, 0.0025])  # not the later --lr
    assert RunFolder(tmp_path / "b").describe()["changes"] == [
        {"step": 10, "flags": {"steps": [20, 14], "decay": [0, 2 / 7]}}
    ]
    new = ["--out", tmp_path / "c"]
    assert "--layers was 2" in refusal(NTP, "--branch", kept, *new, "--layers", 3)
    assert "already at step 20" in refusal(NTP, "--branch", tmp_path / "a", *new)
    assert "checkpoint-10.pt" in refusal(NTP, "--branch", tmp_path / "a/checkpoint-9.pt", *new)
    assert "already holds a run" in refusal(NTP, "--branch", kept, "--out", tmp_path / "a")
    assert "--branch" in refusal(NTP, "--resume", "--out", kept)
    assert "--branch" in refusal(NTP, "--resume", "--out", tmp_path / "a", "--decay", 0.5)
    assert not (tmp_path / "c").exists()


def test_the_best_model_is_kept_and_every_command_takes_a_checkpoint(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("abcd" * 100)
    (tmp_path / "b.txt").write_text("dcba" * 100)  # the same letters, which helps at first, in another order
    out, flags = tmp_path / "run", EACH_STEP | dict(steps=60, lr=0.03, val_data=tmp_path / "b.txt", eval_tokens=0)
    train(NTP, tmp_path / "a.txt", out, **flags, stop_at=45)
    nf.train(NTP, out=out, resume=True)
    losses = logged(out, "val_loss")
    step = 5 + 5 * losses.index(min(losses))
    assert step < 45 and f"best.pt, of step {step}" in capsys.readouterr().err.rpartition("step 60")[2]
    nf.main(NTP, ["eval", str(out / "best.pt"), "--json"])
    found = json.loads(capsys.readouterr().out)
    assert (found["step"], found["val_loss"]) == (step, pytest.approx(min(losses)))
    for command in ("sample", "inspect"):
        nf.main(NTP, [command, str(out / "best.pt")])
    child = nf.train(NTP, init_from=out / "best.pt", out=tmp_path / "child", steps=1, lr=0)
    same(child.state_dict(), weights(out / "best.pt"), 0)
    assert reproduce.compare([str(out / "best.pt")], None)[0]["step"] == step

    nf.train(NTP, out=out, resume=True, steps=65, eval_tokens=32)  # a score that cannot be compared with it
    same(weights(out / f"checkpoint-{step}.pt"), child.state_dict(), 0)


@pytest.mark.parametrize(("data", "batch_size"), [(None, 4), (None, 3), ("star-2-3", 8)])
def test_init_from_goes_on_to_batches_that_its_run_has_not_seen(data, batch_size, text, tmp_path):
    seen = []

    class Watching(NTP):
        def forward(self, batch):
            seen.extend(zip(batch.seeds, batch.tokens.tolist()) if self.training else [])
            return super().forward(batch)

    train(Watching, data or text, tmp_path / "a", seed=3, eval_tokens=64)
    for parent, child in ["ab", "bc"]:
        flags = dict(steps=4, batch_size=batch_size, eval_tokens=64)
        assert nf.train(Watching, init_from=tmp_path / parent, out=tmp_path / child, **flags).cfg.data == (data or text)
    seeds, indices = zip(*(seed for seed, _ in seen))
    assert len(seen) == len(set(indices)) == 16 + 8 * batch_size and set(seeds) == {3}
    assert seen[16][1] != seen[0][1] and (data or max(indices) < len(seen) + batch_size)


def test_init_from_names_what_does_not_fit(text, tmp_path):
    words = ["--init-from", train(NTP, text, tmp_path / "a").cfg.out, "--out", tmp_path / "b"]
    assert "--size tiny, not 124m" in refusal(NTP, *words, "--size", "124m")
    words[1] = train(OBJECTIVES["ncp"], text, tmp_path / "c").cfg.out
    assert "in that NCP, and absent here" in refusal(NTP, *words)
    words[1] = tmp_path / "a"
    assert "--tie False, not True" in refusal(NTP, *words, "--tie")


def test_each_change_is_recorded_with_its_step_and_only_if_it_trains(text, tmp_path, capsys):
    train(NTP, text, tmp_path, **EACH_STEP, stop_at=4)
    nf.train(NTP, out=tmp_path, resume=True, lr=0.002, stop_at=8)
    nf.train(NTP, out=tmp_path, resume=True, clip=0.5, micro_batch=2)
    assert RunFolder(tmp_path).describe()["changes"] == [
        {"step": 4, "flags": {"lr": [0.01, 0.002]}},
        {"step": 8, "flags": {"clip": [1, 0.5], "micro_batch": [64, 2]}},
    ]
    before = files(tmp_path)
    assert "already at step 20" in refusal(NTP, "--resume", "--out", tmp_path, "--lr", 0.5)
    nf.main(NTP, ["--resume", "--out", str(tmp_path), "--log-every", "3"])
    assert "nothing to train" in capsys.readouterr().err and files(tmp_path) == before


@pytest.mark.parametrize("flags", [{}, dict(stop_at=3)])
def test_a_missing_checkpoint_does_not_cost_the_log(flags, text, tmp_path):
    train(NTP, text, tmp_path, log_every=1, **flags)
    for path in sorted(tmp_path.glob("*.pt"), reverse=True):
        path.unlink()
        before = files(tmp_path)
        assert "is missing" in refusal(NTP, "--resume", "--out", tmp_path) and files(tmp_path) == before


def test_resuming_nothing_says_so(text, tmp_path, capsys):
    train(fsp.FSP, text, tmp_path, resume=True, summary="revlm")
    assert capsys.readouterr().err.count("nothing was resumed") == 1


def test_a_runs_data_is_found_from_another_folder_and_a_namesake_is_not_taken_for_it(tmp_path, monkeypatch, capsys):
    for folder, words in [("here", "some words "), ("there", "other text, ")]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.txt").write_text(words * 100)
    monkeypatch.chdir(tmp_path / "here")
    train(NTP, "a.txt", tmp_path / "run", stop_at=2, eval_every=2)
    monkeypatch.chdir(tmp_path / "there")

    def scored(*words):
        capsys.readouterr()
        nf.main(NTP, ["eval", str(tmp_path / "run"), "--json", *words])
        out, err = capsys.readouterr()
        return json.loads(out), err

    assert scored()[0]["val_loss"] == pytest.approx(logged(tmp_path / "run", "val_loss")[-1])
    found, said = scored("--data", "a.txt")
    assert found["scored_tokens"] == 1199 and "trained on" not in said
    nf.train(NTP, out=tmp_path / "run", resume=True)


@pytest.mark.parametrize(
    ("script", "words", "cause"),
    [
        ("hilp", "--lookahead 40 --seq-len 32", "41 ahead, beyond the context, --seq-len 32"),
        ("nextlat", "--horizon 16", "17 ahead"),
        ("mtp", "--future-tokens 5 --data star-2-3", "5 ahead, beyond every example in star-2-3"),
    ],
)
def test_a_loss_with_no_target_is_refused(script, words, cause, text, tmp_path):
    assert cause in refusal(OBJECTIVES[script], *argv(**SHAPE, data=text, out=tmp_path / "a"), *words.split())
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize(("script", "data"), [("mtp", "star-2-2"), ("hilp", "siblings-1")])
def test_the_defaults_fit_the_shortest_tasks(script, data, tmp_path):
    train(OBJECTIVES[script], data, tmp_path, steps=2, log_every=1, eval_tokens=64)
    assert all(logged(tmp_path)[1].get(term, 1) > 0 for term in ("head2", "head3", "head4", "upper"))


def test_a_teacher_from_other_data_must_be_asked_for(text, tmp_path):
    train(fsp.FSP, text, tmp_path / "a", summary="revlm")
    flags = dict(summary="revlm", teacher=tmp_path / "a/teacher")
    with pytest.raises(nf.UserError, match="--teacher-from-other-data"):
        train(fsp.FSP, ROOT / "README.md", tmp_path / "b", **flags)
    train(fsp.FSP, ROOT / "README.md", tmp_path / "b", **flags, teacher_from_other_data=True)
    train(fsp.FSP, text, tmp_path / "c", **flags)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=[pytest.mark.slow, needs_a_compiler])])
def test_the_teachers_training_copy_is_freed(compile, text, tmp_path, monkeypatch):
    trained, alive = [], []
    monkeypatch.setattr(
        fsp.ReverseLM, "prepare", lambda self, _: trained.append(weakref.ref(self.lm.blocks[0].mlp.up.weight))
    )
    monkeypatch.setattr(fsp.FSP, "fit", lambda self, run: alive.append(trained[0]() is not None))
    monkeypatch.setattr(fsp.ReverseLM, "fit", nf.Objective.fit)
    gc.disable()
    try:
        with pytest.raises(nf.UserError, match="took no step"):
            train(fsp.FSP, text, tmp_path, summary="revlm", compile=compile)
    finally:
        gc.enable()
    assert alive == [False]


def test_no_script_in_a_runs_folder_is_executed(text, tmp_path, monkeypatch):
    train(NTP, text, tmp_path / "target")
    nf.train(BlockDrafter, init_from=tmp_path / "target", out=tmp_path / "drafter", steps=1)
    monkeypatch.chdir(tmp_path / "drafter")
    Path("ntp.py").write_text("open('executed', 'w').close()\n" + Path("ntp.py").read_text())
    for program in (str(ROOT / "examples/block_drafter.py"), "-c"):
        monkeypatch.setattr(sys, "argv", [program])
        nf.main(BlockDrafter, ["sample", ".", "--tokens", "1"])
    assert not Path("executed").exists()


class Hungry(NTP):
    """From its third step on, it has room for one sequence."""

    def forward(self, batch):
        if self.training and len(batch) > 1 and batch.seeds[0][1] >= 8:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().forward(batch)


def test_a_micro_batch_that_we_chose_is_halved_until_it_fits(text, tmp_path, capsys):
    model = train(Hungry, text, tmp_path / "a", save_every=1, dtype="float64")
    assert model.cfg.micro_batch == 1 and "with --micro-batch 2" in capsys.readouterr().err
    same(model.state_dict(), train(NTP, text, tmp_path / "b", dtype="float64").state_dict(), 1e-8)
    with pytest.raises(nf.UserError, match="out of memory; lower --micro-batch"):
        train(Hungry, text, tmp_path / "c", micro_batch=4, recompute=False)
    assert plan(Hungry, dict(out=str(tmp_path / "c"), resume=True))[0].micro_batch == 2


@pytest.mark.slow
def test_under_torchrun_the_next_start_takes_a_smaller_micro_batch_and_a_branch_works(text, tmp_path):
    flags = argv(**SHAPE, data=text, steps=4, batch_size=4, keep_every=1, eval_every=1, device="cpu", resume=True)
    command, env = [*torchrun(), __file__, *flags, "--out", tmp_path / "a"], os.environ | {"PYTHONPATH": ".:examples"}
    with pytest.raises(AssertionError, match="goes on with --micro-batch 1"):
        run(*command, env=env)
    run(*command, env=env)
    branch = ["--branch", tmp_path / "a/checkpoint-2.pt", "--out", tmp_path / "b"]
    run(*torchrun(), __file__, *branch, env=env)
    same(weights(tmp_path / "a", Hungry), weights(tmp_path / "b", Hungry), 0)


@needs_packages("tensorboard")
def test_tensorboard_has_the_whole_log(text, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(HiLP, text, tmp_path, **EACH_STEP, stop_at=3)
    nf.train(HiLP, out=tmp_path, resume=True, tensorboard=True, stop_at=12)
    nf.train(HiLP, out=tmp_path, resume=True)
    events, lines = EventAccumulator(str(tmp_path / "tensorboard")).Reload(), RunFolder(tmp_path).lines()
    for key in {key for line in lines for key in line} - {"step"}:
        expected = [(line["step"], pytest.approx(line[key], rel=1e-5)) for line in lines if key in line]
        assert [(event.step, event.value) for event in events.Scalars(key)] == expected


@needs_packages("matplotlib")
def test_compare_plots_any_logged_key(text, tmp_path, monkeypatch):
    runs, drawn = [train(cls, text, tmp_path / cls.__name__, log_every=1).cfg.out for cls in (NTP, HiLP)], []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda self, *_, **__: drawn.extend(self.axes))
    reproduce.main(["compare", *runs, "--plot", "upper", "lr", "--out", str(tmp_path)])
    assert [[list(line.get_ydata()) for line in ax.lines] for ax in drawn] == [
        [logged(folder, key) for folder in runs] for key in ("upper", "lr")
    ]
    with pytest.raises(SystemExit, match="no run has logged 'uper'; they have .*upper"):
        reproduce.main(["compare", *runs, "--plot", "uper"])


def test_the_closing_sample_starts_a_document(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": f"Q: {i}"}) + "\n" for i in range(400)))
    nf.main(NTP, argv(**SHAPE, data=tmp_path / "a.jsonl", out=tmp_path / "run", steps=100, lr=0.05))
    assert capsys.readouterr().out.partition("\n\n")[2].startswith("Q: ")


if __name__ == "__main__":  # under torchrun
    nf.main(Hungry)
