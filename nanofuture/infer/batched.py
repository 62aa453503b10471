"""Many sequences at once. A pass reads every weight whatever the batch, so this is far quicker than one at a time.

The sequences of a batch are always equally long: the first pass reads as far as the shortest prompt, and one whose
prompt goes on takes its next token from there. So no padding, mask or position ids are needed, and any model will do.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from nanofuture import Cache, Objective, UserError
from nanofuture.fast.allocator import release_memory
from nanofuture.fast.onednn import packing
from nanofuture.infer.checks import for_decoding
from nanofuture.infer.decode import Sampler, Stop, as_ids, context_length, decoding, stop_ids, to_host

CACHE_BYTES = 2**29  # the keys and values of one batch, and its logits
MOST_SEQUENCES = 512


def generate_batch(
    model: Objective,
    prompts: Sequence[str | Sequence[int]],
    tokens: int | Sequence[int],
    samplers: Sequence[Sampler],
    stop: Stop = None,
    head: str = "ntp",
    done: Callable[[int, list[int]], bool] | None = None,
) -> list[list[int]]:
    """For each prompt, the ids that `generate` gives with its sampler. `done(i, ids so far)` may end the i-th early."""
    if len(samplers) != len(prompts):
        raise UserError(f"there are {len(prompts)} prompts and {len(samplers)} samplers; give one for each")
    T = context_length(model.cfg)
    contexts = [as_ids(model, prompt)[-T:] for prompt in prompts]
    budgets = [tokens] * len(prompts) if isinstance(tokens, int) else tokens
    made: list[list[int]] = [[] for _ in prompts]

    def add(i: int, logits: np.ndarray) -> bool:
        """One token to sequence i. Returns whether it goes on."""
        token = samplers[i].draw(samplers[i].distribution(logits))
        if token in stop_ids(stop):
            return False
        contexts[i].append(token)
        made[i].append(token)
        return len(made[i]) < budgets[i] and not (done and done(i, made[i]))

    lengths = {i: min(len(contexts[i]) + budget, T) for i, budget in enumerate(budgets) if budget > 0}
    with packing():
        for batch in _batches(model, lengths):
            _decode(model, head, batch, contexts, max(lengths[i] for i in batch), add)
            release_memory()
    return made


def _batches(model: Objective, lengths: dict[int, int]) -> Iterator[list[int]]:
    """The keys of `lengths`, in groups of similar length whose cache fits in CACHE_BYTES."""
    cfg, batch = model.cfg, list[int]()
    per_token = 2 * cfg.layers * cfg.kv_heads * (cfg.head_dim or cfg.width // cfg.heads)
    for i in sorted(lengths, key=lengths.__getitem__):
        size = 4 * (len(batch) + 1) * (lengths[i] * per_token + cfg.vocab_size)
        if batch and (size > CACHE_BYTES or len(batch) == MOST_SEQUENCES):
            yield batch
            batch = []
        batch.append(i)
    if batch:
        yield batch


def _decode(
    model: Objective, head: str, rows: list[int], contexts: list[list[int]], capacity: int, add: Callable
) -> None:
    lm, T = for_decoding(model, model.language_model(head)), context_length(model.cfg)
    device, cache = lm.head.weight.device, Cache(capacity)
    going, n = set(rows), min(len(contexts[i]) for i in rows)  # the next pass reads up to position n
    while going:
        with decoding(model):
            if len(going) <= 0.9 * len(rows):  # dropping the finished ones copies the cache, so it waits for several
                kept = torch.tensor([place for place, i in enumerate(rows) if i in going], device=device)
                for key, buffer in cache.buffers.items():
                    cache.buffers[key] = buffer[: len(kept)].copy_(buffer[kept])
                rows = [i for i in rows if i in going]
            unseen = [contexts[i][cache.length : n] if i in going else [0] * (n - cache.length) for i in rows]
            h = lm.states(torch.tensor(unseen, device=device), cache)[lm.reads][:, -1]  # (rows, D)
            due = [place for place, i in enumerate(rows) if i in going and len(contexts[i]) == n]  # past their prompts
            logits = to_host(lm.head(h[due]), model)
        going -= {rows[place] for place, z in zip(due, logits) if not add(rows[place], z)}
        cache.length, n = n, n + 1
        if n > T:  # as in `generate`, a full context keeps its later half
            cache.length, n = 0, T // 2
            for i in going:
                contexts[i] = contexts[i][-n:]
