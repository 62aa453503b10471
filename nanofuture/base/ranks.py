"""The processes that torchrun starts. Each is a rank; without torchrun there is one."""

from typing import Any

import torch
import torch.distributed as dist


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def summed(x: torch.Tensor) -> torch.Tensor:
    """Summed over ranks, in place. A CPU tensor travels by gloo, so no GPU waits for it."""
    if ranks() > 1:
        dist.all_reduce(x)
    return x


def of_every_rank(value: Any) -> list[Any]:
    """Each rank's value, in the order of the ranks. Every rank waits here for the others."""
    values = [value] * ranks()
    if ranks() > 1:
        dist.all_gather_object(values, value)
    return values
