"""reproduce.py sweep: equal search, fresh seeds, intervals, and runs that are never stale."""

import json
import math
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from methods import OBJECTIVES, ROOT, SHAPE, argv, needs_packages

import nanofuture as nf
import reproduce
from nanofuture.data.examples import TaskCorpus
from nanofuture.extras.lab import intervals, keys, plots, search
from nanofuture.extras.lab.results import against_baseline
from nanofuture.extras.lab.schedule import Schedule, counted_flops
from nanofuture.extras.lab.sweep import as_experiment
from nanofuture.extras.lab.trial import Trial, run_all
from nanofuture.training.folder import RunFolder
from nanofuture.training.meter import Meter, random_batch
from nanofuture.training.scripts import objective_in
from nanofuture.training.settings import corpus_of

QUICK = argv(**SHAPE, steps=12, batch_size=4, eval_tokens=128, device="cpu", jobs=1)


@pytest.fixture
def sweep(text, tmp_path, monkeypatch, capsys):
    """Trains in this process, which spares each run torch's start-up. `sweep.calls` has the runs that it started."""

    def call(trial, *words):
        run.calls.append(trial)
        cls = objective_in(trial.script)
        nf.train(cls, **search.Entry(trial.script, [], []).flags(words))

    def run(*words, table=False):
        run.calls.clear()
        reproduce.main(["sweep", "--data", text, *QUICK, *map(str, words), *["--json"] * (not table)])
        printed, run.notices = capsys.readouterr()
        return printed if table or not printed else json.loads(printed)

    run.calls = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Trial, "_call", call)
    return run


def stored(folder):
    return RunFolder(folder).describe()["flags"]


def test_intervals_against_printed_tables():
    for degrees, value in {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 9: 2.262, 30: 2.042, 1000: 1.962}.items():
        assert intervals.t_critical(degrees) == pytest.approx(value, abs=6e-4)
    # Student's sleep data, for which R's t.test(paired = TRUE) gives -1.58 in [-2.4599, -0.7001].
    first = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    second = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    found = intervals.paired_difference(first, second)
    assert found == pytest.approx((-1.58, -2.4599, -0.7001), abs=1e-4)
    assert (intervals.verdict(found, True), intervals.verdict(found, False)) == ("better", "worse")
    assert intervals.verdict(intervals.paired_difference([1], [9]), True) == "within noise"
    assert intervals.proportion(9, 10) == pytest.approx((0.9, 0.5958, 0.9821), abs=1e-4)
    assert intervals.proportion(0, 10) == pytest.approx((0, 0, 0.2775), abs=1e-4)


def test_equal_rows_get_a_verdict_one_time_in_twenty():
    rng = np.random.default_rng(0)
    pairs = rng.normal(size=(2000, 1, 5)) * 10 + rng.normal(size=(2000, 2, 5))  # a seed moves both rows alike
    wrong = [intervals.verdict(intervals.paired_difference(*pair.tolist()), True) != "within noise" for pair in pairs]
    assert 0.035 < np.mean(wrong) < 0.065


@needs_packages("matplotlib")
def test_a_copy_is_within_noise_and_a_broken_one_is_worse(sweep, tmp_path):
    shutil.copy(ROOT / "ntp.py", "my copy.py")
    Path("idle.py").write_text((ROOT / "ntp.py").read_text().replace("optimizer.step(lr_scale)", "optimizer.step(0.0)"))
    rows = "ntp", "my copy.py", "idle.py", "ntp --lr 1e30", "ntp --lr 30 --clip 0", "--seeds", 3
    base, copy, idle, infinite, huge = sweep(*rows)["rows"]
    assert "verdict" not in base and base["val_bpb"] == [RunFolder(run).lines()[-1]["val_bpb"] for run in base["runs"]]
    assert (copy["verdict"], copy["interval"], idle["verdict"]) == ("within noise", [0, 0], "worse")
    differences = np.subtract(idle["val_bpb"], base["val_bpb"])
    reach = 4.3027 * differences.std(ddof=1) / 3**0.5
    assert idle["interval"] == pytest.approx([differences.mean() - reach, differences.mean() + reach], abs=1e-4)
    for row in (infinite, huge):
        assert row["diverged"] == [True] * 3 and row["verdict"] == "worse"
        assert row["val_bpb"] == pytest.approx([math.log2(257)] * 3)
    assert idle["diverged"] == [False] * 3 and len(sweep.calls) == 15
    assert sweep.notices.index("15 runs") < sweep.notices.index("FLOPs") < sweep.notices.index("1/15")

    for kind, start in {"png": b"\x89PNG", "svg": b"<?xml", "pdf": b"%PDF"}.items():
        table = sweep(*rows, "--figure", f"figures/a.{kind}", table=True)
        assert Path(f"figures/a.{kind}").read_bytes().startswith(start) and not sweep.calls
    assert "3 of 3" in table and table == Path("runs/reproduce/sweep.md").read_text(encoding="utf-8")


def test_every_row_is_tuned_as_much_on_seeds_that_are_not_reported(sweep):
    found = sweep("ntp", "top", "--grid", "lr=1e-4,1e-2", "--grid", "top-weight=0,30", "--seeds", 2)
    ntp, top = found["rows"]
    assert [tried["flags"]["lr"] for tried in ntp["tuning"]] == [7.071e-5, 1e-4, 7.071e-3, 1e-2]
    assert (ntp["chosen"], top["chosen"]) == ({"lr": 1e-2}, {"lr": 1e-2, "top_weight": 0})
    assert ntp["at_edge"] == ["lr"] and "--lr 0.01 (edge)" in Path("runs/reproduce/sweep.md").read_text("utf-8")
    for row in (ntp, top):
        seeds = [stored(trial.run.folder)["seed"] for trial in sweep.calls if trial.script.stem == row["row"]]
        assert seeds == [1000] * 4 + [0, 1] and found["tuning_seeds"] == [1000]
        assert all(row["chosen"].items() <= stored(run).items() for run in row["runs"])

    (row,) = sweep("ntp", "--grid", "lr=1e-4,1e-2,1e30", "--grid", "tie=false", "--seeds", 2)["rows"]
    assert (row["chosen"], row["at_edge"], row["runs"]) == ({"lr": 1e-2, "tie": False}, [], ntp["runs"])
    assert [trial.cfg.lr for trial in sweep.calls] == [1e30]  # all else was trained above


def test_a_row_with_nothing_to_tune_tries_rates_around_its_own():
    assert search.widened({}, 3, 0.01) == {"lr": [0.005, 0.01, 0.02]}
    rates = search.widened({"clip": [0, 1]}, 9, 0.01)["lr"]
    assert (len(set(rates)), rates[0], rates[4], rates[-1]) == (9, 0.0025, 0.01, 0.04)


def test_equal_tokens_and_equal_flops(sweep):
    rows = "ntp", "ntp --batch-size 2", "ntp --layers 6", "--seeds", 1, "--equal"
    assert [stored(row["runs"][0])["steps"] for row in sweep(*rows, "tokens")["rows"]] == [12, 24, 12]
    block, head = 6 * (16 * 32 + 16 * 16 + 3 * 16 * 24) + 6 * 16 * 16, 6 * 16 * 257
    found = sweep(*rows, "flops")["rows"]
    deep = round(12 * (2 * block + head) / (6 * block + head))
    assert [stored(row["runs"][0])["steps"] for row in found] == [12, 24, deep]
    assert found[0]["flops"] == 12 * 4 * 16 * (2 * block + head) and found[2]["interval"] == [None, None]


def test_a_task_is_judged_by_accuracy_and_counts_the_seeds_that_solve_it(sweep):
    flags = argv(data="star-2-2", seq_len=10, steps=150, batch_size=16, lr=2e-2, eval_every=0, seeds=2)
    found = sweep("ntp --lr 0", "ntp", *flags)
    idle, ntp = found["rows"]
    assert (found["metric"], idle["solved"], ntp["solved"], ntp["difference"]) == ("accuracy", 0, 1, 1)
    assert ntp["verdict"] == "none: the baseline is below chance"  # untrained, it cannot even name a node
    assert ntp["solved_interval"] == pytest.approx([0.3424, 1], abs=1e-4)


def test_planning_more_runs_draws_no_more_of_a_task(sweep, monkeypatch):
    measure, opened, counts = TaskCorpus._measure, [], []
    monkeypatch.setattr(TaskCorpus, "_measure", lambda *args: opened.append(measure(*args)))
    for seeds in (2, 6):
        sweep("ntp", "nextlat", "--dry-run", *argv(data="star-2-2", seq_len=10, seeds=seeds))
        counts.append(len(opened))
        opened.clear()
    assert counts[0] == counts[1] > 0


def test_a_key_follows_the_package_and_what_a_script_imports(text, tmp_path, monkeypatch):
    package = shutil.copytree(keys.PACKAGE, tmp_path / "elsewhere/nanofuture", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(keys, "PACKAGE", package)
    files = {"mine.py": "import helper", "helper.py": "from parts.a import b", "parts/a.py": "", "other.py": ""}
    (tmp_path / "parts").mkdir()
    for name, source in files.items():
        (tmp_path / name).write_text(source)
    (tmp_path / "run-2026122707").mkdir()
    (tmp_path / "run-2026122707/checkpoint.pt").write_text("")

    def changes(path):
        cfg = nf.Config(data=text, init_from=str(tmp_path / "run-2026122707"))
        before = keys.folder_name(tmp_path / "mine.py", cfg, corpus_of(cfg))
        path.write_text(path.read_text() + "\nedited = True\n")
        return keys.folder_name(tmp_path / "mine.py", cfg, corpus_of(cfg)) != before

    assert all(changes(package / name) for name in ("model.py", "fast/onednn.py", "data/corpus.py"))
    assert all(changes(tmp_path / name) for name in ("helper.py", "parts/a.py", "run-2026122707/checkpoint.pt"))
    assert not changes(tmp_path / "other.py") and not changes(package / "extras/lab/report.py")


def test_an_edit_in_mid_sweep_is_not_filed_under_the_old_key(sweep, monkeypatch):
    script, call = Path(shutil.copy(ROOT / "ntp.py", "mine.py")), Trial._call
    monkeypatch.setattr(Trial, "_call", lambda *args: (call(*args), script.write_text(script.read_text() + "\n")))
    with pytest.raises(SystemExit, match="was edited"):
        sweep("mine.py", "--seeds", 2)
    assert len(sweep.calls) == 1


def test_data_that_changes_in_mid_sweep_is_not_filed_under_the_old_key(sweep, monkeypatch):
    data, call = Path("a.txt"), Trial._call
    data.write_text("some words " * 200)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="a.txt changed"):
        patch.setattr(Trial, "_call", lambda *args: (call(*args), data.write_text("other text " * 200)))
        sweep("ntp", "--data", data, "--seeds", 2)
    data.write_text("some words " * 200)
    runs = sweep("ntp", "--data", data, "--seeds", 2)["rows"][0]["runs"]
    assert len(sweep.calls) == 1 and RunFolder(runs[0]).describe()["data"] == RunFolder(runs[1]).describe()["data"]


def test_a_run_that_was_trained_further_is_not_taken_for_the_original(sweep):
    (row,) = sweep("ntp", "--seeds", 1)["rows"]
    nf.train(OBJECTIVES["ntp"], out=row["runs"][0], resume=True, steps=13)
    with pytest.raises(SystemExit, match="resumed with another --steps"):
        sweep("ntp", "--seeds", 1)


def test_each_script_gets_the_modules_beside_it_and_may_print(sweep):
    source = (ROOT / "ntp.py").read_text()
    for folder, module, layers in [("a", "shallow", 1), ("b", "deep", 4), ("c", "deep", 2)]:
        Path(folder).mkdir()
        Path(folder, f"{module}.py").write_text(f"print('imported')\nLAYERS = {layers}")
        lm = f"nf.Transformer(nf.Config(**vars(cfg) | dict(layers={module}.LAYERS)))"
        mine = source.replace("nf.Transformer(cfg)", lm).replace("import nanofuture", f"import {module}, nanofuture")
        Path(folder, "mine.py").write_text(mine)
    shallow, deep = sweep("a/mine.py", "b/mine.py", "--seeds", 1)["rows"]
    assert deep["flops"] - shallow["flops"] == 3 * 12 * 4 * 16 * (6 * (16 * 32 + 16 * 16 + 3 * 16 * 24) + 6 * 16 * 16)
    with pytest.raises(SystemExit, match="already has that name"):
        sweep("b/mine.py", "c/mine.py")

    for name, text, cause in [("c.py", source + "(", "c.py, line"), ("d.py", "nf.main(NTP)", "if __name__")]:
        Path(name).write_text(text)
        with pytest.raises(SystemExit, match=cause):
            sweep(name)


def test_rows_of_different_contexts_are_scored_on_the_same_text(text, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(Schedule, "announce", lambda self, seeds: seen.extend(self.fresh([0]).values()))
    for row in ("ntp --layers 1", "ntp --seq-len 32"):
        reproduce.main(["sweep", "ntp", row, "--data", text, "--dry-run", "--out", str(tmp_path)])
    reproduce.main(["sweep", "ntp", row, "--data", text, "--dry-run", "--out", str(tmp_path), "--eval-tokens", "99"])
    assert [trial.cfg.eval_tokens for (trial,) in seen] == [2**16, 2**16, 0, 0, 99, 99]


@pytest.mark.parametrize("last, diverged", [(6.5, False), (40.0, True)])
def test_a_run_that_began_worse_than_a_guess_does_not_diverge_by_a_noisy_batch(text, tmp_path, last, diverged):
    run = RunFolder(tmp_path)
    lines = [{"step": 1, "loss": 6.1}, {"step": 9, "loss": last}, {"step": 9, "val_loss": last - 0.9}]
    run.log.write_text("".join(json.dumps(line) + "\n" for line in lines))
    (tmp_path / "finished").touch()
    trial = Trial(ROOT / "ntp.py", [], run, 1, {}, cfg := nf.Config(data=text), corpus=corpus_of(cfg))
    assert trial.diverged() == diverged
    assert trial.last("val_loss") == (math.log(257) if diverged else last - 0.9)


def test_one_diverged_seed_does_not_hide_the_others():
    base = {"setting": "", "val_bpb": [2.0, 2.1, 2.2], "diverged": [False] * 3, "tuning": []}
    row = {"setting": "", "val_bpb": [2.1, 2.2, 8.0], "diverged": [False, False, True]}
    found = against_baseline(row, [base, row], "val_bpb")
    assert found["verdict"] == "within noise" and found["without_diverged"] == pytest.approx([0.1] * 3)


@needs_packages("matplotlib")
@pytest.mark.parametrize(
    ("metric", "better"), [("val_bpb", "lower"), ("accuracy", "higher"), ("accepted_per_step_sampled", "higher")]
)
def test_the_plot_says_which_way_is_better(metric, better, tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda self, *_, **__: drawn.extend(self.axes))
    experiment = replace(as_experiment(["mtp"], [], None, 1), plot=[metric], ranked_by=metric)
    plots.draw(experiment, [{"setting": "", "row": "mtp", "command": "mtp", metric: [1, 2]}], tmp_path / "a.png", [])
    assert f"{better} is better" in drawn[0].get_xlabel()


def test_runs_are_dealt_to_free_gpus(tmp_path, monkeypatch):
    busy, seen = set(), []

    def train(trial):
        assert trial.device not in busy
        busy.add(trial.device)
        time.sleep(0.01 * (1 + trial.cfg.seed % 3))
        seen.append(trial.device)
        busy.remove(trial.device)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(Trial, "train", train)
    configs = [nf.Config(device="cuda", seed=seed) for seed in range(9)]
    run_all([Trial(ROOT, [], RunFolder(tmp_path / str(cfg.seed)), 1, {}, cfg) for cfg in configs], 3, lambda _: "")
    assert len(seen) == 9 and set(seen) == {"cuda:0", "cuda:1", "cuda:2"}


@pytest.mark.skipif(sys.platform == "win32", reason="no SIGTERM")
@pytest.mark.slow
def test_a_stopped_sweep_saves_its_run_and_resumes_it(text, tmp_path):
    words = ["sweep", "ntp", "ntp --lr 1e30", "--data", text, *QUICK, "--steps", "800", "--seeds", "1", "--json"]
    process = subprocess.Popen([sys.executable, ROOT / "reproduce.py", *words, "--out", tmp_path])
    while not any(log.stat().st_size for log in tmp_path.glob("*/log.jsonl")):
        assert process.poll() is None
        time.sleep(0.01)
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM
    (folder,) = tmp_path.iterdir()
    run = RunFolder(folder)
    lines = run.lines()
    assert 0 < run.restore()["step"] < 800
    reproduce.main([*words, "--out", str(tmp_path)])
    rows = json.loads((tmp_path / "sweep.json").read_text())["rows"]
    assert run.lines()[: len(lines)] == lines and rows[0]["val_bpb"] == [run.lines()[-1]["val_bpb"]]
    assert rows[1]["diverged"] == [True]


def test_a_dry_run_trains_nothing(sweep):
    assert sweep("ntp", "mtp", "--grid", "lr=1,2,3", "--dry-run") == "" and not Path("runs").exists()
    assert "16 runs (6 to tune" in sweep.notices and f"{16 * 12 * 4 * 16:.3g} tokens" in sweep.notices
    sweep("ntp --grid ffn=8,64,16", "--seeds", 1, "--dry-run")  # as if the widest will win
    flops = [2 * (6 * (16 * 32 + 16 * 16 + 3 * 16 * ffn) + 6 * 16 * 16) + 6 * 16 * 257 for ffn in (8, 64, 16, 64)]
    assert f"{12 * 4 * 16 * sum(flops):.3g} FLOPs" in sweep.notices


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "name the methods"),
        (["ntp", "nope"], "no method"),
        (["ntp", "absent.py"], "no method"),
        (["ntp", ROOT / "bench.py"], "no method"),
        (["ntp", "hilp --window 0"], "--window"),
        (["ntp", "hilp", "--window", "2"], "put it in the quotes"),
        (["ntp", "--grid", "lr"], "FLAG=V,V"),
        (["ntp", "--grid", "lr=1,x"], "'x'"),
        (["ntp", "--grid", "lr=1,-1"], "at least 0"),
        (["ntp", "--grid", "lr=1,1.0"], "twice"),
        (["ntp", "--grid", "rate=1,2"], "no method has --rate"),
        (["ntp", "--grid", "seed=1,2"], "not a setting"),
        (["ntp", "--grid", "lr=1,2", "--lr", "1"], "both"),
        (["ntp --lr 1", "mtp", "--grid", "lr=1,2"], "--lr is fixed"),
        (["ntp --grid clip=0,1", "mtp --grid lr=1,2,3"], "as many"),
        (["ntp", "--grid", "lr=" + ",".join(map(str, range(1001)))], "limit"),
        (["ntp", "mtp --seed 1"], "--seeds"),
        (["ntp", "--seeds", "0"], "at least 1"),
        (["ntp", "--seeds", "1e9"], "too many"),
        (["ntp", "mtp --steps 3", "--equal", "flops"], "--equal sets"),
        (["ntp", "ntp --data star-2-2"], "different text"),
        (["ntp", "--figure", "a.doc"], ".pdf"),
    ],
)
def test_mistakes_get_one_line_before_anything_trains(words, cause, sweep):
    with pytest.raises(SystemExit, match=f"^error: .*{cause}"):
        sweep(*words)
    assert not sweep.calls


@pytest.mark.parametrize("heads", ["1 + 4 * step // self.cfg.steps", "1 if step < 12 else 4", "1 + 3 * (step % 2)"])
def test_equal_flops_count_a_curriculum(heads, text, tmp_path):
    source = (ROOT / "mtp.py").read_text()
    loop = "            for batch, fraction in run.micro_batches"
    (tmp_path / "mine.py").write_text(source.replace(loop, f"            self.n = {heads}\n{loop}"))
    experiment = as_experiment(["ntp", str(tmp_path / "mine.py")], [], "flops", 1)
    typed = argv(**SHAPE, data=text, steps=48, device="cpu")
    (first,), (mine,) = Schedule(experiment, typed, tmp_path, 1, {}, counted_flops).fresh([0]).values()

    def whole_run(trial):
        cfg, meter = replace(trial.cfg, batch_size=1), Meter()
        model = objective_in(trial.script)(replace(cfg, optimizer="adamw"))
        with meter:
            model.fit(nf.Run(model, lambda _: random_batch(cfg, 1), range(cfg.steps)))
        return meter.flops

    assert whole_run(mine) == pytest.approx(whole_run(first), rel=0.06) and mine.cfg.steps < 35
