"""Disks, devices and signals of other systems, imitated."""

import errno
import fcntl
import io
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from methods import ROOT, SHAPE, argv, needs_packages, pretend_gpu, refusal, same, torchrun, train

import nanofuture as nf
from nanofuture.base import disk
from nanofuture.extras import freezing
from nanofuture.training.device import machine_flags
from nanofuture.training.folder import RunFolder
from nextlat import NextLat
from ntp import NTP


def failing(code):
    def call(*_, **__):
        raise OSError(code, os.strerror(code))

    return call


def refuse_renames(monkeypatch, name, times):
    """Returns the refusals so far."""
    replace, refused = os.replace, []

    def held(source, target):
        if os.path.basename(target) == name and len(refused) < times:
            refused.append(target)
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", held)
    monkeypatch.setattr(disk, "PAUSES", [0] * len(disk.PAUSES))
    return refused


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("name", ["checkpoint.pt", "best.pt"])
def test_a_rename_that_is_refused_twice_costs_nothing(name, links, text, tmp_path, monkeypatch):
    refused = refuse_renames(monkeypatch, name, 2)
    if not links:
        monkeypatch.setattr(os, "link", failing(errno.EOPNOTSUPP))
    model = train(NTP, text, tmp_path)
    assert len(refused) == 2 and not list(tmp_path.glob("*.tmp"))
    for kept in ("checkpoint.pt", "best.pt"):
        same(nf.load(NTP, tmp_path / kept).state_dict(), model.state_dict(), 0)


@pytest.mark.parametrize(("name", "step"), [("checkpoint.pt", 2), ("best.pt", 4)])
def test_a_rename_that_stays_refused_leaves_both_files_whole(name, step, text, tmp_path, monkeypatch):
    train(NTP, text, tmp_path, stop_at=2)
    with monkeypatch.context() as patch:
        refuse_renames(patch, name, 100)
        assert f"the new one is whole, as {name}.tmp" in refusal(NTP, "--resume", "--out", tmp_path)
    assert RunFolder(tmp_path).restore()["step"] == step
    assert torch.load(tmp_path / f"{name}.tmp")["step"] == 4
    nf.train(NTP, out=tmp_path, resume=True)
    assert RunFolder(tmp_path / "best.pt").restore()["step"] == 4 and not list(tmp_path.glob("*.tmp"))


def test_a_link_that_a_kill_left_is_not_written_through(tmp_path):
    (tmp_path / "checkpoint.pt").write_bytes(b"weights")
    (tmp_path / "best.pt.tmp").hardlink_to(tmp_path / "checkpoint.pt")
    disk.write_atomically(tmp_path / "best.pt", lambda file: file.write(b"others"))
    assert [(tmp_path / name).read_bytes() for name in ("checkpoint.pt", "best.pt")] == [b"weights", b"others"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_job_that_died_on_another_host_goes_on(code, text, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(fcntl, "flock", failing(code))
    train(NTP, text, tmp_path, stop_at=2)
    with disk.sole_writer(tmp_path):  # whatever a kill would have left is there
        monkeypatch.setattr(socket, "gethostname", lambda: "another")
        nf.train(NTP, out=tmp_path, resume=True)
    assert nf.progress(tmp_path)["step"] == 4 and "cannot lock" in capsys.readouterr().err


@pytest.mark.parametrize("fails", ["the cache", "the checkpoint"])
def test_a_full_disk_only_switches_the_state_cache_off(fails, text, tmp_path, monkeypatch, capsys):
    class Disk(io.BytesIO):
        def write(self, data):
            if fails == "the cache" and self.tell():
                failing(errno.ENOSPC)()
            return super().write(data)

    def save(state, file, real=torch.save, **options):
        if isinstance(state, dict) and "model" in state and not cache.closed:  # pickling a tensor comes here too
            failing(errno.ENOSPC)()
        real(state, file, **options)

    flags = dict(init_from=train(NTP, text, tmp_path / "parent").cfg.out, freeze=True, batch_size=32, steps=20)
    expected, cache = train(NextLat, text, tmp_path / "plain", state_cache=0.0, **flags), Disk()
    monkeypatch.setattr(freezing, "TemporaryFile", lambda dir: cache)
    monkeypatch.setattr(torch, "save", save)
    train(NextLat, text, tmp_path / "full", **flags)
    assert capsys.readouterr().err.count("the state cache is off") == 1
    same(nf.load(NextLat, tmp_path / "full").state_dict(), expected.state_dict(), 0)


def test_a_torch_without_nccl_gets_one_line(monkeypatch):
    pretend_gpu(monkeypatch, 8, 16e9)
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(dist, "is_nccl_available", lambda: False)
    assert "no NCCL" in refusal(NTP)


@pytest.mark.parametrize(
    ("device", "major", "version", "cause"),
    [
        ("cuda", 7, "2.13.0", "this GPU has no bfloat16"),
        ("cuda", 8, "2.9.1", None),
        ("mps", 8, "2.9.1", "torch 2.13"),
        ("mps", 8, "2.12.1", "torch 2.13"),
        ("mps", 7, "2.13.0", None),
        ("cpu", 7, "2.9.1", None),
    ],
)
def test_bf16_is_refused_only_where_it_is_missing_or_wrong(device, major, version, cause, monkeypatch):
    pretend_gpu(monkeypatch, major, 16e9)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    assert machine_flags({"device": device})["dtype"] == "float32"
    if cause:
        with pytest.raises(nf.UserError, match=f"{cause}.*--dtype float32"):
            machine_flags({"device": device, "dtype": "bfloat16"})
    else:
        assert machine_flags({"device": device, "dtype": "bfloat16"})["dtype"] == "bfloat16"


def signalled_in_step_2(kind):
    class Signalled(NTP):
        def fit(self, run):
            finish = run.finish
            run.finish = lambda step, norm: (step == 1 and signal.raise_signal(kind), finish(step, norm))
            super().fit(run)

    return Signalled


@pytest.mark.parametrize("kind", [signal.SIGUSR1, signal.SIGUSR2])
def test_a_schedulers_warning_saves_unless_the_caller_handles_it(kind, text, tmp_path):
    with pytest.raises(SystemExit) as caught:
        train(signalled_in_step_2(kind), text, tmp_path / "warned")
    assert caught.value.code == 128 + kind and nf.progress(tmp_path / "warned")["step"] == 2
    handled = []
    before = signal.signal(kind, lambda *_: handled.append(1))
    try:
        train(signalled_in_step_2(kind), text, tmp_path / "handled")
    finally:
        signal.signal(kind, before)
    assert handled == [1] and nf.progress(tmp_path / "handled")["step"] == 4


def test_the_signals_that_windows_lacks_are_not_missed(text, tmp_path, monkeypatch):
    for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGPIPE"):
        monkeypatch.delattr(signal, name)
    train(NTP, text, tmp_path)
    assert nf.progress(tmp_path)["step"] == 4


@pytest.mark.parametrize("told", [False, True])
@pytest.mark.slow
def test_a_warning_to_torchrun_saves_whether_or_not_it_passes_it_on(told, text, tmp_path):
    flags = SHAPE | dict(data=text, steps=5000, save_every=0, eval_every=0, log_every=1, device="cpu", out=tmp_path)
    env = os.environ | ({"PET_SIGNALS_TO_HANDLE": "SIGTERM,SIGUSR1"} if told else {})
    command, log = [*torchrun(), "ntp.py", *argv(**flags)], tmp_path / "log.jsonl"
    with subprocess.Popen(command, cwd=ROOT, env=env, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.01)
        process.send_signal(signal.SIGUSR1)
        errors = process.communicate()[1]  # the pipe closes with the last rank
    step = nf.progress(tmp_path)["step"]
    assert f"stopped at step {step} and saved" in errors and step == RunFolder(tmp_path).lines()[-1]["step"] < 5000


@needs_packages("lm_eval", "transformers")
@pytest.mark.slow
def test_humaneval_without_a_network_says_that_it_needs_one(text, tmp_path):
    train(NTP, text, tmp_path / "run")
    env = os.environ | {"HF_HOME": str(tmp_path / "cache"), "HF_EVALUATE_OFFLINE": "1", "HF_ALLOW_CODE_EVAL": "1"}
    command = [sys.executable, "ntp.py", "eval", tmp_path / "run", "--tasks", "humaneval", "--confirm-run-unsafe-code"]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.splitlines()[-1].startswith("error: this task needs a network")
