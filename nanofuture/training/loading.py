"""Trained weights, for a command or for --init-from: those of a run, or of a pretrained model."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor

from nanofuture.base.arguments import in_own_types
from nanofuture.base.console import listed
from nanofuture.config import Config
from nanofuture.data.tokenizer import is_hub_name
from nanofuture.flags import UserError
from nanofuture.infer.checks import check_causality
from nanofuture.model import Transformer
from nanofuture.objective import Objective
from nanofuture.training import provenance
from nanofuture.training.folder import RunFolder
from nanofuture.training.mistakes import build

M = TypeVar("M", bound=Objective)
ON_THE_CPU: dict[str, Any] = {"device": "cpu", "dtype": "float32", "compile": False}
# On a pretrained model: a short fine-tuning run.
FINE_TUNING: dict[str, Any] = dict(
    optimizer="adamw", lr=2e-5, added_lr=3e-4, warmup=0.1, weight_decay=0.0, seq_len=128,
    batch_size=4, micro_batch=8, steps=40, eval_every=0, eval_tokens=2**13, save_every=500,
)  # fmt: skip


def is_pretrained(source: str | Path) -> bool:
    """Whether it names a Hugging Face model, and not one of our runs."""
    config = Path(source, "config.json")
    if config.is_file():
        return b'"model_type"' in (text := config.read_bytes()) and b'"objective"' not in text
    return is_hub_name(str(source))


def _pretrained() -> ModuleType:
    from nanofuture.extras import pretrained

    return pretrained


def describe(source: str | Path) -> dict[str, Any]:
    """A run's config.json. A pretrained model is described as a next-token run whose data is unknown."""
    if not is_pretrained(source):
        return RunFolder(source).describe()
    flags = asdict(Config(**FINE_TUNING | _pretrained().flags_of(str(source))))
    return {"objective": None, "script": "ntp.py", "flags": flags, "data": None} | _pretrained().facts(str(source))


def load(cls: type[M], folder: str | Path, allow_changed_code: bool = False) -> M:
    """The trained module, on the CPU, in fp32 and in eval mode. On a pretrained model, its own parts are untrained."""
    config = cls.config_class()
    if is_pretrained(folder):
        flags = FINE_TUNING | _pretrained().flags_of(str(folder))
        flags |= config.init_defaults("ntp.py", flags) | {"freeze": False} | ON_THE_CPU
        start_from(model := _built(cls, config(**flags)), str(folder))
        check_causality(model)
        return model.eval()
    run = RunFolder(folder)
    run.describe(cls)  # so that a folder which is no run is told so
    state = run.restore()
    model = _built(cls, config(**run.flags(cls, at=state["step"] - 1) | ON_THE_CPU))
    run.load_weights(model, state, allow_changed_code)
    check_causality(model)
    return model.eval()


def _built(cls: type[M], cfg: Config) -> M:
    with torch.random.fork_rng(devices=[]):  # loading must not disturb the caller's random numbers
        return build(cls, cfg)


def progress(folder: str | Path) -> dict[str, Any]:
    """The step, tokens and seconds that a run's checkpoint has reached."""
    if is_pretrained(folder):
        return {"step": 0, "tokens": 0, "seconds": 0.0}
    flags, state = RunFolder(folder).describe()["flags"], RunFolder(folder).restore(weights=False)
    tokens = state["step"] * flags["batch_size"] * flags["seq_len"]
    return {"step": state["step"], "tokens": tokens, "seconds": round(state["seconds"], 3)}


def start_from(model: Objective, source: str) -> None:
    """Copy another model's whole `lm`, and whichever of its auxiliary weights have a place here."""
    ours, added = _by_plain_name(model.state_dict()), getattr(model.lm, "added", ())
    in_lm = [name for name in ours if name.startswith("lm.") and ".lora_" not in name]
    needed = [name for name in in_lm if name.split(".")[1] not in added]
    if is_pretrained(source):
        _pretrained().load_weights(source, model.cfg, {name.removeprefix("lm."): ours[name] for name in needed})
        return

    parent = RunFolder(source)
    state, objective = parent.restore(), parent.describe()["objective"]
    theirs = _by_plain_name(state["model"])
    if any(name in theirs for name in in_lm if name not in needed):  # it brings the added parts too: all of them
        needed = in_lm
    lacking = [name for name in needed if name not in theirs]
    surplus = [name for name in theirs if name.startswith("lm.") and name not in ours]
    if lacking or surplus:
        whose, other = (type(model).__name__, objective) if lacking else (objective, type(model).__name__)
        raise UserError(
            f"--init-from {source} holds another kind of model: {whose}'s has weights that {other}'s lacks "
            f"({listed(lacking or surplus)}); start from a run of the same script, flags and backbone"
        )
    for name in sorted(ours.keys() & theirs.keys()):
        here, there = tuple(ours[name].shape), tuple(theirs[name].shape)
        if here == there:
            ours[name].copy_(theirs[name])
        elif name.startswith("lm."):
            raise UserError(f"--init-from {source} has another shape: {name} is {there} there and {here} here")
    provenance.check_parent(model, parent.folder, state, objective, _as_stored(model, parent, theirs, needed == in_lm))


def _as_stored(model: Objective, parent: RunFolder, weights: dict[str, Tensor], whole: bool) -> Iterator[Objective]:
    """The models that may be the parent's, as today's code computes it. Typed flags must not pass for changed code."""
    cls, info = type(model), parent.describe()
    own = [name for name in model.cfg.own_flags() if name in info["flags"] and info["objective"] == cls.__name__]
    stored = in_own_types(type(model.cfg), {name: info["flags"][name] for name in own}, stored=True)
    shared = {name: value for name, value in info["flags"].items() if name in Config.declared()}
    shared = in_own_types(Config, shared, stored=True) | ON_THE_CPU | {"freeze": False}
    if model.cfg.seq_len >= shared["seq_len"]:  # mostly it is this one, and nothing needs building
        yield model
    twin: Any
    with suppress(UserError):  # this script's own flags may not suit the parent's
        twin = _built(cls, type(model.cfg)(**asdict(model.cfg) | stored | shared))
        yield _filled(twin, weights)
    if not whole:  # this script adds parts to the backbone, which need not leave it as it was
        with torch.random.fork_rng(devices=[]):
            twin = Objective(Config(**shared))
            twin.lm = Transformer(twin.cfg)
        yield _filled(twin, weights)


def _filled(model: Objective, weights: dict[str, Tensor]) -> Objective:
    for name, ours in _by_plain_name(model.state_dict()).items():
        if name in weights and weights[name].shape == ours.shape:
            ours.copy_(weights[name])
    return model


def _by_plain_name(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.replace(".base_layer.", "."): w for name, w in weights.items()}  # peft renames what it wraps
