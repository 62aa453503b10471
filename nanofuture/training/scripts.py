"""Finds and loads method files: for benchmarks, for sweeps, and for an objective that builds on another's model."""

import ast
import functools
import importlib.util
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nanofuture import Config, Objective, Transformer, UserError
from nanofuture.base.arguments import as_words, flag_parser, in_own_types
from nanofuture.base.syntax import check_neighbours, nodes_of


def shipped() -> dict[str, Path]:
    """The scripts and examples that came with the package, by name."""
    package = Path(__file__).parents[1]
    folder = package / "scripts" if (package / "scripts").is_dir() else package.parent  # a wheel, or a checkout
    return {path.stem: path for path in [*sorted(folder.glob("examples/*.py")), *sorted(folder.glob("*.py"))]}


def main_class(path: Path | None) -> str | None:
    """The name that a method file hands to `nf.main`, found without running the file."""
    if not (path and path.is_file()):
        return None
    for call in (node for node in nodes_of(path) if isinstance(node, ast.Call)):
        first = [*call.args, *(keyword.value for keyword in call.keywords)][:1]
        if ast.unparse(call.func).rpartition(".")[2] == "main" and first and isinstance(first[0], ast.Name):
            return first[0].id
    return None


@dataclass
class Script:
    """A method file, and the words typed after its name."""

    path: Path
    words: list[str]

    @classmethod
    def of(cls, text: str) -> Self:
        """From `ntp`, "mtp --future-tokens 5" or "path/to/mine.py --weight 0.1"."""
        is_path = len(text) < 256 and Path(text).is_file()  # which may hold spaces or backslashes
        name, *words = [text] if is_path else _split(text)
        path = Path(name).expanduser() if name.endswith(".py") or Path(name).name != name else shipped().get(name)
        if not (path and main_class(path)):
            methods = ", ".join(stem for stem, path in shipped().items() if b"nf.main(" in path.read_bytes())
            raise UserError(f"{name!r} is no method; name one of {methods}, or an existing .py file that calls nf.main")
        guarded = b"__name__" in path.read_bytes()  # or reading its flags would start it
        Config.require(guarded, f'{name} must call nf.main under `if __name__ == "__main__":`')
        return cls(path.absolute(), words)

    @property
    def objective(self) -> type[Objective]:
        return objective_in(self.path)

    def flags(self, words: Sequence[str]) -> dict[str, Any]:
        """`words`, read as this script reads its command line."""
        parser = flag_parser(self.objective.config_class())
        try:
            return in_own_types(self.objective.config_class(), vars(parser.parse_args(words)))
        except UserError as error:
            raise UserError(f"{self.path.name}: {error}") from error


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text) or [""]
    except ValueError as error:
        raise UserError(f"{text!r} is not a script's name and flags ({error})") from error


def script_and_flags(info: dict[str, Any]) -> str:
    """From a run's config.json, its script with the flags that only that script has."""
    own = {name: value for name, value in info["flags"].items() if name not in Config.declared()}
    return shlex.join([info["script"], *as_words(own)])


def build_lm(script: str, cfg: Config) -> Transformer:
    """The untrained `lm` of another method file, in the shape of `cfg`. `script` is its name, then its own flags.

    The file is looked for beside the running script, in the working folder, and among those that came with the package.
    It is never taken from a path in `script`: that may come from a stranger's run, and opening one runs no code of it.
    """
    name, *words = _split(script)
    name = Path(name).name
    places = [Path(sys.argv[0]).parent / name, Path(name), shipped().get(Path(name).stem)]
    path = next((path for path in places if path and main_class(path) and not _is_a_runs_copy(path)), None)
    if path is None:
        raise UserError(
            f"the model needs its script in the working folder, outside any run; copy it to ./{name}. "
            f"The run that trained the model keeps it as method.py, and a run that was built on that one as {name}"
        )
    target = Script(path.resolve(), words)
    cls, shared = target.objective, {name: getattr(cfg, name) for name in Config.declared()}
    lm = cls(cls.config_class()(**shared | target.flags(words))).lm
    vars(lm).setdefault("built_by", cls)  # see provenance.classes_of
    return lm


def _is_a_runs_copy(path: Path) -> bool:
    """Unless the user has chosen to run that run's own source."""
    folder, running = path.absolute().parent, Path(sys.argv[0])
    if running.is_file() and running.absolute().parent.samefile(folder):
        return False
    run = folder.parent if folder.name.startswith("from-step-") else folder
    return (run / "config.json").is_file() and any(run.glob("*.pt"))


@functools.cache
def objective_in(path: Path) -> type[Objective]:
    """Runs a method file, and returns the class that it hands to `nf.main`."""
    check_neighbours(path)
    spec: Any = importlib.util.spec_from_file_location(f"<{path}>", path)  # a name that no user's module can have
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as under `python SCRIPT`
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.remove(str(path.parent))
    cls = getattr(module, str(main_class(path)), None)
    if not (isinstance(cls, type) and issubclass(cls, Objective)):
        raise UserError(f"{path} is not a method file: it never calls nf.main(ItsObjective)")
    return cls
