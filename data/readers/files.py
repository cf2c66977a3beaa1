"""The one reader of users' files: JSON Lines, JSON, CSV, TSV, Parquet and Arrow, gzipped or not."""

import gzip
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from rainbow_padding.data.readers.csv_rows import csv_rows, plain_name
from rainbow_padding.data.readers.json_rows import json_rows
from rainbow_padding.data.readers.text_files import read_chunks
from rainbow_padding.errors import UserError, require

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, ".parquet", ".arrow", ".feather")
FORMATS = "JSON Lines, JSON, CSV, TSV, Parquet or Arrow"

_MAGIC_NUMBERS = {b"PAR1": "Parquet", b"ARRO": "Arrow file", b"\xff\xff\xff\xff": "Arrow stream"}
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x28\xb5\x2f\xfd", b"\xfd7zX", b"BZh9")
_WRAPPERS = ("data", "rows", "records", "items", "examples", "instances", "train")
_ROWS_AT_ONCE = 256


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


def refuse(where: str, problem: str) -> None:
    raise UserError(f"{where}: {problem}.")


def read_records(
    path: Path, columns: Collection[str] = (), on_broken: Callable[[str, str], None] = refuse
) -> Iterator[Record]:
    """Stream the rows of a file. Its content decides the format, and its suffix only in doubt.

    `columns` are names to expect, in lower case. They help to find a CSV header under a title.
    `on_broken(where, problem)` is called for a row that cannot be read; by default it raises a UserError.
    """
    require(path.exists(), f"{path} does not exist.")
    require(not path.is_dir(), f"{path} is a folder. Give a file: {FORMATS}.")
    if kind := _binary_format(path):
        return to_records(enumerate(_binary_rows(path, kind), 1), str(path), "row", on_broken)
    chunks = read_chunks(path)
    blank_lines = 0
    for chunk in chunks:
        if chunk.strip():
            break
        blank_lines += chunk.count("\n")
    else:
        return iter(())
    head = "\n" * blank_lines + chunk
    suffix = suffix_of(path)
    if suffix not in JSON_SUFFIXES and not head.lstrip().startswith(
        ("{",) if suffix in CSV_SUFFIXES else ("{", "[")
    ):
        return to_records(csv_rows(head, chunks, path, columns), str(path), "line", on_broken)
    rows = json_rows(head, chunks, path)
    first = list(islice(rows, 2))
    if len(first) == 1 and (inner := _unwrap(first[0][1], columns)):
        return to_records(enumerate(inner, 1), str(path), "row", on_broken)
    return to_records(chain(first, rows), str(path), "line", on_broken)


def to_records(
    rows: Iterable[tuple[int, Any]], source: str, unit: str, on_broken: Callable[[str, str], None] = refuse
) -> Iterator[Record]:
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


def suffix_of(path: Path) -> str:
    """The suffix in lower case, looking past `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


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


def is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _open(path: Path) -> Any:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_gzip else path.open("rb")


def _binary_format(path: Path) -> str | None:
    if not path.is_file():  # a pipe can be read only once
        return None
    try:
        with _open(path) as file:
            magic = file.read(4)
    except (OSError, EOFError, zlib.error):  # the text reader names the cause
        return None
    require(magic not in _ARCHIVES, f"{path} is a spreadsheet or an archive. Save or unpack it as {FORMATS}.")
    require(
        magic in _MAGIC_NUMBERS or suffix_of(path) not in (".parquet", ".arrow", ".feather"),
        f"{path} does not hold what its suffix says. It may be a failed download or a Git LFS pointer.",
    )
    return _MAGIC_NUMBERS.get(magic)


def _binary_rows(path: Path, kind: str) -> Iterator[dict[str, Any]]:
    try:
        with _open(path) as file:
            if kind == "Parquet":
                from pyarrow.parquet import ParquetFile

                batches = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(_ROWS_AT_ONCE)
            elif kind == "Arrow file":
                reader = pa.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(file)
            for batch in batches:
                for start in range(0, len(batch), _ROWS_AT_ONCE):
                    yield from batch.slice(start, _ROWS_AT_ONCE).to_pylist()
    except (pa.ArrowException, OSError, EOFError, UnicodeDecodeError, zlib.error) as error:
        raise UserError(f"{path} is damaged or unfinished ({kind}: {error}). Copy it again.") from None
