"""Measure training: the peak memory of a step, its time at 8B size, and the speed under each canvas rule."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor

from rainbow_padding.data.collator import PaddingCollator
from rainbow_padding.data.corpus.load import load_corpus
from rainbow_padding.data.padding import Padding, PaddingSettings
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.eval.bench import timing
from rainbow_padding.eval.bench.baselines import PlainLLaDA
from rainbow_padding.eval.bench.settings import BenchSettings
from rainbow_padding.eval.bench.timing import Measures, Part, random_prompts, speedup, take_turns
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.sft import NoisyBatch, denoising_loss, make_batch
from rainbow_padding.method.train.epochs import Epochs
from rainbow_padding.method.train.settings import TrainingSettings
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.lora.tuning import tune
from rainbow_padding.models.settings import AdapterSettings, ModelSettings
from rainbow_padding.models.spec import read_spec

ROW_LENGTH = 1024
SFT = SFTSettings(training=TrainingSettings(seed=0))
TIMED_STEPS = 6
LENGTHS_AT_8B = (700, 820, 940, 1016)
ROWS_AT_8B = 3
"""This is half of the recipe's micro-batch, so that the baseline's full logits fit too."""


def memory(settings: BenchSettings) -> Part:
    """Measure four rows of 1,024 tokens with LLaDA's vocabulary. The baseline builds logits for all of them."""
    model = _small_model(settings, timing.VOCABULARY)
    batch = _random_batch(model, rows=4, length=ROW_LENGTH, prompt_length=64, step=0)
    losses = {
        "chunked": lambda: denoising_loss(model, batch)[0],
        "full logits": lambda: _loss_of_full_logits(lambda xt: model(xt, batch.attention_mask), model, batch),
    }
    results = take_turns({name: partial(peak_memory, loss, model.device) for name, loss in losses.items()}, 1)
    share = results["chunked"]["megabytes"] / max(1, results["full logits"]["megabytes"])
    return {"training_memory_share": share}, results


def sft_8b(settings: BenchSettings) -> Part:
    """Time micro-batches of several widths, with no dropout or checkpointing on either side."""
    adapter = AdapterSettings(lora_dropout=0, train_pad_rows="off")
    model = tune(timing.random_8b(settings.device), adapter, seed=0).model
    plain = PlainLLaDA(model)
    batches = [
        _random_batch(model, rows=ROWS_AT_8B, length=length, prompt_length=length // 4, step=step)
        for step, length in enumerate(LENGTHS_AT_8B)
    ]

    def train(loss_of: Callable[[NoisyBatch], Tensor]) -> Measures:
        total = 0.0
        for batch in batches:
            torch.autograd.backward(loss := loss_of(batch))
            total += loss.item()
        return {"loss": total / len(batches), "tokens": sum(batch.x0.numel() for batch in batches)}

    contenders = {
        "full logits": partial(train, partial(_loss_of_full_logits, lambda xt: plain(xt)[0], model)),
        "ours": partial(train, lambda batch: denoising_loss(model, batch)[0]),
    }
    results = take_turns(contenders, settings.repeats)
    return {"sft_8b_vs_plain": speedup(results, "ours", "full logits")}, results


def canvas(settings: BenchSettings) -> Part:
    """Time the same steps of 48 rows under both rules, so that both train on the same answer tokens."""
    model = _small_model(settings, 2048)
    spec = read_spec(ModelSettings(model_path=settings.tokenizer_path))
    corpus = load_corpus(DataSettings(data=settings.data), spec)
    epochs = Epochs(len(corpus), 0, TrainingSettings())
    steps = [corpus.rows(epochs.rows(step)) for step in range(TIMED_STEPS)]
    for row in chain(*steps):
        row["input_ids"] = [token % model.spec.rows for token in row["input_ids"]]
    padding = Padding.for_model(model.spec, PaddingSettings())
    collators = {rule: PaddingCollator(padding, corpus.max_length, rule) for rule in ("paper", "grouped")}
    contenders = {rule: partial(_train, model, collator, steps) for rule, collator in collators.items()}
    results = take_turns(contenders, settings.repeats)
    answer_tokens = sum(len(row["input_ids"]) - row["prompt_length"] for row in chain(*steps))
    for result in results.values():
        result["answer_tokens_per_second"] = answer_tokens / result["seconds"]
    return {"grouped_vs_paper_canvas": speedup(results, "grouped", "paper")}, results


def _loss_of_full_logits(forward: Callable[[Tensor], Tensor], model: Denoiser, batch: NoisyBatch) -> Tensor:
    logits = forward(batch.x0.masked_fill(batch.masked, model.spec.tokens.mask)).flatten(end_dim=-2)
    ce = F.cross_entropy(logits[batch.masked.flatten()].float(), batch.x0[batch.masked], reduction="none")
    return (batch.weight[batch.masked] * ce).sum()


def _random_batch(model: Denoiser, *, rows: int, length: int, prompt_length: int, step: int) -> NoisyBatch:
    examples = [{"input_ids": ids, "prompt_length": prompt_length} for ids in random_prompts(rows, length)]
    collator = PaddingCollator(Padding.for_model(model.spec, PaddingSettings()))
    batch = make_batch(examples, range(rows), step, collator, model.spec.family, SFT)
    return batch.select(range(rows), model.device)


def _small_model(settings: BenchSettings, vocabulary: int) -> Denoiser:
    model = timing.random_llada(settings.device, width=128, layers=2, rows=vocabulary)
    return tune(model, AdapterSettings(lora_dropout=0), seed=0).model


def _train(model: Denoiser, collator: PaddingCollator, steps: Sequence[Sequence[dict[str, Any]]]) -> Measures:
    tokens = 0
    for step, rows in enumerate(steps):
        batch = make_batch(rows, range(len(rows)), step, collator, model.spec.family, SFT)
        for group in torch.arange(len(rows)).split(collator.group_size):
            micro_batch = batch.select(group.tolist(), model.device)
            torch.autograd.backward(denoising_loss(model, micro_batch)[0])
            tokens += micro_batch.x0.numel()
    return {"tokens": tokens / len(steps)}


def peak_memory(loss: Callable[[], Tensor], device: torch.device) -> Measures:
    """Measure what a forward and backward pass add to the memory. On a CPU, it is sampled every millisecond."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        torch.autograd.backward(value := loss())
        return {"megabytes": (torch.cuda.max_memory_allocated(device) - before) / 1e6, "loss": value.item()}
    process = psutil.Process()
    done = threading.Event()
    samples = [process.memory_info().rss]

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(process.memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    try:
        torch.autograd.backward(value := loss())
    finally:
        done.set()
    return {"megabytes": (max(samples) - samples[0]) / 1e6, "loss": value.item()}
