"""The verdict of a repair. Harm is judged by paired 95% intervals over the same prompts."""

from statistics import fmean
from typing import Any

from rainbow_padding.eval.core import overflow
from rainbow_padding.eval.core.intervals import crossed_share_change, paired_means
from rainbow_padding.eval.core.questions import overlap
from rainbow_padding.eval.core.results import Cell
from rainbow_padding.models.spec import ModelSpec

TOLERANCES = {"accuracy": 0.02, "agreement": 0.1, "finished": 0.1}
"""A loss counts as harm if it is beyond noise and larger than this. Any tuning moves the wording a little."""


def judge(good: Cell, before: list[Cell], after: list[Cell], spec: ModelSpec) -> dict[str, Any]:
    """Return the verdict with its evidence, as repair.json holds them. `after` is empty if nothing was trained."""
    judged_by = "accuracy" if good.questions.has_accuracy else "agreement"
    changes = [
        _change(measure, good, old, new)
        for measure in (judged_by, "finished")
        for old, new in zip(before, after, strict=False)
    ]
    harms = [change for change in changes if change["is_harm"]]
    diagnosis, reason = overflow.judge(after or before, spec)
    if harms:
        worst = min(harms, key=lambda change: change["change"]["mean"])
        verdict = "REGRESSED"
        reason = "on a canvas of {gen_length}, {measure} fell from {before:.0%} to {after:.0%}".format(
            **worst
        )
    elif diagnosis == "overflow":
        verdict = "NOT REPAIRED"
    elif after:
        verdict = "REPAIRED"
        reason = (
            f"on a canvas of {after[-1].description['gen_length']}, answers went from {before[-1].mean('length'):.1f} "
            f"to {after[-1].mean('length'):.1f} tokens, and no canvas shows harm"
        )
    else:
        verdict = "NOT NEEDED"
    return {"verdict": verdict, "reason": reason, "judged_by": judged_by, "changes": changes}


def _scores(measure: str, good: Cell, cell: Cell) -> list[float]:
    if measure == "agreement":
        return list(map(overlap, cell.column("text"), good.column("text")))
    return list(map(float, cell.column("correct" if measure == "accuracy" else "ended")))


def _change(measure: str, good: Cell, before: Cell, after: Cell) -> dict[str, Any]:
    old = _scores(measure, good, before)
    new = _scores(measure, good, after)
    change = paired_means(old, new) if measure == "agreement" else crossed_share_change([old], [new])
    return {
        "gen_length": after.description["gen_length"],
        "measure": measure,
        "before": fmean(old),
        "after": fmean(new),
        "change": change,
        "is_harm": change["high"] is not None
        and change["high"] < 0
        and change["mean"] < -TOLERANCES[measure],
    }
