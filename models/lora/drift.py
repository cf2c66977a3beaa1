"""What an adapter's update loses when it is merged into weights of few bits."""

import math
from dataclasses import dataclass

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor

SAMPLED_ROWS = 64


@dataclass
class Drift:
    """|stored - exact| / |exact - base|, over the tensors that an adapter changes."""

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
    """Of a loaded adapter's low-rank updates, from evenly spaced rows of each. Infinite if one is not B @ A."""
    drift = Drift()
    for layer in adapter.modules():
        if not isinstance(layer, LoraLayer):
            continue
        if "default" not in layer.lora_A or layer.lora_variant:
            return math.inf
        A, B = (side["default"].get_parameter("weight") for side in (layer.lora_A, layer.lora_B))
        rows = slice(None, None, math.ceil(len(B) / SAMPLED_ROWS))
        base = layer.get_base_layer().get_parameter("weight")[rows]
        exact = torch.addmm(base.float(), B[rows], A, alpha=layer.scaling["default"])
        drift.add(base, exact, exact.to(base.dtype))
    return drift.value
