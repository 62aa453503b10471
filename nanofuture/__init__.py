"""What the objectives share. A script needs only the names below.

To learn how it works, read batch.py, model.py, losses.py, optim.py and objective.py; config.py lists the flags.
The subfolders can stay closed. `nf.train` is the function, so reach that folder with `from nanofuture.train import`.
"""

from nanofuture.base.errors import UserError, notice
from nanofuture.base.flags import flag
from nanofuture.batch import Batch, look_ahead, masked_mean, shift
from nanofuture.cli.inspection import inspect
from nanofuture.cli.main import main
from nanofuture.config import Config
from nanofuture.data.corpus import Corpus
from nanofuture.data.task import Task
from nanofuture.data.tokenizer import Tokenizer
from nanofuture.infer.batched import generate_batch
from nanofuture.infer.decode import Sampler, generate
from nanofuture.infer.evaluate import latent_health
from nanofuture.infer.inspection.view import View
from nanofuture.infer.probe import linear_probe
from nanofuture.losses import Unembedding, with_gradients
from nanofuture.model import (
    Block,
    Cache,
    LanguageModel,
    RMSNorm,
    States,
    SwiGLU,
    Transformer,
    linear,
    position_ids,
    rope_angles,
    rotate,
)
from nanofuture.objective import Ahead, Loss, Objective
from nanofuture.optim import Optimizer, clip_gradients, schedule
from nanofuture.train.freezing import standardised
from nanofuture.train.loading import load, progress
from nanofuture.train.loop import Run
from nanofuture.train.lora import add_lora
from nanofuture.train.scripts import build_lm
from nanofuture.train.training import train, train_first

__all__ = [
    "Ahead", "Batch", "Block", "Cache", "Config", "Corpus", "LanguageModel", "Loss", "Objective", "Optimizer",
    "RMSNorm", "Run", "Sampler", "States", "SwiGLU", "Task", "Tokenizer", "Transformer", "Unembedding", "UserError",
    "View", "add_lora", "build_lm", "clip_gradients", "flag", "generate", "generate_batch", "inspect", "latent_health",
    "linear", "linear_probe", "load", "look_ahead", "main", "masked_mean", "notice", "position_ids", "progress",
    "rope_angles", "rotate", "schedule", "shift", "standardised", "train", "train_first", "with_gradients",
]  # fmt: skip
