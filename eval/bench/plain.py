"""Run LLaDA's forward pass as the published code does: with stock torch operators, and logits for every token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.families import LLADA

Past = list[tuple[Tensor, Tensor]]


class PlainLLaDA:
    """This model shares the weights of `model`, those of any LoRA included, and counts the work that it is given."""

    def __init__(self, model: Denoiser) -> None:
        assert model.spec.architecture and model.spec.family is LLADA
        self.sizes = model.spec.architecture
        self.tokens = model.spec.tokens
        self.modules = dict(model.network.get_submodule("model.transformer").named_modules())
        exponents = torch.arange(0, self.sizes.head_size, 2) / self.sizes.head_size
        angles = torch.outer(torch.arange(self.sizes.context), 1 / self.sizes.rope_theta**exponents)
        self.cos = angles.cos().repeat(1, 2).to(model.device)
        self.sin = angles.sin().repeat(1, 2).to(model.device)
        self._dtype = model.dtype
        self.reset_counts()

    def reset_counts(self) -> None:
        self.passes = 0
        self.tokens_processed = 0

    def __call__(
        self,
        x: Tensor,
        past: Past | None = None,
        start: int = 0,
        *,
        allowed: Tensor | None = None,
        adapter: bool = True,
    ) -> tuple[Tensor, Past]:
        """Return logits [B, T, V] and each layer's keys and values. `x` replaces `past`'s columns from `start`."""
        self.passes += len(x)
        self.tokens_processed += x.numel()
        self._adapter = adapter
        columns = slice(start, start + x.shape[1])
        h = self.modules["wte"](x)
        present = []
        for layer in range(self.sizes.layers):
            block = f"blocks.{layer}."
            y = self._norm(h, block + "attn_norm")
            q = self._rotate(self._heads(y, block + "q_proj"), columns)
            k = self._rotate(self._heads(y, block + "k_proj"), columns)
            v = self._heads(y, block + "v_proj")
            if past:
                past[layer][0][:, :, columns] = k
                past[layer][1][:, :, columns] = v
                k, v = past[layer]
            present.append((k, v))
            mixed = F.scaled_dot_product_attention(q, k, v, None if allowed is None else allowed[:, None])
            h = h + self._linear(mixed.transpose(1, 2).flatten(2), block + "attn_out")
            y = self._norm(h, block + "ff_norm")
            gated = F.silu(self._linear(y, block + "ff_proj")) * self._linear(y, block + "up_proj")
            h = h + self._linear(gated, block + "ff_out")
        return self._linear(self._norm(h, "ln_f"), "ff_out"), present

    def _heads(self, x: Tensor, name: str) -> Tensor:
        heads: Tensor = self._linear(x, name).unflatten(-1, (-1, self.sizes.head_size))
        return heads.transpose(1, 2)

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
        normed: Tensor = x * torch.rsqrt(x.pow(2).mean(dim=-1, keepdim=True) + self.sizes.norm_eps)
        return normed.to(self._dtype) * weight

    def _rotate(self, x: Tensor, columns: slice) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        rotated: Tensor = x * self.cos[columns] + torch.cat([-second, first], dim=-1) * self.sin[columns]
        return rotated.to(self._dtype)
