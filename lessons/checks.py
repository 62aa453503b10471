"""The exercises' checks. An answer must give the lesson's worked example, and then the same values and gradients as
the solution, on new random arguments every time. A hint never holds the answer.
"""

import copy
import cProfile
import inspect
import runpy
from collections.abc import Callable
from pathlib import Path
from random import SystemRandom
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, add, nn, randint, randn, tensor

Answer = Callable[..., Any]
RIGHT, TRIES = "Right.", 12
B, T, D, V = 3, 9, 4, 5
random = SystemRandom()  # a lesson's seed neither affects it nor is disturbed by it
SOLUTIONS: dict[str, Answer] = {}
for path in Path(__file__).with_name("solutions").glob("lesson*.py"):
    SOLUTIONS |= runpy.run_path(str(path))


class Exercise(NamedTuple):
    lessons: list[int]
    example: tuple  # the arguments of the example that the lesson works by hand
    by_hand: Any  # and its result, to three decimals
    draw: Callable[[], tuple]  # makes random arguments
    hint: str


def outcome(name: str, answer: Answer | None) -> str:
    if name not in EXERCISES:
        return f"No exercise is called {name}: keep the name that its cell gave it."
    if answer is None:
        return "Not tried yet."
    answer = getattr(answer, "attempt", answer)  # where the solution stands in for it: see course.exercise
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():  # the lesson's own seed is left as it was
            torch.default_generator.seed()
            compare(name, answer)
    except NotImplementedError:
        return "Not tried yet."
    except AssertionError as error:
        return f"Not yet. {error}"
    except Exception as error:
        return f"Not yet. It raised {error!r}"
    return RIGHT


def compare(name: str, answer: Answer) -> None:
    exercise, solution = EXERCISES[name], SOLUTIONS[name]
    with cProfile.Profile() as calls:  # it lists every function that the answer runs
        value, _ = observe(answer, exercise.example)
    calls.create_stats()
    folders = {Path(file).parent.name for file, _, function in calls.stats if function == name}
    assert not folders & {"solutions", "nanofuture"}, f"It runs the project's {name}. Write your own."
    hint = f"A hint, in case it applies: {exercise.hint}"
    yours = torch.as_tensor(value).detach().double().round(decimals=3).tolist()
    assert same(value, exercise.by_hand, 1e-3), f"By hand it is {exercise.by_hand}, but yours gives {yours}. {hint}"

    for _ in range(TRIES):
        arguments = exercise.draw()
        value, gradients = observe(answer, arguments)
        right_value, right_gradients = observe(solution, arguments)
        assert same(value, right_value), f"It gets the worked example, but not other inputs. {hint}"
        for x, got, right in zip(inspect.signature(solution).parameters, gradients, right_gradients):
            assert all(map(same, got, right)), f"The value is right, but not the gradient of {x}: check each detach."


def observe(f: Answer, arguments: tuple) -> tuple[Any, list[list[Tensor]]]:
    """The value of f on a copy of the arguments, and the gradients that each of them gets."""
    arguments = copy.deepcopy(arguments)
    value = f(*arguments)
    assert value is not None, "It returns nothing."
    if isinstance(value, Tensor) and value.requires_grad:
        value.sum().backward()
    gradients = []
    for argument in arguments:
        leaves = argument.parameters() if isinstance(argument, nn.Module) else [argument]
        gradients.append([torch.zeros_like(x) if x.grad is None else x.grad for x in leaves if isinstance(x, Tensor)])
    return value, gradients


def same(yours: Any, right: Any, tolerance: float = 1e-5) -> bool:
    yours, right = (torch.as_tensor(x).detach().double() for x in (yours, right))
    return yours.shape == right.shape and torch.allclose(yours, right, rtol=1e-4, atol=tolerance)


def noise(last: int = D) -> Tensor:
    """Random states or logits, (B, T, last)."""
    return randn(B, T, last, requires_grad=True)


def text() -> Tensor:
    """Random tokens, (B, T+1). The first few are never 0, so a masked loss has something to score."""
    tokens = randint(V, (B, T + 1))
    tokens[0, :5].clamp_(min=1)
    return tokens


def line(*values: float) -> Tensor:
    """One sequence of states with one channel, (1, T, 1)."""
    return tensor(values).float().view(1, -1, 1)


def logits_of(*probabilities: list[float]) -> Tensor:
    return tensor([probabilities]).log()  # (1, T, V)


class Causal(nn.Sequential):
    """Makes each position's output depend on the earlier ones, and on their order, as attention does."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).cumsum(1).cumsum(1) / x.size(1)


def only_once(trunk: Any, gradient: Any) -> None:
    assert trunk.weight.grad is None, "The trunk's backward ran more than once."


class Head(nn.Linear):
    def __init__(self, waiting: set) -> None:
        super().__init__(D, V)
        self.waiting = waiting  # the heads whose backward has not run yet; they all share this set

    def forward(self, z: Tensor) -> Tensor:
        assert not self.waiting, "Several heads' logits were alive at once."
        self.waiting.add(self)
        loss = super().forward(z).square().mean()
        loss.register_hook(lambda _: self.waiting.clear())
        return loss


def trunk_and_heads() -> tuple:
    waiting: set[Head] = set()
    trunk = nn.Linear(D, D)
    trunk.register_full_backward_pre_hook(only_once)
    return trunk, nn.ModuleList(Head(waiting) for _ in range(4)), noise()


def concepts_and_codebook() -> tuple[Tensor, ...]:
    """In float64, so that rounding cannot change which is the nearest."""
    return tuple(randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(B, T, D), (V, D)])


HALF, QUARTER = [1 / 2, 1 / 2], [1 / 4, 3 / 4]  # what token 0 and token 1 get
P_AND_Q = np.array([0.8, 0.2]), np.array([0.5, 0.5])
EXERCISES = {
    "ntp_loss": Exercise(
        [1], (logits_of(HALF, HALF, QUARTER), tensor([[0, 1, 1, 0]]), 2), 1.04,
        lambda: (noise(V), text(), random.randint(1, T)),
        "Position t predicts token t+1, and only the last n positions count.",
    ),
    "shortcut_loss": Exercise(
        [1], (2, 4), 0.139,
        lambda: (random.randint(2, 9), random.randint(3, 20)),
        "At how many tokens must it guess, and how many are scored?",
    ),
    "head_loss": Exercise(
        [2], (logits_of(HALF, QUARTER, HALF), tensor([[0, 1, 1, 0]]), 2), 1.04,
        lambda: (noise(V), text(), random.choice([1, 1, 1, 2, 3, 4])),
        "Which positions have no target? Try k = 1 too.",
    ),
    "per_head_backward": Exercise(
        [2], (lambda x: 2 * x, [lambda z: z**2, lambda z: 3 * z], tensor(1.0, requires_grad=True)), 10,
        trunk_and_heads,
        "Return the sum of the heads' losses.",
    ),
    "shift": Exercise(
        [2], (tensor([[5, 6, 7]]), 1), [[6, 7, 5]],
        lambda: (random.choice([noise(), text()]), random.randint(-3, 3)),
        "Position t gets what was at t+k. Move only the positions.",
    ),
    "valid": Exercise(
        [2], (tensor([[1, 0, 1, 1, 1]]), 2, 0), [[0, 0, 1, 0]],
        lambda: (text(), random.randint(2, 4), 0),
        "An end-of-text belongs to the document that it closes. A sequence may have none.",
    ),
    "masked_head_loss": Exercise(
        [2], (logits_of(HALF, HALF, QUARTER, HALF), tensor([[0, 1, 0, 0, 0]]), 2, 1), 1.386,
        lambda: (noise(V), text(), random.randint(2, 4), 0),
        "Shift the tokens before you drop the last position.",
    ),
    "latent_loss": Exercise(
        [3, 4], (add, line(1, 3, 6), line(9, 1, 1)), 1,
        lambda: (nn.Bilinear(D, D, D), noise(), noise()),
        "The state at t goes with the embedding at t+1.",
    ),
    "rollout_loss": Exercise(
        [3], (add, line(1, 3, 6), line(9, 1, 1), 2), 1.75,
        lambda: (nn.Bilinear(D, D, D), noise(), noise(), random.randint(1, 4)),
        "Step i has a target at T - i positions.",
    ),
    "kl_loss": Exercise(
        [3, 4], (logits_of(QUARTER), logits_of(HALF), torch.eye(2)), 0.144,
        lambda: (noise(), noise(), randn(V, D, requires_grad=True)),
        "p comes from the true state. Sum over the vocabulary, and average over the rest.",
    ),
    "upper_loss": Exercise(
        [4], (lambda h: h, lambda u: u + 1, line(1, 2, 4, 3), 2), 0.75,
        lambda: (Causal(nn.Linear(D, D)), nn.Linear(D, D), noise(), random.randint(1, 4)),
        "Give swa the whole sequence. The last k positions have no target.",
    ),
    "combined_loss": Exercise(
        [4], (lambda h: h, add, logits_of([1, 2]), tensor([[0, 1]])), 0.223,
        lambda: (Causal(nn.Linear(D, D)), nn.Bilinear(D, D, V), noise(), text()),
        "The head takes h and then u, and position t predicts token t+1.",
    ),
    "bags": Exercise(
        [5], (tensor([[0, 1, 2, 0]]), 3, 3), [[[1, 0, 1], [1, 0, 0]]],
        lambda: (text(), random.randint(2, 6), V),
        "A bag runs from t+2 to t+tau, both included, and holds a token once.",
    ),
    "bow_loss": Exercise(
        [5], (tensor([[[1 / 2, 1 / 4]]]).logit(), tensor([[[1.0, 0.0]]])), 0.981,
        lambda: (noise(V), randint(2, (B, T, V)).float()),
        "Sum over the vocabulary, and average over the rest.",
    ),
    "revlm_loss": Exercise(
        [5], (line(6, 4, 9), lambda x: x.cumsum(1).float()[..., None], tensor([[1, 2, 3, 4]])), 0.5,
        lambda: (noise(), Causal(nn.Embedding(V, D)), text()),
        "The teacher reads from the right, and for t it has read x_{t+2} but not x_{t+1}.",
    ),
    "vq_loss": Exercise(
        [6], (line(0, 1, 4), tensor([[1.0], [10.0]])), 3.333,
        concepts_and_codebook,
        "Average over the concepts and the channels.",
    ),
    "revive_loss": Exercise(
        [6], (line(0, 1, 4), tensor([[1.0], [10.0]])), 18,
        concepts_and_codebook,
        "An entry looks through the whole batch. Average over the entries and the channels.",
    ),
    "ncp_loss": Exercise(
        [6], (line(1, 2, 7), line(0, 1, 4)), 2,
        lambda: (noise(), noise()),
        "The last prediction has no target. Average over the channels too.",
    ),
    "acceptance": Exercise(
        [7], P_AND_Q, 0.7,
        lambda: tuple(np.random.default_rng().dirichlet([1] * V, size=2)),
        "Try a drafter that equals p, and one that is certain.",
    ),
    "tempting_distribution": Exercise(
        [7], P_AND_Q, [0.74, 0.26],
        lambda: tuple(np.random.default_rng().dirichlet([1] * V, size=2)),
        "A token can arrive in two ways: as an accepted draft, or after a rejection.",
    ),
    "best_length": Exercise(
        [7], (0.5, 0.25), 1,
        lambda: random.choice([(random.uniform(0.1, 0.95), random.uniform(0.01, 0.3)), (0.1, 0.3), (0.99, 0.01)]),
        "A pass always gives one token, and K may be 0 or 16.",
    ),
    "unpaired_interval": Exercise(
        [8], ([1, 2, 3, 4, 5], [0, 1, 2, 3, 4]), [-1.306, 3.306],
        lambda: tuple(randn(2, 5).tolist()),
        "Return the lower end first, for ours − theirs.",
    ),
    "last_seen_loss": Exercise(
        [8], (logits_of([1 / 4, 1 / 4, 1 / 2], [5 / 8, 1 / 4, 1 / 8]), tensor([[0, 1, 0]])), 1.04,
        lambda: (noise(random.randint(3, 6)), text()),
        "The nearest match counts. Does a shift wrap round?",
    ),
}  # fmt: skip
