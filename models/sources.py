"""Find a model's files in a folder or on the Hugging Face hub, and open its tensors."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from huggingface_hub import hf_hub_download, model_info, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from huggingface_hub.utils import filter_repo_objects, httpx  # type: ignore[attr-defined]
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from rainbow_padding.errors import UserError, in_brief, is_out_of_memory, require
from rainbow_padding.files import read_json
from rainbow_padding.models.record import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from rainbow_padding.models.schemas import ShardIndex, validate

SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model")
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
HUB_ERRORS = (OSError, ValueError, httpx.HTTPError, RuntimeError)  # hf_xet raises the last
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def fetch(source: str, patterns: Sequence[str], flag: str) -> Path:
    """Return the folder that holds `source`'s files. Of a hub id, only those matching `patterns` are fetched."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    require(not folder.exists(), f"{flag} {source} is a file. Give the folder that holds it.")
    require(_HUB_ID.fullmatch(source), f"{flag} {source}: there is no such folder.")
    try:
        return _download(source, list(patterns))
    except HUB_ERRORS as error:
        raise UserError(
            f"{flag} {source} is not a folder here, and the Hugging Face hub did not supply it "
            f"({in_brief(error)})\nCheck the name, the network and `hf auth login`. If the hub is busy, run again: "
            f"finished files are kept. Or download it elsewhere and give its folder as {flag}."
        ) from None


def _download(hub_id: str, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(hub_id, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except LocalEntryNotFoundError as error:
        if not isinstance(error.__cause__, HfHubHTTPError):
            raise
    # Some mirrors of the hub serve a model's files, but not the tree that a snapshot is made from.
    names = [file.rfilename for file in model_info(hub_id).siblings or []]
    wanted = filter_repo_objects(names, allow_patterns=patterns, ignore_patterns=["*/*"])
    paths = [hf_hub_download(hub_id, name) for name in wanted]
    require(paths, f"{hub_id} has none of the files {', '.join(patterns)}.")
    return Path(paths[0]).parent


@contextmanager
def as_user_error(message: str) -> Iterator[None]:
    """Quote a library's error after `message`. Each architecture and LoRA variant refuses files in its own way."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UserError(f"{message}: {in_brief(error)}") from None


def read_config(folder: Path) -> dict[str, Any]:
    is_adapter = (folder / ADAPTER_CONFIG).exists()
    fix = "It is an adapter: give it as --lora_path." if is_adapter else "Give a model folder."
    require((folder / "config.json").exists(), f"{folder} has no config.json. {fix}")
    return read_json(folder / "config.json")


def fetch_shards(source: str) -> list[Path]:
    """Return a model's safetensors files, which are downloaded if need be."""
    folder = fetch(source, ["*.json", "*.safetensors"], "--model_path")
    names = [SINGLE_FILE]
    if (index := folder / INDEX_FILE).exists():
        names = sorted(set(validate(ShardIndex, read_json(index), index).weight_map.values()))
        require(
            SINGLE_FILE in names or not (folder / SINGLE_FILE).exists(),
            f"{folder} has both {SINGLE_FILE} and the shards of {INDEX_FILE}. Move away the older of the two.",
        )
    for name in names:
        require((folder / name).exists(), f"{folder} has no {name}. Download the model's safetensors files.")
    return [folder / name for name in names]


def read_shard(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor with its name. They are mapped from the file, so only the values that are used are read."""
    try:
        with safe_open(path, framework="pt") as shard:
            yield from ((name, shard.get_tensor(name)) for name in shard.keys())  # noqa: SIM118 (not a dict)
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Download it again.") from None


def read_adapter_weights(folder: Path) -> dict[str, Tensor]:
    """Return an adapter's tensors under the keys that they are stored with."""
    path = folder / ADAPTER_WEIGHTS
    pickled = folder / "adapter_model.bin"
    require(path.exists() or pickled.exists(), f"{folder} has no {ADAPTER_WEIGHTS}.")
    try:
        weights = load_file(path) if path.exists() else torch.load(pickled, "cpu", weights_only=True)
    except (SafetensorError, UnpicklingError, RuntimeError, EOFError, OSError):
        weights = None
    if not (isinstance(weights, dict) and all(isinstance(value, Tensor) for value in weights.values())):
        raise UserError(f"{path if path.exists() else pickled} is damaged, or holds more than tensors.")
    return weights
