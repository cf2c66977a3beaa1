"""Decode a list of prompts with every process of a job."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

from rainbow_padding.console import progress
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.batch import Batch
from rainbow_padding.method.sampler.loop import Generation, Prompts, Sampler


def decode(
    sampler: Sampler,
    prompts: Prompts,
    processes: Processes,
    label: str | None = None,
    *,
    keys: Sequence[int] | None = None,
    consecutive: bool = False,
    watch: Callable[[Batch], None] | None = None,
) -> list[Generation]:
    """All the answers, in order and in every process. With a `label`, progress is shown.

    `keys` fix the random draws, and default to the prompts' places. `consecutive` is that of `Processes.share`.
    """
    places, mine = processes.share(range(len(prompts)), consecutive=consecutive), {}
    my_keys = places if keys is None else [keys[place] for place in places]
    with progress(label, len(places)) if label else nullcontext(_show_nothing) as advance:

        def show_step(batch: Batch) -> None:  # a few prompts all finish together, after many steps
            advance(0, f"step {int(batch.step.max()) + 1}")

        watch = watch or (show_step if label else None)
        for index, answer in sampler.stream([prompts[place] for place in places], my_keys, watch):
            mine[places[index]] = answer
            advance()
    found = {place: answer for some in processes.gather(mine) for place, answer in some.items()}
    return [found[place] for place in range(len(prompts))]


def _show_nothing(*_: object) -> None: ...
