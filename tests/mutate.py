"""Do the tests bite? Breaks each operation and each detach() of a script in turn, and lists what no test notices.

python tests/mutate.py hilp [ntp ...]    # from minutes to an hour a script; it works on a copy of the checkout
"""

import ast
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
OWN_TESTS = {"ntp": "latent", "nextlat": "latent", "hilp": "latent", "mtp": "mtp", "fsp": "fsp", "ncp": "ncp"}
OWN_TESTS |= {"top": "examples", "block_drafter": "examples"}
SWAPS = {
    ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult, ast.BitAnd: ast.BitOr,
    ast.Gt: ast.GtE,
}  # fmt: skip
DROPPED = {"detach", "sigmoid", "tanh", "square", "tril", "flip", "log", "exp"}  # x.f() becomes x
UNWRAPPED = {"LN", "shift", "rms_norm"}  # f(x, ...) becomes x
NOT_MATHEMATICS = {
    "__init__",
    "__post_init__",
    "task_defaults",
    "linear_head",
    "combiner",
    "add_connections",
    "tuned_for",
}


def broken(node):
    """A wrong version of this expression, if we have one."""
    if isinstance(node, ast.BinOp) and type(node.op) in SWAPS:
        return ast.BinOp(node.left, SWAPS[type(node.op)](), node.right)
    if isinstance(node, ast.Compare) and type(node.ops[0]) in SWAPS:
        return ast.Compare(node.left, [SWAPS[type(node.ops[0])]()], node.comparators)
    if not isinstance(node, ast.Call):
        return None
    name = getattr(node.func, "attr", getattr(node.func, "id", ""))
    if name in DROPPED:
        return node.func.value
    if name in UNWRAPPED or name.endswith("norm"):
        return node.args[0]
    if name in ("ahead", "valid"):
        return ast.Call(node.func, [ast.BinOp(node.args[0], ast.Add(), ast.Constant(1))], node.keywords)
    if name == "mean":
        return ast.Call(ast.Attribute(node.func.value, "sum"), node.args, node.keywords)
    return None


def mutants(source):
    for function in ast.walk(ast.parse(source)):
        if isinstance(function, ast.FunctionDef) and function.name not in NOT_MATHEMATICS:
            for node in ast.walk(function):
                if (wrong := broken(node)) and node.lineno == node.end_lineno:
                    lines = source.splitlines(keepends=True)
                    line = lines[node.lineno - 1]
                    line = f"{line[: node.col_offset]}({ast.unparse(wrong)}){line[node.end_col_offset :]}"
                    lines[node.lineno - 1] = line
                    yield f"{node.lineno}: {line.strip()}", "".join(lines)


def passes(script):
    """The quick tests that bear on a script, in a fork, so that torch is imported only once."""
    own = [f"tests/test_{OWN_TESTS[script]}.py", "tests/test_released.py"]
    shared = ["tests/test_every_method.py", "tests/test_decode.py", "-k", f"{script} and not compiled and not size"]
    if not (child := os.fork()):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os._exit(int(any(pytest.main(["-x", "--tb=no", "--assert=plain", *words]) for words in (own, shared))))
    return os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"], sys.dont_write_bytecode = "1", True
    import torch._dynamo  # noqa: F401

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(
            shutil.copytree(ROOT, Path(folder, "copy"), ignore=shutil.ignore_patterns(".*", "runs", "__pycache__"))
        )
        sys.path[0] = "tests"
        for script in sys.argv[1:]:
            path = Path(f"{script}.py") if Path(f"{script}.py").exists() else Path("examples", f"{script}.py")
            source, survivors = path.read_text(), 0
            assert passes(script), "the tests fail before anything is broken"
            for count, (change, mutant) in enumerate(mutants(source), 1):  # noqa: B007
                path.write_text(mutant)
                if passes(script):
                    survivors += 1
                    print(f"unnoticed: {path}:{change}", flush=True)
            path.write_text(source)
            print(f"{path}: {count - survivors} of {count} noticed", flush=True)
