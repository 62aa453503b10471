"""A typed flag takes effect or is refused, and no command costs a user a file or a model."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from methods import OBJECTIVES, ROOT, SHAPE, argv, needs_packages, refusal, same, train

import nanofuture as nf
from hilp import HiLP
from nanofuture.training import folder
from nanofuture.training.folder import RunFolder
from nextlat import NextLat
from ntp import NTP


def files(path):
    return {file: file.read_bytes() for file in Path(path).rglob("*") if file.is_file()}


def logged(path, key):
    return [line[key] for line in RunFolder(path).lines() if key in line]


@pytest.fixture(scope="module")
def parent(text, tmp_path_factory):
    return train(NTP, text, tmp_path_factory.mktemp("parent")).cfg.out


@pytest.mark.parametrize(
    ("script", "words", "cause"),
    [
        ("nextlat", "--freeze --lr 0.1", "--lr applies to no parameter that trains here; use --latent-lr"),
        ("hilp", "--freeze --added-lr 0.1", "use --latent-lr"),
        ("hilp", "--added-lr 0.1", "use --lr or --latent-lr"),
        ("mtp", "--freeze --added-lr 0.1 --lr 0.2", "--lr applies to no parameter that trains here; use --added-lr"),
        ("ntp", "--draft-vocab 9", "--draft-vocab has no effect without --freeze"),
        ("ntp", "--optimizer adamw --muon-momentum 0.5", "without --optimizer muon"),
        ("mtp", "--tau 3", "without --variant skip"),
        ("mtp", "--variant skip --future-tokens 3", "--variant parallel or --variant linear"),
        ("fsp", "--summary revlm --tau 3", "without --summary bow"),
        ("nextlat", "--combine mlp --multiplier 3", "--multiplier has no effect"),
    ],
)
def test_a_flag_with_no_effect_is_refused(script, words, cause, parent, tmp_path):
    assert cause in refusal(OBJECTIVES[script], "--init-from", parent, "--out", tmp_path / "a", *words.split())
    assert not (tmp_path / "a").exists()


def test_a_frozen_run_logs_the_learning_rate_that_it_uses(parent, text, tmp_path):
    train(NextLat, text, tmp_path, init_from=parent, freeze=True, latent_lr=0.25)
    assert logged(tmp_path, "lr")[0] == 0.25


def test_branch_beside_resume_is_not_ignored(text, tmp_path):
    train(NTP, text, tmp_path / "a", keep_every=1, stop_at=3)
    nf.train(NTP, branch=tmp_path / "a/checkpoint-1.pt", out=tmp_path / "b", stop_at=2)
    before = files(tmp_path)
    for out in "ab":
        words = ["--branch", tmp_path / "a/checkpoint-2.pt", "--resume", "--out", tmp_path / out]
        assert "--branch would replace" in refusal(NTP, *words) and files(tmp_path) == before


def test_a_scripts_learning_rates_may_change_and_on_a_branch_its_loss_weights(text, tmp_path):
    train(HiLP, text, tmp_path / "a", keep_every=2, stop_at=3, log_every=1)
    start, original = tmp_path / "a/checkpoint-2.pt", nf.load(HiLP, tmp_path / "a")
    assert "--branch" in refusal(HiLP, "--resume", "--out", tmp_path / "a", "--upper-weight", 0)
    model = nf.train(HiLP, out=tmp_path / "a", resume=True, latent_lr=0)
    same(model.swa.state_dict(), original.swa.state_dict(), 0)

    weights = dict(latent_weight=0, kl_weight=0, upper_weight=0, combined_weight=0)
    branch = nf.train(HiLP, branch=start, out=tmp_path / "b", **weights)
    assert branch.cfg.latent_lr == original.cfg.latent_lr  # and not the parent's later one
    loss, ntp = (logged(tmp_path / "b", key) for key in ("loss", "ntp"))
    assert loss[2:] == ntp[2:] and loss[1] > ntp[1]
    assert "--window was 4" in refusal(HiLP, "--branch", start, "--out", tmp_path / "c", "--window", 2)


@pytest.mark.parametrize("name", ["config.json", "method.py", "task.py", "best.pt", "log.jsonl", "nanofuture/mine.py"])
@pytest.mark.parametrize("resume", [[], ["--resume"]])
def test_out_is_an_empty_folder_or_a_run(name, resume, text, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"model_type": "llama"}')
    before = files(tmp_path)
    for words in (["--data", text], ["--init-from", tmp_path]):
        assert "holds no run" in refusal(NTP, *words, "--out", tmp_path, *resume) and files(tmp_path) == before


def test_a_branchs_best_may_be_the_model_that_it_started_from(text, tmp_path):
    parent = train(NTP, text, tmp_path / "a", steps=30, lr=0.03)
    nf.train(NTP, branch=tmp_path / "a", out=tmp_path / "b", steps=34, lr=20.0)
    assert logged(tmp_path / "b", "val_loss")[-1] > logged(tmp_path / "a", "val_loss")[-1]
    same(nf.load(NTP, tmp_path / "b/best.pt").state_dict(), parent.state_dict(), 0)


def no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("step", [2, 4])
def test_a_save_that_is_cut_short_loses_no_kept_checkpoint(step, text, tmp_path, monkeypatch):
    flags, link = dict(steps=6, keep_every=2, eval_every=2), folder.link_atomically
    train(NTP, text, tmp_path / "whole", **flags)
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(folder, "link_atomically", lambda a, b: no_space() if str(step) in b.name else link(a, b))
        train(NTP, text, tmp_path / "cut", **flags)
    monkeypatch.setattr(Path, "hardlink_to", no_space)  # and on a disk with no hard links
    nf.train(NTP, out=tmp_path / "cut", resume=True)
    for name in ("checkpoint-2.pt", "checkpoint-4.pt", "checkpoint-6.pt", "best.pt"):
        same(*(nf.load(NTP, tmp_path / run / name).state_dict() for run in ("whole", "cut")), 0)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_run_whose_checkpoint_its_disk_cannot_hold_is_refused(optimizer, text, tmp_path, monkeypatch):
    flags = dict(steps=6, width=128, ffn=256, optimizer=optimizer)
    train(NTP, text, tmp_path / "a", **flags)
    one = (tmp_path / "a/checkpoint.pt").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (10**12, 0, 0.95 * one))
    with pytest.raises(nf.UserError, match="a checkpoint takes .* but the disk has"):
        train(NTP, text, tmp_path / "b", **flags)
    assert not (tmp_path / "b").exists()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (10**12, 0, one))
    train(NTP, text, tmp_path / "b", **flags)


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize(("keep", "save"), [(0, 4), (2, 0), (3, 2), (3, 5), (2, 3), (6, 6)])
def test_the_room_that_a_run_asks_for_is_the_most_that_it_uses(keep, save, resumed, text, tmp_path, monkeypatch):
    flags = dict(steps=6, width=128, ffn=256, keep_every=keep, save_every=save, eval_every=0, resume=True)
    for name in "ab" if resumed else "":
        train(NTP, text, tmp_path / name, **flags, stop_at=1)
    counts, replace = [], os.replace

    def counting(source, path):
        counts.append(len({file.stat().st_ino for file in tmp_path.glob("a/*.pt*")}))
        replace(source, path)

    monkeypatch.setattr(os, "replace", counting)
    train(NTP, text, tmp_path / "a", **flags)
    most = (max(counts) - resumed) * (tmp_path / "a/checkpoint.pt").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (10**12, 0, 0.95 * most))
    with pytest.raises(nf.UserError, match=f"needs room for {max(counts) - resumed},"):
        train(NTP, text, tmp_path / "b", **flags)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (10**12, 0, most))
    train(NTP, text, tmp_path / "b", **flags)


@needs_packages("tensorboard")
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # its writer has a thread
def test_a_full_disk_under_tensorboard_is_named(text, tmp_path):
    class Filling(NTP):
        def forward(self, batch):
            for events in tmp_path.glob("tensorboard/*"):
                events.unlink()
                events.symlink_to("/dev/full")
            return super().forward(batch)

    assert "No space left" in refusal(Filling, *argv(**SHAPE, data=text, steps=2, out=tmp_path, tensorboard=True))


HANGS = {
    "in Python": "time.sleep(600)",
    "in C": "lock = ctypes.create_string_buffer(64); [ctypes.CDLL(None).pthread_mutex_lock(lock) for _ in range(2)]",
}


@pytest.mark.skipif(sys.platform != "linux", reason="sends signals")
@pytest.mark.parametrize("hang", HANGS.values(), ids=HANGS)
@pytest.mark.slow
def test_a_second_ctrl_c_ends_a_step_that_hangs(hang, text, tmp_path):
    hook = f"            if step == 2:\n                import ctypes, time; print('hung', flush=True); {hang}\n"
    source = (ROOT / "ntp.py").read_text().replace("            norm = nf.clip", hook + "            norm = nf.clip")
    (tmp_path / "mine.py").write_text(source)
    words = [sys.executable, tmp_path / "mine.py", *argv(**SHAPE, data=text, save_every=1, out=tmp_path / "run")]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=env) as process:
        try:
            assert process.stdout.readline() == b"hung\n"
            process.send_signal(signal.SIGINT)
            time.sleep(1)
            assert process.poll() is None
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130 and b"Traceback" not in process.stderr.read()
        finally:
            process.kill()
    assert nf.progress(tmp_path / "run")["step"] == 2


TASK = "import nanofuture as nf\nclass Base(nf.Task):\n    def example(self, rng, split):\n        return {}\n"
EXAMPLE = "str(rng.randint(999)), 'x'"


@pytest.mark.parametrize(
    "written",
    [
        {"mine.py": "from base_a import Base\nclass Mine(Base): pass", "base_a.py": TASK.format(EXAMPLE)},
        {"mine.py": "from pack.b import Base\ntask = Base()", "pack/b.py": TASK.format(EXAMPLE)},
        {"mine.py": TASK.format("str(rng.randint(999)), __import__('lazy').X"), "lazy.py": "X = 'x'"},
    ],
    ids=["a subclass", "an instance from a package", "a late import"],
)
def test_a_task_may_be_spread_over_files(written, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for name, source in written.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    train(NTP, tmp_path / "mine.py", tmp_path / "run", eval_tokens=64)
    assert logged(tmp_path / "run", "accuracy")


def test_a_file_that_imports_nanofuture_is_a_task_or_is_refused_and_no_other_is_run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "helper_b.py").write_text("import nanofuture")
    for source, cause in [("import helper_b", "must define one task"), ("import helper_b\ndef (", "line 2")]:
        (tmp_path / "a.py").write_text(source)
        assert cause in refusal(NTP, "--data", tmp_path / "a.py")
    for i, line in enumerate(["raise SystemExit('ran')  # import nanofuture\n", "print 'Python 2'\n"]):
        (tmp_path / "b.py").write_text("import os\n" + line * 40)
        train(NTP, tmp_path / "b.py", tmp_path / str(i))
        assert not logged(tmp_path / str(i), "accuracy")


def test_a_stored_run_that_read_such_a_file_as_text_still_does(tmp_path):
    (tmp_path / "a.txt").write_text("import nanofuture\n" + "raise SystemExit('ran')\n" * 40)
    shutil.copy(tmp_path / "a.txt", tmp_path / "a.py")
    train(NTP, tmp_path / "a.txt", tmp_path / "run", stop_at=1)
    config = tmp_path / "run/config.json"
    config.write_text(config.read_text().replace("a.txt", "a.py"))
    for step in (2, 3):
        nf.train(NTP, out=tmp_path / "run", resume=True, stop_at=step)
    assert nf.progress(tmp_path / "run")["step"] == 3
