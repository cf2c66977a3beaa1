"""Say whether two models are the same, by their contents. Resuming and every store of answers ask here.

Paths, file times, file formats and the split into shards play no part. Stored runs and answers hold these values,
so what goes into them must not change.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rainbow_padding.files import digest, read_json
from rainbow_padding.models.record import ADAPTER_CONFIG, ADAPTER_WEIGHTS, base_of, read_run
from rainbow_padding.models.settings import MODEL_SOURCES
from rainbow_padding.models.sources import fetch_shards, read_adapter_weights, read_shard
from rainbow_padding.upgrade import earlier_identities

if TYPE_CHECKING:
    from rainbow_padding.models.spec import ModelSpec

BASE_NOTE = "base_weights"
"""This is the only key of an adapter file's metadata. safetensors would write several in a random order."""
VALUES_PER_TENSOR = 2**17
"""A larger tensor is sampled in evenly spaced rows: about 75 MB of an 8B model, and all of a miniature."""
_BOOKKEEPING = {
    "_name_or_path", "auto_map", "dtype", "torch_dtype", "transformers_version", "use_cache",
    "auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision",
}  # fmt: skip


def model_identity(spec: ModelSpec) -> str:
    """Digest all that decides a model's answers: the base, the tokenizer, and the adapter's config and weights."""
    vocabulary = sorted(spec.tokenizer.get_vocab().items())
    parts: list[object] = [base_identity(spec), vocabulary, spec.tokenizer.chat_template]
    if spec.adapter:
        weights = {name: _hash(tensor) for name, tensor in sorted(read_adapter_weights(spec.adapter).items())}
        parts += _config(spec.adapter / ADAPTER_CONFIG), weights
    if overrides := spec.tokenizer_source.overrides:
        parts.append({name: hashlib.sha256(overrides[name]).hexdigest() for name in sorted(overrides)})
    if spec.tokens.more_stops:
        parts.append(spec.tokens.more_stops)
    return digest(parts)


def base_identity(spec: ModelSpec) -> str:
    """Digest config.json and a sample of every tensor. A hub model's weights are fetched, but none is loaded."""
    return digest([_config(spec.folder / "config.json"), _sample_hashes(spec.source, torch.float32)])


def base_record(spec: ModelSpec) -> dict[str, Any]:
    """Return what run.json says of its base."""
    return {
        "model_type": spec.model_type,
        "model_path": spec.model_path,
        "family": spec.family.name,
        "identity": base_identity(spec),
        "weights": " ".join(spec.weight_digests),
    }


def is_base_of(run: Mapping[str, Any], spec: ModelSpec) -> bool:
    """Say whether `spec` has the base weights that `run` was trained on. A run that records none takes any."""
    identity = run.get("base", {}).get("identity")
    if identity is None or identity == base_identity(spec):
        return True
    return identity in earlier_identities((tensor for _, tensor in _tensors(spec.source)), spec.rows)


def is_other_base(adapter: Path, spec: ModelSpec) -> bool:
    """Say whether the adapter is known to have been trained on other weights. A copy in any dtype is the same."""
    run = read_run(adapter)
    model_type, model_path = base_of(adapter)
    source = model_path or MODEL_SOURCES.get(str(model_type), "")
    if model_type and spec.model_type and model_type != spec.model_type:
        return True
    if "base" in run:
        if is_base_of(run, spec):
            return False
        trained_on = run["base"].get("weights", "").split()
    elif noted := noted_base(adapter):
        trained_on = noted
    elif not source or source == spec.source:
        return False
    elif any(Path(source).glob("model*.safetensors")):
        trained_on = weight_digests(source)
    else:  # only its base's name is known, and an export of that base has other weights
        exported_from: str | None = read_run(spec.folder).get("export", {}).get("base")
        return exported_from == (model_type or Path(source).name)
    return {*trained_on}.isdisjoint(spec.weight_digests)


def noted_base(adapter: Path) -> list[str]:
    """Return the digests of the base that an adapter's weights file notes, for when run.json is not beside it."""
    with suppress(SafetensorError, OSError), safe_open(adapter / ADAPTER_WEIGHTS, "pt") as file:
        return str((file.metadata() or {}).get(BASE_NOTE, "")).split()
    return []  # a pickle notes nothing, and loading names a damaged file


def weight_digests(source: str) -> list[str]:
    """Digest the weights alone, as each dtype would hold them."""
    return [digest(_sample_hashes(source, dtype)) for dtype in (torch.float32, torch.bfloat16, torch.float16)]


def _sample_hashes(source: str, dtype: torch.dtype) -> list[tuple[str, str]]:
    hashes = {}
    for name, tensor in _tensors(source):
        stride = math.ceil(tensor.numel() / VALUES_PER_TENSOR)
        hashes[name] = _hash((tensor[::stride] if stride > 1 else tensor).to(dtype))
    return sorted(hashes.items())


def _tensors(source: str) -> Iterator[tuple[str, Tensor]]:
    for path in fetch_shards(source):
        yield from read_shard(path)


def _hash(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.detach().float().cpu().numpy().tobytes()).hexdigest()[:16]


def _config(path: Path) -> list[tuple[str, Any]]:
    config = read_json(path)
    if isinstance(config.get("target_modules"), list):  # PEFT writes them from a set, in any order
        config["target_modules"].sort()
    return sorted((key, value) for key, value in config.items() if key not in _BOOKKEEPING)
