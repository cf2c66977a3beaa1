"""Answers on disk, saved one by one, so that a command that was killed goes on where it stopped."""

import json
import shutil
import uuid
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from rainbow_padding.console import inform, warn
from rainbow_padding.errors import UserError, explain
from rainbow_padding.files import cache_folder, digest, require_writable
from rainbow_padding.method.processes import Processes

FORMAT_VERSION = 1
UNFINISHED = ".unfinished"
_ATTEMPTS = 3

T = TypeVar("T")
Reply = dict[str, Any]
"""A `generation`, or a `log_likelihood` and `is_greedy`; and the `forward_passes` that it took."""
Replies = Generator[tuple[T, Reply], None, None]


class Store:
    """A folder of JSON Lines files. Each process appends to its own as replies finish, and reads everyone's.

    Another copy of the command may finish, and delete the folder, at any moment.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path = folder / f"{uuid.uuid4().hex}.jsonl"

    def find(self, names: Collection[str]) -> dict[str, Reply]:
        found = {}
        with suppress(FileNotFoundError):
            for path in sorted(self.folder.glob("*.jsonl")):
                with path.open("rb") as lines:
                    for line in lines:
                        with suppress(ValueError, KeyError, TypeError):  # a kill can cut a line short
                            row = json.loads(line)
                            if row["format_version"] == FORMAT_VERSION and row["name"] in names:
                                found[row["name"]] = row["answer"]
        return found

    def add(self, name: str, reply: Reply) -> None:
        line = json.dumps({"format_version": FORMAT_VERSION, "name": name, "answer": reply}) + "\n"
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                with self._path.open("a", encoding="utf-8") as file:
                    file.write(line)
                return
            except OSError as error:
                if attempt == _ATTEMPTS or not isinstance(error, FileNotFoundError | FileExistsError):
                    fix = " XDG_CACHE_HOME moves the folder." * self.folder.is_relative_to(cache_folder())
                    cause = explain(error) or f"{error}."
                    raise UserError(f"Answers cannot be kept in {self.folder}. {cause}{fix}") from None


def complete(
    store: Store | None,
    names: Mapping[T, str],
    work: Callable[[list[T]], Replies[T]],
    processes: Processes | None,
) -> dict[T, Reply]:
    """Every item's reply, in every process. An item's name must hold all that `store`'s folder leaves open.

    Each process calls `work` with all the items that have no stored reply, and it yields that process's share.
    """

    def gather(mine: dict[str, Reply]) -> dict[str, Reply]:
        parts: Sequence[dict[str, Reply]] = processes.gather(mine) if processes else [mine]
        return {name: reply for part in parts for name, reply in part.items()}

    found, done = gather(store.find(set(names.values())) if store else {}), {}
    if store and found:
        inform(f"Resuming: {len(found):,} of {len(names):,} answers are already in {store.folder}.")
    # Closing it ends its progress bar before an error is printed.
    with closing(work([item for item, name in names.items() if name not in found])) as replies:
        for item, reply in replies:
            done[names[item]] = reply
            if store:
                store.add(names[item], reply)
    found |= gather(done)
    return {item: found[name] for item, name in names.items()}


@dataclass
class Shelf:
    """The folders in which a command keeps answers until its result is written. With no `home`, it keeps none."""

    home: Path | None = None
    folders: list[Path] = field(default_factory=list)

    @classmethod
    def beside(cls, output_dir: Path) -> "Shelf":
        """Preferred, since a rented machine's cache seldom outlives it."""
        return cls(output_dir / UNFINISHED)

    @classmethod
    def in_cache(cls, name: str) -> "Shelf":
        home = cache_folder() / name
        try:
            require_writable(home, "XDG_CACHE_HOME")
        except (OSError, UserError):
            warn(f"{home} cannot be written, so a kill would lose the answers. XDG_CACHE_HOME moves it.")
            return cls()
        return cls(home)

    def folder(self, key: object) -> Path:
        """For one piece of work. So only a command that has done the very same work deletes it."""
        assert self.home
        self.folders.append(self.home / digest(key, 32))
        return self.folders[-1]

    def clear(self) -> None:
        """Call it once the result is whole on disk."""
        while self.folders:
            shutil.rmtree(self.folders.pop(), ignore_errors=True)  # other processes are deleting it too
        if self.home and self.home.name == UNFINISHED:
            with suppress(OSError):  # it holds other work
                self.home.rmdir()
