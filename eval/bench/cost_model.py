"""What our code would cost on one H100 at LLaDA-8B's shapes. It is an estimate, and no measurement.

The code runs on the pretend device with hollow weights, so its kernels, syncs and memory are counted. Their times
follow from the constants below. A real card is likely to be 1.2 to 1.4 times slower.
"""

import gc
import json
import math
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace

import torch

from rainbow_padding.eval.bench.pretend.device import Kernel, Trace, install, place_hollow, recording
from rainbow_padding.eval.bench.settings import BenchSettings
from rainbow_padding.eval.bench.timing import Measures
from rainbow_padding.method.rl.estimators import StepMerge
from rainbow_padding.method.rl.settings import RLSettings
from rainbow_padding.method.sampler.loop import Sampler
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.method.sft import NoisyBatch, denoising_loss
from rainbow_padding.method.train import checkpointing
from rainbow_padding.method.train.dry_run import Workload
from rainbow_padding.method.trajectories import Trajectories
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.loading import prepare_for_decoding, skeleton
from rainbow_padding.models.lora.tuning import Tuning, tune
from rainbow_padding.models.settings import AdapterSettings, ModelSettings
from rainbow_padding.models.spec import read_spec

LLADA_8B = {"width": 4096, "heads": 32, "kv_heads": 32, "mlp_width": 12288, "rows": 126_464}
LAYERS = 32
H100_FREE_BYTES = 84 * 10**9

# For each second
MATMUL_FLOPS = 750e12
ATTENTION_FLOPS, MASKED_ATTENTION_FLOPS = 550e12, 400e12
BYTES = 3.0e12
# In seconds
SHORTEST_KERNEL, LAUNCH, SYNC = 2e-6, 9e-6, 10e-6

ATTENTION_BACKWARD = 2.5 / 0.8
"""Its FLOPs over its rate, as multiples of the forward pass's."""
SORT_PASSES = 8
_READ_WHAT_THEY_RETURN = {"index", "gather", "embedding", "nll_loss_forward", "searchsorted"}
_WRITE_WHAT_THEY_ARE_GIVEN = {"index_put_", "_index_put_impl_", "scatter_"}
_ONLY_WRITE = {"new_zeros", "zeros_like", "new_ones", "fill_", "zero_", "nll_loss_backward"}
WORD = 5


def kernel_seconds(kernel: Kernel) -> float:
    """A roofline: the longer of the arithmetic and the memory traffic."""
    return max(_arithmetic_seconds(kernel), _bytes_moved(kernel) / BYTES, SHORTEST_KERNEL)


def price(trace: Trace) -> Measures:
    """The host launches kernels ahead of the device, and waits for it at each sync."""
    host = device = 0.0
    for kernel in trace.events:
        if kernel is None:
            host = max(host, device) + SYNC
        else:
            host += LAUNCH
            device = max(host, device) + kernel_seconds(kernel)
    return {
        "estimated_ms": 1e3 * max(host, device),
        "kernels": len(trace.kernels),
        "syncs": trace.syncs,
        "gigabytes": trace.peak_bytes / 1e9,
    }


def sft_micro_batch(layers: int) -> Trace:
    """Six rows of 880 tokens, the mean of the paper's canvases. Half of each answer is masked."""
    B, T, prompt, text = 6, 880, 150, 550
    model = _for_training(_tuned(AdapterSettings(), layers), B, width=1024).train()
    column = torch.arange(T).expand(B, T)
    masked = (column >= prompt) & (column % 2 == 0)
    batch = NoisyBatch(torch.full((B, T), WORD), column >= 0, masked, torch.ones(B, T), column - text)
    with recording() as trace:
        denoising_loss(model, batch.select(range(B), model.device))[0].backward()
    return trace


def rl_micro_batch(layers: int) -> Trace:
    """Six of StepMerge's passes under the GSM8K recipe: prompts of 150 tokens, and canvases of 256."""
    B, P, L = 6, 150, 256
    model = _for_training(_tuned(RLSettings().adapter, layers), B, width=512).eval()
    two_a_step = [slot // 2 for slot in range(L)]
    rows = Trajectories.of([[WORD + row] * P for row in range(B)], [[WORD] * L] * B, [two_a_step] * B)
    with recording():
        rows, passes = rows.to(model.device), torch.tensor([[row, 3] for row in range(B)]).to(model.device)
    with recording() as trace:
        StepMerge(0.9, L // 2, 8).log_probs(model, rows, rows.step >= 0, passes)[1].sum().backward()
    return trace


def gsm8k_step(layers: int, *, merged: bool) -> Trace:
    """Eight five-shot prompts of about 1,000 tokens, with canvases of 1,024 that are half filled."""
    B, P, L = 8, 1000, 1024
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
    "gsm8k": ("GSM8K step, 8 x 2,024, SFT adapter merged", lambda layers: gsm8k_step(layers, merged=True)),
    "gsm8k_unmerged": (
        "The same, adapter too small to merge",
        lambda layers: gsm8k_step(layers, merged=False),
    ),
}


def estimate(layers: int = LAYERS) -> dict[str, Measures]:
    """Each of `WORK`, priced. This installs the pretend device."""
    install()
    rows = {}
    for name, (_, work) in WORK.items():
        gc.collect()  # the model before would count as memory in use
        rows[name] = price(work(layers))
    return rows


def h100(_: BenchSettings) -> tuple[Measures, dict[str, Measures]]:
    """The benchmark's part, which leaves this process without a pretend device."""
    done = subprocess.run([sys.executable, "-m", __name__], stdout=subprocess.PIPE, text=True, check=True)
    rows = json.loads(done.stdout.splitlines()[-1])
    figures = {f"estimated_h100_ms_{name}": row["estimated_ms"] for name, row in rows.items()}
    return figures, {WORK[name][0]: row for name, row in rows.items()}


def _arithmetic_seconds(kernel: Kernel) -> float:
    shapes = [x.shape for x in kernel.inputs]
    if kernel.name in ("mm", "addmm", "bmm"):
        return 2 * math.prod(shapes[-2]) * shapes[-1][-1] / MATMUL_FLOPS
    if not kernel.is_attention:
        return 0.0
    is_backward = "backward" in kernel.name
    # The backward pass also reads a gradient, which comes first, and the forward pass's two results.
    (q, k, *_), is_masked = shapes[is_backward:], len(shapes) > (6 if is_backward else 3)
    forward = 4 * math.prod(q) * k[2] / (MASKED_ATTENTION_FLOPS if is_masked else ATTENTION_FLOPS)
    return forward * ATTENTION_BACKWARD if is_backward else forward


def _bytes_moved(kernel: Kernel) -> int:
    read, written = ([x.bytes for x in some] for some in (kernel.inputs, kernel.outputs))
    if kernel.name in _READ_WHAT_THEY_RETURN:
        return 2 * sum(written)
    if kernel.name in _WRITE_WHAT_THEY_ARE_GIVEN:
        return 2 * sum(read[1:])
    if kernel.name in _ONLY_WRITE:
        return sum(written)
    return sum(read + written) * (SORT_PASSES if kernel.name == "sort" else 1)


def _tuned(adapter: AdapterSettings, layers: int) -> Tuning:
    """On the meta device, in bfloat16. The embedded model supplies the family and the special tokens."""
    spec = read_spec(ModelSettings())
    assert spec.architecture
    sizes = replace(spec.architecture, layers=layers, **LLADA_8B)  # type: ignore[arg-type]
    model = skeleton(replace(spec, model_type=None, model_path="8B", architecture=sizes, rows=sizes.rows))
    model.bfloat16().requires_grad_(False).dtype = torch.bfloat16
    return tune(model, adapter, seed=0)


def _for_training(tuning: Tuning, rows: int, width: int) -> Denoiser:
    """With gradient checkpointing if a run whose largest pass is `rows` x `width` would choose it."""
    work = Workload(steps=None, tokens=None, rows=rows, width=width)
    settings = ModelSettings(dtype="bfloat16")
    if checkpointing.choose(None, tuning, settings, work, install(), H100_FREE_BYTES).is_on:
        tuning.model.enable_gradient_checkpointing()
    place_hollow(tuning.model)
    return tuning.model


if __name__ == "__main__":
    print(json.dumps(estimate()))
