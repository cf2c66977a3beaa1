"""One rule says whether a model overflows. It is this project's, and not the paper's.

More room is no reason to write less, so answers that shrink as the canvas grows are the fault itself. Revealing
<eos> first is its cause, which can be there before any harm shows.
"""

from itertools import combinations
from statistics import fmean
from typing import Literal

from rainbow_padding.eval.core.intervals import paired_means
from rainbow_padding.eval.core.results import Cell
from rainbow_padding.models.spec import ModelSpec

MATERIAL_SHRINK = 0.1
MAJORITY = 0.5
Verdict = Literal["overflow", "at risk", "no overflow", "inconclusive"]


def judge(cells: list[Cell], spec: ModelSpec) -> tuple[Verdict, str]:
    """Return the verdict and its reason, from a model's cells on two or more canvases in rising order."""
    falls = [pair for pair in combinations(cells, 2) if clearly_shrinks(*pair)]
    short_cell, long_cell = max(falls, key=lambda pair: _fall(*pair), default=(cells[0], cells[-1]))
    short = short_cell.summary()
    long = long_cell.summary()
    canvas = long["gen_length"]
    share = early_share(long_cell, spec)
    early = f"<eos> is {share:.0%} of the tokens revealed early"
    lengths = (
        f"from {short['mean_length']:.1f} to {long['mean_length']:.1f} tokens "
        f"as the canvas grows from {short['gen_length']} to {canvas}"
    )
    if falls:
        return "overflow", f"answers shrink {lengths}, and {early}"
    if long["empty_share"] >= MAJORITY:
        reason = f"{long['empty_share']:.0%} of the answers on a canvas of {canvas} are empty, and {early}"
        return "overflow" if share >= MAJORITY else "inconclusive", reason
    if share >= MAJORITY:
        return "at risk", f"{early}, but answers do not clearly shrink: they go {lengths}"
    if long["out_of_canvas_share"] >= MAJORITY:
        return "inconclusive", f"most answers run past {canvas} tokens; try longer canvases or a tuned model"
    if shrinks(short_cell, long_cell):
        return "inconclusive", f"answers shrink {lengths}, which is within noise; try more prompts"
    return "no overflow", f"answers go {lengths}, and {early}"


def shrinks(before: Cell, after: Cell) -> bool:
    return _fall(before, after) > MATERIAL_SHRINK * fmean(before.column("length"))


def clearly_shrinks(before: Cell, after: Cell) -> bool:
    """Tell whether the answers shrink, with a paired 95% interval that is all below zero."""
    high = paired_means(before.column("length"), after.column("length"))["high"]
    return shrinks(before, after) and high is not None and high < 0


def early_share(cell: Cell, spec: ModelSpec) -> float:
    """Return the share of <eos> among the tokens revealed in the first half of the steps.

    Under a ban on pads, the steps after the text is final do not count: they fill the tail with second choices.
    """
    is_eos: list[bool] = []
    for answer in cell.generations:
        last_step = (step_count(cell) - 1) // 2
        if cell.description["settings"]["ban_pads"]:
            last_step = min(last_step, max(answer.reveal_step[: answer.length + 1]))
        reveals = zip(answer.canvas, answer.reveal_step, strict=True)
        is_eos += [token in spec.tokens.stops for token, step in reveals if 0 <= step <= last_step]
    return fmean(is_eos) if is_eos else 0.0


def step_count(cell: Cell) -> int:
    """Return the number of steps, of which each block takes at least one."""
    return int(max(cell.description["settings"]["steps"], cell.description["blocks"]))


def _fall(before: Cell, after: Cell) -> float:
    return fmean(before.column("length")) - fmean(after.column("length"))
