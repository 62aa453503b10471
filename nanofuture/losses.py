"""The unembedding, which turns states (B, T, D) into logits (B, T, V), and the losses on those logits.

With a real vocabulary the logits are the largest tensor of a step: 1.6 GB for 4,096 positions and 100,000 tokens. So
each loss is written for the logits of n positions, (n, V), and `Unembedding` calls it on a few positions at a time.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanofuture.batch import shares
from nanofuture.config import Config
from nanofuture.fast.chunked import Chunker, Logits, Term, precise
from nanofuture.fast.gradients import KnownGradients
from nanofuture.fast.packed import when_decoding

PerPosition = Callable[..., Tensor]  # from logits, (n, V), and any targets, to n losses


def token_loss(logits: Tensor, target: Tensor) -> Tensor:
    """-log p(target), (n,): nanoGPT's loss."""
    nats = F.cross_entropy(logits, target, reduction="none")
    return nats


def set_loss(logits: Tensor, bag: Tensor, in_bag: Tensor, bias: Tensor, w: Tensor) -> Tensor:
    """Asks of every token, "is it in this set (the bag)?": binary cross-entropy, weighted by w, (V,).

    `bag` lists tokens, (n, size), and `in_bag` marks those that count, none of them twice. With a logit z, a token
    outside the bag costs softplus(z), and one inside costs softplus(z) - z. So no (n, V) target is needed.
    """
    z = logits + bias  # (n, V)
    all_outside = (w * F.softplus(z)).sum(-1)  # (n,)
    inside = (w[bag] * z.gather(1, bag) * in_bag).sum(-1)  # (n,)
    return all_outside - inside


def distillation_loss(teacher_logits: Tensor, student_logits: Tensor) -> Tensor:
    """PyTorch's KL divergence from a fixed teacher to a student, (n,), for a script that passes none of its own."""
    log_p = teacher_logits.detach().log_softmax(-1)  # (n, V)
    log_q = student_logits.log_softmax(-1)
    return F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)


class Unembedding(nn.Module):
    """Each loss takes states h, (B, T, D), and is a mean over the positions where `valid`, (B, T), is True."""

    def __init__(self, cfg: Config, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(cfg.vocab_size, width).normal_(std=cfg.width**-0.5))  # (V, D)
        self.chunker = Chunker(cfg.logit_chunk, cfg.vocab_size, width)

    def forward(self, h: Tensor) -> Tensor:
        linear = when_decoding(F.linear, self.weight)  # the same function, with a faster kernel on some CPUs
        return linear(h, self.weight)

    def frozen(self, h: Tensor) -> Tensor:
        """The same logits, but their gradient reaches h alone, and not this head."""
        weights = {name: p.detach() for name, p in self.named_parameters()}
        return torch.func.functional_call(self, weights, h)

    def cross_entropy(self, h: Tensor, targets: Tensor, valid: Tensor) -> Tensor:
        """nanoGPT's F.cross_entropy(lm_head(h), targets), for targets (B, T)."""
        return self.loss(token_loss, h, valid, targets)

    def bag_loss(self, h: Tensor, bag: Tensor, in_bag: Tensor, valid: Tensor, bias: Tensor, w: Tensor) -> Tensor:
        """`set_loss`, for `bag` and `in_bag` of shape (B, T, size)."""
        return self.loss(set_loss, h, valid, bag, in_bag, bias, w)

    def loss(self, per_row: PerPosition, h: Tensor, valid: Tensor, *targets: Tensor) -> Tensor:
        """The mean of any loss. `per_row(logits, *targets)` gets fp32 logits, (n, V), and returns n losses.

        Each of `targets`, (B, T, ...), arrives as (n, ...), and a vector arrives whole. For label smoothing:

            def smoothed(logits, target):
                return F.cross_entropy(logits, target, reduction="none", label_smoothing=0.1)

            loss = lm.head.loss(smoothed, h, batch.valid(1), batch.ahead(1))
        """
        logits = Logits(self, h)  # stands for self(h), which is only computed a chunk at a time
        weights = shares(valid, h.dtype)  # (B, T)
        term = Term(per_row, weights, [logits], targets)  # stands for (weights * per_row(logits, *targets)).sum()
        return self.chunker.sums([term])[0]

    def cross_entropy_and_kl(
        self,
        h: Tensor,
        targets: Tensor,
        valid: Tensor,
        students: Sequence[tuple[Tensor, Tensor]],
        kl: PerPosition = distillation_loss,
    ) -> list[Tensor]:
        """The cross-entropy of h, then the mean of kl(h's logits, a student's) for each (state, mask) in `students`.

        They come together because they share the logits of h.
        """
        logits = Logits(self, h)
        terms = [Term(token_loss, shares(valid, h.dtype), [logits], [targets])]
        for student, mask in students:
            # The head must not learn from the KL, or it could shrink until both distributions are uniform.
            student_logits = Logits(self.frozen, student)
            terms.append(Term(kl, shares(mask, h.dtype), [logits, student_logits], []))
        return self.chunker.sums(terms)

    @torch.no_grad()
    def score(self, h: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """For evaluation: each position's negative log-likelihood of its target, and its most likely token.

        It does not call `token_loss`, so that runs with different training losses can still be compared.
        """
        nlls, best, n = [], [], self.chunker.rows_at_once(h.device)
        for x, target in zip(h.flatten(0, 1).split(n), targets.flatten().split(n)):
            logits = precise(self(x))  # (n, V); `precise` turns bf16 into fp32
            nlls.append(F.cross_entropy(logits, target, reduction="none"))
            best.append(logits.argmax(-1))
        return torch.cat(nlls).view_as(targets), torch.cat(best).view_as(targets)


def with_gradients(value: Tensor, gradients: dict[Tensor, Tensor]) -> Tensor:
    """A scalar equal to `value`, whose backward gives each tensor x the gradient gradients[x], and carries on from x.

    It lets `forward` work out some gradients early, while the loop still calls `.backward()` once.
    """
    return KnownGradients.apply(value.detach(), list(gradients.values()), *gradients)
