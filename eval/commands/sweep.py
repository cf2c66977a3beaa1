"""The `sweep` command: every run on every canvas, under every way of decoding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from rainbow_padding.console import counted, say
from rainbow_padding.cost import Work, planned
from rainbow_padding.eval.core.answers import ANSWERS, AnswerStore
from rainbow_padding.eval.core.evaluate import Decoding, block_length, evaluate, work_of
from rainbow_padding.eval.core.fluency import PerplexityModel
from rainbow_padding.eval.core.model import Model, read_models, short_names
from rainbow_padding.eval.core.protocol import describe_protocol
from rainbow_padding.eval.core.questions import Questions, choose_canvases, read_questions
from rainbow_padding.eval.core.results import Cell, Results, compare
from rainbow_padding.eval.report import page
from rainbow_padding.eval.report.page import Result, Section
from rainbow_padding.eval.report.runs import runs_table, training_of
from rainbow_padding.eval.report.scores import place_columns, plot_scores, score_table
from rainbow_padding.eval.report.tables import Table, interval
from rainbow_padding.eval.settings import SweepSettings
from rainbow_padding.files import write_json
from rainbow_padding.flags import flatten
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.cost import decoding_shortcuts
from rainbow_padding.method.sampler.orders import OFFICIAL_NAMES

FORMAT_VERSION = 1
RESULT_FILE = "sweep.json"
FIGURE_FILE = "sweep.png"
_SET_BY_THE_GRID = ("gen_length", "steps", "full_trace")


def sweep(settings: SweepSettings) -> Results:
    """Score the grid, and print and write its report."""
    processes = Processes(settings.models.model.device)
    plan = Sweep.plan(settings)
    with processes.owning(plan.folder):
        return plan.run(processes, "Length sweep")


@dataclass(frozen=True)
class Sweep:
    """A sweep whose flags and files have been checked. Planning one loads no weights."""

    settings: SweepSettings
    folder: Path
    models: list[Model]
    questions: list[Questions]
    """Each model has the questions in its own tokens."""
    decodings: list[Decoding]
    perplexity_model: PerplexityModel | None

    @classmethod
    def plan(cls, settings: SweepSettings) -> "Sweep":
        models = read_models(settings.models)
        specs = [model.spec for model in models]
        questions = [read_questions(settings.questions, spec, specs) for spec in specs]
        lengths = choose_canvases(settings.gen_lengths, specs, questions)
        for model in models:
            model.resolve(settings.decoding)
        source = settings.questions.perplexity_model
        perplexity_model = PerplexityModel(source, settings.models.model.device) if source else None
        decodings = list(grid(settings, lengths))
        return cls(settings, settings.output_dir.expanduser(), models, questions, decodings, perplexity_model)

    def run(self, processes: Processes, title: str, remark: str = "") -> Results:
        """Evaluate each model and write the report. The caller holds the folder's lock."""
        processes.on_first(partial(page.prepare_folder, self.folder, RESULT_FILE))
        by_model = self.evaluate(processes)
        cells = [cell for model_cells in by_model for cell in model_cells]
        if self.perplexity_model:
            self.perplexity_model.rate(cells)
        pairs = [pair for model_cells in by_model[1:] for pair in zip(by_model[0], model_cells, strict=True)]
        result = {
            "format_version": FORMAT_VERSION,
            "task": self.questions[0].name,
            "protocol": self.questions[0].protocol,
            "flags": {
                name: value for name, value in flatten(self.settings).items() if name not in _SET_BY_THE_GRID
            },
            "training": {model.label: training_of(model) for model in self.models},
            "cells": [cell.summary() for cell in cells],
            "comparisons": [compare(baseline, other) for baseline, other in pairs],
        }
        for cell in cells:
            processes.on_first(partial(cell.save, self.folder))
        processes.on_first(partial(write_json, self.folder / RESULT_FILE, result))
        processes.on_first(partial(publish, self.folder, result, cells, title, remark))
        return Results(cells)

    def evaluate(self, processes: Processes) -> list[list[Cell]]:
        """Return each model's cells. One model is in memory at a time."""
        store = AnswerStore(self.folder / ANSWERS, processes)
        jobs = list(zip(self.models, self.questions, strict=True))
        work = sum((work_of(model, questions, self.decodings) for model, questions in jobs), Work())
        shortcuts = decoding_shortcuts(
            self.settings.decoding, "--limit", "fewer --gen_lengths", "--tokens_per_step 2"
        )
        by_model = []
        with planned(work, shortcuts):
            for model, questions in jobs:
                by_model.append(evaluate(model, questions, self.decodings, store))
                model.unload()
        return by_model


def grid(settings: SweepSettings, lengths: Sequence[int]) -> Iterator[Decoding]:
    """Yield every combination of --algs, --blocks and the canvas lengths."""
    orders: list[Any] = list(dict.fromkeys(OFFICIAL_NAMES.get(alg, alg) for alg in settings.algs))
    for order, blocks, length in product(orders or [None], sorted(set(settings.blocks)) or [0], lengths):
        sampler = settings.decoding.on_canvas(length)
        words = []
        if blocks:
            sampler = replace(sampler, block_length=block_length(length, blocks))
            words.append(counted(blocks, "block"))
        if order:
            sampler = replace(sampler, alg=order)
            words.append(short_names(orders)[orders.index(order)])  # a report names no local folder
        yield Decoding(sampler, ", ".join(words))


def publish(folder: Path, result: Result, cells: Sequence[Cell], title: str, remark: str) -> None:
    """Print the tables of sweep.json, and write the figure and the page."""
    summaries = result["cells"]
    subject = f"{result['task']}, {counted(summaries[0]['n'], 'prompt')}"
    if left_out := summaries[0]["left_out"]:
        subject += f", without {left_out} that a run was trained on"
    protocol = describe_protocol(result["protocol"])
    scores = score_table(summaries)
    scores.show(f"{subject} (± one standard error)")
    say(protocol)
    plot_scores(folder / FIGURE_FILE, summaries)
    note = (
        "Bars and ± are one standard error. Length is the number of tokens before the first <eos>, less any "
        "pads. An answer is cut off when its text runs to the end of the canvas. Passes are per answer."
    )
    sections = [Section("Scores", [note], folder / FIGURE_FILE, [scores])]
    if result["comparisons"]:
        measure, runs = runs_table(summaries, result["training"])
        runs.show(f"{measure}, by run")
        note = f"{measure} on each canvas, beside the settings in which the runs' training differs."
        sections.append(Section("Runs side by side", [note], tables=[runs]))
        heading = f"Change from {result['comparisons'][0]['baseline']}"
        changes = comparison_table(result["comparisons"])
        changes.show(f"{heading} (95% intervals)")
        note = (
            "Runs are compared item by item, with 95% intervals. The intervals cover the choice of prompts, "
            "not the training seed."
        )
        sections.append(Section(heading, [note], tables=[changes]))
    samples = [(cell.label, page.answer_table(cell.rows)) for cell in cells]
    sections += [
        Section("Answers", ["The first few of each cell. The folder cells/ has them all."], folded=samples),
        Section(
            "Settings", tables=[page.model_table(summaries)], folded=[("Sampler", _sampler_table(summaries))]
        ),
    ]
    page.write_report(folder, title, [f"Task: {subject}. {protocol} {remark}"], sections)


def comparison_table(comparisons: Sequence[Result]) -> Table:
    rows = [
        {
            **place_columns(change),
            "Accuracy, points": interval(change["accuracy"], scale=100),
            "Won": change["gained"] if change["accuracy"] else "",
            "Lost": change["lost"] if change["accuracy"] else "",
            "Overlap, points": interval(change.get("overlap"), scale=100),
            "Perplexity, times": interval(change.get("perplexity"), style=".2f"),
            "Length, tokens": interval(change["length"]),
        }
        for change in comparisons
    ]
    return Table.of(rows, text_columns=2, name="changes")


def _sampler_table(cells: Sequence[Result]) -> Table:
    settings = [cell["settings"] for cell in cells]
    rows = []
    for name in settings[0]:
        values = dict.fromkeys(page.without_folders(str(flags[name])) for flags in settings)
        rows.append([name, ", ".join(values)])
    return Table(["Flag", "Resolved values"], rows, text_columns=2, name="sampler")
