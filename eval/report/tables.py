"""A table of a report, and its files: CSV for scripts and spreadsheets, LaTeX for a paper.

A table keeps its numbers as numbers. They become text only when it is shown or saved.
"""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from rainbow_padding.console import printable, show_table, warn
from rainbow_padding.eval.core.intervals import Interval
from rainbow_padding.eval.report import latex
from rainbow_padding.files import atomic, checksum, read_json, write_json

_FORMULA = re.compile(r"\t|\s*[=+\-@]")


@dataclass(frozen=True)
class Numbers:
    """This entry holds a number, or several, such as a mean and the ends of its interval."""

    values: Mapping[str, float]
    """In a CSV file each value has its own column, whose name ends in its key here."""
    layout: str = "{}"
    style: str = ".1f"

    def __str__(self) -> str:
        return self.layout.format(*(format(value, self.style) for value in self.values.values()))


Entry = str | int | Numbers
"""The empty text is a blank entry."""


def number(value: float | None, error: float | None = None, scale: float = 1, style: str = ".1f") -> Entry:
    """Return an entry such as `82.0` or `82.0 ± 2.7`."""
    if value is None:
        return ""
    if error is None:
        return Numbers({"": scale * value}, style=style)
    return Numbers({"": scale * value, " stderr": scale * error}, "{} ± {}", style)


def percent(value: float | None, error: float | None = None) -> Entry:
    """Return a share as a percentage, for a column whose heading has the sign."""
    return number(value, error, scale=100)


def interval(
    estimate: Interval | None, scale: float = 1, style: str = "+.1f", error: float | None = None
) -> Entry:
    """Return an entry such as `+3.0 (-1.5 to +7.5)`. A standard `error` shows in the CSV file alone."""
    if estimate is None:
        return ""
    low = estimate["low"]
    high = estimate["high"]
    if low is None or high is None:
        return number(estimate["mean"], scale=scale, style=style)
    values = {"": scale * estimate["mean"], " low": scale * low, " high": scale * high}
    return Numbers(values | ({} if error is None else {" stderr": scale * error}), "{} ({} to {})", style)


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[Entry]]
    text_columns: int = 1
    """This many columns at the left hold words, and are aligned to the left."""
    name: str = "table"
    """The names of its files end in this."""
    caption: str = ""
    """With a caption, its LaTeX is a whole float, in which the first column heads groups of rows."""

    @classmethod
    def of(cls, rows: Sequence[Mapping[str, Entry]], text_columns: int = 1, name: str = "table") -> "Table":
        """Make a table of rows that are keyed by column, without the columns that are blank throughout."""
        all_columns = list(dict.fromkeys(column for row in rows for column in row))
        columns = [column for column in all_columns if any(row.get(column, "") != "" for row in rows)]
        text_columns = sum(column in columns for column in all_columns[:text_columns])
        return cls(columns, [[row.get(column, "") for column in columns] for row in rows], text_columns, name)

    @classmethod
    def stacked(cls, parts: Sequence[tuple[str, "Table"]]) -> "Table":
        """Join tables of one kind, with each part's heading in a first column."""
        first = parts[0][1]
        rows = [
            {"Cell": heading, **dict(zip(table.columns, row, strict=True))}
            for heading, table in parts
            for row in table.rows
        ]
        return cls.of(rows, 1 + first.text_columns, first.name) if len(parts) > 1 else first

    @property
    def texts(self) -> list[list[str]]:
        return [[str(entry) for entry in row] for row in self.rows]

    def show(self, title: str | None = None) -> None:
        show_table(self.columns, self.texts, title)

    def as_csv(self) -> str:
        """Each number has a column of its own, and all text is quoted."""
        columns: list[list[str | Decimal]] = []
        for index, heading in enumerate(self.columns):
            entries = [_csv_values(row[index]) for row in self.rows]
            for ending in dict.fromkeys(ending for entry in entries for ending in entry):
                columns.append([_csv_text(heading + ending), *(entry.get(ending, "") for entry in entries)])
        buffer = io.StringIO()
        csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC).writerows(zip(*columns, strict=True))
        text = buffer.getvalue()
        # Excel reads other letters as UTF-8 only after this mark. Some scripts trip on it, so ASCII has none.
        return text if text.isascii() else f"\ufeff{text}"


def save_tables(stem: Path, tables: Iterable[Table], figures: Iterable[Path] = ()) -> None:
    """Write STEM_NAME.csv and .tex, and delete the tables and `figures` that only the last call had.

    A hidden list has the checksum of each. A file that does not match it is the user's, and stays as it is.
    """
    listing = stem.with_name(f".{stem.name}.files")
    checksums = read_json(listing) if listing.exists() else {}
    listed = [path for path in stem.parent.glob("*") if path.name in checksums]
    unedited = {path for path in listed if checksum(path) == checksums[path.name]}
    written = [figure.with_suffix(suffix) for figure in figures for suffix in (".png", ".pdf")]
    for table in tables:
        tex = latex.tabular(table.columns, table.texts, table.text_columns)
        if table.caption:
            label = f"{stem.resolve().parent.name}-{table.name}"
            tex = latex.floats(table.columns, table.texts, table.text_columns, table.caption, label)
        for suffix, text in (("csv", table.as_csv()), ("tex", tex)):
            path = stem.with_name(f"{stem.name}_{table.name}.{suffix}")
            if path.exists() and path not in unedited and path.read_bytes() != text.encode():
                warn(f"{path} is yours, or was edited, so it is not replaced. Move it to get the new table.")
                continue
            with atomic(path) as scratch:
                scratch.write_bytes(text.encode())
            written.append(path)
    for path in unedited.difference(written):
        path.unlink()
    write_json(listing, {path.name: checksum(path) for path in written if path.exists()})


def _csv_values(entry: Entry) -> dict[str, str | Decimal]:
    """Return what an entry puts under each ending of its column's name, rounded as on the page."""
    if isinstance(entry, Numbers):
        style = entry.style.replace(",", "")
        return {ending: Decimal(format(value, style)) for ending, value in entry.values.items()}
    if isinstance(entry, int):
        return {"": Decimal(entry)}
    return {"": _csv_text(entry)} if entry else {}


def _csv_text(text: str) -> str:
    """A spreadsheet would run some texts as formulas, quoted or not. An apostrophe stops it."""
    return printable(f"'{text}" if _FORMULA.match(text) else text)
