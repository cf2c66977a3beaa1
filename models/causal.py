"""Load a causal language model with transformers: the teacher of `build-chat`, and the judge of fluency."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

from rainbow_padding.errors import require
from rainbow_padding.models.sources import fetch, read_config


def fetch_causal(source: str, flag: str) -> Path:
    """Return the model's folder, with the weights and the tokenizer."""
    config = read_config(fetch(source, ["*.json"], flag))
    require(
        CLASSES.get(config.get("model_type", "")) in (config.get("architectures") or ()),
        f"{flag} {source} is not a causal language model that transformers has a class for.",
    )
    folder = fetch(source, ["*.json", "*.safetensors", "*.txt", "*.model"], flag)
    require(any(folder.glob("*.safetensors")), f"{flag} {source} has no weights in safetensors files.")
    return folder


def load_causal(folder: Path, device: torch.device) -> Any:
    """Load it in float32 on a CPU, and elsewhere in the dtype that it is stored in."""
    dtype = torch.float32 if device.type == "cpu" else "auto"
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return model.to(device)
