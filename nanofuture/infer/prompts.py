"""Continues text, which may end where no token would.

A model that knows " river" has never seen " ri" followed by "ver", nor a lone space before a word. So the prompt's last
tokens are taken back, and the model chooses among the tokens that begin with their text (token healing).
"""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from nanofuture.data.tokenizer import Tokenizer
from nanofuture.infer.decode import Sampler, Token, decoding, generate
from nanofuture.objective import Objective

BACK = 8  # the most tokens that are taken back; " riv" may be " r" and "iv"


def continue_text(
    model: Objective, tokenizer: Tokenizer, prompt: list[int], tokens: int, sampler: Sampler, **options: Any
) -> Iterator[tuple[str, Token | None]]:
    """The new text, with the token that completes each piece of it. `options` are those of `generate`."""
    added, first = b"", []
    if tokens > 0:
        prompt, added = heal(model, tokenizer, prompt, sampler, options.get("head", "ntp"))
        first = [Token(prompt[-1], "plain")] if added else []
    rest = generate(model, prompt, tokens - len(first), sampler, stop=tokenizer.eot, **options)
    made, again = itertools.tee(rest)
    parts = itertools.chain([added] if added else [], (tokenizer.vocabulary.get(token.id, b"") for token in made))
    return itertools.zip_longest(tokenizer.stream_bytes(parts), itertools.chain(first, again))  # type: ignore[return-value]


def heal(
    model: Objective, tokenizer: Tokenizer, prompt: list[int], sampler: Sampler, head: str = "ntp"
) -> tuple[list[int], bytes]:
    """Ids whose text begins with the prompt's, drawn by their probability, and the bytes that they add to it."""
    prompt, tail = prompt[-model.cfg.seq_len :], b""
    endings: dict[int, tuple[bytes, list[int]]] = {}  # by position: the text from there on, and the ids that cover it
    for position in reversed(range(max(len(prompt) - BACK, 0), len(prompt))):
        if prompt[position] not in tokenizer.vocabulary:
            break
        tail = tokenizer.vocabulary[prompt[position]] + tail
        if ids := _beginning_with(tokenizer, tail):
            endings[position] = tail, ids
    if sum(len(ids) for _, ids in endings.values()) < 2:
        return prompt, b""

    lm, start = model.language_model(head), min(endings)
    context = prompt[:-1] if start else [tokenizer.eot, *prompt[:-1]]  # a first token follows the end of a document
    with decoding(model, lm.head.weight.device.type):
        h = lm.states(torch.tensor([context], device=lm.head.weight.device))[lm.reads][0, start - len(prompt) :]
        log_p = lm.head(h).float().log_softmax(-1).cpu().numpy()  # row i predicts position start + i

    scores, positions, so_far = np.full(log_p.shape[1], -np.inf), np.zeros(log_p.shape[1], int), 0.0
    for position, row in enumerate(log_p, start):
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
