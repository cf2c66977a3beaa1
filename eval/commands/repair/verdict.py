"""Does a model overflow, and has its repair done harm? Both go by paired 95% intervals over the same prompts."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, Literal

from rainbow_padding.eval.commands.diagnose.analyses import MATERIAL_SHRINK
from rainbow_padding.eval.core.intervals import crossed_share_change, paired_means
from rainbow_padding.eval.scoring.answers import Answer, text_length
from rainbow_padding.eval.scoring.cells import Cell
from rainbow_padding.eval.scoring.questions import overlap

Verdict = Literal["REPAIRED", "REGRESSED", "NOT REPAIRED", "NOT NEEDED"]
TOLERATED = {"accuracy": 0.02, "agreement": 0.1, "finished": 0.1}
"""A loss counts as harm if it is beyond noise and larger than this. Any tuning moves the wording a little."""


def overflow(good: Cell, cells: Sequence[Cell]) -> str | None:
    """How the answers fall short of the `good` ones, on the longest canvas where they do. The shortest may cut them."""
    wanted = [*map(text_length, good[1])]
    for row, answers in reversed(cells[1:] or cells):
        fitting = [min(length, row["gen_length"]) for length in wanted]
        high = paired_means(fitting, [*map(text_length, answers)])["high"]
        if row["mean_length"] < (1 - MATERIAL_SHRINK) * fmean(fitting) and high is not None and high < 0:
            return (
                f"on a canvas of {row['gen_length']}, answers have {row['mean_length']:.1f} tokens, "
                f"against {fmean(wanted):.1f} in small blocks"
            )
    return None


def scores(good: Cell, answers: Sequence[Answer]) -> dict[str, list[float]]:
    """For each answer, from 0 to 1. The first measure is accuracy if there is a grader, and else agreement."""
    finished = {"finished": [float(answer["ended"]) for answer in answers]}
    if answers[0]["correct"] is not None:
        return {"accuracy": [float(answer["correct"]) for answer in answers]} | finished
    pairs = zip(answers, good[1], strict=True)
    return {"agreement": [overlap(answer["text"], wanted["text"]) for answer, wanted in pairs]} | finished


def changes(good: Cell, before: Sequence[Cell], after: Sequence[Cell]) -> list[dict[str, Any]]:
    """After minus before, for each canvas and measure."""
    found = []
    for (row, old), (_, new) in zip(before, after, strict=True):
        for (measure, then), now in zip(scores(good, old).items(), scores(good, new).values(), strict=True):
            change = (
                paired_means(then, now) if measure == "agreement" else crossed_share_change([then], [now])
            )
            is_harm = (
                change["high"] is not None and change["high"] < 0 and change["mean"] < -TOLERATED[measure]
            )
            means = {"before": fmean(then), "after": fmean(now)}
            found.append(
                {
                    "gen_length": row["gen_length"],
                    "measure": measure,
                    **means,
                    "change": change,
                    "is_harm": is_harm,
                }
            )
    return found


def judge(good: Cell, before: Sequence[Cell], after: Sequence[Cell]) -> tuple[Verdict, str]:
    """The verdict and its reason. `after` is empty for a model that did not overflow."""
    if not after:
        return "NOT NEEDED", f"answers keep their length on canvases of up to {before[-1][0]['gen_length']}"
    if harms := [one for one in changes(good, before, after) if one["is_harm"]]:
        worst = min(harms, key=lambda one: one["change"]["mean"])
        fall = f"from {worst['before']:.0%} to {worst['after']:.0%}"
        return "REGRESSED", f"on a canvas of {worst['gen_length']}, {worst['measure']} fell {fall}"
    if still := overflow(good, after):
        return "NOT REPAIRED", f"still, {still}"
    (old, _), (new, _) = before[-1], after[-1]
    return "REPAIRED", (
        f"on a canvas of {new['gen_length']}, answers went from {old['mean_length']:.1f} to {new['mean_length']:.1f} "
        "tokens, and no canvas shows harm"
    )
