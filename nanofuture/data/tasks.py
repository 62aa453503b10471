"""Tasks on which next-token prediction does badly. A row is a prompt and its answer, one character a token."""

import re
import string
from typing import Any

import numpy as np
from numpy.random import RandomState  # its streams are frozen, so a run resumes under any numpy

from nanofuture.base.errors import UserError

LABELS = np.frombuffer((string.ascii_letters + string.digits + "!#$%&()*+,-.:;<>?@[]^_{|}~").encode(), np.uint8)


class Task:
    kind: str  # "star" or "siblings"
    name: str  # as --data spells it
    prompt: int  # tokens that are given
    answer: int  # tokens that are scored, end-of-text aside
    temperature: float  # at which answers are written for `accuracy`
    tiny: dict[str, Any]  # the flags that suit it at --size tiny

    def draw(self, rng: RandomState, n: int, held_out: bool) -> np.ndarray:
        """n rows, (n, prompt + answer)."""
        raise NotImplementedError

    def solved(self, written: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        """Which of the answers that a model wrote are right, given the ones that were drawn. Both are (n, answer)."""
        raise NotImplementedError

    def defaults(self, size: str) -> dict[str, Any]:
        """For the flags that all objectives share. A script's own are in its `Config.task_defaults`."""
        flags = dict(seq_len=max(self.prompt + self.answer, 8), micro_batch=1024)  # 8 leaves room to pool or look ahead
        return flags | (self.tiny if size == "tiny" else {})


class Star(Task):
    """Path-star (arXiv 2403.06963): `ab ac bd ce` in any order, then `/`, start and goal, `=`, and the path `ace`.

    Each node of the path but the second can be looked up from the one before it. Under teacher forcing, next-token
    prediction learns that shortcut, and is left guessing the arm.
    """

    kind, temperature = "star", 0.0
    tiny = dict(
        layers=6, width=64, ffn=64, heads=4, kv_heads=4, split_qkv=True,
        batch_size=32, steps=1600, lr=3e-3, decay=0.25, weight_decay=0.5,
        eval_every=200, eval_tokens=20_000, save_every=1000,
    )  # fmt: skip

    def __init__(self, arms: int, length: int, labels: int | None = None) -> None:
        """`labels` is how many names the nodes draw theirs from; unset: the least multiple of 8 that will do."""
        self.name = f"star-{arms}-{length}" + ("" if labels is None else f"-{labels}")
        self.arms, self.nodes = arms, 1 + arms * (length - 1)
        if arms < 2 or length < 2 or self.nodes > len(LABELS):
            raise UserError(
                f"{self.name} needs at least 2 arms of at least 2 nodes, and at most {len(LABELS)} nodes in all"
            )
        self.labels = -(-self.nodes // 8) * 8 if labels is None else labels
        fewest = max(self.nodes, 8)  # with fewer, there may be no graph to hold out
        if not fewest <= self.labels <= len(LABELS):
            raise UserError(f"{self.name} needs between {fewest} and {len(LABELS)} labels")
        self.prompt, self.answer = 2 * (self.nodes - 1) + 4, length
        self.edge_keys = RandomState(0).randint(10, size=(256, 256))

    def draw(self, rng: RandomState, n: int, held_out: bool) -> np.ndarray:
        arms = np.empty((0, self.arms, self.answer), np.uint8)
        while len(arms) < n:
            nodes = LABELS[rng.rand(2 * n, self.labels).argsort()[:, : self.nodes]]
            centre = nodes[:, :1, None].repeat(self.arms, axis=1)
            found = np.concatenate([centre, nodes[:, 1:].reshape(2 * n, self.arms, -1)], axis=2)
            # A tenth of all graphs is held out, whatever the order of the edges and whichever arm is asked for.
            test = self.edge_keys[found[..., :-1], found[..., 1:]].sum((1, 2)) % 10 == 0
            arms = np.concatenate([arms, found[test == held_out]])[:n]
        edges = np.stack([arms[..., :-1], arms[..., 1:]], axis=-1).reshape(n, -1, 2)
        edges = np.take_along_axis(edges, rng.rand(n, self.nodes - 1).argsort()[..., None], axis=1)
        path = arms[:, 0]
        return np.hstack([edges.reshape(n, -1), _column("/", n), path[:, [0, -1]], _column("=", n), path])

    def solved(self, written: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        return (written == drawn).all(1)

    def read(self, text: str) -> tuple[list[str], str]:
        """A typed question's arms, in alphabetical order, and its path. The path may be typed too."""
        question, typed = text.strip()[: self.prompt], text.strip()[self.prompt :]
        edges, ends = question[:-4], question[-3:-1]
        onward = dict(zip(edges[::2], edges[1::2]))
        arms = sorted(u + v for u, v in zip(edges[::2], edges[1::2]) if u == ends[0])
        for _ in range(self.answer - 2):
            arms = [arm + onward.get(arm[-1], "") for arm in arms]
        nodes, labels = set("".join(arms)), LABELS[: self.labels].tobytes().decode()
        paths = [arm for arm in arms if arm[-1] == ends[1]]
        spelled = len(question) == self.prompt and question[-4::3] == "/="
        if not (spelled and len(arms) == self.arms and len(nodes) == self.nodes and nodes <= set(labels) and paths):
            example = self.draw(RandomState(0), 1, held_out=True)[0, : self.prompt].tobytes().decode()
            raise UserError(
                f"that is no question of {self.name}: give the edges of {self.arms} arms of {self.answer} nodes, "
                f"named from {labels}, then /, the start, an arm's end and =, as in {example}"
            )
        if not paths[0].startswith(typed):
            raise UserError(f"the path of that graph is {paths[0]}, not {typed}; it can be left out")
        return arms, paths[0]


class Siblings(Task):
    """Sibling discovery (arXiv 2504.15266): `=`, then two children and their parent from each of K components.

    The families are never shown; they must be learned. Every component deals the same children to its parents in a
    way of its own, so the other components say nothing about any one choice.
    """

    kind, temperature = "siblings", 1.0
    tiny = dict(layers=2, width=64, ffn=128, batch_size=64, steps=400, lr=1e-2, eval_every=20, eval_tokens=8000)
    PARENTS, CHILDREN = 10, 6  # children of each parent

    def __init__(self, components: int) -> None:
        self.name, self.prompt, self.answer = f"siblings-{components}", 1, 3 * components
        if not 1 <= components <= 1000:
            raise UserError(f"{self.name} needs between 1 and 1000 components")
        self.parents, children = np.split(LABELS[: self.PARENTS * (1 + self.CHILDREN)], [self.PARENTS])
        dealt = RandomState(0).rand(components, len(children)).argsort()
        self.families = children[dealt].reshape(components, self.PARENTS, self.CHILDREN)

    def draw(self, rng: RandomState, n: int, held_out: bool) -> np.ndarray:
        K = len(self.families)
        parent = rng.randint(self.PARENTS, size=(n, K, 1))
        pair = rng.rand(n, K, self.CHILDREN).argsort()[..., :2]
        siblings = self.families[np.arange(K)[:, None], parent, pair]
        return np.hstack([_column("=", n), np.concatenate([siblings, self.parents[parent]], axis=2).reshape(n, -1)])

    def solved(self, written: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        first, second, parent = written.reshape(len(written), -1, 3).transpose(2, 0, 1)[..., None]  # (n, K, 1)
        named = parent == self.parents  # (n, K, parents)
        has_first, has_second = ((self.families == child[..., None]).any(-1) for child in (first, second))
        return (named & has_first & has_second & (first != second)).any(-1).all(-1)


def _column(character: str, n: int) -> np.ndarray:
    return np.full((n, 1), ord(character), np.uint8)


def find_task(data: str) -> Task | None:
    if match := re.fullmatch(r"star-(\d+)-(\d+)(?:-(\d+))?", data):
        return Star(*(int(number) for number in match.groups() if number))
    if match := re.fullmatch(r"siblings-(\d+)", data):
        return Siblings(int(match[1]))
    return None
