"""The `sweep` command: every run on every canvas, under every way of decoding."""

import gc
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

from rainbow_padding.console import say, warn
from rainbow_padding.errors import require
from rainbow_padding.eval.report.page import prepare_folder
from rainbow_padding.eval.scoring import cells
from rainbow_padding.eval.scoring.arms import Arm, choose_canvases, read_arms
from rainbow_padding.eval.scoring.questions import Item, Questions, check_fits, read_questions
from rainbow_padding.eval.settings import SweepSettings
from rainbow_padding.eval.sweep_report import publish
from rainbow_padding.files import write_json
from rainbow_padding.flags import flatten, non_default_flags
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.loop import Sampler
from rainbow_padding.method.sampler.orders import OFFICIAL_NAMES
from rainbow_padding.method.sampler.settings import SamplerSettings

FORMAT_VERSION = 1
RESULT_FILE = "sweep.json"
_SET_BY_THE_GRID = ("gen_length", "steps", "full_trace")

Cell = tuple[dict[str, Any], list[Item]]
"""Its row of sweep.json, and its answers."""


@dataclass(frozen=True)
class Point:
    """One place on the grid."""

    decoding: str
    """Names the block count and the order, where the sweep sets them."""
    sampler: SamplerSettings


@dataclass(frozen=True)
class Plan:
    """A sweep whose flags and files have been checked. Making one loads no weights."""

    arms: list[Arm]
    questions: list[Questions]
    points: list[Point]

    @classmethod
    def of(cls, settings: SweepSettings) -> "Plan":
        arms = read_arms(settings.arms)
        questions = [read_questions(settings.questions, arm.spec) for arm in arms]
        lengths = choose_canvases(
            settings.gen_lengths, [arm.spec for arm in arms], max(some.longest for some in questions)
        )
        points = list(grid(settings, lengths))
        for arm, some in zip(arms, questions, strict=True):
            settings.decoding.for_model(arm.spec, arm.padding)
            check_fits(some, arm.spec, lengths[-1])
        return cls(arms, questions, points)


def run(settings: SweepSettings) -> None:
    sweep(settings)


def sweep(settings: SweepSettings, title: str = "Length sweep", remark: str = "") -> dict[str, Any]:
    """Score the grid, print and write its report, and return what sweep.json holds."""
    processes, folder = Processes(settings.arms.model.device), settings.output_dir.expanduser()
    require(
        processes.count == 1 or not settings.questions.is_benchmark,
        "A sweep of a benchmark runs in one process. Start it with `python main.py`, or use `eval`.",
    )
    plan = Plan.of(settings)
    processes.on_first(partial(prepare_folder, folder, RESULT_FILE))
    by_arm = [
        score_arm(arm, questions, plan.points, folder, processes)
        for arm, questions in zip(plan.arms, plan.questions, strict=True)
    ]
    result = {
        "format_version": FORMAT_VERSION,
        "task": plan.questions[0].name,
        "flags": {name: value for name, value in flatten(settings).items() if name not in _SET_BY_THE_GRID},
        "cells": [row for some in by_arm for row, _ in some],
        "comparisons": [_compare(*pair) for some in by_arm[1:] for pair in zip(by_arm[0], some, strict=True)],
    }
    answers = [items for some in by_arm for _, items in some]
    processes.on_first(partial(write_json, folder / RESULT_FILE, result))
    processes.on_first(partial(publish, folder, result, answers, title, remark))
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


def block_length(length: int, blocks: int) -> int:
    require(blocks <= length, f"--blocks {blocks} is more than the {length} slots of a canvas.")
    size = math.ceil(length / blocks)
    if (count := math.ceil(length / size)) != blocks:
        warn(f"A canvas of {length} splits into {count} blocks of up to {size} slots, not {blocks}.")
    return size


def score_arm(
    arm: Arm, questions: Questions, points: Sequence[Point], folder: Path, processes: Processes
) -> list[Cell]:
    """One model's cells, in the order of `points`. Its weights are loaded only if `folder` lacks a cell."""
    gc.collect()  # lm-eval's objects form cycles, which would keep the last model's weights alive
    about, model, found, reused = arm.describe(), cache(arm.load), {}, 0
    identity = [arm.identity(), about["device"], about["dtype"], questions.identity()]
    # The longest canvas goes first, so that a lack of memory shows at once.
    for point in sorted(points, key=lambda point: -point.sampler.gen_length):
        sampler = point.sampler.for_model(arm.spec, arm.padding)
        assert sampler.block_length
        path = cells.cell_path(identity, non_default_flags(replace(sampler, batch_size=1)))
        row = about | {
            "decoding": point.decoding,
            "gen_length": sampler.gen_length,
            "blocks": math.ceil(sampler.gen_length / sampler.block_length),
            "alg": sampler.alg,
        }
        items = processes.on_first(partial(cells.read_cell, folder / path))
        reused += bool(items)
        if not items:
            label = ", ".join(filter(None, (arm.label, f"canvas {sampler.gen_length}", point.decoding)))
            items = questions.answer(Sampler(model(), sampler, arm.padding), processes, label)
            processes.on_first(partial(cells.write_cell, folder / path, row, items))
        row |= cells.summarise(items) | {"settings": flatten(sampler), "items_file": path.as_posix()}
        found[point] = row, items
    if reused:
        say(f"{arm.label}: reused {reused} of {len(points)} cells from {folder}.")
    return [found[point] for point in points]


def _compare(baseline: Cell, other: Cell) -> dict[str, Any]:
    place = {name: other[0][name] for name in ("run", "decoding", "gen_length")}
    return place | {"baseline": baseline[0]["run"]} | cells.compare(baseline[1], other[1])
