"""Put PEFT adapters into a model, and measure what merging them would lose."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from peft.import_utils import is_bnb_4bit_available, is_bnb_available
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora import LoraLayer
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor

from rainbow_padding.console import counted
from rainbow_padding.errors import require
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.four_bit import hidden_package
from rainbow_padding.models.lora.files import KEY_PREFIX, read_adapter, variants
from rainbow_padding.models.sources import as_user_error

SAMPLED_ROWS = 64
MERGEABLE_DRIFT = 0.05
"""An update of about 3% of the weights has this drift in bfloat16. A smaller one stays apart from them."""


class _AccumulatingLinear(LoraLinear):
    """On a CPU, the product with B is scaled and added as it is computed. PEFT passes over the output twice more."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not x.is_cpu or self.disable_adapters or self.merged or self.active_adapters != ["default"]:
            return super().forward(x, *args, **kwargs)
        rows = x.flatten(0, -2)  # so that the output is no view, which autograd would copy
        base = self.base_layer(rows)
        low = self.lora_A["default"](self.lora_dropout["default"](rows))
        B: Any = self.lora_B["default"].weight
        add = base.addmm_ if base.dtype == B.dtype else base.addmm  # autocast passes over in-place operations
        out: Tensor = add(low, B.T, alpha=self.scaling["default"])
        return out.view(*x.shape[:-1], len(B))


def load_adapter(model: Denoiser, folder: Path) -> PeftModel:
    """Put a saved adapter into `model`. PEFT would skip weights that do not fit; here they are an error."""
    config, weights = read_adapter(model, folder)
    misfit = f"The adapter {folder} does not fit {model.spec.name}"
    fix = "Choose its base with --model_type or --model_path."
    adapter = inject(model, config, f"{misfit}. {fix} PEFT says")
    needed = adapter_state(adapter)
    known = adapter.state_dict() | needed  # some adapters carry a copy of the base's embedding
    for key, tensor in weights.items():
        name = key.removeprefix(KEY_PREFIX)
        require(key in known, f"{misfit}, which has no place for {name}. {fix}")
        shape = list(known[key].shape)
        is_resized = model.spec.rows in shape and model.spec.rows not in tensor.shape
        resized = " If its vocabulary was resized, merge it with PEFT and give that as --model_path."
        require(
            shape == list(tensor.shape),
            f"{misfit}: {name} is {list(tensor.shape)}, not {shape}. {fix}{resized if is_resized else ''}",
        )
    missing = sorted(key.removeprefix(KEY_PREFIX) for key in needed.keys() - weights.keys())
    require(
        not missing, f"{misfit}: it lacks {counted(len(missing), 'tensor')}, such as {missing[:1]}. {fix}"
    )
    if model.device.type != "meta":
        set_peft_model_state_dict(adapter, weights)
    return adapter


def inject(model: Denoiser, config: LoraConfig, misfit: str = "PEFT cannot add this adapter") -> PeftModel:
    """Add fresh adapter weights to `model` in place, in float32. The result is a handle on them."""
    if model.device.type == "meta" and str(config.init_lora_weights).lower() in ("pissa", "olora"):
        config.init_lora_weights = True  # they decompose the base's weights, and there are none
    with warnings.catch_warnings(), _without_bitsandbytes(), as_user_error(misfit):
        warnings.filterwarnings("ignore", message=".*(tie_word_embeddings|lora_bias=True).*")
        adapter = PeftModel(model.network, config)
    for name, weight in adapter.named_parameters():
        if weight.requires_grad or ".modules_to_save." in name:
            weight.data = weight.data.float()
    for layer in adapter.modules():
        if isinstance(layer, LoraLayer):
            # PEFT would copy each input to float32, and autocast would copy it back.
            layer.cast_input_dtype_enabled = False
        if type(layer) is LoraLinear and not (layer.lora_variant or config.lora_bias):
            layer.__class__ = _AccumulatingLinear
    return adapter


def is_mergeable(model: Denoiser, adapter: PeftModel) -> bool:
    """Say whether merging keeps the logits. It would change a tied weight too, and round a small update away."""
    parameters = [weight for _, weight in model.network.named_parameters(remove_duplicate=False)]
    merged = [layer.get_base_layer().weight for layer in adapter.modules() if isinstance(layer, LoraLayer)]
    is_tied = any(sum(weight is other for other in parameters) > 1 for weight in merged)
    config: Any = adapter.peft_config["default"]
    # The drift of a stack is that of its large parent, and says nothing of a small update on top.
    is_precise = model.dtype == torch.float32 or (
        model.spec.run.get("start") != "parent" and drift_if_merged(adapter) <= MERGEABLE_DRIFT
    )
    return is_precise and not is_tied and {*variants(config)} <= {"use_dora", "init_lora_weights"}


@dataclass
class Drift:
    """The drift is |stored - exact| / |exact - base|, over the tensors that an adapter changes."""

    squared_update: float = 0.0
    squared_error: float = 0.0

    @property
    def value(self) -> float:
        return math.sqrt(self.squared_error / self.squared_update) if self.squared_update else 0.0

    def add(self, base: Tensor, exact: Tensor, stored: Tensor) -> None:
        self.squared_update += float(torch.dist(exact, base.float())) ** 2
        self.squared_error += float(torch.dist(exact, stored.float())) ** 2


@torch.no_grad()
def drift_if_merged(adapter: PeftModel) -> float:
    """Estimate a loaded adapter's drift from evenly spaced rows. It is infinite if an update is not B @ A."""
    drift = Drift()
    for layer in adapter.modules():
        if not isinstance(layer, LoraLayer):
            continue
        if layer.lora_variant:
            return math.inf
        A, B = factors(layer)
        rows = slice(None, None, math.ceil(len(B) / SAMPLED_ROWS))
        base = layer.get_base_layer().get_parameter("weight")[rows]
        exact = torch.addmm(base.float(), B[rows], A, alpha=layer.scaling["default"])
        drift.add(base, exact, exact.to(base.dtype))
    return drift.value


def factors(layer: Any) -> tuple[Tensor, Tensor]:
    """Return a LoRA layer's A and B, such that B @ A has its weight's shape. PEFT transposes an embedding's."""
    if "default" in layer.lora_embedding_A:
        return layer.lora_embedding_B["default"].detach().T, layer.lora_embedding_A["default"].detach().T
    return layer.lora_A["default"].weight.detach(), layer.lora_B["default"].weight.detach()


def merge_token_rows(model: Denoiser) -> None:
    """Write trained rows into the embedding and the head. Until then, PEFT copies both in every pass."""
    for module in model.network.modules():
        if isinstance(module, TrainableTokensWrapper):
            module.token_adapter.merge()


def adapter_state(adapter: PeftModel) -> dict[str, Tensor]:
    """Return the adapter's tensors under the keys of its file."""
    state: dict[str, Tensor] = get_peft_model_state_dict(adapter, save_embedding_layers=False)
    return state


@contextmanager
def _without_bitsandbytes() -> Iterator[None]:
    """Hide bitsandbytes from PEFT, which would spend seconds importing it to look for layers that are not used."""
    checks = (is_bnb_available, is_bnb_4bit_available)
    try:
        with hidden_package("bitsandbytes"):
            for check in checks:
                check.cache_clear()
            yield
    finally:
        for check in checks:
            check.cache_clear()
