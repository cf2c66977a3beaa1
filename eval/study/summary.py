"""What study.json holds: each table's rows, with 95% intervals over seeds and prompts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rainbow_padding.eval.scoring.intervals import Interval, crossed_mean, crossed_share, crossed_share_change
from rainbow_padding.eval.study.grid import Comparison
from rainbow_padding.eval.study.plan import Plan, Run, places
from rainbow_padding.eval.study.settings import StudySettings
from rainbow_padding.eval.sweep import Cell
from rainbow_padding.flags import flatten
from rainbow_padding.method.train.metrics import read_metrics

FORMAT_VERSION = 1
RESULT_FILE = "study.json"
MEASURES = {
    "accuracy": "correct",
    "overlap": "overlap",
    "length": "length",
    "forward_passes": "forward_passes",
    "tokens_processed": "tokens_processed",
}
"""Name in the result -> name in an item."""

Cells = dict[tuple[str, int, str, int], Cell]
"""By arm, seed, decoding and canvas."""


def summarise(plan: Plan, settings: StudySettings, cells: Cells) -> dict[str, Any]:
    first, _ = next(iter(cells.values()))
    return {
        "format_version": FORMAT_VERSION,
        "title": plan.grid.title,
        "task": plan.questions.name,
        "seeds": plan.seeds,
        **{name: first[name] for name in ("n", "model", "device", "dtype")},
        "flags": flatten(settings),
        "tables": [_table(plan, table, cells) for table in plan.grid.tables],
        "runs": [_run(one) for one in plan.runs],
    }


def _table(plan: Plan, table: Comparison, cells: Cells) -> dict[str, Any]:
    rows = []
    for decoding, length in places(table, plan.canvases):
        baseline = table.arms[0], table.baseline_decoding or decoding
        before = [cells[baseline[0], seed, baseline[1], length] for seed in plan.seeds]
        for arm in table.arms:
            after = [cells[arm, seed, decoding, length] for seed in plan.seeds]
            rows.append(
                {"arm": arm, "decoding": decoding, "gen_length": length}
                | {
                    name: _measure(name, after, None if (arm, decoding) == baseline else before)
                    for name in MEASURES
                }
                | {
                    name: np.mean([row[name] for row, _ in after])
                    for name in ("empty_share", "out_of_canvas_share")
                }
                | {
                    "settings": after[0][0]["settings"],
                    "items_files": [row["items_file"] for row, _ in after],
                }
            )
    return {
        "title": table.title,
        "baseline_arm": table.arms[0],
        "baseline_decoding": table.baseline_decoding,
        "rows": rows,
    }


def _measure(name: str, seeds: list[Cell], baseline: list[Cell] | None) -> dict[str, Any] | None:
    """A change is paired: the same seed on the same prompt."""
    values = _values(name, seeds)
    if np.isnan(values).any():
        return None
    is_share = name == "accuracy"
    level = crossed_share(values) if is_share else crossed_mean(values)
    change: Interval | None = None
    if baseline:
        before = _values(name, baseline)
        change = crossed_share_change(before, values) if is_share else crossed_mean(values - before)
    low = level["low"] and max(0.0, level["low"])
    return {**level, "low": low, "by_seed": values.mean(axis=1).tolist(), "change": change}


def _values(name: str, seeds: list[Cell]) -> NDArray[np.float64]:
    """[seeds, items], NaN where there is no such measure."""
    return np.array([[item[MEASURES[name]] for item in items] for _, items in seeds], dtype=float)


def _run(one: Run) -> dict[str, Any]:
    steps = read_metrics(one.folder)
    return {
        "arm": one.arm,
        "seed": one.seed,
        "folder": str(one.folder),
        "command": one.command_line,
        "steps": steps[-1]["step"],
        # The mean of the logged steps stands for those between them.
        "training_seconds": np.mean([row["seconds"] for row in steps]) * steps[-1]["step"],
    }
