"""Take a causal model's first sentence for each prompt: text that its converted copy already finds likely."""

import math
import re
from collections.abc import Generator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor
from transformers import GenerationConfig

from rainbow_padding.console import progress
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.models.causal import load_causal
from rainbow_padding.models.spec import ModelSpec

BATCH_SIZE = 96
_SENTENCE = re.compile(
    r"(?:\S+ +){2}[^\n]*?(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|Jr|vs))(?<!Mrs|e\.g|i\.e)[.!?]['\")]?(?=\s)"
)
"""A sentence has three words or more, unlike "Sure!". Initials, abbreviations and decimal points do not end it."""

Ids = Sequence[int]


def first_sentence(text: str, *, has_ended: bool) -> str | None:
    """Return the first sentence, or None unless the first line holds a whole one."""
    match = _SENTENCE.match(text.lstrip() + " " * has_ended)
    return match[0] if match else None


def first_sentences(
    weights: Path, spec: ModelSpec, prompts: Sequence[Ids], max_tokens: int, device: torch.device
) -> Generator[tuple[Ids, str | None], None, None]:
    """Yield each prompt with its greedy answer. `weights` is the causal model's folder, `spec` its converted copy."""
    model = load_causal(weights, device)
    stops = [*spec.tokens.stops]
    model.generation_config = GenerationConfig(
        max_new_tokens=max_tokens + 1, do_sample=False, eos_token_id=stops, pad_token_id=stops[0]
    )
    encoder = ChatEncoder(spec)

    def sentence(answer: Ids) -> str | None:
        return first_sentence(encoder.decode(answer), has_ended=answer[-1] in stops)

    def has_sentence(prompt_length: int, rows: Tensor, _scores: object, **_: object) -> Tensor:
        return torch.tensor([bool(sentence(row[prompt_length:])) for row in rows.tolist()], device=device)

    with progress("Answering", len(prompts)) as advance:
        for length, same_length in groupby(sorted(prompts, key=len), key=len):  # so that no prompt is padded
            criteria = [partial(has_sentence, length)]
            rows = torch.tensor([*same_length], device=device)
            for batch in rows.tensor_split(math.ceil(len(rows) / BATCH_SIZE)):
                written = model.generate(
                    batch, attention_mask=torch.ones_like(batch), stopping_criteria=criteria
                )
                for row in written.tolist():
                    yield tuple(row[:length]), sentence(row[length:])
                advance(len(batch))
