"""Are these the same weights? The one answer, by content, for resuming and for every store of answers.

Paths, file times, file formats and the split into shards play no part. Stored runs and answers hold these values,
so what goes into them must not change.
"""

import hashlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from rainbow_padding.files import digest, read_json
from rainbow_padding.models.lora.files import read_weights
from rainbow_padding.models.spec import ModelSpec, fetch_weights, open_shard

VALUES_PER_TENSOR = 2**17
"""Of a larger tensor, evenly spaced rows are read: about 75 MB of an 8B model, and all of a miniature."""
_BOOKKEEPING = {
    "_name_or_path", "auto_map", "dtype", "torch_dtype", "transformers_version", "use_cache",
    "auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision",
}  # fmt: skip


def model_identity(spec: ModelSpec) -> str:
    """Of all that decides a model's answers: the base, the tokenizer, and the adapter's config and every weight."""
    vocabulary = sorted(spec.tokenizer.get_vocab().items())
    parts: list[object] = [base_identity(spec), vocabulary, spec.tokenizer.chat_template]
    if spec.adapter:
        weights = {name: _hash(tensor) for name, tensor in sorted(read_weights(spec.adapter).items())}
        parts += _config(spec.adapter / "adapter_config.json"), weights
    if overrides := spec.tokenizer_source.overrides:
        parts.append({name: hashlib.sha256(overrides[name]).hexdigest() for name in sorted(overrides)})
    if spec.tokens.more_stops:
        parts.append(spec.tokens.more_stops)
    return digest(parts)


def base_identity(spec: ModelSpec) -> str:
    """Of config.json and a sample of every tensor. A hub model's weights are fetched, but none is loaded."""
    samples = {}
    for path in fetch_weights(spec):
        with open_shard(path) as shard:
            for name in shard.keys():  # noqa: SIM118 (a shard is not iterable)
                stored = shard.get_tensor(name)  # mapped from the file, so only the sample is read
                stride = math.ceil(stored.numel() / VALUES_PER_TENSOR)
                samples[name] = _hash(stored[::stride] if stride > 1 else stored)
    return digest([_config(spec.folder / "config.json"), sorted(samples.items())])


def describe_base(spec: ModelSpec, embedding: Tensor) -> dict[str, Any]:
    """What run.json says of its base."""
    return {
        "model_type": spec.model_type,
        "model_path": spec.model_path,
        "family": spec.family.name,
        "fingerprint": _hash(embedding[:256].bfloat16()),
        "identity": base_identity(spec),
    }


def is_same_base(recorded: Mapping[str, Any], base: Mapping[str, Any]) -> bool:
    """Both are from `describe_base`. A run of release 0.1.0 has only the fingerprint of 256 embedding rows."""
    key = "identity" if "identity" in recorded else "fingerprint"
    return bool(recorded.get(key, base[key]) == base[key])


def _hash(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.detach().float().cpu().numpy().tobytes()).hexdigest()[:16]


def _config(path: Path) -> list[tuple[str, Any]]:
    """PEFT writes `target_modules` from a set, in any order."""
    config = read_json(path)
    if isinstance(config.get("target_modules"), list):
        config["target_modules"].sort()
    return sorted((key, value) for key, value in config.items() if key not in _BOOKKEEPING)
