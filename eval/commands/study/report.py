"""Write the report of a study: study.json, with intervals over seeds and prompts, and its tables, figures and page."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from rainbow_padding.budget import recorded_flags
from rainbow_padding.console import counted, say
from rainbow_padding.eval.commands.study.grid import Comparison
from rainbow_padding.eval.commands.study.plan import ArmRun, StudyPlan
from rainbow_padding.eval.core.intervals import describe_intervals
from rainbow_padding.eval.core.protocol import describe_protocol
from rainbow_padding.eval.core.results import Cell, measure
from rainbow_padding.eval.report import page
from rainbow_padding.eval.report.page import Result, Section
from rainbow_padding.eval.report.plots import MEASURES, cost_chart, error_bar_chart
from rainbow_padding.eval.report.tables import Entry, Table, interval, number
from rainbow_padding.files import write_json
from rainbow_padding.method.train.metrics import read_metrics
from rainbow_padding.method.train.run_folder import trained_step
from rainbow_padding.models.record import STARTING_ADAPTER, run_folder

FORMAT_VERSION = 1
RESULT_FILE = "study.json"
_DRAWN = ("accuracy", "score", "overlap", "perplexity", "length", "forward_passes")
_SHARES = ("empty_share", "out_of_canvas_share")
_FLUENCY = ("perplexity", "repetition", "length", "out_of_canvas_share")
_EQUAL_WITHIN = 0.02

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
        "left_out": plan.questions.left_out,
        **{name: first[name] for name in ("protocol", "n", "model", "device", "dtype")},
        "flags": recorded_flags(plan.settings),
        "tables": [_table(plan, table, cells) for table in plan.grid.tables],
        "runs": [_run(run) for run in plan.runs],
        "untrained": [model.describe() for model in plan.models.values()],
    }


def _table(plan: StudyPlan, table: Comparison, cells: Cells) -> dict[str, Any]:
    def of_seeds(arm: str, decoding: str, length: int) -> list[Cell]:
        """An untrained arm has a single cell, unless its decoding is random."""
        keys = [(arm, seed, plan.label(decoding), length) for seed in plan.seeds]
        return [cells[key] for key in keys if key in cells]

    rows = []
    for (decoding, length), arm in product(table.places(plan.canvases), table.arms):
        by_seed = of_seeds(arm, decoding, length)
        row: dict[str, Any] = {"arm": arm, "decoding": decoding, "gen_length": length}
        row["decoding_label"] = plan.label(decoding)
        row |= measure(by_seed, of_seeds(table.arms[0], table.baseline_decoding or decoding, length))
        for name in _SHARES:
            row[name] = np.mean([cell.summary()[name] for cell in by_seed])
        row["settings"] = by_seed[0].description["settings"]
        row["items_files"] = [cell.description["items_file"] for cell in by_seed]
        rows.append(row)
    baselines = {"baseline_arm": table.arms[0], "baseline_decoding": table.baseline_decoding}
    main_score = [name for name in ("accuracy", "score", "overlap") if rows[0][name]][:1]
    paper = {"metrics": table.metrics or [*main_score, "length"], "caption": _caption(plan, table, rows)}
    return {"title": table.title, **baselines, **paper, "rows": rows}


def _caption(plan: StudyPlan, table: Comparison, rows: list[dict[str, Any]]) -> str:
    prompts = f"{counted(len(plan.questions.entries), 'prompt')} of {plan.questions.name}"
    decoding = table.baseline_decoding and plan.label(table.baseline_decoding)
    spec = plan.base.spec
    model = f"{spec.name} with {spec.adapter.name}" if spec.adapter else spec.name
    text = f"{table.title}: {model} on {prompts}. "
    text += (
        f"Changes are from {table.arms[0]}, {f'with {decoding}' if decoding else 'decoded in the same way'}. "
    )
    text += describe_intervals(max(len(row["items_files"]) for row in rows))
    if untrained := ", ".join(arm for arm in table.arms if arm in plan.models):
        text += f" No training seed is varied for {untrained}."
    tokens = {arm: _tokens_of(plan, arm) for arm in table.arms}
    known = [count for count in tokens.values() if count]
    verdict = "Training tokens"
    if known and max(known) > (1 + _EQUAL_WITHIN) * min(known):
        verdict = "The arms trained on unequal numbers of tokens"
    elif known[1:] and None not in tokens.values():
        verdict = f"The trained arms had equal numbers of tokens, to within {_EQUAL_WITHIN:.0%}"
    counts = [f"{arm}: {'not known' if count is None else f'{count:,.0f}'}" for arm, count in tokens.items()]
    return f"{text} {verdict} ({'; '.join(counts)})."


def _tokens_of(plan: StudyPlan, name: str) -> float | None:
    """Return the mean tokens of SFT that lie between the study's model and an arm, or None if that is not known."""
    arm = plan.grid.arms[name]
    if arm.is_trained:
        counts = [_costs(run.folder)["training_tokens"] for run in plan.runs if run.arm == name]
        before = _tokens_of(plan, arm.start) if arm.start else 0
        return None if before is None or None in counts else before + float(np.mean(counts))
    spec = plan.models[name].spec
    if not spec.adapter or spec.adapter == plan.base.spec.adapter:
        return 0
    folder = run_folder(spec.adapter)
    if plan.base.spec.adapter or (folder / STARTING_ADAPTER).exists():  # it started from other weights
        return None
    tokens: float | None = _costs(folder, trained_step(spec))["training_tokens"]
    return tokens


def _run(run: ArmRun) -> dict[str, Any]:
    row = {"arm": run.arm, "seed": run.seed, "folder": str(run.folder), "command": run.command_line}
    return row | {"test_rows_left_out": run.test_rows} | _costs(run.folder)


def _costs(folder: Path, last_step: int | None = None) -> dict[str, Any]:
    steps = read_metrics(folder, last_step or np.inf) or [{"step": None}]
    costs = {"steps": last_step or steps[-1]["step"]}
    for name in ("seconds", "tokens"):  # the mean of the logged steps stands for those between them
        logged = [step[name] for step in steps if name in step]
        costs[f"training_{name}"] = float(np.mean(logged) * costs["steps"]) if logged else None
    return costs | {"training_passes": steps[-1].get("forward_passes")}


def publish(folder: Path, result: Result, cells: Cells) -> None:
    """Write study.json, the figures and the page, and print the tables."""
    write_json(folder / RESULT_FILE, result)
    seeds = result["seeds"]
    sections: list[Section] = []
    for place, table in enumerate(result["tables"], start=1):
        sections += _sections(table, folder, f"table{place}")
    if result["runs"]:
        runs = Table.of([_run_row(run) for run in result["runs"]], text_columns=2, name="runs")
        sections.append(Section("Runs", folded=[("Commands and training times", runs)]))
    if result["untrained"]:
        sections.append(Section("Not trained by the study", tables=[page.model_table(result["untrained"])]))
    shown = [cells[key] for key in sorted(cells) if key[1] == seeds[0]]
    samples = [(cell.label, page.answer_table(cell.rows)) for cell in shown]
    sections.append(Section("Answers", [f"The first few of each cell, for seed {seeds[0]}."], folded=samples))
    lead = [
        f"{page.without_folders(result['model'])} on {counted(result['n'], 'prompt')} of {result['task']}, "
        f"in {result['dtype']} on {result['device']}. Seeds: {', '.join(map(str, seeds))}.",
        describe_protocol(result["protocol"]),
        "Bars are the tables' intervals, which with two or three seeds may span all possible values. "
        "Passes and tokens are what one answer costs.",
    ]
    if test_rows := max((run["test_rows_left_out"] for run in result["runs"]), default=0):
        lead.append(f"Left out of training: {counted(test_rows, 'row')} of the data with a test prompt.")
    say("\n".join(lead[1:]))
    page.write_report(folder, result["title"], lead, sections)


def _sections(table: Result, folder: Path, name: str) -> Iterator[Section]:
    """Print and draw one of the grid's tables, and its scores against cost if it has several decodings."""
    rows = [row | {"decoding": row["decoding_label"]} for row in table["rows"]]
    measures = [name for name, value in rows[0].items() if isinstance(value, dict) and name != "settings"]
    drawn = [key for key in _DRAWN if key in measures and not (key == "score" and "accuracy" in measures)]
    parts = ("mean", "change")
    tables = [replace(_by_canvas(rows, table["metrics"], parts, name), caption=table["caption"])]
    if "perplexity" in measures:
        tables.append(_by_canvas(rows, _FLUENCY, parts, f"{name}_fluency"))
    for shown in tables:
        shown.show(f"{table['title']} (report_{shown.name}.tex)")
    say(table["caption"])
    error_bar_chart(folder / f"{name}.png", rows, drawn)
    everything = _by_canvas(rows, [*measures, *_SHARES], (*parts, "by seed"), f"{name}_measures")
    yield Section(table["title"], [], folder / f"{name}.png", tables, [("Every measure", everything)])
    longest = [row for row in rows if row["gen_length"] == rows[-1]["gen_length"]]
    if len(page.distinct(longest, "decoding")) > 1:
        cost_chart(folder / f"{name}_cost.png", longest, drawn[0])
        note = f"On a canvas of {longest[0]['gen_length']}. Up and to the left is better."
        yield Section(f"{table['title']}: against cost", [note], folder / f"{name}_cost.png")


def _by_canvas(rows: Sequence[Result], measures: Sequence[str], parts: Sequence[str], name: str) -> Table:
    """Return a table with arms down and canvases across. Each part of each measure is a group of its rows."""
    lines: dict[tuple[Entry, ...], dict[str, Entry]] = {}
    for key, part, row in product(measures, parts, rows):
        heading, entry = _entry(row, key, part)
        if entry:
            decoding = "" if page.distinct(rows, "decoding") == ["default"] else row["decoding"]
            place: dict[str, Entry] = {"Measure": heading, "Arm": row["arm"], "Decoding": decoding}
            lines.setdefault(tuple(place.values()), place)[f"Canvas {row['gen_length']}"] = entry
    return Table.of(list(lines.values()), text_columns=3, name=name)


def _entry(row: Result, key: str, part: str) -> tuple[str, Entry]:
    """Return the heading and the entry of a measure's mean, its change, or its mean by seed."""
    heading, scale = MEASURES.get(key, (key, 1))
    style = ".1f" if key in MEASURES else ".3f"
    estimate = row.get(key)
    if estimate is None or isinstance(estimate, float):  # a share of _SHARES has no interval
        return heading, number(estimate if part == "mean" else None, scale=scale)
    if part == "by seed":
        return f"{heading}, by seed", " / ".join(format(scale * mean, style) for mean in estimate["by_seed"])
    if part == "change" and key == "perplexity":
        return f"{heading}, ratio", interval(estimate["change"], style=".2f")
    if part == "change":
        return f"{heading}, change", interval(estimate["change"], scale, f"+{style}")
    return heading, interval(estimate, scale, style)


def _run_row(run: Result) -> dict[str, Entry]:
    costs = {name: run[f"training_{name.lower()}"] for name in ("Tokens", "Passes", "Seconds")}
    words = ["=".join(map(page.without_folders, word.split("=", 1))) for word in shlex.split(run["command"])]
    row = {"Arm": run["arm"], "Command": shlex.join(words), "Seed": run["seed"], "Steps": run["steps"]}
    return row | {name: number(cost, style=",.0f") for name, cost in costs.items()}
