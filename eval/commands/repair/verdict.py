"""Decide the verdict of a repair. Harm is judged by paired 95% intervals over the same prompts."""

from statistics import fmean
from typing import Any

from rainbow_padding.eval.core import overflow
from rainbow_padding.eval.core.intervals import crossed_share_change, paired_means
from rainbow_padding.eval.core.questions import overlap
from rainbow_padding.eval.core.results import Cell, text_length
from rainbow_padding.models.spec import ModelSpec

TOLERANCES = {"accuracy": 0.02, "agreement": 0.1, "finished": 0.1}
"""A loss counts as harm if it is beyond noise and larger than this. Any tuning moves the wording a little."""
SHORT_ANSWER = 32
"""Answers of up to this many tokens are held to the tolerance of accuracy, since one word may be all that is wrong."""
SAME_WORDING = 0.75
"""If two decodings of a model overlap this much, its wording is fixed, and tuning should keep it."""
RAMBLING = 1.5
"""Answers ramble if doubling the canvas multiplies their length by more than this."""
_HARM = "on a canvas of {gen_length}, {measure} fell from {before:.0%} to {after:.0%}"


def finished_lengths(cell: Cell) -> list[int]:
    return [text_length(row) for row in cell.rows if row["ended"]]


def finished_text(cell: Cell) -> int:
    return sum(finished_lengths(cell))


def judge(
    small: Cell, before: list[Cell], after: list[Cell], spec: ModelSpec, growth: float
) -> dict[str, Any]:
    """Return the verdict with its evidence, as repair.json holds them. `after` is empty if nothing was trained.

    Agreement is with the model's own answers in `small` blocks, whose length grew by the factor `growth` when their
    canvas was last doubled. Those of its best canvas count too if they are short, and either their wording is fixed
    or small blocks ramble. Otherwise no tuning would keep them, and a cure of stunted answers would look like harm.
    """
    judged_by = "accuracy" if small.questions.has_accuracy else "agreement"
    best = max(before, key=finished_text)
    is_short = fmean(best.column("length")) <= SHORT_ANSWER
    is_fixed = fmean(_scores("agreement", [small], best)) >= SAME_WORDING
    references = [small, best] if is_short and (is_fixed or growth > RAMBLING) else [small]
    pairs = list(zip(before, after, strict=False))
    changes = [_change(measure, references, *pair) for measure in (judged_by, "finished") for pair in pairs]
    diagnosis, reason = overflow.judge(after or before, spec)
    verdict = "REPAIRED" if after else "NOT NEEDED"
    if harms := [change for change in changes if change["is_harm"]]:
        worst = min(harms, key=lambda change: change["change"]["mean"])
        verdict = "REGRESSED"
        reason = _HARM.format_map(worst)
    elif diagnosis in ("overflow", "inconclusive"):
        verdict = "NOT REPAIRED"
    elif after:
        reason = (
            f"on a canvas of {after[-1].description['gen_length']}, answers went from {before[-1].mean('length'):.1f} "
            f"to {after[-1].mean('length'):.1f} tokens, and no canvas shows harm"
        )
    return {"verdict": verdict, "reason": reason, "judged_by": judged_by, "changes": changes}


def _scores(measure: str, references: list[Cell], cell: Cell) -> list[float]:
    if measure != "agreement":
        return list(map(float, cell.column("correct" if measure == "accuracy" else "ended")))
    scores = []
    for row, *own_rows in zip(cell.rows, *(reference.rows for reference in references), strict=True):
        if texts := [own_row["text"] for own_row in own_rows if own_row["ended"]]:
            scores.append(max(overlap(row["text"], text) for text in texts))
    return scores


def _change(measure: str, references: list[Cell], before: Cell, after: Cell) -> dict[str, Any]:
    old = _scores(measure, references, before)
    new = _scores(measure, references, after)
    change = paired_means(old, new) if measure == "agreement" else crossed_share_change([old], [new])
    tolerance = TOLERANCES["accuracy" if measure == "agreement" and len(references) > 1 else measure]
    return {
        "gen_length": after.description["gen_length"],
        "measure": measure,
        "before": fmean(old),
        "after": fmean(new),
        "change": change,
        "is_harm": (change["high"] or 0) < 0 and change["mean"] < -tolerance,
    }
