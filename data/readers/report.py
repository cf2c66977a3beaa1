"""What a user's file says is either used or named.

A reader opens each row, turn or part as `Cells`, takes what it understands, and closes it. The `ReadReport` collects
whatever was left, and reports it once for the whole input:

    report = ReadReport()
    for record in records:
        with report.row(record) as row:
            question = row.take("question", "problem")
    report.show(path)
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rainbow_padding.console import say, warn
from rainbow_padding.data.readers.cells import is_blank
from rainbow_padding.data.readers.files import Record

COLUMNS = "columns"
_MOST_NAMES, _LONGEST_NAME = 200, 80
"""Bounds for a file in which every row has keys of its own."""


class Cells:
    """The named values of a row, a turn or a part. Leaving its `with` block names those that were not taken."""

    def __init__(self, fields: Mapping[str, Any], kind: str, report: "ReadReport") -> None:
        self.fields, self.kind, self._report = fields, kind, report
        self.left = {
            name: value for name, value in fields.items() if not (is_blank(value) or value in ([], {}))
        }

    def filled(self, names: Iterable[str]) -> str | None:
        """The first of `names` that has a value and has not been taken."""
        return next(filter(self.left.__contains__, names), None)

    def find(self, names: Collection[str]) -> str | None:
        """As `filled`, or else the first that is there but blank."""
        return self.filled(names) or next(filter(self.fields.__contains__, names), None)

    def take(self, *names: str) -> Any:
        """The value under the name that `find` gives, or None."""
        name = self.find(names)
        return None if name is None else self.left.pop(name, self.fields[name])

    def listing(self) -> str:
        return ", ".join(self.fields)[:300]

    def __enter__(self) -> "Cells":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self.left and not error:
            self._report.leave(self.kind, self.left)


@dataclass
class ReadReport:
    """What reading left out or had to choose. `ReadReport(**asdict(report))` survives JSON, for a stored corpus."""

    unused: dict[str, list[str]] = field(default_factory=dict)
    """Names, under their kind: columns, keys of turns and so on."""
    notes: dict[str, list[Any]] = field(default_factory=dict)
    doubts: dict[str, list[Any]] = field(default_factory=dict)
    """Each note and doubt has its count and its first place."""
    where: str = ""
    """The row that is being read."""

    def row(self, record: Record, fields: Mapping[str, Any] | None = None) -> Cells:
        """Begin a row. `fields` stand in for the record's own."""
        for what, where in record.passed_over:
            self.notes.setdefault(f"Passed over {what}", [0, where])[0] += 1
        self.where = record.where
        return Cells(record.fields if fields is None else fields, COLUMNS, self)

    def leave(self, kind: str, names: Iterable[str]) -> None:
        known = self.unused.setdefault(kind, [])
        for name in names:
            if len(known) < _MOST_NAMES and name[:_LONGEST_NAME] not in known:
                known.append(name[:_LONGEST_NAME])

    def note(self, what: str) -> None:
        """Something that was done with this row, for the summary."""
        self.notes.setdefault(what, [0, self.where])[0] += 1

    def warn(self, what: str, where: str = "") -> None:
        """A choice in this row that the user may not want, for a warning."""
        self.doubts.setdefault(what, [0, where or self.where])[0] += 1

    def show(self, source: object) -> None:
        kinds = [
            f"{kind} {', '.join(names)}{' and perhaps more' if len(names) == _MOST_NAMES else ''}"
            for kind, names in self.unused.items()
            if names
        ]
        if kinds:
            say(f"Not used from {source}: {'; '.join(kinds)}.")
        for show, entries in ((say, self.notes), (warn, self.doubts)):
            for what, (count, where) in entries.items():
                show(f"{what} ({where}{f', and {count - 1:,} more' if count > 1 else ''}).")
