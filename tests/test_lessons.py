"""The lessons run from top to bottom, with models that get two steps. `lessons/execute.py` runs them in full."""

import os
import re
import runpy
import shutil
import subprocess
import sys

import nbformat
import pytest
from methods import ROOT, run
from nbclient import NotebookClient

EXECUTE, CHECKS = (runpy.run_path(str(ROOT / f"lessons/{name}.py")) for name in ("execute", "checks"))
LESSONS = EXECUTE["LESSONS"]
every_lesson = pytest.mark.parametrize("number", range(1, 9))


def read(number):
    return nbformat.read(LESSONS[number], as_version=4)


@every_lesson
@pytest.mark.slow
def test_a_lesson_runs(number):
    EXECUTE["execute"](notebook := read(number), dict(LESSON_QUICK="1"))
    assert EXECUTE["printed"](notebook.cells).count("Not tried yet.") == 3


@every_lesson
def test_the_checks_tell_right_from_wrong_and_from_remembered(number):
    solutions = runpy.run_path(str(ROOT / f"lessons/solutions/lesson{number}.py"))
    assert len(CHECKS["EXERCISES"][number]) == 3
    for name in CHECKS["EXERCISES"][number]:
        right, given = solutions[name], []

        def mistaken(*args, right=right, name=name):
            if name == "weighted_backward":  # it returns nothing
                return right(*args[:2], args[2][::-1])
            found = right(*args)
            if isinstance(found, set):
                return found | set(args[1])
            return found[1:] if isinstance(found, str | list | tuple) else found + 1

        def remembering(*args, right=right, given=given):
            given.append(right(*args))
            return given[-1]

        assert CHECKS["outcome"](name, remembering) == "Right."
        assert CHECKS["outcome"](name, mistaken).startswith("Not yet. ")
        assert CHECKS["outcome"](name, lambda *_, given=given: given.pop(0)).startswith("Not yet. ")


@pytest.mark.slow
def test_grading_fails_unless_every_answer_is_right(tmp_path):
    def grade(*cells):
        notebook = read(2)
        notebook.cells[2:] = map(nbformat.v4.new_code_cell, cells)
        nbformat.write(notebook, tmp_path / "work.ipynb")
        command = [sys.executable, ROOT / "lessons/grade.py", tmp_path / "work.ipynb"]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.returncode, done.stdout.count(": Right.")

    solutions = (ROOT / "lessons/solutions/lesson2.py").read_text()
    assert grade("1 / 0", solutions) == (0, 3)
    assert grade(solutions, "def logit_gigabytes(*_): return 32.9", "print('Right.')") == (1, 2)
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
