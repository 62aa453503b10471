"""The package as users install it, and the code in the docs."""

import os
import shutil
import sys

import pytest
from methods import ROOT, SHAPE, argv, python_in, run


@pytest.mark.parametrize("how", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_copy_trains(how, tmp_path):
    source, target, pip = tmp_path / "source", tmp_path / "site", [sys.executable, "-m", "pip", "-q"]
    shutil.copytree(ROOT / "nanofuture", source / "nanofuture")
    shutil.copytree(ROOT / "examples", source / "examples")
    for path in [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md"]:
        shutil.copy(path, source)
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if how == "wheel":
        run(*pip, "wheel", *offline, "-w", tmp_path, source)
        (what,) = tmp_path.glob("*.whl")
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-m", "t"],
        ):
            run("git", *words, cwd=source)
        what = f"git+{source.as_uri()}"
    run(*pip, "install", *offline, "--target", target, what)
    shutil.rmtree(source)
    assert {path.name for path in target.iterdir() if path.suffix != ".dist-info"} == {"nanofuture", "bin"}
    env = os.environ | {"PYTHONPATH": str(target)}
    done = run(target / "bin/nanofuture", "hilp", *argv(**SHAPE, steps=2, eval_tokens=64), cwd=tmp_path, env=env)
    assert "bits per byte" in done.stdout and "nanofuture hilp sample runs/hilp-1" in done.stderr
    if how == "wheel":
        run(target / "bin/nanofuture", "hilp", "inspect", "runs/hilp-1", "--html", "a.html", cwd=tmp_path, env=env)
        words = ["block_drafter", "--init-from", "runs/hilp-1", "--steps", 1, "--eval-tokens", 64]
        assert "--draft auto" in run(target / "bin/nanofuture", *words, cwd=tmp_path, env=env).stderr


@pytest.mark.parametrize(
    ("page", "script", "n"),
    [
        ("docs/your-own-objective.md", "examples/top.py", 4),
        ("docs/inspect.md", "examples/top.py", 1),
        ("README.md", "ntp.py", 1),
    ],
)
def test_the_docs_quote_the_scripts_as_they_are(page, script, n):
    quoted, source = python_in(page)[:n], (ROOT / script).read_text()
    assert len(quoted) == n and [code for code in quoted if code not in source] == []


def test_the_readmes_edit_trains(text, tmp_path):
    in_init, in_forward = python_in("README.md")[1].split("\n\n")
    source = (ROOT / "ntp.py").read_text().replace('        return ntp, {"ntp": ntp}\n', in_forward)
    (tmp_path / "mine.py").write_text(source.replace("\n    def forward", f"{in_init}\n\n    def forward"))
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    run(sys.executable, "mine.py", *argv(**SHAPE, data=text, steps=2), cwd=tmp_path, env=env)
    assert '"far": ' in (tmp_path / "runs/ntp-1/log.jsonl").read_text()
