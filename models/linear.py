"""A linear layer that decodes faster on a CPU.

torch sends float32 products to MKL, which runs at about half of oneDNN's speed on AMD processors. The oneDNN
operator has no gradient, so training keeps the default.
"""

import torch
from torch import Tensor, nn

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_FEWEST_MULTIPLICATIONS = 2**20  # below this, the operator's start-up costs more than it saves


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if (
            _HAS_ONEDNN
            and input.is_cpu
            and input.dtype == self.weight.dtype == torch.float32
            and not (
                torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling()
            )
            and input.numel() * self.out_features >= _FEWEST_MULTIPLICATIONS
            and torch.backends.mkldnn.enabled
        ):
            output: Tensor = torch.ops.mkldnn._linear_pointwise(input, self.weight, self.bias, "none", [], "")
            return output
        return super().forward(input)
