"""No run is ever lost, and a mistake gets one line."""

import copy
import dataclasses
import errno
import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from methods import ROOT, SHAPE, argv, every_objective, refusal, run, same, torchrun, train

import data
import nanofuture as nf
from fsp import FSP
from hilp import HiLP
from nanofuture.flags import spelled
from nanofuture.training.folder import RunFolder
from ncp import NCP
from ntp import NTP


def logged(folder):
    return [line | {"seconds": 0} for line in RunFolder(folder).lines()]


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition() and process.poll() is None:
        assert time.monotonic() < deadline
        time.sleep(0.001)


def size(path):
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


@pytest.mark.slow
def test_kill_9_at_any_moment(text, tmp_path):
    """NANOFUTURE_KILLS=50 makes this the long version."""
    kills, rng, out = int(os.environ.get("NANOFUTURE_KILLS", 6)), random.Random(0), tmp_path / "killed"
    flags = SHAPE | dict(
        data=text, summary="revlm", steps=20 * kills, save_every=2, log_every=1, eval_every=25, device="cpu"
    )
    command = [sys.executable, "fsp.py", *argv(**flags, out=out, resume=True)]
    landed = []
    for kill in range(kills):
        stage = out / "teacher" if kill < kills // 2 else out
        log, saving, before = stage / "log.jsonl", stage / "checkpoint.pt.tmp", size(stage / "log.jsonl")
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            wait_for(out.exists if kill == 0 else lambda: size(log) > before, process)  # noqa: B023
            if kill % 2:
                stale = size(saving)
                wait_for(lambda: size(saving) not in (0, stale), process)  # noqa: B023
            elif kill:
                time.sleep(rng.uniform(0, 0.08))
            process.kill()
        landed.append((process.returncode == -signal.SIGKILL, saving.exists()))
    print(f"{sum(hit for hit, _ in landed)} kills landed, {sum(all(pair) for pair in landed)} with a save unfinished")
    assert all(hit for hit, _ in landed)
    run(*command)
    whole = nf.train(FSP, **flags, out=str(tmp_path / "whole"))
    same(nf.load(FSP, out).state_dict(), whole.state_dict(), 0)
    for stage in (".", "teacher"):
        assert logged(out / stage) == logged(tmp_path / "whole" / stage)
        assert [line["step"] for line in logged(out / stage) if "loss" in line] == list(range(1, 20 * kills + 1))


@pytest.mark.parametrize(("kind", "ranks"), [(signal.SIGINT, 1), (signal.SIGHUP, 1), (signal.SIGTERM, 2)])
@pytest.mark.slow
def test_a_signal_saves_and_the_run_resumes_on_one_rank(kind, ranks, text, tmp_path):
    flags = SHAPE | dict(data=text, steps=10**6, warmup=0, save_every=0, log_every=1, dtype="float64", device="cpu")
    command = [*(torchrun() if ranks > 1 else [sys.executable]), "ntp.py", *argv(**flags, out=tmp_path / "a")]
    default_signals = dict(preexec_fn=lambda: signal.signal(kind, signal.SIG_DFL))
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True, **default_signals) as process:
        wait_for(lambda: size(tmp_path / "a/log.jsonl") > 500, process)
        process.send_signal(kind)
        errors = process.communicate(timeout=25)[1]
    step = nf.progress(tmp_path / "a")["step"]
    assert f"stopped at step {step} and saved" in errors and step == logged(tmp_path / "a")[-1]["step"]
    assert ranks > 1 or (process.returncode == 128 + kind and "Traceback" not in errors)
    resumed = nf.train(NTP, out=str(tmp_path / "a"), resume=True, stop_at=step + 2)
    same(resumed.state_dict(), nf.train(NTP, **flags, out=str(tmp_path / "b"), stop_at=step + 2).state_dict(), 1e-8)


def endless(text, out, **options):
    flags = SHAPE | dict(data=text, steps=10**6, save_every=0, eval_every=2, eval_tokens=16, device="cpu", out=out)
    return subprocess.Popen([sys.executable, "ntp.py", *argv(**flags)], cwd=ROOT, **options)


@pytest.mark.parametrize("dead", ["pipe", "terminal"])
def test_a_run_saves_though_its_output_is_dead(dead, text, tmp_path):
    """Under nohup too: there a closed terminal must not stop it at all."""
    reader, writer = os.pipe() if dead == "pipe" else os.openpty()
    nohup = dict(preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    with endless(text, tmp_path, stdout=writer, stderr=writer, **nohup) as process:
        os.close(writer)
        wait_for(lambda: size(tmp_path / "log.jsonl"), process)
        os.close(reader)
        if dead == "terminal":
            process.send_signal(signal.SIGHUP)
            before = size(tmp_path / "log.jsonl")
            wait_for(lambda: size(tmp_path / "log.jsonl") > before + 3000, process)
            process.terminate()
        assert process.wait(25) == 128 + (signal.SIGPIPE if dead == "pipe" else signal.SIGTERM)
    assert nf.progress(tmp_path)["step"] >= logged(tmp_path)[-1]["step"]


def test_a_folder_has_one_writer_and_a_killed_one_leaves_no_lock(text, tmp_path):
    with endless(text, tmp_path, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: size(tmp_path / "log.jsonl"), process)
            config = (tmp_path / "config.json").read_bytes()
            assert "in use by another process" in refusal(NTP, "--resume", "--out", tmp_path, "--stop-at", 2)
            with pytest.raises(SystemExit, match="in use by another process"):
                data.main([text, "--out", str(tmp_path), "--tokenizer", "bytes"])
            assert (tmp_path / "config.json").read_bytes() == config and process.poll() is None
        finally:
            process.kill()
    later = RunFolder(tmp_path).lines()[-1]["step"] + 2  # it got as far as the machine let it
    nf.train(NTP, out=tmp_path, resume=True, stop_at=later)
    assert nf.progress(tmp_path)["step"] == later


def test_a_run_that_finishes_while_another_is_being_planned_is_not_overwritten(text, tmp_path):
    class Slow(NTP):
        def __init__(self, cfg: nf.Config):
            super().__init__(cfg)
            train(NTP, text, tmp_path, stop_at=None, save_every=0)
            (tmp_path / "checkpoint.pt").unlink()

    with pytest.raises(nf.UserError, match="has just trained"):
        train(Slow, text, tmp_path)
    assert RunFolder(tmp_path).describe()["objective"] == "NTP"


def test_overwritten_bytes_are_refused_or_harmless(text, tmp_path):
    folder = RunFolder(train(NTP, text, tmp_path, stop_at=2).cfg.out)
    whole, state, rng = folder.checkpoint.read_bytes(), copy.deepcopy(folder.restore()), random.Random(0)
    refused = 0
    del state["sample"]["device"]
    for start in rng.sample(range(len(whole) - 4), 200):
        folder.checkpoint.write_bytes(whole[:start] + rng.randbytes(4) + whole[start + 4 :])
        try:
            found = folder.restore()  # the zip has padding and dates too
            assert found["sample"].pop("device") == "cpu"
            same(found, state, 0)
        except nf.UserError:
            refused += 1
    assert refused > 150
    start = whole.index(state["model"]["lm.head.weight"].numpy().tobytes()) + 100
    folder.checkpoint.write_bytes(whole[:start] + b"\1\2\3\4" + whole[start + 4 :])
    for command in (["sample"], ["eval"], ["--resume", "--out"], ["--out", tmp_path / "new", "--init-from"]):
        assert "damaged" in refusal(NTP, *command, tmp_path)


def test_flags_may_be_paths_and_numpys_or_torchs_values(text, tmp_path):
    @dataclasses.dataclass
    class Config(nf.Config):
        notes: Path | None = None
        offsets: tuple[int, ...] = (1,)

    class Mine(NTP):
        def __init__(self, cfg: Config):
            super().__init__(cfg)

    odd = dict(steps=np.int64(4), lr=np.float32(0.125), seed=torch.tensor(3), resume=np.True_, dtype=torch.float32)
    own = dict(notes=tmp_path, offsets=np.arange(2), device=torch.device("cpu"))
    nf.train(Mine, **SHAPE | odd | own, batch_size=4, data=Path(text), out=tmp_path / "a", stop_at=2)
    model = nf.train(Mine, out=tmp_path / "a", resume=True)
    assert (model.cfg.notes, model.cfg.offsets) == (tmp_path, (0, 1))
    same(model.state_dict(), train(NTP, text, tmp_path / "b", lr=0.125, seed=3).state_dict(), 0)


@pytest.mark.slow
def test_a_run_resumes_on_more_ranks(text, tmp_path):
    train(HiLP, text, tmp_path / "a", dtype="float64", stop_at=2)
    run(*torchrun(3), "-m", "nanofuture", "hilp", "--resume", "--out", tmp_path / "a")
    whole = train(HiLP, text, tmp_path / "b", dtype="float64")
    same(RunFolder(tmp_path / "a").restore()["model"], whole.state_dict(), 1e-8)


@pytest.mark.parametrize("name", ["odd", "grad_norm"])
def test_a_non_finite_step_stops_the_run_and_keeps_the_checkpoint(name, text, tmp_path, capsys):
    class Odd(NTP):
        calls = 0

        def forward(self, batch):
            loss, terms = super().forward(batch)
            self.calls += 1
            odd = (loss * (self.calls != 7)).sqrt() if name == "grad_norm" else loss / (self.calls != 7)
            return loss + odd, terms | {"odd": odd}

    with pytest.raises(SystemExit) as caught:
        nf.main(Odd, argv(**SHAPE, data=text, out=tmp_path, steps=20, save_every=5, log_every=100))
    message = capsys.readouterr().err.splitlines()[-1]
    assert caught.value.code == 3 and f"{name} is " in message and "at step 7;" in message
    assert nf.progress(tmp_path)["step"] == 5 and all(p.isfinite().all() for p in nf.load(Odd, tmp_path).parameters())


def test_a_full_disk_keeps_the_checkpoint(text, tmp_path):
    train(NTP, text, tmp_path, stop_at=2)
    before, limits = RunFolder(tmp_path).checkpoint.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    limit = dict(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1])))
    done = subprocess.run(
        [sys.executable, "ntp.py", "--resume", "--out", tmp_path], cwd=ROOT, capture_output=True, text=True, **limit
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "could not write" in done.stderr and os.strerror(errno.EFBIG) in done.stderr
    assert RunFolder(tmp_path).checkpoint.read_bytes() == before and not list(tmp_path.glob("*.tmp"))
    nf.train(NTP, out=str(tmp_path), resume=True)
    assert [line["step"] for line in logged(tmp_path)] == [1, 4, 4]


def test_an_existing_run_is_never_overwritten_or_resumed_as_another(text, tmp_path):
    train(HiLP, text, tmp_path, stop_at=2)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert set(os.listdir(tmp_path)) - {".lock"} == {
        "config.json",
        "method.py",
        "nanofuture",
        "checkpoint.pt",
        "log.jsonl",
        "optimizer.txt",
    }
    assert before[tmp_path / "method.py"] == (ROOT / "hilp.py").read_bytes()
    assert "already holds a run" in refusal(HiLP, "--out", tmp_path)
    for flags, cause in [
        (["--layers", 3], "--layers was 2, now 3"),
        (["--window", 2], "--window was 4, now 2"),
        (["--data", ROOT / "README.md"], "the data's train_tokens was"),
        (["--steps", 1], "already at step 2"),
    ]:
        assert cause in refusal(HiLP, "--out", tmp_path, "--resume", *flags)
    for words in (["--resume", "--out"], ["sample"], ["eval"]):
        assert "trained with HiLP, not NTP; open it with hilp.py" in refusal(NTP, *words, tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_data_may_move_but_not_change(tmp_path):
    (tmp_path / "a.txt").write_text("some words " * 50)
    train(NTP, tmp_path / "a.txt", tmp_path / "run", stop_at=2)
    moved = (tmp_path / "a.txt").rename(tmp_path / "b.txt")
    nf.train(NTP, out=str(tmp_path / "run"), resume=True, data=str(moved), stop_at=3)
    moved.write_text("same words " + "some words " * 49)
    assert "digest" in refusal(NTP, "--resume", "--out", tmp_path / "run")


def test_a_resumed_run_may_lower_its_rate_but_never_leaves_its_device_unasked(text, tmp_path):
    config = RunFolder(train(NTP, text, tmp_path, stop_at=2).cfg.out).config
    config.write_text(config.read_text().replace('"cpu"', '"cuda:99"').replace('"float32"', '"bfloat16"'))
    assert "try --device cpu" in refusal(NTP, "--resume", "--out", tmp_path)
    before = nf.load(NTP, tmp_path).state_dict()
    model = nf.train(NTP, out=str(tmp_path), resume=True, device="cpu", lr=0)
    assert model.cfg.dtype == "float32"
    same(model.state_dict(), before, 0)


def test_damaged_runs(text, tmp_path):
    assert "no config.json" in refusal(NTP, "sample", tmp_path)
    folder = RunFolder(train(NTP, text, tmp_path).cfg.out)
    folder.checkpoint.write_bytes(folder.checkpoint.read_bytes()[:-100])
    assert "truncated" in refusal(NTP, "sample", tmp_path) and "truncated" in refusal(
        NTP, "--resume", "--out", tmp_path
    )
    folder.config.write_text(folder.config.read_text().replace('"format": 1', '"format": 2'))
    assert "upgrade" in refusal(NTP, "eval", tmp_path)


def test_default_folders(text, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = argv(**SHAPE, data=text, steps=4)
    nf.main(NTP, command)
    first = capsys.readouterr()
    assert first.out.startswith("validation: ") and "sample runs/ntp-1" in first.err
    nf.main(NTP, [*command, "--stop-at", "2"])
    nf.main(NTP, [*command, "--resume"])
    assert capsys.readouterr().out == first.out and sorted(os.listdir("runs")) == ["ntp-1", "ntp-2"]


def test_init_from(text, tmp_path):
    source = train(NTP, text, tmp_path / "a")
    model = nf.train(
        HiLP, init_from=str(tmp_path / "a"), data=text, out=str(tmp_path / "b"), steps=1, lr=0, device="cpu"
    )
    same(model.lm.state_dict(), source.lm.state_dict(), 0)
    assert "another shape" in refusal(NTP, "--init-from", tmp_path / "a", "--layers", 3, "--out", tmp_path / "c")
    words = ["--init-from", train(NCP, text, tmp_path / "d", residuals="irc").cfg.out, "--out", tmp_path / "c"]
    assert "another kind of model" in refusal(NCP, *words, "--residuals", "full")
    assert not (tmp_path / "c").exists()


def test_init_from_refuses_weights_that_fit_but_mean_something_else(text, tmp_path, reference_data):
    train(NTP, text, tmp_path / "a", tokenizer="cl100k_base", qk_norm="layer", steps=1, eval_tokens=16)
    words = ["--init-from", tmp_path / "a", "--data", text, "--out", tmp_path / "b"]
    for name in ("gpt2", "bytes"):
        assert "has the tokenizer cl100k_base" in refusal(NTP, *words, "--tokenizer", name)
    assert "--heads 2, not 4" in refusal(NTP, *words, "--heads", 4, "--kv-heads", 2)
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize(
    "flags",
    ["--steps 0", "--steps x", "--lr -1", "--lr nan", "--heads 3", "--kv-heads 3", "--size huge", "--vocab-size 100",
     "--window 0", "--warmup 2", "--nonsense 1", "--micro-batch 0", "--logit-chunk -1"],
)  # fmt: skip
def test_impossible_flags(flags, text, tmp_path):
    assert flags.split()[0] in refusal(HiLP, "--data", text, "--out", tmp_path / "run", *flags.split())
    assert not (tmp_path / "run").exists()


def test_a_smoke_test_says_what_it_was(tmp_path, capsys):
    nf.main(NTP, argv(**SHAPE, size="124m", batch_size=1, eval_tokens=16, device="cpu", out=tmp_path))
    said = capsys.readouterr().err
    assert "smoke test" in said and "add --data" in said
    assert nf.progress(tmp_path)["step"] == 50
    assert json.loads((tmp_path / "config.json").read_text())["flags"]["vocab_size"] == 50304


@every_objective
def test_help_explains_every_flag(cls, capsys):
    with pytest.raises(SystemExit):
        nf.main(cls, ["--help"])
    text = capsys.readouterr().out
    assert sys.modules[cls.__module__].__doc__.splitlines()[0] in text
    hidden = [name for name in cls.config_class().declared() if spelled(name) not in text]
    assert hidden == [
        "seed_each_step", "data_kind", "data_rules", "first_batch", "rope_scaling", "warmup_from", "pretrained",
        "source_dtype", "whole_prompts",
    ]  # fmt: skip
