"""--init-from: what a new run takes from its parent, which is another run or a pretrained model.

The methods of `Parent` stand in the order in which a start calls them.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanofuture import Objective, Transformer
from nanofuture.base.arguments import in_own_types
from nanofuture.base.console import notice
from nanofuture.config import CLASSIC, Config
from nanofuture.data.corpus import Corpus
from nanofuture.data.opening import WHERE_FROM
from nanofuture.data.tokenizer import is_hub_name
from nanofuture.flags import UserError, spelled
from nanofuture.training import provenance
from nanofuture.training.building import ON_THE_CPU, build_aside
from nanofuture.training.folder import RunFolder
from nanofuture.training.scripts import script_and_flags

SHAPE = ("size", "layers", "width", "ffn", "heads", "kv_heads", "head_dim")  # these cannot be typed otherwise
MODEL = (*SHAPE, "qk_norm", "norm_eps", "rope_base", "rope_scaling", "vocab_size", "pretrained", "embed_lr_scale")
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


def describe(source: str | Path) -> dict[str, Any]:
    """A run's config.json. A pretrained model is described as a next-token run whose data is unknown."""
    if not is_pretrained(source):
        return RunFolder(source).describe()
    from nanofuture.extras.pretrained import flags_of, has_tokenizer

    info = {"objective": None, "script": "ntp.py", "flags": FINE_TUNING | flags_of(str(source)), "data": None}
    return info | {"has_tokenizer": has_tokenizer(str(source))}


class Parent:
    def __init__(self, name: str, cls: type[Objective]) -> None:
        """`cls` is the objective of the new run."""
        self.name, self.config, self.info = name, cls.config_class(), describe(name)
        self.run = RunFolder(name) if self.info["objective"] else None
        self.same_objective = self.info["objective"] == cls.__name__
        self.flags = asdict(Config()) | self.info["flags"]  # with those that came after it was stored
        self.script_defaults = self.config.init_defaults(script_and_flags(self.info), self.flags)

    @functools.cached_property
    def checkpoint(self) -> dict[str, Any]:
        return RunFolder(self.name).restore()

    def _brings_its_data(self, typed: dict[str, Any]) -> bool:
        theirs = self.flags["data"]
        return bool(self.run) and Path(typed.get("data", theirs)).resolve() == Path(theirs).resolve()

    def data_flags(self, typed: dict[str, Any]) -> dict[str, Any]:
        """Its tokenizer, and its data unless other data was typed."""
        theirs, names = self.flags, ["tokenizer"]
        if self._brings_its_data(typed):
            names += [*WHERE_FROM, "data_rules", "data_kind"]
            if "data" not in typed:
                notice(f"the data is that of {self.name}, {theirs['data']}; for other or moved data, add --data")
        elif theirs["val_data"] and "val_data" not in typed:
            notice(f"with other --data, --init-from does not bring its --val-data, {theirs['val_data']}")
        return {name: theirs[name] for name in names} | self.script_defaults

    def other_flags(self, typed: dict[str, Any], data_kind: str) -> dict[str, Any]:
        """Its model and its recipe; with its data, its seed; and from the same objective, that script's own flags."""
        theirs, same_data = self.flags, self._brings_its_data(typed)
        frozen = (self.script_defaults | typed).get("freeze", False)
        was_on_text = theirs["data_kind"] in (None, "text")
        names = [*MODEL, *CLASSIC, "source_dtype"]
        if same_data:
            names.append("seed")
        if same_data or (was_on_text and data_kind == "text"):  # a task's lengths and defaults suit no other data
            names += ["seq_len", "max_context", *self._own_flags(frozen)]
        elif theirs["pretrained"]:
            names.append("max_context")
        flags = self.script_defaults | {name: theirs[name] for name in names}
        if frozen:  # the backbone stays one that has learned only what follows a prompt
            flags["whole_prompts"] = not was_on_text or theirs["whole_prompts"]
        return in_own_types(self.config, flags, stored=True)

    def _own_flags(self, frozen: bool) -> Iterator[str]:
        """The script's own flags that are handed on. A value that only followed from others must follow from ours."""
        config, theirs = self.config, self.flags
        declared = {name: theirs[name] for name in config.declared() if name in self.info["flags"]}
        for name in (name for name in config.own_flags() if self.same_objective and name in declared):
            field, followed = config.declared()[name], False
            if field.default is None:
                with suppress(UserError):
                    others = {other: value for other, value in declared.items() if other != name}
                    followed = getattr(config(**others), name) == theirs[name]
            if theirs["pretrained"] and theirs["freeze"] != frozen:
                followed |= config.pretrained_defaults(True).get(name) != config.pretrained_defaults(False).get(name)
            if field.metadata.get("inherited", True) and not followed:
                yield name

    def check(self, cfg: Config, corpus: Corpus) -> None:
        """Weights may fit in shape and still mean something else."""
        theirs, whose = self.flags, f"--init-from {self.name}"
        has_none = not self.info.get("has_tokenizer", True)  # then --tokenizer must be trusted
        cfg.require(
            has_none or corpus.tokenizer.shares_ids_with(theirs["tokenizer"]),
            f"{whose} has the tokenizer {theirs['tokenizer']}, whose ids mean other text than those of "
            f"{cfg.tokenizer}; leave --tokenizer out",
        )
        cfg.require(not (theirs["pretrained"] and cfg.size), f"{whose} brings its own shape; leave --size out")
        for name in (*SHAPE, "tie"):
            differs = f"{spelled(name)} {theirs[name]}, not {getattr(cfg, name)}; leave that flag out"
            cfg.require(theirs[name] == getattr(cfg, name), f"{whose} has another shape: {differs}")

    def batches_seen(self, cfg: Config, corpus: Corpus) -> int:
        """How many of the new run's batches it has already trained on, if the data is the same."""
        if self.info["data"] != corpus.fingerprint:
            return 0
        steps = self.flags["first_batch"] + self.checkpoint["step"]
        if cfg.data_kind == "task":  # which draws by the step, and other data by the sequence
            return steps
        return math.ceil(steps * self.flags["batch_size"] / cfg.batch_size)

    def fill(self, model: Objective) -> None:
        """Copy its whole `lm`, and whichever of its auxiliary weights have a place in `model`."""
        ours, added = _by_plain_name(model.state_dict()), getattr(model.lm, "added", ())
        in_lm = [name for name in ours if name.startswith("lm.") and ".lora_" not in name]
        needed = [name for name in in_lm if name.split(".")[1] not in added]
        if not self.run:
            from nanofuture.extras.pretrained import load_weights

            return load_weights(self.name, model.cfg, {name.removeprefix("lm."): ours[name] for name in needed})

        theirs, objective = _by_plain_name(self.checkpoint["model"]), self.info["objective"]
        if any(name in theirs for name in in_lm if name not in needed):  # it brings the added parts too: all of them
            needed = in_lm
        for name in [*needed, *(name for name in theirs if name.startswith("lm."))]:
            here, there = (tuple(weights[name].shape) if name in weights else "absent" for weights in (ours, theirs))
            if here != there:
                raise UserError(
                    f"--init-from {self.name} holds another kind of model: {name} is {there} in that {objective}, "
                    f"and {here} here; start from a run of the same script, flags and backbone"
                )
        twins = self._twins(self._filled(model), whole=needed == in_lm)
        provenance.check_parent(model, self.run.folder, self.checkpoint, objective, twins)

    def _filled(self, model: Objective) -> Objective:
        theirs = _by_plain_name(self.checkpoint["model"])
        for name, ours in _by_plain_name(model.state_dict()).items():
            if name in theirs and theirs[name].shape == ours.shape:
                ours.copy_(theirs[name])
        return model

    def _twins(self, model: Objective, whole: bool) -> Iterator[Objective]:
        """Each model that may be the parent, in today's code. Typed flags must not pass for changed code."""
        stored = self.info["flags"]
        own = {name: stored[name] for name in self.config.own_flags() if self.same_objective and name in stored}
        shared = {name: value for name, value in stored.items() if name in Config.declared()}
        shared = in_own_types(Config, shared, stored=True) | ON_THE_CPU | {"freeze": False}
        if model.cfg.seq_len >= shared["seq_len"]:  # mostly it is this one, and nothing needs building
            yield model
        with suppress(UserError):  # this script's own flags may not suit the parent's
            cfg = self.config(**asdict(model.cfg) | in_own_types(self.config, own, stored=True) | shared)
            yield self._filled(build_aside(type(model), cfg))
        if not whole:  # this script adds parts to the backbone, which need not leave it as it was
            with torch.random.fork_rng(devices=[]):
                twin = Objective(Config(**shared))
                twin.lm = Transformer(twin.cfg)
            yield self._filled(twin)


def _by_plain_name(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.replace(".base_layer.", "."): w for name, w in weights.items()}  # peft renames what it wraps
