"""The `sweep` command: every run on every canvas, under every way of decoding."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from math import ceil
from typing import Any

from rainbow_padding.budget import recorded_flags
from rainbow_padding.console import counted
from rainbow_padding.cost import Work, planned
from rainbow_padding.eval.core.answers import ANSWERS, AnswerStore
from rainbow_padding.eval.core.evaluate import Decoding, block_length, evaluate, plan_evaluation, work_of
from rainbow_padding.eval.core.fluency import PerplexityModel
from rainbow_padding.eval.core.model import read_models, short_names
from rainbow_padding.eval.core.questions import choose_canvases, read_questions
from rainbow_padding.eval.core.results import Cell, Results, compare
from rainbow_padding.eval.report.page import prepare_folder
from rainbow_padding.eval.report.scores import publish, training_of
from rainbow_padding.eval.settings import SweepSettings
from rainbow_padding.files import write_json
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.cost import decoding_shortcuts
from rainbow_padding.method.sampler.orders import OFFICIAL_NAMES

FORMAT_VERSION = 1
RESULT_FILE = "sweep.json"
_SET_BY_THE_GRID = ("gen_length", "steps", "full_trace")


def sweep(settings: SweepSettings) -> Results:
    """Score the grid, and print and write its report."""
    processes = Processes(settings.models.model.device)
    plan = Sweep(settings)
    if settings.dry_run:
        for model, questions in zip(plan.models, plan.questions, strict=True):
            plan_evaluation(model, questions, plan.decodings)
        return Results([])
    with processes.owning(plan.folder):
        return plan.run(processes, "Length sweep")


class Sweep:
    """Making a sweep checks its flags and files, and loads no weights."""

    def __init__(self, settings: SweepSettings) -> None:
        self.settings = settings
        self.folder = settings.output_dir.expanduser()
        self.models = read_models(settings.models)
        specs = [model.spec for model in self.models]
        self.questions = [read_questions(settings.questions, spec, specs) for spec in specs]
        self.decodings = list(grid(settings, choose_canvases(settings.gen_lengths, specs, self.questions)))
        for model in self.models:
            model.resolve(settings.decoding)
        source = settings.questions.perplexity_model
        self.perplexity_model = PerplexityModel(source, settings.models.model.device) if source else None

    def run(self, processes: Processes, title: str, remark: str = "") -> Results:
        """Evaluate each model and write the report. The caller holds the folder's lock."""
        processes.on_first(partial(prepare_folder, self.folder, RESULT_FILE))
        by_model = self.evaluate(processes)
        cells = [cell for model_cells in by_model for cell in model_cells]
        if self.perplexity_model:
            self.perplexity_model.rate(cells)
        pairs = [pair for model_cells in by_model[1:] for pair in zip(by_model[0], model_cells, strict=True)]
        flags = recorded_flags(self.settings)
        result = {
            "format_version": FORMAT_VERSION,
            "task": self.questions[0].name,
            "protocol": self.questions[0].protocol,
            "flags": {name: flags[name] for name in flags if name not in _SET_BY_THE_GRID},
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
            is_exact = all(ceil(size / ceil(size / blocks)) == blocks for size in lengths)
            words.append(counted(blocks, "block") if is_exact else f"up to {blocks} blocks")
        if order:
            sampler = replace(sampler, alg=order)
            words.append(short_names(orders)[orders.index(order)])  # a report names no local folder
        yield Decoding(sampler, ", ".join(words))
