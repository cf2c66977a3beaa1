"""Where the built-in tasks get their rows: --train_data, else --data_dir, else the hub."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rainbow_padding.console import warn
from rainbow_padding.data.readers.chats import is_blank
from rainbow_padding.data.readers.files import SUFFIXES, Record, refuse, suffix_of
from rainbow_padding.data.readers.sources import open_source
from rainbow_padding.data.tasks.settings import TaskSettings
from rainbow_padding.data.tasks.task import Item
from rainbow_padding.errors import UserError, require

Columns = Sequence[Sequence[str]]
"""For each cell that a task needs, the names under which a file may have it."""


def find_source(settings: TaskSettings, split: str, folder: str, hub_id: str | None = None) -> str | None:
    """The path or hub id of a split. None means that the task should generate it."""
    if split == "train" and settings.train_data:
        return settings.train_data
    if settings.data_dir is None:
        return hub_id
    root = settings.data_dir.expanduser()
    require(root.is_dir(), f"--data_dir {root} is not a folder.")
    if any(_holds(path.relative_to(root / folder), split) for path in (root / folder).rglob("*")):
        return str(root / folder)
    require(
        split == "train" and hub_id is None,
        f"--data_dir has no {split} file for this task. Expected a file such as {root / folder / split}.jsonl.",
    )
    return None


def warn_of_generated_test(name: str) -> None:
    warn(
        f"Without --data_dir the {name} test set is generated: it is not d2's, "
        "and d2's test puzzles are not kept out of training."
    )


def read_items(source: str, split: str, columns: Columns, build: Callable[..., Item]) -> list[Item]:
    """Call `build` with the cells of every row."""
    flag = "--train_data" if split == "train" else "The test set"
    records = open_source(source, split, flag).records([name for names in columns for name in names], refuse)
    items = build_items(records, columns, build)
    require(items, f"{source} has no rows.")
    return items


def build_items(records: Iterable[Record], columns: Columns, build: Callable[..., Item]) -> list[Item]:
    items = []
    for record in records:
        try:
            items.append(build(*(cell(record.fields, names) for names in columns)))
        except ValueError as error:
            raise UserError(f"{record.where}: {error}.") from None
    return items


def cell(fields: Mapping[str, Any], names: Sequence[str]) -> Any:
    """The first of `names` that has a value. pandas writes a missing one as NaN."""
    for name in names:
        value = fields.get(name)
        if not (is_blank(value) or (isinstance(value, float) and math.isnan(value))):
            return value
    raise ValueError(f"the row needs a value for {' or '.join(names)}. Its columns are {list(fields)[:20]}")


def _holds(path: Path, split: str) -> bool:
    return suffix_of(path) in SUFFIXES and split in str(path).lower()
