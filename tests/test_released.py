"""The two promises: what a release stored still opens, and what was written against it still runs.

released/60a3ebc was recorded from that commit by released/pin.py. Each run in it stopped half-way.
"""

import importlib
import importlib.util
import inspect
import json
import re
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from methods import OBJECTIVES, build, fit, same, train, uneven_batch
from nanofuture.plan import plan

import nanofuture as nf

RELEASE = Path(__file__).parent / "released/60a3ebc"
EXPECTED = torch.load(RELEASE / "expected.pt")
NAMES, FLAGS, ON_TASKS = (json.loads((RELEASE / f"{name}.json").read_text()) for name in ("names", "flags", "on_tasks"))
either_script = pytest.mark.parametrize("source", ["today's", "released"])


def objective(run, source):
    """The class of a stored run, from today's script or from the run's own copy of the released one."""
    info = json.loads((RELEASE / run / "config.json").read_text())
    if source == "today's":
        return OBJECTIVES[Path(info["script"]).stem]
    spec = importlib.util.spec_from_file_location(f"released_{run}", RELEASE / run / "method.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, info["objective"])


def check_log(folder, run):
    lines = [json.loads(line) | {"seconds": 0} for line in Path(folder, "log.jsonl").read_text().splitlines()]
    for ours, theirs in zip(lines, EXPECTED[run]["log"], strict=True):
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-4, abs=1e-4)


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "release"))


@either_script
@pytest.mark.parametrize("run", EXPECTED)
def test_a_stored_run_opens_and_resumes_to_the_same_losses(run, source, copy):
    cls = objective(run, source)
    same(nf.load(cls, run).lm(torch.tensor([EXPECTED[run]["prompt"]]))[0], EXPECTED[run]["logits"], 1e-5)
    nf.main(cls, ["--resume", "--out", run])
    check_log(run, run)


@either_script
@pytest.mark.parametrize("run", EXPECTED)
def test_its_flags_train_anew_to_the_same_losses(run, source, copy):
    flags = json.loads(Path(run, "config.json").read_text())["flags"]
    if flags["data"] == "text":
        flags["data"] = "shards"  # the same tokens; only a stored run is promised its split of the text
    flags |= dict(tie=True, zero_init=False, split_qkv=False, muon_momentum=0.95)  # newer flags, as it behaved
    nf.train(objective(run, source), **flags | {"out": "anew", "stop_at": None})
    check_log("anew", run)


@pytest.mark.parametrize("module", NAMES)
def test_every_name_is_still_there_and_takes_the_same_arguments(module):
    for name, before in NAMES[module].items():
        value = importlib.import_module(module)
        for part in name.split("."):
            value = getattr(value, part)
        if before is not None:
            now = [n if p.default is p.empty else f"{n}=" for n, p in inspect.signature(value).parameters.items()]
            kept = [old for old, new in zip(before, now) if new in (old, f"{old}=")]
            if name.endswith("Config.__init__"):  # new flags may stand between the old ones
                assert set(before) <= set(now), name
            else:
                assert kept == before and all(new.endswith("=") for new in now[len(before) :]), name


def test_a_stored_run_keeps_its_split_and_its_reading_of_tables(tmp_path):
    """Sizes as the release gave them: the table's markup trains, twice with its link, and the book validates."""
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.csv").write_text("id,text\n" + "1,some words\n" * 9)
    (tmp_path / "data/b.txt").write_text("a book " * 500)
    (tmp_path / "data/c.csv").symlink_to("a.csv")
    cls, out = OBJECTIVES["ntp"], tmp_path / "run"
    train(cls, tmp_path / "data", out, data_rules=1, stop_at=1)
    info = json.loads((out / "config.json").read_text())
    assert (info["data"]["train_tokens"], info["data"]["val_tokens"]) == (2 * 126, 3501)
    info["flags"] = {k: v for k, v in info["flags"].items() if k not in ("data_rules", "val_data", "encoding")}
    (out / "config.json").write_text(json.dumps(info))
    for step in (2, 3):
        nf.train(cls, out=out, resume=True, stop_at=step)
        assert json.loads((out / "config.json").read_text())["data"] == info["data"]


def test_a_program_that_drives_the_released_stepper_trains_as_the_loop_does():
    model, other = (build(OBJECTIVES["hilp"], batch_size=4, micro_batch=3) for _ in range(2))
    stepper = nf.step.Stepper(model)
    figures = {step: stepper(uneven_batch(), step) for step in range(2)}
    same((figures, model.state_dict()), (fit(other, uneven_batch(), uneven_batch()).finished, other.state_dict()), 0)


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_is_still_there(command, capsys):
    script, *words = command.split()
    with pytest.raises(SystemExit):
        if script in OBJECTIVES:
            nf.main(OBJECTIVES[script], [*words, "--help"])
        else:
            importlib.import_module(script).main(["--help"])
    assert set(FLAGS[command]) <= set(re.findall(r"--[a-z][a-z-]*", capsys.readouterr().out))


@either_script
@pytest.mark.parametrize("case", ON_TASKS)
def test_a_task_brings_the_same_defaults(case, source):
    script, task, size = case.split()
    cfg = plan(objective(script.replace("fsp", "bow"), source), dict(data=task, size=size, device="cpu"))[0]
    retuned = dict(width=64, heads=4, kv_heads=4, steps=1600, decay=0.25) if "star" in task and size == "tiny" else {}
    assert (ON_TASKS[case] | retuned).items() <= asdict(cfg).items()
