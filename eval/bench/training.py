"""Training costs: the peak memory of a step, and answer tokens per second under each canvas rule."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import psutil
import torch
import torch.nn.functional as F

from rainbow_padding.data.collator import PaddingCollator
from rainbow_padding.data.corpus.load import load_corpus
from rainbow_padding.data.padding import Padding, PaddingSettings
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.eval.bench.settings import BenchSettings
from rainbow_padding.eval.bench.timing import Measures, random_llada, random_prompts, speedup, take_turns
from rainbow_padding.method.sft import denoising_loss, make_batch
from rainbow_padding.method.train.epochs import Epochs
from rainbow_padding.method.train.settings import TrainingSettings
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.loading import choose_device
from rainbow_padding.models.lora.tuning import tune
from rainbow_padding.models.settings import AdapterSettings, ModelSettings
from rainbow_padding.models.spec import read_spec

LLADA_VOCABULARY, ROW_LENGTH = 126_464, 1024
TIMED_STEPS = 6


def memory(settings: BenchSettings) -> tuple[Measures, dict[str, Measures]]:
    """Four rows of 1,024 tokens with LLaDA's vocabulary. The baseline builds logits for all of them."""
    model, collator = _small_model(settings, LLADA_VOCABULARY)
    rows = [{"input_ids": ids, "prompt_length": 64} for ids in random_prompts(4, ROW_LENGTH)]
    batch = make_batch(rows, range(4), collator, model.spec.family, seed=0, step=0)[0].select(
        range(4), model.device
    )

    def full_logits() -> torch.Tensor:
        logits = model(batch.x0.masked_fill(batch.masked, model.spec.tokens.mask), batch.visible)
        masked = batch.masked.flatten()
        ce = F.cross_entropy(logits[masked], batch.x0[batch.masked], reduction="none")
        return (batch.weight[batch.masked] * ce).sum()

    losses = {"chunked": lambda: denoising_loss(model, batch)[0], "full logits": full_logits}
    found = take_turns(
        {name: partial(peak_memory, loss, model.device) for name, loss in losses.items()}, 1, "Measuring"
    )
    share = found["chunked"]["megabytes"] / max(1, found["full logits"]["megabytes"])
    return {"training_memory_share": share}, found


def canvas(settings: BenchSettings) -> tuple[Measures, dict[str, Measures]]:
    """The same steps of 48 rows under both rules, so both train on the same answer tokens."""
    model, collator = _small_model(settings, 2048)
    corpus = load_corpus(
        DataSettings(data=settings.data), read_spec(ModelSettings(model_path=settings.tokenizer_path))
    )
    epochs = Epochs(len(corpus), 0, TrainingSettings())
    steps: list[list[dict[str, Any]]] = [
        [
            row | {"input_ids": [token % model.spec.rows for token in row["input_ids"]]}
            for row in corpus.rows(epochs.rows(step))
        ]
        for step in range(TIMED_STEPS)
    ]
    rules = {
        rule: PaddingCollator(collator.padding, corpus.max_length, rule) for rule in ("paper", "grouped")
    }
    found = take_turns(
        {name: partial(_train, model, rule, steps) for name, rule in rules.items()},
        settings.repeats,
        "Timing",
    )
    answer_tokens = sum(len(row["input_ids"]) - row["prompt_length"] for rows in steps for row in rows)
    for row in found.values():
        row["answer_tokens_per_second"] = answer_tokens / row["seconds"]
    return {"grouped_vs_paper_canvas": speedup(found, "grouped", "paper")}, found


def _small_model(settings: BenchSettings, vocabulary: int) -> tuple[Denoiser, PaddingCollator]:
    model = random_llada(choose_device(settings.device), width=128, layers=2, rows=vocabulary)
    tune(model, AdapterSettings(lora_dropout=0), seed=0)
    return model, PaddingCollator(Padding.for_model(model.spec, PaddingSettings()))


def _train(model: Denoiser, collator: PaddingCollator, steps: Sequence[Sequence[dict[str, Any]]]) -> Measures:
    tokens = 0
    for step, rows in enumerate(steps):
        batch, groups = make_batch(rows, range(len(rows)), collator, model.spec.family, seed=0, step=step)
        for group in groups:
            part = batch.select(group, model.device)
            torch.autograd.backward(denoising_loss(model, part)[0])
            tokens += part.x0.numel()
    return {"tokens": tokens / len(steps)}


def peak_memory(loss: Callable[[], torch.Tensor], device: torch.device) -> Measures:
    """What a forward and backward pass add to the memory in use. On a CPU, it is sampled every millisecond."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        torch.autograd.backward(value := loss())
        return {"megabytes": (torch.cuda.max_memory_allocated(device) - before) / 1e6, "loss": value.item()}
    process, done = psutil.Process(), threading.Event()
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
