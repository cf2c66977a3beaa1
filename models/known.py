"""Which family a config.json belongs to, and why a model that has none cannot run here."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from rainbow_padding.errors import UserError, require
from rainbow_padding.models.families import CONVERTED_CONFIG, FAMILIES, MASKED_LM, Family

BLOCK_DIFFUSION = {
    "sdar": "SDAR or TraDo",
    "sdar_moe": "SDAR-MoE",
    "llada2_moe": "LLaDA2",
    "fast_dllm_qwen": "Fast-dLLM v2",
    "nemotron_labs_diffusion": "Nemotron-Labs-Diffusion",
    "diffusion_gemma": "DiffusionGemma",
}
"""By `model_type`."""


def family_of(config: Mapping[str, Any], source: str) -> Family:
    """`model_type` decides, whatever `architectures` says. `source` is the model's folder or hub id."""
    kind = str(config.get("model_type"))
    refuse_unsupported(config, source)
    if family := FAMILIES.get(kind.lower()):
        if family.is_converted:
            _require_converted(config, source)
        return family
    require(
        kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        f"{source} holds a {kind} model, by its config.json. Supported are LLaDA, iLLaDA, Dream, dllm's Qwen "
        "models, Hugging Face masked LMs, and a Llama, Qwen2 or Qwen3 after `rainbow convert`.",
    )
    return MASKED_LM


def refuse_unsupported(config: Mapping[str, Any], source: str) -> None:
    """Diffusion models that would otherwise fail on a missing key, or load and give wrong logits."""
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


def is_converted(config: Mapping[str, Any]) -> bool:
    return all(config.get(key) is value for key, value in CONVERTED_CONFIG.items())


def _require_converted(config: Mapping[str, Any], source: str) -> None:
    require(
        config.get("is_causal") is False,
        f"{source} is a causal {config['model_type']} model. Make a diffusion model of it first:\n"
        f"  rainbow convert --model_path {shlex.quote(source)} --output_dir FOLDER",
    )
    require(
        is_converted(config),
        f"The config.json of {source} turns causal attention off, but does not say where a slot's logits are. If the "
        'output before the slot predicts it, as after `rainbow convert`, add "shifted_logits": true. '
        "A Qwen that is not shifted takes the model_type a2d-qwen2 or a2d-qwen3.",
    )
