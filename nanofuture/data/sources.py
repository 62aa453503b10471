"""Documents and records from users' files: plain text, JSON, tables and Parquet. All but a JSON array are streamed."""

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
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

from nanofuture import UserError
from nanofuture.base.console import listed, need, notice
from nanofuture.data.tables import TABLES, Record, find_header, read_table
from nanofuture.data.tokenizer import END_OF_TEXT, PIECE, pieces

MAX_TEXT = 2**29  # bytes of text that --data reads whole
MAX_RECORD = 2**27  # characters in what is read whole: a JSON line or array, or a cell of a table
JSON = (".jsonl", ".ndjson", ".jl", ".json")
RECORDS = (*JSON, ".parquet")
AS_WRITTEN = json.JSONDecoder(parse_int=str, parse_float=str).decode  # so that 1.50 does not become 1.5
BOM = "\ufeff"
MARKER_LINE = re.compile(rf"(?<=\n)[ \t]*{re.escape(END_OF_TEXT)}[ \t]*(?:\n|\Z)")
FOR_TEXT = 'use data.py --field for text, --prompt-field and --answer-field for pairs, or "messages" for chats'
Document = Iterable[str]  # its text, in pieces
T = TypeVar("T")


def _zstd(path: Path) -> IO[bytes]:
    need("data", "pyarrow")
    import pyarrow

    return pyarrow.input_stream(path, compression="zstd", buffer_size=2**16)


COMPRESSED: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _zstd}


def kind(path: Path) -> str:
    """The ending that says how to read a file: ".jsonl" for A.JSONL.gz."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def has_records(path: Path, fields: Sequence[str], encoding: str) -> bool:
    """`fields` are those that were typed. With none, a table that has no "text" column is plain text."""
    if kind(path) in TABLES:
        return bool(fields or find_header(_lines(path, encoding), kind(path), ["text"]))
    return kind(path) in RECORDS


def report_plain_text(files: Iterable[Path], fields: Sequence[str], encoding: str) -> None:
    """Names the files that are plain text where their user may expect records."""
    expected = (path for path in files if fields or {kind(path), kind(Path(path.stem))} & {*RECORDS, *TABLES})
    if plain := [path for path in expected if not has_records(path, fields, encoding)]:
        needs = 'an ending such as .jsonl or .csv, and a table needs a column "text" or data.py --field'
        notice(f"read as plain text: {listed(plain)}; records need {needs}")


def read_documents(
    files: Iterable[Path], fields: Sequence[str] = (), encoding: str = "utf-8", check_rows: bool = True
) -> Iterator[Document]:
    """A text file is one document, unless marker lines divide it. The other kinds hold one in each record."""
    names = fields or ["text"]
    for path in files:
        if has_records(path, fields, encoding):
            texts = read_records(path, encoding, partial(text_of, fields=names), names, check_rows=check_rows)
            yield from (pieces([text]) for text in texts)
        else:
            yield from _between_markers(read_text(path, encoding))


def read_records(
    path: Path,
    encoding: str,
    convert: Callable[[Any], T],
    fields: Sequence[str] = (),
    decode: Callable[[str], Any] = json.loads,
    check_rows: bool = True,
) -> Iterator[T]:
    """What `convert` makes of each record. If it refuses one, the file and the line are named."""
    if kind(path) in JSON:
        found = _json(path, encoding, decode)
    elif kind(path) == ".parquet":
        found = _parquet(path, fields)
    elif kind(path) in TABLES and fields:
        found = read_table(path, partial(_lines, path, encoding), kind(path), fields, MAX_RECORD, check_rows)
    else:
        raise UserError(f"{path} has no records; use JSON Lines, JSON or Parquet, or for pairs also CSV or TSV")
    for record, where in found:
        try:
            yield convert(record)
        except UserError as error:
            raise UserError(f"{where}: {error}") from error


def text_of(record: Any, fields: Sequence[str], as_text: Callable[[Any], Any] = lambda value: value) -> str:
    """Those of its `fields` that are not empty, one to a line. A bare string is its own text."""
    if isinstance(record, str):
        return whole_characters(record)
    if not isinstance(record, dict):
        raise UserError(f"it is {record!r:.40}, but a record is an object or a string")
    texts = []
    for field in fields:
        if field not in record:
            advice = FOR_TEXT if field == "text" else "add that field, or correct its name"
            raise UserError(f"it has no field {field!r}, only {list(record)!r:.200}; {advice}")
        if not isinstance(text := as_text(record[field]), str):
            raise UserError(f"it has {text!r:.40} in {field!r}, not text; mend or drop that record")
        texts.append(text)
    return whole_characters("\n".join(filter(None, texts)))


def as_text(value: Any) -> Any:
    """Numbers and booleans are text too."""
    if isinstance(value, int | float | Decimal) and math.isfinite(value):
        return str(value).lower()  # true and false, as in JSON
    return value


def whole_characters(text: str) -> str:
    """JSON can escape half a surrogate pair, as when a post is cut short inside an emoji."""
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)


def read_prompts(path: Path, encoding: str = "utf-8") -> list[str]:
    """One in each record, under "prompt" or else "text"; in plain text, one on each line that is not blank."""
    if not path.is_file():
        raise UserError(f"--prompts {path} is not a file")
    if kind(path) in (*RECORDS, *TABLES):
        fields = ["text" if _is_named_text(path, encoding) else "prompt"]
        prompts = [*read_records(path, encoding, partial(text_of, fields=fields, as_text=as_text), fields, AS_WRITTEN)]
    else:
        prompts = [line.rstrip("\n") for line in _lines(path, encoding) if line.strip()]
    if not prompts:
        raise UserError(f"{path} holds no prompts")
    return prompts


def _is_named_text(path: Path, encoding: str) -> bool:
    """Whether its records have a field "text" and none has a "prompt"."""
    if kind(path) in TABLES:
        return has_records(path, (), encoding) and not find_header(_lines(path, encoding), kind(path), ["prompt"])
    names = set[str]().union(*read_records(path, encoding, lambda record: record if isinstance(record, dict) else {}))
    return "text" in names and "prompt" not in names


def sizes(files: Iterable[Path], fields: Sequence[str], encoding: str) -> Iterator[int]:
    """The characters in each line or row, after decompression."""
    for path in files:
        yield from map(len, map(str, _parquet(path, fields)) if kind(path) == ".parquet" else _lines(path, encoding))


def _read(path: Path, encoding: str, take: Callable[[IO[str]], str], by_line: bool = False) -> Iterator[str]:
    """What `take` gives, until the file ends."""
    decompress, number = COMPRESSED.get(path.suffix.lower()), 1

    def refusal(fault: str) -> UserError:
        return UserError(f"{path}, line {number} {fault}" if by_line else f"{path} {fault}")

    with decompress(path) if decompress else path.open("rb") as raw:
        try:
            # A byte that cannot be decoded is kept until its own block is encoded, so that its line can be named.
            file = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
            while block := take(file):
                if len(block) > MAX_RECORD:
                    raise refusal(f"is over {MAX_RECORD >> 20} MiB, the limit for one record or JSON array; split it")
                if b"\0" in block.encode():  # UTF-16 and many binary files are valid UTF-8 too
                    raise UnicodeError
                yield block.removeprefix(BOM) if by_line or number == 1 else block
                number += 1
        except LookupError as error:
            raise UserError(f"--encoding {encoding} is no text encoding; try utf-8, cp1252 or utf-16") from error
        except UnicodeError as error:
            raise refusal(
                f"is not {encoding.upper()} text; name its encoding, as in --encoding cp1252 or utf-16. "
                "If it is a binary file, or has NUL bytes, leave it out; for a shard, pass its folder"
            ) from error
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            advice = "; fetch it again, or unpack it first" if decompress else ""
            raise UserError(f"{path} cannot be read ({error}){advice}") from error


def read_text(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """In blocks that end with a line, unless that line is very long."""
    return _read(path, encoding, lambda file: file.read(PIECE) + file.readline(PIECE))


def _lines(path: Path, encoding: str) -> Iterator[str]:
    return _read(path, encoding, lambda file: file.readline(MAX_RECORD + 1), by_line=True)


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


def _json(path: Path, encoding: str, decode: Callable[[str], Any]) -> Iterator[Record]:
    """JSON Lines; or, if the first line is not JSON by itself, one value over many lines. That may be an array."""
    lines = ((line, f"{path}, line {n}") for n, line in enumerate(_lines(path, encoding), 1) if line.strip())
    for i, (line, where) in enumerate(lines):
        try:
            value = decode(line.strip())
        except (ValueError, RecursionError) as error:
            if i > 0:
                raise UserError(f"{where} is not JSON ({error}); put one object on each line") from error
            lines.close()  # they are all parts of this value
            try:
                value = decode(next(_read(path, encoding, lambda file: file.read(MAX_RECORD + 1))))
            except (ValueError, RecursionError, UserError) as whole:
                raise UserError(f"{where} is not JSON, nor can the file be read as a whole ({whole})") from whole
        if i == 0 and isinstance(value, list):
            yield from ((record, f"{path}, item {n}") for n, record in enumerate(value, 1))
        else:
            yield value, where


def _parquet(path: Path, fields: Sequence[str]) -> Iterator[Record]:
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
