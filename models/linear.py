"""Linear layers that are faster on a CPU.

torch sends float32 products to MKL, which runs at about half of oneDNN's speed on AMD processors. The oneDNN
operator has no gradient of its own, so it serves decoding and frozen weights.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
# With fewer multiplications than these, the operator's start-up costs more than it saves.
_WORTH_IT, _WORTH_IT_WITH_GRADIENT = 2**20, 2**25


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if self.suits_onednn(input):
            size = input.numel() * self.out_features
            if not torch.is_grad_enabled() and size >= _WORTH_IT:
                return _product(input, self.weight, self.bias)
            if size >= _WORTH_IT_WITH_GRADIENT and not any(
                weight.requires_grad for weight in self.parameters()
            ):
                output: Tensor = _FrozenProduct.apply(input, self.weight, self.bias)  # type: ignore[no-untyped-call]
                return output
        return super().forward(input)

    def suits_onednn(self, input: Tensor) -> bool:
        return (
            _HAS_ONEDNN
            and input.is_cpu
            and input.dtype == self.weight.dtype == torch.float32
            and not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
            and bool(torch.backends.mkldnn.enabled)
        )


class Packed:
    """A copy of several layers that read one input, joined and laid out as oneDNN wants them."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        self.sizes = [layer.out_features for layer in layers]
        self.weight = torch.ops.mkldnn._reorder_linear_weight(torch.cat([layer.weight for layer in layers]))
        self.bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        return _product(x, self.weight, self.bias).split_with_sizes(self.sizes, dim=-1)

    @classmethod
    def of(cls, layers: Sequence[nn.Module]) -> "Packed | None":
        """None unless all are plain: a copy would bypass LoRA, 4-bit weights, shards and a parent's hook."""
        plain = [layer for layer in layers if type(layer) is Linear and not layer._forward_hooks]
        suited = [
            layer
            for layer in plain
            if type(layer.weight) is nn.Parameter and layer.suits_onednn(layer.weight)
        ]
        return cls(suited) if len(suited) == len(layers) else None


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _product(gradient, ctx.saved_tensors[0].T, None), None, None


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return output
