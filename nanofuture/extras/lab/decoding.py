"""Times decoding: ours, with and without drafts, and transformers' on the same weights."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from nanofuture import Objective
from nanofuture.data.tokenizer import Tokenizer
from nanofuture.extras.export import as_transformers
from nanofuture.extras.lab.measure import clock
from nanofuture.infer.decode import Sampler, context_length, generate
from nanofuture.infer.validation import evaluating

TOKENS = 96  # for each prompt
LOOP = 64  # bytes. An output that repeats this much of itself is looping, which any drafter finds easy
PEERS: dict[str, dict[str, int]] = {"transformers": {}, "transformers, prompt lookup": {"prompt_lookup_num_tokens": 10}}


class Setting(NamedTuple):
    temperature: float
    draft: Any  # as `generate` takes it, or one of PEERS
    confidence: float = 0.0


class Stopwatch:
    """Follows one output, a pass at a time, until it ends or loops."""

    def __init__(self, tokenizer: Tokenizer, device: torch.device, whole: bool) -> None:
        self.tokenizer, self.device, self.whole = tokenizer, device, whole
        self.text, self.passes = b"", list[tuple[float, int, int]]()  # each one's seconds, tokens and bytes so far
        self.start = clock(device)

    def lap(self, ids: Sequence[int]) -> bool:
        """After a pass that added `ids`. Returns whether to stop."""
        seconds, tokens = clock(self.device) - self.start, self.passes[-1][1] if self.passes else 0
        for i in ids:
            tokens += 1
            self.text += self.tokenizer.vocabulary.get(i, b"")
            if not self.whole and self.text[-LOOP:] in self.text[:-1] and len(self.text) > LOOP:
                before = [lap for lap in self.passes if lap[2] <= len(self.text) - LOOP]
                self.passes = before or [(seconds, tokens, 0)]  # the repeat does not count
                return True
            if not self.whole and i in self.tokenizer.ends:
                break
        self.passes.append((seconds, tokens, len(self.text)))
        return not self.whole and not self.tokenizer.ends.isdisjoint(ids)


def timed(model: Objective, prompts: list[list[int]], settings: list[Setting], whole: bool) -> dict[Setting, Any]:
    """Each setting's seconds, tokens and passes. They take turns on each prompt, so a busy machine slows them alike.

    The time includes reading the prompt. Unless `whole`, an output counts up to its end, or to where it starts to loop.
    """
    tokenizer, T = Tokenizer(model.cfg.tokenizer or "bytes"), context_length(model.cfg)
    totals = {setting: [0.0, 0, 0] for setting in settings}
    peer = as_transformers(model).to(model.device).eval() if any(s.draft in PEERS for s in settings) else None
    with evaluating(model):
        for seed, prompt in enumerate([prompts[0], *prompts]):
            prompt = prompt[-max(T - TOKENS, T // 4, 1) :]
            tokens = min(T - len(prompt), TOKENS if seed else 8)  # the first only warms up
            for setting in settings:
                watch = Stopwatch(tokenizer, model.device, whole)
                if setting.draft in PEERS:
                    _theirs(peer, prompt, tokens, setting, seed, watch.lap)
                else:
                    _ours(model, prompt, tokens, setting, seed, watch.lap)
                if seed:
                    found = *watch.passes[-1][:2], len(watch.passes)
                    totals[setting] = [total + x for total, x in zip(totals[setting], found)]
    return totals


def _ours(model: Objective, prompt: list[int], tokens: int, setting: Setting, seed: int, lap: Callable) -> None:
    ids = []
    for token in generate(model, prompt, tokens, Sampler(setting.temperature, seed=seed), *setting[1:]):
        ids.append(token.id)
        if token.origin != "drafted":
            if lap(ids):
                return
            ids = []


def _theirs(peer: Any, prompt: list[int], tokens: int, setting: Setting, seed: int, lap: Callable) -> None:
    def put(ids: torch.Tensor) -> None:  # transformers streams the prompt, and then each pass's tokens
        if next(calls) and lap(ids.flatten().tolist()):
            raise StopIteration

    calls, streamer = itertools.count(), SimpleNamespace(put=put, end=lambda: None)
    options = PEERS[setting.draft] | {"max_new_tokens": tokens}
    if setting.temperature:
        options |= {"do_sample": True, "temperature": setting.temperature, "top_k": 0}  # type: ignore[dict-item]
    torch.manual_seed(seed)
    ids = torch.tensor([prompt], device=peer.device)
    with suppress(StopIteration):
        peer.generate(ids, attention_mask=torch.ones_like(ids), streamer=streamer, **options)
