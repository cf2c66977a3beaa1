"""Time contenders fairly, and build the random models that are timed."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from rainbow_padding.console import progress
from rainbow_padding.models.backbone import Backbone, RMSNorm
from rainbow_padding.models.denoiser import Denoiser, DiffusionLM
from rainbow_padding.models.devices import choose_device, seeded
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import ModelSpec, read_spec

# These are LLaDA-8B's sizes.
WIDTH = 4096
LAYERS = 32
VOCABULARY = 126_464

Measures = dict[str, Any]
Part = tuple[Measures, dict[str, Measures]]
"""A part of the benchmark gives its ratios, and the measures of each contender."""


def take_turns(contenders: Mapping[str, Callable[[], Measures]], repeats: int) -> dict[str, Measures]:
    """Return each contender's figures, with its `timings` and their median in `seconds`.

    They run in turns, so that a drift in the machine's speed touches all alike.
    """
    rows: dict[str, Measures] = {name: {"timings": []} for name in contenders}
    with progress("Timing", repeats * len(contenders)) as advance:
        for _ in range(repeats):
            for name, contender in contenders.items():
                began = _synchronized_time()
                rows[name] |= contender()
                rows[name]["timings"].append(_synchronized_time() - began)
                advance(note=name)
    return {name: row | {"seconds": statistics.median(row["timings"])} for name, row in rows.items()}


def speedup(rows: Mapping[str, Measures], contender: str, baseline: str) -> float:
    return float(rows[baseline]["seconds"] / rows[contender]["seconds"])


def llada_spec(width: int, layers: int, rows: int) -> ModelSpec:
    """Describe a LLaDA of the 8B's proportions. The embedded model supplies the family and the special tokens."""
    spec = read_spec(ModelSettings())
    assert spec.architecture
    heads = max(4, width // 128)
    sizes = replace(spec.architecture, width=width, mlp_width=3 * width, layers=layers, rows=rows)
    sizes = replace(sizes, heads=heads, kv_heads=heads)
    return replace(spec, model_type=None, model_path="random", architecture=sizes, rows=rows)


def random_llada(
    device_name: str, dtype: torch.dtype = torch.float32, width: int = 256, layers: int = 8, rows: int = 2048
) -> Denoiser:
    """Build a model that never writes a mask, a pad or an end token, so that no answer ends."""
    gc.collect()  # the last part's model may be held by a cycle
    device = choose_device(device_name)
    spec = llada_spec(width, layers, rows)
    assert spec.architecture
    with torch.device("meta"):
        network = Backbone(spec.architecture).to(dtype)
    with seeded(0, device):
        for module in network.to_empty(device=device).modules():  # an 8B model never exists in float32
            if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
                module.reset_parameters()
            elif isinstance(module, RMSNorm):
                torch.nn.init.ones_(module.weight)
    model = DiffusionLM(spec, network).requires_grad_(False)
    # One channel is kept positive at every token, and those rows read it with a negative weight.
    weights = dict(network.get_submodule("model.transformer").named_parameters())
    weights["wte.weight"][:, 0] = 8
    weights["ff_out.weight"][:, 0] = 0
    weights["ff_out.weight"][[spec.tokens.mask, *spec.tokens.stops, *spec.tokens.free], 0] = -10
    return model.eval()


def random_8b(device_name: str) -> Denoiser:
    return random_llada(device_name, torch.bfloat16, WIDTH, LAYERS, VOCABULARY)


def random_prompts(count: int, length: int) -> list[list[int]]:
    return torch.randint(256, (count, length), generator=torch.Generator().manual_seed(0)).tolist()


def _synchronized_time() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
