"""Write the report of a study: study.json, with intervals over seeds and prompts, and its tables, figures and page."""

import re
import shlex
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from rainbow_padding.console import counted, say
from rainbow_padding.eval.commands.study.grid import Comparison
from rainbow_padding.eval.commands.study.plan import ArmRun, StudyPlan
from rainbow_padding.eval.core import intervals
from rainbow_padding.eval.core.protocol import describe_protocol
from rainbow_padding.eval.core.results import Cell
from rainbow_padding.eval.report import page
from rainbow_padding.eval.report.page import Result, Section
from rainbow_padding.eval.report.plots import MEASURES, cost_chart, error_bar_chart
from rainbow_padding.eval.report.tables import Entry, Table, interval, number, percent
from rainbow_padding.files import write_json
from rainbow_padding.flags import flatten, override
from rainbow_padding.method.sampler.cost import decoding_work
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.method.train.metrics import read_metrics

FORMAT_VERSION = 1
RESULT_FILE = "study.json"
_DRAWN = [name for name in MEASURES if name != "empty_share"]
_MEASURES = [*_DRAWN, "repetition", "tokens_processed"]
_COLUMNS = {"accuracy": "correct", "perplexity": "log_perplexity"}
"""An answer's row has these measures under other names."""

Cells = dict[tuple[str, int, str, int], Cell]
"""A study's cells are keyed by arm, seed, decoding and canvas."""


def summarise(plan: StudyPlan, cells: Cells) -> dict[str, Any]:
    """Return what study.json holds."""
    first = next(iter(cells.values())).summary()
    return {
        "format_version": FORMAT_VERSION,
        "title": plan.grid.title,
        "task": plan.questions.name,
        "seeds": plan.seeds,
        **{name: first[name] for name in ("protocol", "n", "left_out", "model", "device", "dtype")},
        "flags": flatten(plan.settings),
        "tables": [_table(plan, table, cells) for table in plan.grid.tables],
        "runs": [_run(run) for run in plan.runs],
    }


def _table(plan: StudyPlan, table: Comparison, cells: Cells) -> dict[str, Any]:
    rows = []
    for (decoding, length), arm in product(table.places(plan.canvases), table.arms):
        baseline_decoding = table.baseline_decoding or decoding
        baseline = [cells[table.arms[0], seed, baseline_decoding, length] for seed in plan.seeds]
        by_seed = [cells[arm, seed, decoding, length] for seed in plan.seeds]
        row: dict[str, Any] = {"arm": arm, "decoding": decoding, "gen_length": length}
        row |= {name: _measure(name, by_seed, baseline) for name in _MEASURES}
        for name in ("empty_share", "out_of_canvas_share"):
            row[name] = np.mean([cell.summary()[name] for cell in by_seed])
        row["settings"] = by_seed[0].description["settings"]
        row["items_files"] = [cell.description["items_file"] for cell in by_seed]
        rows.append(row)
    baselines = {"baseline_arm": table.arms[0], "baseline_decoding": table.baseline_decoding}
    return {"title": table.title, **baselines, "rows": rows}


def _measure(name: str, by_seed: list[Cell], baseline: list[Cell]) -> dict[str, Any] | None:
    """Return a measure's mean and its change, which is paired: the same seed on the same prompt."""
    column = _COLUMNS.get(name, name)
    if any(cell.mean(column) is None for cell in (*by_seed, *baseline)):
        return None
    values = np.array([cell.column(column) for cell in by_seed], dtype=float)  # [seeds, items]
    before = np.array([cell.column(column) for cell in baseline], dtype=float)
    means = values.mean(axis=1)
    lowest, highest = _possible_values(name, [*by_seed, *baseline])
    level = intervals.within(intervals.crossed_mean(values), lowest, highest)
    change = intervals.within(intervals.crossed_mean(values - before), lowest - highest, highest - lowest)
    if name == "accuracy":
        level = intervals.crossed_share(values)
        change = intervals.crossed_share_change(before, values)
    elif name == "perplexity":
        level = intervals.exponentiated(level)
        change = intervals.exponentiated(change)
        means = np.exp(means)
    return {**level, "by_seed": means.tolist(), "change": None if by_seed[0] is baseline[0] else change}


def _possible_values(name: str, cells: list[Cell]) -> tuple[float, float]:
    """Return the lowest and the highest mean that a measure can have. A task's score is a share if it looks it."""
    if name == "score" and not all(0 <= score <= 1 for cell in cells for score in cell.column(name)):
        return -np.inf, np.inf
    samplers = [override(SamplerSettings(), cell.description["settings"]) for cell in cells]
    costs = [decoding_work(sampler, cells[0].questions.lengths) for sampler in samplers]
    highest = {
        "length": samplers[0].gen_length,
        "forward_passes": max(cost.passes / cost.answers for cost in costs),
        "tokens_processed": max(cost.tokens / cost.answers for cost in costs),
        "perplexity": np.inf,
    }
    return 0, highest.get(name, 1)


def _run(run: ArmRun) -> dict[str, Any]:
    steps = read_metrics(run.folder)
    row = {"arm": run.arm, "seed": run.seed, "folder": str(run.folder), "command": run.command_line}
    row |= {"test_rows_left_out": run.test_rows, "steps": steps[-1]["step"]}
    for name in ("seconds", "tokens"):  # the mean of the logged steps stands for those between them
        logged = [step[name] for step in steps if name in step]
        row[f"training_{name}"] = float(np.mean(logged) * steps[-1]["step"]) if logged else None
    return row | {"training_passes": steps[-1].get("forward_passes")}


def publish(folder: Path, result: Result, cells: Cells) -> None:
    """Write study.json, the figures and the page, and print the tables."""
    write_json(folder / RESULT_FILE, result)
    seeds = result["seeds"]
    sections: list[Section] = []
    for place, table in enumerate(result["tables"], start=1):
        sections += _sections(table, folder, f"table{place}")
    runs = Table.of([_run_row(run) for run in result["runs"]], text_columns=2, name="runs")
    shown = [cells[key] for key in sorted(cells) if key[1] == seeds[0]]
    samples = [(cell.label, page.answer_table(cell.rows)) for cell in shown]
    sections.append(Section("Runs", folded=[("Commands and training times", runs)]))
    sections.append(Section("Answers", [f"The first few of each cell, for seed {seeds[0]}."], folded=samples))
    covers = "the training seed and the prompts" if seeds[1:] else "the prompts, but not the training seed"
    lead = [
        f"{page.without_folders(result['model'])} on {counted(result['n'], 'prompt')} of {result['task']}, "
        f"in {result['dtype']} on {result['device']}. Seeds: {', '.join(map(str, seeds))}.",
        describe_protocol(result["protocol"]),
        f"Brackets and bars are 95% intervals of the mean, which cover {covers}. They are Student's, cut to the "
        "possible values, all of which they may span with two or three seeds. None is corrected for the number of "
        "comparisons. Passes and tokens are what one answer costs.",
    ]
    if test_rows := max(run["test_rows_left_out"] for run in result["runs"]):
        lead.append(f"Left out of training: {counted(test_rows, 'row')} of the data with a test prompt.")
    say("\n".join(lead[1:]))
    page.write_report(folder, result["title"], lead, sections)


def _sections(table: Result, folder: Path, name: str) -> Iterator[Section]:
    """Print and draw one of the grid's tables, and its scores against cost if it has several decodings."""
    rows = table["rows"]
    measures = [measure for measure in _DRAWN if rows[0][measure]]
    if measures[:2] == ["accuracy", "score"]:
        measures.remove("score")
    how = f"with {table['baseline_decoding']}" if table["baseline_decoding"] else "decoded in the same way"
    note = f"Changes are from {table['baseline_arm']}, {how}."
    tables = [Table.of([_score_row(row, measures[0]) for row in rows], text_columns=2, name=name)]
    tables[0].show(f"{table['title']}. {note}")
    if "perplexity" in measures:
        tables.append(Table.of([_fluency_row(row) for row in rows], text_columns=2, name=f"{name}_fluency"))
        tables[1].show("Length and fluency")
    error_bar_chart(folder / f"{name}.png", rows, measures)
    yield Section(table["title"], [note], folder / f"{name}.png", tables)
    longest = [row for row in rows if row["gen_length"] == rows[-1]["gen_length"]]
    if len(page.distinct(longest, "decoding")) > 1:
        cost_chart(folder / f"{name}_cost.png", longest, measures[0])
        note = f"On a canvas of {longest[0]['gen_length']}. Up and to the left is better."
        yield Section(f"{table['title']}: against cost", [note], folder / f"{name}_cost.png")


def _score_row(row: Result, measure: str) -> dict[str, Entry]:
    heading, scale = MEASURES[measure]
    by_seed = [f"{scale * value:.0f}" for value in row[measure]["by_seed"]]
    return _place(row) | {
        heading: interval(row[measure], scale, ".1f"),
        "By seed": " / ".join(by_seed) if len(by_seed) > 1 else "",
        "Change": interval(row[measure]["change"], scale),
        "Length": "" if measure == "length" else number(row["length"]["mean"]),
        "Empty %": percent(row["empty_share"]),
        "Passes": number(row["forward_passes"]["mean"]),
        "Change in passes": interval(row["forward_passes"]["change"]),
        "Tokens": number(row["tokens_processed"]["mean"], style=",.0f"),
    }


def _fluency_row(row: Result) -> dict[str, Entry]:
    return _place(row) | {
        "Change in length": interval(row["length"]["change"]),
        "Cut off %": percent(row["out_of_canvas_share"]),
        "Perplexity": interval(row["perplexity"], style=".1f"),
        "Times": interval(row["perplexity"]["change"], style=".2f"),
        "Repeats %": percent(row["repetition"]["mean"]),
        "Change in repeats": interval(row["repetition"]["change"], scale=100),
    }


def _place(row: Result) -> dict[str, Entry]:
    return {"Arm": row["arm"], "Decoding": row["decoding"], "Canvas": row["gen_length"]}


def _run_row(run: Result) -> dict[str, Entry]:
    costs = {name: run[f"training_{name.lower()}"] for name in ("Tokens", "Passes", "Seconds")}
    # The page is passed on, so of an absolute path only the last name is left.
    words = [re.sub(r"(^|=)/.*/(?=.)", r"\1", word) for word in shlex.split(run["command"])]
    row = {"Arm": run["arm"], "Command": shlex.join(words), "Seed": run["seed"], "Steps": run["steps"]}
    return row | {name: number(cost, style=",.0f") for name, cost in costs.items()}
