"""What `--data` can name: a file, a folder in one of the usual layouts, or a hub data set."""

import re
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from rainbow_padding.console import say
from rainbow_padding.data.corpus.store import MANIFEST
from rainbow_padding.data.readers.files import FORMATS, SUFFIXES, Record, read_records, suffix_of, to_records
from rainbow_padding.errors import UserError, in_brief, require
from rainbow_padding.files import in_natural_order, read_json

OnBroken = Callable[[str, str], None]

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")
_LISTED = 12
_SPLITS = {"train", "test", "validation", "valid", "val", "dev", "eval"}
_METADATA = re.compile(
    r"(dataset_infos?|dataset_dict|state|prepared|meta(data)?|stats|vocab|tokenizer|added_tokens|special_tokens_map"
    r"|(\w+_)?config)\.json|cache-.*\.arrow"
)


@dataclass(frozen=True)
class Source:
    name: str
    identity: object
    """Changes whenever the rows may have. It keys the cache."""
    records: Callable[[Collection[str], OnBroken], Iterator[Record]]
    """Takes the last two arguments of `read_records`."""
    prepared: tuple[Path, ...] = ()
    """The folders among its files that `prepare` wrote."""


def open_source(name: str, split: str, flag: str = "--data") -> Source:
    files = local_files(name, split, flag)
    if files is None:
        return _hub_source(name, split, flag)
    path = Path(name).expanduser()
    if path.is_dir() and (
        others := [file for file in _data_files(in_natural_order(_walk(path))) if file not in files]
    ):
        say(f"Reading the {split} split of {name}, and leaving out {_listing(others, path)}.")
    return _file_source(name, files)


def local_files(name: str, split: str, flag: str = "--data") -> list[Path] | None:
    """The files that `name` stands for, or None for a hub id. Nothing is fetched."""
    path = Path(name).expanduser()
    if path.exists():
        return _folder_files(path, split) if path.is_dir() else [path]
    looks_local = (
        suffix_of(path) in (*SUFFIXES, ".txt") or path.parent.is_dir() or not _HUB_ID.fullmatch(name)
    )
    require(
        not looks_local, f"{flag} {name}: there is no such file or folder. A hub id is written owner/name."
    )
    return None


def _file_source(name: str, files: Sequence[Path]) -> Source:
    def records(columns: Collection[str], on_broken: OnBroken) -> Iterator[Record]:
        return chain.from_iterable(read_records(file, columns, on_broken) for file in files)

    prepared = {file.parent: None for file in files if _is_prepared(file)}
    return Source(name, [_identity(file) for file in files], records, tuple(prepared))


def rows_source(name: str, identity: object, rows: Callable[[], Iterator[dict[str, Any]]]) -> Source:
    return Source(
        name, identity, lambda _, on_broken: to_records(enumerate(rows(), 1), name, "row", on_broken)
    )


def _is_prepared(file: Path) -> bool:
    return file.suffix == ".arrow" and (file.parent / MANIFEST).exists()


def _identity(file: Path) -> object:
    if not file.is_file():  # a pipe gives other rows every time
        return uuid.uuid4().hex
    status = file.stat()
    return str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _folder_files(folder: Path, split: str) -> list[Path]:
    """Data files at any depth. Where their paths name splits, those of `split` only."""
    found = in_natural_order(_walk(folder))
    files, listing = _data_files(found), _listing(found, folder)
    for state in (path for path in found if path.name == "state.json"):
        shards = [state.parent / entry["filename"] for entry in read_json(state).get("_data_files", [])]
        for shard in shards:
            require(shard.exists(), f"{state.parent} is incomplete: {shard.name} is missing. Copy it again.")
        if shards:
            files = [path for path in files if path.parent != state.parent or path in shards]
    if any(suffix_of(path) in (".arrow", ".parquet") for path in files):  # JSON beside tables describes them
        files = [path for path in files if path.suffix != ".json"]
    require(files, f"{folder} holds no {FORMATS} files. Found: {listing}.")

    def names(path: Path, wanted: str) -> bool:
        return bool(
            re.search(rf"(?<![a-z]){re.escape(wanted)}(?![a-z])", str(path.relative_to(folder)), re.I)
        )

    if chosen := [path for path in files if names(path, split)]:
        return chosen
    unsplit = [path for path in files if not any(names(path, other) for other in _SPLITS)]
    require(unsplit and split == "train", f"{folder} has no {split} split. Set --split. Found: {listing}.")
    return unsplit


def _data_files(paths: Sequence[Path]) -> list[Path]:
    return [path for path in paths if suffix_of(path) in SUFFIXES and not _METADATA.fullmatch(path.name)]


def _listing(paths: Sequence[Path], folder: Path) -> str:
    more = f" and {len(paths) - _LISTED} more" if len(paths) > _LISTED else ""
    return ", ".join(str(path.relative_to(folder)) for path in paths[:_LISTED]) + more or "nothing"


def _walk(folder: Path, seen: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every file that is not hidden, following links."""
    if (real := folder.resolve()) in seen:
        return
    for path in folder.iterdir():
        if not path.name.startswith((".", "__MACOSX")):
            yield from _walk(path, seen | {real}) if path.is_dir() else [path]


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
    identity = [name, split, dataset.cache_files or uuid.uuid4().hex]
    return rows_source(name, identity, lambda: iter(dataset))
