"""What our code would cost on one H100 at LLaDA-8B's shapes. It is an estimate, and no measurement.

The code runs on the pretend device with hollow weights, so its kernels, syncs and memory are counted. Their times
follow from the rates in `method/cost_model.py`. A real card is likely to be 1.2 to 1.4 times slower.
"""

import gc
import json
import math
import subprocess
import sys
from collections.abc import Callable
from functools import partial

import torch

from rainbow_padding.budget import FACTS
from rainbow_padding.eval.bench.pretend.device import Kernel, Trace, install, place_hollow, recording
from rainbow_padding.eval.bench.settings import BenchSettings
from rainbow_padding.eval.bench.timing import LAYERS, VOCABULARY, WIDTH, Measures, Part, llada_spec
from rainbow_padding.method import cost_model as rates
from rainbow_padding.method.rl.estimators import StepMerge
from rainbow_padding.method.rl.settings import RLSettings
from rainbow_padding.method.sampler.loop import Sampler
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.method.sft import NoisyBatch, denoising_loss
from rainbow_padding.method.train import gradient_checkpointing
from rainbow_padding.method.train.dry_run import Workload
from rainbow_padding.method.trajectories import Trajectories
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.loading import prepare_for_decoding, skeleton
from rainbow_padding.models.lora.tuning import Tuning, tune
from rainbow_padding.models.settings import AdapterSettings, ModelSettings

ATTENTION_BACKWARD = 2.5 / 0.8
"""This is the backward pass's FLOPs over its rate, as multiples of the forward pass's."""
SORT_PASSES = 8
_READ_WHAT_THEY_RETURN = {"index", "gather", "embedding", "nll_loss_forward", "searchsorted"}
_WRITE_WHAT_THEY_ARE_GIVEN = {"index_put_", "_index_put_impl_", "scatter_"}
_ONLY_WRITE = {"new_zeros", "zeros_like", "new_ones", "fill_", "zero_", "nll_loss_backward"}
WORD = 5


def kernel_seconds(kernel: Kernel) -> float:
    """Price a kernel by a roofline: the longer of the arithmetic and the memory traffic."""
    traffic = _bytes_moved(kernel) / rates.BYTES_PER_SECOND
    return max(_arithmetic_seconds(kernel), traffic, rates.SHORTEST_KERNEL_SECONDS)


def price(trace: Trace) -> Measures:
    """The host launches kernels ahead of the device, and waits for it at each sync."""
    host = 0.0
    device = 0.0
    for kernel in trace.events:
        if kernel is None:
            host = max(host, device) + rates.SYNC_SECONDS
        else:
            host += rates.LAUNCH_SECONDS
            device = max(host, device) + kernel_seconds(kernel)
    return {
        "estimated_ms": 1e3 * max(host, device),
        "kernels": len(trace.kernels),
        "syncs": trace.syncs,
        "gigabytes": trace.peak_bytes / 1e9,
    }


def sft_micro_batch(layers: int, B: int = 6, T: int = 880, P: int = 150, text_length: int = 550) -> Trace:
    """Trace rows as wide as the paper's mean canvas. Half of each answer is masked."""
    model = _for_training(_tuned(AdapterSettings(), layers), B, width=1024).train()
    column = torch.arange(T).expand(B, T)
    masked = (column >= P) & (column % 2 == 0)
    batch = NoisyBatch(torch.full((B, T), WORD), column >= 0, masked, torch.ones(B, T), column - text_length)
    with recording() as trace:
        denoising_loss(model, batch.select(range(B), model.device))[0].backward()
    return trace


def rl_micro_batch(layers: int, B: int = 6, P: int = 150, L: int = 256) -> Trace:
    """Trace B of StepMerge's passes under the GSM8K recipe, with prompts of P tokens and canvases of L."""
    model = _for_training(_tuned(RLSettings().adapter, layers), B, width=512).eval()
    two_a_step = [slot // 2 for slot in range(L)]
    rows = Trajectories.of([[WORD + row] * P for row in range(B)], [[WORD] * L] * B, [two_a_step] * B)
    with recording():
        rows = rows.to(model.device)
        passes = torch.tensor([[row, 3] for row in range(B)]).to(model.device)
    with recording() as trace:
        StepMerge(0.9, L // 2, 8).log_probs(model, rows, rows.step >= 0, passes)[1].sum().backward()
    return trace


def gsm8k_step(layers: int, B: int = 8, P: int = 1000, L: int = 1024, *, merged: bool) -> Trace:
    """Trace a decoding step on B five-shot prompts of about P tokens, with canvases of L that are half filled."""
    tuning = _tuned(AdapterSettings(), layers)
    model = tuning.model
    prepare_for_decoding(model, tuning.adapter, fold=merged)
    place_hollow(model.requires_grad_(False).eval())
    with recording():
        sampler = Sampler(model, SamplerSettings(gen_length=L, batch_size=B))
        batch = sampler._start([*range(B)], torch.arange(B), [[WORD] * (P - row) for row in range(B)], P)
        batch.canvas[:, : L // 2] = WORD
    with recording() as trace, torch.no_grad():
        sampler._step(batch, sampler._predictor()).any().item()
    return trace


WORK: dict[str, tuple[str, Callable[[int], Trace]]] = {
    "sft": ("SFT micro-batch, 6 x 880", sft_micro_batch),
    "rl": ("StepMerge micro-batch, 6 x 406", rl_micro_batch),
    "gsm8k": ("GSM8K step, 8 x 2,024, SFT adapter merged", partial(gsm8k_step, merged=True)),
    "gsm8k_unmerged": ("The same, adapter too small to merge", partial(gsm8k_step, merged=False)),
}


def estimate(layers: int = LAYERS) -> dict[str, Measures]:
    """Price each of `WORK`. This installs the pretend device."""
    install()
    rows = {}
    for name, (_, work) in WORK.items():
        gc.collect()  # the model before would count as memory in use
        rows[name] = price(work(layers))
    return rows


def h100(_: BenchSettings) -> Part:
    """Run the estimate in a child process, which leaves this one without a pretend device."""
    done = subprocess.run([sys.executable, "-m", __name__], stdout=subprocess.PIPE, text=True, check=True)
    rows = json.loads(done.stdout.splitlines()[-1])
    figures = {f"estimated_h100_ms_{name}": row["estimated_ms"] for name, row in rows.items()}
    return figures, {WORK[name][0]: row for name, row in rows.items()}


def _arithmetic_seconds(kernel: Kernel) -> float:
    shapes = [x.shape for x in kernel.inputs]
    if kernel.name in ("mm", "addmm", "bmm"):
        return 2 * math.prod(shapes[-2]) * shapes[-1][-1] / rates.MATMUL_FLOPS
    if not kernel.is_attention:
        return 0.0
    is_backward = "backward" in kernel.name
    # The backward pass also reads a gradient, which comes first, and the forward pass's two results.
    q, k, *_ = shapes[is_backward:]
    is_masked = len(shapes) > (6 if is_backward else 3)
    forward = 4 * math.prod(q) * k[2] / (rates.MASKED_ATTENTION_FLOPS if is_masked else rates.ATTENTION_FLOPS)
    return forward * ATTENTION_BACKWARD if is_backward else forward


def _bytes_moved(kernel: Kernel) -> int:
    read = [tensor.bytes for tensor in kernel.inputs]
    written = [tensor.bytes for tensor in kernel.outputs]
    if kernel.name in _READ_WHAT_THEY_RETURN:
        return 2 * sum(written)
    if kernel.name in _WRITE_WHAT_THEY_ARE_GIVEN:
        return 2 * sum(read[1:])
    if kernel.name in _ONLY_WRITE:
        return sum(written)
    return sum(read + written) * (SORT_PASSES if kernel.name == "sort" else 1)


def _tuned(adapter: AdapterSettings, layers: int) -> Tuning:
    """Tune a bfloat16 model on the meta device."""
    model = skeleton(llada_spec(WIDTH, layers, VOCABULARY))
    model.bfloat16().requires_grad_(False).dtype = torch.bfloat16
    return tune(model, adapter, seed=0)


def _for_training(tuning: Tuning, rows: int, width: int) -> Denoiser:
    """Place the model, with gradient checkpointing if a run whose largest pass is `rows` x `width` would use it."""
    work = Workload(steps=1, tokens=rows * width, rows=rows, width=width)
    settings = ModelSettings(dtype="bfloat16")
    free = FACTS["cards"]["H100"]["free_bytes"]
    if gradient_checkpointing.choose(None, tuning, settings, work, install(), free).is_on:
        tuning.model.enable_gradient_checkpointing()
    place_hollow(tuning.model)
    return tuning.model


if __name__ == "__main__":
    print(json.dumps(estimate()))
