"""The `generate` command."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

from rich.live import Live
from rich.text import Text

from rainbow_padding.commands.settings import GenerateSettings
from rainbow_padding.console import RAINBOW, console, counted, inform, printable, say, warn
from rainbow_padding.cost import planned
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.padding import Padding
from rainbow_padding.data.readers.prompts import Prompt, read_prompts
from rainbow_padding.eval.scoring.answers import answer_row
from rainbow_padding.eval.scoring.arms import Arm
from rainbow_padding.eval.scoring.decoder import Decoder
from rainbow_padding.eval.scoring.store import Shelf
from rainbow_padding.files import require_writable, write_jsonl
from rainbow_padding.flags import as_arguments, override
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.batch import Batch
from rainbow_padding.method.sampler.cost import Watcher, decoding_shortcuts, decoding_work
from rainbow_padding.method.sampler.loop import Generation, Sampler, check_prompts
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.spec import ModelSpec, read_spec

SECONDS_PER_FRAME = 0.04


def run(settings: GenerateSettings) -> None:
    processes = Processes(settings.model.device)
    spec = read_spec(settings.model)
    spec.announce()
    if settings.input:
        asked = read_prompts(settings.input, spec)
    else:
        ids = ChatEncoder(spec).prompt([{"role": "user", "content": settings.prompt}])
        asked = [Prompt(ids, settings.prompt)]
    prompts = [prompt.ids for prompt in asked]
    padding = Padding.for_decoding(spec, settings.padding)
    decoding = with_recorded(settings.sampler, spec)
    sampler = decoding.for_model(spec, padding)
    check_prompts(spec, prompts, sampler.gen_length)
    decoder = Decoder(Arm("", settings.model, spec, padding), processes, choose_shelf(settings, processes))
    shortcuts = decoding_shortcuts(sampler, "a lower --gen_length or --steps")
    with planned(decoding_work(sampler, [*map(len, prompts)]), shortcuts):
        show = live_canvas if settings.show else None
        answers = decoder.decode(decoding, prompts, "Generating", show)
    processes.on_first(lambda: deliver(asked, answers, settings))
    decoder.shelf.clear()
    if settings.output:
        say(f"Wrote {counted(len(answers), 'answer')} to {settings.output}.")
    if unfinished := sum(not answer.ended for answer in answers):
        warn(
            f"{unfinished} of {counted(len(answers), 'answer')} ran out of canvas. "
            "A larger --gen_length gives them room."
        )


def with_recorded(sampler: SamplerSettings, spec: ModelSpec) -> SamplerSettings:
    if recorded := sampler.recorded(spec):
        inform(f"Decoding as the run records: {' '.join(as_arguments(recorded))}.")
    return override(sampler, recorded)


def choose_shelf(settings: GenerateSettings, processes: Processes) -> Shelf:
    """Where answers wait for the last one. A bad --output shows here, before it has cost any decoding."""
    output = settings.output
    if output and (output.is_file() or not output.exists()):  # not a pipe or a device
        folder = output.resolve().parent
        processes.on_first(lambda: require_writable(folder, "--output's folder"))
        return Shelf.beside(folder) if settings.input else Shelf()
    return Shelf.in_cache("generate") if settings.input else Shelf()


def deliver(asked: Sequence[Prompt], answers: Sequence[Generation], settings: GenerateSettings) -> None:
    pairs = zip(asked, answers, strict=True)
    if settings.output:
        rows = (prompt.origin() | answer_row(one) | {"output_ids": one.output_ids} for prompt, one in pairs)
        write_jsonl(settings.output, rows)
    else:
        for prompt, answer in pairs:
            say(f"[{prompt.index + 1}] {answer.text}" if settings.input else answer.text)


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
