"""The `generate` command."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from rainbow_padding.console import progress, say, warn
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.padding import Padding
from rainbow_padding.data.prompts import read_prompts
from rainbow_padding.files import atomic
from rainbow_padding.method.live import live_canvas
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.loop import Generation, Prompts, Sampler, check_prompts
from rainbow_padding.method.settings import GenerateSettings
from rainbow_padding.models.loading import load_model
from rainbow_padding.models.spec import read_spec


def run(settings: GenerateSettings) -> None:
    processes = Processes(settings.model.device)
    spec = read_spec(settings.model)
    spec.announce()
    if settings.input:
        prompts = read_prompts(settings.input, spec)
    else:
        prompts = [ChatEncoder(spec).prompt([{"role": "user", "content": settings.prompt}])]
    check_prompts(spec, prompts, settings.sampler.resolved(spec.family).gen_length)
    padding = Padding.for_decoding(spec, settings.padding)
    with ExitStack() as stack:
        output = None
        if settings.output and processes.rank == 0:  # opened first, so that a bad path costs no decoding
            output = stack.enter_context(
                stack.enter_context(atomic(settings.output)).open("w", encoding="utf-8")
            )
        sampler = Sampler(load_model(spec, settings.model), settings.sampler, padding)
        mine = dict(_decode(sampler, prompts, processes, settings.show))
        found = {index: answer for some in processes.gather(mine) for index, answer in some.items()}
        answers = [found[index] for index in range(len(prompts))]
        for number, answer in enumerate(answers, start=1):
            if output:
                output.write(json.dumps(as_row(answer)) + "\n")
            else:
                say(f"[{number}] {answer.text}" if settings.input else answer.text)
    if settings.output:
        say(f"Wrote {len(answers):,} answers to {settings.output}.")
    if unfinished := sum(not answer.ended for answer in answers):
        warn(
            f"{unfinished} of {len(answers)} answers ran out of canvas. A larger --gen_length gives them room."
        )


def as_row(answer: Generation) -> dict[str, Any]:
    names = ("text", "output_ids", "length", "forward_passes", "ended", "pad_count", "tokens_processed")
    return {name: getattr(answer, name) for name in names} | {"canvas_length": len(answer.canvas)}


def _decode(
    sampler: Sampler, prompts: Prompts, processes: Processes, show: bool
) -> Iterator[tuple[int, Generation]]:
    keys = processes.share(range(len(prompts)))
    with ExitStack() as stack:
        watch = stack.enter_context(live_canvas(sampler)) if show else None
        advance = None if show else stack.enter_context(progress("Generating", len(keys)))
        for index, answer in sampler.stream([prompts[key] for key in keys], keys, watch):
            if advance:
                advance()
            yield keys[index], answer
