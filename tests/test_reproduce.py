"""reproduce.py's bookkeeping, on runs of a few steps."""

import argparse
import contextlib
import gc
import io
import json
import math
import runpy
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import claims
import pytest
import torch
import torch.nn.functional as F
from methods import OBJECTIVES, SHAPE, argv, needs_packages, train

import nanofuture as nf
import reproduce
from nanofuture.base.syntax import imports_of
from nanofuture.extras.lab.keys import folder_name
from nanofuture.extras.lab.results import summary, tabulate, verdicts
from nanofuture.extras.lab.schedule import Schedule
from nanofuture.extras.lab.trial import Trial
from nanofuture.training.folder import RunFolder
from nanofuture.training.scripts import objective_in
from nanofuture.training.settings import corpus_of

MINUTE = argv(**SHAPE, steps=4, lr=1e-2, batch_size=2, eval_tokens=64, log_every=1, device="cpu")


def grid(name, text, out, size=None, typed=()):
    args = argparse.Namespace(size=size, code=text, prose=None, out=out, jobs=1, seeds=2)
    experiment = reproduce.at_size(reproduce.EXPERIMENTS[name], size)
    return reproduce.schedule_of(experiment, args, ["--device", "cpu", *typed]).fresh(experiment.seeds[:2])


def config(trial):
    return objective_in(trial.script), trial.cfg


@pytest.mark.parametrize(("name", "size"), [*((name, None) for name in reproduce.EXPERIMENTS), ("star", "small")])
@pytest.mark.slow
def test_every_row_parses_and_shares_its_baselines_seed_and_optimizer(name, size, text, tmp_path):
    found = grid(name, text, tmp_path, size, argv(layers=2) if name == "text" else ())
    shared = {}
    for (setting, _), trials in found.items():
        for seed, trial in enumerate(trials):
            cfg = config(trial)[1]
            ours = cfg.seed, cfg.optimizer, cfg.lr, cfg.batch_size, cfg.seq_len, cfg.width
            assert shared.setdefault((setting, seed), ours) == ours
            assert cfg.seed == reproduce.EXPERIMENTS[name].seeds[seed]


@pytest.mark.slow
def test_at_equal_flops_every_method_spends_the_baselines_budget_with_its_teacher(text, tmp_path, monkeypatch):
    monkeypatch.setitem(reproduce.EXPERIMENTS, "text", replace(reproduce.EXPERIMENTS["text"], equal="flops"))
    found = grid("text", text, tmp_path, typed=argv(layers=2))
    base = config(found["code", "NTP"][0])
    for row in reproduce.EXPERIMENTS["text"].rows:
        own = config(found["code", row][0])
        spent, budget = (reproduce.flops_a_token(*pair) * pair[1].steps for pair in (own, base))
        assert spent == pytest.approx(budget, rel=0.01) and (row == "NTP" or own[1].steps < base[1].steps)


@needs_packages("peft", "matplotlib")
def test_an_experiment_runs_and_then_skips_what_is_finished(text, tmp_path, capsys, monkeypatch):
    def in_this_process(trial, *words):  # test_sweep.py starts real ones
        with alone, contextlib.redirect_stdout(io.StringIO()) as printed:
            nf.main(OBJECTIVES["ncp_ablations"], [*words])
        return printed.getvalue()

    alone = threading.Lock()
    monkeypatch.setattr(Trial, "_call", in_this_process)
    out = tmp_path / "a folder"
    words = ["adapt", "--seeds", "1", "--jobs", "2", "--code", text, "--prose", f"{text}/59.txt", "--out", str(out)]
    reproduce.main([*words, *MINUTE])
    table, results = capsys.readouterr().out, json.loads((out / "adapt.json").read_text())
    runs = [RunFolder(row["runs"][0]) for row in results]
    flags = [run.describe()["flags"] for run in runs]
    assert [(f["adapt"], f["steps"]) for f in flags] == [("full", 4), ("vq", 2), ("lora", 2), ("full", 2)]
    assert {f["init_from"] for f in flags[1:]} == {str(runs[0].folder)}
    assert f"{runs[0].lines()[-1]['val_bpb']:.3f}" in table and (out / "adapt.png").exists()

    saved = [run.checkpoint.stat().st_mtime_ns for run in runs]
    reproduce.main([*words, *MINUTE])
    assert capsys.readouterr().out == table and saved == [run.checkpoint.stat().st_mtime_ns for run in runs]


def test_several_jobs_can_read_a_script_at_once():
    def read(depth):  # the parser fails only if the threads' stacks differ
        return read(depth - 1) if depth else imports_of(Path(reproduce.__file__))

    gc.callbacks.append(lambda *_: time.sleep(1e-4))  # as a finalizer does, this lets another thread in mid-parse
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(read, range(8)))
    finally:
        gc.callbacks.pop()
    assert found == [read(0)] * 8


def test_little_text_is_little_and_shares_no_paragraph_with_its_validation(text, tmp_path):
    cfg = config(grid("little-text", text, tmp_path)["little text", "NTP"][0])[1]
    little, rest = (Path(path).read_text(encoding="utf-8") for path in (cfg.data, cfg.val_data))
    assert cfg.steps * cfg.batch_size * cfg.seq_len > 8 * len(little) and len(rest) > 2 * len(little)
    assert set(little.split("\n\n")).isdisjoint(rest.split("\n\n"))


def test_a_run_is_reused_only_if_nothing_that_decides_it_changed(text, tmp_path):
    def name(source="", **flags):
        (tmp_path / "ntp.py").write_text(source)
        cfg = nf.Config(**{"data": text} | flags)
        return folder_name(tmp_path / "ntp.py", cfg, corpus_of(cfg))

    assert name() == name(micro_batch=1, device="cpu") == name(data=f"{text}/")
    assert len({name(), name("edited"), name(lr=1), name(seed=1), name(data=f"{text}/59.txt")}) == 5


@needs_packages("matplotlib")
def test_compare_counts_a_teachers_cost(text, tmp_path):
    rows = [("ntp", {}), ("fsp", {"summary": "revlm"})]
    runs = [train(OBJECTIVES[name], text, tmp_path / name, **flags).cfg.out for name, flags in rows]
    with RunFolder(runs[0]).log.open("a") as log:
        log.write('{"step": 5, "tok')
    ntp, revlm = reproduce.compare([*runs, text, f"{runs[1]}/teacher"], tmp_path / "compare.png")
    block, head = 6 * (16 * 32 + 16 * 16 + 3 * 16 * 24) + 6 * 16 * 16, 6 * 16 * 257
    assert ntp["FLOPs"] == 4 * 4 * 16 * (2 * block + head)
    assert revlm["FLOPs"] == 2 * ntp["FLOPs"] + 4 * 4 * 16 * (block + 2 * block / 3)
    assert revlm["seconds"] > RunFolder(runs[1]).lines()[-1]["seconds"] and (tmp_path / "compare.png").exists()


@needs_packages("matplotlib")
def test_tables_put_what_eval_prints_under_the_papers_rows(text, tmp_path, capsys, monkeypatch):
    rows = {"hilp": {}, "concat": {"combine": "concat"}, "mtp": {"future_tokens": 5}, "ntp": {"stop_at": 30}}
    classes = {name: OBJECTIVES.get(name, OBJECTIVES["hilp"]) for name in rows}
    runs = {name: train(classes[name], text, tmp_path / name, steps=40, **rows[name]).cfg.out for name in rows}
    (other := tmp_path / "other.txt").write_text(" ".join(map(str, range(5000))))
    drawn = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda self, *_, **__: drawn.extend(self.axes))
    monkeypatch.setattr(reproduce, "training_speeds", lambda _: [{"step_ms": ms} for ms in (1.0, 2.0, 3.0, 4.0)])
    capsys.readouterr()
    reproduce.main(["tables", *runs.values(), *argv(data=other, prompts=3, json=True, out=tmp_path)])
    printed, notices = capsys.readouterr()
    tables = {int(n): {(row["model"], row["source"]): row for row in rows} for n, rows in json.loads(printed).items()}
    assert "these runs differ" in notices
    assert list(tables[2]) == [
        ("MTP", "the paper"),
        ("MTP", runs["mtp"]),
        ("NextLat", "the paper"),
        ("HiLP", "the paper"),
        ("HiLP", runs["hilp"]),
        ("HiLP, concat", runs["concat"]),
    ]

    for column, (number, words) in enumerate({2: [], 3: argv(data=other, split="val")}.items()):
        nf.main(classes["hilp"], ["eval", runs["hilp"], "--json", "--prompts", "3", *words])
        found = json.loads(capsys.readouterr().out)
        assert found["accepted_per_step"] != found["accepted_per_step_sampled"]
        expected = [found["accepted_per_step_sampled"], found["own_avg_match"], *found["own_draft_match"]]
        assert list(tables[number]["HiLP", runs["hilp"]].values())[2:] == expected
        for ax, key in zip(drawn[column::2], ["rollout_ce", "excess_ce"], strict=True):
            assert [line.get_label() for line in ax.lines] == [runs["hilp"], runs["concat"]]
            assert list(ax.lines[0].get_ydata()) == found[key]
    assert (
        tables[5]["NTP", runs["ntp"] + ", unfinished"]["step_ms"] == 4
        and tables[6]["concat", runs["concat"]]["step_ms"] == 2
    )
    assert tables[6]["concat", runs["concat"]]["val_loss"] == pytest.approx(
        RunFolder(runs["concat"]).lines()[-1]["val_loss"]
    )
    for row in tables[2].values():  # the paper's own averages hold only if its numbers are in the right columns
        assert row["own_avg_match"] == pytest.approx(sum(row[f"match_{K}"] for K in (1, 2, 3, 4)) / 4, abs=2e-3)
    cells = [line.replace(" ", "") for line in (tmp_path / "tables.md").read_text().splitlines()]
    assert "|MTP|thepaper|2.11|0.162|0.301|0.141|0.109|0.098|-|-|-|-|" in cells


@pytest.mark.slow
def test_table_5_times_each_runs_own_model(text, tmp_path):
    rows = [("hilp", {"combine": "concat", "tie": True}), ("mtp", {"future_tokens": 2, "layers": 3}), ("ncp", {})]
    models = [train(OBJECTIVES[name], text, tmp_path / name, **flags) for name, flags in rows]
    for model, row in zip(models, reproduce.training_speeds([model.cfg.out for model in models]), strict=True):
        assert row["parameters"] == sum(p.numel() for p in model.parameters())
        assert row["samples_per_second"] == pytest.approx(8 / row["step_ms"] * 1e3)


@needs_packages("lm_eval")
def test_the_recommended_tasks_are_scored_by_their_choices():
    """Those that generate are matched without their punctuation."""
    import lm_eval
    from lm_eval.tasks._yaml_loader import load_yaml

    page = (reproduce.HERE / "docs/evaluation.md").read_text(encoding="utf-8")
    names = page.partition("with different prompts, are\n`")[2].partition("`")[0].split(",")
    folder = Path(lm_eval.__file__).with_name("tasks")
    files = [*folder.glob("bigbench/*/*.yaml"), folder / "agieval/lsat-ar.yaml"]
    kinds = {task["task"]: task["output_type"] for task in (load_yaml(file, resolve_func=False) for file in files)}
    assert {kinds[name] for name in names} == {"multiple_choice"}


def test_swapped_concepts_replace_all_that_the_decoder_gets_from_the_concept_module(text, tmp_path, monkeypatch):
    model = train(OBJECTIVES["ncp"], text, tmp_path / "ncp", steps=30, eval_tokens=256, micro_batch=16)
    (batch,) = corpus_of(model.cfg).validation(model.cfg, 256)
    chunks = sys.modules[type(model).__module__].Chunks
    spread = chunks.spread  # every route from the concept module to the decoder goes through it

    @torch.no_grad()
    def loss(change):
        with monkeypatch.context() as patch:
            patch.setattr(chunks, "spread", lambda *args: change(spread(*args)))
            return F.cross_entropy(model.lm(batch.inputs)[batch.valid(1)], batch.ahead(1)[batch.valid(1)]).item()

    own, other, zeros = loss(lambda v: v), loss(lambda v: torch.cat(v.chunk(2)[::-1])), loss(torch.zeros_like)
    assert min(abs(other - own), abs(zeros - own), abs(zeros - other)) > 1e-4
    assert list(claims.swapped_concepts(model).values()) == pytest.approx([other - own, zeros - own], abs=1e-5)


@needs_packages("matplotlib")
def test_a_trade_off_is_drawn_as_paired_differences_with_a_line_for_each_method(tmp_path, monkeypatch):
    drawn, experiment = [], reproduce.EXPERIMENTS["trade-off"]
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda self, *_, **__: drawn.extend(self.axes))
    results = [
        {"setting": "code", "row": row, "command": command}
        | {claims.NEXT_TOKEN: [1.0 + i, 5.0 + i, 9.0 + i], claims.ROLLOUT: [7.0 - i, 2.0 - 2 * i, 4.0 - 3 * i]}
        for i, (row, command) in enumerate(experiment.rows.items())
    ]
    reproduce.draw(experiment, results, tmp_path / "a.png", [])
    lines = {line.get_label(): line.get_xydata().tolist() for line in drawn[0].lines}
    assert lines == {"NextLat": [[0, 0], [1, -2], [2, -4]], "HiLP": [[3, -6], [4, -8], [5, -10]]}
    reach = 4.303 / math.sqrt(3)  # Student's t for three seeds, whose differences are -1, -2 and -3
    across, upright = (bars.get_segments()[1].flatten() for bars in drawn[0].containers[0].lines[2])
    assert list(across) == [1, -2, 1, -2] and upright == pytest.approx([1, -2 - reach, 1, -2 + reach], abs=1e-3)


def test_the_drafting_claims_quote_the_papers_tables():
    for claim in reproduce.EXPERIMENTS["rollout"].claims:
        if (place := {claims.ACCEPTED: 0, claims.MATCH: 1}.get(claim.column)) is not None:
            models = claim.row[1], claim.than[1].removesuffix("-5")
            quoted = [float(word) for word in claim.published.split() if word[0].isdigit()]
            assert quoted == [claims.HILP_TABLES[number].rows[model][place] for number in (2, 3) for model in models]


def test_adapt_asks_for_peft_before_it_trains(text, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(SystemExit, match="^error: .*peft"):
        reproduce.main(["adapt", "--code", text, "--prose", text, "--out", str(tmp_path), *MINUTE])
    assert not list(tmp_path.glob("*/config.json"))


@pytest.mark.parametrize("heading", ["loss + 6.4 x", "a: b", "x[0]", "{x}", "3"])
def test_a_tables_heading_can_be_any_text(heading):
    lines = reproduce.table([{heading: 1.5}, {}]).splitlines()
    assert [line.strip("| ") for line in lines[:1] + lines[2:]] == [heading, "1.5", "-"]


def test_figures_by_hand(tmp_path):
    trial = Trial(tmp_path / "ntp.py", [], RunFolder(tmp_path), 1, {})
    for step, accuracy in [(10, 0.2), (20, 0.6), (30, 0.4)]:
        trial.run.append({"step": step, "accuracy": accuracy})
    assert trial.reaches("accuracy", 0.5) == pytest.approx(17.5) and math.isnan(trial.reaches("accuracy", 0.7))
    assert summary([1, 2, 3], "+.1f") == "+2.0 ± 1.0" and summary([math.nan, 4], ".0f") == "4 (1 of 2)"


def test_siblings_are_tuned_for_speed_and_not_for_where_they_end(tmp_path):
    experiment = replace(reproduce.EXPERIMENTS["siblings"], rows={"NTP": "ntp"}, settings={"2": "--data siblings-2"})
    schedule = Schedule(experiment, ["--device", "cpu"], tmp_path, 1, {}, reproduce.flops_a_token)
    curves = {1e-2: [0.1, 0.9], 2e-2: [0.1, 0.2], 4e-2: [0.7, 0.7], 8e-2: [0.1, 0.8]}  # the mark is 0.75 ** 2
    for flags, (trial,) in schedule.tuning["2", "NTP"]:
        trial.run.folder.mkdir()
        info = {"format": 1, "objective": "NTP", "script": "ntp.py", "flags": asdict(trial.cfg)}
        trial.run.config.write_text(json.dumps(info))
        for step, accuracy in zip((10, 20), curves[flags["lr"]]):
            trial.run.append({"step": step, "accuracy": accuracy, "val_loss": 1.0})
        (trial.run.folder / "finished").touch()
    assert schedule.tune() == {("2", "NTP"): {"lr": 4e-2}}
    schedule.experiment = replace(experiment, tuned_by=None)
    assert schedule.tune() == {("2", "NTP"): {"lr": 1e-2}}


def test_each_row_is_judged_against_the_first_of_its_own_setting():
    bits = {
        ("code", "NTP"): [3.0, 3.1, 3.2, 3.3, 3.4],
        ("code", "NCP"): [2.0, 2.1, 2.2, 2.3, 2.5],
        ("prose", "NTP"): [1.0, 1.1, 1.2, 1.3, 1.4],
        ("prose", "NCP"): [2.0, 2.1, 2.2, 2.3, 2.5],
    }
    results = [
        {"setting": setting, "row": row, "bits per byte": values, "% over the baseline": [0.0] * 5}
        for (setting, row), values in bits.items()
    ]
    lines = tabulate(reproduce.EXPERIMENTS["text"], results).splitlines()[2:]
    assert [[cell.strip() for cell in line.split("|")[-3:-1]] for line in lines] == [
        ["-", "-"],
        ["-0.980 [-1.036, -0.924]", "better"],
        ["-", "-"],
        ["+1.020 [+0.964, +1.076]", "worse"],
    ]
    judged = verdicts(reproduce.EXPERIMENTS["text"], results)
    assert [(claim["measured"], claim["verdict"]) for claim in judged] == [
        ("bits per byte, NCP − NTP", "holds"),
        ("bits per byte, NCP − NTP", "fails"),
    ]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("compare", "name the runs"),
        ("tables", "RUN"),
        ("tables absent", "not a run"),
        ("tables absent --prompts 0", "--prompts"),
        ("star --seed 1", "--seeds"),
        ("text --prose absent", "absent"),
        ("x", "star"),
        ("concepts --layers 8", "--layers"),
        ("text --size 1b", "--code"),
    ],
)
def test_mistakes_get_one_line(words, cause, tmp_path):
    with pytest.raises(SystemExit, match=f"^error: .*{cause}"):
        reproduce.main([*words.split(), "--out", str(tmp_path)])


PAGE = reproduce.HERE / "docs/results.md"
publishing = SimpleNamespace(**runpy.run_path(str(PAGE.with_name("publish.py"))))


def test_the_results_page_shows_its_data_file():
    text, results = PAGE.read_text(encoding="utf-8"), publishing.read(PAGE)
    assert publishing.filled(text, reproduce.EXPERIMENTS, results) == text
    tables = publishing.data_file(PAGE).with_name("README.md").read_text(encoding="utf-8")
    assert publishing.every_table(tables, reproduce.EXPERIMENTS, results) == tables


def test_publish_replaces_an_experiment_and_its_verdicts(tmp_path):
    page = shutil.copytree(PAGE.parent, tmp_path / "docs") / PAGE.name
    rows = publishing.read(page)["combine"]
    for row, bits in zip(rows, ([3.0, 3.1, 3.2, 3.3, 3.4], [2.0, 2.1, 2.2, 2.3, 2.5])):
        row |= {"bits per byte": bits, "runs": [str(tmp_path)]}
    (tmp_path / "combine.json").write_text(json.dumps(rows))
    publishing.publish(reproduce.EXPERIMENTS, ["combine"], tmp_path, page, [])
    assert "| -0.980 [-1.036, -0.924] in bits per byte, glu_cross − concat | holds |" in (
        tmp_path / "docs/results/README.md"
    ).read_text(encoding="utf-8")
    assert [row["bits per byte"] for row in publishing.read(page)["combine"]] == [row["bits per byte"] for row in rows]
    assert str(tmp_path) not in publishing.data_file(page).read_text()


@pytest.mark.parametrize(("ntp", "verdict"), [(0.49, "holds"), (0.1, "none: the baseline is below chance")])
def test_a_baseline_below_chance_gives_no_verdict(ntp, verdict):
    rows = {"NTP": [ntp] * 3, "NextLat": [0.98, 0.99, 1.0]}
    results = [{"setting": "G(2,6)", "row": row, "accuracy": values, "chance": 0.5} for row, values in rows.items()]
    assert verdicts(reproduce.EXPERIMENTS["star-edges"], results)[-1]["verdict"] == verdict


def test_a_headline_gives_both_means_and_an_unsettled_claim_no_verdict():
    results = publishing.read(PAGE)
    for row in results["countdown"]:
        row["accuracy"] = [0.1, 0.2, 0.3, 0.4, 0.5] if row["row"] == "NTP" else [0.7, 0.8, 0.9, 0.9, 0.7]
    page = publishing.filled(PAGE.read_text(encoding="utf-8"), reproduce.EXPERIMENTS, results)
    assert "| NextLat solves 80.0%, and NTP 30.0%. | holds |" in page
    assert verdicts(reproduce.EXPERIMENTS["adapt"], results["adapt"])[0]["verdict"] == "none: it learned almost nothing"
