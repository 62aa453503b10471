"""The two promises: what a release stored still opens, and copies of the latest release's scripts still train.

Each folder in released/ was recorded from that commit by released/pin.py. Each run in it stopped half-way.
"""

import importlib
import json
import re
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import stored_texts
import torch
from methods import OBJECTIVES, plan, refusal, same, train

import nanofuture as nf
from nanofuture.training.folder import RunFolder
from nanofuture.training.scripts import objective_in
from nanofuture.training.settings import corpus_of

RELEASES = Path(__file__).parent / "released"
LATEST = "58ac7f2"
EXPECTED = {
    (release, run): found
    for release in ("60a3ebc", "9b526c8", "0646ccd", LATEST)
    for run, found in torch.load(RELEASES / release / "expected.pt").items()
}
FLAGS, ON_TASKS = (json.loads((RELEASES / LATEST / f"{name}.json").read_text()) for name in ("flags", "on_tasks"))
# These began with what is not kept here.
NOT_ANEW = ("pretrained", "pretrained-frozen", "branched", "chat", "frozen-chat", "rules-3", "rules-4")
TASK_FILES = {"task": {"data": "reverse.py"}, "vocabulary": {"data": "words.py"}}  # a copy runs only if it is named
every_run = pytest.mark.parametrize(("release", "run"), EXPECTED)


def objective(release, run):
    """Today's class for a stored run."""
    script = Path(json.loads((RELEASES / release / run / "config.json").read_text())["script"]).stem
    return OBJECTIVES["ncp_ablations" if run in ("ncp", "attnres", "lora") else script]


def check_log(folder, expected):
    lines = [json.loads(line) | {"seconds": 0} for line in Path(folder, "log.jsonl").read_text().splitlines()]
    frozen = RunFolder(folder).describe()["flags"].get("freeze")  # 0646ccd logged --lr there, used or not
    for ours, theirs in zip(lines, expected["log"], strict=True):
        theirs = {key: value for key, value in theirs.items() if not (frozen and key == "lr")}
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-4, abs=1e-4)


@pytest.fixture
def copy(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASES / release, tmp_path / "release"))


@every_run
def test_a_stored_run_opens_and_resumes_to_the_same_losses(release, run, copy):
    cls, expected = objective(release, run), EXPECTED[release, run]
    same(nf.load(cls, run).lm(torch.tensor([expected["prompt"]]))[0], expected["logits"], 1e-5)
    nf.train(cls, resume=True, out=run, **TASK_FILES.get(run, {}))
    check_log(run, expected)


@pytest.mark.parametrize("run", ["chat", "frozen-chat", "titled-chat", "rules-3", "rules-4"])
@pytest.mark.parametrize("release", [LATEST])
def test_naming_its_data_again_reads_it_as_the_run_did(release, run, copy):
    nf.train(objective(release, run), resume=True, out=run, data=RunFolder(run).describe()["flags"]["data"])
    check_log(run, EXPECTED[release, run])


@pytest.mark.parametrize(("release", "run"), [("0646ccd", run) for run in ("ncp", "attnres", "lora")])
def test_ncp_py_says_which_file_opens_a_side_experiment(release, run, copy):
    assert "examples/ncp_ablations.py" in refusal(OBJECTIVES["ncp"], "sample", run)


def train_anew(cls, run):
    flags = RunFolder(run).flags(cls) | {"out": "anew", "stop_at": None, "data_kind": None}
    if flags.get("variant") == "linear":
        del flags["tau"]  # its task set that; typed, it would be refused for having no effect
    if flags["data"] == "text":
        flags["data"] = "shards"  # the same tokens; only a stored run is promised its split of the text
    nf.train(cls, **flags | TASK_FILES.get(run, {}))
    check_log("anew", EXPECTED[LATEST, run])


@pytest.mark.parametrize(("release", "run"), [key for key in EXPECTED if key[0] == LATEST and key[1] not in NOT_ANEW])
def test_its_flags_train_anew_to_the_same_losses(release, run, copy):
    train_anew(objective(release, run), run)


@pytest.mark.parametrize("run", ["ntp", "top", "mtp", "nextlat", "hilp", "revlm", "plain-ncp", "jtp", "frozen", "bow"])
@pytest.mark.parametrize("release", [LATEST])
def test_a_copy_of_a_released_script_trains_unchanged(release, run, copy):
    train_anew(objective_in(RELEASES / release / run / "method.py"), run)


def test_a_switch_that_was_stored_as_a_string_stays_on_but_a_new_one_means_what_it_says(text, tmp_path):
    cls, config = OBJECTIVES["ntp"], tmp_path / "a/config.json"
    train(cls, text, tmp_path / "a", tie=True)
    config.write_text(config.read_text().replace('"tie": true', '"tie": "false"'))
    assert nf.load(cls, tmp_path / "a").cfg.tie is True
    with pytest.raises(nf.UserError, match="already holds a run"):
        train(cls, text, tmp_path / "a", resume="false")
    cfg = train(cls, text, tmp_path / "b", tie="false", lr="1e-3").cfg
    assert (cfg.tie, cfg.lr) == (False, 0.001)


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


def test_a_stored_run_keeps_its_tokens_whatever_has_changed_in_the_rules(tmp_path):
    recorded = json.loads((Path(__file__).parent / "stored_texts.json").read_text())
    with stored_texts.written(tmp_path):
        found = {
            f"{rules} {data} {val}": corpus_of(nf.Config(data=data, val_data=val, data_rules=rules)).fingerprint[
                "digest"
            ]
            for rules in (1, 2)
            for data, val in stored_texts.CASES
        }
    assert found == recorded


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_is_still_there(command, capsys):
    script, *words = command.split()
    with pytest.raises(SystemExit):
        if script in OBJECTIVES:
            nf.main(OBJECTIVES[script], [*words, "--help"])
        else:
            importlib.import_module(script).main(["--help"])
    gone = {"--card", "--figures"}  # bench.py's, which no page showed
    assert set(FLAGS[command]) - gone <= set(re.findall(r"--[a-z][a-z-]*", capsys.readouterr().out))


@pytest.mark.parametrize("case", ON_TASKS)
def test_a_task_brings_the_same_defaults(case):
    script, task, size = case.split()
    cfg = plan(OBJECTIVES[script], dict(data=task, size=size, device="cpu"))[0]
    assert ON_TASKS[case].items() <= (asdict(cfg) | {"chats": False, "data_rules": 4}).items()
