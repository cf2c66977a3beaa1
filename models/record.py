"""run.json: what a run says about itself. Importing this file does not import torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rainbow_padding.files import read_json
from rainbow_padding.models.settings import D2_ANY_ORDER_CHECKPOINTS, D2_BLOCK_LENGTH, model_type_at

RUN_FILE = "run.json"
RUN_FORMAT_VERSION = 1
CHECKPOINTS = "checkpoints"
STARTING_ADAPTER = "start"
"""A run's own copy of the adapter that it builds on, so that it resumes when the original is gone."""
STATE_FILE = "training_state.safetensors"


def read_run(folder: Path) -> dict[str, Any]:
    """A folder's run.json, or {} if it has none."""
    path = folder / RUN_FILE
    return read_json(path, format_version=RUN_FORMAT_VERSION) if path.exists() else {}


def run_folder(folder: Path) -> Path:
    """The run that a checkpoint lies in, whose record is newer than the checkpoint's; else `folder` itself."""
    is_inside = folder.parent.name == CHECKPOINTS and (folder.parents[1] / RUN_FILE).exists()
    return folder.parents[1] if is_inside else folder


def is_bare(folder: Path) -> bool:
    """Whether `folder` has an adapter but nothing for an optimiser to go on from."""
    has_state = any(folder.glob(f"{CHECKPOINTS}/step-*")) or (folder / STATE_FILE).exists()
    return (folder / "adapter_config.json").exists() and not has_state


def base_of(adapter: Path) -> tuple[str | None, str | None]:
    """The model type and the model path that a run or a bare adapter names as its base."""
    if "base" in (run := read_run(adapter)):
        return run["base"]["model_type"], run["base"]["model_path"]
    config = adapter / "adapter_config.json"
    base = read_json(config).get("base_model_name_or_path") if config.exists() else None
    return (known, None) if (known := model_type_at(base)) else (None, base)


def trained_in_4bit(run: Mapping[str, Any]) -> bool:
    return bool(run.get("settings", {}).get("load_in_4bit"))


def any_order_block_length(run: Mapping[str, Any], model_path: str | None) -> int | None:
    """The blocks that a model learned any-order attention in; None for a standard model."""
    if "any_order" in run:
        return int(run["any_order"].get("block_length", D2_BLOCK_LENGTH))
    return D2_BLOCK_LENGTH if model_path in D2_ANY_ORDER_CHECKPOINTS and "base" not in run else None


def newest_run(folder: Path) -> Path | None:
    """The run whose adapter was saved last. Checkpoints and half-written folders are no runs."""
    adapters = [
        path
        for path in folder.rglob("adapter_model.safetensors")
        if (path.parent / RUN_FILE).exists()
        and not any(
            part in (CHECKPOINTS, STARTING_ADAPTER) or part.startswith(".")
            for part in path.relative_to(folder).parts
        )
    ]
    return max(adapters, key=lambda path: path.stat().st_mtime_ns).parent if adapters else None
