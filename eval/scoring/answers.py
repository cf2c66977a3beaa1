"""An answer as a row of a file, and the statistics of such rows. Every command that decodes uses these."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from rainbow_padding.method.sampler.loop import Generation

Answer = dict[str, Any]


def answer_row(answer: Generation) -> Answer:
    names = ("text", "length", "forward_passes", "ended", "pad_count", "tokens_processed")
    return {name: getattr(answer, name) for name in names} | {"canvas_length": len(answer.canvas)}


def length_statistics(answers: Sequence[Answer]) -> dict[str, float]:
    """A score says little without these: overflow shows as short and empty answers."""
    return {
        "mean_length": fmean(answer["length"] for answer in answers),
        "empty_share": fmean(not answer["text"].strip() for answer in answers),
        "out_of_canvas_share": fmean(not answer["ended"] for answer in answers),
    }
