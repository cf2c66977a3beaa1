"""Read tables in text: CSV, TSV and Markdown, with any usual delimiter and perhaps a title above the header."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from rainbow_padding.console import counted
from rainbow_padding.data.readers.cells import MAX_ROW_CHARACTERS, plain_name
from rainbow_padding.errors import require

_SAMPLE_ROWS = 100
_HEADER_WITHIN_ROWS = 20
_RULE = re.compile(r":?-+:?|[-=+]{3,}")
_MARKDOWN_BAR = re.compile(r"(?<!\\)\|")

Rows = Iterator[tuple[int, Any]]
"""Rows come numbered. A row that cannot be read is a ValueError, and a row with no data is a `PassedOver`."""


class PassedOver(NamedTuple):
    what: str
    is_row: bool = False
    """It keeps its place, so that the rows after it keep theirs."""


def table_rows(
    lines: Callable[[], Iterable[str]], path: Path, delimiters: str, columns: Collection[str]
) -> Rows:
    """Stream the rows under a table's header. Each call of `lines()` starts the file again."""
    # csv.Sniffer is misled by a title above the header and by the commas of prose, so the header decides.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    headers = {delimiter: _find_header(_split_csv(lines(), delimiter), columns) for delimiter in delimiters}
    delimiter = max(headers, key=lambda delimiter: headers[delimiter][0])
    _, header_line, header = headers[delimiter]
    markdown = [row for row in _split_markdown(islice(lines(), _SAMPLE_ROWS)) if isinstance(row[1], list)]
    if delimiter == "|" and len(markdown) > 1 and _is_rule(markdown[1][1]):
        header_line, header = markdown[0]
        rows = _split_markdown(lines())
    else:
        spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:]) and header[0][:1] != " "
        rows = _split_csv(lines(), delimiter, spaced)
    names = [_column_name(cell) for cell in header]
    repeated = [name for name, count in Counter(names).items() if name and count > 1]
    require(not repeated, f"{path}, line {header_line}: two columns are named {repeated[:1]}. Rename one.")

    for line, cells in rows:
        if line == header_line:
            continue
        if isinstance(cells, list) and not _has_text(cells):
            if line > header_line and len(cells or [""]) >= len(names):  # an empty line is one empty cell
                yield line, PassedOver("a blank row", is_row=True)
        elif line < header_line:
            yield line, PassedOver("a line above the header")
        elif not isinstance(cells, list):
            yield line, cells
        elif cells in (header, ["```"]):  # joined files repeat their header, and pasted ones end in a fence
            yield line, PassedOver("a repeated header or a code fence")
        elif _is_rule(cells):
            yield line, PassedOver("a table's rule", is_row=line > header_line + 1)
        elif _has_text(cells[len(names) :]):
            problem = f"the row has {counted(len(cells), 'cell')} and the header {len(names)}"
            yield line, ValueError(f"{problem}. Put quotes around text that holds a {delimiter!r}")
        else:
            pairs = enumerate(zip_longest(names, cells, fillvalue=""))
            yield line, {name or f"unnamed:_{n}": cell for n, (name, cell) in pairs if name or cell.strip()}


def _split_csv(lines: Iterable[str], delimiter: str, spaced: bool = False) -> Rows:
    """Yield each row's cells, with the line on which it starts."""
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    while True:
        line = reader.line_num + 1
        try:
            yield line, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            problem = f"the row has a stray or unclosed quote, or is too large ({error})"
            yield line, ValueError(f'{problem}. Write a cell that starts with a quote as """Hi"" there"')


def _split_markdown(lines: Iterable[str]) -> Rows:
    """Split rows at their bars. Markdown has no quoting, and the spaces around a cell are layout."""
    for line, text in enumerate(map(str.strip, lines), 1):
        if "|" in text:
            cells = _MARKDOWN_BAR.split(text.removeprefix("|"))
            cells = cells if cells[-1] else cells[:-1]
            yield line, [cell.strip().replace("\\|", "|") for cell in cells]
        elif text:
            yield line, PassedOver("text around the table")


def _find_header(rows: Rows, columns: Collection[str]) -> tuple[tuple[float, ...], int, list[str]]:
    """Find the first row that is fit to be the header, or else the row that is most like one.

    Return a score for how well the first rows make a table under it, then its line and its cells.
    """
    filled = ((line, cells) for line, cells in rows if not isinstance(cells, list) or _has_text(cells))
    sample = list(islice(filled, _SAMPLE_ROWS))
    readable = [(line, cells) for line, cells in sample if isinstance(cells, list)]
    if not readable:
        return (), 0, []
    widths = Counter(len(cells) for _, cells in readable)
    usual_width = max(widths, key=lambda width: (widths[width], width))

    def likeness(cells: list[str]) -> tuple[int, bool]:
        names = {_column_name(cell) for cell in cells if len(cell) < 200} - {""}
        return len(names.intersection(columns)), len(cells) >= usual_width and len(names) > 1

    def is_fit(cells: list[str]) -> bool:
        known_names, is_full = likeness(cells)
        # A title can hold a known word too, but a spreadsheet pads it with empty cells, and prose has spaces.
        spans_table = is_full or (len(cells) == usual_width and _has_text(cells[-1:]))
        is_prose = any(cell.startswith(" ") and _column_name(cell) not in columns for cell in cells)
        return known_names > 0 and spans_table and not is_prose

    candidates = readable[:_HEADER_WITHIN_ROWS]
    first_fit = next((row for row in candidates if is_fit(row[1])), None)
    header_line, header = first_fit or max(candidates, key=lambda row: likeness(row[1]))
    fits = [
        isinstance(cells, list) and len(cells) == len(header) for line, cells in sample if line >= header_line
    ]
    # Under a wrong delimiter, a table inside a quoted cell has a fit header too, but further down.
    earliness = 1 / header_line if first_fit and len(header) > 1 else 0
    return (earliness, *likeness(header), sum(fits) / len(fits)), header_line, header


def _has_text(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _is_rule(cells: list[str]) -> bool:
    drawn = [cell.strip() for cell in cells if cell.strip()]
    return bool(drawn) and all(map(_RULE.fullmatch, drawn)) and (len(drawn) > 1 or len(drawn[0]) > 2)


def _column_name(cell: str) -> str:
    return plain_name(cell.strip().strip('"'))
