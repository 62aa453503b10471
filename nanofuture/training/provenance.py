"""The source that trained a run, and whether today's source still computes what that did.

Each start keeps one copy of the script, as method.py, and of the package, which Python finds beside it. The first
start's is in RUN/, and that of a start from step N is in RUN/from-step-N/.
"""

import inspect
import linecache
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanofuture import Config, LanguageModel, Objective, Transformer, UserError
from nanofuture.base.console import listed, notice
from nanofuture.data.tokenizer import Tokenizer
from nanofuture.fast.compiling import exactly
from nanofuture.training.stored import backbone_is_as_released, is_as_released

PACKAGE = Path(__file__).parents[1]
SAMPLE_TOKENS = 256  # the most that the model reads for its sample of logits
# Of the logits' size. Rounding differs more between kinds of device, and earlier releases may have used TF32 on a GPU.
TOLERANCE, LOOSE_TOLERANCE = 1e-4, 1e-2


def package_files(package: Path) -> dict[str, bytes]:
    """By their paths, the core first. lab/ only measures and tabulates, and scripts/ is a wheel's scripts."""
    found = [path.relative_to(package.parent) for kind in ("*.py", "*.html") for path in package.rglob(kind)]
    kept = sorted((len(path.parts), path.as_posix()) for path in found if not {"lab", "scripts"} & set(path.parts))
    return {name: (package.parent / name).read_bytes() for _, name in kept if (package.parent / name).is_file()}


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


def scripts(*classes: type) -> dict[str, bytes]:
    """Each of those files, by the name of its copy. All but the first keep their names, for method.py to find them."""
    found: dict[str, bytes] = {}
    for path in source_files(*classes):
        text = path.read_bytes() if path.is_file() else "".join(linecache.getlines(str(path))).encode()  # or a cell
        if text:
            found.setdefault(path.name if found else "method.py", text)
    return found


def keep(folder: Path, step: int, model: Objective) -> None:
    """Copy the source that is about to train the run from `step` on. No checkpoint refers to it until it is whole."""
    place, files = folder / f"from-step-{step}" if step else folder, RUNNING | scripts(*classes_of(model))
    shutil.rmtree(place if step else place / PACKAGE.name, ignore_errors=True)  # of a start that saved nothing
    for name, text in files.items():
        path = place / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not (path.exists() and path.read_bytes() == text):  # it may be the very script that is running
            path.write_bytes(text)


def own_script(folder: Path, step: int) -> Path:
    """The copy of the script that trained the run up to `step`. Earlier releases also kept method-from-step-N.py."""
    starts = {0: folder / "method.py"}
    for path in [*folder.glob("method-from-step-*.py"), *folder.glob("from-step-*/method.py")]:
        number = path.relative_to(folder).parts[0].removesuffix(".py").rpartition("-")[2]
        if number.isdecimal() and int(number) < step:
            starts[int(number)] = path
    return starts[max(starts)]


def changed_files(folder: Path, step: int, files: dict[str, bytes]) -> list[str]:
    """Those of `files` that differ, line ends aside, from the run's copies of them."""
    script = own_script(folder, step)
    copies = {name: script if name == "method.py" else script.parent / name for name in files}
    return [
        "this script" if name == "method.py" else name
        for name, copy in copies.items()
        if copy.is_file() and copy.read_bytes().splitlines() != files[name].splitlines()
    ]


def explanation(folder: Path, step: int, *classes: type) -> str:
    """What has changed since the run was trained, and how to use the source that it had."""
    script, changed = own_script(folder, step), listed(changed_files(folder, step, scripts(*classes) | RUNNING))
    cause = f"changed since then: {changed}" if changed else "no source that it keeps has changed"
    if not (script.parent / PACKAGE.name).is_dir():
        return f"{cause}. It keeps no copy of the package, so undo any edit to the script, model.py or losses.py"
    return f"{cause}. To use the run's own source, put `python {script}` in place of this script"


def sample_of_logits(model: Objective, tokenizer: Tokenizer) -> dict[str, Any]:
    """For a checkpoint: a few logits of its model, on random tokens."""
    T = min(model.cfg.seq_len, SAMPLE_TOKENS)
    tokens = torch.randint(tokenizer.size, (1, T), generator=torch.Generator().manual_seed(0))
    tokens[0, T // 2] = tokenizer.eot  # a script may treat documents apart
    return {"tokens": tokens, "logits": _logits(model, tokens), "device": model.device.type, "exact": True}


def _logits(model: Objective, tokens: Tensor) -> Tensor:
    lm = model.lm
    with exactly(model):
        h = lm.states(tokens.to(model.device))[lm.reads][0]  # (T, D)
        logits = lm.head(h[-1 - torch.arange(0, len(h), max(len(h) // 8, 1))])  # about 8 positions
    return logits[:, :: max(logits.size(1) // 128, 1)].float().cpu().clone()


def _computes_the_same(model: Objective, folder: Path, checkpoint: dict[str, Any]) -> bool:
    if "sample" not in checkpoint:
        return backbone_is_as_released()
    sample, kept = checkpoint["sample"], own_script(folder, checkpoint["step"]).parent / PACKAGE.name / "model.py"
    if not sample.get("exact") and is_as_released(kept) and not backbone_is_as_released():
        return False  # 0646ccd drew its tokens below end-of-text's id, so they may all be the same
    alike = sample["device"] == model.device.type and (sample.get("exact") or sample["device"] == "cpu")
    difference = _logits(model, sample["tokens"]) - sample["logits"]
    return bool(difference.norm() <= (TOLERANCE if alike else LOOSE_TOLERANCE) * sample["logits"].norm())


def _require_the_same(
    models: Iterable[Objective], folder: Path, checkpoint: Any, allowed: bool, *classes: type
) -> None:
    if not any(_computes_the_same(model, folder, checkpoint) for model in models):
        fault = f"the model in {folder} no longer computes what it did when it was trained"
        way_out = explanation(folder, checkpoint["step"], *classes)
        Config.require(allowed, f"{fault}; {way_out}. To go on anyway, add --allow-changed-code")
        notice(fault)


def check(model: Objective, folder: Path, checkpoint: dict[str, Any], allow_changed_code: bool) -> None:
    """For a model that has loaded this checkpoint of the run in `folder`."""
    step, classes = checkpoint["step"], classes_of(model)
    _require_the_same([model], folder, checkpoint, allow_changed_code, *classes)
    for name in changed_files(folder, step, scripts(*classes)):  # its losses or its drafts may differ
        notice(f"{name} differs from the source that trained this run; that was {own_script(folder, step)}")


def check_parent(
    model: Objective, folder: Path, checkpoint: dict[str, Any], objective: str, as_stored: Iterable[Objective]
) -> None:
    """For --init-from a run of `objective`. Some model of `as_stored` must compute what that run did."""
    made_by = classes_of(model)[1]
    if issubclass(made_by, Objective) and objective not in (made_by.__name__, type(model).__name__):
        raise UserError(
            f"{folder} is a run of {objective}, but its script's model is {made_by.__name__}'s; "
            "if it is a stage of another run, name that run"
        )
    classes = classes_of(model) if type(model).__name__ == objective else ()
    _require_the_same(as_stored, folder, checkpoint, model.cfg.allow_changed_code, *classes)
