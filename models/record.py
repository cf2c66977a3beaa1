"""run.json: what a run says about itself. Importing this file does not import torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rainbow_padding.console import warn
from rainbow_padding.errors import UserError, require
from rainbow_padding.files import read_json
from rainbow_padding.models.settings import (
    D2_BLOCK_LENGTH,
    MODEL_SOURCES,
    is_d2_checkpoint,
    model_type_at,
)

RUN_FILE = "run.json"
RUN_FORMAT_VERSION = 1
CHECKPOINTS = "checkpoints"
STARTING_ADAPTER = "start"
"""A run's own copy of the adapter that it builds on, so that it resumes when the original is gone."""
STATE_FILE = "training_state.safetensors"
OWN_TOKENS = "own_tokens"
"""The rule that a run keeps its tokenizer, and uses every end token and pad that the model's files name."""
_TEXT = (str, type(None))
_FIELDS: dict[str, Any] = {
    "id": str,
    "command": str,
    "settings": dict,
    "base": {"model_type": _TEXT, "model_path": _TEXT},
    "start": _TEXT,
    "rules": [str],
    "padding": {"eos": (int, type(None)), "pad_ids": [int], "scheme": _TEXT},
    "more_stops": [int],
    "any_order": {"block_length": (int, type(None))},
    "decoding": dict,
    "total_steps": int,
    "data": {"fingerprint": str},
}
"""The shape of each field that is read back: types, [the shape of a list's items], or {name: shape}."""
_TO_RESUME = {"id", "command", "settings", "base", "start", "trains_pad_rows", "data"}


def read_run(folder: Path, *, resuming: bool = False) -> dict[str, Any]:
    """A folder's run.json, or {} if it has none.

    Each checkpoint has a copy. It stands in for a file that is missing and, when `resuming`, for a damaged one.
    """
    top, saved = folder / RUN_FILE, list_checkpoints(folder)
    paths = [path for path in (top, *(one / RUN_FILE for one in reversed(saved))) if path.exists()]
    if not paths:
        return {}
    to_resume = resuming and not is_bare(folder)
    usable = paths if resuming or paths[0] != top else [top]
    path = next((path for path in usable if not _find_damage(path, to_resume)), None)
    if path is None:
        raise UserError(f"{_find_damage(paths[0], to_resume)} Restore it, or a checkpoint's copy of it.")
    if path != top:
        warn(f"{top} is missing or damaged, so its copy in {path.parent} is used.")
    return read_json(path, format_version=RUN_FORMAT_VERSION)


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in (run / CHECKPOINTS).glob("step-*") if path.name.removeprefix("step-").isdigit()]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def run_folder(folder: Path) -> Path:
    """The run that a checkpoint lies in, whose record is newer than the checkpoint's; else `folder` itself."""
    is_inside = folder.parent.name == CHECKPOINTS and any(
        (folder.parents[1] / name).exists() for name in (RUN_FILE, "adapter_config.json")
    )
    return folder.parents[1] if is_inside else folder


def is_bare(folder: Path) -> bool:
    """Whether `folder` has an adapter but nothing for an optimiser to go on from."""
    has_state = any(folder.glob(f"{CHECKPOINTS}/step-*")) or (folder / STATE_FILE).exists()
    return (folder / "adapter_config.json").exists() and not has_state


def base_of(adapter: Path, *, resuming: bool = False) -> tuple[str | None, str | None]:
    """The model type and the model path that a run or a bare adapter names as its base."""
    if "base" in (run := read_run(adapter, resuming=resuming)):
        model_type, model_path = run["base"].get("model_type"), run["base"].get("model_path")
        require(
            model_type is None or model_type in MODEL_SOURCES,
            f"{adapter / RUN_FILE} names the base {model_type}, which this release does not know.",
        )
        return model_type, model_path
    config = adapter / "adapter_config.json"
    base = read_json(config).get("base_model_name_or_path") if config.exists() else None
    base = base if isinstance(base, str) else None
    return (known, None) if (known := model_type_at(base)) else (None, base)


def trained_in_4bit(run: Mapping[str, Any]) -> bool:
    return bool(run.get("settings", {}).get("load_in_4bit"))


def any_order_block_length(run: Mapping[str, Any], model_path: str | None) -> int | None:
    """The blocks that a model learned any-order attention in; None for a standard model."""
    if "any_order" in run:
        return int(run["any_order"].get("block_length") or D2_BLOCK_LENGTH)
    return D2_BLOCK_LENGTH if is_d2_checkpoint(model_path) and "base" not in run else None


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


def _find_damage(path: Path, to_resume: bool) -> str | None:
    try:
        run = read_json(path)
    except UserError as error:
        return str(error)
    if not _has_shape(version := run.get("format_version"), int):
        return f"{path} is damaged: it has no format version."
    if version != RUN_FORMAT_VERSION:  # a later release's fields are not ours to judge
        return None
    wrong = [name for name, shape in _FIELDS.items() if name in run and not _has_shape(run[name], shape)]
    if to_resume and run.get("command") not in ("pretrain", "export"):
        wrong += sorted(_TO_RESUME - run.keys())
    return f"{path} is damaged: its {wrong[0]} cannot be read." if wrong else None


def _has_shape(value: Any, shape: Any) -> bool:
    if isinstance(shape, dict):
        return isinstance(value, dict) and all(_has_shape(value.get(name), shape[name]) for name in shape)
    if isinstance(shape, list):
        return isinstance(value, list) and all(_has_shape(item, shape[0]) for item in value)
    return isinstance(value, shape) and not (isinstance(value, int) and value < 0)
