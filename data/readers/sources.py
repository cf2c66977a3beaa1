"""Open what `--data` names: a file, a folder in one of the usual layouts, or a hub data set.

Every command finds a split among a folder's files with `find_split`.
"""

import re
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from rainbow_padding.console import say
from rainbow_padding.data.corpus.store import MANIFEST
from rainbow_padding.data.readers import files as reading
from rainbow_padding.data.readers.files import FORMATS, SUFFIXES, OnBroken, Record, suffix_of
from rainbow_padding.errors import UserError, in_brief, require
from rainbow_padding.files import in_natural_order, read_json

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")
_SHARD = re.compile(r"(-\d+-of-\d+(-\w+)?|[-_.]?(part|shard)[-_]?\d+)$")
_MAX_LISTED = 12
_SPLITS = "train|test|validation|valid|val|dev|eval"
_WORD = "(?<![a-z])({})(?![a-z])"
_METADATA = re.compile(
    r"(dataset_infos?|dataset_dict|state|prepared|meta(data)?|stats|vocab|tokenizer|added_tokens|special_tokens_map"
    r"|(\w+_)?config)\.json|cache-.*\.arrow"
)


@dataclass(frozen=True)
class Source:
    """This is one entry of `--data`. Its rows are in `files`, or else in `rows`."""

    name: str
    files: Sequence[Path] = ()
    rows: Iterable[dict[str, Any]] = ()
    version: object = None
    """This changes whenever `rows` may have."""

    @property
    def identity(self) -> object:
        """Return the key of its rows in the cache."""
        return self.version or [_identity(file) for file in self.files]

    def records(self, columns: Collection[str], on_broken: OnBroken = reading.refuse) -> Iterator[Record]:
        for file in self.files:
            yield from reading.read_records(file, columns, on_broken)
        yield from reading.to_records(enumerate(self.rows, 1), f"{self.name}, row", "arrow", on_broken)

    @property
    def prepared(self) -> list[Path]:
        """List the folders among its files that `prepare` wrote."""
        folders = dict.fromkeys(file.parent for file in self.files if file.suffix == ".arrow")
        return [folder for folder in folders if (folder / MANIFEST).exists()]


def open_source(name: str, split: str, flag: str = "--data") -> Source:
    files = local_files(name, split, flag)
    if files is None:
        return _hub_source(name, split, flag)
    path = Path(name).expanduser()
    _say_left_out([file for file in _data_files(path) if file not in files], path, split)
    return Source(name, files)


def local_files(name: str, split: str, flag: str = "--data") -> list[Path] | None:
    """Return the files that `name` stands for, or None for a hub id. Nothing is fetched."""
    path = Path(name).expanduser()
    if path.exists():
        return _corpus_files(path, split) if path.is_dir() else [path]
    if suffix_of(path) in (*SUFFIXES, ".txt") or path.parent.is_dir() or not _HUB_ID.fullmatch(name):
        raise UserError(f"{flag} {name}: there is no such file or folder. A hub id is written owner/name.")
    return None


def _identity(file: Path) -> object:
    if not file.is_file():  # a pipe gives other rows every time
        return uuid.uuid4().hex
    status = file.stat()
    return str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def find_split(folder: Path, split: str, *, pool: bool = False) -> list[Path]:
    """Find the files at any depth whose paths name `split`, if any.

    An exact name wins: test.jsonl is read without the test_socratic.jsonl beside it. A choice that remains is
    refused, since it decides a score, unless the folder may `pool` all its data sets, as a corpus does.
    """
    split = split.lower()
    # A task's training data may be training.jsonl or SudokuTrain.csv. latest.jsonl is no test set.
    pattern = split if split == "train" and not pool else _WORD.format(re.escape(split))
    entries = {path: entry for path in _data_files(folder) if (entry := _entry_naming(pattern, path, folder))}
    entries = {path: entries[path] for path in _without_descriptions(entries)}
    if pool:
        return list(entries)
    exact = {entry for entry in entries.values() if _unsharded(entry) == split}
    least_depth = min((len(entry.parts) for entry in exact), default=0)
    exact = {entry for entry in exact if len(entry.parts) == least_depth}
    chosen = {entry for entry in exact if entry.name == f"{split}.jsonl"} or exact or set(entries.values())
    require(
        len({(entry.parent, _unsharded(entry), suffix_of(entry)) for entry in chosen}) <= 1,
        f"{folder} has several {split} splits: {_listing(sorted(chosen), folder)}. "
        f"Keep only one there, or call it {folder / split}.jsonl.",
    )
    files = [path for path, entry in entries.items() if entry in chosen]
    _say_left_out([path for path in entries if path not in files], folder, split)
    return files


def _corpus_files(folder: Path, split: str) -> list[Path]:
    """Pool a split's files. Where no path names the training split, it is every file that names no other."""
    if files := find_split(folder, split, pool=True):
        return files
    files = _without_descriptions(_data_files(folder))
    listing = _listing(_walk(folder), folder)
    require(files, f"{folder} holds no {FORMATS} files. Found: {listing}.")
    unsplit = [path for path in files if not _entry_naming(_WORD.format(_SPLITS), path, folder)]
    require(unsplit and split == "train", f"{folder} has no {split} split. Set --split. Found: {listing}.")
    return unsplit


def _entry_naming(pattern: str, path: Path, folder: Path) -> Path | None:
    """Return the file, or the outermost folder around it, whose name holds `pattern`."""
    for part in path.relative_to(folder).parts:
        folder /= part
        if re.search(pattern, part, re.I):
            return folder
    return None


def _unsharded(entry: Path) -> str:
    """Turn `Train-00000-of-00002.jsonl.gz` into `train`."""
    return _SHARD.sub("", entry.name.lower().removesuffix(".gz").removesuffix(suffix_of(entry)))


def _data_files(folder: Path) -> list[Path]:
    """List the data files. In a folder that `save_to_disk` wrote, only the shards that it names count."""
    paths = _walk(folder) if folder.is_dir() else []
    files = [path for path in paths if suffix_of(path) in SUFFIXES and not _METADATA.fullmatch(path.name)]
    for state in (path for path in paths if path.name == "state.json"):
        shards = [state.parent / entry["filename"] for entry in read_json(state).get("_data_files", [])]
        for shard in shards:
            require(shard.exists(), f"{state.parent} is incomplete: {shard.name} is missing. Copy it again.")
        if shards:
            files = [path for path in files if path.parent != state.parent or path in shards]
    return files


def _without_descriptions(files: Collection[Path]) -> list[Path]:
    """Leave out JSON files beside Arrow or Parquet, since they only describe those."""
    has_tables = any(suffix_of(path) in (".arrow", ".parquet") for path in files)
    return [path for path in files if not (has_tables and path.suffix == ".json")]


def _say_left_out(others: Sequence[Path], folder: Path, split: str) -> None:
    if others:
        say(f"Reading the {split} split of {folder}, and leaving out {_listing(others, folder)}.")


def _listing(paths: Sequence[Path], folder: Path) -> str:
    more = f" and {len(paths) - _MAX_LISTED} more" if len(paths) > _MAX_LISTED else ""
    return ", ".join(str(path.relative_to(folder)) for path in paths[:_MAX_LISTED]) + more or "nothing"


def _walk(folder: Path, seen: frozenset[Path] = frozenset()) -> list[Path]:
    """List every file that is not hidden, following links."""
    if (real := folder.resolve()) in seen:
        return []
    visible = (path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    nested = (_walk(path, seen | {real}) if path.is_dir() else [path] for path in visible)
    return in_natural_order(chain.from_iterable(nested))


def _hub_source(name: str, split: str, flag: str) -> Source:
    import datasets

    repository, _, config = name.partition(":")
    try:
        dataset = datasets.load_dataset(repository, config or None, split=split)
    except Exception as error:  # the hub's client and the data set's builder raise many kinds
        raise UserError(
            f"{flag} {name} is not a file or folder here, and the Hugging Face hub did not supply it "
            f"({in_brief(error)})\nCheck the name, the network and `hf auth login`. "
            "Write owner/name:config to choose a configuration, or download the files and give their folder."
        ) from None
    # The cached files' paths hold the data set's revision.
    return Source(name, rows=dataset, version=[name, split, dataset.cache_files or uuid.uuid4().hex])
