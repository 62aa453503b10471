"""A fixed list of prompts and answers, from --prompt-field and --answer-field of a user's files."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanofuture import Batch, Config, UserError
from nanofuture.base.console import listed, notice
from nanofuture.data.corpus import hashed, shuffled
from nanofuture.data.examples import TaskCorpus, is_for_testing
from nanofuture.data.files import Roles, each_of
from nanofuture.data.sources import AS_WRITTEN, MAX_TEXT, as_text, read_records, sizes, text_of
from nanofuture.data.task import Example, Task
from nanofuture.data.tokenizer import Tokenizer

Fields = tuple[list[str], list[str]]  # those that are joined into a prompt, and into its answer


def fields_of(cfg: Config) -> Fields | None:
    prompt, answer = ([names] if isinstance(names, str) else names for names in (cfg.prompt_field, cfg.answer_field))
    return (prompt, answer) if prompt and answer else None


class PairCorpus(TaskCorpus):
    """Each epoch visits every training pair once, in a new order. A prompt that is held out never trains."""

    noun = "pairs"
    most: float = 2**22  # characters in one; a model's tokenizer needs over 100 bytes for each
    most_in_all: float = MAX_TEXT

    def __init__(self, roles: Roles, fields: Fields, encoding: str, tokenizer: Tokenizer) -> None:
        self.task, self.tokenizer, self.fields, self.encoding = Task(), tokenizer, fields, encoding
        self.places: dict[Example, tuple[Path, int]] = {}  # each one's file and record
        self.fitting: dict[int, tuple[list[Example], list[Example]]] = {}  # see `within`
        pairs, test = self._read(roles.train), self._read(roles.val)
        if empty := sum(not answer.strip() for _, answer in pairs + test):
            notice(f"{empty:,} of the {len(pairs + test):,} {self.noun} have an empty answer, and are used as they are")
        train = self.without(pairs, [*test, *each_of(roles.test, self._unanswered_in)])
        if not roles.val:
            test = [pair for pair in train if is_for_testing(self.key(pair[0]))]
            train = self.without([pair for pair in train if not is_for_testing(self.key(pair[0]))], test)
        if not test or (roles.train and not train):  # `eval` may give test pairs alone
            raise UserError(
                f"there are too few distinct prompts: {len(train)} {self.noun} would train and {len(test)} test; "
                f"add more, or name test {self.noun} with --val-data"
            )
        # --eval-tokens takes the first ones, and a file may be sorted.
        self.tests = {"test": sorted(test, key=lambda pair: hashlib.sha256(repr(pair).encode()).digest())}
        self._measure(train)

    def __str__(self) -> str:
        return f"{len(self.sample):,} {self.noun} for training, {len(self.tests['test']):,} for testing"

    def key(self, prompt: str) -> str:
        """Equal for prompts that ask the same."""
        return prompt.strip()

    def keys(self, example: Example) -> list[str]:
        """One for the prompt of each scored answer, of which a chat may have several."""
        return [self.key(example[0])]

    def without(self, pairs: list[Example], tested: list[Example]) -> list[Example]:
        """Those that neither lie within a tested one, nor hold the whole of one."""
        theirs = [*map(self.keys, tested)]
        held, last = {key for keys in theirs for key in keys}, {keys[-1] for keys in theirs}
        kept = [x for x, keys in zip(pairs, map(self.keys, pairs)) if keys[-1] not in held and last.isdisjoint(keys)]
        if len(kept) < len(pairs):
            notice(f"{len(pairs) - len(kept):,} training {self.noun} have a prompt that is tested, and are left out")
        return kept

    def _read(self, files: list[Path]) -> list[Example]:
        """The size is checked first, since a chat template would take minutes to write that much."""
        totals = itertools.accumulate(sizes(files, self.fields[0] + self.fields[1], self.encoding))
        if any(total > self.most_in_all for total in totals):
            raise UserError(f"the {self.noun} in {listed(files)} are over {MAX_TEXT >> 20} MiB, the limit; use fewer")
        pairs = []
        for path in files:
            for number, pair in enumerate(self._pairs_in(path), 1):
                if sum(map(len, pair)) > self.most:
                    raise UserError(f"{path}, record {number} is over {self.most:,} characters, the limit; drop it")
                pairs.append(pair)
                self.places.setdefault(pair, (path, number))
        return pairs

    def text_of(self, record: Any, fields: list[str]) -> str:
        """A null is empty if it is only a part of a prompt or an answer."""
        return text_of(record, fields, lambda value: "" if value is None and len(fields) > 1 else _as_lines(value))

    def _pairs_in(self, path: Path) -> Iterator[Example]:
        return read_records(path, self.encoding, self._as_pair, self.fields[0] + self.fields[1], AS_WRITTEN)

    def _as_pair(self, record: Any) -> Example:
        prompt, answer = (self.text_of(record, fields) for fields in self.fields)
        if not prompt or not isinstance(record, dict):
            raise UserError(f"it has no {' or '.join(map(repr, self.fields[0]))}; mend or drop it")
        return prompt, answer

    def _unanswered_in(self, path: Path) -> Iterator[Example]:
        """A test file may withhold its answers."""
        fields = self.fields[0]
        return read_records(path, self.encoding, lambda record: (self.text_of(record, fields), ""), fields, AS_WRITTEN)

    def context_within(self, limit: float) -> int:
        return max((length for length in self.lengths.values() if length <= limit), default=0)

    def within(self, T: int) -> tuple[list[Example], list[Example]]:
        """The training and test pairs that fit in this context. The others are named, once."""
        if T not in self.fitting:
            train, test = ([x for x in split if self.lengths[x] <= T] for split in (self.sample, self.tests["test"]))
            if not test or (self.sample and not train):
                raise UserError(f"too few {self.noun} fit in {T} tokens; the longest needs --seq-len {self.longest}")
            if long := ["record {1} of {0}".format(*self.places[x]) for x, n in self.lengths.items() if n > T]:
                notice(f"{self.noun} that are longer than the context, {T} tokens, are left out: {listed(long)}")
            self.fitting[T] = train, test
        return self.fitting[T]

    def epoch(self, cfg: Config) -> int:
        return math.ceil(len(self.within(cfg.seq_len)[0]) / cfg.batch_size)

    def training(self, cfg: Config, step: int) -> list[Example]:
        pairs = self.within(cfg.seq_len)[0]
        n, indices = len(pairs), range(step * cfg.batch_size, (step + 1) * cfg.batch_size)
        return [pairs[shuffled(i % n, n, hashed(cfg.seed, i // n))] for i in indices]

    def testing(
        self, cfg: Config, split: str, tokens: int = 0, rank: int = 0, ranks: int = 1
    ) -> Iterator[tuple[Batch, list[Example]]]:
        """In batches of similar length, so that one long pair does not pad the others."""
        pairs = self.within(cfg.seq_len)[1]
        lengths = [self.lengths[pair] for pair in pairs]
        count = sum(total <= tokens for total in itertools.accumulate(lengths)) if tokens else len(pairs)
        numbers = sorted(range(max(count, 1))[rank::ranks], key=lengths.__getitem__)
        for _, similar in itertools.groupby(numbers, key=lambda i: lengths[i].bit_length()):
            while some := list(itertools.islice(similar, cfg.micro_batch)):  # noqa: B031
                chosen = [pairs[i] for i in some]
                yield self.batched(cfg, chosen, [(i,) for i in some]), chosen

    def batched(self, cfg: Config, examples: list[Example], seeds: Sequence[tuple[int, ...]]) -> Batch:
        """Padded to its own longest, rounded up to 16, 24, 32, 48, ..., since torch.compile starts anew on a shape."""
        longest = max(16, *(self.lengths[example] for example in examples))
        step = 2 ** (longest.bit_length() - 2)
        batch = self.padded(examples, min(math.ceil(longest / step) * step, cfg.seq_len), seeds)
        if not cfg.freeze:
            return batch
        # A drafter never guesses a prompt. Each unscored token begins a document, so no loss looks ahead to one.
        return replace(batch, document=(~batch.scored).cumsum(1))


def _as_lines(value: Any) -> Any:
    """A list is its items, one to a line."""
    items = [*map(as_text, value if isinstance(value, list) else [value])]
    return "\n".join(items) if all(isinstance(item, str) for item in items) else value
