"""LLaDA's forward pass as the published code runs it: stock torch operators, and logits for every token."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rainbow_padding.models.denoiser import Denoiser

Past = list[tuple[Tensor, Tensor]]


class PlainLLaDA:
    """Shares the weights of `model`, and counts the work that it is given."""

    def __init__(self, model: Denoiser) -> None:
        assert model.spec.architecture and model.spec.family == "llada"
        self.sizes, self.tokens = model.spec.architecture, model.spec.tokens
        self.weights = {
            name.removeprefix("model.transformer.").removesuffix(".weight"): weight
            for name, weight in model.network.named_parameters()
        }
        exponents = torch.arange(0, self.sizes.head_size, 2) / self.sizes.head_size
        angles = torch.outer(torch.arange(self.sizes.context), 1 / self.sizes.rope_theta**exponents).repeat(
            1, 2
        )
        self.cos, self.sin = angles.cos().to(model.device), angles.sin().to(model.device)
        self.passes = self.tokens_processed = 0

    def __call__(
        self,
        x: Tensor,
        past: Past | None = None,
        start: int = 0,
        *,
        positions: Tensor | None = None,
        allowed: Tensor | None = None,
    ) -> tuple[Tensor, Past]:
        """Logits [B, T, V] and each layer's keys and values. With `past`, `x` replaces its columns from `start`."""
        self.passes, self.tokens_processed = self.passes + len(x), self.tokens_processed + x.numel()
        columns = slice(start, start + x.shape[1])
        cos, sin = (
            table[columns] if positions is None else table[positions][:, None]
            for table in (self.cos, self.sin)
        )
        h, present = F.embedding(x, self.weights["wte"]), []
        for layer in range(self.sizes.layers):
            block = f"blocks.{layer}."
            y = self._norm(h, block + "attn_norm")
            q, k, v = (
                self._linear(y, f"{block}{name}_proj")
                .unflatten(-1, (-1, self.sizes.head_size))
                .transpose(1, 2)
                for name in "qkv"
            )
            q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
            if past:
                past[layer][0][:, :, columns], past[layer][1][:, :, columns] = k, v
                k, v = past[layer]
            present.append((k, v))
            mixed = F.scaled_dot_product_attention(
                q, k, v, attn_mask=None if allowed is None else allowed[:, None]
            )
            h = h + self._linear(mixed.transpose(1, 2).flatten(2), block + "attn_out")
            y = self._norm(h, block + "ff_norm")
            h = h + self._linear(
                F.silu(self._linear(y, block + "ff_proj")) * self._linear(y, block + "up_proj"),
                block + "ff_out",
            )
        return self._linear(self._norm(h, "ln_f"), "ff_out"), present

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, self.weights[name])

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return self.weights[name] * x * torch.rsqrt(x.pow(2).mean(dim=-1, keepdim=True) + self.sizes.norm_eps)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin
