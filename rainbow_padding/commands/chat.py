"""The `chat` command: a conversation in the terminal, with each answer's canvas drawn as it fills."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress

from rainbow_padding.commands.generate import live_canvas, with_recorded
from rainbow_padding.commands.settings import ChatSettings
from rainbow_padding.console import console, say, warn
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.padding import Padding
from rainbow_padding.errors import UserError
from rainbow_padding.method.sampler.loop import Sampler, check_prompts
from rainbow_padding.models.loading import load_model
from rainbow_padding.models.spec import read_spec

Turns = list[dict[str, str]]


def run(settings: ChatSettings) -> None:
    spec = read_spec(settings.model)
    spec.announce()
    padding, opening = Padding.for_decoding(spec, settings.padding), []
    if settings.system:
        opening.append({"role": "system", "content": settings.system})
    shortest = ChatEncoder(spec).prompt([*opening, {"role": "user", "content": "?"}])
    decoding = with_recorded(settings.sampler, spec)
    check_prompts(spec, [shortest], decoding.for_model(spec, padding).gen_length)
    sampler, turns = Sampler(load_model(spec, settings.model), decoding, padding), Turns()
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
    """Print the answer to the last of `turns`. Returns the conversation, less the turns that no longer fit."""
    context = min(sampler.spec.context, sampler.spec.family.usable_context or sampler.spec.context)
    room, start = context - sampler.settings.gen_length, 0
    while len(prompt := sampler.encoder.prompt([*opening, *turns[start:]])) > room and start + 1 < len(turns):
        start += 2
    with live_canvas(sampler) if console(stderr=True).is_terminal else nullcontext() as watch:
        ((_, reply),) = sampler.stream([prompt], [key], watch)
    say(reply.text)
    if start:
        warn(f"The oldest {start} messages no longer fit the model's context, and are forgotten.")
    if not reply.ended:
        warn("The answer ran out of canvas. A larger --gen_length gives it room.")
    return [*turns[start:], {"role": "assistant", "content": reply.text}]


def _lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` its editing keys and history)
    with suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line
