"""Decoding speed: each shortcut on the trained miniature, and the caches on a random model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.tasks import running_sum
from rainbow_padding.errors import require
from rainbow_padding.eval.bench.baselines import fast_dllm, official
from rainbow_padding.eval.bench.plain import PlainLLaDA
from rainbow_padding.eval.bench.settings import BenchSettings
from rainbow_padding.eval.bench.timing import Measures, random_llada, random_prompts, speedup, take_turns
from rainbow_padding.eval.scoring.arms import Arm
from rainbow_padding.eval.scoring.questions import PromptList
from rainbow_padding.flags import override
from rainbow_padding.method import sft
from rainbow_padding.method.sampler.loop import Prompts, Sampler
from rainbow_padding.method.sampler.settings import FAST, SamplerSettings
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.loading import choose_device
from rainbow_padding.models.settings import EMBEDDED, ModelSettings

BATCH_SIZE = 32
PROMPT_LENGTH, CANVAS, BLOCK_LENGTH = 128, 256, 32
"""On the random model."""
FAST_DLLM_THRESHOLD = 0.9
LONGER = "--fast, canvas x 8"

Decoder = Callable[[Prompts], Measures]
"""Returns `answers` (ids before the first end token), and the mean `passes` and `tokens` of a prompt."""


def ours(model: Denoiser, settings: SamplerSettings, prompts: Prompts) -> Measures:
    answers = Sampler(model, settings)(prompts)
    return {
        "answers": [answer.output_ids for answer in answers],
        "passes": sum(answer.forward_passes for answer in answers) / len(answers),
        "tokens": sum(answer.tokens_processed for answer in answers) / len(answers),
    }


def theirs(model: PlainLLaDA, sampler: Callable[..., Tensor], prompts: Prompts, **flags: Any) -> Measures:
    """Batches hold prompts of one length, so that the baselines never pay for padding."""
    model.passes = model.tokens_processed = 0
    canvases: dict[int, list[int]] = {}
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    for _, alike in groupby(order, key=lambda index: len(prompts[index])):
        for batch in torch.tensor(list(alike)).split(BATCH_SIZE):
            x = torch.tensor([prompts[index] for index in batch], device=model.cos.device)
            canvases.update(zip(batch.tolist(), sampler(model, x, **flags).tolist(), strict=True))
    return {
        "answers": [
            list(takewhile(lambda token: token not in model.tokens.stops, canvases[i]))
            for i in range(len(prompts))
        ],
        "passes": model.passes / len(prompts),
        "tokens": model.tokens_processed / len(prompts),
    }


def trained(settings: BenchSettings) -> tuple[Measures, dict[str, Measures]]:
    """Each turn decodes another share of the prompts, so `seconds` is for one share and accuracy for all."""
    model, length = trained_model(settings), settings.gen_length
    encoder, plain = ChatEncoder(model.spec), PlainLLaDA(model)
    questions = PromptList.embedded(model.spec, settings.limit)
    exact = SamplerSettings(gen_length=length, batch_size=BATCH_SIZE)
    sizes: dict[str, Any] = {"gen_length": length, "steps": length}
    decoders: dict[str, Decoder] = {
        "official": partial(theirs, plain, official, **sizes, block_length=length)
    }
    blocks = {
        f"Fast-dLLM, blocks of {size}": size for size in (8, 16, 32, 64, 128, 256) if length % size == 0
    }
    require(blocks, "--gen_length must be a multiple of 8, since Fast-dLLM needs whole blocks.")
    for name, size in blocks.items():
        flags: dict[str, Any] = {"block_length": size, "cache": "dual", "threshold": FAST_DLLM_THRESHOLD}
        decoders[name] = partial(theirs, plain, fast_dllm, **sizes, **flags)
    variants = {
        "exact": exact,
        "--fill_tail": replace(exact, fill_tail=True),
        "--defer_pads": replace(exact, defer_pads=True),
        "--threshold": replace(exact, threshold=FAST["threshold"]),
        "--cache prefix": replace(exact, cache="prefix", block_length=FAST["block_length"]),
        "--cache dual": replace(exact, cache="dual", block_length=FAST["block_length"]),
        "--cache live": replace(exact, cache="live", block_length=FAST["block_length"]),
        "--start_length": replace(exact, start_length=FAST["start_length"]),
        "--fast": replace(exact, fast=True),
        "--fast --cache dual": replace(exact, fast=True, cache="dual"),
        "--fast --entropy_bound 0.1": replace(exact, fast=True, entropy_bound=0.1),
        LONGER: replace(exact, fast=True, gen_length=8 * length),
    }
    decoders |= {name: partial(ours, model, variant) for name, variant in variants.items()}

    shares = [part.tolist() for part in torch.arange(settings.limit).tensor_split(settings.repeats)]
    turns: dict[str, list[Measures]] = {name: [] for name in decoders}

    def next_share(name: str) -> Measures:
        turns[name].append(decoders[name]([questions.ids[index] for index in shares[len(turns[name])]]))
        return {}

    rows = take_turns({name: partial(next_share, name) for name in decoders}, settings.repeats, "Timing")
    answers = {name: [answer for turn in some for answer in turn["answers"]] for name, some in turns.items()}
    for name, row in rows.items():
        n, texts = settings.limit, map(encoder.decode, answers[name])
        for work in ("passes", "tokens"):
            row[work] = sum(turn[work] * len(turn["answers"]) for turn in turns[name]) / n
        row["accuracy"] = sum(map(running_sum.is_correct, questions.texts, texts)) / n
        row["mean_length"] = sum(map(len, answers[name])) / n
        row["same_text"] = _agreement(answers[name], answers["official"])
    best = min(blocks, key=lambda name: rows[name]["seconds"])
    return {
        "decode_vs_official": speedup(rows, "--fast", "official"),
        "decode_tokens_vs_official": rows["official"]["tokens"] / rows["--fast"]["tokens"],
        "decode_vs_fast_dllm": speedup(rows, "--fast", best),
        "decode_accuracy_drop": 100 * (rows["official"]["accuracy"] - rows["--fast"]["accuracy"]),
        "decode_accuracy_drop_vs_fast_dllm": 100 * (rows[best]["accuracy"] - rows["--fast"]["accuracy"]),
        "decode_time_at_8x_canvas": speedup(rows, "--fast", LONGER),
    }, rows


def cached(settings: BenchSettings) -> tuple[Measures, dict[str, Measures]]:
    """The same passes and the same tokens on both sides, so that only the cost of a pass differs."""
    model, prompts = random_llada(choose_device(settings.device)), random_prompts(1, PROMPT_LENGTH)
    plain = PlainLLaDA(model)
    sizes = {"gen_length": CANVAS, "steps": CANVAS, "block_length": BLOCK_LENGTH}
    baselines = {"none": "official", "prefix": "Fast-dLLM, prefix", "dual": "Fast-dLLM, dual"}
    contenders = {"official": partial(theirs, plain, official, prompts, **sizes)}
    for cache in ("prefix", "dual"):
        contenders[baselines[cache]] = partial(
            theirs, plain, fast_dllm, prompts, **sizes, cache=cache, threshold=None
        )
    for cache in baselines:
        sampler = override(SamplerSettings(), {"cache": cache, **sizes})
        contenders[f"--cache {cache}"] = partial(ours, model, sampler, prompts)
    rows = take_turns(contenders, settings.repeats, "Timing")
    answers = {name: row.pop("answers") for name, row in rows.items()}
    for cache, baseline in baselines.items():
        rows[f"--cache {cache}"]["same_text"] = _agreement(answers[f"--cache {cache}"], answers[baseline])
    return {"dual_cache_vs_fast_dllm": speedup(rows, "--cache dual", "Fast-dLLM, dual")}, rows


def trained_model(settings: BenchSettings) -> Denoiser:
    with TemporaryDirectory() as scratch:
        flags = {"output_dir": Path(scratch), "eval_steps": 0, "device": settings.device}
        run = settings.lora_path or sft.run(override(SFTSettings.recipe(EMBEDDED), flags))
        return Arm.of(ModelSettings(model_type=EMBEDDED, lora_path=str(run), device=settings.device)).load()


def _agreement(answers: Sequence[list[int]], others: Sequence[list[int]]) -> float:
    return sum(one == other for one, other in zip(answers, others, strict=True)) / len(answers)
