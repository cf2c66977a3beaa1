"""The `diagnose` command: trace a few answers on canvases of growing length, and probe the model."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from rainbow_padding.console import RAINBOW, progress, say, warn
from rainbow_padding.cost import MORE_PROCESSES, Shortcuts, Work, planned
from rainbow_padding.eval.commands.diagnose import analyses
from rainbow_padding.eval.commands.diagnose.report import SCOPE, publish, verdict_line
from rainbow_padding.eval.core.intervals import paired_means
from rainbow_padding.eval.report.page import prepare_folder
from rainbow_padding.eval.scoring.answers import text_length
from rainbow_padding.eval.scoring.arms import choose_canvases, read_arms
from rainbow_padding.eval.scoring.cells import summarise, work_of
from rainbow_padding.eval.scoring.decoder import Decoder
from rainbow_padding.eval.scoring.questions import PromptList, graded_row, read_questions
from rainbow_padding.eval.scoring.store import Shelf
from rainbow_padding.eval.settings import DiagnoseSettings, QuestionSettings
from rainbow_padding.files import write_json
from rainbow_padding.flags import flatten
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.cost import LARGER_BATCH
from rainbow_padding.method.sampler.loop import Generation, Sampler
from rainbow_padding.method.sampler.settings import rows_per_batch
from rainbow_padding.models.spec import ModelSpec

FORMAT_VERSION = 1
RESULT_FILE = "diagnose.json"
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
"""None has a good answer of a few words."""


def run(settings: DiagnoseSettings) -> None:
    processes, folder = Processes(settings.models.model.device), settings.output_dir.expanduser()
    arms = read_arms(settings.models)
    specs = [arm.spec for arm in arms]
    prompts = [_read_prompts(settings, spec, all(one.is_embedded for one in specs)) for spec in specs]
    lengths = choose_canvases(settings.gen_lengths, specs, prompts)
    processes.on_first(partial(prepare_folder, folder, RESULT_FILE))
    asked, shelf = list(zip(arms, prompts, strict=True)), Shelf.beside(folder)
    work = sum((work_of(*one, map(settings.decoding.on_canvas, lengths)) for one in asked), Work())
    inexact = "--limit", "fewer or shorter --gen_lengths", "--tokens_per_step 2"
    with planned(work, Shortcuts((MORE_PROCESSES, LARGER_BATCH), inexact)):
        runs = [examine(Decoder(arm, processes, shelf), some, lengths, settings) for arm, some in asked]
    result = {"format_version": FORMAT_VERSION, "prompts": prompts[0].name, "runs": runs}
    processes.on_first(partial(write_json, folder / RESULT_FILE, result))
    processes.on_first(partial(publish, folder, result))
    shelf.clear()
    for found in runs:
        say(verdict_line(found))
    say(SCOPE)


def examine(
    decoder: Decoder, prompts: PromptList, lengths: Sequence[int], settings: DiagnoseSettings
) -> dict[str, Any]:
    """All that diagnose.json holds about one model. `lengths` are in rising order."""
    arm, model, stops = decoder.arm, decoder.model, decoder.arm.spec.tokens.stops
    canvases: list[dict[str, Any]] = []
    confidences: list[float] = []
    for length in reversed(lengths):  # so that a lack of memory shows at once
        sampler = decoder.sampler(settings.decoding.on_canvas(length))
        answers = decoder.decode(sampler.settings, prompts.ids, f"{arm.label}, canvas {length}")
        items = [_trace(text, answer, sampler) for text, answer in zip(prompts.texts, answers, strict=True)]
        share = analyses.early_share(answers, stops, sampler.schedule.steps, bool(sampler.settings.ban_pads))
        about = {"gen_length": length, "steps": sampler.schedule.steps, "early_share": share}
        canvases.insert(0, about | summarise(items) | {"settings": flatten(sampler.settings), "items": items})
        confidences += [p for answer in answers for p in analyses.early_confidences(answer, sampler.pads)]

    if sampler.settings.any_order:
        warn(f"{arm.label} decodes with any-order attention, but its prior and cascade use full attention.")
    by_canvas = [[*map(text_length, canvas["items"])] for canvas in canvases]
    # Probe the middle of each prompt's longest answer: a slot that the model would rather fill with content.
    slots = [min(max(some) // 2, lengths[-1] - 2) for some in zip(*by_canvas, strict=True)]
    rows = rows_per_batch(settings.decoding, prompts.longest + lengths[-1], model.device.type)
    with progress(f"{arm.label}, probing", len(canvases) + 1) as advance:
        for canvas in canvases:
            canvas["prior"] = analyses.prior(model, prompts.ids, canvas["gen_length"])
            advance()
        cascade = analyses.cascade(model, prompts.ids, slots, lengths[-1], rows)
    change = paired_means(by_canvas[0], by_canvas[-1])
    verdict, reason = analyses.judge(canvases[0], canvases[-1], change)
    return arm.describe() | {
        "verdict": verdict,
        "reason": reason,
        "length_change": change,
        "cascade": cascade,
        "choice_of_k": analyses.choice_of_k(confidences),
        "canvases": canvases,
    }


def _trace(prompt: str, answer: Generation, sampler: Sampler) -> dict[str, Any]:
    """`kinds` has a letter a slot: c for content, e for <eos>, and 0 to 6 for a pad's colour."""
    letters = dict.fromkeys(sampler.pads, "0") | dict.fromkeys(sampler.spec.tokens.stops, "e")
    letters |= {pad: str(place % len(RAINBOW)) for place, pad in enumerate(sampler.padding.pad_ids)}
    kinds = "".join(letters.get(token, "c") for token in answer.canvas)
    return graded_row(prompt, None, answer) | {"kinds": kinds, "reveal_step": answer.reveal_step}


def _read_prompts(settings: DiagnoseSettings, spec: ModelSpec, is_embedded: bool) -> PromptList:
    if settings.input:
        return PromptList.of_file(settings.input, spec, settings.limit)
    if is_embedded:
        found = read_questions(QuestionSettings(limit=settings.limit or EMBEDDED_PROMPTS), spec)
        assert isinstance(found, PromptList)
        return found
    return PromptList.of_texts("built-in", PROMPTS[: settings.limit], spec)
