"""The built-in tasks, on which next-token prediction does badly. A token is mostly one character."""

import itertools
import re
import string

import numpy as np
from numpy.random import RandomState

from nanofuture import UserError
from nanofuture.data.task import Example, Task

LABELS = np.frombuffer((string.ascii_letters + string.digits + "!#$%&()*+,-.:;<>?@[]^_{|}~").encode(), np.uint8)


class Star(Task):
    """Path-star (arXiv 2403.06963): `ab ac bd ce` in any order, then `/`, start and goal, `=`, and the path `ace`.

    Each node of the path but the second can be looked up from the one before it. Under teacher forcing, next-token
    prediction learns that shortcut, and is left guessing the arm.
    """

    kind, hold_out = "star", False
    tiny = dict(
        layers=6, width=64, ffn=64, heads=4, kv_heads=4, split_qkv=True,
        batch_size=32, steps=1600, lr=3e-3, decay=0.25, weight_decay=0.5,
        eval_every=200, eval_tokens=20_000, save_every=1000,
    )  # fmt: skip

    def __init__(self, arms: int, length: int, labels: int | None = None) -> None:
        """`labels` is how many names the nodes draw theirs from; unset: the least multiple of 8 that will do."""
        self.name = f"star-{arms}-{length}" + ("" if labels is None else f"-{labels}")
        self.arms, self.nodes, self.chance = arms, 1 + arms * (length - 1), 1 / max(arms, 1)
        if arms < 2 or length < 2 or self.nodes > len(LABELS):
            raise UserError(f"{self.name} needs at least 2 arms of 2 nodes, and at most {len(LABELS)} nodes in all")
        self.labels = -(-self.nodes // 8) * 8 if labels is None else labels
        fewest = max(self.nodes, 8)  # with fewer, there may be no graph to hold out
        if not fewest <= self.labels <= len(LABELS):
            raise UserError(f"{self.name} needs between {fewest} and {len(LABELS)} labels")
        self.answer = length
        self.edge_keys = RandomState(0).randint(10, size=(256, 256))

    def examples(self, rng: RandomState, n: int, split: str) -> list[Example]:
        arms = np.empty((0, self.arms, self.answer), np.uint8)
        while len(arms) < n:
            nodes = LABELS[rng.rand(2 * n, self.labels).argsort()[:, : self.nodes]]
            centre = nodes[:, :1, None].repeat(self.arms, axis=1)
            found = np.concatenate([centre, nodes[:, 1:].reshape(2 * n, self.arms, -1)], axis=2)
            # A tenth of all graphs is held out, whatever the order of the edges and whichever arm is asked for.
            test = self.edge_keys[found[..., :-1], found[..., 1:]].sum((1, 2)) % 10 == 0
            arms = np.concatenate([arms, found[test == (split == "test")]])[:n]
        edges = np.stack([arms[..., :-1], arms[..., 1:]], axis=-1).reshape(n, -1, 2)
        edges = np.take_along_axis(edges, rng.rand(n, self.nodes - 1).argsort()[..., None], axis=1)
        path = arms[:, 0]
        return [(self.question(graph, arm), arm) for graph, arm in zip(_spelled(edges), _spelled(path))]

    def question(self, edges: str, path: str) -> str:
        return f"{edges}/{path[0]}{path[-1]}="

    def score(self, prompt: str, written: str, answer: str) -> bool:
        return written.startswith(answer)

    def read(self, text: str) -> tuple[str, list[str], str]:
        """A typed question as the model reads it, its arms in alphabetical order, and its path, which may follow it."""
        length = 2 * (self.nodes - 1) + 4
        question = "".join(text.split())[:length]
        edges, ends = question[:-4], question[-3:-1]
        onward = dict(zip(edges[::2], edges[1::2]))
        arms = sorted(u + v for u, v in zip(edges[::2], edges[1::2]) if u == ends[0])
        for _ in range(self.answer - 2):
            arms = [arm + onward.get(arm[-1], "") for arm in arms]
        nodes, labels = set("".join(arms)), LABELS[: self.labels].tobytes().decode()
        paths = [arm for arm in arms if arm[-1] == ends[1]]
        spelled = len(question) == length and question[-4::3] == "/="
        if not (spelled and len(arms) == self.arms and len(nodes) == self.nodes and nodes <= set(labels) and paths):
            example = self.examples(RandomState(0), 1, "test")[0][0]
            raise UserError(
                f"that is no question of {self.name}: give the edges of {self.arms} arms of {self.answer} nodes, "
                f"named from {labels}, then /, the start, an arm's end and =, as in {example}"
            )
        return self.question(edges, paths[0]), arms, paths[0]


class StarOfEdges(Star):
    """Path-star with one token for each edge, after Frydenlund et al. This is not the format of our objectives' papers.

    With a token for each node, a model must first learn to join an edge's two ends. Here that is done for it.
    """

    tiny = Star.tiny | dict(steps=3000, decay=0.3, lr=2.5e-3, weight_decay=0.6, eval_every=250, eval_tokens=10_000)

    def __init__(self, arms: int, length: int, labels: int | None = None) -> None:
        """Unset `labels`: as few as will do, since the vocabulary grows with their square."""
        super().__init__(arms, length, labels)
        self.name += "-edges"
        if labels is None:
            self.labels = max(self.nodes, 8)
        names = LABELS[: self.labels].tobytes().decode()
        self.vocabulary = [*names, "/", "=", *(f"{u}{v} " for u, v in itertools.permutations(names, 2))]

    def question(self, edges: str, path: str) -> str:
        return super().question("".join(f"{u}{v} " for u, v in zip(edges[::2], edges[1::2])), path)


class Siblings(Task):
    """Sibling discovery (arXiv 2504.15266): `=`, then two children and their parent from each of K components.

    The families are never shown; they must be learned. Every component deals the same children to its parents in a
    way of its own, so the other components say nothing about any one choice.
    """

    kind, temperature, hold_out = "siblings", 1.0, False
    tiny = dict(layers=2, width=64, ffn=128, batch_size=64, steps=400, lr=1e-2, eval_every=20, eval_tokens=8000)
    PARENTS, CHILDREN = 10, 6  # children of each parent

    def __init__(self, components: int) -> None:
        if not 1 <= components <= 1000:
            raise UserError(f"siblings-{components} needs between 1 and 1000 components")
        self.parents, children = np.split(LABELS[: self.PARENTS * (1 + self.CHILDREN)], [self.PARENTS])
        dealt = RandomState(0).rand(components, len(children)).argsort()
        self.families = children[dealt].reshape(components, self.PARENTS, self.CHILDREN)
        self.children = [dict(zip(self.parents.tobytes().decode(), _spelled(part))) for part in self.families]

    def examples(self, rng: RandomState, n: int, split: str) -> list[Example]:
        K = len(self.families)
        parent = rng.randint(self.PARENTS, size=(n, K, 1))
        pair = rng.rand(n, K, self.CHILDREN).argsort()[..., :2]
        siblings = self.families[np.arange(K)[:, None], parent, pair]
        return [("=", answer) for answer in _spelled(np.concatenate([siblings, self.parents[parent]], axis=2))]

    def score(self, prompt: str, written: str, answer: str) -> bool:
        triples = zip(written[::3], written[1::3], written[2::3], self.children)
        right = [a != b and {a, b} <= set(children.get(parent, "")) for a, b, parent, children in triples]
        return sum(right) == len(self.children)


class A5(Task):
    """State tracking (NextLat, figure 10): `=`, then N of the 60 even permutations of five things, one letter each.

    The target at each of them is the product so far. A transformer of fixed depth cannot compute that at every length,
    but a recurrent model can. Without the `=`, RoPE could not tell "a" from "aa".
    """

    kind, aligned, splits = "a5", True, ("long",)
    tiny = dict(  # with 3 layers the transformer learns the task too, but the dynamics often fail beyond it
        layers=5, width=64, ffn=96, heads=4, kv_heads=4, tie=False, zero_init=True, split_qkv=True,
        batch_size=128, steps=3600, lr=1e-2, decay=0.9, weight_decay=0.4,
        eval_every=400, eval_tokens=5000, save_every=1000,
    )  # fmt: skip

    def __init__(self, length: int) -> None:
        if not 2 <= length <= 1000:
            raise UserError(f"a5-{length} needs between 2 and 1000 elements")
        self.length, self.tiny = length, self.tiny | {"seq_len": length + 1}
        orders = itertools.permutations(range(5))
        group = [p for p in orders if sum(a > b for a, b in itertools.combinations(p, 2)) % 2 == 0]
        self.product = np.array([[group.index(tuple(q[i] for i in p)) for q in group] for p in group])  # p, then q

    def examples(self, rng: RandomState, n: int, split: str) -> list[Example]:
        elements = rng.randint(60, size=(2 * self.length if split == "long" else self.length, n))
        products = np.array([*itertools.accumulate(elements, lambda so_far, g: self.product[so_far, g])])
        return [
            ("=" + given, answer) for given, answer in zip(_spelled(LABELS[elements.T]), _spelled(LABELS[products.T]))
        ]


def _spelled(characters: np.ndarray) -> list[str]:
    """A string for each item of the first axis."""
    return [row.tobytes().decode() for row in characters]


def built_in(data: str) -> Task | None:
    if match := re.fullmatch(r"star-(\d+)-(\d+)(?:-(\d+))?(-edges)?", data):
        return (StarOfEdges if match[4] else Star)(*(int(number) for number in match.groups()[:3] if number))
    if match := re.fullmatch(r"siblings-(\d+)", data):
        return Siblings(int(match[1]))
    if match := re.fullmatch(r"a5-(\d+)", data):
        return A5(int(match[1]))
    return None
