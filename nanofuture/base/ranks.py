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


def least(value: float) -> float:
    """The smallest of the ranks' values."""
    x = torch.tensor(value, dtype=torch.float64)
    if ranks() > 1:
        dist.all_reduce(x, dist.ReduceOp.MIN)
    return x.item()


def from_first_rank(value: Any) -> Any:
    box = [value]
    if ranks() > 1:
        dist.broadcast_object_list(box, device=torch.device("cpu"))
    return box[0]
