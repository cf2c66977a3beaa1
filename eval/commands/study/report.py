"""A study's report: study.json, with 95% intervals over seeds and prompts, and its tables, figures and page."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rainbow_padding.console import counted, say
from rainbow_padding.eval.commands.study.grid import Comparison
from rainbow_padding.eval.commands.study.plan import ArmRun, StudyPlan, places
from rainbow_padding.eval.commands.study.settings import StudySettings
from rainbow_padding.eval.core.intervals import (
    Interval,
    crossed_mean,
    crossed_share,
    crossed_share_change,
    exponentiated,
)
from rainbow_padding.eval.core.protocol import describe_protocol
from rainbow_padding.eval.report import page
from rainbow_padding.eval.report.page import Result, Section
from rainbow_padding.eval.report.plots import MEASURES, cost_chart, error_bar_chart
from rainbow_padding.eval.report.tables import Table, interval, number, percent
from rainbow_padding.eval.scoring.cells import Cell, column
from rainbow_padding.files import write_json
from rainbow_padding.flags import flatten
from rainbow_padding.method.train.metrics import read_metrics

FORMAT_VERSION = 1
RESULT_FILE = "study.json"
_COLUMNS = {
    "accuracy": "correct",
    "score": "score",
    "overlap": "overlap",
    "perplexity": "log_perplexity",
    "repetition": "repetition",
    "length": "length",
    "forward_passes": "forward_passes",
    "tokens_processed": "tokens_processed",
}
"""A measure's name in the result -> its name in an answer."""

Cells = dict[tuple[str, int, str, int], Cell]
"""By arm, seed, decoding and canvas."""


def summarise(plan: StudyPlan, settings: StudySettings, cells: Cells) -> dict[str, Any]:
    first, _ = next(iter(cells.values()))
    return {
        "format_version": FORMAT_VERSION,
        "title": plan.grid.title,
        "task": plan.questions.name,
        "protocol": plan.questions.protocol,
        "seeds": plan.seeds,
        **{name: first[name] for name in ("n", "model", "device", "dtype")},
        "flags": flatten(settings),
        "tables": [_table(plan, table, cells) for table in plan.grid.tables],
        "runs": [_run(one) for one in plan.runs],
    }


def _table(plan: StudyPlan, table: Comparison, cells: Cells) -> dict[str, Any]:
    rows = []
    for decoding, length in places(table, plan.canvases):
        baseline = table.arms[0], table.baseline_decoding or decoding
        before = [cells[baseline[0], seed, baseline[1], length] for seed in plan.seeds]
        for arm in table.arms:
            after = [cells[arm, seed, decoding, length] for seed in plan.seeds]
            row: dict[str, Any] = {"arm": arm, "decoding": decoding, "gen_length": length}
            for name in _COLUMNS:
                row[name] = _measure(name, after, None if (arm, decoding) == baseline else before)
            for name in ("empty_share", "out_of_canvas_share"):
                row[name] = np.mean([cell[name] for cell, _ in after])
            files = [cell["items_file"] for cell, _ in after]
            rows.append(row | {"settings": after[0][0]["settings"], "items_files": files})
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
    by_seed = values.mean(axis=1)
    if name == "perplexity":
        level, by_seed, change = exponentiated(level), np.exp(by_seed), change and exponentiated(change)
    low = level["low"] if name == "score" else level["low"] and max(0.0, level["low"])
    return {**level, "low": low, "by_seed": by_seed.tolist(), "change": change}


def _values(name: str, seeds: list[Cell]) -> NDArray[np.float64]:
    """[seeds, items], NaN where there is no such measure."""
    return np.array([column(items, _COLUMNS[name]) for _, items in seeds], dtype=float)


def _run(one: ArmRun) -> dict[str, Any]:
    steps = read_metrics(one.folder)

    def total(name: str) -> float | None:
        """The mean of the logged steps stands for those between them."""
        logged = [row[name] for row in steps if name in row]
        return float(np.mean(logged) * steps[-1]["step"]) if logged else None

    return {
        "arm": one.arm,
        "seed": one.seed,
        "folder": str(one.folder),
        "command": one.command_line,
        "steps": steps[-1]["step"],
        "training_seconds": total("seconds"),
        "training_passes": steps[-1].get("forward_passes"),
        "training_tokens": total("tokens"),
    }


def publish(folder: Path, result: Result, cells: Cells) -> None:
    write_json(folder / RESULT_FILE, result)
    sections, seeds = [], result["seeds"]
    for place, table in enumerate(result["tables"], start=1):
        figure, scores = folder / f"table{place}.png", _scores(table["rows"], f"table{place}")
        how = (
            f"with {table['baseline_decoding']}" if table["baseline_decoding"] else "decoded in the same way"
        )
        note = f"Changes are from {table['baseline_arm']}, {how}."
        scores.show(f"{table['title']}. {note}")
        error_bar_chart(figure, table["rows"], _measures(table["rows"]))
        tables = [scores]
        if table["rows"][0]["perplexity"]:
            tables.append(_fluency(table["rows"], f"table{place}_fluency"))
            tables[-1].show("Length and fluency")
        sections.append(Section(table["title"], [note], figure, tables))
        longest = [row for row in table["rows"] if row["gen_length"] == table["rows"][-1]["gen_length"]]
        if len(page.distinct(longest, "decoding")) > 1:
            figure = folder / f"table{place}_cost.png"
            cost_chart(figure, longest, _measures(longest)[0])
            note = f"On a canvas of {longest[0]['gen_length']}. Up and to the left is better."
            sections.append(Section(f"{table['title']}: against cost", [note], figure))
    samples = [
        (f"{arm}, {decoding}, canvas {length}", page.answer_table(items))
        for (arm, seed, decoding, length), (_, items) in sorted(cells.items())
        if seed == seeds[0]
    ]
    sections += [
        Section("Runs", folded=[("Commands and training times", _runs(result["runs"]))]),
        Section("Answers", [f"The first few of each cell, for seed {seeds[0]}."], folded=samples),
    ]
    covers = (
        "the training seed and the prompts" if len(seeds) > 1 else "the prompts, but not the training seed"
    )
    lead = [
        f"{result['model']} on {counted(result['n'], 'prompt')} of {result['task']}, in {result['dtype']} on "
        f"{result['device']}. Seeds: {', '.join(map(str, seeds))}.",
        describe_protocol(result["protocol"]),
        f"Brackets and bars are 95% intervals, which cover {covers}. None is corrected for the number of "
        "comparisons. Passes and tokens are what one answer costs.",
    ]
    say(lead[1])
    page.write_report(folder, result["title"], lead, sections)


def _scores(rows: Sequence[Result], name: str) -> Table:
    score = _measures(rows)[0]
    (heading, scale), lines = MEASURES[score], []
    for row in rows:
        by_seed = [f"{scale * value:.0f}" for value in row[score]["by_seed"]]
        lines.append(
            {
                **_place(row),
                heading: interval(row[score], scale, ".1f"),
                "By seed": " / ".join(by_seed) if len(by_seed) > 1 else "",
                "Change": interval(row[score]["change"], scale),
                "Length": "" if score == "length" else number(row["length"]["mean"]),
                "Empty %": percent(row["empty_share"]),
                "Passes": number(row["forward_passes"]["mean"]),
                "Change in passes": interval(row["forward_passes"]["change"]),
                "Tokens": f"{row['tokens_processed']['mean']:,.0f}",
            }
        )
    return Table.of(lines, text_columns=2, name=name)


def _fluency(rows: Sequence[Result], name: str) -> Table:
    lines = [
        {
            **_place(row),
            "Change in length": interval(row["length"]["change"]),
            "Cut off %": percent(row["out_of_canvas_share"]),
            "Perplexity": interval(row["perplexity"], style=".1f"),
            "Times": interval(row["perplexity"]["change"], style=".2f"),
            "Repeats %": percent(row["repetition"]["mean"]),
            "Change in repeats": interval(row["repetition"]["change"], scale=100),
        }
        for row in rows
    ]
    return Table.of(lines, text_columns=2, name=name)


def _place(row: Result) -> dict[str, str]:
    return {"Arm": row["arm"], "Decoding": row["decoding"], "Canvas": str(row["gen_length"])}


def _runs(runs: Sequence[Result]) -> Table:
    costs = {
        "Steps": "steps",
        "Tokens": "training_tokens",
        "Passes": "training_passes",
        "Seconds": "training_seconds",
    }
    rows = [
        {"Arm": run["arm"], "Command": run["command"], "Seed": str(run["seed"])}
        | {heading: "" if run[name] is None else f"{run[name]:,.0f}" for heading, name in costs.items()}
        for run in runs
    ]
    return Table.of(rows, text_columns=2, name="runs")


def _measures(rows: Sequence[Result]) -> list[str]:
    found = [name for name in MEASURES if name in _COLUMNS and rows[0][name]]
    return [name for name in found if name != "score" or "accuracy" not in found]
