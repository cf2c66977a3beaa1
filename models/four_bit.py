"""Keep base weights in 4 bits: bitsandbytes' NF4 with double quantisation, as in QLoRA and d2."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from rainbow_padding.models.denoiser import Denoiser

BLOCK = 64
BITS_PER_WEIGHT = 4 + 8 / BLOCK + 32 / (BLOCK * 256)
"""This counts a scale for each block, and the scales' own scales."""


def import_bitsandbytes() -> Any:
    """Import bitsandbytes, which on certain CPUs would download a kernel from the hub, or warn that it could not.

    That kernel is not used here, so the package that would fetch it is hidden for the length of the import.
    """
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    with hidden_package("kernels"):
        return import_module("bitsandbytes")


@contextmanager
def hidden_package(package: str) -> Iterator[None]:
    modules: dict[str, Any] = sys.modules
    imported = modules.get(package)
    modules[package] = None  # Python's way to say "not installed"
    try:
        yield
    finally:
        del modules[package]
        if imported:
            modules[package] = imported


class FourBitLinear(nn.Linear):
    """The `weight` of this frozen linear layer holds packed 4-bit codes.

    bitsandbytes' own layer repacks its weight at the first CPU pass in evaluation mode and then has no gradient,
    but RL decodes and learns with the same layers.
    """

    def __init__(self, layer: nn.Linear, weight: Tensor) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=layer.bias is not None, device="meta")
        library = import_bitsandbytes()
        # The CPU kernel silently misreads rows that are not whole blocks. No published model needs the filler.
        self.filler = -layer.in_features % BLOCK
        codes, self.scales = library.functional.quantize_4bit(
            F.pad(weight, (0, self.filler)), blocksize=BLOCK, compress_statistics=True, quant_type="nf4"
        )
        self.weight = nn.Parameter(codes, requires_grad=False)
        self.matmul = library.matmul_4bit

    def forward(self, input: Tensor) -> Tensor:
        if self.filler:
            input = F.pad(input, (0, self.filler))
        output: Tensor = self.matmul(input.to(self.scales.dtype), self.weight, self.scales, bias=self.bias)
        return output


def rounded(weight: Tensor) -> Tensor:
    """Return, in float32, the values that 4 bits keep of a linear layer's weight."""
    layer = FourBitLinear(nn.Linear(weight.shape[1], len(weight), device="meta"), weight.float())
    values: Tensor = import_bitsandbytes().functional.dequantize_4bit(layer.weight, layer.scales)
    return values[:, : layer.in_features].contiguous()


def packable(model: Denoiser) -> dict[str, nn.Linear]:
    """Map the weight names of the blocks' linear layers to those layers. Other weights keep their precision."""
    linear = {layer for block in model.blocks() for layer in block.modules() if isinstance(layer, nn.Linear)}
    return {f"{path}.weight": layer for path, layer in model.network.named_modules() if layer in linear}
