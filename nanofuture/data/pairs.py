"""A fixed list of prompts and answers, from --prompt-field and --answer-field of a user's files."""

import hashlib
from pathlib import Path

from nanofuture.base.console import notice
from nanofuture.config import Config
from nanofuture.data.corpus import hashed, shuffled
from nanofuture.data.examples import TaskCorpus, is_for_testing
from nanofuture.data.files import Roles
from nanofuture.data.sources import read_records
from nanofuture.data.task import Example, Task
from nanofuture.data.tokenizer import Tokenizer
from nanofuture.flags import UserError


class PairCorpus(TaskCorpus):
    """Each epoch visits every training pair once, in a new order. A prompt that is tested never trains."""

    def __init__(self, roles: Roles, fields: tuple[str, str], encoding: str, tokenizer: Tokenizer) -> None:
        self.task, self.tokenizer = Task(), tokenizer
        pairs, test = (_read(files, fields, encoding) for files in (roles.train, roles.val))
        if not roles.val:
            test = [pair for pair in pairs if is_for_testing(pair[0])]
        tested = {prompt for prompt, _ in test}
        train = [pair for pair in pairs if pair[0] not in tested]
        if roles.val and len(train) < len(pairs):
            notice(f"{len(pairs) - len(train):,} training pairs have a prompt that is tested, and are left out")
        if not test or (roles.train and not train):  # `eval` may give test pairs alone
            raise UserError(
                f"there are too few distinct prompts: {len(train)} pairs would train and {len(test)} test; "
                "add more, or name test pairs with --val-data"
            )
        # --eval-tokens takes the first ones, and a file may be sorted.
        self.tests = {"test": sorted(test, key=lambda pair: hashlib.sha256(repr(pair).encode()).digest())}
        self._measure(train)

    def __str__(self) -> str:
        return f"{len(self.sample):,} pairs for training, {len(self.tests['test']):,} for testing"

    def training(self, cfg: Config, step: int) -> list[Example]:
        n, indices = len(self.sample), range(step * cfg.batch_size, (step + 1) * cfg.batch_size)
        return [self.sample[shuffled(i % n, n, hashed(cfg.seed, i // n))] for i in indices]


def _read(files: list[Path], fields: tuple[str, str], encoding: str) -> list[Example]:
    pairs = []
    for path in files:
        for number, texts in enumerate(read_records(path, fields, encoding), 1):
            if len(texts) != 2 or not texts[0]:
                raise UserError(f"{path}, record {number} has no {fields[0]!r} and {fields[1]!r}; mend or drop it")
            pairs.append((texts[0], texts[1]))
    return pairs
