"""`--draft auto`: how many tokens to draft next, from what has been accepted so far.

Nothing here reads a clock, so one seed gives one text. The length is chosen before its tokens are drawn, so the text
keeps its distribution. Costs are in plain passes of the model.
"""

import itertools
from collections.abc import Iterable

import torch
from torch import nn

from nanofuture import Cache, Objective, States, Unembedding

LONGEST = 16
# Work is counted in calls of modules, which is most of what one token costs a small model. As much as a call is:
WEIGHTS_A_CALL = 2**16  # reading this many weights of a matrix,
LOGITS_A_CALL = 2**11  # or sampling from this many logits.
# What verifying a draft adds to a pass's calls, and what each of its tokens adds to all of its work.
# These err high, since too low a cost would lose time.
CHECKING, CHECKING_EACH = 0.55, 0.03
ALLOWANCE = 0.01  # what each pass may spend on trying a useless drafter again


def _work(modules: Iterable[nn.Module]) -> float:
    """Of calling each of them once."""
    return sum(1 + (m.weight.numel() / WEIGHTS_A_CALL if isinstance(m, nn.Linear) else 0) for m in modules)


def draft_costs(model: Objective, states: States, draft_head: Unembedding) -> list[float]:
    """What drafting 1, 2, ... tokens adds to a pass. Each token after the second is taken to cost as that one does."""
    token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    sampling = 2 + model.cfg.vocab_size / LOGITS_A_CALL
    called: list[nn.Module] = []
    guesses = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: called.append(module)):
        last = {name: x[:, -1:] for name, x in states.items()}
        for _ in itertools.islice(model.draft(last, lambda _: token, Cache(1)), 2):
            guesses.append(_work([*called, draft_head]) + sampling)
            called.clear()
    modules = list(model.lm.modules())
    plain, checking = _work(modules) + sampling, CHECKING * len(modules)
    lengths = range(1, LONGEST + 1) if guesses else ()
    return [k * CHECKING_EACH + (checking + guesses[0] + (k - 1) * guesses[-1]) / plain for k in lengths]


class Pacer:
    """Drafts the length that promises the most tokens for its cost, but only while drafting has paid for itself."""

    def __init__(self, costs: list[float]) -> None:
        self.costs, self.credit = costs, 2.0  # the passes saved so far; the first few drafts may be unlucky
        self.accepted, self.checked = 3.0, 4.0  # tokens; these are a guess, which the first few drafts outweigh

    def length(self) -> int:
        if self.credit <= 0:
            return 0
        rate, tokens, speeds = self.accepted / self.checked, 1.0, [0.0]
        for k, cost in enumerate(self.costs, 1):
            tokens += rate**k  # the k-th token counts if all before it do
            speeds.append(tokens / (1 + cost))
            if k > 1 and (cost > self.credit or speeds[k] < speeds[k - 1]):
                return k - 1
        return len(self.costs)

    def record(self, drafted: int, accepted: int) -> None:
        if drafted:
            self.credit += accepted - self.costs[drafted - 1]
            self.accepted = 0.9 * self.accepted + accepted  # old drafts fade, since text has easy and hard stretches
            self.checked = 0.9 * self.checked + min(accepted + 1, drafted)
        self.credit = min(self.credit + ALLOWANCE, 6.0)  # so that a drafter that turns bad is soon stopped
