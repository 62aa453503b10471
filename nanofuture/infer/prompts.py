"""Continues text, which may end where no token would.

A model that knows " river" has never seen " ri" followed by "ver", nor a lone space before a word. So the prompt's last
tokens are taken back, and the model chooses among the tokens that begin with their text (token healing).

That asks the model about positions inside the prompt. Training on prompts and answers never scores those, so such a
model reads a prompt as it is, and so does any model where the prompt is written in a template.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from nanofuture import Config, Objective
from nanofuture.data.task_files import is_task
from nanofuture.data.tokenizer import Tokenizer
from nanofuture.infer.batched import generate_batch
from nanofuture.infer.decode import Sampler, Token, context_length, decoding, generate

BACK = 8  # the most tokens that are taken back; " riv" may be " r" and "iv"
Endings = dict[int, tuple[bytes, list[int]]]  # by position: the prompt's text from there on, and the ids that cover it


def reads_whole_prompts(cfg: Config) -> bool:
    return cfg.whole_prompts or is_task(cfg)


def continue_text(
    model: Objective, tokenizer: Tokenizer, prompt: list[int], tokens: int, sampler: Sampler, **options: Any
) -> Iterator[tuple[str, Token | None]]:
    """The new text, with the token that completes each piece of it. `options` are those of `generate`."""
    added, first = b"", []
    if tokens > 0:
        [(prompt, added)] = heal(model, tokenizer, [prompt], [sampler], options.get("head", "ntp"))
        first = [Token(prompt[-1], "plain")] if added else []
    rest = generate(model, prompt, tokens - len(first), sampler, stop=tokenizer.ends, **options)
    made, again = itertools.tee(rest)
    parts = itertools.chain([added] if added else [], (tokenizer.vocabulary.get(token.id, b"") for token in made))
    return itertools.zip_longest(tokenizer.stream_bytes(parts), itertools.chain(first, again))  # type: ignore[return-value]


def continue_texts(
    model: Objective,
    tokenizer: Tokenizer,
    prompts: list[list[int]],
    tokens: Sequence[int],
    samplers: list[Sampler],
    head: str = "ntp",
    until: Sequence[Sequence[str]] = (),
) -> list[str]:
    """Each prompt's new text, in batches. The i-th has up to tokens[i], and ends before any string in until[i]."""
    healed = heal(model, tokenizer, prompts, samplers, head)

    def text(i: int, ids: list[int]) -> str:
        parts = [healed[i][1] if tokens[i] else b"", *(tokenizer.vocabulary.get(token, b"") for token in ids)]
        return b"".join(parts).decode(errors="replace")

    def ended(i: int, ids: list[int]) -> bool:
        so_far = text(i, ids)
        return any(stop in so_far for stop in until[i])

    left = [n - bool(added) for n, (_, added) in zip(tokens, healed)]
    starts = [ids for ids, _ in healed]
    made = generate_batch(model, starts, left, samplers, tokenizer.ends, head, ended if until else None)
    texts = [text(i, ids) for i, ids in enumerate(made)]
    for i, stops in enumerate(until):
        for stop in stops:
            texts[i] = texts[i].partition(stop)[0]
    return texts


def heal(
    model: Objective, tokenizer: Tokenizer, prompts: list[list[int]], samplers: list[Sampler], head: str = "ntp"
) -> list[tuple[list[int], bytes]]:
    """For each prompt, ids whose text begins with its own, drawn by their probability, and the bytes that they add."""
    lm, T = model.language_model(head), context_length(model.cfg)
    healed = []
    for prompt, same in itertools.groupby(zip(prompts, samplers), key=lambda job: job[0][-T:]):  # it is read once
        endings = {} if reads_whole_prompts(model.cfg) else _endings(tokenizer, prompt)
        if sum(len(ids) for _, ids in endings.values()) <= 1:
            healed += [(prompt, b"") for _ in same]
            continue
        context = ([] if min(endings) else [tokenizer.eot]) + prompt[:-1]  # a first token follows the end of a document
        with decoding(model):
            h = lm.states(torch.tensor([context], device=model.device))[lm.reads][0]  # (positions, D)
            logits = lm.head(h[min(endings) - len(prompt) :])  # for the positions from the first ending on
        log_p = logits.float().log_softmax(-1).cpu().numpy()
        healed += [_choose(tokenizer, prompt, endings, log_p, sampler) for _, sampler in same]
    return healed


def _endings(tokenizer: Tokenizer, prompt: Sequence[int]) -> Endings:
    if tokenizer.model and tokenizer.model.special.intersection(prompt[len(tokenizer.start) :]):
        return {}
    endings, tail = {}, b""
    for position in reversed(range(max(len(prompt) - BACK, 0), len(prompt))):
        if prompt[position] not in tokenizer.vocabulary:
            break
        tail = tokenizer.vocabulary[prompt[position]] + tail
        if ids := _beginning_with(tokenizer, tail):
            endings[position] = tail, ids
    return endings


def _choose(
    tokenizer: Tokenizer, prompt: list[int], endings: Endings, log_p: np.ndarray, sampler: Sampler
) -> tuple[list[int], bytes]:
    scores, positions, so_far = np.full(log_p.shape[1], -np.inf), np.zeros(log_p.shape[1], int), 0.0
    for position, row in enumerate(log_p, min(endings)):
        covering = np.array(endings[position][1] if position in endings else [], int)
        better = covering[so_far + row[covering] > scores[covering]]
        scores[better], positions[better] = so_far + row[better], position
        so_far += float(row[prompt[position]])  # a later ending keeps the prompt's own token here
    token = sampler.draw(sampler.distribution(scores))
    position = int(positions[token])
    return [*prompt[:position], token], tokenizer.vocabulary[token].removeprefix(endings[position][0])


def _beginning_with(tokenizer: Tokenizer, text: bytes) -> list[int]:
    ranked = tokenizer.alphabetical
    following = itertools.islice(ranked, bisect.bisect_left(ranked, (text, 0)), None)
    return [i for _, i in itertools.takewhile(lambda entry: entry[0].startswith(text), following)]
