"""The `repair` command: diagnose, tune with Rainbow Padding, and compare.

Every stage stores its work, so the same command resumes.
"""

from collections.abc import Sequence
from dataclasses import replace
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
from rainbow_padding.eval.commands.repair import recipe, verdict
from rainbow_padding.eval.commands.repair.report import RESULT_FILE, publish
from rainbow_padding.eval.commands.repair.settings import RepairSettings
from rainbow_padding.eval.core import overflow
from rainbow_padding.eval.core.answers import ANSWERS, AnswerStore
from rainbow_padding.eval.core.evaluate import Decoding, evaluate, work_of
from rainbow_padding.eval.core.model import Model
from rainbow_padding.eval.core.questions import Questions, read_questions
from rainbow_padding.eval.core.results import Cell, text_length
from rainbow_padding.eval.report.page import prepare_folder
from rainbow_padding.eval.settings import QuestionSettings
from rainbow_padding.files import digest, write_jsonl
from rainbow_padding.flags import flatten, from_values, non_default_flags
from rainbow_padding.method import sft
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.cost import decoding_shortcuts
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.method.settings import SFTSettings, read_sft_flags
from rainbow_padding.method.train.tuning_run import train_or_resume
from rainbow_padding.models.identity import is_base_of, model_identity
from rainbow_padding.models.record import STARTING_ADAPTER, read_run
from rainbow_padding.models.spec import ModelSpec

FORMAT_VERSION = 1
FIRST_CANVAS = 32
SMALL_BLOCK = 8
FEWEST_PROMPTS = 10

Row = dict[str, Any]
"""A row has `input_ids` and `prompt_length`. It is a prompt alone until the model has answered it."""


def run(settings: RepairSettings) -> None:
    Repair(settings).run()


class Repair:
    """One repair. Making it checks the flags and the files, and loads no weights."""

    def __init__(self, settings: RepairSettings) -> None:
        self.settings = settings
        self.folder = settings.output_dir.expanduser()
        self.processes = Processes(settings.model.device)
        self.store = AnswerStore(self.folder / ANSWERS, self.processes)
        self.sft_flags, data_settings = read_sft_flags(settings.sft_flags, settings.data, "repair")
        self.model = Model.read(settings.model, label="Before")
        spec = self.model.spec
        spec.announce()
        require(
            not spec.any_order_block_length,
            "An any-order model never sees its canvas's end: it needs no repair.",
        )
        Padding.for_model(spec, PaddingSettings(**recipe.choose_padding(self.sft_flags)))
        self.questions, self.rows = split_prompts(settings, data_settings, spec)
        self.questions.check_fits(spec, max(settings.gen_lengths, default=FIRST_CANVAS))
        self.room = spec.context - max(self.questions.lengths)
        require_run_of(spec, self.folder / "run")

    def run(self) -> None:
        self.processes.on_first(partial(prepare_folder, self.folder, RESULT_FILE))
        spec = self.model.spec
        say("\n[1/3] Does it overflow?")
        good = self.good_answers()
        finished = [text_length(row) for row in good.rows if row["ended"]]
        lengths = sorted(set(self.settings.gen_lengths)) or recipe.choose_lengths(spec, finished, self.room)
        decodings = [Decoding(SamplerSettings(gen_length=length)) for length in lengths]
        before = self.evaluate(self.model, self.questions, decodings)
        diagnosis, reason = overflow.judge(before, spec)
        after: list[Cell] = []
        result: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "run": None,
            "recipe": None,
            "training_rows": 0,
        }
        if diagnosis == "overflow":
            say(f"Yes: {reason}.\n\n[2/3] Tuning with Rainbow Padding")
            rows = self.answer_prompts(good) if self.settings.input else self.rows
            flags = recipe.choose_recipe(
                spec, [row["prompt_length"] for row in rows], lengths[-1], self.sft_flags
            )
            adapter = str(self.tune(rows, flags))
            result |= {"run": adapter, "recipe": flags, "training_rows": len(rows)}
            say("\n[3/3] Is it repaired?")
            repaired = Model.read(replace(self.settings.model, lora_path=adapter), label="After")
            after = self.evaluate(repaired, self.questions, decodings)
        result |= verdict.judge(good, before, after, spec) | {
            "prompts": self.questions.name,
            "protocol": self.questions.protocol,
            "flags": flatten(self.settings),
            "good": good.summary(),
            "cells": [cell.summary() for cell in (*before, *after)],
        }
        self.processes.on_first(partial(publish, self.folder, result, [good, *before, *after]))

    def evaluate(self, model: Model, questions: Questions, decodings: Sequence[Decoding]) -> list[Cell]:
        shortcuts = decoding_shortcuts(decodings[0].sampler, "fewer prompts")
        with planned(work_of(model, questions, decodings), shortcuts):
            cells = evaluate(model, questions, decodings, self.store)
        for cell in cells:
            self.processes.on_first(partial(cell.save, self.folder))
        return cells

    def in_small_blocks(self, questions: Questions, length: int) -> Cell:
        """Decode by entropy. By confidence an unsure model doubles words, and from left to right it loops."""
        sampler = SamplerSettings(
            gen_length=length, start_length=length, block_length=SMALL_BLOCK, alg="entropy", fast=True
        )
        return self.evaluate(self.model, questions, [Decoding(sampler, "small blocks")])[0]

    def good_answers(self) -> Cell:
        """Return what the model writes in small blocks, on a canvas that does not cramp it."""
        max_length = min(recipe.PAPER_CANVAS, self.room)
        length = min(FIRST_CANVAS, max_length)
        good = self.in_small_blocks(self.questions, length)
        while length < max_length:
            length = min(2 * length, max_length)
            previous = good.summary()["mean_length"]
            good = self.in_small_blocks(self.questions, length)
            if (
                good.summary()["mean_length"] <= 1.1 * previous
                and good.summary()["out_of_canvas_share"] <= 1 - 0.9
            ):
                break
        summary = good.summary()
        require(
            max(summary["out_of_canvas_share"], summary["empty_share"]) < overflow.MAJORITY,
            f"Even in small blocks on a canvas of {summary['gen_length']}, most answers of {self.model.spec.name} are "
            "empty or do not end. So it has no good answers to get back. Tune it on chats, with `sft --data`.",
        )
        return good

    def answer_prompts(self, good: Cell) -> list[Row]:
        """Join each training prompt to the model's good answer, and leave out those that have none."""
        spec = self.model.spec
        length = good.description["gen_length"]
        prompts = [row["input_ids"] for row in self.rows if row["prompt_length"] + length <= spec.context]
        require(prompts, f"No prompt leaves room for an answer of {length} tokens.")
        answers = self.in_small_blocks(
            Questions.of_tokens("training prompts", prompts, spec), length
        ).generations
        texts = ChatEncoder(spec).texts(answer.text for answer in answers)
        rows = [
            {"input_ids": prompt + text, "prompt_length": len(prompt), "truncated": False}
            for prompt, text, answer in zip(prompts, texts, answers, strict=True)
            if answer.ended and answer.text.strip()
        ]
        say(
            f"The model answered {len(rows):,} of {len(self.rows):,} prompts. Of the rest, "
            f"{len(self.rows) - len(prompts):,} are too long for the context, and the others got no whole answer."
        )
        return rows

    def tune(self, rows: Sequence[Row], flags: dict[str, Any]) -> Path:
        """Train an ordinary run of `sft`, on a file of rows that lies beside it."""
        self.model.unload()
        data = self.folder / "rows" / f"{digest(rows)}.jsonl"
        self.processes.on_first(partial(write_jsonl, data, rows))
        flags = flags | {"data": [str(data)], "seed": self.settings.seed, "output_dir": self.folder / "run"}
        training = from_values(SFTSettings, non_default_flags(self.settings.model) | flags)
        return train_or_resume(sft.run, training, "The repair")


def require_run_of(spec: ModelSpec, run: Path) -> None:
    if record := read_run(run, resuming=True):
        start = replace(spec, adapter=run / STARTING_ADAPTER if record["start"] else None)
        require(
            is_base_of(record, spec) and model_identity(start) == model_identity(spec),
            f"{run} holds the repair of another model or adapter. Choose another --output_dir.",
        )


def split_prompts(
    settings: RepairSettings, data: DataSettings, spec: ModelSpec
) -> tuple[Questions, list[Row]]:
    """Return the questions to judge on, and the rows to train on. No prompt is in both."""
    name = str(settings.input or settings.data[0])
    if settings.input:
        unique = dict.fromkeys(tuple(prompt.ids) for prompt in read_prompts(settings.input, spec))
        rows: list[Row] = [{"input_ids": [*ids], "prompt_length": len(ids)} for ids in unique]
    else:
        corpus = load_corpus(data, spec)
        rows = corpus.rows(range(len(corpus)))
    prompts = [tuple(row["input_ids"][: row["prompt_length"]]) for row in rows]
    distinct = sorted(set(prompts) - {()}, key=digest)
    count = counted(len(distinct), "distinct prompt")
    require(len(distinct) >= FEWEST_PROMPTS, f"{name} has {count}. A repair needs hundreds.")
    if settings.task:
        names = ("task", "data_dir", "split", "limit", "include_path", "confirm_run_unsafe_code")
        questions = read_questions(
            QuestionSettings(**{flag: getattr(settings, flag) for flag in names}), spec
        )
        require(
            questions.has_accuracy,
            f"Harm is judged by accuracy, which {settings.task} does not have. Give another --task, or none.",
        )
    else:
        # A prompt that leaves no room for a long canvas would shorten it for all.
        short_prompts = [ids for ids in distinct if len(ids) <= spec.context // 2] or distinct
        held_out = short_prompts[: min(settings.limit, len(distinct) // 5)]
        questions = Questions.of_tokens(f"held out of {Path(name).name}", held_out, spec)
    judged = set(map(tuple, questions.prompts))
    rows = [row for row, ids in zip(rows, prompts, strict=True) if ids not in judged]
    require(rows, f"Every prompt of {name} is one that --task judges on. Give other prompts to train on.")
    say(f"{counted(len(judged), 'prompt')} to judge on, and {counted(len(rows), 'other row')} to train on.")
    return questions, rows
