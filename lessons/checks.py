"""The exercises' checks. Each draws new inputs every time, and its hint never holds the answer.

A function here has the name of the exercise that it checks, and is given the student's.
"""

import math
import random
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import nanofuture as nf

Answer = Callable[..., Any]
RIGHT, TRIES = "Right.", 12
EXERCISES: dict[int, dict[str, Callable[[Answer], None]]] = {}  # by lesson and name


def lesson(number: int) -> Callable[[Callable[[Answer], None]], None]:
    return lambda test: EXERCISES.setdefault(number, {}).update({test.__name__: test})


def outcome(name: str, answer: Answer | None) -> str:
    tests = {name: test for tests in EXERCISES.values() for name, test in tests.items()}
    if name not in tests:
        return f"No exercise is called {name}: keep the name that its cell gave it."
    if answer is None:
        return "Not tried yet."
    before = random.getstate()
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():  # the lesson's own seeds are left as they were
            random.seed()
            torch.default_generator.seed()
            for _ in range(TRIES):
                tests[name](answer)
    except NotImplementedError:
        return "Not tried yet."
    except AssertionError as error:
        return f"Not yet. {error}"
    except Exception as error:
        return f"Not yet. It raised {error!r}"
    finally:
        random.setstate(before)
    return RIGHT


def same(yours: Any, right: Any) -> bool:
    yours, right = (torch.as_tensor(x).detach().double() for x in (yours, right))
    return yours.shape == right.shape and torch.allclose(yours, right, rtol=1e-4, atol=1e-5)


def same_gradients(yours: Tensor, right: Tensor, inputs: list[Tensor]) -> bool:
    gradients = [torch.autograd.grad(loss, inputs, materialize_grads=True) for loss in (yours, right)]
    return all(map(same, *gradients))


def distribution() -> np.ndarray:
    return torch.randn(6, dtype=torch.float64).softmax(0).numpy()


class Heads(nf.Objective):
    """A small model with random weights, and lesson 2's `head_loss`."""

    def __init__(self) -> None:
        super().__init__(nf.Config(layers=2, width=16, ffn=16, seq_len=24, vocab_size=128, tokenizer="bytes"))
        self.lm = nf.Transformer(self.cfg)
        self.heads = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))
        self.n, self.waiting, self.most_waiting = 4, 0, 0  # heads whose backward has not run yet
        for p in self.parameters():
            nn.init.normal_(p, std=0.5)

    def head_loss(self, k: int, z: Tensor, tokens: Tensor) -> Tensor:
        logits = self.lm.head(self.heads[k - 1](z[:, : tokens.size(1) - k]))
        self.waiting += 1
        self.most_waiting = max(self.most_waiting, self.waiting)
        logits.register_hook(lambda _: setattr(self, "waiting", self.waiting - 1))
        return F.cross_entropy(logits.transpose(1, 2), tokens[:, k:])


@lesson(1)
def solve(yours: Answer) -> None:
    centre, *others = random.sample("abcdefgh", 7)
    arms = centre + "".join(others[:3]), centre + "".join(others[3:])
    edges = random.sample([arm[i : i + 2] for arm in arms for i in range(3)], 6)
    question = f"{''.join(edges)}/{centre}{arms[0][-1]}="
    assert yours(question) == arms[0], f"For {question} you have {yours(question)!r}. Which edge ends at the goal?"


@lesson(1)
def shortcut_loss(yours: Answer) -> None:
    arms, nodes = random.randint(2, 9), random.randint(3, 20)
    surprises = [0, math.log(arms), *[0] * (nodes - 1)]
    hint = "At how many tokens must it guess, and how many are scored?"
    assert same(yours(arms, nodes), statistics.mean(surprises)), f"It is wrong for {arms} arms of {nodes}. {hint}"


@lesson(1)
def answer(yours: Answer) -> None:
    model, question = Heads().double(), "".join(random.choices("abcdefgh", k=12)) + "/ab="
    written = nf.generate(model, list(question.encode()), 4, nf.Sampler(temperature=0))
    right = "".join(chr(token.id) for token in written)
    assert yours(model, question) == right, "Return four characters, and let the model read each before the next."


@lesson(2)
def has_target(yours: Answer) -> None:
    row, k = random.choices(range(4), k=random.randint(6, 12)), random.randint(2, 4)
    right = nf.Batch.of(torch.tensor([row]), eot=0).valid(k)[0].tolist()
    assert yours(row, k, 0) == right, f"It is wrong for {row}, k = {k} and an end-of-text of 0."


@lesson(2)
def weighted_backward(yours: Answer) -> None:
    model, tokens, w = Heads().double(), torch.randint(128, (2, 9)), torch.rand(4).tolist()
    visits = []  # of a backward pass to the start of the trunk
    with model.lm.embed.weight.register_hook(lambda _: visits.append(1)):
        yours(model, tokens, w)
    assert len(visits) == 1, f"The trunk's backward ran {len(visits)} times."
    assert model.most_waiting == 1, "Several heads' logits were alive at once."
    z, weights = model.lm.trunk(tokens[:, :-1]), [model.lm.embed.weight, *model.heads.parameters()]
    right = torch.autograd.grad([w[k - 1] * model.head_loss(k, z, tokens) for k in (1, 2, 3, 4)], weights)
    assert all(same(p.grad, g) for p, g in zip(weights, right)), "The gradient differs from that of the weighted sum."


@lesson(2)
def logit_gigabytes(yours: Answer) -> None:
    B, T, V, n = random.randint(1, 8), random.randint(512, 8192), random.randint(10**4, 10**5), random.randint(2, 8)
    for per_head, alive in [(False, n), (True, 1)]:
        right = torch.empty(alive, B, T, V, device="meta").nbytes / 1e9
        assert same(yours(B, T, V, n, per_head), right), f"It is wrong with {per_head=}. A float32 takes 4 bytes."


@lesson(3)
def rollout_loss(yours: Answer) -> None:
    d, layer = random.randint(1, 4), nn.Bilinear(5, 5, 5)
    h, e = (torch.randn(2, 7, 5, requires_grad=True) for _ in range(2))
    errors: list[list[Tensor]] = [[] for _ in range(d)]
    for t in range(7):
        state = h[:, t]
        for i in range(1, min(d, 6 - t) + 1):
            state = layer(state, e[:, t + i])
            errors[i - 1].append(F.smooth_l1_loss(state, h[:, t + i].detach()))
    right, found = torch.stack([torch.stack(step).mean() for step in errors]).mean(), yours(layer, h, e, d)
    assert same(found, right), f"The value is wrong for d = {d}. Step i has a target at T - i positions."
    assert same_gradients(found, right, [h, e]), "The value is right but the gradient is not: check each detach."


@lesson(3)
def kl(yours: Answer) -> None:
    h, h_hat, W = (torch.randn(rows, 8, requires_grad=True) for rows in (5, 5, 11))
    p, q = (torch.distributions.Categorical(logits=x @ W.detach().T) for x in (h.detach(), h_hat))
    right, found = torch.distributions.kl_divergence(p, q).mean(), yours(h, h_hat, W)
    assert same(found, right), "That is not the mean of KL(p || q)."
    assert same_gradients(found, right, [h, h_hat, W]), "Only h_hat may get a gradient."


@lesson(3)
def inverse(yours: Answer) -> None:
    order = torch.randperm(n := random.randint(5, 12))  # the integers modulo n, under other names
    table = torch.empty(n, n, dtype=torch.long)
    table[order[:, None], order] = order[(torch.arange(n)[:, None] + torch.arange(n)) % n]
    g = random.randrange(n)
    assert table[g, yours(table, g)] == order[0], "Find the identity first: it need not be element 0."


@lesson(4)
def window_mean(yours: Answer) -> None:
    h, k = torch.randn(2, 9, 3), random.randint(2, 5)
    weights = torch.ones(9, 9).tril().triu(1 - k)
    right = weights / weights.sum(1, keepdim=True) @ h
    assert same(yours(h, k), right), f"It is wrong for k = {k}. Do the first positions see only what there is?"


@lesson(4)
def reached(yours: Answer) -> None:
    modules = {name: nn.Linear(3, 3) for name in "abcde"}
    used = random.sample(sorted(modules), 3)
    x = torch.randn(3)
    loss = modules[used[0]](modules[used[1]](x)).square().sum() + modules[used[2]](x).detach().sum()
    assert yours(loss, modules) == set(used[:2]), "Return a set of names. A module that is unused gets no gradient."


@lesson(4)
def fraction_that_varies(yours: Answer) -> None:
    x = 3 * torch.randn(8) * random.random() + torch.randn(50, 8)
    right = nf.latent_health("x", [x])["x_spread"]
    assert same(yours(x), right), "Take the mean over the n latents, and sum over the channels."


@lesson(5)
def bag_loss(yours: Answer) -> None:
    y, bag = torch.randn(9), random.sample(range(9), 3)
    right = F.binary_cross_entropy_with_logits(y, F.one_hot(torch.tensor(bag), 9).sum(0).float(), reduction="sum")
    assert same(yours(y, bag), right), "It differs from the binary cross-entropy."
    assert same(yours(y, bag + bag[:1]), right), "A bag is a set: a token counts once."


@lesson(5)
def best_bias(yours: Answer) -> None:
    bags = torch.cat([torch.rand(20, 6) < torch.rand(6), torch.ones(1, 6), torch.zeros(1, 6)]).float()
    bias = yours(bags).detach().requires_grad_()
    F.binary_cross_entropy_with_logits(bias.expand(22, 6), bags).backward()
    assert same(bias.grad, torch.zeros(6)), "A small change to it would still lower the loss."


@lesson(5)
def summary_targets(yours: Answer) -> None:
    tokens = torch.randint(1, 99, (2, random.randint(5, 9)))

    def teacher(x: Tensor) -> Tensor:
        return (x * torch.arange(1, x.size(1) + 1)).cumsum(1)[..., None]  # it depends on the order of reading

    right = torch.stack([teacher(tokens[:, t + 2 :].flip(1))[:, -1] for t in range(tokens.size(1) - 2)], dim=1)
    found = yours(teacher, tokens)
    assert same(found, right), "The teacher reads from the right, and at t it has read x_{t+2} but not x_{t+1}."


@lesson(6)
def product_codes(yours: Answer) -> None:
    codebooks, c = torch.randn(3, 7, 4, dtype=torch.float64), torch.randn(5, 12, dtype=torch.float64)
    right = [[torch.cdist(part[None], book).argmin() for part, book in zip(x.split(4), codebooks)] for x in c]
    assert same(yours(c, codebooks), right), "Segment s is channels s C to (s + 1) C, and uses codebook s alone."


@lesson(6)
def concept_loss(yours: Answer) -> None:
    c_hat, c = (torch.randn(9, 4, requires_grad=True) for _ in range(2))
    document = torch.randint(3, (9,)).sort().values
    errors = [F.mse_loss(c_hat[m], c[m + 1].detach()) for m in range(8) if document[m] == document[m + 1]]
    right, found = torch.stack(errors).mean(), yours(c_hat, c, document)
    assert same(found, right), "Take the mean over the channels, and over the pairs that count."
    assert same_gradients(found, right, [c_hat, c]), "The value is right, but the target must get no gradient."


@lesson(6)
def perplexity(yours: Answer) -> None:
    codes = 2 * torch.randint(random.randint(2, 9), (40,))
    right = torch.distributions.Categorical(codes.bincount().float()).perplexity()
    assert same(yours(codes), right), "An entry that is never used adds nothing to the entropy."


@lesson(7)
def acceptance(yours: Answer) -> None:
    p, q = distribution(), distribution()
    assert same(yours(p, q), 1 - np.abs(p - q).sum() / 2), "Try a drafter that equals p, and one that is certain."


@lesson(7)
def tempting_distribution(yours: Answer) -> None:
    p, q = distribution(), distribution()
    accepted = (p / q).clip(max=1)
    right = q @ (np.diag(accepted) + np.outer(1 - accepted, p))
    assert same(yours(p, q), right), "A token can arrive in two ways: as an accepted draft, or after a rejection."


@lesson(7)
def best_length(yours: Answer) -> None:
    a, cost = random.uniform(0.1, 0.95), random.uniform(0.01, 0.3)
    K = np.arange(17)
    right = ((1 - a ** (K + 1)) / (1 + K * cost)).argmax()
    assert yours(a, cost) == right, f"It is wrong for {a=:.3f} and {cost=:.3f}. A pass always gives one token."


@lesson(8)
def unpaired_interval(yours: Answer) -> None:
    both = torch.randn(2, 5, dtype=torch.float64)
    low, high = yours(*both.tolist())
    assert low < high, "Return the lower end first."
    assert same((low + high) / 2, both[0].mean() - both[1].mean()), "It must be centred on ours − theirs."
    assert same(((high - low) / 2 / 2.306) ** 2, both.var(1).sum() / 5), "Its centre is right, but its width is not."


@lesson(8)
def equal_steps(yours: Answer) -> None:
    steps, one_step = random.randint(100, 900), random.uniform(1e9, 9e9)
    baseline = {"steps": random.randint(100, 900), "flops": random.uniform(1e12, 5e12)}
    found = yours(baseline, {"steps": steps, "flops": steps * one_step})
    assert found == int(found), "Return a whole number."
    assert abs(found * one_step - baseline["flops"]) <= one_step / 2, "The two may have taken different steps."


@lesson(8)
def last_seen(yours: Answer) -> None:
    row, farthest = random.choices(range(4), k=10), random.randint(2, 5)
    right = [(row[t::-1][:farthest] + [-1] * farthest)[:farthest] + [row[t + 1]] for t in range(9)]
    found = yours(nf.Batch.of(torch.tensor([row])), farthest)
    hint = f"It is wrong for {row}, with {farthest=}. Does a shift wrap round?"
    assert same(found, [[earlier.index(earlier[-1]) for earlier in right]]), hint
