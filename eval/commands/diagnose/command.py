"""The `diagnose` command: trace a few answers on canvases of growing length, and probe the model."""

from functools import partial
from typing import Any

import numpy as np

from rainbow_padding.console import RAINBOW, progress
from rainbow_padding.cost import MORE_PROCESSES, Shortcuts, Work, planned
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.eval.commands.diagnose import analyses
from rainbow_padding.eval.commands.diagnose.report import RESULT_FILE, publish
from rainbow_padding.eval.core import overflow
from rainbow_padding.eval.core.answers import ANSWERS, AnswerStore, NamedAnswers
from rainbow_padding.eval.core.evaluate import Decoding, evaluate, work_of
from rainbow_padding.eval.core.intervals import paired_means
from rainbow_padding.eval.core.model import Model, read_models
from rainbow_padding.eval.core.questions import Question, Questions, choose_canvases, read_questions
from rainbow_padding.eval.core.results import Cell
from rainbow_padding.eval.report.page import prepare_folder
from rainbow_padding.eval.settings import DiagnoseSettings, QuestionSettings
from rainbow_padding.files import digest
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.cost import LARGER_BATCH
from rainbow_padding.models.spec import ModelSpec

FORMAT_VERSION = 1
EMBEDDED_PROMPTS = 48
PROMPTS = (
    "A tank holds 240 litres. One pipe fills it in 6 hours and another drains it in 10. With both open, "
    "how long does it take to fill? Work step by step.",
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "Why does the Moon have phases?",
    "Find all real x with x^2 - 5x + 6 < 0, and show your reasoning.",
    "Write a short email that asks a landlord to repair a leaking tap.",
    "Compare travelling by train with travelling by car.",
    "Mia buys 3 notebooks at $4 each and 5 pens at $1.50 each, and pays with $30. What is her change? "
    "Work step by step.",
    "How do I bake a loaf of bread?",
)
"""None of these has a good answer of a few words."""


def run(settings: DiagnoseSettings) -> None:
    processes = Processes(settings.models.model.device)
    folder = settings.output_dir.expanduser()
    models = read_models(settings.models)
    specs = [model.spec for model in models]
    is_embedded = all(spec.is_embedded for spec in specs)
    all_questions = [_read_questions(settings, spec, is_embedded) for spec in specs]
    lengths = choose_canvases(settings.gen_lengths, specs, all_questions)
    decodings = [Decoding(settings.decoding.on_canvas(length)) for length in lengths]
    jobs = list(zip(models, all_questions, strict=True))
    work = sum((work_of(model, questions, decodings) for model, questions in jobs), Work())
    inexact = ("--limit", "fewer or shorter --gen_lengths", "--tokens_per_step 2")
    with processes.owning(folder), planned(work, Shortcuts((MORE_PROCESSES, LARGER_BATCH), inexact)):
        processes.on_first(partial(prepare_folder, folder, RESULT_FILE))
        store = AnswerStore(folder / ANSWERS, processes)
        runs = [examine(model, evaluate(model, asked, decodings, store), store) for model, asked in jobs]
        result = {"format_version": FORMAT_VERSION, "prompts": all_questions[0].name, "runs": runs}
        processes.on_first(partial(publish, folder, result))


def examine(model: Model, cells: list[Cell], store: AnswerStore) -> dict[str, Any]:
    """Return all that diagnose.json holds about one model. The canvases are in rising order."""
    priors, cascade = probe(model, cells, store)
    model.unload()
    verdict, reason = overflow.judge(cells, model.spec)
    answers = [answer for cell in cells for answer in cell.generations]
    return model.describe() | {
        "verdict": verdict,
        "reason": reason,
        "length_change": paired_means(cells[0].column("length"), cells[-1].column("length")),
        "cascade": cascade,
        "choice_of_k": analyses.choice_of_k(answers, {*model.padding.pad_ids, *model.spec.tokens.free}),
        "canvases": [_trace(model, cell, prior) for cell, prior in zip(cells, priors, strict=True)],
    }


def probe(model: Model, cells: list[Cell], store: AnswerStore) -> tuple[list[list[float]], dict[str, Any]]:
    """Return the prior on each canvas and the cascade on the longest, as means over the prompts."""
    lengths = [cell.description["gen_length"] for cell in cells]
    any_order = bool(cells[0].description["settings"]["any_order"])
    # The middle of a prompt's longest answer is a slot that the model would rather fill with content.
    middles = np.max([cell.column("length") for cell in cells], axis=0) // 2
    slots = middles.clip(max=lengths[-1] - 2).tolist()
    distances = [2**power for power in range((lengths[-1] - 1 - max(slots)).bit_length())]
    targets = list(zip(cells[0].questions.prompts, slots, strict=True))
    target_of = {digest(target, 32): target for target in targets}

    def compute(missing: list[str]) -> NamedAnswers:
        if not missing:
            return
        denoiser = model.load()  # also with an empty share: under FSDP, each process holds a part of it
        share = store.processes.share(missing) if store.processes else missing
        with progress(f"{model.label}, probing", len(share)) as advance:
            for name in share:
                prompt, slot = target_of[name]
                priors = [analyses.prior(denoiser, prompt, length, any_order) for length in lengths]
                cascade = analyses.cascade(denoiser, prompt, slot, distances, lengths[-1], any_order)
                yield name, {"priors": priors, "cascade": cascade}
                advance()

    stored = store.complete(model, ["priors", lengths, distances, any_order], list(target_of), compute)
    answers = [stored[digest(target, 32)] for target in targets]
    by_canvas = zip(*(answer["priors"] for answer in answers), strict=True)
    unconditional, *conditional = np.mean([answer["cascade"] for answer in answers], axis=0).tolist()
    cascade = {"slots": slots, "k": distances, "p_eos": conditional, "unconditional": unconditional}
    return [np.mean(priors, axis=0).tolist() for priors in by_canvas], cascade


def _trace(model: Model, cell: Cell, prior: list[float]) -> dict[str, Any]:
    """Describe a canvas. An item's `kinds` has a letter a slot: c for content, e for <eos>, 0 to 6 for a pad."""
    letters = dict.fromkeys(model.spec.tokens.free, "0") | dict.fromkeys(model.spec.tokens.stops, "e")
    letters |= {pad: str(place % len(RAINBOW)) for place, pad in enumerate(model.padding.pad_ids)}
    canvas: dict[str, Any] = cell.summary() | {"steps": overflow.step_count(cell), "prior": prior}
    del canvas["items_file"]
    canvas["early_share"] = overflow.early_share(cell, model.spec)
    canvas["items"] = []
    for row, answer in zip(cell.rows, cell.generations, strict=True):
        kinds = "".join(letters.get(token, "c") for token in answer.canvas)
        canvas["items"].append(row | {"kinds": kinds, "reveal_step": answer.reveal_step})
    return canvas


def _read_questions(settings: DiagnoseSettings, spec: ModelSpec, is_embedded: bool) -> Questions:
    if settings.input:
        return Questions.of_file(settings.input, spec, settings.limit)
    if is_embedded:
        return read_questions(QuestionSettings(limit=settings.limit or EMBEDDED_PROMPTS), spec)
    encoder = ChatEncoder(spec)
    entries = []
    for place, text in enumerate(PROMPTS[: settings.limit]):
        rendered = encoder.render([{"role": "user", "content": text}])
        entries.append(Question(place, text, rendered, encoder.encode_rendered(rendered)))
    return Questions("built-in", entries)
