"""Opens a trained run, or a pretrained model, for a command."""

from pathlib import Path
from typing import Any, TypeVar

from nanofuture import Objective
from nanofuture.training.building import ON_THE_CPU, build_aside
from nanofuture.training.folder import RunFolder
from nanofuture.training.parent import Parent, is_pretrained

M = TypeVar("M", bound=Objective)


def load(cls: type[M], folder: str | Path, allow_changed_code: bool = False) -> M:
    """The trained module, on the CPU, in fp32 and in eval mode. On a pretrained model, its own parts are untrained."""
    if is_pretrained(folder):
        parent = Parent(str(folder), cls)
        flags = parent.info["flags"] | parent.script_defaults | {"freeze": False}
        model = build_aside(cls, cls.config_class()(**flags | ON_THE_CPU))
        parent.fill(model)
    else:
        run = RunFolder(folder)
        run.describe(cls)  # so that a folder which is no run is told so
        state = run.restore()
        model = build_aside(cls, cls.config_class()(**run.flags(cls, at=state["step"] - 1) | ON_THE_CPU))
        run.load_weights(model, state, allow_changed_code)
    return model.eval()


def progress(folder: str | Path) -> dict[str, Any]:
    """The step, tokens and seconds that a run's checkpoint has reached."""
    if is_pretrained(folder):
        return {"step": 0, "tokens": 0, "seconds": 0.0}
    flags, state = RunFolder(folder).describe()["flags"], RunFolder(folder).restore(weights=False)
    tokens = state["step"] * flags["batch_size"] * flags["seq_len"]
    return {"step": state["step"], "tokens": tokens, "seconds": round(state["seconds"], 3)}
