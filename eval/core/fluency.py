"""Fluency where nothing grades an answer: its perplexity under a causal model, and how much of it repeats.

A loop has a low perplexity, so perplexity is never shown without repetition.
"""

import re
import sys
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

import torch
from transformers import AutoTokenizer

from rainbow_padding.console import progress
from rainbow_padding.errors import require
from rainbow_padding.eval.core.results import Cell
from rainbow_padding.models.causal import fetch_causal, load_causal
from rainbow_padding.models.devices import choose_device


def repetition(text: str) -> float:
    """Return the share of neighbouring words or marks that are one word twice, or a pair that has stood before."""
    pairs = list(pairwise(re.findall(r"\w+|\S", text.casefold())))
    return 1 - len({pair for pair in pairs if pair[0] != pair[1]}) / len(pairs) if pairs else 0.0


class PerplexityModel:
    """This is the causal model of --perplexity_model. Its tokenizer is read at once, so a mistake shows early."""

    def __init__(self, source: str, device: str) -> None:
        self.folder = fetch_causal(source, "--perplexity_model")
        self.device = choose_device(device)
        self.tokenizer: Any = AutoTokenizer.from_pretrained(self.folder)
        # A folder without one gives an empty tokenizer.
        require(self._encode("a"), f"--perplexity_model {source} has no tokenizer.")

    @cached_property
    def model(self) -> Any:
        return load_causal(self.folder, self.device)

    def rate(self, cells: Sequence[Cell]) -> None:
        """Add `log_perplexity` and `repetition` to each row. A prompt is read as the diffusion model read it."""
        log_perplexity = cache(self.log_perplexity)
        with progress("Rating fluency", sum(len(cell.rows) for cell in cells)) as advance:
            for cell in cells:
                for question, row in zip(cell.questions.entries, cell.rows, strict=True):
                    row["log_perplexity"] = log_perplexity(question.rendered, row["text"])
                    row["repetition"] = repetition(row["text"])
                    advance()

    @torch.no_grad()
    def log_perplexity(self, prompt: str, text: str) -> float:
        """Return the nats a token of `text`, after as much of `prompt` as fits. An empty text counts as <eos>."""
        context = getattr(self.model.config, "max_position_embeddings", sys.maxsize)
        prompt_ids = self._encode(prompt) or [self.tokenizer.eos_token_id]
        answer_ids = self._encode(text)[: context - 1] or [self.tokenizer.eos_token_id]
        count = len(answer_ids)
        tokens = torch.tensor([(prompt_ids + answer_ids)[-context:]], device=self.device)
        logits = self.model(tokens, logits_to_keep=count + 1).logits[0, -count - 1 : -1]
        return float(torch.nn.functional.cross_entropy(logits.float(), tokens[0, -count:]))

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))
