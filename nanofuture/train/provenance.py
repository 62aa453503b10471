"""The source that trained a run, and whether today's source still computes what that did.

RUN/method.py, RUN/nanofuture/  the script and the package at the start. Python finds the second beside the first
RUN/method-from-step-N.py       the script from step N on, if the run was resumed after an edit
RUN/from-step-N/                both from step N on, once the package has changed too
"""

import ast
import glob
import inspect
import linecache
import shutil
import sys
from importlib.util import decode_source
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanofuture.base.errors import UserError, notice
from nanofuture.base.files import write_atomically
from nanofuture.data.files import listed
from nanofuture.fast.compiling import uncompiled
from nanofuture.model import LanguageModel, Transformer
from nanofuture.objective import Objective
from nanofuture.train.stored import backbone_is_as_released

PACKAGE = Path(__file__).parents[1]
SAMPLE_TOKENS = 256  # the most that the model reads for its sample of logits
# Of the logits' size. Rounding differs more between kinds of device, since a GPU may multiply in TF32.
TOLERANCE, TOLERANCE_ACROSS_DEVICES = 1e-4, 1e-2


def package_files(package: Path) -> dict[str, bytes]:
    """By their paths in it, the core first. lab/ only measures and tabulates, and scripts/ is a wheel's scripts."""
    found = [path.relative_to(package) for kind in ("*.py", "*.html") for path in package.rglob(kind)]
    kept = sorted((len(path.parts), path.as_posix()) for path in found if path.parts[0] not in ("lab", "scripts"))
    return {name: (package / name).read_bytes() for _, name in kept if (package / name).is_file()}


RUNNING = package_files(PACKAGE)  # read on import: the files may be edited while this process runs


def classes_of(model: Objective) -> tuple[type, type]:
    """The objective, and the class whose source defines its `lm`: its own, or the one `nf.build_lm` took it from."""
    return type(model), getattr(model.lm, "built_by", type(model.lm))


def source_files(*classes: type) -> list[Path]:
    """The files of an objective or a language model, and of those that it inherits from. None is the package's."""
    names = []
    for base in (base for cls in classes for base in cls.__mro__):
        if issubclass(base, Objective | LanguageModel) and base not in (Objective, LanguageModel, Transformer):
            methods = [inspect.unwrap(f) for f in vars(base).values() if inspect.isfunction(f)]
            own = [f.__code__.co_filename for f in methods if f.__module__ == base.__module__]
            names.append(own[0] if own else getattr(sys.modules.get(base.__module__), "__file__", None))
    return [Path(name) for name in dict.fromkeys(names) if name]


def sources(*classes: type) -> dict[str, bytes]:
    """Each of those files, by the stem of its copy. All but the first keep their names, for method.py to find them."""
    found: dict[str, bytes] = {}
    for path in source_files(*classes):
        text = path.read_bytes() if path.is_file() else "".join(linecache.getlines(str(path))).encode()  # or a cell
        if text:
            found.setdefault(path.stem if found else "method", text)
    return found


def copies(folder: Path, stem: str) -> dict[int, Path]:
    """In order, by the step from which each was used."""
    found = {0: folder / f"{stem}.py"}
    for path in folder.glob(f"{glob.escape(stem)}-from-step-*.py"):
        if (step := path.stem.rpartition("-")[2]).isdecimal():
            found[int(step)] = path
    return {step: found[step] for step in sorted(found) if found[step].exists()}


def _before(step: int, by_start: dict[int, Path]) -> list[Path]:
    """Those that trained the run up to `step`, or that it was started with."""
    return [path for start, path in by_start.items() if start < max(step, 1)]


def _stages(folder: Path) -> dict[int, Path]:
    """The folders that hold a copy of the package, in order, by the step from which each was used."""
    found = {0: folder}
    for path in folder.glob("from-step-*"):
        if (step := path.name.rpartition("-")[2]).isdecimal():
            found[int(step)] = path
    return {step: found[step] for step in sorted(found) if (found[step] / PACKAGE.name).is_dir()}


def keep(folder: Path, step: int, model: Objective) -> None:
    """Copy the source that is about to train the run from `step` on, where it is new."""
    scripts, edited = sources(*classes_of(model)), False
    for stem, text in scripts.items():
        later = folder / f"{stem}-from-step-{step}.py"
        later.unlink(missing_ok=True)  # of a resumed run that saved nothing
        used = _before(step, copies(folder, stem))
        if not (used and decode_source(used[-1].read_bytes()) == decode_source(text)):  # whatever its line ends
            edited = True
            write_atomically(later if step else folder / f"{stem}.py", lambda file: file.write(text))  # noqa: B023

    stage = folder / f"from-step-{step}"
    shutil.rmtree(stage, ignore_errors=True)
    stages = _before(step, _stages(folder))
    if stages and package_files(stages[-1] / PACKAGE.name) == RUNNING and (stages[-1] == folder or not edited):
        return
    files = {f"{PACKAGE.name}/{name}": text for name, text in RUNNING.items()}
    files |= {f"{stem}.py": text for stem, text in scripts.items()}
    scratch = folder / "source.tmp"
    shutil.rmtree(scratch, ignore_errors=True)
    for name, text in files.items():
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).write_bytes(text)
    if step or stages:
        scratch.rename(stage)
    else:
        (scratch / PACKAGE.name).rename(folder / PACKAGE.name)
        shutil.rmtree(scratch)


def own_script(folder: Path, step: int) -> Path:
    """The file that runs the source which trained the run up to `step`."""
    stages = _before(step, _stages(folder))
    if stages and stages[-1] != folder:
        return stages[-1] / "method.py"
    return [folder / "method.py", *_before(step, copies(folder, "method"))][-1]


def _same_code(kept: bytes | None, text: bytes | None) -> bool:
    """Comments, docstrings and layout aside."""
    if kept == text or kept is None or text is None:
        return kept == text
    try:
        trees = [ast.parse(source) for source in (kept, text)]
    except (SyntaxError, ValueError):
        return False
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.dump(trees[0]) == ast.dump(trees[1])


def _edited_scripts(folder: Path, step: int, *classes: type) -> dict[str, list[Path]]:
    """For each script that is not what trained the run up to `step`, the copies that did."""
    edited = {}
    for stem, text in sources(*classes).items():
        used = _before(step, copies(folder, stem))
        if used and not _same_code(used[-1].read_bytes(), text):
            edited["this script" if stem == "method" else f"{stem}.py"] = used
    return edited


def _edited_package(folder: Path, step: int) -> list[str]:
    stages = _before(step, _stages(folder))
    if not stages:
        return [] if backbone_is_as_released() else [f"{PACKAGE.name}/model.py or losses.py"]
    kept = package_files(stages[-1] / PACKAGE.name)
    return [f"{PACKAGE.name}/{name}" for name in RUNNING | kept if not _same_code(kept.get(name), RUNNING.get(name))]


def explanation(folder: Path, step: int, *classes: type) -> str:
    """What has changed since the run was trained, and how to use the source that it had."""
    package = _edited_package(folder, step)
    changed = listed([*_edited_scripts(folder, step, *classes), *package])
    cause = f"changed since then: {changed}" if changed else "no source that it keeps has changed"
    if package and not _before(step, _stages(folder)):
        return f"{cause}. It keeps no copy of the package, so undo that edit"
    return f"{cause}. To use the run's own source, put `python {own_script(folder, step)}` in place of this script"


@torch.no_grad()
def sample_of_logits(model: Objective, eot: int) -> dict[str, Any]:
    """For a checkpoint: a few logits of its model, on random tokens."""
    T = min(model.cfg.seq_len, SAMPLE_TOKENS)
    tokens = torch.randint(eot + 1, (1, T), generator=torch.Generator().manual_seed(0))
    tokens[0, T // 2] = eot  # a script may treat documents apart
    return {"tokens": tokens, "logits": _logits(model, tokens), "device": model.device.type}


@torch.no_grad()
def _logits(model: Objective, tokens: Tensor) -> Tensor:
    lm, device = model.lm, model.device
    modes = {module: module.training for module in lm.modules()}
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type), uncompiled(model):
        h = lm.eval().states(tokens.to(device))[lm.reads][0]  # (T, D)
        logits = lm.head(h[-1 - torch.arange(0, len(h), max(len(h) // 8, 1))])  # about 8 positions
    for module, training in modes.items():
        module.training = training
    return logits[:, :: max(logits.size(1) // 128, 1)].float().cpu().clone()


def _computes_the_same(model: Objective, checkpoint: dict[str, Any]) -> bool:
    if "sample" not in checkpoint:
        return backbone_is_as_released()
    sample = checkpoint["sample"]
    tolerance = TOLERANCE if sample["device"] == model.device.type else TOLERANCE_ACROSS_DEVICES
    return bool((_logits(model, sample["tokens"]) - sample["logits"]).norm() <= tolerance * sample["logits"].norm())


def _object_to(folder: Path, step: int, allowed: bool, *classes: type) -> None:
    fault = f"the model in {folder} no longer computes what it did when it was trained"
    if not allowed:
        raise UserError(f"{fault}; {explanation(folder, step, *classes)}. To go on anyway, add --allow-changed-code")
    notice(fault)


def check(model: Objective, folder: Path, checkpoint: dict[str, Any], allow_changed_code: bool) -> None:
    """For a model that has loaded this checkpoint of the run in `folder`."""
    step, classes = checkpoint["step"], classes_of(model)
    if not _computes_the_same(model, checkpoint):
        _object_to(folder, step, allow_changed_code, *classes)
    for name, used in _edited_scripts(folder, step, *classes).items():  # its losses or its drafts may differ
        history = ", and then ".join(map(str, used))
        notice(f"{name} differs from the source that trained this run, so its results may too; that was {history}")


def check_parent(model: Objective, folder: Path, checkpoint: dict[str, Any], objective: str) -> None:
    """For --init-from a run of `objective`: weights that fit may have been trained with other mathematics."""
    made_by = classes_of(model)[1]
    if issubclass(made_by, Objective) and objective not in (made_by.__name__, type(model).__name__):
        raise UserError(
            f"{folder} is a run of {objective}, but its script's model is {made_by.__name__}'s; "
            "if it is a stage of another run, name that run"
        )
    if _edited_package(folder, checkpoint["step"]):  # without that, only this run's own flags or script can differ
        fits = "sample" not in checkpoint or checkpoint["sample"]["tokens"].size(1) <= model.cfg.seq_len
        if fits and not _computes_the_same(model, checkpoint):
            _object_to(folder, checkpoint["step"], model.cfg.allow_changed_code)
    kept = [path.read_bytes() for path in folder.glob("*.py")]
    for path in source_files(made_by):
        if kept and path.is_file() and not any(_same_code(text, path.read_bytes()) for text in kept):
            notice(
                f"{path} differs from the source that trained {folder}, so its model may too; "
                f"to use that source, copy it from there to ./{path.name}"
            )
