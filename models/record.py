"""Read run.json, in which a run describes itself. Importing this file does not import torch."""

import filecmp
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rainbow_padding.console import warn
from rainbow_padding.errors import UserError, require
from rainbow_padding.files import read_json
from rainbow_padding.models.settings import D2_BLOCK_LENGTH, MODEL_SOURCES, is_d2_checkpoint, model_type_at
from rainbow_padding.upgrade import upgrade_run

RUN_FILE = "run.json"
RUN_FORMAT_VERSION = 2
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
STATE_FILE = "training_state.safetensors"
CHECKPOINTS = "checkpoints"
STARTING_ADAPTER = "start"
"""A run copies the adapter that it builds on into this folder, so that it resumes when the original is gone."""
UNTUNED_FILE = "untuned.txt"
"""`convert` leaves this note beside weights that have never seen a mask."""
_NEEDED_TO_RESUME = {"id", "command", "settings", "base", "start", "trains_pad_rows", "data"}


def read_run(folder: Path, *, resuming: bool = False) -> dict[str, Any]:
    """Return a folder's run.json in the current format, or {} if it has none.

    Each checkpoint has a copy. It stands in for a file that is missing and, when `resuming`, for a damaged one.
    """
    top = folder / RUN_FILE
    uses_copies = resuming or not top.exists()
    copies = [path / RUN_FILE for path in reversed(list_checkpoints(folder))] if uses_copies else []
    errors = []
    for path in filter(Path.exists, [top, *copies]):
        try:
            _check_record(path, resuming and not is_bare(folder))
        except UserError as error:
            errors.append(error)
            continue
        if path != top:
            warn(f"{top} is missing or damaged, so its copy in {path.parent} is used.")
        return upgrade_run(read_json(path, format_version=RUN_FORMAT_VERSION))
    if errors:
        raise UserError(f"{errors[0]} Restore it, or a checkpoint's copy of it.")
    return {}


def _check_record(path: Path, must_resume: bool) -> None:
    from rainbow_padding.models.schemas import RunRecord, validate  # pydantic would slow down --help

    run = read_json(path)
    if isinstance(version := run.get("format_version"), int) and version > RUN_FORMAT_VERSION:
        return  # it is refused as too new, and no older copy may stand in for it
    validate(RunRecord, run, path)
    if must_resume and run.get("command") not in ("pretrain", "export"):
        missing = sorted(_NEEDED_TO_RESUME - run.keys())
        require(not missing, f"{path} is damaged: it has no {', '.join(missing)}.")


def list_checkpoints(run: Path) -> list[Path]:
    """Return a run's checkpoints, oldest first."""
    paths = [path for path in (run / CHECKPOINTS).glob("step-*") if path.name.removeprefix("step-").isdigit()]
    return sorted(paths, key=lambda path: int(path.name.removeprefix("step-")))


def newest_adapter(folder: Path) -> Path:
    """Return `folder`, or its last checkpoint if a kill came before that was copied to the top."""
    *earlier, last = list_checkpoints(folder) or [folder]
    if not (folder / ADAPTER_CONFIG).exists():
        return last

    def is_at_top(checkpoint: Path) -> bool:
        return bool(filecmp.cmpfiles(folder, checkpoint, [ADAPTER_WEIGHTS], shallow=False)[0])

    return last if any(map(is_at_top, earlier)) and not is_at_top(last) else folder


def run_folder(folder: Path) -> Path:
    """Return the run that a checkpoint lies in, whose record is newer than the checkpoint's, or else `folder`."""
    is_inside = folder.parent.name == CHECKPOINTS and any(
        (folder.parents[1] / name).exists() for name in (RUN_FILE, ADAPTER_CONFIG)
    )
    return folder.parents[1] if is_inside else folder


def is_bare(folder: Path) -> bool:
    """Say whether `folder` has an adapter but nothing for an optimiser to go on from."""
    has_state = any(folder.glob(f"{CHECKPOINTS}/step-*")) or (folder / STATE_FILE).exists()
    return (folder / ADAPTER_CONFIG).exists() and not has_state


def base_of(adapter: Path, *, resuming: bool = False) -> tuple[str | None, str | None]:
    """Return the model type and the model path that a run or a bare adapter names as its base."""
    if "base" in (run := read_run(adapter, resuming=resuming)):
        model_type = run["base"].get("model_type")
        require(
            model_type is None or model_type in MODEL_SOURCES,
            f"{adapter / RUN_FILE} names the base {model_type}, which this release does not know.",
        )
        return model_type, run["base"].get("model_path")
    config = adapter / ADAPTER_CONFIG
    base = read_json(config).get("base_model_name_or_path") if config.exists() else None
    base = base if isinstance(base, str) else None
    return (known, None) if (known := model_type_at(base)) else (None, base)


def any_order_block_length(run: Mapping[str, Any], model_path: str | None) -> int | None:
    """Return the length of the blocks that a model learned any-order attention in, or None for a standard model."""
    if "any_order" in run:
        return int(run["any_order"].get("block_length") or D2_BLOCK_LENGTH)
    return D2_BLOCK_LENGTH if is_d2_checkpoint(model_path) and "base" not in run else None


def newest_run(folder: Path) -> Path | None:
    """Return the run whose adapter was saved last. Checkpoints and half-written folders are no runs."""
    adapters = [
        path
        for path in folder.rglob(ADAPTER_WEIGHTS)
        if (path.parent / RUN_FILE).exists()
        and not any(
            part in (CHECKPOINTS, STARTING_ADAPTER) or part.startswith(".")
            for part in path.relative_to(folder).parts
        )
    ]
    return max(adapters, key=lambda path: path.stat().st_mtime_ns).parent if adapters else None
