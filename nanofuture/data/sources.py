"""Documents from users' files: plain text, JSON, tables and Parquet. All but a JSON array are streamed."""

import bz2
import gzip
import io
import itertools
import json
import lzma
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

from nanofuture import UserError
from nanofuture.base.console import listed, need, notice
from nanofuture.data.tables import Check, Header, check_row, find_header, read_table
from nanofuture.data.tokenizer import END_OF_TEXT, PIECE, pieces

MAX_TEXT = 2**29  # bytes of text that --data reads whole
MAX_RECORD = 2**27  # characters in what is read whole: a JSON line or array, or a cell of a table
JSON = (".jsonl", ".ndjson", ".jl", ".json")
RECORDS = (*JSON, ".parquet")
TABLES = {".csv": ",;\t", ".tsv": "\t,;"}  # the delimiters that a spreadsheet may have used
BOM = "\ufeff"
MARKER_LINE = re.compile(rf"(?<=\n)[ \t]*{re.escape(END_OF_TEXT)}[ \t]*(?:\n|\Z)")
Document = Iterable[str]  # its text, in pieces


Records = Iterator[tuple[Any, str]]  # each with its place, for messages
FOR_TEXT = "name its text with data.py --field, or train on pairs with --prompt-field and --answer-field"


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


def read_documents(
    files: Iterable[Path], fields: Sequence[str] = ("text",), encoding: str = "utf-8", check_row: Check = check_row
) -> Iterator[Document]:
    """A text file is one document, unless marker lines divide it. The other kinds hold one in each record."""
    for path in files:
        if kind(path) in RECORDS:
            yield from (_joined(_texts(*found, fields, FOR_TEXT)) for found in records(path, fields, encoding))
        elif kind(path) in TABLES and (header := _header(path, fields, encoding)):
            yield from map(_joined, read_table(path, _lines(path, encoding), header, MAX_RECORD, check_row))
        else:
            yield from _between_markers(read_text(path, encoding))


def as_text(field: str, value: Any) -> Any:
    """Numbers and booleans are text too."""
    if isinstance(value, int | float | Decimal) and math.isfinite(value):
        return str(value).lower()  # true and false, as in JSON
    return value


def read_records(
    path: Path, fields: Sequence[str], encoding: str, advice: str, as_text: Callable[[str, Any], Any] = as_text
) -> Iterator[list[str]]:
    """The text of each of `fields`, record by record. `advice` ends a refusal."""
    if kind(path) in RECORDS:
        found = records(path, fields, encoding, parse_int=str, parse_float=str)  # numbers as they are written
        return (_texts(record, where, fields, advice, as_text) for record, where in found)
    if kind(path) not in TABLES:
        raise UserError(f"{path} has no fields; records are read from JSON Lines, CSV, TSV and Parquet")
    if not (header := _header(path, fields, encoding)):
        first, wanted = next(_lines(path, encoding), "").strip(), " and ".join(map(repr, fields))
        raise UserError(f"{path} needs the columns {wanted}, but begins {first!r:.80}; {advice}")
    return read_table(path, _lines(path, encoding), header, MAX_RECORD, check_row)


def records(path: Path, fields: Sequence[str] | None, encoding: str, **parsing: Any) -> Records:
    if kind(path) not in RECORDS:
        raise UserError(f"{path} holds no chats; they are read from JSON Lines, JSON and Parquet")
    return _parquet(path, fields) if kind(path) == ".parquet" else _json(path, encoding, **parsing)


def first_record(files: Iterable[Path], encoding: str) -> dict[str, Any]:
    found = (record for path in files if kind(path) in RECORDS for record, _ in records(path, None, encoding))
    return record if isinstance(record := next(found, None), dict) else {}


def sizes(files: Iterable[Path], encoding: str) -> Iterator[int]:
    """The characters in each line or row, after decompression."""
    for path in files:
        if kind(path) in RECORDS:
            yield from map(len, _lines(path, encoding) if kind(path) in JSON else map(str, _parquet(path, None)))


def has_records(path: Path, fields: Sequence[str], encoding: str) -> bool:
    return kind(path) in RECORDS or (kind(path) in TABLES and bool(_header(path, fields, encoding)))


def check_fields(files: Iterable[Path], fields: Sequence[str], encoding: str) -> None:
    """Say which files will be plain text where their user may expect records. `fields` are those that were typed."""
    tables, plain = [], []
    for path in files:
        if has_records(path, fields or ["text"], encoding):
            continue
        if kind(path) in TABLES:
            if fields:
                first = next(_lines(path, encoding), "").strip()
                field = next((field for field in fields if not _header(path, [field], encoding)), fields[-1])
                raise UserError(f"{path} has no column {field!r}; its first line is {first!r:.80}")
            tables.append(path)
        elif fields or kind(Path(path.stem)) in (*JSON, *TABLES):
            plain.append(path)
    if tables:
        notice(f"{listed(tables)}: no column is named 'text', so all is read as plain text; or {FOR_TEXT}")
    if plain:
        unused = "--field was not used for " if fields else "no records are looked for in "
        notice(f"{unused}{listed(plain)}: a {kind(plain[0]) or 'file with no ending'} is read as plain text")


def check_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f"--encoding {encoding} is no text encoding; try utf-8, cp1252 or utf-16") from error


def _opened(path: Path) -> IO[bytes]:
    return COMPRESSED[path.suffix.lower()][1](path) if path.suffix.lower() in COMPRESSED else path.open("rb")


def _read(path: Path, encoding: str, take: Callable[[IO[str]], str]) -> Iterator[str]:
    """What `take` gives, until the file ends. A byte that cannot be decoded is kept, so that its line can be named."""
    with io.TextIOWrapper(_opened(path), encoding, errors="surrogateescape") as file:
        try:
            while block := take(file):
                if "\0" in block:  # UTF-16 and many binary files are valid UTF-8 too
                    raise _not_text(path, encoding)
                yield block
        except UnicodeError as error:
            raise _not_text(path, encoding) from error
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if path.suffix.lower() not in COMPRESSED:
                raise
            if "too much memory for decoding" in str(error):  # zstd's words for a window above 128 MiB
                raise UserError(
                    f"{path} was compressed with a long window, which pyarrow cannot read; "
                    "unpack it first with: zstd -d --long=31"
                ) from error
            name = COMPRESSED[path.suffix.lower()][0]
            raise UserError(f"{path} is not a whole {name} file ({error}); fetch it again") from error


def _not_text(where: str | Path, encoding: str) -> UserError:
    return UserError(
        f"{where} is not {encoding.upper()} text; name its encoding, as in --encoding cp1252 or utf-16. "
        "If it is a binary file, or has NUL bytes, leave it out"
    )


def _checked(text: str, path: Path, encoding: str, line: int | None = None) -> str:
    try:
        text.encode()  # fails on the bytes that `_read` kept
    except UnicodeError as error:
        raise _not_text(f"{path}, line {line}" if line else path, encoding) from error
    return text


def read_text(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """In blocks that end with a line, unless that line is very long."""
    for i, block in enumerate(_read(path, encoding, lambda file: file.read(PIECE) + file.readline(PIECE))):
        yield _checked(block if i else block.removeprefix(BOM), path, encoding)


def _between_markers(blocks: Iterable[str]) -> Iterator[Document]:
    """A line that holds only <|endoftext|> ends a document, as in TinyStories."""

    def numbered() -> Iterator[tuple[int, str]]:
        number, before = 0, "\n"
        for block in filter(None, blocks):
            first, *others = MARKER_LINE.split(before + block) if END_OF_TEXT in block else [before + block]
            yield from enumerate([first[1:], *others], number)
            number, before = number + len(others), block[-1]

    for _, parts in itertools.groupby(numbered(), key=lambda part: part[0]):
        document = pieces(text for _, text in parts)
        start = list(itertools.islice(document, 2))
        if len(start) == 2 or "".join(start).strip():  # not the blank lines around a marker
            yield itertools.chain(start, document)


def _joined(texts: Iterable[str]) -> Document:
    return pieces(["\n".join(filter(None, texts))])


def _lines(path: Path, encoding: str) -> Iterator[str]:
    for number, line in enumerate(_read(path, encoding, lambda file: file.readline(MAX_RECORD + 1)), 1):
        if len(line) > MAX_RECORD:
            raise UserError(
                f"{path}, line {number} is over {MAX_RECORD >> 20} MiB, the limit for one record or JSON array; "
                "split it into JSON Lines"
            )
        yield _checked(line.removeprefix(BOM), path, encoding, number)


def _json(path: Path, encoding: str, **parsing: Any) -> Records:
    """JSON Lines, or one value, such as an array, that may be spread over many lines."""
    lines, first = _lines(path, encoding), True
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            value = json.loads(line.strip(), **parsing)
        except (ValueError, RecursionError) as error:
            if not (first and line.lstrip().startswith(("[", "{"))):
                raise UserError(f"{where} is not JSON ({error}); put one object on each line") from error
            rest = itertools.chain(["\n" * (number - 1), line], lines)
            value = _whole_json(path, rest, f"{where} is not JSON", **parsing)
        if first and isinstance(value, list) and not looks_like_turns(value):
            for item, record in enumerate(value, 1):
                yield record, f"{path}, item {item}"
        else:
            yield value, where
        first = False


def _whole_json(path: Path, lines: Iterable[str], fault: str, **parsing: Any) -> Any:
    kept, size = [], 0
    for line in lines:
        kept.append(line)
        if (size := size + len(line)) > MAX_RECORD:
            raise UserError(
                f"{fault} by itself, and the file is over {MAX_RECORD >> 20} MiB, the limit for one record or JSON "
                "array; save it as JSON Lines"
            )
    try:
        return json.loads("".join(kept), **parsing)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{fault} by itself, nor is {path} as a whole ({error})") from error


def _header(path: Path, fields: Sequence[str], encoding: str) -> Header | None:
    return find_header(_lines(path, encoding), TABLES[kind(path)], fields)


def _parquet(path: Path, fields: Sequence[str] | None) -> Records:
    """Only `fields` are read, if the file has them all."""
    need("data", "pyarrow")
    import pyarrow.parquet

    def rows(batch: Any) -> list[dict[str, Any]]:
        """Widened directly, a float32 0.1 would become 0.10000000149."""
        columns = [c.cast("string").cast("float64") if c.type == pyarrow.float32() else c for c in batch.columns]
        return pyarrow.record_batch(columns, names=batch.schema.names).to_pylist()

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            columns = [*dict.fromkeys(fields)] if fields and {*fields} <= {*file.schema_arrow.names} else None
            batches = file.iter_batches(batch_size=256, columns=columns, use_threads=False)
            for number, record in enumerate(itertools.chain.from_iterable(map(rows, batches)), 1):
                yield record, f"{path}, row {number}"
    except MemoryError:  # pyarrow's is an ArrowException too, but the file is not at fault
        raise
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} cannot be read as Parquet ({error}); fetch it again") from error


def _texts(
    record: Any, where: str, fields: Sequence[str], advice: str, as_text: Callable = lambda _, value: value
) -> list[str]:
    if isinstance(record, str):
        return [whole_characters(record)]
    if not isinstance(record, dict):
        _refuse_chat([record], where)
        raise UserError(f"{where} is {record!r:.40}, but a record is an object or a string")
    texts = []
    for field in fields:
        if field not in record:
            _refuse_chat(record.values(), where)
            raise UserError(f"{where} has no field {field!r}, only {list(record)!r:.200}; {advice}")
        if not isinstance(text := as_text(field, record[field]), str):
            _refuse_chat([text], where)
            raise UserError(f"{where} has {text!r:.40} in {field!r}, not text; mend or drop that record")
        texts.append(whole_characters(text))
    return texts


def whole_characters(text: str) -> str:
    """JSON can escape half a surrogate pair, as when a post is cut short inside an emoji."""
    try:
        text.encode()
    except UnicodeError:
        return re.sub("[\ud800-\udfff]", "\ufffd", text)
    return text


def looks_like_turns(value: Any) -> bool:
    """Turns, as OpenAI and ShareGPT write them."""
    turn = value[0] if isinstance(value, list) and value else None
    return isinstance(turn, dict) and (turn.keys() >= {"role", "content"} or turn.keys() >= {"from", "value"})


def _refuse_chat(values: Iterable[Any], where: str) -> None:
    if any(map(looks_like_turns, values)):
        raise UserError(
            f"{where} holds chat messages, not text; --data trains on a file of chats alone, with no field named, "
            'if each record is {"messages": [{"role": ..., "content": ...}, ...]}'
        )


def read_prompts(path: Path, encoding: str = "utf-8") -> list[str]:
    """One in each record, under "prompt" or "text"; in plain text, one on each line that is not blank."""
    if not path.is_file():
        raise UserError(f"--prompts {path} is not a file")
    check_encoding(encoding)
    if kind(path) in (*RECORDS, *TABLES):
        field = "prompt" if _has_field(path, "prompt", encoding) else "text"
        advice = '--prompts needs a field named "prompt" in every record, or else one named "text"'
        prompts = ["".join(texts) for texts in read_records(path, [field], encoding, advice)]
    else:
        prompts = [line.rstrip("\n") for line in _lines(path, encoding) if line.strip()]
    if not prompts:
        raise UserError(f"{path} holds no prompts")
    return prompts


def _has_field(path: Path, field: str, encoding: str) -> bool:
    if kind(path) in TABLES:
        return bool(_header(path, [field], encoding))
    return any(isinstance(record, dict) and field in record for record, _ in records(path, None, encoding))
