"""Cached decoding, and exact self-speculative decoding: a method proposes, and this file verifies."""

import functools
import math
import operator
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanofuture import Cache, Config, Objective, States, UserError
from nanofuture.data.tokenizer import Tokenizer
from nanofuture.fast.compiling import uncompiled, without_cudnn_attention
from nanofuture.fast.onednn import packing
from nanofuture.infer.checks import for_decoding
from nanofuture.infer.pacing import LONGEST, Pacer, draft_costs
from nanofuture.infer.shortlist import narrowed, shortlist_of

BLOCK = 256  # tokens: see `Sampler.draw`
Stop = int | Collection[int] | None  # the id that ends a sample, or several


class Token(NamedTuple):
    id: int
    origin: Literal["drafted", "corrected", "plain"]  # every pass of the model ends in one token that is not drafted


@dataclass
class Sampler:
    """Logits to tokens, on the host: a handful of numpy calls costs less than as many tensor operations."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    seed: int = 0
    stream: int = 0  # one seed gives many independent streams of random numbers, one for each sample

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < math.inf and self.top_k >= 0 and 0 < self.top_p <= 1 and self.seed >= 0):
            raise UserError("--temperature, --top-k and --seed must be at least 0, and --top-p above 0 and at most 1")
        seeds = np.random.SeedSequence(self.seed, spawn_key=[self.stream] if self.stream else ())
        self.rng = np.random.default_rng(seeds)

    def distribution(self, logits: np.ndarray) -> np.ndarray:
        """After temperature, then top-k, then top-p. Ties at a cut are kept."""
        z = logits.astype(np.float64)
        if self.temperature == 0:
            p = np.zeros(z.shape)
            p[z.argmax()] = 1
            return p
        p = np.exp((z - z.max()) / self.temperature)
        if 0 < self.top_k < len(p):
            p[p < np.partition(p, -self.top_k)[-self.top_k]] = 0
        if self.top_p < 1:
            ranked = np.sort(p)[::-1]
            mass = ranked.cumsum()
            p[p < ranked[mass.searchsorted(self.top_p * mass[-1])]] = 0
        return p / p.sum()

    def draw(self, weights: np.ndarray) -> int:
        if self.temperature == 0:
            return int(weights.argmax())
        if len(weights) > 16 * BLOCK:  # a running sum over a whole vocabulary is slow, so first draw a block of it
            first = BLOCK * self.draw(np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)))
            return first + self.draw(weights[first : first + BLOCK])
        mass = weights.cumsum()
        return int(mass.searchsorted(self.rng.random() * mass[-1], side="right"))

    def accepts(self, p: float, q: float) -> bool:
        """Keep a token drawn with probability q, where the model gives it p, with probability min(1, p / q)."""
        return self.rng.random() * q < p

    def verify(self, logits: np.ndarray, proposals: list[tuple[int, np.ndarray]]) -> Iterator[Token]:
        """Speculative sampling (arXiv 2211.17192): whatever each q is, the tokens are distributed as p."""
        for row, (token, q) in zip(logits, proposals):
            p = self.distribution(row)
            if not self.accepts(p[token], q[token]):
                yield Token(self.draw(np.maximum(p - q, 0)), "corrected")
                return
            yield Token(token, "drafted")
        yield Token(self.draw(self.distribution(logits[-1])), "plain")


@functools.cache
def _undecodable(tokenizer: str, vocab_size: int) -> np.ndarray:
    return np.array(Tokenizer(tokenizer).unusable(vocab_size), np.int64)


def to_host(logits: Tensor, model: Objective, shortlist: np.ndarray | None = None) -> np.ndarray:
    """With no chance left for the ids that only pad the vocabulary, nor for any outside the logits' `shortlist`."""
    z = logits.float().cpu().numpy()
    if shortlist is not None:
        z, given = np.full(model.cfg.vocab_size, -np.inf, np.float32), z
        z[shortlist] = given
    tokenizer = model.cfg.tokenizer  # a model that was built by hand names none, and may mean anything by its ids
    if isinstance(tokenizer, list):  # a task's own tokens, and then end-of-text
        z[..., len(tokenizer) + 1 :] = -np.inf
    elif tokenizer and len(ids := _undecodable(tokenizer, z.shape[-1])):
        z[..., ids] = -np.inf
    return z


class Drafter:
    """Draws proposals from a method's `draft`, and keeps the cache of that method's own blocks in step."""

    def __init__(self, model: Objective, sampler: Sampler, depth: int, confidence: float, capacity: int) -> None:
        self.model, self.sampler, self.depth, self.confidence = model, sampler, depth, confidence
        self.head, self.shortlist = model.lm.head, None
        if depth and (ids := shortlist_of(model)) is not None:
            self.head, self.shortlist = narrowed(self.head, ids), ids.cpu().numpy()
        self.cache = Cache(capacity)
        self.attends = True  # until its first draft shows otherwise
        self.cached = [0] * min(depth, capacity)  # for each guess, the positions whose keys will not change

    def propose(self, states: States, tokens: list[int], most: int) -> list[tuple[int, np.ndarray]]:
        """Up to `most` tokens to follow `tokens`, each with its q. `states` cover all but the last of `tokens`."""
        end, tokens = len(tokens) - 1, tokens.copy()
        start = self.cache.length = min(*self.cached[:most], end - 1) if self.attends and self.cached else end - 1
        device = self.head.weight.device
        proposals: list[tuple[int, np.ndarray]] = []

        def ahead(k: int) -> Tensor:
            return torch.tensor([tokens[start + k : end + k]], device=device)

        new_states = {name: x[:, start:end] for name, x in states.items()}
        for k, h in enumerate(self.model.draft(new_states, ahead, self.cache)):
            self.cached[k] = max(end - k, 0)  # the last k positions read guesses, which may be rejected
            logits = to_host(self.head(h[0, -1]), self.model, self.shortlist)
            # Decided before the token is drawn: dropping a drawn token for being unlikely would change q.
            if self.confidence and np.exp(logits - logits.max()).sum() * self.confidence > 1:
                break
            q = self.sampler.distribution(logits)
            tokens.append(self.sampler.draw(q))
            proposals.append((tokens[-1], q))
            if len(proposals) == most:
                break
        else:
            del self.cached[len(proposals) :]  # the method has no more guesses than these
        self.attends = bool(self.cache.buffers)
        return proposals

    def restart(self) -> None:
        self.cached = [0] * len(self.cached)


@contextmanager
def decoding(model: Objective) -> Iterator[None]:
    """The settings for one pass."""
    # Inference mode is the quicker, but in it autocast would cast every weight again for each token.
    mode = torch.no_grad() if torch.is_autocast_enabled(model.device.type) else torch.inference_mode()
    with mode, uncompiled(model), without_cudnn_attention():
        yield


def context_length(cfg: Config) -> int:
    """A pretrained model reads more than the sequences that it goes on training with."""
    return max(cfg.seq_len, cfg.max_context)


def can_draft(model: Objective) -> bool:
    tokens = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    with decoding(model):
        return next(model.draft(model.lm.states(tokens), lambda k: tokens), None) is not None


def stop_ids(stop: Stop) -> Collection[int | None]:
    return stop if isinstance(stop, Collection) else [stop]


def generate(
    model: Objective,
    prompt: str | Sequence[int],
    tokens: int,
    sampler: Sampler,
    draft: int | Literal["auto"] = 0,
    confidence: float = 0.0,
    stop: Stop = None,
    head: str = "ntp",
) -> Iterator[Token]:
    """Up to `tokens` tokens after `prompt`, ending before `stop`. `draft` changes their speed, not their distribution.

    "auto" chooses each draft's length, down to none. A draft ends early where its likeliest token has less than
    `confidence`. `prompt` is text or ids, and an empty one starts a document. A long prompt keeps its end, and a full
    context keeps its later half.
    """
    lm, T = for_decoding(model, model.language_model(head), takes_back=bool(draft)), context_length(model.cfg)
    context, device = as_ids(model, prompt)[-T:], lm.head.weight.device
    cache, pacer = Cache(min(T, len(context) + tokens)), None
    drafter = Drafter(model, sampler, LONGEST if draft == "auto" else draft, confidence, cache.capacity)
    store, so_far, packed = Cache(cache.capacity), States(), None  # the drafter reads all the states so far
    most, ends = 0, stop_ids(stop)  # `most` tokens are drafted for the next pass
    while tokens > 0:
        with decoding(model), packing(packed) as packed:  # for one pass: the caller runs at each `yield`
            proposals = drafter.propose(so_far, context, most) if most > 0 else []
            unseen, before = context[cache.length :] + [token for token, _ in proposals], len(context)
            states = lm.states(torch.tensor([unseen], device=device), cache)
            logits = to_host(lm.head(states[lm.reads][0, -len(proposals) - 1 :]), model)
            if draft:
                store.length = cache.length
                so_far = {name: store.extend(name, x) for name, x in states.items()}
            if draft == "auto" and not pacer:
                pacer = Pacer(draft_costs(model, states, drafter.head))
        for token in sampler.verify(logits, proposals):
            if token.id in ends:
                return
            yield token
            context.append(token.id)
            tokens -= 1
        cache.length = len(context) - 1  # the rollback
        if pacer:
            pacer.record(len(proposals), accepted=len(context) - before - 1)
        most = min(pacer.length() if pacer else drafter.depth, tokens - 1, T - len(context))
        if len(context) > T:
            context, cache.length = context[-(T // 2) :], 0
            drafter.restart()


def prompt_ids(tokenizer: Tokenizer, prompt: str, chat: bool = False) -> list[int]:
    """An empty prompt stands for the start of a document. With `chat`, the prompt is a user's turn."""
    try:
        prompt.encode()
    except UnicodeError as error:
        raise UserError("the prompt is not valid UTF-8") from error
    return tokenizer.encode_request(prompt) if chat else tokenizer.encode_prompt(prompt) or [tokenizer.eot]


def as_ids(model: Objective, prompt: str | Sequence[int]) -> list[int]:
    cfg, text = model.cfg, prompt if isinstance(prompt, str) else ""
    try:
        ids = [] if text else [operator.index(token) for token in prompt]  # type: ignore[arg-type]
    except TypeError as error:
        raise UserError("the prompt must be text, or one sequence of token ids") from error
    ids = ids or prompt_ids(Tokenizer(cfg.tokenizer), text)
    if outside := [i for i in ids if not 0 <= i < cfg.vocab_size]:
        raise UserError(f"the prompt has the id {outside[0]}, but this model's ids are 0 to {cfg.vocab_size - 1}")
    return ids
