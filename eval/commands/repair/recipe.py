"""Choose a repair's canvases and training, from the model's size and the lengths of its prompts and answers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rainbow_padding.data.padding import PAPER_PAD_NUM
from rainbow_padding.models.loading import is_large, skeleton
from rainbow_padding.models.spec import ModelSpec

PAPER_CANVAS = 1024
PAPER_RATE = 5e-5
PAPER_WIDTH = 4096
PAPER_ROWS = 48
AFFORDABLE_CANVAS = 128
ENOUGH_ROWS = 7200
MAX_EPOCHS = 4
"""A small corpus is repeated. On a real model, ten epochs gave no more overlap, and a higher perplexity."""
MAX_RATE_PER_ROW = 1e-4
"""A small corpus also gets smaller steps, since the cycle of pads takes many updates to learn. But a high rate needs
many rows in a step, or the model forgets."""


def choose_lengths(spec: ModelSpec, answer_lengths: Sequence[int], room: int) -> list[int]:
    """Return three canvases, from one that holds 95% of the answers to four times that, or 1,024 on a large model.

    Time grows with the square of the canvas, so beyond `AFFORDABLE_CANVAS` a small model's only doubles.
    """
    fitting = 8 * math.ceil((np.percentile(answer_lengths, 95) + 1 + PAPER_PAD_NUM) / 8)
    ample = min(4 * fitting, max(2 * fitting, AFFORDABLE_CANVAS))
    longest = min(room, PAPER_CANVAS, PAPER_CANVAS if is_large(skeleton(spec)) else ample)
    shortest = max(2, min(fitting, longest // 2))
    return sorted({shortest, round(math.sqrt(shortest * longest)), longest})


def choose_padding(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the user's flags about the padding, or else the paper's."""
    given = {name: overrides[name] for name in ("scheme", "pad_num", "pad_ids") if name in overrides}
    return given or {"pad_num": PAPER_PAD_NUM}


def choose_recipe(
    spec: ModelSpec, prompt_lengths: Sequence[int], longest_canvas: int, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Return flags of `sft`. At LLaDA-8B's width they have the paper's rate, rank and batch.

    The paper's canvas is the longest of six rows. A model that is repaired with it meets neither short nor very long
    canvases, and loses what it could do on them. So canvases are drawn from all sizes, and a fifth of the rows are
    masked whole, as in decoding's first pass.

    The user's `overrides` win, and the number of steps and the warm-up follow them.
    """
    model = skeleton(spec)
    rows = len(prompt_lengths)
    rows_seen = rows * overrides.get("epochs", 0) or max(rows, min(ENOUGH_ROWS, MAX_EPOCHS * rows))
    full_step = PAPER_ROWS if is_large(model) else PAPER_ROWS // 2
    rate = overrides.get("learning_rate") or PAPER_RATE * PAPER_WIDTH / model.embedding.shape[1]
    small_step = max(math.ceil(rate / MAX_RATE_PER_ROW), full_step * rows_seen // ENOUGH_ROWS)
    rows_per_step = overrides.get("rows_per_step") or min(full_step, small_step)
    steps = overrides.get("max_steps") or math.ceil(rows_seen / rows_per_step)
    return {
        **choose_padding(overrides),
        "canvas": "random",
        "fully_masked": 0.2,
        "max_length": min(spec.context, int(np.percentile(prompt_lengths, 95)) + longest_canvas * 5 // 4),
        "learning_rate": rate,
        "lr_schedule": "linear",
        "warmup_steps": math.ceil(steps / 20),
        "max_steps": steps,
        "rows_per_step": rows_per_step,
        "lora_dropout": 0.05 if is_large(model) else 0.0,
        "validation_rows": 0,
        "eval_steps": 0,
        "save_steps": 100,
        **{name: value for name, value in overrides.items() if name != "epochs"},
    }
