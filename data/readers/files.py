"""The one reader of users' files: JSON Lines, JSON, CSV, TSV, Parquet and Arrow, gzipped or not."""

import gzip
import io
import math
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, filterfalse, islice
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
from charset_normalizer import from_bytes

from rainbow_padding.console import warn
from rainbow_padding.data.readers.cells import (
    JSON,
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    is_list_of_objects,
    json_problem,
    parse_json,
    plain_name,
)
from rainbow_padding.data.readers.tables import PassedOver, Rows, table_rows
from rainbow_padding.errors import UserError, require

JSON_SUFFIXES, CSV_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
ARROW_SUFFIXES = (".parquet", ".arrow", ".feather")
SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, *ARROW_SUFFIXES)
FORMATS = "JSON Lines, JSON, CSV, TSV, Parquet or Arrow"
MAX_JSON_BYTES = 1_000_000_000

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # UTF-16 and UTF-32 with a byte-order mark
_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARRO", b"\xff\xff\xff\xff"
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x28\xb5\x2f\xfd", b"\xfd7zX", b"BZh9")
_WRAPPERS = ("data", "rows", "records", "items", "examples", "instances", "train")
_NOT_BLANK = re.compile(r"[^\s\ufeff]")
_ROWS_AT_ONCE, _SAMPLE_BYTES = 256, 1 << 16

OnBroken = Callable[[str, str], None]
"""Takes the place of a row that cannot be read, and the problem."""


@dataclass(frozen=True, slots=True)
class Record:
    """One row of a file."""

    fields: dict[str, Any]
    """Column names are in lower case, with underscores. CSV cells are strings."""
    source: str
    line: int
    unit: str = "line"
    """`row` in a format that has no lines."""
    index: int = 0
    """Its place among the file's rows, from 0. Blank and broken rows keep theirs."""
    is_table: bool = False
    """It is a row of CSV or the like, where even a list is written as text."""
    passed_over: tuple[tuple[str, str], ...] = ()
    """What the file has since the row before that is no data, and where. A `ReadReport` names it."""

    @property
    def where(self) -> str:
        return f"{self.source}, {self.unit} {self.line}"


def refuse(where: str, problem: str) -> None:
    raise UserError(f"{where}: {problem}.")


def read_records(
    path: Path, columns: Collection[str] = (), on_broken: OnBroken = refuse, *, legacy: bool = False
) -> Iterator[Record]:
    """Stream the rows of a file. Its content decides the format, and its suffix only in doubt.

    `columns` are names to expect, in lower case. They help to find a CSV header under a title.
    `legacy` reads tables as release 0.1.0 did.
    """
    with _open(path) as file:
        magic = file.peek(4)[:4]
        require(
            magic not in _ARCHIVES, f"{path} is a spreadsheet or an archive. Save or unpack it as {FORMATS}."
        )
        if magic in (_PARQUET, _ARROW_FILE, _ARROW_STREAM):
            yield from to_records(enumerate(_arrow_rows(file, magic, path), 1), str(path), "row", on_broken)
            return
        require(
            suffix_of(path) not in ARROW_SUFFIXES,
            f"{path} does not hold what its suffix says. It may be a failed download or a Git LFS pointer.",
        )
        with _as_text(file, path) as text:
            if found := _json_rows(text, path, columns):
                yield from to_records(found[0], str(path), found[1], on_broken)
            else:
                delimiters = "\t,;|" if suffix_of(path) == ".tsv" else ",;\t|"
                rows = table_rows(partial(_lines, text, path), path, delimiters, columns, legacy)
                yield from to_records(rows, str(path), "line", on_broken, is_table=True)


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a text file, however it was saved, each but the last ending in \\n."""
    with _open(path) as file, _as_text(file, path) as text:
        yield from _lines(text, path)


def to_records(
    rows: Rows, source: str, unit: str, on_broken: OnBroken = refuse, *, is_table: bool = False
) -> Iterator[Record]:
    """Give numbered rows their plain column names, and report those that are not objects."""
    index, passed_over = -1, list[tuple[str, str]]()
    for number, row in rows:
        if isinstance(row, PassedOver):
            index += row.is_row
            passed_over.append((row.what, f"{source}, {unit} {number}"))
            continue
        index += 1
        if isinstance(row, dict):
            fields = {plain_name(name): value for name, value in row.items()}
            if len(fields) == len(row):
                yield Record(fields, source, number, unit, index, is_table, tuple(passed_over))
                passed_over.clear()
                continue
            problem = f"two of the columns {list(row)[:20]} differ only in letter case or spaces. Rename one"
        elif isinstance(row, ValueError):
            problem = str(row)
        else:
            problem = f'a row must be an object such as {{"prompt": ...}}, not {row!r:.40}'
        on_broken(f"{source}, {unit} {number}", problem)


def suffix_of(path: Path) -> str:
    """The suffix in lower case, looking past `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    """The unzipped bytes, in a file that can be rewound. A pipe is copied for that."""
    require(path.exists(), f"{path} does not exist.")
    require(not path.is_dir(), f"{path} is a folder. Give a file: {FORMATS}.")
    with ExitStack() as stack:
        file: Any = stack.enter_context(path.open("rb"))
        if not file.seekable():
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
            file.seek(0)
        if file.peek(2).startswith(b"\x1f\x8b"):
            file = stack.enter_context(io.BufferedReader(gzip.GzipFile(fileobj=file), _SAMPLE_BYTES))
        try:
            yield file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(
                f"{path} is a damaged or unfinished gzip file ({error}). Copy it again."
            ) from None


@contextmanager
def _as_text(file: Any, path: Path) -> Iterator[TextIO]:
    with io.TextIOWrapper(file, _encoding_of(file, path)) as text:
        file.seek(0)
        try:
            yield text
        except UnicodeDecodeError as error:
            position = file.tell() - len(error.object) + error.start
            file.seek(0)
            line = next(number for number, _ in enumerate(file, 1) if file.tell() > position)
            raise UserError(
                f"{path}, line {line}: these bytes are not {text.encoding}, as those before them are. "
                "The file is damaged or mixes encodings. Save it as UTF-8."
            ) from None


def _encoding_of(file: Any, path: Path) -> str:
    # ASCII is alike in UTF-8 and Windows-1252, so only another line tells them apart, however late it comes.
    lines = iter(partial(file.readline, _SAMPLE_BYTES), b"")
    if b"\0" in file.peek(2)[:2]:
        encodings, sample = ["utf_16_le", "utf_16_be"], bytearray(file.read(_SAMPLE_BYTES))
    else:
        encodings, sample = _ENCODINGS, bytearray(next(filterfalse(bytes.isascii, lines), b""))
    while (len(sample) % 4 or not sample[-2:].isascii()) and (byte := file.read(1)):  # to a character's end
        sample += byte
    # With no threshold, and UTF-8 first, text that is valid UTF-8 is read as that however odd it looks.
    matches = from_bytes(sample, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False)
    match = min(matches, key=lambda match: match.encoding == "cp1252", default=None)
    # Western text has an accent here and there. Whole words of them are Cyrillic, Chinese or the like.
    if match is None or (match.encoding == "cp1252" and re.search("[¡-ÿ]{5}", str(match))):
        raise UserError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    if match.encoding == "cp1252":
        warn(f"{path} is not UTF-8, and is read as Windows-1252.")
    return match.encoding.replace("_", "-")


def _lines(text: TextIO, path: Path) -> Iterator[str]:
    text.seek(0)
    for number, line in enumerate(iter(partial(text.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            refuse(f"{path}, line {number}", TOO_LARGE)
        yield line.removeprefix("\ufeff")  # files joined with `cat` keep a byte-order mark at each seam


def _json_rows(text: TextIO, path: Path, columns: Collection[str]) -> tuple[Rows, str] | None:
    """The rows, and what their numbers count. None if the file is not JSON."""
    lines = iter(partial(text.readline, MAX_ROW_CHARACTERS), "")  # a JSON list may be one line of any length
    head = list(islice(filter(str.strip, (line.removeprefix("\ufeff") for line in lines)), 2))
    opening, suffix = "".join(head).lstrip()[:1], suffix_of(path)
    if not (suffix in JSON_SUFFIXES or opening == "{" or (opening == "[" and suffix not in CSV_SUFFIXES)):
        return None
    if opening != "[" and any(line.startswith("{") and line.rstrip().endswith("}") for line in head):
        rows, unit = _json_lines(text, path), "line"
    else:
        rows, unit = enumerate(_json_values(text, path), 1), "row"
    first = list(islice(rows, 2))
    if len(first) == 1 and (inner := _unwrap(first[0][1], columns)):
        rows, unit = inner, "row"
    else:
        rows = chain(first, rows)
    if "prompt" in columns:  # a list of texts is a list of prompts
        rows = ((number, {"prompt": row} if isinstance(row, str) else row) for number, row in rows)
    return rows, unit


def _json_lines(text: TextIO, path: Path) -> Rows:
    for number, line in enumerate(_lines(text, path), 1):
        if line := line.strip().removesuffix(","):
            yield number, parse_json(line)


def _json_values(text: TextIO, path: Path) -> Iterator[Any]:
    """The items of a list, or values that follow each other, as jq writes them. Only the text is held whole."""
    require(
        text.buffer.seek(0, io.SEEK_END) <= MAX_JSON_BYTES,
        f"{path} is over the limit of {MAX_JSON_BYTES:,} bytes for JSON. Save it as JSON Lines, which has none.",
    )
    text.seek(0)
    document, position, in_list = text.read(), 0, False
    while found := _NOT_BLANK.search(document, position):
        if found[0] in (",]" if in_list else "["):
            position, in_list = found.end(), found[0] != "]"
            continue
        try:
            value, position = JSON.raw_decode(document, found.start())
        except (ValueError, RecursionError) as error:
            line = 1 + document.count("\n", 0, getattr(error, "pos", found.start()))
            raise UserError(f"{path}, line {line}: {json_problem(error)}.") from None
        yield value
    require(not in_list, f"{path} ends before its list is closed. Copy it again.")


def _unwrap(value: Any, columns: Collection[str]) -> Rows | None:
    """The rows inside a file that is one object: a table by columns, or a list under a name such as `data`."""
    if not isinstance(value, dict) or not value:
        return None
    if table := _table_in(value, columns):
        return enumerate(table, 1)
    names = {plain_name(name): item for name, item in value.items()}
    lists = [name for name, item in names.items() if is_list_of_objects(item)]
    if not lists and isinstance(names.get("prompts"), list):
        lists = ["prompts"]
    if len(lists) != 1 or not names.keys().isdisjoint(columns) or not (columns or lists[0] in _WRAPPERS):
        return None
    rows = names.pop(lists[0])
    beside = [(1, PassedOver(f"what stands beside the rows: {', '.join(names):.300}"))] if names else []
    return chain(beside, enumerate(rows, 1))


def _table_in(value: dict[str, Any], columns: Collection[str]) -> list[Any]:
    """The rows of an object that pandas' `to_json` or `to_dict`, or the `to_dict` of `datasets`, wrote."""
    items = list(value.values())
    if all(isinstance(cells, dict) for cells in items):
        if all(cells.keys() == items[0].keys() for cells in items) and all(map(str.isdigit, items[0])):
            return [{name: cells[index] for name, cells in value.items()} for index in items[0]]
        return items if all(map(str.isdigit, value)) else []
    if not all(isinstance(cells, list) and cells for cells in items):
        return []
    if value.keys() - {"index"} == {"columns", "data"}:
        names, rows = [str(name) for name in value["columns"]], value["data"]
    else:
        # One row can be all lists too, but of turns or of token ids.
        known = [cells[0] for name, cells in value.items() if plain_name(name) in columns]
        if any(isinstance(cell, dict) for cell in known) or all(isinstance(cell, int) for cell in known):
            return []
        if len(set(map(len, items))) > 1:
            lengths = ", ".join(f"{name} has {len(cells)}" for name, cells in value.items())
            return [ValueError(f"the columns differ in length: {lengths:.300}")]
        names, rows = list(value), [list(cells) for cells in zip(*items, strict=True)]
    misfit = ValueError(f"the row does not have the {len(names)} cells that `columns` names")
    return [
        dict(zip(names, row, strict=True)) if isinstance(row, list) and len(row) == len(names) else misfit
        for row in rows
    ]


def _arrow_rows(file: Any, magic: bytes, path: Path) -> Iterator[dict[str, Any]]:
    from pyarrow.parquet import ParquetFile  # slow to import

    try:
        if magic == _PARQUET:
            batches = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(_ROWS_AT_ONCE)
        elif magic == _ARROW_FILE:
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        for batch in batches:
            for start in range(0, len(batch), _ROWS_AT_ONCE):
                yield from batch.slice(start, _ROWS_AT_ONCE).to_pylist()
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is damaged or unfinished ({error}). Copy it again.") from None
