"""Rows of a JSON file: one to a line, in a list, or one after another. Large files are streamed."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from rainbow_padding.data.readers.text_files import MAX_ROW_CHARACTERS, TOO_LARGE, split_lines
from rainbow_padding.errors import UserError, require

MAX_NESTING = 100
_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"
_NOT_BLANK = re.compile(r"[^\s\ufeff]")


class WrittenFloat(float):
    """A number that remembers its spelling, so that the answer 1.50 does not become 1.5."""

    spelling: str

    def __new__(cls, spelling: str) -> "WrittenFloat":
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


_DECODER = json.JSONDecoder(parse_float=WrittenFloat, strict=False)


def json_rows(head: str, chunks: Iterator[str], path: Path) -> Iterator[tuple[int, Any]]:
    """Line numbers and values. A line that cannot be read gives a ValueError as its value."""
    lines = [line for line in head[:100_000].split("\n") if line.strip()]
    starts_a_row = [line.startswith("{") and line.rstrip().endswith("}") for line in lines[:2]]
    if head.lstrip().startswith("[") or not any(starts_a_row):
        yield from _Scanner(chain([head], chunks), path).rows()
        return
    for number, line in enumerate(split_lines(chain([head], chunks), path), 1):
        if line := line.strip().removesuffix(","):
            try:
                yield number, parse_json(line)
            except ValueError as error:
                yield number, error


def parse_json(text: str) -> Any:
    """One JSON value within the nesting limit, or a ValueError that says what is wrong."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise ValueError(_invalid(error)) from None
    if _is_too_deep(value, text):
        raise ValueError(_TOO_DEEP)
    return value


def _invalid(error: json.JSONDecodeError) -> str:
    return f"this is not valid JSON ({error.msg}: {error.doc[error.pos : error.pos + 20]!r})"


def _is_too_deep(value: Any, text: str) -> bool:
    if text.count("[") + text.count("{") <= MAX_NESTING:
        return False
    level = [value]
    for _ in range(MAX_NESTING):
        children = (
            item.values() if isinstance(item, dict) else item
            for item in level
            if isinstance(item, dict | list)
        )
        level = [child for child in chain.from_iterable(children) if isinstance(child, dict | list)]
    return bool(level)


class _Scanner:
    """Reads values that span lines, holding little more than one in memory."""

    def __init__(self, chunks: Iterator[str], path: Path) -> None:
        self.chunks, self.path = chunks, path
        self.text, self.position, self.line = "", 0, 1

    def rows(self) -> Iterator[tuple[int, Any]]:
        while first := self._peek():
            if first == "[":
                yield from self._items()
            else:
                yield self.line, self._value()

    def _items(self) -> Iterator[tuple[int, Any]]:
        self.position += 1
        while (following := self._peek()) != "]":
            require(following, f"{self.path}, line {self.line}: the file ends before its list is closed.")
            if following == ",":
                self.position += 1
            else:
                yield self.line, self._value()
        self.position += 1

    def _peek(self) -> str:
        """Move to the next character that is not white space. Empty at the end of the file."""
        while not (match := _NOT_BLANK.search(self.text, self.position)):
            self._move(len(self.text))
            if not self._read_more():
                return ""
        self._move(match.start())
        return match[0]

    def _value(self) -> Any:
        where = f"{self.path}, line {self.line}"
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.position)
                break
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.position, error.pos)
                # Only a fault at the very end of what was read can be cured by reading on.
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                require(len(self.text) - self.position <= MAX_ROW_CHARACTERS, f"{where}: {TOO_LARGE}.")
                require(cut_off and self._read_more(), f"{self.path}, line {line}: {_invalid(error)}.")
            except RecursionError:
                raise UserError(f"{where}: {_TOO_DEEP}.") from None
            except ValueError as error:
                raise UserError(f"{where}: {error}.") from None
        require(end - self.position <= MAX_ROW_CHARACTERS, f"{where}: {TOO_LARGE}.")
        require(not _is_too_deep(value, self.text[self.position : end]), f"{where}: {_TOO_DEEP}.")
        self._move(end)
        return value

    def _move(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        chunk = next(filter(None, self.chunks), "")
        self.text, self.position = self.text[self.position :] + chunk, 0
        return bool(chunk)
