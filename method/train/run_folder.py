"""Write a run's folder, and find the checkpoint that it resumes from.

A checkpoint is an adapter that loads like any other, plus what the optimiser needs to go on. It is written under
another name and then renamed, so it is whole or absent. Its manifest holds a checksum of each file, which catches
later damage. Only JSON and safetensors are read back.
"""

import math
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import distributions
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError
from safetensors.torch import load_file, save_file
from torch import Tensor

from rainbow_padding.console import say, warn
from rainbow_padding.cost import in_units
from rainbow_padding.errors import require
from rainbow_padding.files import PARTIAL_SUFFIX, atomic, checksum, read_json, remove, write_json, write_jsonl
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.train.metrics import METRICS_FILE, Tally, read_metrics
from rainbow_padding.method.train.settings import TrainingSettings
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
LIBRARIES = ("rainbow-padding", "torch", "transformers", "peft", "accelerate", "datasets")


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int
    sha256: dict[str, str] = Field(min_length=1)


def read_state(checkpoint: Path) -> dict[str, Tensor]:
    return load_file(checkpoint / STATE_FILE)


def trained_step(spec: ModelSpec) -> int | None:
    """Return the step whose weights a model's adapter holds, or None if it has no record."""
    assert spec.adapter
    newest = [spec.adapter, *list_checkpoints(spec.adapter)][-1]
    return step_of(newest) if (newest / MANIFEST_FILE).exists() else spec.run.get("total_steps")


def step_of(checkpoint: Path) -> int:
    return int(read_json(checkpoint / MANIFEST_FILE, format_version=FORMAT_VERSION)["step"])


def find_damage(checkpoint: Path) -> str | None:
    """Say what is wrong with a checkpoint, or return None if it is whole."""
    try:
        manifest = Manifest.model_validate_json((checkpoint / MANIFEST_FILE).read_bytes())
    except (FileNotFoundError, ValidationError):
        return f"{MANIFEST_FILE} cannot be read"
    for name, expected in manifest.sha256.items():
        if not (checkpoint / name).is_file() or checksum(checkpoint / name) != expected:
            return f"{name} is missing or has changed"
    return None


@dataclass(frozen=True)
class ResumeState:
    """This is what --resume_dir holds. It is empty for a new run."""

    run: Path | None = None
    record: dict[str, Any] = field(default_factory=dict)
    """This is the run's run.json."""
    checkpoint: Path | None = None
    """A run that was stopped before its first checkpoint has none."""
    adapter: Path | None = None
    """A bare adapter is no run, but gives a warm start."""

    @classmethod
    def find(cls, folder: Path | None) -> "ResumeState":
        if folder is None:
            return cls()
        folder = folder.expanduser().resolve()
        require(folder.is_dir(), f"--resume_dir {folder}: there is no such folder.")
        run = run_folder(folder)
        record = read_run(run, resuming=True)
        if (folder / MANIFEST_FILE).exists() or (folder / STATE_FILE).exists():
            damage = find_damage(folder)
            require(not damage, f"The checkpoint {folder} is damaged: {damage}. Resume from its run folder.")
            return cls(run, record, folder)
        saved = list_checkpoints(folder)
        for checkpoint in reversed(saved):
            if not (damage := find_damage(checkpoint)):
                return cls(run, record, checkpoint)
            warn(f"Skipping the damaged checkpoint {checkpoint}: {damage}.")
        require(
            not saved, f"Every checkpoint of {folder} is damaged. To go on from its adapter, use --lora_path."
        )
        if is_bare(folder):
            return cls(adapter=folder)
        require(record, f"--resume_dir {folder} holds no run, checkpoint or adapter.")
        return cls(run, record)

    @property
    def step(self) -> int:
        return step_of(self.checkpoint) if self.checkpoint else 0


class Run:
    """A run is the folder that a job trains in. All its processes hold a `Run`, and the first writes the files."""

    def __init__(
        self,
        command: str,
        folder: Path,
        training: TrainingSettings,
        resume: ResumeState,
        processes: Processes,
    ) -> None:
        self.command = command
        self.folder = folder.expanduser()
        self.training = training
        self.resume = resume
        self.processes = processes
        self.continues_in_place = self.folder.resolve() == resume.run
        self.record: dict[str, Any] = {}

    @property
    def total_steps(self) -> int:
        return int(self.record["total_steps"])

    def checkpoint_at(self, step: int) -> Path:
        return self.folder / CHECKPOINTS / f"step-{step:06d}"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder, which must be empty or hold the very run being resumed. A dry run leaves it alone."""
        if self.training.dry_run:
            yield
            return
        with self.processes.owning(self.folder):
            require(
                self.continues_in_place
                or not self.processes.on_first(lambda: any(self.folder.glob("[!.]*"))),
                f"{self.folder} is not empty. Continue its run with --resume_dir {self.folder}, "
                "or choose another --output_dir.",
            )
            yield

    def check_disk(self, total_steps: int, checkpoint_bytes: int) -> None:
        """Refuse a run whose checkpoints will not fit. The oldest is pruned only after the next is written."""
        every = self.training.save_steps
        count = math.ceil(total_steps / every) - self.resume.step // every
        if keep := self.training.keep_checkpoints:
            at_peak = keep + (2 if self.command == "rl" else 1)  # `rl` also keeps its best
            count = min(count, max(1, at_peak - len(list_checkpoints(self.folder))))
        needed = count * checkpoint_bytes + checkpoint_bytes // 4  # the adapter is copied to the top
        free = self.processes.on_first(lambda: shutil.disk_usage(self.folder).free)
        require(
            needed <= free,
            f"The checkpoints need about {in_units(needed)}, and the disk of {self.folder} has "
            f"{in_units(free)} free. Set a low --keep_checkpoints, free some space, or move --output_dir.",
        )

    def begin(self, record: Mapping[str, Any], spec: ModelSpec | None = None) -> None:
        """Make the folder describe the step that training goes on from, and keep `spec`'s adapter and tokenizer."""
        run_id = self.resume.record["id"] if self.continues_in_place else uuid.uuid4().hex[:12]
        self.record = {"format_version": RUN_FORMAT_VERSION, "id": run_id, "command": self.command, **record}
        self.record["versions"] = {  # a clone that was not installed has none
            name: next((package.version for package in distributions(name=name)), None) for name in LIBRARIES
        }
        self.record.pop("corrections", None)
        self.processes.on_first(lambda: self._begin(spec))

    def save(self, step: int, state: Mapping[str, Tensor], write_model: Callable[[Path], None]) -> None:
        """Add a checkpoint, from one process alone. Once it is safe on disk, prune older ones but the best."""
        checkpoint = self.checkpoint_at(step)
        with atomic(checkpoint) as scratch:
            scratch.mkdir()
            write_model(scratch)
            write_json(scratch / RUN_FILE, self.record)
            tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in state.items()}
            save_file(tensors, scratch / STATE_FILE)
            checksums = {path.name: checksum(path) for path in sorted(scratch.iterdir())}
            write_json(scratch / MANIFEST_FILE, Manifest(step=step, sha256=checksums).model_dump())
        self._publish(checkpoint)
        if keep := self.training.keep_checkpoints:
            validated = [row for row in read_metrics(self.folder) if "val_accuracy" in row]
            best = max(validated, key=lambda row: row["val_accuracy"], default={"step": 0})
            for old in list_checkpoints(self.folder)[:-keep]:
                if old != self.checkpoint_at(best["step"]):
                    remove(old.rename(old.with_name(f".{old.name}{PARTIAL_SUFFIX}")))

    def means(self, tallies: Iterable[Tally], prefix: str = "") -> dict[str, float]:
        """Average each metric over the tallies of all processes. One whose count is zero is left out."""
        entries = [
            (name, float(total), float(count)) for tally in tallies for name, (total, count) in tally.items()
        ]
        totals: dict[str, float] = {}
        counts: dict[str, float] = {}
        for name, total, count in chain(*self.processes.gather(entries)):
            totals[name] = totals.get(name, 0) + total
            counts[name] = counts.get(name, 0) + count
        return {prefix + name: totals[name] / count for name, count in counts.items() if count}

    def _begin(self, spec: ModelSpec | None) -> None:
        for folder in (self.folder, self.folder / CHECKPOINTS):
            for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
                remove(leftover)
        if spec and spec.adapter and not (self.folder / STARTING_ADAPTER).exists():
            with atomic(self.folder / STARTING_ADAPTER) as scratch:
                scratch.mkdir()
                for path in [*spec.adapter.glob("adapter_*"), *spec.adapter.glob(RUN_FILE)]:
                    shutil.copyfile(path, scratch / path.name)
                spec.tokenizer_source.save(scratch)
        if spec:
            spec.tokenizer_source.save(self.folder)
        write_json(self.folder / RUN_FILE, self.record)
        self._set_aside_later_checkpoints()
        rows = read_metrics(self.resume.run, self.resume.step) if self.resume.run else []
        write_jsonl(self.folder / METRICS_FILE, rows)
        if self.resume.checkpoint:
            self._publish(self.resume.checkpoint)

    def _set_aside_later_checkpoints(self) -> None:
        """Going back to an earlier checkpoint deletes nothing."""
        saved = list_checkpoints(self.folder.resolve())
        later = saved[saved.index(self.resume.checkpoint) + 1 :] if self.resume.checkpoint in saved else []
        if later:
            superseded = self.folder / "superseded" / uuid.uuid4().hex[:8]
            superseded.mkdir(parents=True)
            for path in [*later, *self.folder.glob(METRICS_FILE)]:
                (shutil.move if path.is_dir() else shutil.copy)(path, superseded)
            say(f"The checkpoints after step {self.resume.step} were moved to {superseded}.")

    def _publish(self, checkpoint: Path) -> None:
        """Copy a checkpoint's model to the top of the run folder."""
        # In reverse, the weights come before the config that announces them.
        for path in sorted(checkpoint.iterdir(), reverse=True):
            if path.is_file() and path.name not in (MANIFEST_FILE, STATE_FILE, RUN_FILE):
                with atomic(self.folder / path.name) as scratch:
                    shutil.copyfile(path, scratch)
