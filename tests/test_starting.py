"""A start does each thing once, and suits a job on a shared cluster."""

import json
import os
import re
import shutil
import threading
from dataclasses import asdict, dataclass
from pathlib import Path

import pytest
import torch
from methods import SHAPE, argv, needs_packages, plan, pretend_gpu, refusal, same, train

import data
import nanofuture as nf
from fsp import FSP
from hilp import HiLP
from nanofuture.data.pairs import PairCorpus
from nanofuture.data.shards import Shard
from nanofuture.training import reporting, starting
from nanofuture.training.folder import RunFolder
from ntp import NTP


def counted(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: calls.append(args) or real(*args, **options))
    return calls


def test_the_data_is_opened_once_and_so_is_the_checkpoint(tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"q": f"{i}=", "a": "x"}) + "\n" for i in range(60)))
    opened, loaded = counted(monkeypatch, PairCorpus, "__init__"), counted(monkeypatch, torch, "load")
    first = argv(**SHAPE, data=tmp_path / "a.jsonl", prompt_field="q", answer_field="a", steps=4, stop_at=2)
    for out, words, reads in [
        ("a", first, 0),
        ("b", ["--branch", tmp_path / "a"], 1),
        ("c", ["--init-from", tmp_path / "a", "--steps", 1], 1),
        ("a", ["--resume"], 1),
    ]:
        nf.main(NTP, [*map(str, words), "--out", str(tmp_path / out)])
        assert (len(opened), len(loaded)) == (1, reads)
        opened.clear(), loaded.clear()


def test_out_may_hold_files_that_a_run_would_not_touch(text, tmp_path):
    theirs = {tmp_path / name: name for name in ("slurm-7.out", ".gitkeep", "nohup.out", "wandb/x", "model.pt")}
    (tmp_path / "wandb").mkdir()
    for path, content in theirs.items():
        path.write_text(content)
    train(NTP, text, tmp_path, resume=True, stop_at=2)
    nf.train(NTP, out=tmp_path, resume=True)
    assert nf.progress(tmp_path)["step"] == 4 and {path: path.read_text() for path in theirs} == theirs


def test_but_not_a_script_that_it_would_copy_there_nor_the_data(text, tmp_path):
    class Mine(NTP):
        def forward(self, batch):
            return super().forward(batch)

    (tmp_path / "ntp.py").write_text("mine")
    assert "would write over" in refusal(Mine, *argv(**SHAPE, data=text, out=tmp_path))
    assert (tmp_path / "ntp.py").read_text() == "mine"
    books = shutil.copytree(text, tmp_path / "books")
    assert "holds some of --data" in refusal(NTP, *argv(**SHAPE, data=books, out=books))
    train(NTP, books, books / "run", stop_at=2)
    nf.train(NTP, out=books / "run", resume=True)


def test_sruns_tasks_do_not_train_the_same_run_twice(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    assert "torchrun" in refusal(NTP, *argv(**SHAPE, data=text)) and not Path("runs").exists()
    train(NTP, text, "each its own")


def test_a_jobs_log_has_plain_lines_and_says_when_the_data_repeats(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(reporting, "LINE_SECONDS", 0)
    (tmp_path / "a.txt").write_text("abcdefghij" * 20)  # 180 tokens train: ten sequences, in two steps
    train(NTP, tmp_path / "a.txt", tmp_path / "run", steps=6, log_every=2, batch_size=5)
    said = capsys.readouterr().err
    lines = re.findall(r"^(\d)/6: ntp \d\.\d{3}; [\d,]+ tokens/s, \d\d:\d\d left$", said, re.MULTILINE)
    assert lines == list("1246") and "\r" not in said
    assert re.findall(r"step (\d): all of the training data has been read", said) == ["3"]


def test_a_first_stage_is_handed_flags_that_could_not_be_typed(text, tmp_path):
    cfg = nf.Config(**SHAPE, data=text, out=str(tmp_path), steps=1, optimizer="adamw", muon_momentum=0.5, device="cpu")
    with pytest.raises(nf.UserError, match="--muon-momentum has no effect"):
        nf.train(NTP, **asdict(cfg))
    assert nf.train_first(NTP, cfg, "stage").cfg.optimizer == "adamw"


def test_a_disk_that_reports_no_size_is_written_to(text, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (0, 0, 0))
    assert nf.progress(train(NTP, text, tmp_path).cfg.out)["step"] == 4


class Killed(BaseException):
    pass


def kill_at(monkeypatch, folder, nth):
    """The process dies just before it gives the nth file in the folder its name. Returns the names so far."""
    names, replace = [], os.replace

    def dying(source, path):
        if folder not in Path(path).parents:
            return replace(source, path)
        names.append(Path(path).name)
        if len(names) == nth:
            raise Killed
        replace(source, path)

    monkeypatch.setattr(os, "replace", dying)
    return names


@needs_packages("transformers")
def test_after_a_kill_at_any_write_the_same_command_goes_on(text, tmp_path, monkeypatch):
    from test_pretrained import saved

    flags = dict(tokenizer=saved(tmp_path / "model"), resume=True, steps=2, eval_tokens=16)
    with monkeypatch.context() as patch:
        names = kill_at(patch, tmp_path, 0)
        whole = train(NTP, text, tmp_path / "whole", **flags)
    assert {"tokenizer.json", "tokenizer_config.json", "checkpoint.pt", "best.pt"} <= set(names)
    for nth in range(1, len(names) + 1):
        with monkeypatch.context() as patch, pytest.raises(Killed):
            kill_at(patch, tmp_path, nth)
            train(NTP, text, tmp_path / str(nth), **flags)
        train(NTP, text, tmp_path / str(nth), **flags)
        same(nf.load(NTP, tmp_path / str(nth) / "best.pt").state_dict(), whole.state_dict(), 0)


def test_a_damaged_checkpoint_names_the_sound_ones_beside_it(text, tmp_path):
    train(NTP, text, tmp_path, keep_every=2)
    os.truncate(tmp_path / "checkpoint.pt", 1000)  # and with it checkpoint-4.pt and best.pt, its other names
    assert refusal(NTP, "--resume", "--out", tmp_path).endswith(f"--branch: {tmp_path / 'checkpoint-2.pt'}")


def test_a_teachers_folder_is_never_taken_for_a_models_name(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nanofuture.extras.hub._downloaded", lambda *_: pytest.fail("the Hub was asked"))
    monkeypatch.setattr(starting, "train_with", lambda *_, **__: None)  # as on a rank that writes nothing
    with pytest.raises(nf.UserError, match="fsp/teacher is not a run's folder"):
        FSP(FSP.config_class()(**SHAPE, summary="revlm", out="fsp")).prepare(None)


def test_a_gpu_size_that_finds_only_a_cpu_stops_at_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    estimated = counted(monkeypatch, starting.memory, "estimate")
    message = refusal(HiLP, "--size", "1b")
    assert "CPU build of torch" in message and "--device cpu" in message and not estimated and not os.listdir()
    assert plan(NTP, SHAPE | dict(size="124m", device="cpu"))[0].device == "cpu"


def test_a_run_that_resumes_on_a_gpu_without_bf16_leaves_it(text, tmp_path, monkeypatch):
    config = RunFolder(train(NTP, text, tmp_path, stop_at=2).cfg.out).config
    config.write_text(config.read_text().replace('"cpu"', '"cuda"').replace('"float32"', '"bfloat16"'))
    for major, dtype in [(9, "bfloat16"), (7, "float32")]:
        pretend_gpu(monkeypatch, major, 16e9)
        assert plan(NTP, dict(out=tmp_path, resume=True))[0].dtype == dtype


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (dict(micro_batch=2, recompute=False), "lower --micro-batch, or add --recompute, or start"),
        (dict(micro_batch=2, recompute=True), "lower --micro-batch, or start"),
        ({}, "start a run"),  # by then it has tried both
    ],
)
def test_advice_on_memory_names_only_what_is_left(flags, advice, text, tmp_path, monkeypatch):
    monkeypatch.setattr(NTP, "forward", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert f"out of memory; {advice}" in refusal(NTP, *argv(**SHAPE, data=text, out=tmp_path, **flags))


def test_the_next_batch_is_read_while_a_step_runs(text, tmp_path, monkeypatch):
    data.main([text, "--out", str(tmp_path / "shards"), "--tokenizer", "bytes"])
    rows, read = threading.Semaphore(0), Shard.__getitem__

    def noted(shard, span):
        if threading.current_thread() is not threading.main_thread():
            rows.release()
        return read(shard, span)

    class Waiting(NTP):
        def forward(self, batch):
            assert not self.training or all(rows.acquire(timeout=60) for _ in range(len(batch)))
            return super().forward(batch)

    monkeypatch.setattr(Shard, "__getitem__", noted)
    train(Waiting, tmp_path / "shards", tmp_path / "a", stop_at=2)
    resumed = nf.train(Waiting, out=tmp_path / "a", resume=True)
    same(resumed.state_dict(), train(NTP, text, tmp_path / "in memory").state_dict(), 0)


def test_a_script_may_compute_a_default_for_its_data(text, tmp_path):
    (tmp_path / "held-out.txt").write_text("only these words validate " * 4)

    @dataclass
    class Config(nf.Config):
        def __post_init__(self):
            super().__post_init__()
            self.val_data = self.val_data or str(tmp_path / "held-out.txt")

    class Mine(NTP):
        def __init__(self, cfg: Config):
            super().__init__(cfg)

    assert len(plan(Mine, SHAPE | dict(data=text))[1].val) == 104


def test_flags_that_are_copied_from_a_run_do_not_run_its_task_file(text, tmp_path):
    (tmp_path / "task.py").write_text("import nanofuture\nraise SystemExit('ran')\n")
    config = RunFolder(train(NTP, text, tmp_path / "run").cfg.out).config
    config.write_text(config.read_text().replace(text, str(tmp_path / "task.py")).replace('"text"', '"task"'))
    with pytest.raises(nf.UserError, match="if you trust it"):
        nf.train(NTP, **asdict(nf.load(NTP, tmp_path / "run").cfg) | {"out": tmp_path / "again"})
