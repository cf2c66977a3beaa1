"""An answer as a row of a file, and the statistics of such rows. Every command that decodes uses these."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from rainbow_padding.method.sampler.loop import Generation

Answer = dict[str, Any]


def answer_row(answer: Generation) -> Answer:
    names = ("text", "length", "forward_passes", "ended", "pad_count", "tokens_processed")
    return {name: getattr(answer, name) for name in names} | {"canvas_length": len(answer.canvas)}


def text_length(answer: Mapping[str, Any]) -> int:
    """The paper's length, less the pads in it. A model that skips <eos> would else seem to fill its canvas."""
    return int(answer["length"] - answer.get("pad_count", 0))  # the cells of release 0.1.0 count no pads


def length_statistics(answers: Sequence[Answer]) -> dict[str, float]:
    """A score says little without these: overflow shows as short and empty answers."""
    return {
        "mean_length": fmean(map(text_length, answers)),
        "empty_share": fmean(not answer["text"].strip() for answer in answers),
        "out_of_canvas_share": fmean(not answer["ended"] for answer in answers),
    }
