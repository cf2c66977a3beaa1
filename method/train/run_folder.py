"""A run's folder: its checkpoints, the point that it resumes from, and how it keeps what has been saved.

A checkpoint is an adapter that loads like any other, plus what the optimiser needs to go on. It is written under
another name and then renamed, so it is whole or absent. Its manifest holds a checksum of each file, which catches
later damage. Only JSON and safetensors are read back.
"""

import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors.torch import load_file, save_file
from torch import Tensor

from rainbow_padding.console import say, warn
from rainbow_padding.data.tasks.settings import INSTRUCTION_FLAGS
from rainbow_padding.errors import UserError, require
from rainbow_padding.extensions import identity, naming_code
from rainbow_padding.files import PARTIAL_SUFFIX, atomic, checksum, read_json, remove, write_json
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.train.metrics import METRICS_FILE, read_metrics, write_metrics
from rainbow_padding.method.train.settings import FREE_FLAGS, PATH_FLAGS
from rainbow_padding.models.record import (
    CHECKPOINTS,
    RUN_FILE,
    RUN_FORMAT_VERSION,
    STARTING_ADAPTER,
    STATE_FILE,
    is_bare,
    list_checkpoints,
    read_run,
    run_folder,
)
from rainbow_padding.models.spec import ModelSpec

MANIFEST_FILE = "checkpoint.json"
FORMAT_VERSION = 1
LOCK_FILE = ".lock"
LIBRARIES = ("rainbow-padding", "torch", "transformers", "peft", "accelerate", "datasets")


def write_checkpoint(
    run: Path, step: int, state: Mapping[str, Tensor], write_model: Callable[[Path], None]
) -> Path:
    target = run / CHECKPOINTS / f"step-{step:06d}"
    with atomic(target) as scratch:
        scratch.mkdir()
        write_model(scratch)
        save_file(
            {name: tensor.detach().cpu().contiguous() for name, tensor in state.items()}, scratch / STATE_FILE
        )
        checksums = {path.name: checksum(path) for path in sorted(scratch.iterdir())}
        write_json(
            scratch / MANIFEST_FILE, {"format_version": FORMAT_VERSION, "step": step, "sha256": checksums}
        )
    return target


def read_state(checkpoint: Path) -> dict[str, Tensor]:
    return load_file(checkpoint / STATE_FILE)


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST_FILE).exists() or (folder / STATE_FILE).exists()


def step_of(checkpoint: Path) -> int:
    return int(read_json(checkpoint / MANIFEST_FILE, format_version=FORMAT_VERSION)["step"])


def find_damage(checkpoint: Path) -> str | None:
    """What is wrong with a checkpoint, or None if it is whole."""
    try:
        manifest = read_json(checkpoint / MANIFEST_FILE)
    except UserError:
        manifest = {}
    checksums = manifest.get("sha256")
    if not (checksums and isinstance(checksums, dict) and isinstance(manifest.get("step"), int)):
        return f"{MANIFEST_FILE} cannot be read"
    for name, expected in checksums.items():
        if not (checkpoint / name).is_file() or checksum(checkpoint / name) != expected:
            return f"{name} is missing or has changed"
    return None


@dataclass(frozen=True)
class ResumePoint:
    """What --resume_dir points to."""

    run: Path | None = None
    checkpoint: Path | None = None
    """None for a run that was stopped before its first checkpoint."""
    adapter: Path | None = None
    """A bare adapter, to warm-start from."""

    @classmethod
    def find(cls, folder: Path | None) -> "ResumePoint":
        if folder is None:
            return cls()
        folder = folder.expanduser().resolve()
        require(folder.is_dir(), f"--resume_dir {folder}: there is no such folder.")
        if is_checkpoint(folder):
            damage = find_damage(folder)
            require(not damage, f"The checkpoint {folder} is damaged: {damage}. Resume from its run folder.")
            return cls(run_folder(folder), folder)
        saved = list_checkpoints(folder)
        for checkpoint in reversed(saved):
            if not (damage := find_damage(checkpoint)):
                return cls(folder, checkpoint)
            warn(f"Skipping the damaged checkpoint {checkpoint}: {damage}.")
        require(
            not saved, f"Every checkpoint of {folder} is damaged. To go on from its adapter, use --lora_path."
        )
        if is_bare(folder):
            return cls(adapter=folder)
        require(read_run(folder), f"--resume_dir {folder} holds no run, checkpoint or adapter.")
        return cls(folder)

    @property
    def step(self) -> int:
        return step_of(self.checkpoint) if self.checkpoint else 0

    @property
    def record(self) -> dict[str, Any]:
        return read_run(self.run, resuming=True) if self.run else {}

    def check_unchanged(self, settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        """Refuse to continue a run under settings that would make it another run. A flag that is newer than the run
        was at its default."""
        record = self.record
        if not record:
            return
        before, free = {**defaults, **record["settings"]}, FREE_FLAGS | PATH_FLAGS
        if record.get("command") == "rl":  # elsewhere, these rows are taken out of the training data
            free |= {"validation_rows"}
        changes = [
            _describe_change(name, before[name], value)
            for name, value in settings.items()
            if name not in free and _comparable(name, before[name]) != _comparable(name, value)
        ]
        require(
            not changes,
            f"The settings differ from those of {self.run}: {'; '.join(changes)}. Leave these flags out to "
            "resume, or start a new run on top of it with --lora_path.",
        )

    def require_same(self, is_same: bool, flag: str) -> None:
        """Refuse other data or other base weights."""
        require(
            is_same,
            f"{self.run} was trained with other contents of {flag}. Give the original, "
            "or start a new run on top of it with --lora_path.",
        )


def _describe_change(flag: str, before: object, now: object) -> str:
    if flag in INSTRUCTION_FLAGS:  # they hold a file's whole text
        return f"--{flag} has another text"
    return f"--{flag} was {before} and is now {now}"


def _comparable(flag: str, value: Any) -> Any:
    references = naming_code({flag: value}).get(flag)
    return [*map(identity, references)] if references else value


class Run:
    """A run folder that this job holds the lock of. Only the first process writes to it."""

    def __init__(self, folder: Path, resume: ResumePoint, processes: Processes) -> None:
        self.folder, self.resume, self.processes = folder, resume, processes
        self.record: dict[str, Any] = {}

    @classmethod
    @contextmanager
    def claim(cls, folder: Path, resume: ResumePoint, processes: Processes) -> Iterator["Run"]:
        """Lock a folder that is empty, or that holds the very run being resumed."""
        run = cls(folder.expanduser(), resume, processes)
        with ExitStack() as stack:
            processes.on_first(lambda: run._lock(stack))
            yield run

    @property
    def continues_in_place(self) -> bool:
        return self.folder.resolve() == self.resume.run

    def begin(self, record: Mapping[str, Any], start: ModelSpec | None = None) -> None:
        """Make the folder describe the step that training is about to go on from, and hold what it starts from."""
        run_id = self.resume.record["id"] if self.continues_in_place else uuid.uuid4().hex[:12]
        self.record = {
            "format_version": RUN_FORMAT_VERSION,
            "id": run_id,
            **record,
            "versions": _versions(),
        }
        self.processes.on_first(lambda: self._begin(start))

    def save(
        self, step: int, state: Mapping[str, Tensor], write_model: Callable[[Path], None], keep: int
    ) -> None:
        """Add a checkpoint. Older ones are pruned only once it is safe on disk."""

        def write(folder: Path) -> None:
            write_model(folder)
            write_json(folder / RUN_FILE, self.record)

        def save() -> None:
            self._publish(write_checkpoint(self.folder, step, state, write))
            for old in list_checkpoints(self.folder)[:-keep] if keep else []:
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

    def _begin(self, start: ModelSpec | None) -> None:
        for folder in (self.folder, self.folder / CHECKPOINTS):
            for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
                remove(leftover)
        if start and start.adapter and not (self.folder / STARTING_ADAPTER).exists():
            with atomic(self.folder / STARTING_ADAPTER) as scratch:
                scratch.mkdir()
                for path in [*start.adapter.glob("adapter_*"), *start.adapter.glob(RUN_FILE)]:
                    shutil.copyfile(path, scratch / path.name)
                start.tokenizer_source.save(scratch)
        if start:
            start.tokenizer_source.save(self.folder)
        write_json(self.folder / RUN_FILE, self.record)
        if self.continues_in_place:
            self._set_aside_later_checkpoints()
        write_metrics(self.folder, read_metrics(self.resume.run, self.resume.step) if self.resume.run else [])
        if self.resume.checkpoint:
            self._publish(self.resume.checkpoint)

    def _set_aside_later_checkpoints(self) -> None:
        """Going back to an earlier checkpoint deletes nothing."""
        saved = list_checkpoints(self.folder)
        later = saved[saved.index(self.resume.checkpoint) + 1 :] if self.resume.checkpoint in saved else []
        if later:
            shelf = self.folder / "superseded" / uuid.uuid4().hex[:8]
            shelf.mkdir(parents=True)
            for path in [*later, *self.folder.glob(METRICS_FILE)]:
                (shutil.move if path.is_dir() else shutil.copy)(path, shelf)
            say(f"The checkpoints after step {self.resume.step} were moved to {shelf}.")

    def _publish(self, checkpoint: Path) -> None:
        """The top of the run folder shows its newest model."""
        # In reverse, the weights come before the config that announces them.
        for path in sorted(checkpoint.iterdir(), reverse=True):
            if path.is_file() and path.name not in (MANIFEST_FILE, STATE_FILE, RUN_FILE):
                with atomic(self.folder / path.name) as scratch:
                    shutil.copyfile(path, scratch)


def _versions() -> dict[str, str | None]:
    def find(library: str) -> str | None:
        try:
            return version(library)
        except PackageNotFoundError:  # run from a clone that was not installed
            return None

    return {library: find(library) for library in LIBRARIES}
