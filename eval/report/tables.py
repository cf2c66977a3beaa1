"""A table of a report, and its files: CSV for scripts and spreadsheets, LaTeX for a paper."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from rainbow_padding.console import printable, show_table, warn
from rainbow_padding.eval.report import latex
from rainbow_padding.files import atomic, checksum, read_json, write_json

_NUMBER = r"([+-]?\d[\d,]*(?:\.\d+)?)"
_SHAPES = {
    _NUMBER: [""],
    f"{_NUMBER}%": [" %"],
    f"{_NUMBER} ± {_NUMBER}": ["", " stderr"],
    rf"{_NUMBER} \({_NUMBER} to {_NUMBER}\)": ["", " low", " high"],
}
"""How a cell shows its numbers -> what each of them adds to the column's name."""
_FORMULA = re.compile(r"\t|\s*[=+\-@]")


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1
    """This many columns at the left hold words, and the rest numbers."""
    name: str = "table"
    """Ends the names of its files."""

    @classmethod
    def of(cls, rows: Sequence[dict[str, str]], text_columns: int = 1, name: str = "table") -> "Table":
        """From rows keyed by column, less the columns that are blank throughout."""
        every = list(dict.fromkeys(column for row in rows for column in row))
        columns = [column for column in every if any(row.get(column) for row in rows)]
        words = sum(column in columns for column in every[:text_columns])
        return cls(columns, [[row.get(column, "") for column in columns] for row in rows], words, name)

    @classmethod
    def stacked(cls, parts: Sequence[tuple[str, "Table"]]) -> "Table":
        """Tables of one kind as one, with each part's heading in a first column."""
        first = parts[0][1]
        rows = [
            {"Cell": heading, **dict(zip(table.columns, row, strict=True))}
            for heading, table in parts
            for row in table.rows
        ]
        return cls.of(rows, 1 + first.text_columns, first.name) if len(parts) > 1 else first

    def show(self, title: str | None = None) -> None:
        show_table(self.columns, self.rows, title)

    def as_csv(self) -> str:
        """Each number has a column of its own, and all text is quoted."""
        columns: list[list[str | Decimal]] = []
        for index, heading in enumerate(self.columns):
            cells = [_values(row[index], is_text=index < self.text_columns) for row in self.rows]
            for ending in dict.fromkeys(ending for cell in cells for ending in cell):
                columns.append([_as_text(heading + ending), *(cell.get(ending, "") for cell in cells)])
        csv.writer(out := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(zip(*columns, strict=True))
        # Excel reads other letters as UTF-8 only after this mark. Some scripts trip on it, so ASCII has none.
        return out.getvalue() if out.getvalue().isascii() else f"\ufeff{out.getvalue()}"

    def as_latex(self) -> str:
        return latex.tabular(self.columns, self.rows, self.text_columns)


def save_tables(stem: Path, tables: Iterable[Table], figures: Iterable[Path] = ()) -> None:
    """Write STEM_NAME.csv and .tex, and delete the tables and `figures` that only the last call had.

    A hidden list has the checksum of each. A file that does not match it is the user's, and stays as it is.
    """
    listing = stem.with_name(f".{stem.name}.files")
    known = read_json(listing) if listing.exists() else {}
    ours = {
        path for path in stem.parent.glob("*") if path.name in known and checksum(path) == known[path.name]
    }
    written = [figure.with_suffix(suffix) for figure in figures for suffix in (".png", ".pdf")]
    for table in tables:
        for suffix, text in (("csv", table.as_csv()), ("tex", table.as_latex())):
            path, content = stem.with_name(f"{stem.name}_{table.name}.{suffix}"), text.encode()
            if path.exists() and path not in ours and path.read_bytes() != content:
                warn(f"{path} is yours, or was edited, so it is not replaced. Move it to get the new table.")
                continue
            with atomic(path) as scratch:
                scratch.write_bytes(content)
            written.append(path)
    for path in ours.difference(written):
        path.unlink()
    write_json(listing, {path.name: checksum(path) for path in written if path.exists()})


def _values(cell: str, *, is_text: bool) -> dict[str, str | Decimal]:
    """The ending of a column's name -> what the cell puts there."""
    series = " / ".join([_NUMBER] * (count := 1 + cell.count(" / ")))
    shapes = _SHAPES if count == 1 else {series: [f" {place + 1}" for place in range(count)]}
    for shape, endings in () if is_text else shapes.items():
        if match := re.fullmatch(shape, cell):
            numbers = [Decimal(number.replace(",", "")) for number in match.groups()]
            return dict(zip(endings, numbers, strict=True))
    return {"": _as_text(cell)} if cell else {}


def _as_text(text: str) -> str:
    """A spreadsheet would run some texts as formulas, quoted or not. An apostrophe stops it."""
    return printable(f"'{text}" if _FORMULA.match(text) else text)
