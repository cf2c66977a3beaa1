"""The one reader of users' files: JSON Lines, JSON, CSV, TSV, Parquet and Arrow, gzipped or not."""

import csv
import gzip
import io
import json
import math
import re
import shutil
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, filterfalse, islice, zip_longest
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
from charset_normalizer import from_bytes

from rainbow_padding.console import warn
from rainbow_padding.errors import UserError, require

JSON_SUFFIXES, CSV_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
ARROW_SUFFIXES = (".parquet", ".arrow", ".feather")
SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, *ARROW_SUFFIXES)
FORMATS = "JSON Lines, JSON, CSV, TSV, Parquet or Arrow"
MAX_ROW_CHARACTERS, MAX_JSON_BYTES = 16_000_000, 1_000_000_000
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters"

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # UTF-16 and UTF-32 with a byte-order mark
_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARRO", b"\xff\xff\xff\xff"
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x28\xb5\x2f\xfd", b"\xfd7zX", b"BZh9")
_WRAPPERS = ("data", "rows", "records", "items", "examples", "instances", "train")
_NOT_BLANK = re.compile(r"[^\s\ufeff]")
_ROWS_AT_ONCE, _SAMPLE_BYTES = 256, 1 << 16
_CSV_SAMPLE_ROWS, _HEADER_WITHIN_ROWS = 100, 20

OnBroken = Callable[[str, str], None]
"""Takes the place of a row that cannot be read, and the problem."""
_Rows = Iterator[tuple[int, Any]]
"""Numbered rows. One that cannot be read is a ValueError."""


@dataclass(frozen=True, slots=True)
class Record:
    """One row of a file."""

    fields: dict[str, Any]
    """Column names are in lower case, with underscores. CSV cells are strings."""
    source: str
    line: int
    unit: str = "line"
    """`row` in a format that has no lines."""

    @property
    def where(self) -> str:
        return f"{self.source}, {self.unit} {self.line}"


class WrittenFloat(float):
    """A number that remembers its spelling, so that the answer 1.50 does not become 1.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


_JSON = json.JSONDecoder(parse_float=WrittenFloat, strict=False)


def refuse(where: str, problem: str) -> None:
    raise UserError(f"{where}: {problem}.")


def read_records(path: Path, columns: Collection[str] = (), on_broken: OnBroken = refuse) -> Iterator[Record]:
    """Stream the rows of a file. Its content decides the format, and its suffix only in doubt.

    `columns` are names to expect, in lower case. They help to find a CSV header under a title.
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
            rows, unit = _text_rows(text, path, columns)
            yield from to_records(rows, str(path), unit, on_broken)


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a text file, however it was saved, each but the last ending in \\n."""
    with _open(path) as file, _as_text(file, path) as text:
        yield from _lines(text, path)


def to_records(rows: _Rows, source: str, unit: str, on_broken: OnBroken = refuse) -> Iterator[Record]:
    """Give numbered rows their plain column names, and report those that are not objects."""
    for number, row in rows:
        if isinstance(row, dict):
            fields = {plain_name(name): value for name, value in row.items()}
            if len(fields) == len(row):
                yield Record(fields, source, number, unit)
                continue
            problem = f"two of the columns {list(row)[:20]} differ only in letter case or spaces. Rename one"
        elif isinstance(row, ValueError):
            problem = str(row)
        else:
            problem = f'a row must be an object such as {{"prompt": ...}}, not {row!r:.40}'
        on_broken(f"{source}, {unit} {number}", problem)


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """`Input IDs`, `input-ids` and `inputIds` all become `input_ids`."""
    words = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z]|IDs?\b)", " ", name.replace("\ufeff", ""))
    return "_".join(words.replace("-", " ").casefold().split())


def suffix_of(path: Path) -> str:
    """The suffix in lower case, looking past `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def parse_json(text: str) -> Any:
    """The value, or a ValueError that says what is wrong."""
    try:
        return _JSON.decode(text)
    except (ValueError, RecursionError) as error:
        return ValueError(_json_problem(error))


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


def _text_rows(text: TextIO, path: Path, columns: Collection[str]) -> tuple[_Rows, str]:
    """The rows, and what their numbers count."""
    lines = iter(partial(text.readline, MAX_ROW_CHARACTERS), "")  # a JSON list may be one line of any length
    head = list(islice(filter(str.strip, (line.removeprefix("\ufeff") for line in lines)), 2))
    opening, suffix = "".join(head).lstrip()[:1], suffix_of(path)
    if not (suffix in JSON_SUFFIXES or opening == "{" or (opening == "[" and suffix not in CSV_SUFFIXES)):
        return _csv_rows(text, path, columns), "line"
    if opening != "[" and any(line.startswith("{") and line.rstrip().endswith("}") for line in head):
        rows, unit = _json_lines(text, path), "line"
    else:
        rows, unit = enumerate(_json_values(text, path), 1), "row"
    first = list(islice(rows, 2))
    if len(first) == 1 and (inner := _unwrap(first[0][1], columns)):
        return enumerate(inner, 1), "row"
    return chain(first, rows), unit


def _json_lines(text: TextIO, path: Path) -> _Rows:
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
            value, position = _JSON.raw_decode(document, found.start())
        except (ValueError, RecursionError) as error:
            line = 1 + document.count("\n", 0, getattr(error, "pos", found.start()))
            raise UserError(f"{path}, line {line}: {_json_problem(error)}.") from None
        yield value
    require(not in_list, f"{path} ends before its list is closed. Copy it again.")


def _json_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"this is not valid JSON ({error.msg}: {error.doc[error.pos : error.pos + 20]!r})"
    return "the row is nested too deeply" if isinstance(error, RecursionError) else str(error)


def _unwrap(value: Any, columns: Collection[str]) -> list[Any]:
    """The rows inside a file that is one object: {"data": [...]}, or pandas' {column: {index: cell}}."""
    if not isinstance(value, dict) or not value:
        return []
    first = next(iter(value.values()))
    by_column = all(isinstance(cells, dict) and cells.keys() == first.keys() for cells in value.values())
    if by_column and all(index.isdigit() for index in first):
        return [{name: cells[index] for name, cells in value.items()} for index in first]
    names = {plain_name(name): item for name, item in value.items()}
    lists = [name for name, item in names.items() if is_list_of_objects(item)]
    if len(lists) != 1 or not names.keys().isdisjoint(columns):
        return []
    return list(names[lists[0]]) if columns or lists[0] in _WRAPPERS else []


def _csv_rows(text: TextIO, path: Path, columns: Collection[str]) -> _Rows:
    # csv.Sniffer is misled by a title above the header and by the commas of prose, so the header decides.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    delimiters = "\t,;|" if suffix_of(path) == ".tsv" else ",;\t|"
    found = {one: _find_header(_split_cells(_lines(text, path), one), columns) for one in delimiters}
    delimiter = max(found, key=lambda one: found[one][0])
    _, header_line, header = found[delimiter]
    names = [_column_name(cell) for cell in header]
    twice = [name for name, count in Counter(names).items() if name and count > 1]
    require(not twice, f"{path}, line {header_line}: two columns are named {twice[:1]}. Rename one.")

    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:]) and header[0][:1] != " "
    for line, cells in _split_cells(_lines(text, path), delimiter, spaced):
        if line <= header_line or cells in (header, ["```"]):
            continue  # joined files repeat their header, and pasted ones end in a code fence
        if isinstance(cells, ValueError):
            yield line, cells
        elif any(cell.strip() for cell in cells[len(names) :]):
            problem = f"the row has {len(cells)} cells and the header {len(names)}"
            yield line, ValueError(f"{problem}. Put quotes around text that holds a {delimiter!r}")
        else:
            yield line, {name: cell for name, cell in zip_longest(names, cells, fillvalue="") if name}


def _split_cells(lines: Iterable[str], delimiter: str, spaced: bool = False) -> _Rows:
    """The rows that are not blank, each with the line on which it starts."""
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            problem = f"the row has a stray or unclosed quote, or is too large ({error})"
            yield line, ValueError(f'{problem}. Write a cell that starts with a quote as """Hi"" there"')
        else:
            if any(map(str.strip, cells)):
                yield line, cells


def _find_header(rows: _Rows, columns: Collection[str]) -> tuple[tuple[float, ...], int, list[str]]:
    """How well the first rows make a table, the header's line, and the header."""
    sample = list(islice(rows, _CSV_SAMPLE_ROWS))
    readable = [(line, cells) for line, cells in sample if isinstance(cells, list)]
    if not readable:
        return (), 0, []
    widths = Counter(len(cells) for _, cells in readable)
    usual_width = max(widths, key=lambda width: (widths[width], width))

    def likeness(cells: list[str]) -> tuple[int, bool]:
        names = {_column_name(cell) for cell in cells if len(cell) < 200} - {""}
        return len(names.intersection(columns)), len(cells) >= usual_width and len(names) > 1

    line, header = max(readable[:_HEADER_WITHIN_ROWS], key=lambda row: likeness(row[1]))
    fits = [isinstance(cells, list) and len(cells) == len(header) for at, cells in sample if at >= line]
    return (*likeness(header), sum(fits) / len(fits)), line, header


def _column_name(cell: str) -> str:
    return plain_name(cell.strip().strip('"'))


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
