"""Documents from users' files: plain text, JSON, tables and Parquet. All but a JSON array are streamed."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from nanofuture.base.errors import UserError, need, notice
from nanofuture.data.files import listed
from nanofuture.data.tokenizer import PIECE, pieces

MAX_RECORD = 2**27  # characters in what is read whole: a JSON line or array, or a cell of a table
TITLE_LINES = 10  # a table's header may have a title above it
JSON = (".jsonl", ".ndjson", ".jl", ".json")
TABLES = {".csv": ",;\t", ".tsv": "\t,;"}  # the delimiters that a spreadsheet may have used
BOM = "\ufeff"
Document = Iterable[str]  # its text, in pieces


def _zstd(path: Path) -> IO[bytes]:
    need("data", "pyarrow")
    import pyarrow

    return pyarrow.input_stream(path, compression="zstd", buffer_size=2**16)


COMPRESSED: dict[str, tuple[str, Callable[[Path], Any]]] = {
    ".gz": ("gzip", gzip.open), ".bz2": ("bzip2", bz2.open), ".xz": ("xz", lzma.open), ".zst": ("zstd", _zstd),
}  # fmt: skip


def kind(path: Path) -> str:
    """The ending that says how to read a file: ".jsonl" for A.JSONL.gz."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def read_documents(files: Iterable[Path], field: str = "text", encoding: str = "utf-8") -> Iterator[Document]:
    """A text file is one document; the other kinds hold one in each record."""
    for path in files:
        if kind(path) in JSON:
            yield from _json(path, field, encoding)
        elif kind(path) == ".parquet":
            yield from _parquet(path, field)
        elif kind(path) in TABLES and (header := _header(path, field, encoding)):
            yield from _table(path, *header, encoding)
        else:
            yield read_text(path, encoding)


def check_fields(files: Iterable[Path], field: str | None, encoding: str) -> None:
    """Say which files will be plain text where their user may expect records. `field` is None if it was not typed."""
    tables, plain = [], []
    for path in files:
        if kind(path) in TABLES and not _header(path, field or "text", encoding):
            if field:
                first = next(_lines(path, encoding), "").strip()
                raise UserError(f"{path} has no column {field!r}; its first line is {first!r:.80}")
            tables.append(path)
        elif kind(path) not in (*JSON, *TABLES, ".parquet") and (field or kind(Path(path.stem)) in (*JSON, *TABLES)):
            plain.append(path)
    if tables:
        notice(f"{listed(tables)}: no column is named 'text', so all is read as plain text; see data.py --field")
    if plain:
        unused = "--field was not used for " if field else "no records are looked for in "
        notice(f"{unused}{listed(plain)}: a {kind(plain[0]) or 'file with no ending'} is read as plain text")


def check_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f"--encoding {encoding} is no text encoding; try utf-8, cp1252 or utf-16") from error


def _read(path: Path, encoding: str, take: Callable[[IO[str]], str]) -> Iterator[str]:
    """What `take` gives, until the file ends. A byte that cannot be decoded is kept, so that its line can be named."""
    name, opener = COMPRESSED.get(path.suffix.lower(), ("", lambda path: path.open("rb")))
    with io.TextIOWrapper(opener(path), encoding, errors="surrogateescape") as file:
        try:
            while block := take(file):
                if "\0" in block:  # UTF-16 and many binary files are valid UTF-8 too
                    raise _not_text(f"{path} holds NUL bytes, so it", encoding, like="utf-16")
                yield block
        except UnicodeError as error:
            raise _not_text(str(path), encoding) from error
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if not name:
                raise
            raise UserError(f"{path} is not a whole {name} file ({error}); fetch it again") from error


def _not_text(where: str, encoding: str, like: str = "cp1252") -> UserError:
    return UserError(
        f"{where} is not {encoding.upper()} text; name its encoding, as in --encoding {like}, or leave it out"
    )


def _checked(text: str, where: str, encoding: str) -> str:
    try:
        text.encode()  # fails on the bytes that `_read` kept, and on half a surrogate pair, which JSON can escape
    except UnicodeError as error:
        raise _not_text(where, encoding) from error
    return text


def read_text(path: Path, encoding: str = "utf-8") -> Document:
    blocks = enumerate(_read(path, encoding, lambda file: file.read(PIECE)))
    return pieces(_checked(block if i else block.removeprefix(BOM), str(path), encoding) for i, block in blocks)


def _lines(path: Path, encoding: str) -> Iterator[str]:
    for number, line in enumerate(_read(path, encoding, lambda file: file.readline(MAX_RECORD + 1)), 1):
        if len(line) > MAX_RECORD:
            raise UserError(
                f"{path}, line {number} is over {MAX_RECORD >> 20} MiB, the limit for one record or JSON array; "
                "split it into JSON Lines"
            )
        yield _checked(line.removeprefix(BOM), f"{path}, line {number}", encoding)


def _json(path: Path, field: str, encoding: str) -> Iterator[Document]:
    """JSON Lines, or one value, such as an array, that may be spread over many lines."""
    lines, first = _lines(path, encoding), True
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            value = json.loads(line.strip())
        except (ValueError, RecursionError) as error:
            if not (first and line.lstrip().startswith(("[", "{"))):
                raise UserError(
                    f"{where} is not JSON ({error}); JSON Lines has one whole object on each line"
                ) from error
            value = _whole_json(path, itertools.chain(["\n" * (number - 1), line], lines), f"{where} is not JSON")
        if first and isinstance(value, list) and not _is_chat(value):
            for item, record in enumerate(value, 1):
                yield _document(record, field, f"{path}, item {item}")
        else:
            yield _document(value, field, where)
        first = False


def _whole_json(path: Path, lines: Iterable[str], fault: str) -> Any:
    kept, size = [], 0
    for line in lines:
        kept.append(line)
        if (size := size + len(line)) > MAX_RECORD:
            raise UserError(
                f"{fault} by itself, and the file is over {MAX_RECORD >> 20} MiB, the limit for one record or JSON "
                "array; save it as JSON Lines"
            )
    try:
        return json.loads("".join(kept))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{fault} by itself, nor is {path} as a whole ({error})") from error


def _header(path: Path, field: str, encoding: str) -> tuple[str, int, int] | None:
    """A table's delimiter, the number of its header's line, and the field's column. None if it has no such column."""
    for number, line in enumerate(itertools.islice(_lines(path, encoding), TITLE_LINES), 1):
        rows = {}
        for delimiter in TABLES[kind(path)]:
            with suppress(csv.Error):  # an endless cell is no header
                rows[delimiter] = [name.strip() for name in next(csv.reader([line], delimiter=delimiter), [])]
        for delimiter, names in rows.items():
            for spelling in (names, [name.lower() for name in names]):
                if field in spelling:
                    return delimiter, number, spelling.index(field)
        if any(len([name for name in names if name.strip(",;")]) > 1 for names in rows.values()):
            break  # a title has one cell, so this was the header
    return None


def _table(path: Path, delimiter: str, header: int, column: int, encoding: str) -> Iterator[Document]:
    csv.field_size_limit(MAX_RECORD)
    lines = itertools.islice(_lines(path, encoding), header - 1, None)
    names = next(lines)
    spaced = names.count(delimiter) == names.count(delimiter + " ") > 0  # typed as: id, text
    rows = csv.reader(itertools.chain([names], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = header
    advice = "put text that holds a delimiter, quote or line break in double quotes, with each of its quotes doubled"
    try:
        width = len(next(rows))
        line = header + rows.line_num
        for row in rows:
            if any(cell.strip() for cell in row):
                if len(row) <= column or any(row[width:]):
                    raise UserError(f"{path}, line {line} has {len(row)} cells, but the header has {width}; {advice}")
                yield pieces([row[column]])
            line = header + rows.line_num
    except csv.Error as error:
        raise UserError(f"{path}, line {line} is no row of a table ({error}); {advice}") from error


def _parquet(path: Path, field: str) -> Iterator[Document]:
    need("data", "pyarrow")
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            if field not in (names := file.schema_arrow.names):
                for batch in itertools.islice(file.iter_batches(batch_size=1), 1):
                    _refuse_chat(batch.to_pylist()[0].values(), str(path))
                raise UserError(f"{path} has no column {field!r}, only {', '.join(names)}; see data.py --field")
            batches = file.iter_batches(batch_size=256, columns=[field], use_threads=False)
            for number, record in enumerate(itertools.chain.from_iterable(b.to_pylist() for b in batches), 1):
                yield _document(record, field, f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} cannot be read as Parquet ({error}); fetch it again") from error


def _document(record: Any, field: str, where: str) -> Document:
    text = record.get(field) if isinstance(record, dict) else record
    if isinstance(text, str):
        return pieces([_checked(text, where, "utf-8")])
    if not isinstance(record, dict):
        _refuse_chat([record], where)
        raise UserError(f"{where} is {record!r:.40}, but a record is an object or a string")
    _refuse_chat([text] if field in record else record.values(), where)
    if field not in record:
        raise UserError(f"{where} has no field {field!r}, only {list(record)!r:.200}; see data.py --field")
    raise UserError(f"{where} has {text!r:.40} in {field!r}, not text; mend or drop that record")


def _is_chat(value: Any) -> bool:
    """Turns, as OpenAI and ShareGPT write them."""
    turn = value[0] if isinstance(value, list) and value else None
    return isinstance(turn, dict) and (turn.keys() >= {"role", "content"} or turn.keys() >= {"from", "value"})


def _refuse_chat(values: Iterable[Any], where: str) -> None:
    if any(map(_is_chat, values)):
        raise UserError(f"{where} holds chat messages, not text; write each conversation as one string, under 'text'")
