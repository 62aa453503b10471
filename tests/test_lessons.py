"""The lessons run from top to bottom, with models that get two steps. `lessons/execute.py` runs them in full."""

import re
import runpy

import nbformat
import pytest
from methods import ROOT

EXECUTE = runpy.run_path(str(ROOT / "lessons/execute.py"))
every_lesson = pytest.mark.parametrize("number", range(1, 7))

# Each check is run on the solutions, and then on a slip in what they return.
GRADE = """
import course, runpy
solutions = runpy.run_path(str(course.ROOT / "lessons/solutions/lesson{}.py"))
solutions = {{name: f for name, f in solutions.items() if getattr(f, "__module__", "") == "<run_path>"}}

def slip(f):
    def wrong(*args):
        if f.__name__ == "weighted_backward":  # it returns nothing
            return f(*args[:2], args[2][::-1])
        found = f(*args)
        return found[1:] if isinstance(found, str | list | tuple) else found + 1
    return wrong

for attempt in (solutions, {{name: slip(f) for name, f in solutions.items()}}):
    globals().update(attempt)
    for exercise in list(course.checks.values()):
        check(exercise)
"""


@every_lesson
@pytest.mark.slow
def test_a_lesson_runs_and_its_checks_tell_right_from_wrong(number):
    lines = EXECUTE["printed"](EXECUTE["execute"](number, then=GRADE.format(number), LESSON_QUICK="1"))
    outcomes = [line.partition(".")[0] for line in lines if re.match(r"(Not tried yet|Not yet|Right)\.", line)]
    assert outcomes == ["Not tried yet"] * 3 + ["Right"] * 3 + ["Not yet"] * 3


@every_lesson
def test_a_lesson_is_stored_small_and_with_what_it_shows(number):
    path = EXECUTE["LESSONS"][number]
    text, lines = path.read_text(encoding="utf-8"), EXECUTE["printed"](nbformat.read(path, as_version=4))
    assert len(text) < 100_000 and "image/png" in text
    assert sum(line.startswith("✓ ") for line in lines) == text.count('"expect(') > 0


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("lessons/*.md"), *EXECUTE["LESSONS"].values()]
    for page in pages:
        for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (page, anchor)
