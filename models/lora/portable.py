"""Write an adapter that the old PEFT of the published model code reads as the current one does."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from peft import LoraConfig
from safetensors.torch import save_file
from torch import tensor

from rainbow_padding.files import write_json
from rainbow_padding.models.identity import BASE_NOTE, noted_base
from rainbow_padding.models.loading import read_shards, skeleton
from rainbow_padding.models.lora.files import KEY_PREFIX, base_tensors, read_adapter
from rainbow_padding.models.lora.parent import LowRank
from rainbow_padding.models.record import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from rainbow_padding.models.spec import ModelSpec


def write_portable(spec: ModelSpec, folder: Path) -> None:
    """Old PEFT drops trained token rows, so K of them become LoRA of rank K: B picks a row, and A has its change.

    A tied embedding keeps its rows, since merging would add LoRA on it and on its head to one weight twice.
    """
    assert spec.adapter
    model = skeleton(spec)
    config: Any
    config, weights = read_adapter(model, spec.adapter)
    if config.trainable_token_indices and not model.is_tied:
        spec.check_base()
        base = {name: weight for _, name, weight in read_shards(model, "Reading")} | base_tensors(weights)
        for path, ids in config.trainable_token_indices.items():
            trained = weights.pop(f"{KEY_PREFIX}{path}.token_adapter.trainable_tokens_delta").float()
            picks = F.one_hot(tensor(ids), spec.rows).T.float()
            factors = LowRank(trained - base[f"{path}.weight"][ids], picks).stored(model, path)
            weights |= {KEY_PREFIX + key: factor for key, factor in factors.items()}
            alpha = len(ids) ** 0.5 if config.use_rslora else len(ids)
            config.rank_pattern = {path: len(ids), **(config.rank_pattern or {})}
            config.alpha_pattern = {path: alpha, **(config.alpha_pattern or {})}
        weights = {key.replace(".token_adapter", ""): weight for key, weight in weights.items()}
        targets = {key.partition(".lora_")[0].removeprefix(KEY_PREFIX) for key in weights if ".lora_" in key}
        config = replace(config, target_modules=targets, exclude_modules=None, trainable_token_indices=None)
    # Old PEFT complains of options that it does not know, even at their defaults.
    defaults = LoraConfig().to_dict()
    options = {key: value for key, value in config.to_dict().items() if value != defaults[key]}
    options = {key: sorted(value) if isinstance(value, set) else value for key, value in options.items()}
    always = {"peft_type": "LORA", "r": config.r, "lora_alpha": config.lora_alpha, "inference_mode": True}
    write_json(folder / ADAPTER_CONFIG, options | always | {"base_model_name_or_path": spec.shared_source})
    tensors = {key: weight.contiguous() for key, weight in weights.items()}
    recorded = noted_base(spec.adapter) or spec.run.get("base", {}).get("weights", "").split()
    digests = spec.weight_digests if spec.has_other_base else recorded
    save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={BASE_NOTE: " ".join(digests)})
