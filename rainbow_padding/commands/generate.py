"""The `generate` command."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby

from rich.live import Live
from rich.text import Text

from rainbow_padding.commands.settings import GenerateSettings
from rainbow_padding.console import RAINBOW, console, printable, say, warn
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.padding import Padding
from rainbow_padding.data.readers.prompts import Prompt, read_prompts
from rainbow_padding.eval.scoring.answers import answer_row
from rainbow_padding.files import atomic
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.batch import Batch
from rainbow_padding.method.sampler.loop import Sampler, check_prompts, decode
from rainbow_padding.models.loading import load_model
from rainbow_padding.models.spec import read_spec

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
    check_prompts(spec, prompts, settings.sampler.for_model(spec, padding).gen_length)
    with ExitStack() as stack:
        output = None
        if settings.output and processes.rank == 0:  # opened first, so that a bad path costs no decoding
            output = stack.enter_context(
                stack.enter_context(atomic(settings.output)).open("w", encoding="utf-8")
            )
        sampler = Sampler(load_model(spec, settings.model), settings.sampler, padding)
        if settings.show:
            with live_canvas(sampler) as watch:
                answers = decode(sampler, prompts, processes, watch=watch)
        else:
            answers = decode(sampler, prompts, processes, "Generating")
        for prompt, answer in zip(asked, answers, strict=True):
            if output:
                row = prompt.origin() | answer_row(answer) | {"output_ids": answer.output_ids}
                output.write(json.dumps(row) + "\n")
            else:
                say(f"[{prompt.index + 1}] {answer.text}" if settings.input else answer.text)
    if settings.output:
        say(f"Wrote {len(answers):,} answers to {settings.output}.")
    if unfinished := sum(not answer.ended for answer in answers):
        warn(
            f"{unfinished} of {len(answers)} answers ran out of canvas. A larger --gen_length gives them room."
        )


@contextmanager
def live_canvas(sampler: Sampler) -> Iterator[Callable[[Batch], None]]:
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
