"""The benchmarks' files under --data_dir, in place of the hub's data sets."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from datasets import Dataset, DatasetDict
from pydantic import BaseModel, BeforeValidator, Field, ValidationError, create_model

from rainbow_padding.data.readers.cells import as_list
from rainbow_padding.data.readers.files import Record, read_records
from rainbow_padding.data.readers.sources import find_split
from rainbow_padding.errors import UserError, require

_LABELS = ("task_id", "unique_id", "subject", "ind", "canonical_solution")
"""No task needs these columns, but they help in reading the logged samples."""


def _as_text(value: Any) -> Any:
    text = "" if value is None else str(value).replace("\r\n", "\n")
    return value if isinstance(value, list | dict) else text


def _as_index(value: Any) -> int:
    return list("0123ABCD").index(str(value).strip().upper().removesuffix(".0")) % 4


def _column(kind: Any, convert: Any, description: str, **constraints: Any) -> Any:
    """Return the pydantic type of a column. Its description completes "must be" in an error."""
    return Annotated[kind, Field(description=description, **constraints), BeforeValidator(convert)]


def _choices(kind: Any, description: str) -> Any:
    return _column(list[kind], lambda value: as_list(value, ""), description, min_length=4, max_length=4)


_ANY_TEXT = _column(str, _as_text, "text")
_TEXT = _column(str, _as_text, "text that is not empty", pattern=r"\S")
_BOXED = _column(str, _as_text, r"text with its answer in \boxed{...}", pattern=r"\\boxed[{ ]")
_NAME = _column(str, lambda name: str(name or "").strip(), "a function's name", pattern=r"^[^\W\d]\w*$")
_INDEX = _column(int, _as_index, "a choice from 0 to 3, or from A to D")
_LABEL = _column(str, lambda value: str(_as_index(value)), "a choice from 0 to 3, or from A to D")
_CHOICES = _choices(_ANY_TEXT, "a list of 4 choices")
_ENDINGS = _choices(_TEXT, "a list of 4 endings, none of them empty")

FOLDERS = {
    "openai/gsm8k": "gsm8k",
    "HuggingFaceH4/MATH-500": "math500",
    "openai/openai_humaneval": "humaneval",
    "cais/mmlu": "mmlu",
    "Rowan/hellaswag": "hellaswag",
}
"""The key is the data set's name on the hub, so that every stock task on that data set finds its files."""
_COLUMNS = {
    "gsm8k": {"question": _TEXT, "answer": _TEXT},
    "math500": {"problem": _TEXT, "solution": _BOXED},
    "humaneval": {"prompt": _TEXT, "entry_point": _NAME, "test": _TEXT},
    "mmlu": {"question": _TEXT, "choices": _CHOICES, "answer": _INDEX},
    "hellaswag": {
        "activity_label": _TEXT,
        "ctx_a": _TEXT,
        "ctx_b": _ANY_TEXT,
        "endings": _ENDINGS,
        "label": _LABEL,
    },
}


def folder_of(config: Mapping[str, Any], data_dir: Path) -> Path:
    name = FOLDERS[config["dataset_path"]]
    return data_dir / name / (config["dataset_name"] if name == "mmlu" else "")


def configure(stock: Mapping[str, Any], data_dir: Path, shots: int) -> dict[str, Any]:
    """Make a stock task read local files. The examples' split is needed only for a few-shot prompt."""
    fixed_examples = (stock.get("fewshot_config") or {}).get("samples")
    examples = stock.get("fewshot_split") or (None if fixed_examples else stock.get("training_split"))
    needed = [stock.get("test_split") or stock["validation_split"]]
    if shots and examples:
        needed.append(examples)
    folder = folder_of(stock, data_dir)
    files = {split: list(map(str, find_split(folder, split))) for split in needed}
    for split, paths in files.items():
        require(paths, f"{folder / split}.jsonl is missing. docs/evaluation.md shows the layout.")
    roles = ("training_split", "validation_split", "test_split", "fewshot_split")
    return (
        dict(stock)
        | {role: None for role in roles if stock.get(role) not in needed}
        | {"custom_dataset": load, "dataset_kwargs": {"hub_name": stock["dataset_path"], "splits": files}}
    )


def load(hub_name: str, splits: Mapping[str, list[str]], **_metadata: Any) -> DatasetDict:
    """Read and check the files of each split. lm-eval calls this."""
    columns = _COLUMNS[FOLDERS[hub_name]]
    schema = create_model("Row", **columns)
    loaded = DatasetDict()
    for split, files in splits.items():
        rows = [_row(record, schema) for file in files for record in read_records(Path(file), columns)]
        require(rows, f"{files[0]} has no rows.")
        loaded[split] = Dataset.from_list(rows)
    return loaded


def _row(record: Record, schema: type[BaseModel]) -> dict[str, Any]:
    labels = {name: str(record.fields[name]) for name in _LABELS if name in record.fields}
    try:
        return labels | schema.model_validate(record.fields).model_dump()
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        expected = schema.model_fields[name].description
        problem = f"not {record.fields[name]!r:.60}" if name in record.fields else "but the row lacks it"
        raise UserError(f"{record.where}: {name!r} must be {expected}, {problem}.") from None
