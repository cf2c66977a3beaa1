"""Read the rows of the built-in tasks: from --train_data, else from --data_dir, else from the hub."""

from collections.abc import Callable, Sequence
from typing import Any

from rainbow_padding.budget import typical_splits
from rainbow_padding.console import warn
from rainbow_padding.data.readers.cells import first_object, is_blank, parse_cell
from rainbow_padding.data.readers.chats import ChatReader
from rainbow_padding.data.readers.files import refuse
from rainbow_padding.data.readers.report import COLUMNS, Cells, ReadReport
from rainbow_padding.data.readers.sources import Source, find_split, open_source
from rainbow_padding.data.readers.turns import is_turns
from rainbow_padding.data.tasks.settings import TaskSettings
from rainbow_padding.data.tasks.task import Item
from rainbow_padding.errors import UserError, require

QUESTION_COLUMNS = ("question", "problem", "prompt", "messages")
Columns = Sequence[Sequence[str]]
"""Each cell that a task needs has a list of the names under which a file may hold it."""


def _find_source(settings: TaskSettings, split: str, folder: str | None, hub_id: str | None) -> Source | None:
    flag = "--train_data" if split == "train" else "The test set"
    if split == "train" and settings.train_data:
        return open_source(settings.train_data, split, flag)
    if settings.data_dir is None or folder is None:
        if hub_id and (typical := typical_splits(hub_id.partition(":")[0])):
            return Source(hub_id, rows=typical[split])
        return open_source(hub_id, split, flag) if hub_id else None
    root = settings.data_dir.expanduser()
    require(root.is_dir(), f"--data_dir {root} is not a folder.")
    if files := find_split(root / folder, split):
        return Source(str(root / folder), files)
    require(
        split == "train" and hub_id is None,
        f"--data_dir has no {split} file for this task. Expected a file such as {root / folder / split}.jsonl.",
    )
    return None


def read_items(
    settings: TaskSettings,
    split: str,
    columns: Columns,
    build: Callable[..., Item],
    folder: str | None = None,
    hub_id: str | None = None,
) -> list[Item]:
    """Call `build` with each row's cells. Return no items if the split has no source, and must be generated."""
    source = _find_source(settings, split, folder, hub_id)
    if source is None:
        if folder and split == "test":
            warn(f"Without --data_dir the {folder.title()} test set is generated, so it is not d2's.")
        return []
    items = []
    reader = ChatReader()
    for record in source.records([name for names in columns for name in names]):
        try:
            with reader.open(record) as row:
                first, *rest = (cell(row, names) for names in columns)
                items.append(build(_last_question(first, reader) if is_turns(first) else first, *rest))
        except (ValueError, UserError) as error:
            refuse(record.where, str(error))
    require(items, f"{source.name} has no rows.")
    reader.report.show(source.name)
    return items


def _last_question(turns: Any, reader: ChatReader) -> str:
    messages = reader.read(Cells({"prompt": turns}, COLUMNS, reader.report)).prompt
    require(messages and messages[-1]["role"] == "user", "the prompt must end with a user's turn")
    if len(messages) > 1:
        reader.report.warn("Only a prompt's last user turn is used. --instruction sets the words around it")
    return messages[-1]["content"]


def cell(row: Cells, names: Sequence[str]) -> Any:
    """Take the first of `names` that has a value, even if it serves for another cell too."""
    name = next((name for name in names if not is_blank(row.fields.get(name))), None)
    if name is None:
        raise ValueError(f"the row needs a value for {' or '.join(names)}. Its columns are {row.listing()}")
    value = row.take(name)
    if name != "reward_model":
        return value
    if isinstance(value, str):  # a table holds verl's object as text
        value = parse_cell(value, name)
    return cell(Cells(first_object(value), name, ReadReport()), ["ground_truth"])
