"""The `generate` command."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

from rich.live import Live
from rich.text import Text

from rainbow_padding.commands.settings import GenerateSettings
from rainbow_padding.console import RAINBOW, console, counted, inform, printable, say, warn
from rainbow_padding.cost import planned
from rainbow_padding.data.readers.prompts import Prompt, read_prompts
from rainbow_padding.eval.core.answers import AnswerStore
from rainbow_padding.eval.core.model import Model
from rainbow_padding.eval.core.results import answer_row
from rainbow_padding.files import replacing, require_replaceable, require_writable, write_jsonl
from rainbow_padding.flags import as_arguments, flatten, override
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.batch import Batch
from rainbow_padding.method.sampler.cost import Watcher, decoding_shortcuts, decoding_work
from rainbow_padding.method.sampler.loop import Generation, Sampler, check_prompts
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.settings import absolute
from rainbow_padding.models.spec import ModelSpec

SECONDS_PER_FRAME = 0.04
_FREE_FLAGS = ("output", "show", "batch_size", "device", "compile")


def run(settings: GenerateSettings) -> None:
    processes = Processes(settings.model.device)
    model = Model.read(settings.model, settings.padding)
    model.spec.announce()
    prompts = read_prompts(settings.input or [{"prompt": settings.prompt}], model.spec)
    model.needs_template = any(prompt.is_chat for prompt in prompts)
    prompt_ids = [prompt.ids for prompt in prompts]
    decoding = with_recorded(settings.sampler, model.spec)
    resolved = model.resolve(decoding)
    check_prompts(model.spec, prompt_ids, resolved.gen_length)
    folder = processes.on_first(lambda: prepare_output(settings))
    store = AnswerStore(None, processes)
    if settings.input:
        store = AnswerStore.temporary(folder, prompt_ids, processes)
    shortcuts = decoding_shortcuts(resolved, "a lower --gen_length or --steps")
    with planned(decoding_work(resolved, [*map(len, prompt_ids)]), shortcuts):
        display = live_canvas if settings.show else None
        answers = store.generate(model, decoding, prompt_ids, "Generating", display=display)
    processes.on_first(lambda: deliver(prompts, answers, settings))
    store.discard()
    if unfinished := sum(not answer.ended for answer in answers):
        total = counted(len(answers), "answer")
        elsewhere = ", with a new --output," if settings.output else ""
        warn(f"{unfinished} of {total} ran out of canvas. A larger --gen_length{elsewhere} gives them room.")


def with_recorded(sampler: SamplerSettings, spec: ModelSpec) -> SamplerSettings:
    """Add the decoding that the model's run records, and say so."""
    if recorded := sampler.recorded(spec):
        inform(f"Decoding as the run records: {' '.join(as_arguments(recorded))}.")
    return override(sampler, recorded)


def prepare_output(settings: GenerateSettings) -> Path | None:
    """Refuse a bad --output before it has cost any decoding. Return its folder, unless it is a pipe or a device."""
    output = settings.output
    if output is None or (output.exists() and not output.is_file()):
        return None
    require_replaceable(output, job_of(settings))
    require_writable(output.resolve().parent, "--output's folder")
    return output.resolve().parent


def job_of(settings: GenerateSettings) -> dict[str, Any]:
    """Return the flags that say which answers are asked for, however their paths are spelled."""
    flags = {name: value for name, value in flatten(settings).items() if name not in _FREE_FLAGS}
    paths = [name for name in ("input", "model_path", "lora_path") if flags[name]]
    return flags | {name: absolute(flags[name]) for name in paths}


def deliver(prompts: Sequence[Prompt], answers: Sequence[Generation], settings: GenerateSettings) -> None:
    """Write the answers to --output, or else print them."""
    rows = []
    for prompt, answer in zip(prompts, answers, strict=True):
        rows.append(prompt.origin() | answer_row(answer) | {"output_ids": answer.output_ids})
        if not settings.output:
            say(f"[{prompt.index + 1}] {answer.text}" if settings.input else answer.text)
    if settings.output:
        with replacing(settings.output, job_of(settings)) as scratch:
            write_jsonl(scratch, rows)
        say(f"Wrote {counted(len(answers), 'answer')} to {settings.output}.")


@contextmanager
def live_canvas(sampler: Sampler) -> Iterator[Watcher]:
    """Yield a watcher for `Sampler.stream` that draws the batch's first row."""
    out = console(stderr=True)
    with Live(console=out, auto_refresh=False) as live:
        last_frame = 0.0

        def watch(batch: Batch) -> None:
            nonlocal last_frame
            live.update(draw(batch.canvas[0, : int(batch.size[0])].tolist(), sampler), refresh=True)
            if out.is_terminal:  # a small model would finish before the eye could follow
                time.sleep(max(0.0, last_frame + SECONDS_PER_FRAME - time.monotonic()))
                last_frame = time.monotonic()

        yield watch
    if not out.is_terminal:  # rich ends the last frame's line only on a terminal
        out.line()


def draw(canvas: Sequence[int], sampler: Sampler) -> Text:
    """Return the canvas as text, with a mark for each mask, end token and pad."""
    tokens = sampler.spec.tokens
    marks = {pad: ("█", RAINBOW[k % len(RAINBOW)]) for k, pad in enumerate(sampler.padding.pad_ids)}
    marks |= {tokens.mask: ("·", "dim")} | dict.fromkeys(tokens.stops, ("∎", "bold"))
    text = Text()
    for mark, run in groupby(canvas, key=marks.get):
        ids = list(run)  # decoded together, since one character can span several tokens
        if mark:
            text.append(mark[0] * len(ids), style=mark[1])
        else:
            text.append(printable(sampler.encoder.decode(ids)))
    return text
