"""The shape that the README promises its reader."""

import ast

from methods import OBJECTIVES, PATHS, ROOT

import nanofuture as nf

PACKAGE = ROOT / "nanofuture"
CORE = {"config", "model", "batch", "losses", "optim", "objective"}
ROWS = ["base", "fast", "core", "data", "infer", "train", "cli", "lab"]  # each imports only from those before it


def imported(path):
    """Every module that a file names, wherever in it."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (name.name for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, (path, "a relative import would hide from these tests")
            yield from (f"{node.module}.{name.name}" for name in node.names)


def test_the_core_is_six_files_and_under_1000_lines():
    assert {path.stem for path in PACKAGE.glob("[a-z]*.py")} == CORE
    assert sum(len(path.read_text().splitlines()) for path in PACKAGE.glob("[a-z]*.py")) < 1000


def test_imports_point_one_way():
    def row(name):
        return ROWS.index("core" if name in CORE else name)

    checked = 0
    for path in set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("__*.py")):
        own = row(path.relative_to(PACKAGE).with_suffix("").parts[0])
        for name in imported(path):
            if name.partition(".")[0] == "nanofuture":
                assert row(name.split(".")[1]) <= own, (path, name)
                checked += 1
    assert checked > 200


def test_no_script_or_command_imports_another():
    for path in PATHS.values():
        others = PATHS.keys() - {"claims"}  # which is reproduce.py's list of experiments
        assert not {name.partition(".")[0] for name in imported(path)} & others, path


def test_the_package_knows_no_method_and_no_methods_flag():
    known = {name for cls in OBJECTIVES.values() for name in cls.config_class().own_flags()}
    known |= {cls.__name__ for cls in OBJECTIVES.values()}
    known -= vars(nf.Config()).keys()
    known -= {"alpha", "beta"}  # these also name arguments of torch's
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            used = {getattr(node, part, None) for part in ("attr", "arg")}
            used.add(node.value if isinstance(node, ast.Constant) else None)
            assert not used & known, (path, node.lineno)
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported = [node.module] if isinstance(node, ast.ImportFrom) else [name.name for name in node.names]
                assert not set(imported) & {script.stem for script in PATHS.values()}, path


def test_the_examples_use_public_names_alone():
    for path in ROOT.glob("examples/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                assert node.attr == "__init__" or node.attr == "__post_init__" or not node.attr.startswith("_")
                assert getattr(node.value, "id", None) != "nf" or node.attr in nf.__all__, (path, node.attr)
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported = [node.module] if isinstance(node, ast.ImportFrom) else [name.name for name in node.names]
                assert not any(name in PATHS or name.startswith("nanofuture.") for name in imported), path
