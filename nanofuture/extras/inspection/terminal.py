"""An inspection as plain text: a row for each position, and as many panels side by side as fit."""

import textwrap
import unicodedata

from nanofuture.extras.inspection.view import KEY, Cell, Findings, Graph, Item, Panel, inert, visible

Block = list[str]  # lines of one width


def _width(text: str) -> int:
    """In a terminal's columns: a Chinese character takes two, and a combining accent none."""
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def _block(lines: list[str]) -> Block:
    widest = max(map(_width, lines))
    return [line + " " * (widest - _width(line)) for line in lines]


def _beside(blocks: list[Block], gap: str) -> Block:
    return [gap.join(parts) for parts in zip(*blocks)]


def _item(item: Item) -> str:
    return visible(item.text) + ("" if item.share is None else f" {item.share:.0%}") + ("✓" if item.right else "")


def _panel(panel: Panel, cells: list[Cell]) -> Block:
    columns = []
    if any(cell.true for cell in cells):
        columns.append(["true", *(" ".join(map(visible, cell.true)) for cell in cells)])
    if most := min(max(len(cell.items) for cell in cells), panel.brief):
        items = [_block([_item(cell.items[i]) if i < len(cell.items) else "" for cell in cells]) for i in range(most)]
        columns.append([inert(panel.heading), *_beside(items, "  ")])
    for name in dict.fromkeys(name for cell in cells for name in cell.figures):
        values = [f"{cell.figures[name]:{len(name)}.2f}" if name in cell.figures else "" for cell in cells]
        columns.append([inert(name), *values])
    lines = _beside([_block(column) for column in columns], "  ") or [""] * (1 + len(cells))
    return _block([inert(panel.name), *lines])


def _tables(found: Findings, columns: int) -> list[Block]:
    shown = range(found.first, len(found.tokens))
    left = _block(["", "   t  read", *(f"{t:4}  {found.tokens[t].name}" for t in shown)])
    tables = [left]
    for panel in found.panels:
        block = _panel(panel, panel.cells[found.first :])
        if tables[-1] is not left and _width(tables[-1][0] + " │ " + block[0]) > columns:
            tables.append(left)
        tables[-1] = _beside([tables[-1], block], " │ ")
    return tables


def _drawing(graph: Graph, step: int, p: dict[str, float]) -> Block:
    def node(label: str) -> str:
        return f"{label} {p[label]:4.0%}" + ("✓" if label == graph.path[step] else " ")

    lines = [f"Node {step + 1} of the path" + (f", after {graph.path[:step]}:" if step else ":")]
    for i, arm in enumerate(graph.arms):
        fork = f"{node(arm[0])}─┬─" if i == 0 else " " * 8 + ("└─" if i == len(graph.arms) - 1 else "├─")
        lines.append(f"  {fork} {'── '.join(map(node, arm[1:]))}" + (" goal" if arm == graph.path else ""))
    return lines


def as_text(found: Findings, columns: int) -> str:
    text = inert("".join(token.text for token in found.tokens), keep="\n\t")
    parts = [[f"{found.objective} reads:", text]]
    if graph := found.graph:
        cells = found.panels[0].cells[found.first :]
        parts += [_drawing(graph, step, cells[step].nodes) for step in range(len(graph.path))]
        parts.append(graph.table())
    parts += [[line.rstrip() for line in table] for table in _tables(found, columns)]
    key = [KEY] + [inert(f"{panel.name}: {panel.explanation}") for panel in found.panels if panel.explanation]
    parts.append([line for entry in key for line in textwrap.wrap(entry, max(columns, 20), subsequent_indent="  ")])
    return "\n\n".join("\n".join(lines) for lines in parts)
