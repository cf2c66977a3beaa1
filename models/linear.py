"""A linear layer that is faster on a CPU.

torch sends float32 products to MKL, which runs at about half of oneDNN's speed on AMD processors. The oneDNN
operator has no gradient of its own, so it serves decoding and frozen weights.
"""

from typing import Any

import torch
from torch import Tensor, nn

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
# With fewer multiplications than these, the operator's start-up costs more than it saves.
_WORTH_IT, _WORTH_IT_WITH_GRADIENT = 2**20, 2**25


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if self._suits_onednn(input):
            size = input.numel() * self.out_features
            if not torch.is_grad_enabled() and size >= _WORTH_IT:
                return _product(input, self.weight, self.bias)
            if size >= _WORTH_IT_WITH_GRADIENT and not any(
                weight.requires_grad for weight in self.parameters()
            ):
                output: Tensor = _FrozenProduct.apply(input, self.weight, self.bias)
                return output
        return super().forward(input)

    def _suits_onednn(self, input: Tensor) -> bool:
        return (
            _HAS_ONEDNN
            and input.is_cpu
            and input.dtype == self.weight.dtype == torch.float32
            and not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
            and bool(torch.backends.mkldnn.enabled)
        )


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _product(gradient, ctx.saved_tensors[0].T, None), None, None


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return output
