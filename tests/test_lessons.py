"""The lessons run from top to bottom, with models that get two steps. `lessons/execute.py` runs them in full."""

import ast
import copy
import inspect
import os
import re
import runpy
import shutil
import subprocess
import sys

import nbformat
import pytest
import torch
from methods import OBJECTIVES, ROOT, build, run
from nbclient import NotebookClient

import nanofuture as nf

EXECUTE, CHECKS = (runpy.run_path(str(ROOT / f"lessons/{name}.py")) for name in ("execute", "checks"))
LESSONS, EXERCISES, SOLUTIONS, outcome = EXECUTE["LESSONS"], CHECKS["EXERCISES"], CHECKS["SOLUTIONS"], CHECKS["outcome"]
every_lesson = pytest.mark.parametrize("number", range(1, 9))


def read(number):
    return nbformat.read(LESSONS[number], as_version=4)


def of_lesson(number):
    return [name for name, exercise in EXERCISES.items() if number in exercise.lessons]


def typed(name):
    """The solution, as if a student had typed it."""
    exec(inspect.getsource(SOLUTIONS[name]), scope := SOLUTIONS[name].__globals__.copy())
    return scope[name]


@every_lesson
@pytest.mark.slow
def test_a_lesson_runs(number):
    EXECUTE["execute"](notebook := read(number), dict(LESSON_QUICK="1"))
    assert EXECUTE["printed"](notebook.cells).count("Not tried yet.") == len(of_lesson(number))


@every_lesson
def test_each_exercise_stands_under_its_equation_and_its_worked_example(number):
    cells, names = read(number).cells, []
    for above, cell in zip(cells, cells[1:]):
        if "raise NotImplementedError" in cell.source:
            stub = ast.parse(cell.source).body[0]
            names.append(stub.name)
            assert [a.arg for a in stub.args.args] == list(inspect.signature(SOLUTIONS[stub.name]).parameters)
            assert "$$" in above.source
            stated = re.findall(r"-?\d+(?:\.\d+)?", above.source.split("By hand")[1].replace("−", "-"))
            assert {f"{x:g}" for x in torch.tensor(EXERCISES[stub.name].by_hand).flatten().tolist()} <= set(stated)
    assert names == of_lesson(number)


@pytest.mark.parametrize("name", EXERCISES)
def test_a_solution_gives_the_example_worked_by_hand_and_that_alone_is_not_enough(name):
    assert outcome(name, typed(name)) == "Right."
    assert outcome(name, lambda *_: EXERCISES[name].by_hand).startswith("Not yet. It gets the worked example")


@pytest.mark.parametrize("name", EXERCISES)
def test_a_borrowed_solution_earns_no_mark(name):
    for answer in (SOLUTIONS[name], lambda *arguments: SOLUTIONS[name](*arguments)):
        assert "Write your own" in outcome(name, answer)


def test_the_scripts_shift_and_valid_are_the_solutions_and_earn_no_mark_but_may_be_built_on():
    def valid(tokens, k, end_of_text):
        return nf.Batch.of(tokens, end_of_text).valid(k)

    def masked_head_loss(logits, tokens, k, end_of_text):
        mask = valid(tokens, k, end_of_text)
        return torch.nn.functional.cross_entropy(logits[mask], nf.shift(tokens, k)[:, :-1][mask])

    for name, scripts in {"shift": nf.shift, "valid": valid}.items():
        assert "Write your own" in outcome(name, scripts)
        for arguments in (EXERCISES[name].draw() for _ in range(50)):
            assert torch.equal(SOLUTIONS[name](*arguments), scripts(*arguments))
    assert outcome("masked_head_loss", masked_head_loss) == "Right."


def test_a_wrong_value_is_shown_beside_the_one_worked_by_hand():
    assert "By hand it is 1, but yours gives 2.5." in outcome("latent_loss", lambda f, h, e: h.diff(dim=1).mean())
    assert "By hand it is [[6, 7, 5]], but yours gives [[7.0, 5.0, 6.0]]." in outcome("shift", lambda x, k: x.roll(k))


def test_the_solutions_send_the_gradients_that_hilp_py_does():
    model = build(OBJECTIVES["hilp"], torch.float64)
    tokens, weights = torch.randint(model.cfg.vocab_size, (2, model.cfg.seq_len + 1)), list(model.parameters())
    h, e = model.lm.states(tokens[:, :-1])["h"], model.lm.embed(tokens[:, :-1])
    arguments = {
        "latent": (model.dynamics, h, e),
        "kl": (model.dynamics(h[:, :-1], e[:, 1:]), h[:, 1:], model.lm.head.weight),
        "upper": (model.swa, model.upper_dynamics, h, 4),
        "combined": (model.swa, lambda h, u: model.combined_head(model.combine(h, u)), h, tokens),
    }
    for name, given in arguments.items():
        losses = SOLUTIONS[f"{name}_loss"](*given), model(nf.Batch.of(tokens))[1][name]
        gradients = [torch.autograd.grad(x, weights, retain_graph=True, materialize_grads=True) for x in losses]
        torch.testing.assert_close(*gradients)


def mistakes(node):
    """Wrong versions of one piece of a solution, as source: of a stop-gradient, a shift or a mask."""
    source = ast.unparse(node)
    match node:
        case ast.Call(func=ast.Attribute(attr="detach" | "flip" | "roll", value=inner)):
            yield ast.unparse(inner)
        case ast.Compare():
            yield f"({source}) | True"
        case ast.BinOp(op=ast.Sub() | ast.Add(), left=left) if "total" not in source:
            yield ast.unparse(left)
        case ast.Slice(lower=lower, upper=upper) if lower or upper:
            low, high = (ast.unparse(bound) if bound else None for bound in (lower, upper))
            for by in (-1, 1):
                yield f"slice({low and f'{low} + {by}'}, {high and f'{high} + {by}'})"
            if not high:  # the same length, from the other end
                yield f"slice(None, -({low}))"
            if not low:
                yield f"slice(-({high}), None)"


def mutants(function):
    """Each has one mistake, or one variable detached that should not be. They come with a name for the change."""
    tree = ast.parse(inspect.getsource(function)).body[0]
    for index, node in enumerate(ast.walk(tree)):
        changes = [(f"{ast.unparse(node)} -> {wrong}", wrong) for wrong in mistakes(node)] if index else []
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            changes.append((f"sg {node.id}", f"sg({node.id})"))
        for name, wrong in changes:
            mutant = copy.deepcopy(tree)
            piece, replacement = list(ast.walk(mutant))[index], ast.parse(wrong, mode="eval").body
            piece.__class__, piece.__dict__ = type(replacement), replacement.__dict__
            yield name, ast.unparse(mutant)


# The detaches that change nothing: the equation has an sg there, or only a shape, a number or an argmin is taken.
HARMLESS = dict(
    per_head_backward="loss z", latent_loss="h", rollout_loss="h h", kl_loss="W h", upper_loss="u", combined_loss="h",
    revlm_loss="states", vq_loss="c codebook", revive_loss="c codebook", ncp_loss="c", last_seen_loss="logits",
)  # fmt: skip


@pytest.mark.parametrize("name", [name for name in EXERCISES if "Tensor" in str(inspect.signature(SOLUTIONS[name]))])
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_the_checks_catch_each_wrong_detach_shift_and_mask(name):
    solution, caught, missed = SOLUTIONS[name], 0, []
    for change, source in mutants(solution):
        detached = []

        def sg(x, detached=detached):
            if isinstance(x, torch.Tensor) and x.requires_grad:
                detached.append(x)
                return x.detach()
            return x

        exec(source, scope := solution.__globals__ | {"sg": sg})
        if outcome(name, scope[name]) != "Right.":
            caught += 1
        elif detached or not change.startswith("sg "):
            missed.append(change.removeprefix("sg "))
    assert caught and " ".join(sorted(missed)) == HARMLESS.get(name, "")


def test_the_per_head_backward_must_save_memory_and_run_the_trunk_once():
    def all_at_once(trunk, heads, x):
        z = trunk(x)
        (loss := sum(head(z) for head in heads)).backward()
        return loss.item()

    def trunk_each_time(trunk, heads, x):
        return sum(all_at_once(trunk, [head], x) for head in heads)

    assert "alive at once" in outcome("per_head_backward", all_at_once)
    assert "more than once" in outcome("per_head_backward", trunk_each_time)


@pytest.mark.slow
def test_grading_fails_unless_every_answer_is_right(tmp_path):
    def grade(*cells, start="", encoding="utf-8"):
        notebook = read(6)
        notebook.cells[0].source = start + notebook.cells[0].source
        notebook.cells[2:] = map(nbformat.v4.new_code_cell, cells)
        (tmp_path / "work.ipynb").write_text(nbformat.writes(notebook), encoding=encoding)
        command = [sys.executable, ROOT / "lessons/grade.py", tmp_path / "work.ipynb"]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.returncode, done.stdout.count(": Right.")

    solutions = (ROOT / "lessons/solutions/lesson6.py").read_text().replace("def ", "@exercise\ndef ")
    solutions = "from course import exercise\n" + solutions
    talkative = solutions.replace("    return ", "    print('here', end=' ')\n    return ")
    assert grade("1 / 0", talkative, start="Zoë Smith\n\n", encoding="utf-8-sig") == (0, 3)
    # The solution stands in for an exercise that is skipped or wrong, and earns no mark.
    skipped = "@exercise\ndef vq_loss(c, codebook): raise NotImplementedError"
    assert grade(solutions.replace("c[:, 1:].detach()", "c[:, 1:]"), skipped, "print('Right.')") == (1, 1)
    assert grade("from solutions.lesson6 import *") == (1, 0)
    assert grade(solutions, "import os; os._exit(0)") == (1, 0)


@pytest.mark.slow
def test_the_set_up_cell_is_enough_in_an_empty_folder(tmp_path):
    source, empty, notebook = tmp_path / "source", tmp_path / "empty", read(4)
    for name in ("nanofuture", "examples", "lessons", "docs/diagrams"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("runs", "__pycache__"))
    for path in [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md"]:
        shutil.copy(path, source)
    for words in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-m", "t"]):
        run("git", *words, cwd=source)
    empty.mkdir()
    notebook.cells[3:] = [nbformat.v4.new_code_cell("import hilp; print(hilp.__file__); print(nf.__file__)")]
    # pip only checks the package, so that the one under test stays installed. Its "NO_" variables are inverted.
    pip = dict(PIP_DRY_RUN="1", PIP_NO_INDEX="1", PIP_NO_BUILD_ISOLATION="0")
    NotebookClient(notebook).execute(cwd=empty, env=os.environ | pip | {"NANOFUTURE_REPOSITORY": source.as_uri()})
    assert [line.startswith(str(empty / "checkout")) for line in EXECUTE["printed"](notebook.cells[-1:])] == [True] * 2


@every_lesson
def test_a_lesson_is_stored_small_and_with_what_it_shows(number):
    text, lines = LESSONS[number].read_text(encoding="utf-8"), EXECUTE["printed"](read(number).cells)
    assert len(text) < 160_000 and "image/png" in text and read(number).cells[1].source == read(1).cells[1].source
    assert sum(line.startswith("✓ ") for line in lines) == text.count('"expect(') > 0


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("lessons/*.md"), *LESSONS.values()]:
        for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (page, anchor)
