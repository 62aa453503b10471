"""What the shared code asks of a method file. Only `lm` and `forward` are required."""

from collections.abc import Callable, Iterator
from typing import get_type_hints

import torch
from torch import Tensor, nn

from nanofuture.batch import Batch
from nanofuture.config import Config
from nanofuture.corpus import Corpus
from nanofuture.errors import UserError
from nanofuture.model import Cache, LanguageModel, States, Transformer

Loss = tuple[Tensor, dict[str, Tensor]]  # what is minimised, and its terms by name
Ahead = Callable[[int], Tensor]  # k to x_{t+k} at every position t


class Objective(nn.Module):
    lm: Transformer  # what survives at inference; build it first, so that one seed gives one backbone
    aux_lr: float | None = None  # the peak rate of everything outside `lm`, if it is not --lr
    left_to_right = True  # if not, validation is left to `evaluate`

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = cfg

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @classmethod
    def config_class(cls) -> type[Config]:
        """The annotation of the constructor's `cfg`."""
        return get_type_hints(cls.__init__)["cfg"]

    def forward(self, batch: Batch) -> Loss:
        raise NotImplementedError

    def prepare(self, corpus: Corpus) -> None:
        """Runs once, before the first step. Keep what it finds in parameters or buffers, which are saved."""

    def draft(self, states: States, ahead: Ahead, cache: Cache | None = None) -> Iterator[Tensor]:
        """Yield, for k = 1, 2, ..., the states from which `lm.head` predicts x_{t+k+1} at every position t.

        The k-th may read `ahead(1)` to `ahead(k)`. Blocks that attend take `cache`.
        """
        return iter(())

    def evaluate(self, batches: list[Batch]) -> dict[str, float]:
        """Extra figures for the log, from a sample of the validation split."""
        return {}

    def language_model(self, head: str = "ntp") -> LanguageModel:
        """The model that `--head` samples from and scores."""
        if head != "ntp":
            raise UserError(f"{type(self).__name__} has no head named {head!r}; leave --head out")
        return self.lm
