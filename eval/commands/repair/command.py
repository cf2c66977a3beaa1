"""The `repair` command: diagnose, tune with Rainbow Padding, and compare.

Every stage stores its work, so the same command resumes.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from heapq import nsmallest
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from rainbow_padding.budget import recorded_flags
from rainbow_padding.console import counted, say
from rainbow_padding.cost import MORE_PROCESSES, Shortcuts, planned
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.collator import PaddingCollator
from rainbow_padding.data.corpus.load import load_corpus
from rainbow_padding.data.corpus.overlap import exact_overlap
from rainbow_padding.data.corpus.store import Corpus, prompt_of
from rainbow_padding.data.padding import Padding, PaddingSettings
from rainbow_padding.data.readers.prompts import read_prompts
from rainbow_padding.errors import require
from rainbow_padding.eval.commands.repair import recipe, verdict
from rainbow_padding.eval.commands.repair.report import RESULT_FILE, publish
from rainbow_padding.eval.commands.repair.settings import RepairSettings
from rainbow_padding.eval.core import overflow
from rainbow_padding.eval.core.answers import ANSWERS, AnswerStore
from rainbow_padding.eval.core.evaluate import Decoding, evaluate, plan_evaluation, work_of
from rainbow_padding.eval.core.model import Model
from rainbow_padding.eval.core.questions import Questions, read_questions
from rainbow_padding.eval.core.results import Cell
from rainbow_padding.eval.report.page import prepare_folder
from rainbow_padding.eval.settings import QuestionSettings
from rainbow_padding.files import digest, write_jsonl
from rainbow_padding.flags import from_values, non_default_flags
from rainbow_padding.method import sft
from rainbow_padding.method.cost_model import usual_length
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.loop import Prompts
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.method.settings import SFTSettings, read_sft_flags
from rainbow_padding.method.train.dry_run import Workload
from rainbow_padding.method.train.tuning_run import train_or_resume
from rainbow_padding.models import sharding
from rainbow_padding.models.identity import is_base_of, model_identity
from rainbow_padding.models.loading import load_model
from rainbow_padding.models.lora.tuning import Tuning
from rainbow_padding.models.record import STARTING_ADAPTER, read_run
from rainbow_padding.models.spec import ModelSpec

FORMAT_VERSION = 1
FIRST_CANVAS = 32
SMALL_BLOCKS: dict[str, Any] = {"block_length": 8, "alg": "entropy", "fast": True}
FEWEST_PROMPTS = 10
ROWS_AT_ONCE = 10_000

Row = dict[str, Any]
"""A row has `input_ids` and `prompt_length`. It is a prompt alone until the model has answered it."""


def run(settings: RepairSettings) -> None:
    repair = Repair(settings)
    if settings.dry_run:
        repair.plan()
        return
    with repair.processes.owning(repair.folder):
        repair.run()


class Repair:
    """Making a repair checks the flags and the files, and loads no weights."""

    def __init__(self, settings: RepairSettings) -> None:
        self.settings = settings
        self.folder = settings.output_dir.expanduser()
        self.run_folder = self.folder / "run"
        self.processes = Processes(settings.model.device)
        self.store = AnswerStore(self.folder / ANSWERS, self.processes)
        self.sft_flags, data_settings = read_sft_flags(settings.sft_flags, settings.data, "repair")
        self.model = Model.read(settings.model, label="Before")
        spec = self.model.spec
        spec.announce()
        require(not spec.any_order_block_length, "An any-order model cannot overflow: it needs no repair.")
        Padding.for_model(spec, PaddingSettings(**recipe.choose_padding(self.sft_flags)))
        self.source = (
            prompt_rows(settings.input, spec) if settings.input else load_corpus(data_settings, spec)
        )
        self.questions, self.training_places = split_prompts(settings, self.source, spec)
        self.questions.check_fits(spec, max(settings.gen_lengths, default=FIRST_CANVAS))
        if record := read_run(self.run_folder, resuming=True):
            start = replace(spec, adapter=self.run_folder / STARTING_ADAPTER if record["start"] else None)
            is_same = is_base_of(record, spec) and model_identity(start) == model_identity(spec)
            require(is_same, f"{self.folder} holds the repair of another model. Choose another --output_dir.")

    def rows(self) -> Iterator[Row]:
        """Yield the rows to train on. Those of --data are read from disk as they are needed."""
        return (self.source[place] for place in self.training_places)

    def run(self) -> None:
        self.processes.on_first(partial(prepare_folder, self.folder, RESULT_FILE))
        say("\n[1/3] Does it overflow?")
        small, before, growth = self.examine(self.questions, self.settings.gen_lengths)
        diagnosis, reason = overflow.judge(before, self.model.spec)
        after: list[Cell] = []
        training: dict[str, Any] = {"run": None, "recipe": None, "training_rows": 0}
        if diagnosis == "overflow":
            say(f"Yes: {reason}.\n\n[2/3] Tuning with Rainbow Padding")
            rows = self.answer_prompts(small, before) if self.settings.input else self.rows()
            repaired, training = self.tune(rows, before[-1].description["gen_length"])
            say("\n[3/3] Is it repaired?")
            decodings = [in_one_block(cell.description["gen_length"]) for cell in before]
            after = self.evaluate(repaired, self.questions, decodings)
        result = {
            "format_version": FORMAT_VERSION,
            **training,
            **verdict.judge(small, before, after, self.model.spec, growth),
            "prompts": self.questions.name,
            "protocol": self.questions.protocol,
            "flags": recorded_flags(self.settings),
            "good": small.summary(),
            "cells": [cell.summary() for cell in (*before, *after)],
        }
        self.processes.on_first(partial(publish, self.folder, result, [small, *before, *after]))

    def plan(self) -> None:
        """Price a repair that finds overflow, on the canvases that answers of the usual length lead to."""
        spec = self.model.spec
        room = spec.context - max(self.questions.lengths)
        lengths = sorted(set(self.settings.gen_lengths)) or recipe.choose_lengths(
            spec, [usual_length(spec)], room
        )
        plan_evaluation(self.model, self.questions, map(small_blocks, lengths))
        for label in ("Before", "After"):
            plan_evaluation(replace(self.model, label=label), self.questions, map(in_one_block, lengths))
        if self.settings.input:
            prompts = Questions.of_tokens("--input", list(map(prompt_of, self.rows())), spec)
            plan_evaluation(
                replace(self.model, label="Training prompts"), prompts, [in_one_block(lengths[0])]
            )
        prompt_lengths = [row["prompt_length"] for row in self.rows()]
        data = self.settings.data or [str(self.settings.input)]
        chosen, training = self.choose_training(prompt_lengths, lengths[-1], data)
        run = sft.resolve(training)
        collator = PaddingCollator(run.padding, chosen["max_length"], training.canvas)
        widths = collator.widths([len(row["input_ids"]) for row in self.rows()], prompt_lengths)
        run.show_plan(
            Workload.of(
                chosen["max_steps"], chosen["rows_per_step"], float(np.mean(widths)), chosen["max_length"]
            )
        )

    def evaluate(self, model: Model, questions: Questions, decodings: Sequence[Decoding]) -> list[Cell]:
        shortcuts = Shortcuts((MORE_PROCESSES,), ("fewer prompts", "shorter --gen_lengths"))
        with planned(work_of(model, questions, decodings), shortcuts):
            cells = evaluate(model, questions, decodings, self.store)
        for cell in cells:
            self.processes.on_first(partial(cell.save, self.folder))
        return cells

    def examine(
        self, questions: Questions, gen_lengths: Sequence[int] = ()
    ) -> tuple[Cell, list[Cell], float]:
        """Return the answers in small blocks, those in one block on ever longer canvases, and the former's growth."""
        room = self.model.spec.context - max(questions.lengths)
        small, growth = self.in_small_blocks(questions, min(recipe.PAPER_CANVAS, room))
        summary = small.summary()
        require(
            max(summary["out_of_canvas_share"], summary["empty_share"]) < overflow.MAJORITY,
            f"Even in small blocks on a canvas of {summary['gen_length']}, most answers of {self.model.spec.name} to "
            f"{questions.name} are empty or do not end. So it has no good answers to get back. Give prompts like "
            "those that it was tuned on, or tune it on chats, with `sft --data`.",
        )
        finished = verdict.finished_lengths(small)
        lengths = sorted(set(gen_lengths)) or recipe.choose_lengths(self.model.spec, finished, room)
        cells = self.evaluate(self.model, questions, list(map(in_one_block, lengths)))
        # Harm would show on the model's best canvas, so that is sought while the shortest still cuts answers short.
        whole = (1 - overflow.MATERIAL_SHRINK) * np.mean(finished)
        half = lengths[0] // 2
        while half > 1 and np.mean(cells[0].column("length")) < min(half, whole):
            cells = self.evaluate(self.model, questions, [in_one_block(half)]) + cells
            half //= 2
        best = max(reversed(cells), key=verdict.finished_text)
        first = min(cells.index(best), len(cells) - len(lengths))  # shorter ones only cramp
        return small, cells[first:], growth

    def in_small_blocks(self, questions: Questions, max_length: int) -> tuple[Cell, float]:
        """Decode in small blocks, and double the canvas until length levels off, or up to the last before it falls.

        Return those answers, and the factor by which the last doubling changed their length.
        """

        def decode(length: int) -> Cell:
            return self.evaluate(self.model, questions, [small_blocks(length)])[0]

        cell = decode(min(FIRST_CANVAS, max_length))
        growth = 1.0
        while (length := cell.description["gen_length"]) < max_length:
            longer = decode(min(2 * length, max_length))
            changes = np.subtract(longer.column("length"), cell.column("length"))
            growth = sum(longer.column("length")) / max(1, sum(cell.column("length")))
            material = overflow.MATERIAL_SHRINK * sum(cell.column("length"))
            # Losses are also counted apart: answers that loop fill any canvas, and would hide them in the sum.
            if changes.sum() <= 0 or -changes.clip(max=0).sum() > material:
                return cell, growth
            if changes.sum() <= material:
                return longer, growth
            cell = longer
        return cell, growth

    def answer_prompts(self, small: Cell, cells: list[Cell]) -> Iterator[Row]:
        """Join each training prompt to the model's own answer, and leave out those that have no whole one.

        Small blocks resist overflow, but an unsure model loops in them. One block is used if it finishes more text.
        """
        spec = self.model.spec
        prompts = list(map(prompt_of, self.rows()))
        if self.settings.task:  # a canvas that suits the task may cramp these answers, or make them overflow
            some_prompts = sample(prompts, self.settings.limit, spec)
            small, cells, _ = self.examine(Questions.of_tokens("--input", some_prompts, spec))
        best = max(cells, key=verdict.finished_text)
        margin = overflow.MATERIAL_SHRINK * verdict.finished_text(small)
        good = best if verdict.finished_text(best) > verdict.finished_text(small) + margin else small
        length = good.description["gen_length"]
        decoding = small_blocks(length) if good is small else in_one_block(length)
        prompts = [prompt for prompt in prompts if len(prompt) + length <= spec.context]
        require(prompts, f"No prompt leaves room for an answer of {length} tokens.")
        say(f"The model answers the training prompts ({good.label}).")
        for start in range(0, len(prompts), ROWS_AT_ONCE):
            questions = Questions.of_tokens("training prompts", prompts[start : start + ROWS_AT_ONCE], spec)
            answers = self.evaluate(self.model, questions, [decoding])[0].generations
            texts = ChatEncoder(spec).texts(answer.text for answer in answers)
            for prompt, text, answer in zip(questions.prompts, texts, answers, strict=True):
                if answer.ended and answer.text.strip():
                    yield {"input_ids": prompt + text, "prompt_length": len(prompt), "truncated": False}

    def tune(self, rows: Iterator[Row], longest_canvas: int) -> tuple[Model, dict[str, Any]]:
        """Train an ordinary run of `sft` on files of rows beside it. Return its model, and how it was trained."""
        files = []
        prompt_lengths = []
        while part := list(islice(rows, ROWS_AT_ONCE)):
            files.append(self.folder / "rows" / f"{digest(part)}.jsonl")
            self.processes.on_first(partial(write_jsonl, files[-1], part))
            prompt_lengths += [row["prompt_length"] for row in part]
        require(files, "The model gave no whole answer to a training prompt. Give chats as --data.")
        say(f"{len(prompt_lengths):,} of {len(self.training_places):,} rows have an answer to learn.")
        self.model.unload()
        chosen, training = self.choose_training(prompt_lengths, longest_canvas, list(map(str, files)))
        trained: list[Tuning] = []
        run = str(train_or_resume(partial(sft.run, when_trained=trained.append), training, "The repair"))
        model = Model.read(replace(self.settings.model, lora_path=run), label="After")
        # Shards take no other adapter, and --sft_flags may have chosen another precision or device.
        if trained and sharding.shard_count() == 1 and training.model == self.settings.model:
            model.denoiser = load_model(model.spec, model.settings, base=trained[0].into_base())
        return model, {"run": run, "recipe": chosen, "training_rows": len(prompt_lengths)}

    def choose_training(
        self, prompt_lengths: Sequence[int], longest_canvas: int, data: Sequence[str]
    ) -> tuple[dict[str, Any], SFTSettings]:
        chosen = recipe.choose_recipe(self.model.spec, prompt_lengths, longest_canvas, self.sft_flags)
        flags = chosen | {"data": data, "seed": self.settings.seed, "output_dir": self.run_folder}
        return chosen, from_values(SFTSettings, non_default_flags(self.settings.model) | flags)


def in_one_block(length: int) -> Decoding:
    return Decoding(SamplerSettings(gen_length=length))


def small_blocks(length: int) -> Decoding:
    """They go by entropy: by confidence an unsure model doubles words, and from left to right it loops."""
    return Decoding(SamplerSettings(gen_length=length, start_length=length, **SMALL_BLOCKS), "small blocks")


def sample(prompts: Iterable[list[int]], count: int, spec: ModelSpec) -> Prompts:
    """Draw prompts by their hash. One that leaves no room for a long canvas would shorten it for all."""
    drawn = nsmallest(count, prompts, key=lambda ids: (len(ids) > spec.context // 2, digest(ids)))
    return [ids for ids in drawn if len(ids) <= spec.context // 2] or drawn


def prompt_rows(path: Path, spec: ModelSpec) -> list[Row]:
    unique = dict.fromkeys(tuple(prompt.ids) for prompt in read_prompts(path, spec))
    return [{"input_ids": ids, "prompt_length": len(ids)} for ids in unique]


def split_prompts(
    settings: RepairSettings, rows: Corpus | list[Row], spec: ModelSpec
) -> tuple[Questions, list[int]]:
    """Return the questions to judge on, and the places of the rows to train on. No prompt is in both."""
    name = str(settings.input or settings.data[0])
    distinct = {digest(prompt_of(row)): place for place, row in enumerate(rows) if row["prompt_length"]}
    count = counted(len(distinct), "distinct prompt")
    require(len(distinct) >= FEWEST_PROMPTS, f"{name} has {count}. A repair needs hundreds.")
    if settings.task:
        names = ("task", "data_dir", "split", "limit", "include_path", "confirm_run_unsafe_code")
        flags = {flag: getattr(settings, flag) for flag in names}
        questions = read_questions(QuestionSettings(**flags), spec)
        require(questions.has_accuracy, f"--task must have an accuracy, which {settings.task} does not have.")
    else:
        prompts = (prompt_of(rows[place]) for place in distinct.values())
        held_out = sample(prompts, min(settings.limit, len(distinct) // 5), spec)
        questions = Questions.of_tokens(f"held out of {Path(name).name}", held_out, spec)
    judged = set(map(tuple, questions.prompts))
    places = [place for place, row in enumerate(rows) if tuple(prompt_of(row)) not in judged]
    if settings.task:  # its instruction or examples change the tokens, and the question stays the same
        holds_question = exact_overlap(questions.wordings(spec))
        decode = partial(ChatEncoder(spec).decode, keep_special=True)
        places = [place for place in places if not holds_question(decode(prompt_of(rows[place])))]
    require(places, f"Every prompt of {name} is one that --task judges on. Give other prompts to train on.")
    say(f"{counted(len(judged), 'prompt')} to judge on, and {counted(len(places), 'other row')} to train on.")
    return questions, places
