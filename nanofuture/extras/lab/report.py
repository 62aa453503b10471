"""Tables and figures."""

import importlib.util
import itertools
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from nanofuture.base.console import notice, printable

Row = dict[str, Any]
PALETTE = ["#555555", "#0072b2", "#009e73", "#d55e00", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294"]


def style(scripts: list[str], order: Sequence[str] = ()) -> list[dict[str, str]]:
    """A script has one colour, in every figure if it is in `order`. Its further entries take spare ones, dashed."""
    colours = dict(zip(dict.fromkeys([*order, *scripts]), itertools.cycle(PALETTE)))
    unused = [colour for colour in PALETTE[::-1] if colour not in {colours[script] for script in scripts}]
    spare, looks = itertools.cycle(unused or PALETTE), []
    for i, script in enumerate(scripts):
        earlier = scripts[:i].count(script)
        colour = next(spare) if earlier else colours[script]
        looks.append({"color": colour, "linestyle": ["-", "--", ":", "-."][earlier % 4]})
    return looks


def table(rows: list[Row], columns: dict[str, str] | None = None) -> str:
    """Markdown. `columns` maps each heading to a format string over a row's keys; unset: each key is a column."""
    forms = columns or {name: name for row in rows for name in row}

    def cell(row: Row, form: str) -> str:
        try:
            return printable(form.format(**row) if columns else str(row[form])).replace("|", "\\|").replace("\n", " ")
        except KeyError:
            return row.pop("error", "-")

    cells = [list(forms), *([cell(row, form) for form in forms.values()] for row in map(dict, rows))]
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(text.ljust(width) for text, width in zip(line, widths)) + " |" for line in cells)


@contextmanager
def figure(
    path: Path,
    panels: int = 1,
    height: float = 3.4,
    legend: bool = False,
    sharey: bool | Literal["row"] = False,
    dpi: int = 120,
    rows: int = 1,
) -> Iterator[list[Any]]:
    """Axes side by side, sized to be read at a README's width, and saved on exit. None without matplotlib."""
    if importlib.util.find_spec("matplotlib") is None:
        notice("no plot without matplotlib: in the checkout, run pip install -e '.[plot]'")
        yield []
        return
    import matplotlib
    from matplotlib.figure import Figure

    canvas = Figure(figsize=(8, height), layout="constrained")
    grid = canvas.subplots(rows, -(-panels // rows), squeeze=False, sharey=sharey)
    axes = list(grid.flat[:panels])
    for unused in grid.flat[panels:]:
        unused.remove()
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    yield axes
    if legend:
        lines, labels = axes[0].get_legend_handles_labels()  # a run's whole path would leave no room for the axes
        canvas.legend(lines, [textwrap.fill(label, 30) for label in labels], loc="outside right center", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # TrueType: journals refuse the default, Type 3
        canvas.savefig(path, dpi=dpi)
    notice(f"wrote {path}")
