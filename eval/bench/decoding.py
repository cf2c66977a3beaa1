"""Time decoding: each shortcut on the trained miniature, and the caches on a random model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import takewhile
from operator import eq
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.padding import Padding
from rainbow_padding.data.tasks import running_sum
from rainbow_padding.errors import require
from rainbow_padding.eval.bench import timing
from rainbow_padding.eval.bench.baselines import PlainLLaDA, fast_dllm, official
from rainbow_padding.eval.bench.settings import BenchSettings
from rainbow_padding.eval.bench.timing import Measures, Part, random_prompts, speedup, take_turns
from rainbow_padding.eval.core.model import Model
from rainbow_padding.flags import override
from rainbow_padding.method import sft
from rainbow_padding.method.sampler.loop import Prompts, Sampler
from rainbow_padding.method.sampler.settings import FAST, SamplerSettings
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.settings import EMBEDDED, ModelSettings

BATCH_SIZE = 32
RANDOM_PROMPT_LENGTH = 128
RANDOM_SHAPE: dict[str, Any] = {"gen_length": 256, "steps": 256, "block_length": 32}
FAST_DLLM = {"cache": "dual", "threshold": 0.9}
LONGER = "--fast, canvas x 8"


def run_sampler(model: Denoiser, settings: SamplerSettings, prompts: Prompts) -> Measures:
    """Return `answers` (the ids before the first end token), and the mean `passes` and `tokens` of a prompt."""
    answers = Sampler(model, settings)(prompts)
    return {
        "answers": [answer.output_ids for answer in answers],
        "passes": fmean(answer.forward_passes for answer in answers),
        "tokens": fmean(answer.tokens_processed for answer in answers),
    }


def run_baseline(
    model: PlainLLaDA, sampler: Callable[..., Tensor], prompts: Prompts, **flags: Any
) -> Measures:
    """Return what `run_sampler` does. A batch holds prompts of one length, so a baseline never pays for padding."""
    model.passes = 0
    model.tokens_processed = 0
    answers = {}
    for length in sorted({len(prompt) for prompt in prompts}):
        indices = [index for index, prompt in enumerate(prompts) if len(prompt) == length]
        for batch in torch.tensor(indices).split(BATCH_SIZE):
            x = torch.tensor([prompts[index] for index in batch], device=model.cos.device)
            for index, canvas in zip(batch.tolist(), sampler(model, x, **flags).tolist(), strict=True):
                answers[index] = list(takewhile(lambda token: token not in model.tokens.stops, canvas))
    return {
        "answers": [answers[index] for index in range(len(prompts))],
        "passes": model.passes / len(prompts),
        "tokens": model.tokens_processed / len(prompts),
    }


def trained(settings: BenchSettings) -> Part:
    """Each turn decodes another share of the prompts, so `seconds` is for one share and accuracy for all."""
    length = settings.gen_length
    require(length % 8 == 0, "--gen_length must be a multiple of 8, since Fast-dLLM needs whole blocks.")
    model = trained_model(settings)
    encoder = ChatEncoder(model.spec)
    questions = running_sum.held_out_questions("test", settings.limit)
    require(len(questions) == settings.limit, f"--limit is more than the {len(questions):,} test prompts.")
    prompts = encoder.prompts([[{"role": "user", "content": question}] for question in questions])
    baseline = partial(run_baseline, PlainLLaDA(model), gen_length=length, steps=length)
    decoders = {"official": partial(baseline, official, block_length=length)}
    blocks = {f"Fast-dLLM, blocks of {n}": n for n in (8, 16, 32, 64, 128, 256) if length % n == 0}
    for name, size in blocks.items():
        decoders[name] = partial(baseline, fast_dllm, block_length=size, **FAST_DLLM)
    exact = SamplerSettings(gen_length=length, batch_size=BATCH_SIZE)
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
    if not Padding.for_decoding(model.spec).is_cycle:
        del variants["--fill_tail"], variants["--start_length"]
    decoders |= {name: partial(run_sampler, model, variant) for name, variant in variants.items()}

    shares = torch.arange(len(prompts)).tensor_split(settings.repeats)
    turns: dict[str, list[Measures]] = {name: [] for name in decoders}

    def next_share(name: str) -> Measures:
        turns[name].append(decoders[name]([prompts[index] for index in shares[len(turns[name])].tolist()]))
        return {}

    rows = take_turns({name: partial(next_share, name) for name in decoders}, settings.repeats)
    answers = {name: [answer for turn in turns[name] for answer in turn["answers"]] for name in turns}
    for name, row in rows.items():
        for work in ("passes", "tokens"):
            row[work] = fmean([turn[work] for turn in turns[name]], [len(share) for share in shares])
        row["accuracy"] = fmean(map(running_sum.is_correct, questions, map(encoder.decode, answers[name])))
        row["mean_length"] = fmean(map(len, answers[name]))
        row["same_text"] = fmean(map(eq, answers[name], answers["official"]))
    best = min(blocks, key=lambda name: rows[name]["seconds"])
    return {
        "decode_vs_official": speedup(rows, "--fast", "official"),
        "decode_tokens_vs_official": rows["official"]["tokens"] / rows["--fast"]["tokens"],
        "decode_vs_fast_dllm": speedup(rows, "--fast", best),
        "decode_accuracy_drop": 100 * (rows["official"]["accuracy"] - rows["--fast"]["accuracy"]),
        "decode_accuracy_drop_vs_fast_dllm": 100 * (rows[best]["accuracy"] - rows["--fast"]["accuracy"]),
        "decode_time_at_8x_canvas": speedup(rows, "--fast", LONGER),
    }, rows


def cached(settings: BenchSettings) -> Part:
    """Both sides run the same passes on the same tokens, so that only the cost of a pass differs."""
    model = timing.random_llada(settings.device)
    prompts = random_prompts(1, RANDOM_PROMPT_LENGTH)
    baseline = partial(run_baseline, PlainLLaDA(model), **RANDOM_SHAPE)
    baseline_names = {"none": "official", "prefix": "Fast-dLLM, prefix", "dual": "Fast-dLLM, dual"}
    contenders = {"official": partial(baseline, official, prompts)}
    for cache in ("prefix", "dual"):
        contenders[baseline_names[cache]] = partial(baseline, fast_dllm, prompts, cache=cache, threshold=None)
    for cache in baseline_names:
        sampler = override(SamplerSettings(), {"cache": cache, **RANDOM_SHAPE})
        contenders[f"--cache {cache}"] = partial(run_sampler, model, sampler, prompts)
    rows = take_turns(contenders, settings.repeats)
    answers = {name: row.pop("answers") for name, row in rows.items()}
    for cache, name in baseline_names.items():
        rows[f"--cache {cache}"]["same_text"] = float(answers[f"--cache {cache}"] == answers[name])
    return {"dual_cache_vs_fast_dllm": speedup(rows, "--cache dual", "Fast-dLLM, dual")}, rows


def trained_model(settings: BenchSettings) -> Denoiser:
    with TemporaryDirectory() as scratch:
        flags = {"output_dir": Path(scratch), "eval_steps": 0, "device": settings.device}
        run = settings.lora_path or sft.run(override(SFTSettings.recipe(EMBEDDED), flags))
        model = ModelSettings(model_type=EMBEDDED, lora_path=str(run), device=settings.device)
        return Model.read(model).load()
