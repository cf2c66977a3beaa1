"""Say whether two models are the same, by their contents. Resuming and every store of answers ask here.

Paths, file times, file formats and the split into shards play no part. Stored runs and answers hold these values,
so what goes into them must not change.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from rainbow_padding.console import warn
from rainbow_padding.files import digest, read_json
from rainbow_padding.models.record import ADAPTER_CONFIG
from rainbow_padding.models.sources import fetch_shards, read_adapter_weights, read_shard
from rainbow_padding.models.spec import ModelSpec
from rainbow_padding.upgrade import earlier_identities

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
    hashes = {}
    for name, tensor in _tensors(spec):
        stride = math.ceil(tensor.numel() / VALUES_PER_TENSOR)
        hashes[name] = _hash(tensor[::stride] if stride > 1 else tensor)
    return digest([_config(spec.folder / "config.json"), sorted(hashes.items())])


def base_record(spec: ModelSpec) -> dict[str, Any]:
    """Return what run.json says of its base."""
    return {
        "model_type": spec.model_type,
        "model_path": spec.model_path,
        "family": spec.family.name,
        "identity": base_identity(spec),
    }


def is_base_of(run: Mapping[str, Any], spec: ModelSpec) -> bool:
    """Say whether `spec` has the base weights that `run` was trained on. A run that records none takes any."""
    identity = run.get("base", {}).get("identity")
    if identity is None or identity == base_identity(spec):
        return True
    return identity in earlier_identities((tensor for _, tensor in _tensors(spec)), spec.rows)


def check_base(spec: ModelSpec) -> None:
    if spec.adapter and not is_base_of(spec.run, spec):
        warn(f"{spec.adapter} was trained on other base weights than those of {spec.source}.")


def _tensors(spec: ModelSpec) -> Iterator[tuple[str, Tensor]]:
    for path in fetch_shards(spec.source):
        yield from read_shard(path)


def _hash(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.detach().float().cpu().numpy().tobytes()).hexdigest()[:16]


def _config(path: Path) -> list[tuple[str, Any]]:
    config = read_json(path)
    if isinstance(config.get("target_modules"), list):  # PEFT writes them from a set, in any order
        config["target_modules"].sort()
    return sorted((key, value) for key, value in config.items() if key not in _BOOKKEEPING)
