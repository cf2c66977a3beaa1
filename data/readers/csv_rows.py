"""Rows of a CSV or TSV file, whatever its delimiter and whatever stands above its header."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

from rainbow_padding.data.readers.text_files import MAX_ROW_CHARACTERS, split_lines
from rainbow_padding.errors import require

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_ROWS = 20


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """`Input IDs`, `input-ids` and `inputIds` all become `input_ids`."""
    words = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z]|IDs?\b)", " ", name.replace("\ufeff", ""))
    return "_".join(words.replace("-", " ").casefold().split())


def csv_rows(
    head: str, chunks: Iterator[str], path: Path, columns: Collection[str]
) -> Iterator[tuple[int, dict[str, str] | ValueError]]:
    """Line numbers and rows of strings. A row that cannot be read is given as a ValueError."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    sample = [line + "\n" for line in head.split("\n", 2000)[:2000]]
    delimiters = "\t" + _DELIMITERS if ".tsv" in path.name.lower() else _DELIMITERS
    delimiter = max(delimiters, key=lambda delimiter: _find_header(sample, delimiter, columns)[0])
    _, header_line, header = _find_header(sample, delimiter, columns)
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:]) and header[0][:1] != " "
    names = [_name(cell) for cell in header]
    twice = [name for name, count in Counter(names).items() if name and count > 1]
    require(not twice, f"{path}, line {header_line}: two columns are named {twice[:1]}. Rename one.")

    lines = islice(split_lines(chain([head], chunks), path), header_line - 1, None)
    for line, cells in islice(_parse(lines, delimiter, header_line, len(names), spaced), 1, None):
        if isinstance(cells, ValueError):
            yield line, cells
        elif any(cell.strip() for cell in cells[len(names) :]):
            problem = f"the row has {len(cells)} cells and the header {len(names)}"
            yield line, ValueError(f"{problem}. Put quotes around text that holds a {delimiter!r}")
        elif cells not in (header, ["```"]):  # joined files repeat their header; pasted ones end in a fence
            cells += [""] * len(names)
            yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _name(cell: str) -> str:
    return plain_name(cell.strip().strip('"'))


def _find_header(
    sample: list[str], delimiter: str, columns: Collection[str]
) -> tuple[tuple[float, ...], int, list[str]]:
    """How well `delimiter` explains the file, the header's line, and the header."""
    parsed = list(islice(_parse(sample, delimiter), 100))
    rows = [(line, cells) for line, cells in parsed if isinstance(cells, list)]
    if not rows:
        return (), 1, []
    widths = Counter(len(cells) for _, cells in rows)
    usual_width = max(widths, key=lambda width: (widths[width], width))

    def likeness(row: tuple[int, list[str]]) -> tuple[int, bool]:
        names = {_name(cell) for cell in row[1] if len(cell) < 200} - {""}
        return len(names.intersection(columns)), len(row[1]) >= usual_width and len(names) > 1

    line, header = max(rows[:_HEADER_WITHIN_ROWS], key=likeness)
    below = [cells for number, cells in parsed if number >= line]
    share_that_fits = sum(isinstance(cells, list) and len(cells) == len(header) for cells in below) / len(
        below
    )
    return (*likeness((line, header)), share_that_fits), line, header


def _parse(
    lines: Iterable[str], delimiter: str, line: int = 1, width: int = 0, spaced: bool = False
) -> Iterator[tuple[int, list[str] | ValueError]]:
    """The rows that are not blank, each with the line on which it starts."""
    consumed: list[str] = []

    def remembered() -> Iterator[str]:
        for text in lines:
            consumed.append(text)
            yield text

    reader = csv.reader(remembered(), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # Files written without any quoting have cells such as: "Hello" in French?
            cells = consumed[0].removesuffix("\n").split(delimiter)
            if len(consumed) > 1 or len(cells) != width or any(cell.count('"') % 2 for cell in cells):
                cells = []
                yield line, ValueError(f"the row has a stray or unclosed quote, or is too large ({error})")
        if any(cell.strip() for cell in cells):
            yield line, cells
        line += len(consumed)
        consumed.clear()
