"""The `chat` command: a conversation in the terminal, with each answer's canvas drawn as it fills."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress

from rainbow_padding.commands.generate import live_canvas, with_recorded
from rainbow_padding.commands.settings import ChatSettings
from rainbow_padding.console import console, say, warn
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.errors import UserError
from rainbow_padding.eval.core.model import Model
from rainbow_padding.method.sampler.loop import Sampler, check_prompts

Turns = list[dict[str, str]]


def run(settings: ChatSettings) -> None:
    model = Model.read(settings.model, settings.padding)
    model.spec.announce()
    opening = [{"role": "system", "content": settings.system}] if settings.system else []
    shortest = ChatEncoder(model.spec).prompt([*opening, {"role": "user", "content": "?"}])
    decoding = with_recorded(settings.sampler, model.spec)
    check_prompts(model.spec, [shortest], model.resolve(decoding).gen_length)
    sampler = model.sampler(decoding)
    turns: Turns = []
    say("Type a message. /reset forgets the conversation, and /exit or Ctrl-D ends it.")
    for number, line in enumerate(_lines()):
        if line == "/exit":
            break
        if line == "/reset":
            turns = []
            continue
        try:
            turns = answer(sampler, opening, [*turns, {"role": "user", "content": line}], number)
        except UserError as error:
            warn(f"{error} That message is left out.")
        except KeyboardInterrupt:
            warn("Stopped. That message is left out.")


def answer(sampler: Sampler, opening: Turns, turns: Turns, key: int) -> Turns:
    """Print the answer to the last of `turns`. Return the conversation, less the turns that no longer fit."""
    context = min(sampler.spec.context, sampler.spec.family.usable_context or sampler.spec.context)
    room = context - sampler.settings.gen_length
    start = 0
    while len(prompt := sampler.encoder.prompt([*opening, *turns[start:]])) > room and start + 1 < len(turns):
        start += 2
    with live_canvas(sampler) if console(stderr=True).is_terminal else nullcontext() as watch:
        ((_, generation),) = sampler.stream([prompt], [key], watch)
    say(generation.text)
    if start:
        warn(f"The oldest {start} messages no longer fit the model's context, and are forgotten.")
    if not generation.ended:
        warn("The answer ran out of canvas. A larger --gen_length gives it room.")
    return [*turns[start:], {"role": "assistant", "content": generation.text}]


def _lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` its editing keys and history)
    with suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line
