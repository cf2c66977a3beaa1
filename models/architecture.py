"""Read a model's family, sizes and options from its config.json, or say why it cannot run here."""

import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveInt
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from rainbow_padding.console import warn
from rainbow_padding.errors import UserError, require
from rainbow_padding.models.families import FAMILIES, FAMILY_KEY, MASKED_LM, Family
from rainbow_padding.models.schemas import PositiveNumber, validate

BLOCK_DIFFUSION = {
    "sdar": "SDAR or TraDo",
    "sdar_moe": "SDAR-MoE",
    "llada2_moe": "LLaDA2",
    "fast_dllm_qwen": "Fast-dLLM v2",
    "nemotron_labs_diffusion": "Nemotron-Labs-Diffusion",
    "diffusion_gemma": "DiffusionGemma",
}
"""This maps the `model_type` of each block-diffusion model to its name."""
_BOOKKEEPING_KEYS = frozenset({
    "_attn_implementation_autoset", "_name_or_path", "architectures", "auto_map", "dtype", "gradient_checkpointing",
    "model_type", "tie_weights_", "torch_dtype", "transformers_version", "use_cache",
})  # fmt: skip
"""These keys of any config.json leave the logits alone."""
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
_FIXED_FOR_ALL = {"is_causal": False, "partial_rotary_factor": 1, "quantization_config": None}


class _Rope(BaseModel, extra="forbid"):
    """These keys of `rope_scaling` or `rope_parameters` describe the default rotary embedding."""

    rope_type: Literal["default", "llama3"] = "default"
    type: Literal["default", "llama3"] = "default"
    partial_rotary_factor: float = Field(default=1, ge=1, le=1)
    rope_theta: PositiveNumber | None = None


class RopeScaling(BaseModel, frozen=True):
    """Llama 3 makes the slow channels of its rotary embedding turn `factor` times slower, and keeps the fast ones."""

    factor: PositiveNumber
    low_freq_factor: PositiveNumber
    high_freq_factor: PositiveNumber
    original_max_position_embeddings: PositiveNumber


@dataclass(frozen=True)
class Architecture:
    family: Family
    width: PositiveInt
    layers: PositiveInt
    heads: PositiveInt
    kv_heads: PositiveInt
    mlp_width: PositiveInt
    rows: PositiveInt
    context: PositiveInt
    norm_eps: PositiveNumber
    rope_theta: PositiveNumber
    rope_scaling: RopeScaling | None = None
    head_dim: PositiveInt | None = None
    """Without it, the heads share out the width."""
    is_tied: bool = False
    """The head's weight is the embedding."""

    @property
    def head_size(self) -> int:
        return self.head_dim or self.width // self.heads

    @classmethod
    def from_config(cls, config: Mapping[str, Any], path: Path = Path("config.json")) -> "Architecture":
        """Read a published config.json. A key is used, known to be inert, refused, or named as unknown."""
        family = _named_family(config, path)
        theta, scaling = _read_rope(config, path, may_scale=family.is_stock)
        given = {key: value for key, value in {**config, "rope_theta": theta}.items() if value is not None}
        values = {**family.default_config, **given}
        sizes = {}
        for size, keys in family.config_keys.items():
            if key := next((key for key in keys if key in values), None):
                sizes[size] = validate(cls.__annotations__[size], values[key], path, key)
            elif not hasattr(cls, size):  # it has no default
                raise UserError(f"{path} has no {keys[0]}, which a {family.name} model needs.")
        model = cls(family, rope_scaling=scaling, **sizes)
        require(
            (model.head_dim or model.width / model.heads) % 2 == 0 and model.heads % model.kv_heads == 0,
            f"{path}: a width of {model.width} cannot have {model.heads} heads "
            f"{f'of size {model.head_dim} ' if model.head_dim else ''}and {model.kv_heads} key-value heads.",
        )
        implied = {"head_dim": model.head_size, "layer_types": ["full_attention"] * model.layers}
        fixed = {**_FIXED_FOR_ALL, **implied, **family.fixed_config}
        for key, supported in fixed.items():
            require(
                given.get(key, supported) == supported,
                f"{path} sets {key} to {config.get(key)!r}, but only {supported!r} is supported.",
            )
        used = [key for keys in family.config_keys.values() for key in keys]
        name_unknown_keys(config.keys() - {*used, *fixed, *family.inert_config, *_ROPE_KEYS}, path)
        return model

    def stock_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Translate this model's config.json into that of transformers' own class for its network."""
        family = self.family.in_stock_layout()
        return {
            "model_type": family.stock_type,
            "architectures": [f"{family.stock_type.capitalize()}ForCausalLM"],
            **{keys[0]: getattr(self, size) for size, keys in family.config_keys.items()},
            **{key: config[key] for key in _ROPE_KEYS if config.get(key)},
            **{key: config.get(key) for key in ("bos_token_id", "pad_token_id")},
            **family.fixed_config,
            "head_dim": self.head_size,
            "use_cache": False,
        }


def _named_family(config: Mapping[str, Any], path: Path) -> Family:
    if FAMILY_KEY in config:
        return FAMILIES[validate(Literal[*FAMILIES], config[FAMILY_KEY], path, FAMILY_KEY)].in_stock_layout()
    return FAMILIES.get(str(config.get("model_type")).lower(), MASKED_LM)


def family_of(config: Mapping[str, Any], source: str) -> Family:
    """Go by `model_type`, whatever `architectures` says. `source` is the model's folder or hub id."""
    kind = str(config.get("model_type"))
    refuse_unsupported(config, source)
    family = _named_family(config, Path(source, "config.json"))
    require(
        family is not MASKED_LM or kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        f"{source} holds a {kind} model, by its config.json. Supported are LLaDA, iLLaDA, Dream, dllm's Qwen "
        "models, Hugging Face masked LMs, and a Llama, Qwen2 or Qwen3 after `rainbow convert`.",
    )
    require(
        not family.is_converted or config.get("is_causal") is False,
        f"{source} is a causal {kind} model. Make a diffusion model of it first:\n"
        f"  rainbow convert --model_path {shlex.quote(source)} --output_dir FOLDER",
    )
    require(
        not family.is_converted or config.get("shifted_logits") is True,
        f"The config.json of {source} turns causal attention off, but does not say where a slot's logits are. If the "
        'output before the slot predicts it, as after `rainbow convert`, add "shifted_logits": true. '
        "A Qwen that is not shifted takes the model_type a2d-qwen2 or a2d-qwen3.",
    )
    return family


def refuse_unsupported(config: Mapping[str, Any], source: str) -> None:
    """Refuse diffusion models that would otherwise fail on a missing key, or load and give wrong logits."""
    kind = str(config.get("model_type")).lower()
    name = BLOCK_DIFFUSION.get(kind)
    # Only its name tells one of these from its full-canvas twin.
    path = Path(source)
    cached = [part for part in path.parts if part.startswith("models--")]
    run = path.parent.name if path.name.startswith("checkpoint") else ""
    names = f"{path.name} {cached} {run} {config.get('_name_or_path')}"
    if kind.startswith("a2d-") and "bd3lm" in names.lower():
        name = "one of dllm's bd3lm models, by its name"
    if name:
        raise UserError(
            f"{source} is {name}: a block-diffusion model, in which a block cannot see those after it. Here every "
            "slot sees the whole canvas, so its logits would be wrong. It has no long masked tail to overflow."
        )
    require(
        not (kind in FAMILIES and config.get("num_experts")),
        f"{source} is a mixture of {config.get('num_experts')} experts, as LLaDA-MoE is. "
        "Only dense models are implemented.",
    )


def name_unknown_keys(keys: Collection[str], path: Path) -> None:
    """Warn of the keys of a config.json that nothing has read."""
    if unknown := sorted(key for key in {*keys} - _BOOKKEEPING_KEYS if not key.endswith("_token_id")):
        warn(f"{path} has keys that are not known, and have no effect here: {', '.join(unknown)}.")


def _read_rope(config: Mapping[str, Any], path: Path, *, may_scale: bool) -> tuple[Any, RopeScaling | None]:
    """Return theta and the scaling. transformers 5 keeps both in `rope_parameters`, which published code ignores."""
    thetas = {"rope_theta": config.get("rope_theta")}
    scalings: dict[str, RopeScaling | None] = {}
    for key in filter(config.get, _ROPE_KEYS):
        rope = validate(dict, config[key], path, key)
        scalings[key] = None
        if "llama3" in (rope.get("rope_type"), rope.get("type")):
            require(
                may_scale,
                f"{path} sets {key} to {rope!r}, but only the default rotary embedding is supported.",
            )
            scaling = validate(RopeScaling, rope, path, key)
            scalings[key] = scaling
            require(
                scaling.low_freq_factor < scaling.high_freq_factor,
                f"{path}: the low_freq_factor of {key} must be below its high_freq_factor.",
            )
            rope = {name: value for name, value in rope.items() if name not in RopeScaling.model_fields}
        thetas[f"{key}.rope_theta"] = validate(_Rope, rope, path, key).rope_theta
    thetas = {key: theta for key, theta in thetas.items() if theta is not None}
    return _agreed(thetas, path), _agreed(scalings, path)


def _agreed(given: Mapping[str, Any], path: Path) -> Any:
    """Return the value that all these keys have, or None if there are no keys."""
    first = next(iter(given.values()), None)
    require(
        all(value == first for value in given.values()),
        f"{path} sets {' and '.join(f'{key} to {value!r}' for key, value in given.items())}. Libraries differ "
        "in which they read: set both to the value that the model was trained with.",
    )
    return first
