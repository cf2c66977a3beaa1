"""Read a PEFT adapter's two files, under the base's published module names."""

import re
import warnings
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from peft import LoraConfig
from peft.utils.other import get_pattern_key
from torch import Tensor

from rainbow_padding.console import warn
from rainbow_padding.errors import require
from rainbow_padding.files import read_json
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.record import ADAPTER_CONFIG
from rainbow_padding.models.schemas import AdapterConfig, validate
from rainbow_padding.models.sources import as_user_error, read_adapter_weights

KEY_PREFIX = "base_model.model."

_PLAIN_OPTIONS = {
    "auto_mapping", "base_model_name_or_path", "inference_mode", "peft_type", "peft_version", "revision", "task_type",
    "eva_config", "fan_in_fan_out", "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config",
    "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
    "bias", "modules_to_save", "trainable_token_indices",
}  # fmt: skip
"""With these options alone, an adapter adds B @ A to linear layers and replaces whole tensors or rows."""
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
_UNREPEATABLE_INITS = ("pissa_niter", "loftq", "corda", "astra", "lora_ga")
"""These change the base's weights by random draws, data or quantisation, and the adapter lacks the change."""
_NEED_TRANSFORMERS = ("alora_invocation_tokens", "layer_replication", "megatron_config")
"""PEFT applies these only around transformers' own causal models."""

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_OUTER_MODELS = re.compile(r"^((base_)?model\.)+")
_ADAPTER_NAME = re.compile(
    r"(\.lora_[AB])\.\w+(?=\.(?:weight|bias)$)|\.modules_to_save\.\w+(?=\.)"
    r"|(\.(?:lora_embedding_[AB]|lora_magnitude_vector|trainable_tokens_delta))\.[\w.]+$"
)
"""`save_pretrained` leaves the adapter's name out of the keys, and a saved `state_dict()` does not."""


def read_adapter(model: Denoiser, folder: Path) -> tuple[LoraConfig, dict[str, Tensor]]:
    """Read an adapter as if it had been made on `model` itself, whatever wrapped the network in training."""
    config = read_config(folder)
    paths = {
        _OUTER_MODELS.sub("", path): path
        for path, _ in model.network.named_modules()
        if path not in ("", "model")
    }
    publish = partial(_published_name, paths)
    weights = {}
    targets = {}
    for key, tensor in read_adapter_weights(folder).items():
        if ".original_module." in key:  # what `modules_to_save` replaces
            continue
        stored = _ADAPTER_NAME.sub(r"\1\2", key).removeprefix(KEY_PREFIX)
        published = publish(stored)
        require(
            KEY_PREFIX + published not in weights,
            f"The adapter {folder} holds {published} twice, once as {key}.",
        )
        weights[KEY_PREFIX + published] = tensor
        if ".lora_" in published:
            targets[published.partition(".lora_")[0]] = stored.partition(".lora_")[0]

    if any(published != stored for published, stored in targets.items()):
        # The config's patterns describe the wrapped paths, so they are worked out on those.
        config.rank_pattern = _by_path(config.rank_pattern, targets)
        config.alpha_pattern = _by_path(config.alpha_pattern, targets)
        config.target_modules = {*targets}  # type: ignore[assignment]
        config.exclude_modules = None
        config.layers_to_transform = None
        config.layers_pattern = None
    if config.modules_to_save:
        config.modules_to_save = [*map(publish, config.modules_to_save)]
    if rows := config.trainable_token_indices:
        rows = rows if isinstance(rows, dict) else {model.embedding_path: rows}
        config.trainable_token_indices = {publish(path): ids for path, ids in rows.items()}
    return config, weights


def read_config(folder: Path) -> LoraConfig:
    """Read adapter_config.json. Each key is passed to PEFT, refused, or named as unknown."""
    path = folder / ADAPTER_CONFIG
    stored = read_json(path)
    known = {field.name for field in fields(LoraConfig)}
    kind = stored.get("peft_type")
    require(kind == "LORA", f"{path} describes a {kind} adapter, and only LoRA is supported.")
    if unknown := sorted(stored.keys() - known):
        warn(f"{path} has keys that this PEFT does not know, and that have no effect: {', '.join(unknown)}.")
    for key in _NEED_TRANSFORMERS:
        require(not stored.get(key), f"{path} sets {key}, which is not supported.")
    init = str(stored.get("init_lora_weights"))
    require(
        not init.startswith(_UNREPEATABLE_INITS),
        f"{path} sets init_lora_weights to {init}, which changed the base's weights in a way that cannot be "
        "repeated. Merge it into that changed base with PEFT, and give the result as --model_path.",
    )
    validate(AdapterConfig, stored, path)
    # PEFT warns of settings that only a fresh adapter reads.
    with as_user_error(f"PEFT cannot read {path}"), warnings.catch_warnings(action="ignore"):
        config = LoraConfig(**{key: stored[key] for key in stored.keys() & known})
    config.task_type = None  # PEFT's task wrappers expect an autoregressive model
    config.inference_mode = False
    return config


def variants(config: LoraConfig) -> list[str]:
    """List the options that make an adapter other than plain LoRA, such as DoRA and PiSSA."""
    options = [field.name for field in fields(config) if getattr(config, field.name)]
    plain = _PLAIN_OPTIONS | ({"init_lora_weights"} if config.init_lora_weights in _PLAIN_INITS else set())
    return [name for name in options if name not in plain]


def require_plain(folder: Path, purpose: str) -> None:
    options = variants(read_config(folder))
    require(
        not options,
        f"Only plain LoRA can be {purpose}, and {folder / ADAPTER_CONFIG} sets {', '.join(options)}. "
        "Merge it into its base with PEFT, and give the result as --model_path.",
    )


def base_tensors(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return an adapter's tensors that replace the base's, such as trained biases, under the base's names."""
    names = {key: key.removeprefix(KEY_PREFIX) for key in weights}
    return {
        name.replace(".token_adapter", "").replace(".base_layer", ""): weights[key]
        for key, name in names.items()
        if ".lora_" not in name and not name.endswith(".trainable_tokens_delta")
    }


def _published_name(paths: dict[str, str], name: str) -> str:
    """Undo a trainer's wrappers, which add names to a path, and the tuning of a bare encoder, which drops one.

    `paths` maps each module's bare path to its published one. A name that leads to no module is left as it is.
    """
    first, dot, rest = _OUTER_MODELS.sub("", _WRAPPERS.sub("", name)).partition(".")
    return paths[first] + dot + rest if first in paths else name


def _by_path(pattern: dict[str, Any] | None, targets: dict[str, str]) -> dict[str, Any]:
    pattern = pattern or {}
    keys = {published: get_pattern_key([*pattern], stored) for published, stored in targets.items()}
    return {published: pattern[key] for published, key in keys.items() if key in pattern}
