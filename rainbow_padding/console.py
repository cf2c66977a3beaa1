"""Terminal output. Results go to stdout, progress and warnings to stderr, and only from the first process."""

import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

RAINBOW = ("#e5484d", "#f76b15", "#e2b203", "#30a46c", "#0090ff", "#5b5bd6", "#ab4aba")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_SECONDS_BETWEEN_LOG_LINES = 15
_SECONDS_BEFORE_AN_ESTIMATE = 2
_WARNED: ContextVar[set[str]] = ContextVar("warned")

Advance = Callable[..., None]


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def console(*, stderr: bool = False) -> Console:
    """Return a console that reads no markup, so that users' and models' text is printed as it is."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, quiet=not is_first_process())


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey, and bytes of a file's name that are no text."""
    return _CONTROL.sub(lambda match: _spell(ord(match[0])), text)


def _spell(code: int) -> str:
    is_byte = code < 0x100 or 0xDC80 <= code <= 0xDCFF  # as Python holds those that it cannot decode
    return f"\\x{code & 0xFF:02x}" if is_byte else f"\\u{code:04x}"


def say(message: str) -> None:
    console().print(printable(message), soft_wrap=True)


def inform(message: str) -> None:
    """Print a remark on how the work goes, which stays out of piped results."""
    console(stderr=True).print(printable(message), soft_wrap=True)


def warn(message: str) -> None:
    if message not in (warned := _WARNED.get(set())):
        warned.add(message)
        console(stderr=True).print(printable(f"Warning: {message}"), style="yellow", soft_wrap=True)


@contextmanager
def each_warning_once() -> Iterator[None]:
    """Print no warning twice, since a command may read the same file many times."""
    token = _WARNED.set(set())
    try:
        yield
    finally:
        _WARNED.reset(token)


def show_table(columns: Sequence[str], rows: Sequence[Sequence[str]], title: str | None = None) -> None:
    table = Table(title=title and printable(title))
    for index, column in enumerate(columns):
        table.add_column(printable(column), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    out = console()
    if not out.is_terminal:
        out.width = 200
    out.print(table)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.{int(seconds < 10 * size)}f} {unit}"
    return f"{seconds:.0f} s"


@contextmanager
def progress(label: str, total: int | None, done: int = 0) -> Iterator[Advance]:
    """Yield `advance(amount=1, note="", under_way=0)`: a bar on a terminal, an occasional line in a log file.

    `under_way` adds up the done shares of unfinished items, so that the time left is known before any finishes.
    """
    out = console(stderr=True)
    label = printable(label)
    note_column = TextColumn("{task.fields[note]}", markup=False)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), note_column
    with Progress(*columns, console=out, disable=not out.is_terminal, transient=True) as bar:
        task = bar.add_task(label, total=total, completed=done, note="")
        began = time.monotonic()
        logged_at = 0.0
        done_before = done

        def advance(amount: int = 1, note: str = "", under_way: float = 0) -> None:
            nonlocal done, logged_at
            done += amount
            elapsed = time.monotonic() - began
            remarks = [printable(note)]
            measured = done + under_way - done_before
            if total and measured and elapsed >= _SECONDS_BEFORE_AN_ESTIMATE:
                left = elapsed / measured * (total - done - under_way)
                remarks.insert(0, f"about {duration(left)} left")
            note = ", ".join(filter(None, remarks))
            bar.update(task, completed=done, note=note)
            if not out.is_terminal and elapsed - logged_at > _SECONDS_BETWEEN_LOG_LINES:
                out.print(f"{label} {done}/{total or '?'} {note}", soft_wrap=True)
                logged_at = elapsed

        yield advance
