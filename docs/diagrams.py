"""Draws the overview of the objectives, and the diagram of each, into docs/diagrams/: python docs/diagrams.py

In a diagram each line is a loss: what it reads on the left, then what makes the prediction, then its target.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch
from PIL import Image

INPUT, BACKBONE, STATE, FIRST, MIDDLE, SECOND, LOSS, TARGET = 0.2, 1.7, 3.0, 4.55, 5.95, 7.35, 9.25, 11.2  # columns
LOOKS: dict[str, dict[str, Any]] = {
    "kept": dict(facecolor="#cfe5f5", edgecolor="#0072b2", linewidth=1.6),
    "added": dict(facecolor="#fff3dc", edgecolor="#b87a00", linewidth=1.3, linestyle=(0, (4, 2))),
    "loss": dict(facecolor="#333333", edgecolor="#333333"),
    "read": dict(facecolor="#bfe8da", edgecolor="#00805d"),
    "unread": dict(facecolor="white", edgecolor="#bbbbbb"),
    "target": dict(facecolor="#f6d5e7", edgecolor="#a8447c"),
}
RED, GREY = "#c51b1b", "#555555"
Node = tuple[float, float, float, float, bool]  # its centre, half of its width and height, and `attends`


class Diagram(NamedTuple):
    ax: Any  # line 0 is at the top

    def box(self, x: float, y: float, text: str, look: str, width: float = 1.4, height: float = 0.56) -> Node:
        corner = x - width / 2, y - height / 2
        self.ax.add_patch(FancyBboxPatch(corner, width, height, "round,pad=0,rounding_size=0.1", **LOOKS[look]))
        self.ax.text(x, y, text, ha="center", va="center", size=11, color="white" if look == "loss" else "black")
        return x, y, width / 2, height / 2, False

    def attends(self, *box: Any) -> Node:
        """A box that also reads earlier positions, so the arrows into it are thick."""
        return *self.box(*box)[:4], True

    def value(self, x: float, y: float, symbol: str, width: float = 0.7) -> Node:
        self.ax.text(x, y, symbol, ha="center", va="center", size=14)
        return x, y, width / 2, 0.2, False

    def note(self, x: float, y: float, text: str, align: str = "center") -> None:
        self.ax.text(x, y, text, ha=align, va="center", size=9.5, color=GREY)

    def path(self, *points: tuple[float, float], thick: bool = False) -> None:
        self.ax.plot(*zip(*points[:-1]), color=GREY, linewidth=1.2)
        style = "simple,tail_width=0.6,head_width=1.4,head_length=0.9" if thick else "-|>"
        look = dict(arrowstyle=style, color=GREY, linewidth=1.2, shrinkA=0, shrinkB=1)
        self.ax.annotate("", points[-1], points[-2], arrowprops=look)

    def stop(self, x: float, y: float) -> None:
        """A stop-gradient, on a horizontal arrow."""
        for dx in (-0.04, 0.04):
            self.ax.plot([x + dx, x + dx], [y - 0.14, y + 0.14], color=RED, linewidth=2.2, zorder=5)

    def chain(self, *nodes: Node) -> None:
        """Arrows from each node to the next: along a line, or down or up to the next one's line first."""
        for (x, y, w, h, _), (to_x, to_y, to_w, to_h, attends) in zip(nodes, nodes[1:]):
            down = 1 if to_y > y else -1
            if y == to_y:
                points = [(x + w, y), (to_x - to_w, y)]
            elif x == to_x:
                points = [(x, y + down * h), (x, to_y - down * to_h)]
            else:
                points = [(x, y + down * h), (x, to_y), (to_x - to_w, to_y)]
            self.path(*points, thick=attends)

    def loss(self, y: float, name: str, kind: str, target: str, stopped: bool = False) -> Node:
        node = self.box(LOSS, y, name, "loss", 1.45, 0.44)
        self.note(LOSS, y + 0.37, kind)
        self.path((TARGET - 0.55, y), (LOSS + 0.725, y))
        self.ax.text(TARGET - 0.48, y, target, va="center", size=14 if target.startswith("$") else 11)
        if stopped:
            self.stop(TARGET - 0.78, y)
        return node

    def next_token(self, name: str = "ntp", branch: bool = False) -> Node:
        """Line 0. Returns the state from which the other lines start."""
        tokens, head = self.value(INPUT, 0, r"$x_{\leq t}$"), self.box(SECOND, 0, "head", "kept")
        backbone = self.attends(BACKBONE, 0, "backbone,\nearlier blocks" if branch else "backbone", "kept", 1.5)
        state = self.value(STATE, 0, "$z_t$" if branch else "$h_t$", 0.5)
        rest = [self.attends(FIRST, 0, "last block", "kept"), self.value(MIDDLE, 0, "$h_t$")] if branch else []
        self.chain(tokens, backbone, state, *rest, head, self.loss(0, name, "cross-entropy", "$x_{t+1}$"))
        return state


@contextmanager
def picture(name: str, title: str, bottom: float) -> Iterator[Diagram]:
    height = bottom + 1.15
    canvas = Figure(figsize=(10.5, 0.85 * height))
    ax = canvas.add_axes((0, 0, 1, 1), xlim=(-0.15, 12.2), ylim=(bottom, -1.15))
    ax.axis("off")
    ax.text(0, -0.8, title, size=13, weight="bold", va="center")
    yield Diagram(ax)
    path = Path(__file__).with_suffix("") / f"{name}.png"
    canvas.savefig(path, dpi=90)
    Image.open(path).quantize(128).save(path)  # a quarter of the bytes, for the lessons that hold a copy


@contextmanager
def diagram(name: str, title: str, lines: float) -> Iterator[Diagram]:
    """`lines` is the position of the last line. The key goes under it."""
    with picture(name, title, lines + 1.7) as d:
        d.note(TARGET - 0.48, -0.45, "target", "left")
        yield d
        y = lines + 1
        for x, look, meaning in [(0.2, "kept", "remains at inference"), (3.2, "added", "used in training only")]:
            d.box(x, y, "", look, 0.36, 0.24)
            d.note(x + 0.3, y, meaning, "left")
        for x, thick, meaning in [(0.2, False, "reads this position alone"), (3.2, True, "reads earlier ones too")]:
            d.path((x - 0.18, y + 0.4), (x + 0.2, y + 0.4), thick=thick)
            d.note(x + 0.3, y + 0.4, meaning, "left")
        d.box(6.2, y, "", "loss", 0.36, 0.24)
        d.note(6.5, y, "loss", "left")
        d.stop(6.2, y + 0.4)
        d.note(6.5, y + 0.4, "stop-gradient", "left")
        d.note(12.1, y, "$x$: token    $h$: state    ^: prediction", "right")


def lower_level(d: Diagram, labels: tuple[str, str, str]) -> Node:
    """The three lines that NextLat and HiLP share."""
    h = d.next_token(labels[0])
    dynamics, h_hat = d.box(FIRST, 1.1, "dynamics", "added"), d.value(MIDDLE, 1.1, r"$\hat h_{t+1}$")
    d.path((FIRST, 0.62), (FIRST, 0.82))
    d.note(FIRST + 0.08, 0.66, "the true $x_{t+1}$", "left")
    d.chain(h, dynamics, h_hat, d.loss(1.1, labels[1], "SmoothL1", "$h_{t+1}$", stopped=True))
    head = d.box(SECOND, 2.1, "same head,\nfrozen here", "kept")
    d.chain(h_hat, head, d.loss(2.1, labels[2], "KL divergence", "head($h_{t+1}$)", stopped=True))
    return h


# The overview. Each objective has two lines under the sentence: what its predictor reads, and what it predicts.
words = ["The", "old", "cat", "sat", "on", "the", "mat", "and", "then", "took", "a", "nap", "…"]
t, step = 7, 0.72  # the position that predicts, and the width of a column
columns = [3.1 + step * i for i in range(len(words))]
each_state = [(i, i, "$h$") for i in range(t + 1)]  # each has its first and last position, and its label
each_token = [(i, i, word) for i, word in enumerate(words)]
concepts = [(0, 3, "a concept: the mean state"), (4, 7, "a concept")]
objectives = [
    ("NTP", "this state alone", each_state[t:], each_token[8:9]),
    ("MTP", "every state so far", each_state, each_token[9:12]),
    ("NextLat", "this state and the next token", [each_state[t], each_token[8]], [(8, 8, "$h$")]),
    ("HiLP", "the last four states", [(4, 7, "their summary, $u$")], [(8, 11, "$u$ of the next four")]),
    ("FSP", "every state so far", each_state, [(9, 12, "these tokens, in any order")]),
    ("NCP", "every concept so far", concepts, [(8, 11, "the next concept")]),
]
title = "What each objective predicts from one position, and what its predictor may see"
with picture("overview", title, 6.85) as d:
    for i, word in enumerate(words):
        d.ax.text(columns[i], 0, word, ha="center", va="center", size=12, weight="bold" if i == t else "normal")
    d.note(columns[t], -0.35, "position $t$")
    d.ax.plot([columns[t] + step / 2] * 2, [-0.2, 5.95], color=GREY, linewidth=0.8, linestyle=":")
    for line, (name, sees, inputs, targets) in enumerate(objectives):
        y = 0.56 + 0.95 * line
        d.ax.axhline(y - 0.28, color="#dddddd", linewidth=0.8)
        d.ax.text(0, y, name, va="center", size=12, weight="bold")
        d.note(0, y + 0.36, f"sees {sees}", "left")
        unread = each_state[: inputs[0][0]]
        for spans, look, lane in [(unread, "unread", y), (inputs, "read", y), (targets, "target", y + 0.39)]:
            for first, last, label in spans:
                middle, width = (columns[first] + columns[last]) / 2, step * (last - first + 1) - 0.06
                d.box(middle, lane, "" if look == "unread" else label, look, width, 0.32)
    for x, look, meaning in [(0.2, "read", "seen"), (1.4, "unread", "not seen"), (2.9, "target", "predicted")]:
        d.box(x, 6.35, "", look, 0.36, 0.24)
        d.note(x + 0.3, 6.35, meaning, "left")
    d.note(12.1, 6.25, "$h$ is a state, which the transformer makes from all the tokens up to it.", "right")
    d.note(12.1, 6.53, "Every objective keeps NTP's loss, and HiLP keeps NextLat's too.", "right")

with diagram("ntp", "NTP: predict the next token", 0) as d:
    d.next_token()

with diagram("mtp", "MTP: also predict the few tokens after it, with one more block for each", 3) as d:
    z = d.next_token(branch=True)
    for line, k in enumerate((2, 3, 4), 1):
        block, head = d.attends(FIRST, line, "extra block", "added"), d.box(SECOND, line, "same head", "kept")
        d.chain(z, block, head, d.loss(line, f"head{k}", "cross-entropy", f"$x_{{t+{k}}}$"))

with diagram("nextlat", "NextLat: also predict the next state, from this state and the next token", 2.1) as d:
    lower_level(d, ("ntp", "latent", "kl"))

with diagram("hilp", "HiLP: NextLat, and a coarser state $u$ that is predicted four tokens ahead", 4.3) as d:
    h = lower_level(d, ("ntp (A)", "latent (B)", "kl (C)"))
    swa = d.attends(FIRST, 3.15, "attention over\nthe last 4 states", "added", 1.6)
    u = d.value(MIDDLE, 3.15, "$u_t$", 0.5)
    upper = d.box(SECOND, 3.15, "upper\ndynamics", "added")
    d.chain(h, swa, u, upper, d.loss(3.15, "upper (D)", "SmoothL1", "$u_{t+4}$", stopped=True))
    swa = d.attends(FIRST, 4.3, "the same\nattention", "added", 1.6)
    u = d.value(MIDDLE, 4.3, r"$\tilde u_t$", 0.5)
    head = d.box(SECOND, 4.3, "combined\nhead", "added")
    d.chain(h, swa, u, head, d.loss(4.3, "combined (E)", "cross-entropy", "$x_{t+1}$"))
    d.path((3.42, 4.3), (3.42, 4.85), (SECOND, 4.85), (SECOND, 4.58))
    d.note(MIDDLE, 4.72, "$h_t$")
    d.stop(3.2, 4.3)

with diagram("fsp", "FSP: also predict one summary of the future, of either kind", 2.1) as d:
    z = d.next_token(branch=True)
    block, A = d.attends(FIRST, 1.05, "extra block", "added"), d.value(MIDDLE, 1.05, "$A_t$", 0.5)
    bag = d.loss(1.05, "bow", "binary cross-entropy", "the set of\n$x_{t+2}$ … $x_{t+12}$")
    d.chain(z, block, A, d.box(SECOND, 1.05, "same head", "kept"), bag)
    reverse = "a reverse\nmodel's state\nafter $x_T$ … $x_{t+2}$"
    d.chain(A, d.loss(2.1, "or revlm", "squared error", reverse, stopped=True))

title = "NCP: also predict the next concept $c$, the mean state of four tokens, and read that prediction"
with diagram("ncp", title, 4.0) as d:
    tokens, y_t = d.value(INPUT, 0, r"$x_{\leq t}$"), d.value(STATE, 0, "$y_t$", 0.5)
    encoder = d.attends(BACKBONE, 0, "backbone,\nfirst half", "kept", 1.5)
    decoder = d.attends(MIDDLE, 0, "backbone,\nsecond half", "kept", 1.3)
    head = d.box(SECOND + 0.15, 0, "head", "kept", 1.0)
    d.chain(tokens, encoder, y_t, decoder, head, d.loss(0, "ntp", "cross-entropy", "$x_{t+1}$"))
    pool, c = d.attends(STATE, 0.8, "mean of 4", "kept", 1.2, 0.4), d.value(STATE, 1.6, "$c_m$", 0.5)
    module, c_hat = d.attends(FIRST, 1.6, "concept\nmodule", "kept", 1.2), d.value(MIDDLE, 1.6, r"$\hat c_{m+1}$")
    d.chain(y_t, pool, c, module, c_hat, d.loss(1.6, "ncp", "squared error", "$c_{m+1}$", stopped=True))
    d.chain(c_hat, decoder)
    d.note(MIDDLE + 0.2, 0.85, "read once chunk $m$ has ended", "left")
    codebooks, each = d.box(FIRST, 2.9, "codebooks", "kept"), d.value(SECOND - 0.5, 2.9, "each entry", 1.5)
    d.path((FIRST, 2.62), (FIRST, 1.88))
    d.note(FIRST + 0.1, 2.3, "it predicts a weighted mean of their entries", "left")
    d.chain(codebooks, each, d.loss(2.9, "revive (ours)", "squared error", "its nearest\nconcept", stopped=True))
    nearest = d.value(FIRST, 4.0, "nearest entry", 1.8)
    d.chain(codebooks, nearest)
    d.chain(c, nearest, d.loss(4.0, "vq", "squared error", "$c_m$", stopped=True))
    d.stop(STATE + 0.25, 4.0)
