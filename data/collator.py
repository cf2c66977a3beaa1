"""Lay rows out on a training canvas: prompt, answer, then the padding scheme's tail.

One departure from the paper: its canvas is the longest row of a micro-batch, so that row never gets an <eos>
and batch size 1 trains no tail at all. Here the canvas has room for <eos> and one cycle after the longest row,
and belongs to a group of rows however they are later split into micro-batches.
"""

import random
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import torch
from torch import Tensor

from rainbow_padding.data.padding import Canvas, Padding
from rainbow_padding.errors import require, require_at_least

GROUP_SIZE = 6
LONGEST_SHORT_TAIL = 32
FEWEST_RANDOM_SLOTS = 12
IGNORED = -100

Row = Mapping[str, Any]


@dataclass(frozen=True)
class PaddingCollator:
    """This turns rows into a batch, for this project's loop or for any other trainer.

    A row has `input_ids` (prompt and answer, with no <eos>) and `prompt_length`. A row that is marked
    `truncated`, or is cut here by its canvas, has not ended and gets no tail.

    The batch has `input_ids`, `attention_mask` and `labels`, all [B, T]. The tail is attended to and labelled.
    The prompt, and the filler after a row that is narrower than the batch, are labelled -100.
    """

    padding: Padding
    max_length: int = 1024
    canvas: Canvas = "paper"
    group_size: int = GROUP_SIZE
    """This many rows share a canvas. Dream's recipe has 4."""

    def __post_init__(self) -> None:
        require(self.canvas in get_args(Canvas), f"canvas {self.canvas!r} is not one of {get_args(Canvas)}.")
        require_at_least(1, group_size=self.group_size)

    def __call__(self, rows: Sequence[Row], key: str | None = None) -> dict[str, Tensor]:
        """Make a batch. `key`, such as the step, fixes the random widths and pads; by default the tokens do."""
        if key is None:
            self._refuse_stock_loss()
        require(rows, "The collator was given no rows.")
        require(
            all("prompt_length" in row for row in rows),
            "A row has no prompt_length. With the transformers Trainer, set remove_unused_columns=False.",
        )
        lengths = [len(row["input_ids"]) for row in rows]
        prompt_lengths = [int(row["prompt_length"]) for row in rows]
        width_key = str([int(sum(row["input_ids"])) for row in rows]) if key is None else key
        widths = self.widths(lengths, prompt_lengths, width_key)
        input_ids = torch.full((len(rows), max(widths)), self.padding.eos)
        ends = []
        for index, (row, width) in enumerate(zip(rows, widths, strict=True)):
            tokens = self._lay_out(row, width, key=f"{key or ''}{lengths} {index}")
            input_ids[index, : len(tokens)] = torch.tensor(tokens)
            ends.append(len(tokens))
        columns = torch.arange(max(widths))
        visible = columns < torch.tensor(ends)[:, None]
        labels = input_ids.masked_fill(~visible | (columns < torch.tensor(prompt_lengths)[:, None]), IGNORED)
        return {"input_ids": input_ids, "attention_mask": visible.long(), "labels": labels}

    def groups(self, lengths: Sequence[int]) -> list[list[int]]:
        """List the indices of the rows that share a canvas.

        `grouped` puts rows of like length together, which shortens their tails. Its first group is the longest
        row and others as drawn, so that the model still meets short answers on a long canvas.
        """
        order = list(range(len(lengths)))
        size = self.group_size
        if self.canvas == "grouped" and order:
            order.insert(0, order.pop(max(order, key=lengths.__getitem__)))
            order[size:] = sorted(order[size:], key=lengths.__getitem__)
        return [order[start : start + size] for start in range(0, len(order), size)]

    def widths(self, lengths: Sequence[int], prompt_lengths: Sequence[int], key: str = "") -> list[int]:
        """Return each row's canvas, prompt included. Random choices depend on `key` and the lengths alone."""
        widths = [0] * len(lengths)
        rng = random.Random(f"{key}{[*map(int, lengths)]}")
        for number, group in enumerate(self.groups(lengths)):
            longest = max(lengths[index] for index in group)
            if self.canvas == "fixed":
                width = self.max_length
            elif self.canvas == "random":  # even on a log scale; a row that does not fit is cut
                narrowest = max(prompt_lengths[index] for index in group) + FEWEST_RANDOM_SLOTS
                width = round(narrowest * (self.max_length / narrowest) ** rng.random())
            elif self.canvas == "void":  # the longest row has its <eos> and no pad
                width = longest + 1
            elif self.canvas == "grouped" and number > 0:
                # Among rows of like length, a tail of fixed size would give the answer's length away.
                width = longest + rng.randint(1, LONGEST_SHORT_TAIL)
            else:
                width = longest + self.padding.min_tail_length
            for index in group:
                widths[index] = min(width, self.max_length)
        return widths

    def _refuse_stock_loss(self) -> None:
        """Stop a transformers Trainer that would show these batches to a masked LM as they are, answers and all."""
        # Only the caller can tell: the batch is the same for a trainer that goes on to mask it.
        for frame, _ in traceback.walk_stack(None):
            trainer: Any = frame.f_locals.get("self") if frame.f_code.co_name == "train" else None
            if getattr(trainer, "data_collator", None) is self:
                has_stock_loss = trainer.compute_loss.__qualname__ == "Trainer.compute_loss"
                require(
                    not (has_stock_loss and any(map(_sees_its_targets, trainer.model.modules()))),
                    "PaddingCollator masks nothing, so the stock Trainer would teach the model to copy its input. "
                    "Override compute_loss and mask with rainbow_padding.noise, or call rainbow_padding.train.",
                )

    def _lay_out(self, row: Row, width: int, key: str) -> list[int]:
        tokens = [int(token) for token in row["input_ids"][:width]]
        if not row.get("truncated"):
            answer = tokens[row["prompt_length"] :]
            tokens += self.padding.tail(width - len(tokens), f"{key} {sum(tokens)}", answer, len(tokens))
        require(
            0 <= row["prompt_length"] <= len(row["input_ids"]) and row["prompt_length"] < len(tokens),
            f"A row with prompt_length {row['prompt_length']} and {len(row['input_ids'])} tokens leaves "
            f"nothing to train on at max_length {self.max_length}.",
        )
        return tokens


def _sees_its_targets(module: torch.nn.Module) -> bool:
    """Tell whether this is a masked LM, or a causal one whose attention has been opened."""
    is_causal = getattr(getattr(module, "config", None), "is_causal", True)
    return "ForMaskedLM" in type(module).__name__ or not is_causal
