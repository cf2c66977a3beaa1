"""SFT, decoding and RL on random bfloat16 weights of LLaDA-8B's size, beside the baselines. They need an 80 GB GPU."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from rainbow_padding.data.tasks.settings import TaskSettings
from rainbow_padding.eval.bench import baselines, decoding, long_prompt, reinforcement
from rainbow_padding.eval.bench.plain import PlainLLaDA
from rainbow_padding.eval.bench.settings import BenchSettings
from rainbow_padding.eval.bench.timing import Measures, random_llada, random_prompts, speedup, take_turns
from rainbow_padding.eval.bench.training import random_batch
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.method.sft import NoisyBatch, denoising_loss
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.loading import choose_device
from rainbow_padding.models.lora.tuning import tune
from rainbow_padding.models.settings import AdapterSettings

WIDTH = 4096
LAYERS = 32
VOCABULARY = 126_464
SFT_LENGTHS = (700, 820, 940, 1016)
SFT_ROWS = 3
"""This is half of the recipe's micro-batch, so that the baseline's full logits fit too."""
OFFICIAL_STEPS = 64


def sft(settings: BenchSettings) -> tuple[Measures, dict[str, Measures]]:
    """Time micro-batches of several widths, with no dropout or checkpointing on either side."""
    model = tune(_model(settings), AdapterSettings(lora_dropout=0, train_pad_rows="off"), seed=0).model
    plain = PlainLLaDA(model)
    batches = [
        random_batch(model, rows=SFT_ROWS, length=length, prompt_length=length // 4, step=step)
        for step, length in enumerate(SFT_LENGTHS)
    ]

    def plain_loss(batch: NoisyBatch) -> Tensor:
        logits = plain(batch.x0.masked_fill(batch.masked, model.spec.tokens.mask))[0][batch.masked]
        ce = F.cross_entropy(logits.float(), batch.x0[batch.masked], reduction="none")
        return (batch.weight[batch.masked] * ce).sum()

    losses = {"full logits": plain_loss, "ours": lambda batch: denoising_loss(model, batch)[0]}
    contenders = {name: partial(_train, loss, batches) for name, loss in losses.items()}
    results = take_turns(contenders, settings.repeats, "Timing")
    return {"sft_8b_vs_plain": speedup(results, "ours", "full logits")}, results


def decode(settings: BenchSettings) -> tuple[Measures, dict[str, Measures]]:
    """Time one prompt at GSM8K's shape: the scripted answer with each side's shortcuts, and steps with none."""
    model = _model(settings)
    prompts = random_prompts(1, long_prompt.PROMPT_LENGTH)
    sizes: Measures = {
        "gen_length": long_prompt.CANVAS,
        "block_length": long_prompt.CANVAS,
        "steps": OFFICIAL_STEPS,
    }
    official = partial(baselines.official, **sizes)
    exact = {
        "official": partial(decoding.run_baseline, PlainLLaDA(model), official, prompts),
        "exact": partial(decoding.run_sampler, model, SamplerSettings(**sizes), prompts),
    }
    rows = take_turns(exact, settings.repeats, "Timing")
    for row in rows.values():
        del row["answers"]
    rows |= long_prompt.time_decoders(model, settings.repeats)
    return {
        "exact_8b_vs_official": speedup(rows, "exact", "official"),
        "fast_8b_vs_fast_dllm": speedup(rows, "--fast", "Fast-dLLM"),
    }, rows


def stepmerge(settings: BenchSettings) -> tuple[Measures, dict[str, Measures]]:
    tuning = tune(_model(settings), replace(reinforcement.ADAPTER, lora_rank=WIDTH // 32), seed=0)
    rows = reinforcement.time_rounds(tuning, reinforcement.Checksum(TaskSettings()), settings)
    return {"stepmerge_8b_vs_d2": speedup(rows, "ours", "d2's release")}, rows


def _model(settings: BenchSettings) -> Denoiser:
    gc.collect()  # the last part's model may be held by a cycle
    return random_llada(
        choose_device(settings.device),
        dtype=torch.bfloat16,
        width=WIDTH,
        layers=LAYERS,
        rows=VOCABULARY,
    )


def _train(loss_of: Callable[[NoisyBatch], Tensor], batches: Sequence[NoisyBatch]) -> Measures:
    total = 0.0
    for batch in batches:
        torch.autograd.backward(loss := loss_of(batch))
        total += loss.item()
    return {"loss": total / len(batches), "tokens": sum(batch.x0.numel() for batch in batches)}
