"""The sizes and options of one checkpoint, from its config.json. Importing this file does not import torch."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from rainbow_padding.console import warn
from rainbow_padding.errors import UserError, require
from rainbow_padding.models.families import FAMILIES, Family

_BOOKKEEPING_KEYS = frozenset({
    "_attn_implementation_autoset", "_name_or_path", "architectures", "auto_map", "dtype", "gradient_checkpointing",
    "model_type", "tie_weights_", "torch_dtype", "transformers_version", "use_cache",
})  # fmt: skip
"""Keys of any config.json that leave the logits alone."""
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
_STOCK_KEYS = ("head_dim", "tie_word_embeddings")
_FIXED_FOR_ALL = {"is_causal": False, "partial_rotary_factor": 1, "quantization_config": None}


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's, under the names of config.json. Slow channels turn `factor` times slower, and fast ones are kept."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float


@dataclass(frozen=True)
class Architecture:
    family: Family
    width: int
    layers: int
    heads: int
    kv_heads: int
    mlp_width: int
    rows: int
    context: int
    norm_eps: float
    rope_theta: float
    rope_scaling: RopeScaling | None = None
    head_dim: int | None = None
    """None where the heads share out the width."""
    is_tied: bool = False
    """The head's weight is the embedding."""

    @property
    def head_size(self) -> int:
        return self.head_dim or self.width // self.heads

    @classmethod
    def from_config(cls, config: Mapping[str, Any], path: Path = Path("config.json")) -> "Architecture":
        """Read a published config.json. A key is used, known to be inert, refused, or named as unknown."""
        family = FAMILIES[config["model_type"].lower()]
        theta, scaling = _rope(config, path, may_scale=family.is_stock)
        given = {key: value for key, value in {**config, "rope_theta": theta}.items() if value is not None}
        sizes: dict[str, Any] = {}
        values = {**family.default_config, **given}
        for size, keys in family.config_keys.items():
            key = next((key for key in keys if key in values), None)
            if key is None:
                raise UserError(f"{path} has no {keys[0]}, which a {family.name} model needs.")
            sizes[size] = read_size(key, values[key], cls.__annotations__[size], path)
        if family.is_stock:
            sizes["is_tied"] = values.get("tie_word_embeddings", False)
            require(type(sizes["is_tied"]) is bool, f"{path} must set tie_word_embeddings to true or false.")
            if "head_dim" in values:
                sizes["head_dim"] = read_size("head_dim", values["head_dim"], int, path)
        found = cls(family, rope_scaling=scaling, **sizes)
        require(
            (found.head_dim or found.width / found.heads) % 2 == 0 and found.heads % found.kv_heads == 0,
            f"{path}: a width of {found.width} cannot have {found.heads} heads "
            f"{f'of size {found.head_dim} ' if found.head_dim else ''}and {found.kv_heads} key-value heads.",
        )
        implied = {"head_dim": found.head_size, "layer_types": ["full_attention"] * found.layers}
        fixed = {**_FIXED_FOR_ALL, **implied, **family.fixed_config}
        for key, supported in fixed.items():
            require(
                given.get(key, supported) == supported,
                f"{path} sets {key} to {config.get(key)!r}, but only {supported!r} is supported.",
            )
        used = [key for keys in family.config_keys.values() for key in keys]
        used += _STOCK_KEYS if family.is_stock else ()
        name_unknown_keys(config.keys() - {*used, *fixed, *family.inert_config, *_ROPE_KEYS}, path)
        return found


def read_size(key: str, value: Any, kind: type, path: Path) -> Any:
    """A positive number of a config.json. `kind` is int or float."""
    require(
        type(value) in (int, kind) and 0 < value < math.inf,
        f"{path} sets {key} to {value!r}, which is not a {'whole ' if kind is int else ''}number above 0.",
    )
    return value


def name_unknown_keys(keys: Collection[str], path: Path) -> None:
    """`keys` are those of a config.json that nothing has read."""
    if unknown := sorted(key for key in {*keys} - _BOOKKEEPING_KEYS if not key.endswith("_token_id")):
        warn(f"{path} has keys that are not known, and have no effect here: {', '.join(unknown)}.")


def _rope(config: Mapping[str, Any], path: Path, *, may_scale: bool) -> tuple[Any, RopeScaling | None]:
    """transformers 5 keeps theta and the scaling in `rope_parameters`, which the published code does not read."""
    thetas, scalings = {"rope_theta": config.get("rope_theta")}, {}
    for key in _ROPE_KEYS:
        if rope := config.get(key):
            scalings[key] = _read_scaling(key, rope, path, may_scale)
            thetas[f"{key}.rope_theta"] = rope.get("rope_theta")
    thetas = {key: theta for key, theta in thetas.items() if theta is not None}
    return _agreed(thetas, path), _agreed(scalings, path)


def _read_scaling(key: str, rope: Any, path: Path, may_scale: bool) -> RopeScaling | None:
    is_scaled = may_scale and isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) == "llama3"
    kind, names = ("llama3", [one.name for one in fields(RopeScaling)]) if is_scaled else ("default", [])
    plain = {"rope_type": kind, "type": kind, "partial_rotary_factor": 1}
    require(
        isinstance(rope, dict)
        and all(name in ("rope_theta", *names) or (name, rope[name]) in plain.items() for name in rope),
        f"{path} sets {key} to {rope!r}, but only the default rotary embedding is supported"
        f"{', and that of Llama 3' if may_scale else ''}.",
    )
    if not is_scaled:
        return None
    scaling = RopeScaling(*(read_size(f"{key}.{name}", rope.get(name), float, path) for name in names))
    require(
        scaling.low_freq_factor < scaling.high_freq_factor,
        f"{path}: the low_freq_factor of {key} must be below its high_freq_factor.",
    )
    return scaling


def _agreed(given: Mapping[str, Any], path: Path) -> Any:
    first = next(iter(given.values()), None)
    require(
        all(value == first for value in given.values()),
        f"{path} sets {' and '.join(f'{key} to {value!r}' for key, value in given.items())}. Libraries differ "
        "in which they read: set both to the value that the model was trained with.",
    )
    return first
