"""A user's edit to a copy of a script takes effect, and a slip in it either works or gets a line that names it."""

import importlib.util
import itertools
import json
import os
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from methods import (
    OBJECTIVES,
    PATHS,
    ROOT,
    SHAPE,
    argv,
    build,
    every_variant,
    fit,
    gradients,
    python_in,
    refusal,
    run,
    same,
    torchrun,
    train,
    trains_its_lm,
    uneven_batch,
)

import nanofuture as nf
from nanofuture.extras.lab import measure
from nanofuture.training import meter
from nanofuture.training.folder import RunFolder

SOURCE = (ROOT / "ntp.py").read_text()
CONFIG = re.search(r"@dataclass\nclass Config.*?\"\"\"\n\n", SOURCE, re.DOTALL)[0]
RETURN = 'return ntp, {"ntp": ntp}'
NO_STEP = ("optimizer.step(lr_scale)", "pass")
numbers = itertools.count()


@pytest.fixture
def edited(tmp_path):
    """The class of a copy of a script, with each (old, new) replaced."""

    def edit(*changes, script="ntp"):
        source, name = PATHS[script].read_text(), f"edited_{next(numbers)}"
        for old, new in changes:
            assert old in source
            source = source.replace(old, new)
        (tmp_path / f"{name}.py").write_text(source)
        spec = importlib.util.spec_from_file_location(name, tmp_path / f"{name}.py")
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return getattr(module, OBJECTIVES[script].__name__)

    return edit


@pytest.fixture
def words(text, tmp_path):
    return argv(**SHAPE, data=text, out=tmp_path / "run", steps=4, batch_size=2, eval_tokens=32, device="cpu")


def fields(*lines, decorator="@dataclass\n"):
    return CONFIG, decorator + "class Config(nf.Config):\n" + "".join(f"    {line}\n" for line in lines) + "\n"


@every_variant
def test_each_scripts_loop_equals_the_default(cls, flags):
    assert cls.fit is not nf.Objective.fit
    found = []
    for loop in (cls.fit, nf.Objective.fit):
        model = build(cls, **flags, batch_size=4, micro_batch=3, steps=3, clip=0.1)
        done = nf.Run(model, lambda step: uneven_batch(seed=step), range(3))
        loop(model, done)
        found.append((model.state_dict(), done.finished))
    same(*found, 0)


@pytest.mark.parametrize("script", [script for script, cls in OBJECTIVES.items() if "fit" in vars(cls)])
def test_without_its_optimizer_step_a_script_stops_learning(script, edited, text, tmp_path):
    def weights(cls, name, **flags):
        model = train(cls, text, tmp_path / name, tie=True, **flags)
        return (model.lm if trains_its_lm(model) else model).state_dict()

    start = weights(OBJECTIVES[script], "start", lr=0)
    same(weights(edited(NO_STEP, script=script), "idle"), start, 0)
    assert any(not torch.equal(w, start[name]) for name, w in weights(OBJECTIVES[script], "trained").items())


# Each script's sum, and each part of it that a term enters by.
SUMS = {
    "ntp": ("return ntp,", ["ntp"]),
    "mtp": ("loss = loss + self.weight(k) * L_k", ["L_k"]),
    "nextlat": (
        "loss = cfg.ntp_weight * ntp + cfg.latent_weight * latent + cfg.kl_weight * kl",
        ["ntp", "latent", "kl"],
    ),
    "hilp": ("cfg.ntp_weight * ntp + cfg.latent_weight * latent + cfg.kl_weight * kl", ["ntp", "latent", "kl"]),
    "hilp upper": ("lower_loss + cfg.upper_weight * upper + cfg.combined_weight * combined", ["upper", "combined"]),
    "fsp": ("loss = ntp + cfg.summary_weight * l_a", ["ntp", "l_a"]),
    "ncp": ("ntp + cfg.alpha * ncp + cfg.beta * vq + cfg.revive_weight * revive", ["ntp", "ncp", "vq", "revive"]),
}


def distance(a, b):
    return max((w - b.state_dict()[name]).abs().max().item() for name, w in a.state_dict().items())


@pytest.mark.parametrize("case", SUMS)
def test_scaling_any_term_where_the_script_sums_it_moves_the_weights(case, edited, text, tmp_path):
    script, (line, terms) = case.split()[0], SUMS[case]
    plain = train(OBJECTIVES[script], text, tmp_path / "plain")
    for term in terms:  # small enough that clipping and Adam cannot hide it, even if it is the only term
        cls = edited((line, re.sub(rf"\b{term}\b", f"(1e-7 * {term})", line)), script=script)
        assert distance(train(cls, text, tmp_path / term), plain) > 1e-4, term


@pytest.mark.parametrize("variant", ["parallel", "linear", "deepseek", "skip"])
def test_mtp_without_its_extra_heads_weight_trains_the_backbone_of_ntp(variant, edited, text, tmp_path):
    ntp = train(OBJECTIVES["ntp"], text, tmp_path / "ntp").lm
    in_weight = (
        "            return 1.0\n        if self.cfg.variant ==",
        "            return 1.0\n        return 0.0\n        if 0 ==",
    )
    in_the_sum = ("loss + self.weight(k) * L_k", "loss + (k == 1) * L_k")
    for i, change in enumerate([in_weight, in_the_sum]):
        for per_head in [True] if variant == "deepseek" else [True, False]:
            cls = edited(change, script="mtp")
            assert (
                distance(train(cls, text, tmp_path / f"{i}{per_head}", variant=variant, per_head=per_head).lm, ntp)
                < 1e-5
            )
    assert distance(train(OBJECTIVES["mtp"], text, tmp_path / "mtp", variant=variant, mtp_weight=1).lm, ntp) > 1e-3


@pytest.mark.parametrize(
    "change",
    [
        ("for k in range(1, self.n + 1):", "for k in range(1, 3):"),
        ("return loss, self.terms", "return loss + z.square().mean(), self.terms"),
    ],
)
def test_any_other_edit_to_mtps_loop_has_the_gradients_of_the_plain_sum(change, edited):
    cls = edited(change, script="mtp")
    found = [gradients(model, model(uneven_batch())[0]) for model in (build(cls), build(cls, per_head=False))]
    same(*found)
    assert found[0]["lm.blocks.0.mlp.up.weight"].any()


def test_a_flag_that_deepseek_would_ignore_is_refused(words):
    assert "--per-head has no effect" in refusal(OBJECTIVES["mtp"], *words, "--variant", "deepseek", "--no-per-head")


@pytest.mark.parametrize("script", ["mtp", "nextlat", "hilp", "fsp"])
def test_training_needs_nothing_below_the_line_that_says_so(script, edited, text, tmp_path):
    below = re.search("needs nothing below this line.*", PATHS[script].read_text(), re.DOTALL)[0]
    assert (
        distance(
            train(edited((below, ""), script=script), text, tmp_path / "a"),
            train(OBJECTIVES[script], text, tmp_path / "b"),
        )
        == 0
    )


def manual(word):
    """The parts of the manual's example that has this word, each without its first line, a comment."""
    (code,) = (code for code in python_in("docs/your-own-objective.md") if word in code)
    return [part.partition("\n")[2].rstrip() + "\n" for part in code.split("\n\n")]


def after(line, code):
    return line, line + "\n" + code + "#"


def test_the_manuals_weight_that_depends_on_the_step(edited, text, tmp_path):
    first, each_step = manual("self.ramp")
    changes = after("self.aux_lr = cfg.head_lr", first), after("for step in run.steps(optimizer):", each_step)
    cls = edited(*changes, ("return self.cfg.mtp_weight\n", "return self.ramp\n"), script="mtp")
    whole = train(cls, text, tmp_path / "a", log_every=1)
    lines = [line for line in RunFolder(tmp_path / "a").lines() if "loss" in line]
    assert [(line["loss"] - line["ntp"]) / line["mtp"] for line in lines] == pytest.approx([0, 0.5, 1, 1], abs=1e-5)
    assert distance(whole, train(OBJECTIVES["mtp"], text, tmp_path / "plain")) > 1e-4
    train(cls, text, tmp_path / "b", stop_at=1)
    assert distance(nf.train(cls, out=tmp_path / "b", resume=True), whole) == 0


def test_the_manuals_moving_average_starts_from_the_loaded_weights_and_resumes(edited, text, tmp_path):
    first, prepare, each_step = manual("self.target")
    cls = edited(
        ("import nanofuture as nf", "import copy\nimport nanofuture as nf"),
        after("self.lm = nf.Transformer(cfg)", first),
        ("    def fit(", prepare + "    def fit("),
        after("optimizer.step(lr_scale)", each_step),
    )
    parent = train(OBJECTIVES["hilp"], text, tmp_path / "parent")
    model = train(cls, text, tmp_path / "a", init_from=parent.cfg.out, stop_at=1)
    same(model.target.head.weight, 0.99 * parent.lm.head.weight + 0.01 * model.lm.head.weight, 1e-6)
    resumed = nf.train(cls, out=tmp_path / "a", resume=True)
    assert distance(resumed, train(cls, text, tmp_path / "b", init_from=parent.cfg.out)) == 0


@pytest.mark.parametrize(("script", "flags"), [("mtp", {"per_head": False}), ("hilp", {}), ("ncp", {})])
def test_the_manuals_gradient_of_each_term(script, flags, edited):
    (code,) = manual("materialize_grads")
    backward = "                (loss * fraction).backward()"
    model, batch = build(edited((backward, code + backward), script=script), batch_size=4, **flags), uneven_batch()
    expected = {name: gradients(model, term)["lm.embed.weight"].norm() for name, term in model(batch)[1].items()}
    logged = fit(model, batch).finished[0]
    same({name: logged[f"{name}_grad"] for name in expected}, expected)
    assert len({x.item() for x in expected.values()}) > 2


def test_the_reverse_teacher_trains_with_fsps_loop(edited, text, tmp_path):
    model = train(edited(NO_STEP, script="fsp"), text, tmp_path / "run", summary="revlm")
    assert (model.teacher.lm.norm.weight == 1).all()


@pytest.mark.slow
def test_bench_and_torchrun_run_the_scripts_loop(edited, words, tmp_path):
    cls = edited(("optimizer.step(lr_scale)", "self.lm.norm.weight.data += 1"))
    model = build(cls, noise=0, batch_size=4)
    meter.metered(model, uneven_batch())
    model.fit(measure.TimedRun(model, uneven_batch(), warm_ups=1, seconds=0))
    assert (model.lm.norm.weight == 1 + 3).all()
    run(*torchrun(), sys.modules[cls.__module__].__file__, *words, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert (nf.load(cls, tmp_path / "run").lm.norm.weight == 1 + 4).all()


def test_the_docs_optimizer_of_torchs_follows_its_schedule_and_resumes_exactly(edited, text, tmp_path):
    (code,) = (code for code in python_in("docs/your-own-objective.md") if "torch.optim" in code)
    make, step = (part.partition("\n")[2].strip() for part in code.split("\n\n"))
    changes = [
        ("import nanofuture as nf", "import nanofuture as nf\nimport torch"),
        ("optimizer = nf.Optimizer(self)", make),
        ("optimizer.step(lr_scale)", step),
    ]
    cls = edited(*changes)
    model = build(cls, batch_size=4, steps=10, lr=0.5, warmup=0.4)
    assert fit(model, uneven_batch(), uneven_batch()).optimizer.param_groups[0]["lr"] == 0.25
    train(cls, text, tmp_path / "a", stop_at=2)
    assert "another optimizer" in refusal(OBJECTIVES["ntp"], "--resume", "--out", tmp_path / "a")
    resumed = nf.train(cls, out=str(tmp_path / "a"), resume=True)
    same(resumed.state_dict(), train(cls, text, tmp_path / "b").state_dict(), 0)


def test_a_loop_that_ends_early_is_saved(edited, text, tmp_path):
    finish = "run.finish(step, norm)  #"
    train(edited((finish, "run.finish(step, norm)\n            if step == 1: break  #")), text, tmp_path / "run")
    assert nf.progress(tmp_path / "run")["step"] == 2


@pytest.mark.parametrize(
    ("line", "typed", "default", "value"),
    [
        ('w: float = nf.flag(0.5, "a weight")', "0.25", 0.5, 0.25),
        ("w: int = 3", "1e4", 3, 10_000),
        ("w: tuple[int, ...] = (2, 3)", "25", (2, 3), (25,)),
        ("w: tuple = (2, 3)", "2,5", (2, 3), (2, 5)),
        ("w: tuple[float, float] = (0.5, 1.0)", "2 -5", (0.5, 1.0), (2.0, -5.0)),
        ('w: list[int] = nf.flag([2], "offsets")', "25 4", [2], [25, 4]),
    ],
)
def test_a_flag_works_however_it_is_declared(line, typed, default, value, edited, words, tmp_path):
    cls = edited(fields(line))
    assert cls.config_class()().w == default
    nf.main(cls, [*words, "--stop-at", "1", "--w", *typed.split()])
    assert nf.train(cls, out=str(tmp_path / "run"), resume=True, stop_at=2).cfg.w == value


@pytest.mark.parametrize(
    ("change", "logged"),
    [
        (("cfg: Config) ->", "cfg) ->"), {"ntp"}),
        ((RETURN, "return ntp"), set()),
        ((RETURN, 'return ntp, {"ntp": ntp.item(), "half": 0.5}'), {"ntp", "half"}),
    ],
)
def test_a_slip_that_has_one_meaning_trains_as_meant(change, logged, edited, text, tmp_path):
    model = train(edited(change, fields("w: int = 1")), text, tmp_path / "a", w=2)
    same(model.state_dict(), train(OBJECTIVES["ntp"], text, tmp_path / "b").state_dict(), 0)
    line = RunFolder(tmp_path / "a").lines()[0]
    assert (
        line.keys() == {"step", "tokens", "seconds", "lr", "loss", "grad_norm"} | logged
        and line.get("half", 0.5) == 0.5
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (("self.lm", "self.gpt"), "self.lm = nf.Transformer(cfg); it has self.gpt"),
        (("def forward", "def foward"), "has no forward"),
        ((RETURN, "pass"), "it returned NoneType"),
        ((RETURN, "return ntp, ntp"), "it returned Tensor, Tensor"),
        ((RETURN, "return ntp.item(), {}"), "no .item()"),
        ((RETURN, "return h, {}"), "the loss that forward returned has shape (2, 16, 16)"),
        ((RETURN, 'return ntp, {"h": h}'), "the term 'h'"),
        (("run.finish(step, norm)", "pass"), "without run.finish"),
        (("run.steps(optimizer)", "range(3)"), "run.steps(optimizer)"),
        (fields("w: float = 0.5", decorator=""), "needs @dataclass"),
        (fields("def __post_init__(self): pass"), "super().__post_init__()"),
        (("class Config(nf.Config)", "class Config"), "class Config(nf.Config)"),
    ],
)
def test_any_other_slip_is_named(change, cause, edited, words):
    assert cause in refusal(edited(change), *words)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('w = nf.flag(0.5, "a weight")', "Config.w needs an annotation"),
        ("lr = 1e-3", "Config.lr needs an annotation"),
        ('w: float = nf.flag(0.5, "a weight"),', "ends in a comma"),
    ],
)
def test_a_flag_that_is_wrongly_declared_gets_one_line(line, cause, edited):
    with pytest.raises(SystemExit, match=f"^error: [^\n]*{cause}[^\n]*$"):
        edited(fields(line))


def test_a_fault_in_the_mathematics_keeps_its_traceback(edited, words):
    with pytest.raises(RuntimeError, match="size"):
        nf.main(edited((RETURN, "return (h @ h[0, 0, :3]).sum()")), words)


def test_a_renamed_flag_points_to_the_runs_own_script(edited, text, tmp_path):
    folder = train(edited(fields("kl_weight: float = 1.0")), text, tmp_path / "run").cfg.out
    renamed = edited(fields("kl: float = 1.0"))
    for command in (["sample"], ["eval"], ["--resume", "--out"]):
        message = refusal(renamed, *command, folder)
        assert "--kl-weight" in message and f"`python {tmp_path / 'run/method.py'}`" in message
    done = run(
        sys.executable, tmp_path / "run/method.py", "eval", folder, "--json", env=os.environ | {"PYTHONPATH": "."}
    )
    assert json.loads(done.stdout)["step"] == 4


def test_an_edit_is_noticed_and_each_source_is_kept(edited, text, tmp_path, capsys):
    first, second, third = (edited((RETURN, f"return {n} * ntp")) for n in (1, 2, 3))
    out = tmp_path / "run"

    def noticed(cls, *words):
        capsys.readouterr()
        nf.main(cls, [*map(str, words), str(out)])
        return "differs from the source" in (said := capsys.readouterr().err) and "method.py" in said

    train(first, text, out, steps=8, stop_at=2, eval_tokens=16)
    (out / "method.py").write_bytes((out / "method.py").read_bytes().replace(b"\n", b"\r\n"))
    assert not noticed(first, "sample", "--tokens", 1) and not noticed(first, "--resume", "--stop-at", 3, "--out")
    assert noticed(second, "sample", "--tokens", 1) and noticed(second, "eval")
    assert noticed(third, "--resume", "--stop-at", 3, "--out")  # which takes no step, and so leaves no trace
    assert noticed(second, "--resume", "--stop-at", 5, "--out")
    assert not noticed(second, "eval") and noticed(first, "eval")
    assert noticed(third, "--resume", "--out")
    kept = {path.parent.name: re.search(r"return (\d) \* ntp", path.read_text())[1] for path in out.rglob("method.py")}
    assert kept == {"run": "1", "from-step-2": "1", "from-step-3": "2", "from-step-5": "3"}


def test_a_script_that_inherits_is_kept_with_its_parent(edited, text, tmp_path, capsys):
    parent = edited().__module__
    child = edited(
        (re.search(r"class NTP.*\n\n\n", SOURCE, re.DOTALL)[0], f"class NTP(__import__('{parent}').NTP): ...\n")
    )
    train(child, text, tmp_path / "run")
    assert "__import__" in (tmp_path / "run/method.py").read_text()
    assert (tmp_path / f"run/{parent}.py").read_text() == SOURCE
    (tmp_path / f"{parent}.py").write_text(SOURCE.replace(RETURN, "return 2 * ntp"))
    nf.load(child, tmp_path / "run")
    assert f"{parent}.py differs" in capsys.readouterr().err


def test_a_script_keeps_its_own_meaning_for_a_flag_that_came_later(edited, text, tmp_path):
    model = train(edited(fields('encoding: str = "rope"')), text, tmp_path / "run")
    assert model.cfg.encoding == "rope" and nf.progress(tmp_path / "run")["step"] == 4


@pytest.mark.parametrize("kernel", [["-f", "/a b/kernel-1.json"], ["--f=kernel-1.json"]])
def test_main_in_a_notebook(kernel, edited, text, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", *kernel])
    monkeypatch.setattr(sys, "orig_argv", ["python", "-m", "ipykernel_launcher", *kernel])
    monkeypatch.setattr("builtins.get_ipython", lambda: SimpleNamespace(kernel=None), raising=False)
    monkeypatch.chdir(tmp_path)
    nf.main(
        edited(
            fields(
                *(
                    f"{name}: {type(value).__name__} = {value!r}"
                    for name, value in (SHAPE | dict(data=text, steps=2)).items()
                )
            )
        )
    )
    assert nf.progress("runs/ntp-1")["step"] == 2 and 'nf.main(NTP, ["sample"' in capsys.readouterr().err


def test_arguments_that_look_like_a_kernels_are_the_users(text, tmp_path, monkeypatch, capsys):
    train(OBJECTIVES["ntp"], text, tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    words = ["ntp.py", "sample", "run", "--tokens", "2", "--prompt", "tail -f log.json"]
    monkeypatch.setattr(sys, "argv", words)
    monkeypatch.setattr(sys, "orig_argv", ["python", *words])
    nf.main(OBJECTIVES["ntp"])
    monkeypatch.setattr(sys, "orig_argv", ["python", "-m", "ipykernel_launcher", "-f", "kernel.json"])  # as under %run
    monkeypatch.setattr("builtins.get_ipython", lambda: SimpleNamespace(kernel=None), raising=False)
    nf.main(OBJECTIVES["ntp"])
    assert capsys.readouterr().out.count("tail -f log.json") == 2 and not (tmp_path / "runs").exists()


def test_a_bare_resume_takes_the_latest_run_of_this_very_script(edited, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ntp, mine, flags = OBJECTIVES["ntp"], edited(), SHAPE | dict(data=text, steps=4, batch_size=2)
    nf.train(ntp, **flags, stop_at=1)
    assert nf.train(mine, **flags, resume=True, stop_at=2).cfg.out == "runs/ntp-2"
    assert [nf.progress(f"runs/ntp-{n}")["step"] for n in (1, 2)] == [1, 2]
    assert [nf.train(cls, resume=True).cfg.out for cls in (ntp, mine)] == ["runs/ntp-1", "runs/ntp-2"]


def test_evaluate_may_return_lists_and_tensors(edited, words, tmp_path, capsys):
    method = "    def evaluate(self, batches):\n        return dict(val_each=[0.5, 2], mean=self.lm.norm.weight[0])\n\n"
    cls = edited(("    def fit(", method + "    def fit("))
    nf.main(cls, [*words, *["--tensorboard"] * bool(importlib.util.find_spec("tensorboard"))])
    line = RunFolder(tmp_path / "run").lines()[-1]
    assert line["val_each"] == [0.5, 2] and line["mean"] == pytest.approx(1, abs=0.1)
    assert "val_each 0.5000  2" in capsys.readouterr().err


def test_a_learning_rate_that_is_used_in_another_way_is_not_refused(edited, text, tmp_path):
    frozen = dict(init_from=train(OBJECTIVES["ntp"], text, tmp_path / "parent").cfg.out, freeze=True)
    own_optimizer = ("nf.Optimizer(self)", "torch.optim.AdamW(self.parameters(), lr=self.cfg.lr)")
    cases = [
        (edited(own_optimizer, ("step(lr_scale)", "step()"), script="nextlat"), "lr", frozen),
        (edited(("aux_lr = cfg.latent_lr", "aux_lr = 2 * cfg.lr"), script="nextlat"), "lr", frozen),
        (edited(("1e-3 / fraction**0.5", "2 * cfg.lr"), script="nextlat"), "lr", frozen),
        (OBJECTIVES["fsp"], "added_lr", dict(summary="revlm", head_lr=0.01)),
    ]
    for i, (cls, name, flags) in enumerate(cases):
        low, high = (train(cls, text, tmp_path / f"{i} {rate}", **flags, **{name: rate}) for rate in (0.001, 0.02))
        assert distance(low, high) > 1e-3


def test_a_count_may_be_typed_with_an_exponent(words, tmp_path):
    nf.main(OBJECTIVES["ntp"], [*words, "--steps", "1e4", "--stop-at", "1"])
    assert repr(RunFolder(tmp_path / "run").describe()["flags"]["steps"]) == "10000"
    assert "must be a whole number" in refusal(OBJECTIVES["ntp"], *words, "--steps", "1.5")
