"""Read users' files as rows: JSON Lines, JSON, CSV, TSV, Parquet and Arrow, gzipped or not."""

import gzip
import io
import json
import math
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, filterfalse, islice
from pathlib import Path
from typing import Any, NoReturn, TextIO

import pyarrow as pa
from charset_normalizer import from_bytes

from rainbow_padding.console import warn
from rainbow_padding.data.readers import cells
from rainbow_padding.data.readers.cells import MAX_ROW_CHARACTERS, first_object, plain_name
from rainbow_padding.data.readers.tables import PassedOver, Rows, table_rows
from rainbow_padding.errors import UserError, require

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv")
ARROW_SUFFIXES = (".parquet", ".arrow", ".feather")
SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, *ARROW_SUFFIXES)
FORMATS = "JSON Lines, JSON, CSV, TSV, Parquet or Arrow"
MAX_JSON_BYTES = 1_000_000_000

_ENCODINGS = ["utf_8", "cp1252"]
_ARROW_FORMATS = {b"PAR1": "parquet", b"ARRO": "file", b"\xff\xff\xff\xff": "stream"}
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x28\xb5\x2f\xfd", b"\xfd7zX", b"BZh9")
_WRAPPERS = ("data", "rows", "records", "items", "examples", "instances", "train")
_NOT_BLANK = re.compile(r"[^\s\ufeff]")
_ROWS_AT_ONCE = 256
_SAMPLE_BYTES = 1 << 16

OnBroken = Callable[[str, str], None]
"""This is called with the place of a row that cannot be read, and the problem."""


@dataclass(frozen=True, slots=True)
class Record:
    """This is one row of a file. Its column names are in lower case, with underscores."""

    fields: dict[str, Any]
    where: str
    """Messages name the row by this, such as `chats.jsonl, line 3`."""
    index: int = 0
    """The rows of a file are counted from 0, blank and broken ones included."""
    format: str = "json"
    """It is `json`, `arrow`, or `csv` for any table in text, where every cell is a string."""
    passed_over: tuple[tuple[str, str], ...] = ()
    """These say what stood between this row and the one before, such as a title, and where."""


def refuse(where: str, problem: str) -> NoReturn:
    raise UserError(f"{where}: {problem.removesuffix('.')}.") from None


def read_records(path: Path, columns: Collection[str] = (), on_broken: OnBroken = refuse) -> Iterator[Record]:
    """Stream the rows of a file. Its content decides the format, and its suffix only in doubt.

    `columns` are names to expect, in lower case. They help to find a CSV header under a title.
    """
    with _open(path) as file:
        magic = file.peek(4)[:4]
        if magic in _ARCHIVES:
            raise UserError(f"{path} is a spreadsheet or an archive. Save or unpack it as {FORMATS}.")
        if magic in _ARROW_FORMATS:
            rows = _arrow_rows(file, _ARROW_FORMATS[magic], path)
            yield from to_records(enumerate(rows, 1), f"{path}, row", "arrow", on_broken)
            return
        require(
            suffix_of(path) not in ARROW_SUFFIXES,
            f"{path} does not hold what its suffix says. It may be a failed download or a Git LFS pointer.",
        )
        with _as_text(file, path) as text:
            yield from to_records(*_text_rows(text, path, columns), on_broken)


def read_lines(path: Path) -> Iterator[str]:
    """Stream the lines of a text file, however it was saved. Each but the last ends in \\n."""
    with _open(path) as file, _as_text(file, path) as text:
        yield from _lines(text, path)


def to_records(rows: Rows, label: str, format: str, on_broken: OnBroken = refuse) -> Iterator[Record]:
    """Give numbered rows their plain column names. A row's place is `label` and its number."""
    index = -1
    passed_over: list[tuple[str, str]] = []
    for number, row in rows:
        where = f"{label} {number}"
        if isinstance(row, PassedOver):
            index += row.is_row
            passed_over.append((row.what, where))
            continue
        index += 1
        if isinstance(row, ValueError):
            on_broken(where, str(row))
        elif not isinstance(row, dict):
            on_broken(where, f'a row must be an object such as {{"prompt": ...}}, not {row!r:.40}')
        elif len(fields := {plain_name(name): value for name, value in row.items()}) < len(row):
            on_broken(where, f"two of the columns {list(row)[:20]} differ only in letter case or spaces")
        else:
            yield Record(fields, where, index, format, tuple(passed_over))
            passed_over.clear()


def suffix_of(path: Path) -> str:
    """Return the suffix in lower case, looking past `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    """Open the unzipped bytes as a file that can be rewound. A pipe is copied for that."""
    require(path.exists(), f"{path} does not exist.")
    require(not path.is_dir(), f"{path} is a folder. Give a file: {FORMATS}.")
    with ExitStack() as stack:
        file: Any = stack.enter_context(path.open("rb"))
        if not file.seekable():
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            file = copy
            file.seek(0)
        if file.peek(2).startswith(b"\x1f\x8b"):
            file = stack.enter_context(io.BufferedReader(gzip.GzipFile(fileobj=file), _SAMPLE_BYTES))
        try:
            yield file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            refuse(str(path), f"this is a damaged or unfinished gzip file ({error}). Copy it again")


def _encoding(file: Any, path: Path) -> str:
    """Return the encoding that the first bytes show, or else that of the first line that is not ASCII."""
    if (encoding := json.detect_encoding(file.peek(4))) != "utf-8":  # UTF-16 and UTF-32, with a BOM or not
        return encoding
    sample = bytearray(
        next(filterfalse(bytes.isascii, iter(partial(file.readline, _SAMPLE_BYTES), b"")), b"")
    )
    while not sample[-1:].isascii() and (byte := file.read(1)):  # to a character's end
        sample += byte
    # The whole sample must decode, but one byte is too little to rank by, so valid UTF-8 wins however odd it looks.
    match = from_bytes(
        sample, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    # No Western word is all accents.
    if match is None or (match.encoding == "cp1252" and re.search("[¡-ÿ]{5}", str(match))):
        raise UserError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    if match.encoding == "cp1252":
        warn(f"{path} is not UTF-8, and is read as Windows-1252.")
    return match.encoding


@contextmanager
def _as_text(file: Any, path: Path) -> Iterator[TextIO]:
    encoding = _encoding(file, path)
    file.seek(0)
    with io.TextIOWrapper(file, encoding) as text:
        try:
            yield text
        except UnicodeDecodeError as error:
            position = file.tell() - len(error.object) + error.start
            file.seek(0)
            line = next(number for number, _ in enumerate(file, 1) if file.tell() > position)
            refuse(f"{path}, line {line}", "the file is damaged here, or mixes encodings. Save it as UTF-8")


def _lines(text: TextIO, path: Path) -> Iterator[str]:
    text.seek(0)
    for number, line in enumerate(iter(partial(text.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            refuse(f"{path}, line {number}", cells.TOO_LARGE)
        yield line.removeprefix("\ufeff")  # files joined with `cat` keep a byte-order mark at each seam


def _text_rows(text: TextIO, path: Path, columns: Collection[str]) -> tuple[Rows, str, str]:
    """Return the rows of a table or of JSON, with their label and format, as `to_records` takes them."""
    lines = iter(partial(text.readline, MAX_ROW_CHARACTERS), "")  # a JSON list may be one line of any length
    head = list(islice(filter(str.strip, (line.removeprefix("\ufeff") for line in lines)), 2))
    opening = "".join(head).lstrip()[:1]
    suffix = suffix_of(path)
    if not (suffix in JSON_SUFFIXES or opening == "{" or (opening == "[" and suffix not in CSV_SUFFIXES)):
        delimiters = "\t,;|" if suffix == ".tsv" else ",;\t|"
        return table_rows(partial(_lines, text, path), path, delimiters, columns), f"{path}, line", "csv"
    is_lines = opening != "[" and any(line.startswith("{") and line.rstrip().endswith("}") for line in head)
    rows = _json_lines(text, path) if is_lines else enumerate(_json_values(text, path), 1)
    first_rows = list(islice(rows, 2))
    inner_rows = _unwrap(first_rows[0][1], columns) if len(first_rows) == 1 else None
    rows = inner_rows or chain(first_rows, rows)
    if "prompt" in columns:  # a list of texts is a list of prompts
        rows = ((number, {"prompt": row} if isinstance(row, str) else row) for number, row in rows)
    return rows, f"{path}, {'line' if is_lines and not inner_rows else 'row'}", "json"


def _json_lines(text: TextIO, path: Path) -> Rows:
    for number, line in enumerate(_lines(text, path), 1):
        if line := line.strip().removesuffix(","):
            try:
                yield number, cells.JSON.decode(line)
            except (ValueError, RecursionError) as error:
                yield number, ValueError(cells.json_problem(error))


def _json_values(text: TextIO, path: Path) -> Iterator[Any]:
    """Stream the items of a list, or values that follow each other, as jq writes them. The text is held whole."""
    require(
        text.buffer.seek(0, io.SEEK_END) <= MAX_JSON_BYTES,
        f"{path} is over the limit of {MAX_JSON_BYTES:,} bytes for JSON. Save it as JSON Lines, which has none.",
    )
    text.seek(0)
    document = text.read()
    position = 0
    in_list = False
    while match := _NOT_BLANK.search(document, position):
        if match[0] in (",]" if in_list else "["):
            position = match.end()
            in_list = match[0] != "]"
            continue
        try:
            value, position = cells.JSON.raw_decode(document, match.start())
        except (ValueError, RecursionError) as error:
            line = 1 + document.count("\n", 0, getattr(error, "pos", match.start()))
            refuse(f"{path}, line {line}", cells.json_problem(error))
        yield value
    require(not in_list, f"{path} ends before its list is closed. Copy it again.")


def _unwrap(value: Any, columns: Collection[str]) -> Rows | None:
    """Find the rows inside a file that is one object: a table by columns, or a list under a name such as `data`."""
    if not isinstance(value, dict) or not value:
        return None
    if table := _table_in(value, columns):
        return enumerate(table, 1)
    fields = {plain_name(name): item for name, item in value.items()}
    lists = [name for name, item in fields.items() if isinstance(item, list) and first_object(item)]
    if not lists and isinstance(fields.get("prompts"), list):
        lists = ["prompts"]
    if len(lists) != 1 or not fields.keys().isdisjoint(columns) or not (columns or lists[0] in _WRAPPERS):
        return None
    rows = fields.pop(lists[0])
    beside = [(1, PassedOver(f"what stands beside the rows: {', '.join(fields):.300}"))] if fields else []
    return chain(beside, enumerate(rows, 1))


def _table_in(table: dict[str, Any], columns: Collection[str]) -> list[Any]:
    """Return the rows of an object that pandas' `to_json` or `to_dict`, or the `to_dict` of `datasets`, wrote."""
    items = list(table.values())
    if all(isinstance(item, dict) for item in items):
        if all(item.keys() == items[0].keys() for item in items) and all(map(str.isdigit, items[0])):
            return [{name: column[index] for name, column in table.items()} for index in items[0]]
        return items if all(map(str.isdigit, table)) else []
    if not all(isinstance(item, list) and item for item in items):
        return []
    # One row can be all lists too, but of turns or of token ids.
    known = [column[0] for name, column in table.items() if plain_name(name) in columns]
    is_one_row = any(isinstance(cell, dict) for cell in known) or all(isinstance(cell, int) for cell in known)
    try:
        if table.keys() - {"index"} == {"columns", "data"}:
            return [dict(zip(map(str, table["columns"]), row, strict=True)) for row in table["data"]]
        return [] if is_one_row else [dict(zip(table, row, strict=True)) for row in zip(*items, strict=True)]
    except (ValueError, TypeError):
        return [ValueError("the columns differ in length")]


def _arrow_rows(file: Any, format: str, path: Path) -> Iterable[dict[str, Any]]:
    from pyarrow.parquet import ParquetFile  # slow to import

    try:
        if format == "parquet":
            batches = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(_ROWS_AT_ONCE)
        elif format == "file":
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        for batch in batches:
            for start in range(0, len(batch), _ROWS_AT_ONCE):
                yield from batch.slice(start, _ROWS_AT_ONCE).to_pylist()
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is damaged or unfinished ({error}). Copy it again.") from None
