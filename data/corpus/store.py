"""Keep tokenized rows in a folder that `datasets.load_from_disk` opens, and that training memory-maps."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from rainbow_padding.data.readers.report import ReadReport
from rainbow_padding.errors import UserError, require
from rainbow_padding.files import digest, read_json, write_json
from rainbow_padding.models.schemas import validate

MANIFEST = "prepared.json"
FORMAT_VERSION = 1
ROWS_FILE = "data-00000-of-00001.arrow"

_SCHEMA = pa.schema({"input_ids": pa.list_(pa.int32()), "prompt_length": pa.int32(), "truncated": pa.bool_()})
_ROWS_PER_BATCH = 2048


class TokenRow(NamedTuple):
    input_ids: list[int]
    """These are the prompt and the answer's text, with no <eos> and no padding."""
    prompt_length: int
    truncated: bool
    """The answer was cut, so it must not be given an <eos>."""


class Manifest(BaseModel):
    """This is prepared.json. Its counts add up: read + extra_turns = rows + dropped."""

    model: str
    tokenizer: str
    template: str | None = None
    max_length: int
    sources: list[str]
    rows: int
    fingerprint: str
    """This is a hash of the rows, and of nothing else."""
    enable_thinking: bool = False
    """The prompts were written with the template's thinking switched on, as decoding must write them too."""
    report: ReadReport = Field(default_factory=ReadReport, alias="ledger")
    read: int = 0
    extra_turns: int = 0
    cut: int = 0
    dropped: dict[str, int] = {}
    first_dropped: dict[str, str] = {}

    def drop(self, reason: str, where: str) -> None:
        self.dropped[reason] = self.dropped.get(reason, 0) + 1
        self.first_dropped.setdefault(reason, where)

    def describe_drops(self) -> str:
        """Write a new line for each reason, with the first row that it applied to."""
        first = {reason: f" (first: {where})" for reason, where in self.first_dropped.items()}
        return "".join(
            f"\n  Dropped {count:,}: {why}{first.get(why, '')}" for why, count in self.dropped.items()
        )


class Corpus:
    """This is a folder of tokenized rows. Opening it reads their lengths only."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self.max_length = self.manifest.max_length
        self.fingerprint = self.manifest.fingerprint
        self.enable_thinking = self.manifest.enable_thinking
        damaged = f"{folder} is damaged or was copied in part. Copy or prepare it again, or delete it."
        try:
            with pa.memory_map(str(folder / ROWS_FILE)) as file:
                table = pa.ipc.open_stream(file).read_all()
        except (OSError, pa.ArrowException):
            raise UserError(damaged) from None
        require(len(table) == self.manifest.rows > 0, damaged)
        self._columns = {name: table[name] for name in _SCHEMA.names}
        lengths = [np.diff(_view(chunk.offsets)) for chunk in table["input_ids"].chunks]
        prompt_lengths = [_view(chunk) for chunk in table["prompt_length"].chunks]
        self.lengths: NDArray[np.int64] = np.concatenate(lengths, dtype=np.int64)
        self.prompt_lengths: NDArray[np.int64] = np.concatenate(prompt_lengths, dtype=np.int64)
        self._kept = np.arange(len(self.lengths))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Read a row, with the keys `input_ids`, `prompt_length` and `truncated`."""
        return {name: column[int(self._kept[index])].as_py() for name, column in self._columns.items()}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    def rows(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        return [self[index] for index in indices]

    def leave_out(self, other: "Corpus") -> int:
        """Go on as if the rows that `other` has too were not here, and count them. The folder does not change."""
        unwanted = {tuple(row["input_ids"]) for row in other}
        keep = ~np.isin(self.lengths, other.lengths)
        for index in np.flatnonzero(~keep).tolist():
            keep[index] = tuple(self[index]["input_ids"]) not in unwanted
        self._kept = self._kept[keep]
        self.lengths = self.lengths[keep]
        self.prompt_lengths = self.prompt_lengths[keep]
        self.fingerprint = digest([self.fingerprint, other.fingerprint], 16)
        return len(keep) - len(self)


def prompt_of(row: Mapping[str, Any]) -> list[int]:
    return list(row["input_ids"][: row["prompt_length"]])


def answer_of(row: Mapping[str, Any]) -> list[int]:
    return list(row["input_ids"][row["prompt_length"] :])


def write_rows(rows: Iterable[TokenRow], path: Path, manifest: Manifest) -> None:
    """Stream rows into an Arrow file, and enter their counts and their fingerprint in `manifest`."""
    manifest.rows = 0
    manifest.cut = 0
    hasher = hashlib.sha256()
    rows = iter(rows)
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, _SCHEMA) as writer:
        while batch := list(islice(rows, _ROWS_PER_BATCH)):
            ids = np.fromiter(chain.from_iterable(row.input_ids for row in batch), dtype="<i4")
            sizes = np.array([(len(row.input_ids), row.prompt_length, row.truncated) for row in batch], "<i4")
            lengths, prompt_lengths, truncated = sizes.T
            offsets = np.cumsum([0, *lengths], dtype=np.int32)
            input_ids = pa.ListArray.from_arrays(_column(offsets), _column(ids))
            columns = [input_ids, _column(prompt_lengths), _column(truncated).cast(pa.bool_())]
            writer.write_batch(pa.record_batch(columns, schema=_SCHEMA))
            hasher.update(sizes.tobytes() + ids.tobytes())
            manifest.rows += len(batch)
            manifest.cut += int(truncated.sum())
    manifest.fingerprint = hasher.hexdigest()[:16]


def read_rows(path: Path) -> Iterator[TokenRow]:
    """Stream the rows that `write_rows` wrote."""
    with pa.OSFile(str(path)) as file:
        for batch in pa.ipc.open_stream(file):
            yield from (TokenRow(**row) for row in batch.to_pylist())


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    manifest: Manifest = validate(Manifest, read_json(path, format_version=FORMAT_VERSION), path)
    return manifest


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Add prepared.json and the two files of `Dataset.save_to_disk`, which would copy every row again."""
    state = {"_data_files": [{"filename": ROWS_FILE}], "_fingerprint": manifest.fingerprint}
    unset = dict.fromkeys(("_format_columns", "_format_type", "_split"))
    write_json(folder / "state.json", state | unset | {"_format_kwargs": {}, "_output_all_columns": False})
    write_json(folder / "dataset_info.json", {})
    text = json.dumps({"format_version": FORMAT_VERSION, **manifest.model_dump(by_alias=True)})
    for source in (Path(name).expanduser() for name in manifest.sources):
        if source.is_absolute():  # the folder may be shared, so it does not say where its sources lay
            text = text.replace(json.dumps(f"{source}")[1:-1], json.dumps(source.name)[1:-1])
    write_json(folder / MANIFEST, json.loads(text))


def _column(values: NDArray[np.int32]) -> Any:
    """Wrap int32 values as a column. Arrow's own `array` imports pandas, which is slow."""
    return pa.Array.from_buffers(pa.int32(), len(values), [None, pa.py_buffer(np.ascontiguousarray(values))])


def _view(array: Any) -> NDArray[np.int32]:
    """View an int32 column without a copy. Arrow's own `to_numpy` imports pandas too."""
    return np.frombuffer(array.buffers()[1], np.int32, len(array), 4 * array.offset)
