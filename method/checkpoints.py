"""Checkpoints: an adapter that loads like any other, plus what the optimiser needs to go on.

A checkpoint is written under another name and then renamed, so it is whole or absent. Its manifest holds a
checksum of each file, which catches later damage. Only JSON and safetensors are read back.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from rainbow_padding.errors import UserError
from rainbow_padding.files import atomic, checksum, read_json, write_json
from rainbow_padding.models.record import CHECKPOINTS, STATE_FILE

MANIFEST_FILE = "checkpoint.json"
FORMAT_VERSION = 1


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


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in (run / CHECKPOINTS).glob("step-*") if path.name.removeprefix("step-").isdigit()]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST_FILE).exists() or (folder / STATE_FILE).exists()


def step_of(checkpoint: Path) -> int:
    return int(read_json(checkpoint / MANIFEST_FILE, format_version=FORMAT_VERSION)["step"])


def find_damage(checkpoint: Path) -> str | None:
    """What is wrong with a checkpoint, or None if it is whole."""
    try:
        checksums = read_json(checkpoint / MANIFEST_FILE)["sha256"]
    except (UserError, KeyError):
        return f"{MANIFEST_FILE} cannot be read"
    for name, expected in checksums.items():
        if not (checkpoint / name).is_file() or checksum(checkpoint / name) != expected:
            return f"{name} is missing or has changed"
    return None
