"""The `sweep` command: every run on every canvas, under every way of decoding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from rainbow_padding.console import counted, say
from rainbow_padding.cost import Work, planned
from rainbow_padding.errors import require
from rainbow_padding.eval.report import page
from rainbow_padding.eval.report.page import Result, Section, interval, number, percent
from rainbow_padding.eval.report.plots import error_bar_chart
from rainbow_padding.eval.report.runs import runs_table, training_of
from rainbow_padding.eval.report.tables import Table
from rainbow_padding.eval.scoring.arms import Arm, choose_canvases, read_arms
from rainbow_padding.eval.scoring.cells import (
    Cell,
    Point,
    block_length,
    cell_label,
    compare,
    score_arm,
    work_of,
)
from rainbow_padding.eval.scoring.fluency import Judge
from rainbow_padding.eval.scoring.intervals import Interval
from rainbow_padding.eval.scoring.protocol import describe_protocol
from rainbow_padding.eval.scoring.questions import Questions, read_questions
from rainbow_padding.eval.settings import SweepSettings
from rainbow_padding.files import write_json
from rainbow_padding.flags import flatten
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.cost import LARGER_BATCH, decoding_shortcuts
from rainbow_padding.method.sampler.orders import OFFICIAL_NAMES

FORMAT_VERSION = 1
RESULT_FILE, FIGURE_FILE = "sweep.json", "sweep.png"
_SET_BY_THE_GRID = ("gen_length", "steps", "full_trace")


@dataclass(frozen=True)
class SweepPlan:
    """A sweep whose flags and files have been checked. Making one loads no weights."""

    arms: list[Arm]
    questions: list[Questions]
    points: list[Point]
    judge: Judge | None = None

    @classmethod
    def of(cls, settings: SweepSettings) -> "SweepPlan":
        arms = read_arms(settings.arms)
        questions = [read_questions(settings.questions, arm.spec) for arm in arms]
        lengths = choose_canvases(settings.gen_lengths, [arm.spec for arm in arms], questions)
        for arm in arms:
            settings.decoding.for_model(arm.spec, arm.padding)
        judge = Judge.of(settings.questions.perplexity_model, settings.arms.model.device)
        return cls(arms, questions, list(grid(settings, lengths)), judge)

    @property
    def work(self) -> Work:
        samplers = [point.sampler for point in self.points]
        return sum((work_of(*one, samplers) for one in zip(self.arms, self.questions, strict=True)), Work())


def sweep(settings: SweepSettings, title: str = "Length sweep", remark: str = "") -> dict[str, Any]:
    """Score the grid, print and write its report, and return what sweep.json holds."""
    processes = Processes(settings.arms.model.device)
    require(
        processes.count == 1 or not settings.questions.is_benchmark,
        "A sweep of a benchmark runs in one process. Start it with `python main.py`, or use `eval`.",
    )
    plan = SweepPlan.of(settings)
    shortcuts = decoding_shortcuts(settings.decoding, "--limit", "fewer --gen_lengths", "--tokens_per_step 2")
    if settings.questions.is_benchmark:
        shortcuts = replace(shortcuts, exact=[LARGER_BATCH])
    with planned(plan.work, shortcuts):
        return carry_out(plan, settings, processes, title, remark)


def carry_out(
    plan: SweepPlan, settings: SweepSettings, processes: Processes, title: str, remark: str
) -> dict[str, Any]:
    folder = settings.output_dir.expanduser()
    processes.on_first(partial(page.prepare_folder, folder, RESULT_FILE))
    by_arm = [
        score_arm(arm, questions, plan.points, folder, processes)
        for arm, questions in zip(plan.arms, plan.questions, strict=True)
    ]
    if plan.judge:
        for arm, questions, some in zip(plan.arms, plan.questions, by_arm, strict=True):
            plan.judge.rate(some, questions, arm.spec)
    cells = [cell for some in by_arm for cell in some]
    result = {
        "format_version": FORMAT_VERSION,
        "task": plan.questions[0].name,
        "protocol": plan.questions[0].protocol,
        "flags": {name: value for name, value in flatten(settings).items() if name not in _SET_BY_THE_GRID},
        "training": {arm.label: training_of(arm) for arm in plan.arms},
        "cells": [row for row, _ in cells],
        "comparisons": [compare(*pair) for some in by_arm[1:] for pair in zip(by_arm[0], some, strict=True)],
    }
    processes.on_first(partial(write_json, folder / RESULT_FILE, result))
    processes.on_first(partial(publish, folder, result, cells, title, remark))
    return result


def grid(settings: SweepSettings, lengths: Sequence[int]) -> Iterator[Point]:
    orders: list[Any] = list(dict.fromkeys(OFFICIAL_NAMES.get(alg, alg) for alg in settings.algs))
    for order, blocks, length in product(orders or [None], sorted(set(settings.blocks)) or [0], lengths):
        sampler, words = settings.decoding.on_canvas(length), []
        if blocks:
            sampler = replace(sampler, block_length=block_length(length, blocks))
            words.append("1 block" if blocks == 1 else f"{blocks} blocks")
        if order:
            sampler = replace(sampler, alg=order)
            words.append(order)
        yield Point(", ".join(words), sampler)


def publish(folder: Path, result: Result, scored: Sequence[Cell], title: str, remark: str) -> None:
    """Print the tables, and write the figure and the page."""
    cells, comparisons = result["cells"], result["comparisons"]
    subject = f"{result['task']}, {counted(cells[0]['n'], 'prompt')}"
    protocol = describe_protocol(result["protocol"])
    scores = score_table(cells)
    scores.show(f"{subject} (± one standard error)")
    say(protocol)
    plot(folder / FIGURE_FILE, cells)
    note = (
        "Bars and ± are one standard error. Length is the number of tokens before the first <eos>, less any "
        "pads. An answer is cut off when its text runs to the end of the canvas. Passes are per answer."
    )
    sections = [Section("Scores", [note], folder / FIGURE_FILE, [scores])]
    if len(result.get("training", ())) > 1:
        measure, runs = runs_table(cells, result["training"])
        runs.show(f"{measure}, by run")
        note = f"{measure} on each canvas, beside the settings in which the runs' training differs."
        sections.append(Section("Runs side by side", [note], tables=[runs]))
    if comparisons:
        heading, changes = f"Change from {comparisons[0]['baseline']}", comparison_table(comparisons)
        changes.show(f"{heading} (95% intervals)")
        note = (
            "Runs are compared item by item, with 95% intervals. The intervals cover the choice of prompts, "
            "not the training seed."
        )
        sections.append(Section(heading, [note], tables=[changes]))
    samples = [(cell_label(row), page.answer_table(answers)) for row, answers in scored]
    sections += [
        Section("Answers", ["The first few of each cell. The folder cells/ has them all."], folded=samples),
        Section("Settings", tables=[page.model_table(cells)], folded=[("Sampler", _sampler_table(cells))]),
    ]
    page.write_report(folder, title, [f"Task: {subject}. {protocol} {remark}"], sections)


def score_table(cells: Sequence[Result]) -> Table:
    grows = any(cell["canvas_used"] != cell["gen_length"] for cell in cells)
    rows = [
        {
            **_place(cell),
            "Used": number(cell["canvas_used"]) if grows else "",
            "Accuracy %": percent(cell["accuracy"], cell["accuracy_stderr"]),
            "Score (x100)": percent(None if cell["score"] == cell["accuracy"] else cell["score"]),
            "Overlap %": percent(cell["overlap"]),
            "Perplexity": number(cell.get("perplexity")),
            "Repeats %": percent(cell.get("repetition")),
            "Length": number(cell["mean_length"]),
            "Empty %": percent(cell["empty_share"]),
            "Cut off %": percent(cell["out_of_canvas_share"]),
            "Passes": number(cell["forward_passes"]),
        }
        for cell in cells
    ]
    return Table.of(rows, text_columns=2, name="scores")


def comparison_table(comparisons: Sequence[Result]) -> Table:
    rows = [
        {
            **_place(change),
            "Accuracy, points": interval(change["accuracy"], scale=100),
            "Won": str(change["gained"]) if change["accuracy"] else "",
            "Lost": str(change["lost"]) if change["accuracy"] else "",
            "Overlap, points": interval(change.get("overlap"), scale=100),
            "Perplexity, times": interval(change.get("perplexity"), style=".2f"),
            "Length, tokens": interval(change["length"]),
        }
        for change in comparisons
    ]
    return Table.of(rows, text_columns=2, name="changes")


def plot(path: Path, cells: Sequence[Result]) -> None:
    def estimate(cell: Result, name: str) -> Interval:
        mean, error = cell[name], cell.get(f"{name}_stderr") or 0
        return Interval(mean=mean, low=mean - error, high=mean + error)

    columns = {"accuracy": "accuracy", "length": "mean_length"}
    if cells[0]["accuracy"] is None:
        columns = {"length": "mean_length", "empty_share": "empty_share"}
    rows = [
        {**cell, "arm": cell["run"]} | {measure: estimate(cell, name) for measure, name in columns.items()}
        for cell in cells
    ]
    error_bar_chart(path, rows, list(columns))


def _sampler_table(cells: Sequence[Result]) -> Table:
    settings = [cell["settings"] for cell in cells]
    rows = [[name, ", ".join(map(str, page.distinct(settings, name)))] for name in settings[0]]
    return Table(["Flag", "Resolved values"], rows, text_columns=2, name="sampler")


def _place(row: Result) -> dict[str, str]:
    return {"Run": row["run"], "Decoding": row["decoding"], "Canvas": str(row["gen_length"])}
