"""Keep track of what reading a file leaves out, so that all that it says is either used or named.

A reader opens each row with `with report.row(record) as row`, and takes the cells that it understands. The report
collects whatever was left, and `report.show(path)` prints that once for the whole input.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from pydantic import BaseModel, Field

from rainbow_padding.console import say, warn
from rainbow_padding.data.readers.cells import is_blank
from rainbow_padding.data.readers.files import Record

COLUMNS = "columns"
_MAX_NAMES = 200  # in some files, every row has keys of its own
_MAX_NAME_LENGTH = 80


class Cells:
    """These are the named values of a row, a turn or a part. Leaving the `with` block reports the unused ones."""

    def __init__(self, fields: Mapping[str, Any], kind: str, report: "ReadReport") -> None:
        self.fields = fields
        self.left = {name: cell for name, cell in fields.items() if not (is_blank(cell) or cell in ([], {}))}
        self._kind = kind
        self._report = report

    def filled(self, names: Iterable[str]) -> str | None:
        """Return the first of `names` that has a value and has not been taken."""
        return next(filter(self.left.__contains__, names), None)

    def find(self, names: Collection[str]) -> str | None:
        """Return what `filled` does, or else the first name that is there at all."""
        return self.filled(names) or next(filter(self.fields.__contains__, names), None)

    def take(self, *names: str) -> Any:
        """Mark the cell that `find` gives as used, and return its value, or None."""
        name = self.find(names)
        return None if name is None else self.left.pop(name, self.fields[name])

    def listing(self) -> str:
        return ", ".join(self.fields)[:300]

    def __enter__(self) -> "Cells":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self.left and not error:
            self._report.leave(self._kind, self.left)


class ReadReport(BaseModel):
    """This holds what reading left out or had to choose. Each note and warning has its count and first place."""

    unused: dict[str, list[str]] = {}
    """Unused names are listed under their kind: columns, keys of turns and so on."""
    notes: dict[str, list[Any]] = {}
    warnings: dict[str, list[Any]] = Field(default={}, alias="doubts")
    where: str = Field(default="", exclude=True)
    """This is the place of the row that is being read."""

    def row(self, record: Record, fields: Mapping[str, Any] | None = None) -> Cells:
        """Begin a row. `fields` stand in for those of the record."""
        for what, where in record.passed_over:
            self.note(f"Passed over {what}", where)
        self.where = record.where
        return Cells(record.fields if fields is None else fields, COLUMNS, self)

    def leave(self, kind: str, names: Iterable[str]) -> None:
        """Record that `names` were not used."""
        unused = self.unused.setdefault(kind, [])
        for name in names:
            if len(unused) < _MAX_NAMES and name[:_MAX_NAME_LENGTH] not in unused:
                unused.append(name[:_MAX_NAME_LENGTH])

    def note(self, what: str, where: str = "") -> None:
        """Record something that was done with this row by rule."""
        self.notes.setdefault(what, [0, where or self.where])[0] += 1

    def warn(self, what: str, where: str = "") -> None:
        """Record a choice in this row that the user may not want."""
        self.warnings.setdefault(what, [0, where or self.where])[0] += 1

    def show(self, source: object) -> None:
        kinds = [
            f"{kind} {', '.join(names)}{' and perhaps more' if len(names) == _MAX_NAMES else ''}"
            for kind, names in self.unused.items()
            if names
        ]
        if kinds:
            say(f"Not used from {source}: {'; '.join(kinds)}.")
        for show, entries in ((say, self.notes), (warn, self.warnings)):
            for what, (count, where) in entries.items():
                show(f"{what} ({where}{f', and {count - 1:,} more' if count > 1 else ''}).")
