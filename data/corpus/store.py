"""Tokenized rows on disk: a folder that `datasets.load_from_disk` opens, and that training memory-maps."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rainbow_padding.errors import UserError, require
from rainbow_padding.files import read_json, write_json

MANIFEST = "prepared.json"
FORMAT_VERSION = 1
ROWS_FILE = "data-00000-of-00001.arrow"

_SCHEMA = pa.schema({"input_ids": pa.list_(pa.int32()), "prompt_length": pa.int32(), "truncated": pa.bool_()})
_ROWS_PER_BATCH = 2048
_T = TypeVar("_T")
_FIELDS = {
    "model": str, "tokenizer": str, "fingerprint": str, "sources": list,
    "max_length": int, "rows": int, "cut": int, "dropped": dict, "first_dropped": dict,
}  # fmt: skip
_NEWER_FIELDS = {"ledger": dict, "template": str}


class TokenRow(NamedTuple):
    input_ids: list[int]
    """The prompt and the answer's text, with no <eos> and no padding."""
    prompt_length: int
    truncated: bool
    """The answer was cut, so it must not be given an <eos>."""


class Corpus:
    """A folder of tokenized rows. Opening it reads their lengths only."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self.max_length: int = self.manifest["max_length"]
        self.fingerprint: str = self.manifest["fingerprint"]
        """A hash of the rows, and of nothing else."""
        damaged = f"{folder} is damaged or was copied in part. Copy or prepare it again, or delete it."
        try:
            with pa.memory_map(str(folder / ROWS_FILE)) as file:
                self._batches = list(pa.ipc.open_stream(file))
        except (OSError, pa.ArrowException):
            raise UserError(damaged) from None
        self._starts = np.cumsum([0, *map(len, self._batches)])
        require(self._starts[-1] == self.manifest["rows"] > 0, damaged)
        self.lengths: NDArray[np.int64] = np.concatenate(
            [np.diff(_view(batch["input_ids"].offsets)) for batch in self._batches], dtype=np.int64
        )
        self.prompt_lengths: NDArray[np.int64] = np.concatenate(
            [_view(batch["prompt_length"]) for batch in self._batches], dtype=np.int64
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def rows(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Rows with the keys `input_ids`, `prompt_length` and `truncated`."""
        rows = []
        for index in indices:
            if not 0 <= index < len(self):
                raise IndexError(f"There is no row {index} in a corpus of {len(self)}.")
            batch = int(np.searchsorted(self._starts, index, side="right")) - 1
            rows += self._batches[batch].slice(int(index - self._starts[batch]), 1).to_pylist()
        return rows


def write_rows(rows: Iterable[TokenRow], path: Path) -> tuple[int, str]:
    """Stream rows into an Arrow file. Returns their number and their fingerprint."""
    count, digest = 0, hashlib.sha256()
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, _SCHEMA) as writer:
        for batch in batched(rows, _ROWS_PER_BATCH):
            ids = np.fromiter(chain.from_iterable(row.input_ids for row in batch), dtype="<i4")
            facts = np.array([(len(r.input_ids), r.prompt_length, r.truncated) for r in batch], dtype="<i4")
            offsets = np.cumsum([0, *facts[:, 0]], dtype=np.int32)
            lists = pa.ListArray.from_arrays(_column(offsets), _column(ids))
            columns = [lists, _column(facts[:, 1]), _column(facts[:, 2]).cast(pa.bool_())]
            writer.write_batch(pa.record_batch(columns, schema=_SCHEMA))
            digest.update(facts.tobytes() + ids.tobytes())
            count += len(batch)
    return count, digest.hexdigest()[:16]


def read_rows(path: Path) -> Iterator[TokenRow]:
    """Stream the rows that `write_rows` wrote."""
    with pa.OSFile(str(path)) as file:
        for batch in pa.ipc.open_stream(file):
            yield from (TokenRow(**row) for row in batch.to_pylist())


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_json(folder / MANIFEST, format_version=FORMAT_VERSION)
    for name, kind in (_FIELDS | _NEWER_FIELDS).items():
        require(
            isinstance(manifest[name], kind) if name in manifest else name in _NEWER_FIELDS,
            f"{folder / MANIFEST} is damaged: its {name} cannot be read. Copy or prepare the folder again.",
        )
    return manifest


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    """Add our record and the two files of `Dataset.save_to_disk`, which would copy every row again."""
    state = {
        "_data_files": [{"filename": ROWS_FILE}],
        "_fingerprint": manifest["fingerprint"],
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": None,
    }
    write_json(folder / "dataset_info.json", {})
    write_json(folder / "state.json", state)
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, **manifest})


def batched(items: Iterable[_T], size: int) -> Iterator[list[_T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def _column(values: NDArray[np.int32]) -> Any:
    """The inverse of `_view`. Arrow's own `array` imports pandas too."""
    return pa.Array.from_buffers(pa.int32(), len(values), [None, pa.py_buffer(np.ascontiguousarray(values))])


def _view(array: Any) -> NDArray[np.int32]:
    """An int32 column without a copy. Arrow's own `to_numpy` imports pandas, which is slow."""
    return np.frombuffer(array.buffers()[1], np.int32, len(array), 4 * array.offset)
