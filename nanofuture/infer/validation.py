"""Validation metrics. docs/evaluation.md defines each."""

import itertools
import math
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from nanofuture import Batch, Objective, States, masked_mean
from nanofuture.base.arguments import plain
from nanofuture.base.ranks import rank, ranks, summed
from nanofuture.data.corpus import Corpus
from nanofuture.data.examples import TaskCorpus
from nanofuture.fast.compiling import autocast_once, uncompiled, without_cudnn_attention
from nanofuture.fast.onednn import packing
from nanofuture.infer.answers import accuracies, prompt_lengths
from nanofuture.infer.batched import generate_batch
from nanofuture.infer.decode import Drafter, Sampler, can_draft, to_host
from nanofuture.infer.shortlist import narrowed, shortlist_of

HORIZON = 8  # the longest draft that is scored
SAMPLE_TOKENS = 2**14  # what a method's own `evaluate` sees


@contextmanager
def evaluating(model: Objective) -> Iterator[None]:
    training = model.training
    with torch.no_grad(), autocast_once(model), uncompiled(model), without_cudnn_attention(), packing():
        model.eval()
        try:
            yield
        finally:
            model.train(training)


def validate(model: Objective, corpus: Corpus, tokens: int = 0, head: str = "ntp") -> dict[str, Any]:
    """Loss and bits per byte over `tokens` of the validation split (0: all of it), then the method's own metrics."""
    lm, device = model.language_model(head), model.device
    metrics = {}
    with evaluating(model):
        if model.left_to_right:
            totals = torch.zeros(3, dtype=torch.float64)
            for batch in corpus.validation(model.cfg, tokens, rank(), ranks()):
                batch = batch.to(device)
                valid = batch.valid(1)  # a prompt and its padding need no logits
                h, targets = lm.states(batch.inputs)[lm.reads][valid], batch.ahead(1)[valid]  # (n, D) and (n,)
                nats = lm.head.score(h[None], targets[None])[0][0].cpu()
                size = corpus.tokenizer.lengths[targets.cpu().numpy()].sum()
                totals += torch.tensor([nats.double().sum().item(), len(nats), size], dtype=torch.float64)
            total, count, size = summed(totals).tolist()
            metrics = {"val_loss": total / count, "val_bpb": total / size / math.log(2)}
            if isinstance(corpus, TaskCorpus) and corpus.has_accuracy:
                metrics |= accuracies(model, lm, corpus, tokens)
        most = min(tokens or SAMPLE_TOKENS, SAMPLE_TOKENS) if model.cfg.pretrained else SAMPLE_TOKENS
        sample = [batch.to(device) for batch in corpus.validation(model.cfg, most)]
        metrics |= {name: plain(value) for name, value in model.evaluate(sample).items()}
        if model.cfg.freeze:  # val_loss may never move, so this tells which checkpoint is the best
            metrics["val_objective"] = _objective(model, sample)
        return metrics


def loss_on(model: Objective, batch: Batch) -> float:
    """Validation's next-token loss on any batch, averaged as in training."""
    lm, total = model.lm, 0.0
    with evaluating(model):
        for part in batch.to(model.device).split(model.cfg.micro_batch):
            nats = lm.head.score(lm.states(part.inputs)[lm.reads], part.ahead(1))[0]
            total += masked_mean(nats, part.valid(1)).item() * len(part)
    return total / len(batch)


def _objective(model: Objective, batches: list[Batch]) -> float:
    """The loss that `forward` returns."""
    losses = [tree_leaves(model(batch))[0].item() * len(batch) for batch in batches]
    return sum(losses) / sum(map(len, batches))


def max_attention_logit(model: Objective, corpus: Corpus) -> float:
    """The largest score before any attention's softmax, over the first 512 positions of a sample of rows."""
    found = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is F.scaled_dot_product_attention:
                q, k = (x.float() for x in args[:2])  # (B, heads, T, C)
                scores = q @ k.repeat_interleave(q.size(1) // k.size(1), dim=1).mT * q.size(-1) ** -0.5
                found.append(scores.tril().max().item())
            return function(*args, **kwargs or {})

    with evaluating(model), Watch():
        for batch in corpus.validation(model.cfg, SAMPLE_TOKENS):
            model.lm.states(batch.inputs[:, :512].to(model.device))
    return max(found, default=0.0)


def _likeliest_draft(model: Objective, h: torch.Tensor) -> torch.Tensor:
    """As in decoding, it is taken from the shortlist, if there is one."""
    ids, unscored = shortlist_of(model), h.new_zeros(h.shape[:2], dtype=torch.long)
    if ids is None:
        return model.lm.head.score(h, unscored)[1]
    return ids[narrowed(model.lm.head, ids).score(h, unscored)[1]]


def _own_guesses(model: Objective, states: States, batch: Batch) -> Iterator[torch.Tensor]:
    """Each draft's likeliest token, (B, T), when it reads the true next token and after that its own guesses."""
    tokens = [batch.ahead(1)]
    for h in model.draft(states, lambda k: tokens[k - 1]):
        tokens.append(_likeliest_draft(model, h))
        yield tokens[-1]


def draft_on_real_text(model: Objective, corpus: Corpus, tokens: int = 0) -> dict[str, float | list[float]]:
    """For K = 1..8, a draft that read the true tokens, or its own, against the model itself K positions later."""
    totals = torch.zeros(HORIZON, 5, dtype=torch.float64)
    with evaluating(model):
        for batch in corpus.validation(model.cfg, tokens):
            batch = batch.to(model.device)
            states = model.lm.states(batch.inputs)
            true_nats, true_best = model.lm.head.score(states[model.lm.reads], batch.ahead(1))
            drafts = zip(range(1, HORIZON + 1), model.draft(states, batch.ahead), _own_guesses(model, states, batch))
            for k, h, own_best in drafts:
                nats, best = model.lm.head.score(h, batch.ahead(k + 1))
                best = best if shortlist_of(model) is None else _likeliest_draft(model, h)
                valid, later = batch.valid(k + 1), true_best.roll(-k, 1)
                columns = (valid, best == later, own_best == later, nats, nats - true_nats.roll(-k, 1))
                totals[k - 1] += torch.stack([column[valid].cpu().double().sum() for column in columns])
    totals = totals[totals[:, 0] > 0]
    match, own, rollout, excess = (totals[:, 1:] / totals[:, :1]).T.tolist()
    averages = {"avg_match": statistics.fmean(match[:4]), "own_avg_match": statistics.fmean(own[:4])} if match else {}
    return {**averages, "draft_match": match, "own_draft_match": own, "rollout_ce": rollout, "excess_ce": excess}


def held_out_prompts(model: Objective, corpus: Corpus, n: int) -> list[list[int]]:
    """The first quarter of n validation rows, evenly spread; or n of a task's test prompts."""
    T = model.cfg.seq_len
    if isinstance(corpus, TaskCorpus):
        batches = corpus.validation(model.cfg, n * T)
        prompts = [row[:length] for b in batches for row, length in zip(b.tokens.tolist(), prompt_lengths(b).tolist())]
        return prompts[:: max(len(prompts) // n, 1)][:n]
    return [row for b in corpus.validation(model.cfg, n * T) for row in b.tokens[:, : max(T // 4, 1)].tolist()]


def has_acceptance_length(model: Objective, corpus: Corpus) -> bool:
    """An aligned task's answers are never decoded."""
    with evaluating(model):
        return not (isinstance(corpus, TaskCorpus) and corpus.task.aligned) and can_draft(model)


def accepted_per_step(model: Objective, corpus: Corpus, temperature: float, prompts: int = 16) -> float:
    """The acceptance length: tokens gained in a verifying pass, the verifier's own included.

    Drafts do not change the text, so it is sampled first, in batches, and the passes are then replayed along it.
    """
    T, given = model.cfg.seq_len, held_out_prompts(model, corpus, prompts)
    ends = corpus.tokenizer.ends if isinstance(corpus, TaskCorpus) else ()
    # Passes begin up to this far into a sample, so that on text the last has room for a whole draft.
    lasts = [min(T - len(prompt) if ends else min(T // 2, T - len(prompt) - HORIZON - 1), 128) for prompt in given]
    budgets = [min(max(last, 0) + HORIZON + 2, T + 1 - len(prompt)) for prompt, last in zip(given, lasts)]
    samplers, gains = [Sampler(temperature, stream=i) for i in range(len(given))], list[int]()
    with evaluating(model):
        made = generate_batch(model, given, budgets, samplers, done=lambda _, ids: ids[-1] in ends)
        for prompt, ids, last, sampler in zip(given, made, lasts, samplers):
            gains += _replayed(model, prompt + ids, len(prompt), len(prompt) + max(last, 0), sampler)
    return statistics.fmean(gains or [1])


def _replayed(model: Objective, text: list[int], t: int, last: int, sampler: Sampler) -> Iterator[int]:
    """The tokens that each pass would gain, from the one that drafts after text[t] to any that begins at `last`.

    A token x comes out with probability p(x), and as an accepted draft with min(p(x), q(x)). So once it has come out,
    it was a draft with probability min(1, q(x) / p(x)).
    """
    batch, drafter = Batch.of(torch.tensor([text])).to(model.device), Drafter(model, sampler, HORIZON, 0.0, HORIZON)
    states, first = model.lm.states(batch.inputs), t
    logits = to_host(model.lm.head(states[model.lm.reads][0, first:]), model)  # row i predicts text[first + i + 1]
    drafts = [h[0] for h in itertools.islice(model.draft(states, batch.ahead), HORIZON)]  # each (T, D)
    while t <= last and t + 1 < len(text):
        gain = 1
        for h in drafts[: len(text) - t - 2]:  # the text's last token ends a pass, drafted or not
            x = text[t + gain]
            p = sampler.distribution(logits[t + gain - 1 - first])[x]
            q = sampler.distribution(to_host(drafter.head(h[t - 1]), model, drafter.shortlist))[x]
            if not sampler.accepts(q, p):
                break
            gain += 1
        yield gain
        t += gain


def latent_health(name: str, latents: list[torch.Tensor]) -> dict[str, float]:
    """Two signs of collapse in rows (n, D): how many directions they vary in, and how much of them varies at all."""
    x = torch.cat(latents).cpu().double()
    variances = torch.linalg.eigvalsh(x.T.cov(correction=0).nan_to_num()).clamp(min=1e-30)
    rank = torch.special.entr(variances / variances.sum()).sum().exp()
    spread = variances.sum() / x.square().sum(1).mean()
    return {f"{name}_rank": rank.item(), f"{name}_spread": spread.item()}
