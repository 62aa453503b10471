"""Tables and figures."""

import importlib.util
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nanofuture.base.errors import notice, printable

Row = dict[str, Any]
PALETTE = ["#555555", "#0072b2", "#009e73", "#d55e00", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]  # Okabe and Ito's


def style(scripts: list[str], order: Sequence[str] = ()) -> list[dict[str, str]]:
    """A script has one colour, in every figure if it is in `order`; its further rows are dashed and dotted."""
    colours = dict(zip(dict.fromkeys([*order, *scripts]), itertools.cycle(PALETTE)))
    dashes = [["-", "--", ":", "-."][scripts[:i].count(script) % 4] for i, script in enumerate(scripts)]
    return [{"color": colours[script], "linestyle": dash} for script, dash in zip(scripts, dashes)]


def table(rows: list[Row], columns: dict[str, str] | None = None) -> str:
    """Markdown. `columns` maps each heading to a format string over a row's keys; unset: each key is a column."""
    columns = columns or {name: f"{{{name}}}" for row in rows for name in row}

    def cell(row: Row, form: str) -> str:
        try:
            return printable(form.format(**row)).replace("|", "\\|").replace("\n", " ")
        except KeyError:
            return row.pop("error", "-")

    cells = [list(columns), *([cell(row, form) for form in columns.values()] for row in map(dict, rows))]
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(text.ljust(width) for text, width in zip(line, widths)) + " |" for line in cells)


@contextmanager
def figure(
    path: Path, panels: int = 1, height: float = 3.4, legend: bool = False, sharey: bool = False, dpi: int = 120
) -> Iterator[list[Any]]:
    """Axes side by side, sized to be read at a README's width, and saved on exit. None without matplotlib."""
    if importlib.util.find_spec("matplotlib") is None:
        notice("no figure without matplotlib: in the checkout, run pip install -e '.[plot]'")
        yield []
        return
    import matplotlib
    from matplotlib.figure import Figure

    canvas = Figure(figsize=(8, height), layout="constrained")
    axes = list(canvas.subplots(1, panels, squeeze=False, sharey=sharey)[0])
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    yield axes
    if legend:
        canvas.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # TrueType: journals refuse the default, Type 3
        canvas.savefig(path, dpi=dpi)
    notice(f"wrote {path}")
