"""An inspection as one web page. All of it is written here, escaped; its script only chooses what is showing."""

from html import escape
from importlib.resources import files
from string import Template

from nanofuture.extras.inspection.view import KEY, Cell, Findings, Graph, Item, Panel, inert, visible

DARKEST = 10  # bits of surprise
CONTEXT = 16  # tokens of text before the position at which the page opens, if it has room
GAP, RADIUS = 64, 17  # of a graph's nodes


def _token(text: str) -> str:
    return f"<code>{escape(visible(text))}</code>"


def _strip(found: Findings) -> str:
    """The text, with each token shaded by the surprise that it was."""
    spans = []
    for t, token in enumerate(found.tokens):
        surprise = found.panels[0].cells[t - 1].figures.get("surprise", 0) if t else 0
        kind = "part" if not token.text else "newline" if token.text.startswith("\n") else ""
        style = f"--surprise:{min(surprise / DARKEST, 1):.2f}"
        text = escape(inert(token.text, keep="\n\t"))
        spans.append(f'<span class="{kind} {"question" if t < found.first else ""}" style="{style}">{text}</span>')
    return "".join(spans)


def _item(item: Item) -> str:
    share = "" if item.share is None else f"{item.share:.0%}"
    kind, mark = ("right", "✓") if item.right else ("", "")
    return f'<li class="{kind}" style="--share:{share or "0%"}">{_token(item.text)}<span>{mark} {share}</span></li>'


def _drawing(graph: Graph, cell: Cell) -> str:
    """The start is on the left, and each arm has a row."""
    width, height = GAP * len(graph.path) + 30, GAP * len(graph.arms)
    where = {graph.path[0]: (GAP / 2, height / 2 - 8)}
    for row, arm in enumerate(graph.arms):
        where |= {node: (GAP * (column + 0.5), GAP * (row + 0.5) - 8) for column, node in enumerate(arm) if column}
    shapes = []
    for arm in graph.arms:
        shapes.append(f'<polyline points="{" ".join("{},{}".format(*where[node]) for node in arm)}"/>')
    for node, (x, y) in where.items():
        p, kind = cell.nodes[node], "true" if node in cell.true else ""
        shapes.append(
            f'<g class="{kind}" transform="translate({x} {y})"><circle r="{RADIUS}" style="--share:{p:.0%}"/>'
            f'<text y="5">{escape(node)}</text><text class="small" y="{RADIUS + 15}">{p:.0%}</text></g>'
        )
    x, y = where[graph.path[-1]]
    shapes.append(f'<text class="small" x="{x + RADIUS + 20}" y="{y + 4}">goal</text>')
    label = "The graph, with the probability of each node"
    return f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{label}">{"".join(shapes)}</svg>'


def _steps(cell: Cell) -> str:
    rows = ["<tr><th>ahead</th><th>true</th><th>likeliest</th><th>surprise</th></tr>"]
    for ahead, step in enumerate(cell.steps, start=2):
        surprise = f"{step.figures['surprise']:.2f}" if step.true else ""
        truth = f'<td class="truth">{"".join(map(_token, step.true))}</td>'
        rows.append(f"<tr><td>{ahead}</td>{truth}<td><ol>{_item(step.items[0])}</ol></td><td>{surprise}</td></tr>")
    return f"<table>{''.join(rows)}</table>"


def _card(panel: Panel, cell: Cell, graph: Graph | None) -> str:
    parts = [f"<h3>{escape(panel.name)}</h3>"]
    if cell.true and not cell.steps:
        parts.append(f'<p class="truth"><small>true</small> {" ".join(map(_token, cell.true))}</p>')
    if cell.steps:
        parts.append(_steps(cell))
    elif graph and cell.nodes:
        parts.append(_drawing(graph, cell))
    elif cell.items:
        parts.append(f"<small>{escape(panel.heading)}</small><ol>{''.join(map(_item, cell.items))}</ol>")
    for name, value in cell.figures.items():
        parts.append(f"<p><small>{escape(name)}</small> {value:.2f}</p>")
    if len(parts) == 1:
        parts.append("<p><small>nothing at this position</small></p>")
    return f'<article data-about="{" ".join(map(str, cell.about))}">{"".join(parts)}</article>'


def as_page(found: Findings) -> str:
    sections = []
    for t in range(found.first, len(found.tokens)):
        cards = "".join(_card(panel, panel.cells[t], found.graph) for panel in found.panels)
        title = f"After reading <code>{escape(found.tokens[t].name)}</code>, at position {t}"
        sections.append(f'<section data-position="{t}" hidden><h2>{title}</h2><div>{cards}</div></section>')
    key = [f"<p><strong>{escape(p.name)}:</strong> {escape(p.explanation)}</p>" for p in found.panels if p.explanation]
    template = Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.substitute(
        objective=escape(found.objective),
        text=_strip(found),
        sections="\n".join(sections),
        opening=found.first or min(CONTEXT, len(found.tokens) // 2),
        key=f"{''.join(key)}<p>{KEY}</p>",
        footer="\n".join(found.graph.table()) if found.graph else "",
    )
