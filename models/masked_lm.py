"""Use Hugging Face masked LMs as denoisers. They are real weights that a CPU can train."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForMaskedLM, PreTrainedConfig

from rainbow_padding.console import warn
from rainbow_padding.errors import require
from rainbow_padding.files import read_json
from rainbow_padding.models.architecture import name_unknown_keys
from rainbow_padding.models.cache import KVCache
from rainbow_padding.models.denoiser import Denoiser, Places
from rainbow_padding.models.sources import as_user_error, fetch_shards
from rainbow_padding.models.spec import ModelSpec

_IN_BLOCK = re.compile(r".*\.\d+\.(.+)")
"""This finds `attention.query` in `encoder.layer.3.attention.query`."""


class MaskedLM(Denoiser):
    """This denoiser runs a Hugging Face masked LM, such as DistilBERT or ModernBERT."""

    network: Any

    def __init__(self, spec: ModelSpec, network: Any) -> None:
        super().__init__(spec, network)
        paths = {module: path for path, module in network.named_modules()}
        require(
            network.get_output_embeddings() in paths,
            f"{spec.name} has no separate output layer, so it cannot be used as a diffusion model.",
        )
        self.embedding_path = paths[network.get_input_embeddings()]
        self.head_path = paths[network.get_output_embeddings()]
        linear = [path for module, path in paths.items() if isinstance(module, nn.Linear)]
        self.lora_targets = tuple(sorted({match[1] for path in linear if (match := _IN_BLOCK.match(path))}))
        tables = [module for module, path in paths.items() if path.endswith(".position_embeddings")]
        skipped = getattr(tables[0], "padding_idx", None) if tables else None
        self.first_position = 0 if skipped is None else skipped + 1  # RoBERTa and its kin count from there

    def encode(
        self,
        tokens: Tensor,
        positions: Tensor | None,
        visible: Tensor | None,
        cache: KVCache | None,
        places: Places,
    ) -> Tensor:
        require(
            cache is None and (visible is None or visible.ndim == 2),
            f"{self.spec.name} is a masked LM: key-value caches and any-order attention do not work on it.",
        )
        captured = []
        positions = None if positions is None else positions + self.first_position

        def capture(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            # Each architecture reaches its output layer in its own way. Take that layer's input, and leave it
            # nothing to compute.
            captured.append(inputs[0])
            return inputs[0][:, :0]

        with self.network.get_submodule(self.head_path).register_forward_pre_hook(capture):
            self.network(input_ids=tokens, attention_mask=visible, position_ids=positions)
        return captured[0][places]

    def enable_gradient_checkpointing(self) -> None:
        require(
            self.network.supports_gradient_checkpointing,
            f"{self.spec.name} does not support --gradient_checkpointing.",
        )
        # Later releases of transformers 5 have the first name, and warn of the second.
        getattr(self.network, "activation_checkpointing_enable", self.network.gradient_checkpointing_enable)()


def build_masked_lm(spec: ModelSpec) -> MaskedLM:
    with as_user_error(f"transformers cannot read {spec.folder / 'config.json'}"):
        network = AutoModelForMaskedLM.from_config(_config(spec))
    return MaskedLM(spec, network)


def _config(spec: ModelSpec) -> PreTrainedConfig:
    """Read the config with dropout off, which would make a run depend on how its steps are split."""
    config: PreTrainedConfig = AutoConfig.from_pretrained(spec.folder, trust_remote_code=False)
    config.update(
        {name: 0.0 for name, rate in vars(config).items() if "dropout" in name and isinstance(rate, float)}
    )
    return config


def load_masked_lm(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> MaskedLM:
    folder = fetch_shards(spec.source)[0].parent
    config = _config(spec)
    path = spec.folder / "config.json"
    # transformers keeps a key that it does not know as an attribute.
    name_unknown_keys(read_json(path).keys() & vars(config).keys() - vars(type(config)()).keys(), path)
    with as_user_error(f"transformers cannot read the safetensors files in {folder}"):
        network, report = AutoModelForMaskedLM.from_pretrained(
            folder, config=config, dtype=dtype, use_safetensors=True, output_loading_info=True
        )
    require(
        not report["missing_keys"], f"{spec.source} has no weights for {sorted(report['missing_keys'])[:3]}."
    )
    if unused := sorted(report["unexpected_keys"]):
        warn(f"{spec.source} has tensors that a masked LM does not use: {', '.join(unused)}.")
    model = MaskedLM(spec, network.to(device))
    tokens = torch.tensor([[spec.tokens.mask, spec.tokens.eos]], device=device)
    with torch.no_grad():
        logits = model(tokens, tokens >= 0)
        stock_logits = network(input_ids=tokens).logits[0].float()
    require(
        dtype != torch.float32 or torch.allclose(logits, stock_logits, atol=1e-2),
        f"{spec.name} changes its logits after the output layer, which is not supported.",
    )
    return model.requires_grad_(False).eval()
