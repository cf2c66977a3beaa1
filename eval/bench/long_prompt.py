"""Time decoding at GSM8K's shape: a five-shot prompt of 1,000 tokens, an answer of 280 and a canvas of 1,024.

No model that a CPU can run writes such answers. So both sides run a random model's passes, and take their tokens from
a script. The script cuts the answer into phrases of 1 to 5 slots, and the pads are one last phrase. The first phrase
that still has a mask is sure, later text is unsure, and a later pad could be any of the seven.
"""

import math
import random
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.padding import Padding, PaddingSettings
from rainbow_padding.eval.bench import timing
from rainbow_padding.eval.bench.baselines import Past, PlainLLaDA, fast_dllm, official
from rainbow_padding.eval.bench.decoding import FAST_DLLM, run_baseline, run_sampler
from rainbow_padding.eval.bench.settings import BenchSettings
from rainbow_padding.eval.bench.timing import Measures, Part, random_prompts, speedup, take_turns
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.denoiser import Denoiser, DiffusionLM

PROMPT_LENGTH = 1000
ANSWER_LENGTH = 280
CANVAS = 1024
BLOCK_LENGTH = 32
QUESTION = f"Question: {'7' * 60}\nAnswer:"
EXAMPLE = f"{QUESTION} {'7' * 110}\n\n"
"""A digit is a token. GSM8K's questions have about 60 tokens, and the sampler has to find the last one's start."""
SURE = 0.99
UNSURE = 0.3
OFFICIAL_STEPS = 64


class Script:
    def __init__(self, model: Denoiser) -> None:
        self.padding = Padding.for_model(model.spec, PaddingSettings())
        self.mask = model.spec.tokens.mask
        prompt = ChatEncoder(model.spec).text(EXAMPLE * 6 + QUESTION)[-PROMPT_LENGTH:]
        self.text = prompt + random_prompts(1, ANSWER_LENGTH)[0]
        rng = random.Random(0)
        sizes = torch.tensor([rng.randint(1, 5) for _ in range(ANSWER_LENGTH)])
        phrase = torch.full((PROMPT_LENGTH + CANVAS,), CANVAS)
        phrase[PROMPT_LENGTH : len(self.text) + 1] = torch.repeat_interleave(sizes)[: ANSWER_LENGTH + 1]
        self.phrase = phrase.to(model.device)
        self.tokens = self.phrase.new_tensor(self.text + self.padding.tail(CANVAS - ANSWER_LENGTH))
        self.pads = self.phrase.new_tensor(self.padding.pad_ids)

    def overwrite(self, logits: Tensor, wanted: Tensor, fed: Tensor, columns: Tensor) -> Tensor:
        """Replace `logits` [N, V] of the columns `wanted` [N], in a pass that `fed` tokens at `columns`."""
        first = self.phrase[columns].masked_fill(fed != self.mask, CANVAS).min()
        sure, unsure = (math.log(p * (logits.shape[1] - 1) / (1 - p)) for p in (SURE, UNSURE))
        top = torch.where(self.phrase[wanted] == first, sure, unsure).to(logits.dtype)
        logits.zero_().scatter_(1, self.tokens[wanted, None], top[:, None])
        is_any_pad = (self.phrase[wanted] == CANVAS) & (first < CANVAS)
        logits[:, self.pads] = logits[:, self.pads].masked_fill(is_any_pad[:, None], 2 * sure)
        return logits


class _ScriptedModel(DiffusionLM):
    """This model follows the script, for one row at a time."""

    def __init__(self, model: Any, script: Script) -> None:
        super().__init__(replace(model.spec, run={"padding": vars(script.padding)}), model.network)
        self.script = script

    def encode(self, tokens: Tensor, positions: Tensor | None, *rest: Any) -> Tensor:
        columns = torch.arange(tokens.size(1), device=tokens.device)[None] if positions is None else positions
        logits = super().head(super().encode(tokens, positions, *rest))
        return self.script.overwrite(logits, columns[rest[-1]], tokens, columns)

    def head(self, hidden: Tensor) -> Tensor:
        return hidden


class _ScriptedBaseline(PlainLLaDA):
    def __init__(self, model: Denoiser, script: Script) -> None:
        super().__init__(model)
        self.script = script

    def __call__(
        self, x: Tensor, past: Past | None = None, start: int = 0, **rest: Any
    ) -> tuple[Tensor, Past]:
        logits, present = super().__call__(x, past, start, **rest)
        columns = start + torch.arange(x.shape[1], device=x.device)
        return self.script.overwrite(logits[0], columns, x[0], columns)[None], present


def measure(settings: BenchSettings) -> Part:
    rows = time_decoders(timing.random_llada(settings.device), settings.repeats)
    return {
        "long_prompt_tokens_vs_fast_dllm": rows["Fast-dLLM"]["tokens"] / rows["--fast"]["tokens"],
        "long_prompt_vs_fast_dllm": speedup(rows, "--fast", "Fast-dLLM"),
    }, rows


def measure_8b(settings: BenchSettings) -> Part:
    """Time the scripted answer with each side's shortcuts, and some steps with none."""
    model = timing.random_8b(settings.device)
    prompts = random_prompts(1, PROMPT_LENGTH)
    sizes: Measures = {"gen_length": CANVAS, "block_length": CANVAS, "steps": OFFICIAL_STEPS}
    contenders = {
        "official": partial(run_baseline, PlainLLaDA(model), official, prompts, **sizes),
        "exact": partial(run_sampler, model, SamplerSettings(**sizes), prompts),
    }
    rows = take_turns(contenders, settings.repeats)
    for row in rows.values():
        del row["answers"]
    rows |= time_decoders(model, settings.repeats)
    return {
        "exact_8b_vs_official": speedup(rows, "exact", "official"),
        "fast_8b_vs_fast_dllm": speedup(rows, "--fast", "Fast-dLLM"),
    }, rows


def time_decoders(model: Denoiser, repeats: int) -> dict[str, Measures]:
    script = Script(model)
    prompts = [script.text[:PROMPT_LENGTH]]
    fast = SamplerSettings(gen_length=CANVAS, fast=True, block_length=BLOCK_LENGTH)
    flags = {"gen_length": CANVAS, "steps": CANVAS, "block_length": BLOCK_LENGTH, **FAST_DLLM}
    contenders = {
        "Fast-dLLM": partial(run_baseline, _ScriptedBaseline(model, script), fast_dllm, prompts, **flags),
        "--fast": partial(run_sampler, _ScriptedModel(model, script), fast, prompts),
    }
    rows = take_turns(contenders, repeats)
    for row in rows.values():
        row["same_text"] = float(row.pop("answers") == [script.text[PROMPT_LENGTH:]])
    return rows
