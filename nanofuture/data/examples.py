"""A task's examples as batches: one example in each sequence, closed by end-of-text and then padded."""

import functools
import hashlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import RandomState

from nanofuture import Batch, Config, UserError
from nanofuture.base.console import notice
from nanofuture.data.corpus import Corpus
from nanofuture.data.task import Example, Task
from nanofuture.data.tokenizer import Tokenizer

TEST_EXAMPLES = 4096  # in each test split
ATTEMPTS = 30  # examples drawn for each that is wanted, before giving up


class Encoded(NamedTuple):
    tokens: list[int]
    targets: list[int]  # the same, unless the task is aligned
    answer: list[int]  # less its end token
    scored: list[bool]


def is_for_testing(prompt: str) -> bool:
    """True of a tenth of all prompts, so that no test prompt is ever trained on."""
    return int.from_bytes(hashlib.blake2b(prompt.encode(), digest_size=8).digest()) % 10 == 0


class TaskCorpus(Corpus):
    """Training draws new examples at every step. The test splits are drawn once."""

    has_accuracy = True

    def __init__(self, task: Task, tokenizer: Tokenizer) -> None:
        self.task, self.tokenizer, self.name = task, tokenizer, type(task).__name__
        named = not isinstance(task.splits, str) and not {"train", "test"} & set(task.splits)
        Config.require(named, f'{self.name}.splits must list names other than "train" and "test", as in ["long"]')
        if len({repr(task.examples(RandomState(0), 16, "train")) for _ in range(2)}) > 1:
            raise UserError(f"{self.name} draws other examples from the same seed; take all randomness from `rng`")
        self.tested: set[str] = set()
        self.tests = {split: self._drawn(RandomState(0), TEST_EXAMPLES, split) for split in ("test", *task.splits)}
        self.tested = {prompt for split in task.splits for prompt, _ in self.tests[split]}
        self._measure(self._drawn(RandomState(1), TEST_EXAMPLES, "train"))

    def _measure(self, sample: list[Example]) -> None:
        """`sample` stands for the training examples."""
        self.sample, self.warned = sample, False
        rows = zip(examples := sample + self.tests["test"], map(self.encoded, examples))
        sizes = {example: (len(row.tokens) - 1, len(row.answer)) for example, row in rows}
        self.lengths = {example: length for example, (length, _) in sizes.items()}  # the context that each needs
        self.longest = max(self.lengths.values())
        self.contexts = {s: max(len(self.encoded(e).tokens) - 1 for e in self.tests[s]) for s in self.task.splits}
        self.task.prompt = max(length - answer for length, answer in sizes.values())
        self.task.answer = max(answer for _, answer in sizes.values())

    def context_within(self, limit: float) -> int:
        """The context that the examples need. `limit` is the most that the model can read."""
        self._check_context(limit)
        return self.longest

    def defaults(self, size: str | None, limit: float = np.inf) -> dict[str, Any]:
        """For the flags that all objectives share. A script's own are in its `Config.task_defaults`."""
        flags = dict(seq_len=max(self.context_within(limit), 8))  # 8 leaves room to pool or look ahead
        if size:  # a pretrained model has none, and is too large for this
            flags["micro_batch"] = 1024
        if self.task.splits:
            flags["max_context"] = max(self.contexts.values())
        if size == "tiny":
            flags |= {} if self.task.kind else dict(batch_size=32, steps=2000, eval_every=250, save_every=1000)
            flags |= self.task.tiny
        return flags

    def __str__(self) -> str:
        return f"new examples at every step, such as {self.shown(self.tests['test'][0]):.200}"

    def shown(self, example: Example) -> str:
        return (" -> " if self.task.aligned else "").join(example)

    @functools.cached_property
    def fingerprint(self) -> dict[str, str | int]:
        ours = "".join(map("".join, self.tests["test"]))
        text = ours if self.task.kind else repr([self.tests, self.sample, self.task.aligned])
        return {"tokenizer": self.tokenizer.identity, "digest": hashlib.sha256(text.encode()).hexdigest()[:32]}

    def _drawn(self, rng: RandomState, n: int, split: str, context: float = np.inf) -> list[Example]:
        """n examples that belong to the split. Few distinct prompts may leave a test split short of them."""
        found: list[Example] = []
        for _ in range(ATTEMPTS * max(64 // n, 1)):
            drawn = map(self._checked, self.task.examples(rng, n, split))
            found += [example for example in drawn if self._belongs(example[0], split) and self._fits(example, context)]
            if len(found) >= n:
                return found[:n]
        if found and split != "train":
            return found
        raise UserError(
            f"{self.name} has too few distinct prompts to keep a tenth of them for testing; "
            "if its examples need no holding out, set hold_out = False"
        )

    def _checked(self, example: Any) -> Example:
        if not (isinstance(example, tuple | list) and len(example) == 2 and all(isinstance(x, str) for x in example)):
            raise UserError(f"an example must be two strings, prompt and answer; {self.name} gave {example!r:.80}")
        return example[0], example[1]

    def _belongs(self, prompt: str, split: str) -> bool:
        if not self.task.hold_out or split not in ("train", "test"):
            return True
        return is_for_testing(prompt) if split == "test" else not is_for_testing(prompt) and prompt not in self.tested

    def _fits(self, example: Example, context: float) -> bool:
        """The context was measured on a sample, so a rare example may outgrow it."""
        size = sum(len(text.encode()) for text in example) + len(self.tokenizer.start) + 2  # no fewer than its tokens
        if size <= context or (size := len(self.encoded(example)[0]) - 1) <= context:
            return True
        if not self.warned:
            notice(f"an example of {size} tokens is left out, as any beyond --seq-len {context} will be; none is cut")
        self.warned = True
        return False

    def encoded(self, example: Example) -> Encoded:
        prompt, (answer, end) = self.tokenizer.encode_prompt(example[0]), self.tokenizer.encode_answer(*example)
        if not prompt:
            raise UserError(f'the answer {example[1]!r:.40} has an empty prompt; give it one, such as "="')
        if not self.task.aligned:
            tokens = [*prompt, *answer, end]
            return Encoded(tokens, tokens, answer, [False] * len(prompt) + [True] * (len(answer) + 1))
        if not 0 < len(answer) <= len(prompt):
            raise UserError(f"{self.name} is aligned, so an answer needs 1 token at least, and no more than its prompt")
        read = len(prompt) - len(answer) + 1
        return Encoded([*prompt, end], prompt[:read] + answer, answer, [False] * read + [True] * len(answer))

    def epoch(self, cfg: Config) -> int:
        return sys.maxsize  # no batch ever comes again

    def training(self, cfg: Config, step: int) -> list[Example]:
        self._check_context(cfg.seq_len)
        return self._drawn(RandomState([*divmod(cfg.seed, 2**32), step]), cfg.batch_size, "train", cfg.seq_len)

    def batch(self, cfg: Config, step: int, rank: int = 0, ranks: int = 1) -> Batch:
        seeds = [(cfg.seed, step * cfg.batch_size + row) for row in range(cfg.batch_size)]
        return self.batched(cfg, self.training(cfg, step), seeds)[rank::ranks]

    def batched(self, cfg: Config, examples: list[Example], seeds: Sequence[tuple[int, ...]]) -> Batch:
        return self.padded(examples, cfg.seq_len, seeds)

    def validation(self, cfg: Config, tokens: int = 0, rank: int = 0, ranks: int = 1) -> Iterator[Batch]:
        return (batch for batch, _ in self.testing(cfg, "test", tokens, rank, ranks))

    def testing(
        self, cfg: Config, split: str, tokens: int = 0, rank: int = 0, ranks: int = 1
    ) -> Iterator[tuple[Batch, list[Example]]]:
        """A test split, or about `tokens` of it, with each batch's examples."""
        self._check_context(cfg.seq_len)
        examples = self.tests[split][: max(tokens // cfg.seq_len, 1) if tokens else None]
        T, numbers = max(cfg.seq_len, self.contexts.get(split, 0)), range(len(examples))[rank::ranks]
        for first in range(0, len(numbers), cfg.micro_batch):
            some = numbers[first : first + cfg.micro_batch]
            chosen = [examples[i] for i in some]
            yield self.padded(chosen, T, [(i,) for i in some]), chosen

    def _check_context(self, T: float) -> None:
        Config.require(self.longest <= T, f"no example is cut, so --seq-len must be at least {self.longest}, not {T}")

    def padded(self, examples: Sequence[Example], T: int, seeds: Sequence[tuple[int, ...]] | None = None) -> Batch:
        tokens, targets = np.full((2, len(examples), T + 1), self.tokenizer.eot)
        scored = np.zeros(tokens.shape, bool)
        for row, example in enumerate(examples):
            ids, labels, _, counted = self.encoded(example)
            tokens[row, : len(ids)], targets[row, : len(ids)] = ids, labels
            scored[row, : len(ids)] = counted
        batch = Batch.of(torch.from_numpy(tokens), self.tokenizer.eot, torch.from_numpy(scored), seeds)
        return replace(batch, labels=torch.from_numpy(targets)) if self.task.aligned else batch
