"""One optimizer step: accumulation, DDP, clipping. Nothing here reads a tensor's value on the host."""

from contextlib import nullcontext

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nanofuture.batch import Batch
from nanofuture.device import autocast, ranks
from nanofuture.objective import Loss, Objective
from nanofuture.optim import Optimizer, schedule


class Stepper:
    def __init__(self, model: Objective, alone: bool = False) -> None:
        self.model, self.cfg, self.device = model, model.cfg, model.device
        self.optimizer = Optimizer(model)
        self.ddp = None
        if ranks() > 1 and not alone:
            self.ddp = DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)

    def __call__(self, batch: Batch, step: int) -> dict[str, Tensor]:
        """Train on this rank's rows. Returns figures whose mean over ranks is the whole batch's."""
        figures = self.accumulate(batch)
        return figures | {"grad_norm": self.update(step)}

    def accumulate(self, batch: Batch) -> dict[str, Tensor]:
        figures: dict[str, Tensor] = {}
        parts = batch.to(self.device).split(self.cfg.micro_batch)
        for part in parts:
            share = len(part) * ranks() / self.cfg.batch_size  # DDP divides by the ranks; rows may be dealt unevenly
            with self.ddp.no_sync() if self.ddp and part is not parts[-1] else nullcontext():
                loss, terms = self.forward(part)
                (loss * share).backward()
            for name, value in (terms | {"loss": loss}).items():
                figures[name] = figures.get(name, 0.0) + value.detach() * share
        return figures

    def forward(self, batch: Batch) -> Loss:
        with autocast(self.model):
            return (self.ddp or self.model)(batch)

    def update(self, step: int) -> Tensor:
        parameters = list(self.optimizer.parameters.values())
        norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        if self.cfg.clip:
            nn.utils.clip_grads_with_norm_(parameters, self.cfg.clip, norm)
        self.optimizer.step(schedule(self.cfg, step))
        return norm
