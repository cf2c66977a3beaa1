"""The benchmarks' files under --data_dir, in place of the hub's data sets."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict

from rainbow_padding.console import counted
from rainbow_padding.data.readers.cells import as_list
from rainbow_padding.data.readers.files import Record, read_records
from rainbow_padding.data.readers.sources import find_split
from rainbow_padding.errors import UserError, require

_CHOICES = 4
_LABELS = ("task_id", "unique_id", "subject", "ind", "canonical_solution")
"""No task needs these columns, but they help in reading the logged samples."""


def _text(value: Any) -> str:
    require(isinstance(value, str | int | float) and str(value).strip(), "must be text that is not empty")
    return str(value).replace("\r\n", "\n")


def _optional_text(value: Any) -> str:
    return "" if value is None or not str(value).strip() else _text(value)


def _boxed(value: Any) -> str:
    require(re.search(r"\\boxed[{ ]", _text(value)), r"must hold its answer in \boxed{...}")
    return _text(value)


def _name(value: Any) -> str:
    require(_text(value).strip().isidentifier(), "must be the name of a function")
    return _text(value).strip()


def _choices(value: Any) -> list[str]:
    with suppress(UserError):  # no list at all gets the same message as one of another length
        value = as_list(value, "choices")
    require(isinstance(value, list) and len(value) == _CHOICES, f"must be a list of {_CHOICES} choices")
    return [_optional_text(choice) for choice in value]


def _endings(value: Any) -> list[str]:
    require(all(_choices(value)), "must have no empty ending")
    return _choices(value)


def _index(value: Any) -> int:
    spelling = str(value).strip().upper().removesuffix(".0")
    require(spelling in tuple("0123ABCD"), "must be a choice from 0 to 3, or from A to D")
    return "0123ABCD".index(spelling) % _CHOICES


@dataclass(frozen=True)
class Layout:
    folder: str
    columns: Mapping[str, Callable[[Any], Any]]
    by_subject: bool = False


LAYOUTS = {
    "openai/gsm8k": Layout("gsm8k", {"question": _text, "answer": _text}),
    "HuggingFaceH4/MATH-500": Layout("math500", {"problem": _text, "solution": _boxed}),
    "openai/openai_humaneval": Layout("humaneval", {"prompt": _text, "entry_point": _name, "test": _text}),
    "cais/mmlu": Layout("mmlu", {"question": _text, "choices": _choices, "answer": _index}, by_subject=True),
    "Rowan/hellaswag": Layout(
        "hellaswag",
        {
            "activity_label": _text,
            "ctx_a": _text,
            "ctx_b": _optional_text,
            "endings": _endings,
            "label": lambda value: str(_index(value)),
        },
    ),
}
"""The key is the data set's name on the hub, so that every stock task on that data set finds its files."""


def folder_of(config: Mapping[str, Any], data_dir: Path) -> Path:
    layout = LAYOUTS[config["dataset_path"]]
    return data_dir / layout.folder / (config["dataset_name"] if layout.by_subject else "")


def configure(stock: Mapping[str, Any], data_dir: Path, shots: int) -> dict[str, Any]:
    """Make a stock task read local files. The examples' split is needed only for a few-shot prompt."""
    fixed_examples = (stock.get("fewshot_config") or {}).get("samples")
    examples = stock.get("fewshot_split") or (None if fixed_examples else stock.get("training_split"))
    needed = {stock.get("test_split") or stock["validation_split"]: 1}
    if shots and examples:
        needed[examples] = shots
    folder = folder_of(stock, data_dir)
    files = {split: (_find(folder, split), min_rows) for split, min_rows in needed.items()}
    roles = ("training_split", "validation_split", "test_split", "fewshot_split")
    return (
        dict(stock)
        | {role: None for role in roles if stock.get(role) not in needed}
        | {"custom_dataset": load, "dataset_kwargs": {"hub_name": stock["dataset_path"], "splits": files}}
    )


def load(hub_name: str, splits: Mapping[str, tuple[list[str], int]], **_metadata: Any) -> DatasetDict:
    """lm-eval calls this with each split's files, and the least number of rows that it needs."""
    columns = LAYOUTS[hub_name].columns
    loaded = DatasetDict()
    for split, (files, min_rows) in splits.items():
        rows = [_row(record, columns) for file in files for record in read_records(Path(file), columns)]
        require(rows, f"{files[0]} has no rows.")
        require(
            len(rows) >= min_rows,
            f"{files[0]} has {counted(len(rows), 'row')}, too few for --num_fewshot {min_rows}.",
        )
        loaded[split] = Dataset.from_list(rows)
    return loaded


def _find(folder: Path, split: str) -> list[str]:
    files = find_split(folder, split)
    require(files, f"{folder / split}.jsonl is missing. docs/evaluation.md shows the layout of --data_dir.")
    return list(map(str, files))


def _row(record: Record, columns: Mapping[str, Callable[[Any], Any]]) -> dict[str, Any]:
    row = {name: str(record.fields[name]) for name in _LABELS if name in record.fields}
    for name, convert in columns.items():
        require(name in record.fields, f"{record.where} has no {name!r}. Rows need {', '.join(columns)}.")
        try:
            row[name] = convert(record.fields[name])
        except UserError as error:
            raise UserError(f"{record.where}: {name!r} {error}, not {record.fields[name]!r:.60}.") from None
    return row
