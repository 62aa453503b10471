"""Draws the README's picture from six default runs, which it trains if they are not there: about 15 minutes.

python docs/predictions.py [FOLDER]
"""

import sys
from pathlib import Path
from typing import Any

import nanofuture as nf
from nanofuture.infer.inspection.view import Item
from nanofuture.lab.report import PALETTE, figure
from nanofuture.train.scripts import objective_in, shipped

READ, AHEAD = "    def __init__", "(self, name):\n"
SAYS = {
    "ntp": "the next token",
    "mtp": "the next four, with a head for each",
    "nextlat": "its own next states, decoded here",
    "hilp": "those, and a coarser state further on",
    "fsp": "which tokens come soon, in no order",
    "ncp": "the next four as one concept, in codes",
}


def box(ax: Any, x: float, y: int, width: float, text: str, share: float) -> None:
    """The likelier the model finds it, the deeper its colour."""
    ax.barh(y, width - 0.12, 0.76, left=x + 0.06, color=PALETTE[y - 1], alpha=0.08 + 0.42 * share, linewidth=0)
    ax.text(x + width / 2, y, text, ha="center", va="center", family="monospace", size=12)


def shown(item: Item) -> str:
    return item.text.replace(" ", "␣").replace("\n", "↵")


def draw_row(ax: Any, y: int, script: str, found: Any) -> None:
    cells = {panel.name: panel.cells[len(READ) - 1] for panel in found.panels}
    guesses = [
        cell.items[0]
        for name, cell in cells.items()
        if name.startswith(("next token", "head")) or "teacher-forced" in name
        if cell.items
    ]
    for x, item in enumerate(guesses):
        box(ax, x, y, 1, shown(item), item.share)
    if script == "hilp":
        ax.text(5.3, y, "+ one jump of four", va="center", size=10)
    if script == "fsp":
        (bag,) = (cell for name, cell in cells.items() if name.startswith("bag"))
        box(ax, 1, y, 11, "{ " + " ".join(map(shown, bag.items[:7])) + " }", 0.5)
    if script == "ncp":
        box(ax, 1, y, 3, "", 0.3)
        ax.text(4.3, y, "codes " + " ".join(item.text for item in cells["codes"].items), va="center", size=10)


def main(folder: Path) -> None:
    with figure(Path(__file__).with_suffix(".png"), height=2.9) as (ax,):
        for x, character in enumerate(READ + AHEAD[:12], -len(READ)):
            colour = "black" if x < 0 else "#767676"
            ax.text(x + 0.5, 0, character, ha="center", va="center", family="monospace", size=12, color=colour)
        ax.text(-0.2, -0.75, "has read", ha="right", va="center", style="italic", size=9)
        ax.text(0.2, -0.75, "comes next", va="center", style="italic", size=9, color="#767676")
        for y, (script, says) in enumerate(SAYS.items(), 1):
            cls, run = objective_in(shipped()[script]), folder / f"{script}-0"
            model = nf.load(cls, run) if (run / "checkpoint.pt").exists() else nf.train(cls, out=str(run))
            ax.text(-16, y, cls.__name__, va="center", weight="bold", color=PALETTE[y - 1], size=11)
            ax.text(-12.6, y, says, va="center", size=10)
            draw_row(ax, y, script, nf.inspect(model, READ + AHEAD))
        ax.axvline(0, color="black", linewidth=0.8)
        ax.set(xlim=(-16, 12), ylim=(6.5, -1.1))
        ax.axis("off")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/predictions"))
