"""Mixed precision, and torch.compile a part at a time, so that a script's `forward` and `fit` stay plain Python."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import nn

from nanofuture.fast.chunked import Chunker


def autocast(model: Any) -> AbstractContextManager[Any]:
    """The precision that an Objective's --dtype asks for."""
    if model.cfg.dtype != "bfloat16":
        return nullcontext()
    return torch.autocast(model.device.type, torch.bfloat16, cache_enabled=False)


def uncompiled(model: Any) -> AbstractContextManager[Any]:
    """Evaluation and sampling have shapes of their own, which are not worth compiling."""
    return torch.compiler.set_stance("force_eager") if model.cfg.compile else nullcontext()


def compile_parts(model: nn.Module, **options: Any) -> None:
    """Compile in place: names stay clean, and equal blocks share code."""
    with suppress(AttributeError):  # these names are private to torch, and only speed depends on them
        torch._dynamo.config.recompile_limit = 128  # one function can serve many modules, each of its own shape
        torch._dynamo.config.optimize_ddp = False  # each block is a graph already, so DDP overlaps between them
    for part in parts(model):
        part.compile(**options)


def parts(module: nn.Module) -> Iterator[nn.Module | Chunker]:
    """What is compiled as one piece: each block, each auxiliary module, and each head's losses."""
    for child in module.children():
        holds_others = type(child).forward is nn.Module.forward  # such as a ModuleList
        if isinstance(chunker := getattr(child, "chunker", None), Chunker):
            yield chunker
        elif holds_others or hasattr(child, "lm") or hasattr(child, "states"):  # an objective, or a language model
            yield from parts(child)
        elif any(child.children()):
            yield child
