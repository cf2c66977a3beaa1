"""Diagnose, tune with Rainbow Padding, and compare. Every stage stores its work, so the same command resumes."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rainbow_padding.console import counted, say
from rainbow_padding.cost import planned
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.corpus.load import load_corpus
from rainbow_padding.data.padding import Padding, PaddingSettings
from rainbow_padding.data.readers.prompts import read_prompts
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.errors import require
from rainbow_padding.eval.commands.repair import verdict
from rainbow_padding.eval.commands.repair.recipe import (
    PAPER_CANVAS,
    choose_lengths,
    choose_padding,
    choose_recipe,
)
from rainbow_padding.eval.commands.repair.report import RESULT_FILE, publish
from rainbow_padding.eval.commands.repair.settings import RepairSettings
from rainbow_padding.eval.report.page import prepare_folder
from rainbow_padding.eval.scoring.answers import text_length
from rainbow_padding.eval.scoring.arms import Arm
from rainbow_padding.eval.scoring.cells import Cell, Point, score_arm, work_of
from rainbow_padding.eval.scoring.questions import PromptList, Questions, read_questions
from rainbow_padding.eval.settings import QuestionSettings
from rainbow_padding.files import digest, write_json, write_jsonl
from rainbow_padding.flags import flatten, from_values, non_default_flags
from rainbow_padding.method import sft
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.cost import decoding_shortcuts
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.method.settings import SFTSettings, read_sft_flags
from rainbow_padding.method.train.job import train_or_resume
from rainbow_padding.models.record import read_run

FORMAT_VERSION = 1
FIRST_CANVAS, SMALL_BLOCK, MOST_FINISH, LEVELS_OFF = 32, 8, 0.9, 1.1
FEWEST_PROMPTS = 10

Row = dict[str, Any]
"""`input_ids` and `prompt_length`. It is a prompt alone until the model has answered it."""


@dataclass(frozen=True)
class _Bench:
    """Decodes and stores cells."""

    folder: Path
    processes: Processes

    def score(self, arm: Arm, questions: Questions, points: Sequence[Point]) -> list[Cell]:
        samplers = [point.sampler for point in points]
        with planned(work_of(arm, questions, samplers), decoding_shortcuts(samplers[0], "fewer prompts")):
            return score_arm(arm, questions, points, self.folder, self.processes)


def run(settings: RepairSettings) -> None:
    bench = _Bench(settings.output_dir.expanduser(), Processes(settings.model.device))
    own_flags, reading = read_sft_flags(settings.sft_flags, settings.data, "repair")
    model = Arm.of(settings.model, label="Before")
    model.spec.announce()
    require(
        not model.spec.any_order_block_length,
        "An any-order model never sees its canvas's end, and needs no repair.",
    )
    Padding.for_model(model.spec, PaddingSettings(**choose_padding(own_flags)))
    questions, rows = split_prompts(settings, reading, model)
    for length in settings.gen_lengths or [FIRST_CANVAS]:
        questions.check_fits(model.spec, length)
    bench.processes.on_first(partial(prepare_folder, bench.folder, RESULT_FILE))
    model_name = digest(model.key(), 8)
    require_run_of(model_name, bench.folder / "run")

    say("\n[1/3] Does it overflow?")
    good = good_answers(model, questions, bench)
    finished = [text_length(answer) for answer in good[1] if answer["ended"]]
    lengths = settings.gen_lengths or choose_lengths(
        model.spec, finished, model.spec.context - questions.longest
    )
    points = [Point("", SamplerSettings(gen_length=length)) for length in sorted(set(lengths))]
    before, after, recipe = bench.score(model, questions, points), list[Cell](), None

    if reason := verdict.overflow(good, before):
        say(f"Yes: {reason}.\n\n[2/3] Tuning with Rainbow Padding")
        if settings.input:
            rows = answered(rows, model, good[0]["gen_length"], bench)
        recipe = choose_recipe(model.spec, [row["prompt_length"] for row in rows], max(lengths), own_flags)
        adapter = tune(rows, model_name, recipe, settings, bench)
        say("\n[3/3] Is it repaired?")
        after = bench.score(
            Arm.of(replace(settings.model, lora_path=str(adapter)), label="After"), questions, points
        )

    word, reason = verdict.judge(good, before, after)
    result = {
        "format_version": FORMAT_VERSION,
        "verdict": word,
        "reason": reason,
        "judged_by": next(iter(verdict.scores(good, good[1]))),
        "prompts": questions.name,
        "protocol": questions.protocol,
        "run": str(bench.folder / "run") if after else None,
        "recipe": recipe,
        "training_rows": len(rows) if after else 0,
        "flags": flatten(settings),
        "good": good[0],
        "cells": [row for row, _ in (*before, *after)],
        "changes": verdict.changes(good, before, after) if after else [],
    }
    bench.processes.on_first(partial(write_json, bench.folder / RESULT_FILE, result))
    bench.processes.on_first(partial(publish, bench.folder, result, [good, *before, *after]))


def require_run_of(model_name: str, run: Path) -> None:
    """A finished run is not loaded again, so the name of its rows says which model it repairs."""
    if record := read_run(run, resuming=True):
        require(
            all(Path(data).name.startswith(model_name) for data in record["settings"]["data"]),
            f"{run} holds the repair of another model or adapter. Choose another --output_dir.",
        )


def split_prompts(settings: RepairSettings, reading: DataSettings, model: Arm) -> tuple[Questions, list[Row]]:
    """The prompts to judge on, and the rows to train on. No prompt is in both."""
    spec, name = model.spec, str(settings.input or settings.data[0])
    if settings.input:
        prompts = dict.fromkeys(tuple(prompt.ids) for prompt in read_prompts(settings.input, spec))
        rows: list[Row] = [{"input_ids": [*ids], "prompt_length": len(ids)} for ids in prompts]
    else:
        corpus = load_corpus(reading, spec)
        rows = corpus.rows(range(len(corpus)))
    asked = [tuple(row["input_ids"][: row["prompt_length"]]) for row in rows]
    distinct = sorted(set(asked) - {()}, key=digest)
    require(
        len(distinct) >= FEWEST_PROMPTS,
        f"{name} has {counted(len(distinct), 'distinct prompt')}. A repair needs hundreds.",
    )
    if settings.task:
        names = ("task", "data_dir", "split", "limit", "include_path", "confirm_run_unsafe_code")
        questions = read_questions(
            QuestionSettings(**{name: getattr(settings, name) for name in names}), spec
        )
        require(
            questions.has_accuracy,
            f"Harm is judged by accuracy, which {settings.task} does not have. Give another --task, or none.",
        )
    else:
        # A prompt that leaves no room for a long canvas would shorten it for all.
        roomy = [ids for ids in distinct if len(ids) <= spec.context // 2] or distinct
        questions = _prompt_list(
            f"held out of {Path(name).name}", roomy[: min(settings.limit, len(distinct) // 5)], model
        )
    judged = set(map(tuple, questions.ids))
    rows = [row for row, ids in zip(rows, asked, strict=True) if ids not in judged]
    require(rows, f"Every prompt of {name} is one that --task judges on. Give other prompts to train on.")
    say(f"{counted(len(judged), 'prompt')} to judge on, and {counted(len(rows), 'other row')} to train on.")
    return questions, rows


def good_answers(model: Arm, questions: Questions, bench: _Bench) -> Cell:
    """What the model writes in small blocks, which do not overflow, on a canvas that no longer cramps it."""
    most = min(PAPER_CANVAS, model.spec.context - questions.longest)
    length, last = min(FIRST_CANVAS, most), None
    while True:
        ((row, answers),) = bench.score(model, questions, [_in_small_blocks(length)])
        has_room = last is not None and row["mean_length"] <= LEVELS_OFF * last
        if (has_room and row["out_of_canvas_share"] <= 1 - MOST_FINISH) or length >= most:
            break
        length, last = min(2 * length, most), row["mean_length"]
    require(
        row["out_of_canvas_share"] < 0.5 and row["empty_share"] < 0.5,
        f"Even in small blocks on a canvas of {length}, most answers of {model.spec.name} are empty or do not end. "
        "So it has no good answers to get back. Tune it on chats, with `sft --data`.",
    )
    return row, answers


def answered(prompts: Sequence[Row], model: Arm, length: int, bench: _Bench) -> list[Row]:
    """Each prompt with the model's own good answer, if it has one."""
    fitting = [row["input_ids"] for row in prompts if row["prompt_length"] + length <= model.spec.context]
    require(fitting, f"No prompt leaves room for an answer of {length} tokens.")
    ((_, answers),) = bench.score(
        model, _prompt_list("training prompts", fitting, model), [_in_small_blocks(length)]
    )
    texts = ChatEncoder(model.spec).texts(answer["text"] for answer in answers)
    rows = [
        {"input_ids": ids + text, "prompt_length": len(ids), "truncated": False}
        for ids, text, answer in zip(fitting, texts, answers, strict=True)
        if answer["ended"] and answer["text"].strip()
    ]
    say(
        f"The model answered {len(rows):,} of {len(prompts):,} prompts. Left out: {len(prompts) - len(fitting):,} too "
        f"long for the context, and {len(fitting) - len(rows):,} with an empty or unfinished answer."
    )
    return rows


def tune(
    rows: Sequence[Row], model_name: str, recipe: dict[str, Any], settings: RepairSettings, bench: _Bench
) -> Path:
    """An ordinary run of `sft`, on a file of its own beside it."""
    gc.collect()  # an adapter's layers form cycles, which would keep the decoded model's weights alive
    data = bench.folder / "rows" / f"{model_name}-{digest(rows)}.jsonl"
    if not bench.processes.on_first(data.exists):
        bench.processes.on_first(partial(write_jsonl, data, rows))
    own = {"data": [str(data)], "seed": settings.seed, "output_dir": bench.folder / "run"}
    training = from_values(SFTSettings, non_default_flags(settings.model) | recipe | own)
    return train_or_resume(sft.run, training, "The repair")


def _in_small_blocks(length: int) -> Point:
    """By entropy. By confidence an unsure model fills gaps with doubled words, and from left to right it loops."""
    sampler = SamplerSettings(
        gen_length=length, start_length=length, block_length=SMALL_BLOCK, alg="entropy", fast=True
    )
    return Point("small blocks", sampler)


def _prompt_list(name: str, prompts: Sequence[Sequence[int]], model: Arm) -> PromptList:
    encoder = ChatEncoder(model.spec)
    return PromptList(
        name, [encoder.decode(ids, keep_special=True) for ids in prompts], [*map(list, prompts)]
    )
