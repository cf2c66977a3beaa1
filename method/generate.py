"""The `generate` command."""

import json
from contextlib import ExitStack
from typing import Any

from rainbow_padding.console import say, warn
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.padding import Padding
from rainbow_padding.data.prompts import read_prompts
from rainbow_padding.files import atomic
from rainbow_padding.method.decoding import decode
from rainbow_padding.method.live import live_canvas
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.loop import Generation, Sampler, check_prompts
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
        if settings.show:
            with live_canvas(sampler) as watch:
                answers = decode(sampler, prompts, processes, watch=watch)
        else:
            answers = decode(sampler, prompts, processes, "Generating")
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
