"""Where a run starts from, and what may differ when it is resumed. Nothing here writes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rainbow_padding.console import warn
from rainbow_padding.data.tasks.settings import identity
from rainbow_padding.errors import require
from rainbow_padding.method import checkpoints
from rainbow_padding.models.record import is_bare, read_run, run_folder

# Flags that may change on resume. Paths may too, since what they lead to is compared instead.
FREE_FLAGS = frozenset({
    "epochs", "max_steps", "batch_size", "gradient_accumulation_steps", "gradient_checkpointing", "device",
    "log_steps", "eval_steps", "save_steps", "keep_checkpoints", "sample_length", "wandb_project", "wandb_entity",
    "output_dir", "resume_dir", "compile", "decode_batch_size", "dry_run",
})  # fmt: skip
PATH_FLAGS = frozenset({"data", "model_path", "data_dir", "train_data"})


@dataclass(frozen=True)
class Origin:
    """What --resume_dir points to."""

    run: Path | None = None
    checkpoint: Path | None = None
    """None for a run that was stopped before its first checkpoint."""
    adapter: Path | None = None
    """A bare adapter, to warm-start from."""

    @classmethod
    def find(cls, folder: Path | None) -> "Origin":
        if folder is None:
            return cls()
        folder = folder.expanduser().resolve()
        require(folder.is_dir(), f"--resume_dir {folder}: there is no such folder.")
        if checkpoints.is_checkpoint(folder):
            damage = checkpoints.find_damage(folder)
            require(not damage, f"The checkpoint {folder} is damaged: {damage}. Resume from its run folder.")
            return cls(run_folder(folder), folder)
        saved = checkpoints.list_checkpoints(folder)
        for checkpoint in reversed(saved):
            if not (damage := checkpoints.find_damage(checkpoint)):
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
        return checkpoints.step_of(self.checkpoint) if self.checkpoint else 0

    @property
    def record(self) -> dict[str, Any]:
        return read_run(self.run) if self.run else {}

    def check_unchanged(self, settings: Mapping[str, Any]) -> None:
        """Refuse to continue a run under settings that would make it another run."""
        record = self.record
        before, free = record.get("settings", {}), FREE_FLAGS | PATH_FLAGS
        if record.get("command") == "rl":  # elsewhere, these rows are taken out of the training data
            free |= {"validation_rows"}
        changes = [
            f"--{name} was {before[name]} and is now {value}"
            for name, value in settings.items()
            if name not in free and _comparable(name, before.get(name, value)) != _comparable(name, value)
        ]
        require(
            not changes,
            f"The settings differ from those of {self.run}: {'; '.join(changes)}. Leave these flags out to "
            "resume, or start a new run on top of it with --lora_path.",
        )

    def check_same(self, section: str, fingerprint: str, flag: str) -> None:
        """Refuse other data or other base weights."""
        require(
            self.record.get(section, {}).get("fingerprint", fingerprint) == fingerprint,
            f"{self.run} was trained with other contents of {flag}. Give the original, "
            "or start a new run on top of it with --lora_path.",
        )


def _comparable(flag: str, value: Any) -> Any:
    if flag == "extra_rewards":
        return [identity(reference) for reference in value]
    return identity(value) if flag == "task" else value
