"""The rows of a CSV or TSV file. A row that may have been cut, or merged with others, is refused."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from nanofuture import UserError

TABLES = {".csv": ",;\t", ".tsv": "\t,;"}  # the delimiters that a spreadsheet may have used
TITLE_LINES = 10  # a table's header may have a title above it
ADVICE = "put text that holds a delimiter, quote or line break in double quotes, with each of its quotes doubled"
Record = tuple[Any, str]  # with its place, for messages


class Header(NamedTuple):
    line: int
    delimiter: str
    columns: dict[str, int]  # of the fields that are wanted


def find_header(lines: Iterable[str], kind: str, fields: Sequence[str]) -> Header | None:
    """None, if the table lacks a column for one of `fields`."""
    for number, line in enumerate(itertools.islice(lines, TITLE_LINES), 1):
        rows = {}
        for delimiter in TABLES[kind]:
            with suppress(csv.Error):  # an endless cell is no header
                rows[delimiter] = [name.strip() for name in next(csv.reader([line], delimiter=delimiter), [])]
        for delimiter, names in rows.items():
            lower = [name.lower() for name in names]
            if all(field in names + lower for field in fields):
                return Header(number, delimiter, {name: (names + lower).index(name) % len(names) for name in fields})
        if any(len([name for name in names if name.strip(",;")]) > 1 for names in rows.values()):
            break  # a title has one cell, so this was the header
    return None


def read_table(
    path: Path, read: Callable[[], Iterator[str]], kind: str, fields: Sequence[str], max_cell: int, check: bool
) -> Iterator[Record]:
    """The wanted cells of each row that is not blank."""
    if not (header := find_header(read(), kind, fields)):
        first = next(read(), "").strip()
        raise UserError(f"{path} needs the columns {list(fields)}, but its first line is {first!r:.80}")
    csv.field_size_limit(max_cell)
    lines = itertools.islice(read(), header.line - 1, None)
    first = next(lines)
    spaced = first.count(header.delimiter) == first.count(header.delimiter + " ") > 0  # typed as: id, text
    parsed, raw = itertools.tee(itertools.chain([first], lines))
    rows = csv.reader(parsed, delimiter=header.delimiter, skipinitialspace=spaced, strict=True)
    done = 0  # lines
    try:
        for cells in rows:
            own_lines, where = list(itertools.islice(raw, rows.line_num - done)), f"{path}, line {header.line + done}"
            if not done:
                names = cells  # a name may run over several lines
            elif any(cell.strip() for cell in cells):
                if check and (fault := _fault(cells, own_lines, names, header.delimiter)):
                    raise UserError(f"{where} {fault}; {ADVICE}")
                yield {field: cells[i] if i < len(cells) else "" for field, i in header.columns.items()}, where
            done = rows.line_num
    except csv.Error as error:
        raise UserError(f"{path}, line {header.line + done} is no row of a table ({error}); {ADVICE}") from error


def _fault(cells: list[str], lines: list[str], names: list[str], delimiter: str) -> str | None:
    """Even an empty cell too many or too few counts: a bare delimiter or line break in the text leaves just that."""
    if len(cells) > len(names) or any(name.strip() for name in names[len(cells) :]):
        return f"has {len(cells)} cells, but the header has {len(names)}"
    if len(lines) > 1 and len(names) > 1 and _are_rows(lines, cells, delimiter):
        return f'opens a quote (") that takes in the next {len(lines) - 1} lines, though they look like rows'
    return None


def _are_rows(lines: list[str], cells: list[str], delimiter: str) -> bool:
    """Whether two stray quotes explain a row of several lines better than line breaks in one cell do."""
    first, *others = (line.rstrip("\n").split(delimiter) for line in lines if line.strip())
    if len(first) < len(cells) or any(len(row) != len(cells) for row in others):
        return False
    if delimiter == "\t":  # text seldom holds one, but to indent
        return all(row[0] for row in others)

    # Prose is full of commas, so a line must also resemble this row in another column: an id, a date, the same label.
    def shape(cell: str) -> str:
        return re.sub(r"[\w-]*\d[\w-]*", "0", cell)

    beside = [i for i, cell in enumerate(cells) if cell.strip() and "\n" not in cell]
    if len(others) == 1 and re.match(r"\d{1,3},\d{3} ", lines[-1]):  # "1,000 people came" is no row
        return False
    # One match proves nothing: the cell itself is on one of these lines.
    return any(sum(shape(row[i]) == shape(cells[i]) for row in [first, *others]) > 1 for i in beside)
