"""What decides a stored answer. Fields at their defaults are left out, so that a new one changes no key."""

from dataclasses import fields
from typing import Any

import torch

from rainbow_padding.data.padding import Padding
from rainbow_padding.extensions import code_digests, naming_code
from rainbow_padding.models.identity import model_identity
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import ModelSpec

_LEFT_OUT = {
    "model_type", "model_path", "lora_path", "tokenizer_path", "chat_template", "stop_tokens",
    "dtype", "device", "compile", "batch_size", "fast",
}  # fmt: skip
"""Flags that change no answer beyond rounding, or that count by what they resolve to."""


def model_key(spec: ModelSpec, padding: Padding, settings: ModelSettings, dtype: torch.dtype) -> list[object]:
    """The weights, by content, and how they are run."""
    return [model_identity(spec), str(dtype), *map(settings_key, (spec.tokens, padding, settings))]


def settings_key(settings: Any) -> list[tuple[str, Any]]:
    flags = {name: value for name, value in non_default_fields(settings).items() if name not in _LEFT_OUT}
    if "alg" in naming_code(flags):  # a user's order counts by its file's contents
        flags["alg"] = code_digests(flags)
    return sorted(flags.items())


def non_default_fields(value: Any) -> dict[str, Any]:
    return {
        one.name: getattr(value, one.name) for one in fields(value) if getattr(value, one.name) != one.default
    }
