"""Fluency where nothing grades an answer: its perplexity under a causal model, and how much of it repeats.

A loop has a low perplexity, so the one is never shown without the other.
"""

import gc
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoTokenizer

from rainbow_padding.console import progress
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.errors import require
from rainbow_padding.eval.scoring.cells import Cell
from rainbow_padding.eval.scoring.questions import Questions
from rainbow_padding.models.causal import fetch_causal, load_causal
from rainbow_padding.models.loading import choose_device
from rainbow_padding.models.spec import ModelSpec


def repetition(text: str) -> float:
    """The share of neighbouring words or marks that are one word twice, or a pair that has stood before."""
    pairs = list(pairwise(re.findall(r"\w+|\S", text.casefold())))
    return 1 - len({pair for pair in pairs if pair[0] != pair[1]}) / len(pairs) if pairs else 0.0


@dataclass(frozen=True)
class Judge:
    """Making one finds its files and reads its tokenizer, so that a mistake shows before any decoding."""

    folder: Path
    tokenizer: Any
    device: torch.device

    @classmethod
    def of(cls, source: str | None, device: str) -> "Judge | None":
        if source is None:
            return None
        folder = fetch_causal(source, "--perplexity_model")
        tokenizer = AutoTokenizer.from_pretrained(folder)  # which is empty if the folder has none
        require(
            tokenizer.encode("a", add_special_tokens=False), f"--perplexity_model {source} has no tokenizer."
        )
        return cls(folder, tokenizer, choose_device(device))

    @cached_property
    def model(self) -> Any:
        gc.collect()  # the decoded model's weights may be held by a cycle
        return load_causal(self.folder, self.device)

    def rate(self, cells: Sequence[Cell], questions: Questions, spec: ModelSpec) -> None:
        """Add the two measures to each cell and its answers. The judge reads a prompt as the model did."""
        encoder = ChatEncoder(spec)
        prompts = [encoder.decode(ids, keep_special=True) for ids in questions.ids]
        asked = [[*zip(prompts, (one["text"] for one in answers), strict=True)] for _, answers in cells]
        distinct, found = {pair for pairs in asked for pair in pairs}, {}
        with progress("Rating fluency", len(distinct)) as advance:
            for pair in distinct:
                found[pair] = {
                    "log_perplexity": self.log_perplexity(*pair),
                    "repetition": repetition(pair[1]),
                }
                advance()
        for (row, answers), pairs in zip(cells, asked, strict=True):
            for answer, pair in zip(answers, pairs, strict=True):
                answer |= found[pair]
            row["perplexity"] = math.exp(fmean(answer["log_perplexity"] for answer in answers))
            row["repetition"] = fmean(answer["repetition"] for answer in answers)

    @torch.no_grad()
    def log_perplexity(self, prompt: str, text: str) -> float:
        """Nats for each token of `text`, after as much of `prompt` as fits. An empty text counts as <eos>."""
        eos, context = (
            self.tokenizer.eos_token_id,
            getattr(self.model.config, "max_position_embeddings", 2**20),
        )
        before, answer = (
            self.tokenizer.encode(one, add_special_tokens=False) or [eos] for one in (prompt, text)
        )
        answer = answer[: context - 1]
        tokens = torch.tensor([(before + answer)[-context:]], device=self.device)
        logits = self.model(tokens, logits_to_keep=len(answer) + 1).logits[0, -len(answer) - 1 : -1]
        return float(torch.nn.functional.cross_entropy(logits.float(), tokens[0, -len(answer) :]))
