"""What the objectives share. A script needs only the names below.

To learn how it works, read batch.py, model.py, losses.py, optim.py and objective.py. The subfolders can stay closed.
"""

from nanofuture.batch import Batch, look_ahead, masked_mean, shift
from nanofuture.corpora.corpus import Corpus
from nanofuture.corpora.tasks import Task
from nanofuture.corpora.tokenizer import Tokenizer
from nanofuture.inference.decode import Sampler, generate
from nanofuture.inference.evaluate import latent_health
from nanofuture.inference.inspection.reading import inspect
from nanofuture.inference.inspection.view import View
from nanofuture.losses import Unembedding, with_gradients
from nanofuture.model import Block, Cache, LanguageModel, RMSNorm, States, SwiGLU, Transformer, linear
from nanofuture.objective import Ahead, Loss, Objective
from nanofuture.optim import Optimizer, clip_gradients, schedule
from nanofuture.runtime.cli import main
from nanofuture.runtime.config import Config
from nanofuture.runtime.errors import UserError, notice
from nanofuture.runtime.flags import flag
from nanofuture.runtime.folder import load, progress
from nanofuture.runtime.loop import Run
from nanofuture.runtime.lora import add_lora
from nanofuture.runtime.released.paths import old_module as __getattr__  # noqa: F401
from nanofuture.runtime.scripts import build_lm
from nanofuture.runtime.training import train, train_first

__all__ = [
    "Ahead", "Batch", "Block", "Cache", "Config", "Corpus", "LanguageModel", "Loss", "Objective", "Optimizer",
    "RMSNorm", "Run", "Sampler", "States", "SwiGLU", "Task", "Tokenizer", "Transformer", "Unembedding", "UserError",
    "View", "add_lora", "build_lm", "clip_gradients", "flag", "generate", "inspect", "latent_health", "linear", "load",
    "look_ahead", "main", "masked_mean", "notice", "progress", "schedule", "shift", "train", "train_first",
    "with_gradients",
]  # fmt: skip
