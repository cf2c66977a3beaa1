"""Run folders: their names, what they record, and how they keep what has been saved."""

import hashlib
import json
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from rainbow_padding.console import say
from rainbow_padding.errors import UserError, require
from rainbow_padding.files import PARTIAL_SUFFIX, atomic, remove, write_json
from rainbow_padding.method import checkpoints
from rainbow_padding.method.origin import FREE_FLAGS, Origin
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.train.metrics import METRICS_FILE, read_metrics, write_metrics
from rainbow_padding.models.record import (
    CHECKPOINTS,
    RUN_FILE,
    RUN_FORMAT_VERSION,
    STATE_FILE,
)

LOCK_FILE = ".lock"
STARTING_ADAPTER = "start"
"""A run's own copy of the adapter that it builds on, so that it resumes when the original is gone."""
LIBRARIES = ("rainbow-padding", "torch", "transformers", "peft", "accelerate", "datasets")


class Run:
    """A run folder that this job holds the lock of. Only the first process writes to it."""

    def __init__(self, folder: Path, origin: Origin, processes: Processes) -> None:
        self.folder, self.origin, self.processes = folder, origin, processes
        self.record: dict[str, Any] = {}

    @classmethod
    @contextmanager
    def claim(cls, folder: Path, origin: Origin, processes: Processes) -> Iterator["Run"]:
        """Lock a folder that is empty, or that holds the very run being resumed."""
        run = cls(folder.expanduser(), origin, processes)
        with ExitStack() as stack:
            processes.on_first(lambda: run._lock(stack))
            yield run

    @property
    def continues_in_place(self) -> bool:
        return self.folder.resolve() == self.origin.run

    def begin(self, record: Mapping[str, Any], starting_adapter: Path | None = None) -> None:
        """Make the folder describe the step that training is about to go on from."""
        run_id = self.origin.record["id"] if self.continues_in_place else uuid.uuid4().hex[:12]
        self.record = {
            "format_version": RUN_FORMAT_VERSION,
            "id": run_id,
            **record,
            "versions": _versions(),
        }
        self.processes.on_first(lambda: self._begin(starting_adapter))

    def save(
        self, step: int, state: Mapping[str, Tensor], write_model: Callable[[Path], None], keep: int
    ) -> None:
        """Add a checkpoint. Older ones are pruned only once it is safe on disk."""

        def write(folder: Path) -> None:
            write_model(folder)
            write_json(folder / RUN_FILE, self.record)

        def save() -> None:
            self._publish(checkpoints.write_checkpoint(self.folder, step, state, write))
            for old in checkpoints.list_checkpoints(self.folder)[:-keep] if keep else []:
                remove(old.rename(old.with_name(f".{old.name}{PARTIAL_SUFFIX}")))

        self.processes.on_first(save)

    def _lock(self, stack: ExitStack) -> None:
        require(not self.folder.is_file(), f"--output_dir {self.folder} is a file.")
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(self.folder / LOCK_FILE, timeout=0))
        except Timeout:
            raise UserError(
                f"Another job is training in {self.folder}. Stop it, or pass --output_dir."
            ) from None
        contents = [path for path in self.folder.iterdir() if not path.name.startswith(".")]
        require(
            self.continues_in_place or not contents,
            f"{self.folder} is not empty. Continue its run with --resume_dir {self.folder}, "
            "or choose another --output_dir.",
        )

    def _begin(self, starting_adapter: Path | None) -> None:
        for folder in (self.folder, self.folder / CHECKPOINTS):
            for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
                remove(leftover)
        if starting_adapter and not (self.folder / STARTING_ADAPTER).exists():
            with atomic(self.folder / STARTING_ADAPTER) as scratch:
                scratch.mkdir()
                for path in [*starting_adapter.glob("adapter_*"), *starting_adapter.glob(RUN_FILE)]:
                    shutil.copyfile(path, scratch / path.name)
        write_json(self.folder / RUN_FILE, self.record)
        if self.continues_in_place:
            self._set_aside_later_checkpoints()
        write_metrics(self.folder, read_metrics(self.origin.run, self.origin.step) if self.origin.run else [])
        if self.origin.checkpoint:
            self._publish(self.origin.checkpoint)

    def _set_aside_later_checkpoints(self) -> None:
        """Going back to an earlier checkpoint deletes nothing."""
        saved = checkpoints.list_checkpoints(self.folder)
        later = saved[saved.index(self.origin.checkpoint) + 1 :] if self.origin.checkpoint in saved else []
        if later:
            shelf = self.folder / "superseded" / uuid.uuid4().hex[:8]
            shelf.mkdir(parents=True)
            for path in [*later, *self.folder.glob(METRICS_FILE)]:
                (shutil.move if path.is_dir() else shutil.copy)(path, shelf)
            say(f"The checkpoints after step {self.origin.step} were moved to {shelf}.")

    def _publish(self, checkpoint: Path) -> None:
        """The top of the run folder shows its newest model."""
        for path in sorted(
            checkpoint.iterdir(), reverse=True
        ):  # weights before the config that announces them
            if path.is_file() and path.name not in (
                checkpoints.MANIFEST_FILE,
                STATE_FILE,
                RUN_FILE,
            ):
                with atomic(self.folder / path.name) as scratch:
                    shutil.copyfile(path, scratch)


def name_suffix(settings: Mapping[str, Any], recipe: Mapping[str, Any]) -> str:
    """`_seed1` and the like, for each setting that departs from the recipe and changes the result."""
    suffix = ""
    for name, usual in recipe.items():
        value = settings[name]
        if value != usual and (name == "max_steps" or name not in FREE_FLAGS):
            is_short = isinstance(value, int | float) or str(value).isalnum()
            text = value if is_short else hashlib.sha256(json.dumps(value).encode()).hexdigest()[:6]
            suffix += f"_{name.replace('_', '')}{'' if value is True else text}"
    return suffix if len(suffix) <= 120 else f"_{hashlib.sha256(suffix.encode()).hexdigest()[:12]}"


def _versions() -> dict[str, str | None]:
    def find(library: str) -> str | None:
        try:
            return version(library)
        except PackageNotFoundError:  # run from a clone that was not installed
            return None

    return {library: find(library) for library in LIBRARIES}
