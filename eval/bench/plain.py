"""LLaDA's forward pass as the published code runs it: stock torch operators, and logits for every token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.families import LLADA

Past = list[tuple[Tensor, Tensor]]


class PlainLLaDA:
    """Shares the weights of `model`, those of any LoRA included, and counts the work that it is given."""

    def __init__(self, model: Denoiser) -> None:
        assert model.spec.architecture and model.spec.family is LLADA
        self.sizes, self.tokens = model.spec.architecture, model.spec.tokens
        self.modules = dict(model.network.get_submodule("model.transformer").named_modules())
        exponents = torch.arange(0, self.sizes.head_size, 2) / self.sizes.head_size
        angles = torch.outer(torch.arange(self.sizes.context), 1 / self.sizes.rope_theta**exponents)
        self.cos, self.sin = (table.repeat(1, 2).to(model.device) for table in (angles.cos(), angles.sin()))
        self.passes = self.tokens_processed = 0
        self._adapter, self._dtype = True, model.dtype

    def __call__(
        self,
        x: Tensor,
        past: Past | None = None,
        start: int = 0,
        *,
        allowed: Tensor | None = None,
        adapter: bool = True,
    ) -> tuple[Tensor, Past]:
        """Logits [B, T, V] and each layer's keys and values. With `past`, `x` replaces its columns from `start`."""
        self.passes, self.tokens_processed = self.passes + len(x), self.tokens_processed + x.numel()
        self._adapter, columns = adapter, slice(start, start + x.shape[1])
        h, present, heads = self.modules["wte"](x), [], (-1, self.sizes.head_size)
        for layer in range(self.sizes.layers):
            block = f"blocks.{layer}."
            y = self._norm(h, block + "attn_norm")
            q, k, v = (
                self._linear(y, f"{block}{n}_proj").unflatten(-1, heads).transpose(1, 2) for n in "qkv"
            )
            q, k = self._rotate(q, columns), self._rotate(k, columns)
            if past:
                past[layer][0][:, :, columns], past[layer][1][:, :, columns] = k, v
                k, v = past[layer]
            present.append((k, v))
            mixed = F.scaled_dot_product_attention(q, k, v, None if allowed is None else allowed[:, None])
            h = h + self._linear(mixed.transpose(1, 2).flatten(2), block + "attn_out")
            y = self._norm(h, block + "ff_norm")
            gated = F.silu(self._linear(y, block + "ff_proj")) * self._linear(y, block + "up_proj")
            h = h + self._linear(gated, block + "ff_out")
        return self._linear(self._norm(h, "ln_f"), "ff_out"), present

    def _linear(self, x: Tensor, name: str) -> Tensor:
        layer: Any = self.modules[name]
        y = F.linear(x, layer.weight)
        if self._adapter and f"{name}.lora_A" in self.modules:
            with torch.autocast(x.device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
                y = y + layer.lora_B["default"](layer.lora_A["default"](x)) * layer.scaling["default"]
        return y

    def _norm(self, x: Tensor, name: str) -> Tensor:
        weight: Tensor = self.modules[name].weight
        x = x.float()
        return (x * torch.rsqrt(x.pow(2).mean(dim=-1, keepdim=True) + self.sizes.norm_eps)).to(
            self._dtype
        ) * weight

    def _rotate(self, x: Tensor, columns: slice) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return (x * self.cos[columns] + torch.cat([-second, first], dim=-1) * self.sin[columns]).to(
            self._dtype
        )
