"""Estimate what decoding costs at most, and report how far it has come."""

import math
from collections.abc import Callable, Collection

from rainbow_padding.console import Advance
from rainbow_padding.cost import MORE_PROCESSES, Shortcuts, Work
from rainbow_padding.method.sampler.batch import NOT_YET, Batch
from rainbow_padding.method.sampler.settings import SamplerSettings

LARGER_BATCH = "a larger --batch_size where memory allows"
Watcher = Callable[[Batch], None]


def decoding_work(settings: SamplerSettings, prompt_lengths: Collection[int]) -> Work:
    """Count as if every answer filled its canvas and no cache saved a token. `settings` are from `for_model`."""
    L = settings.gen_length
    blocks = math.ceil(L / settings.slots_per_block)
    passes = max(settings.steps or L, blocks)
    if settings.is_adaptive or (passes > L and not settings.full_trace):
        passes = L
    if settings.slots_at_start < L:  # each canvas that is tried takes a pass
        passes += blocks if settings.decoder == "void" else math.ceil(math.log2(L / settings.slots_at_start))
    tokens = (sum(prompt_lengths) + L * len(prompt_lengths)) * (2 if settings.cfg_scale else 1)
    return Work(len(prompt_lengths), passes * len(prompt_lengths), passes * tokens)


def decoding_shortcuts(settings: SamplerSettings, *inexact: str) -> Shortcuts:
    """List the ways to decode sooner. The command adds its `inexact` ones."""
    return Shortcuts((MORE_PROCESSES, LARGER_BATCH), inexact if settings.fast else ("--fast", *inexact))


def report_steps(advance: Advance) -> Watcher:
    """Return a watcher for `Sampler.stream`, since a batch's rows may all finish together, after many minutes."""

    def watch(batch: Batch) -> None:
        advance(0, under_way=int((batch.reveal_step != NOT_YET).sum()) / len(batch.slot))

    return watch
