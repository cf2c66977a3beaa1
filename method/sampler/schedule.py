"""When slots are revealed. A schedule is `due` [B, G]: the step at which a row's k-th reveal happens."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rainbow_padding.method.randomness import Stream, uniform
from rainbow_padding.method.sampler.settings import SamplerSettings

DREAM_FINAL_TIME = 1e-3


class Schedule:
    def __init__(self, settings: SamplerSettings, family: str) -> None:
        self.settings = settings
        self.blocks = list(_blocks(settings))
        self.steps = sum(steps for _, steps in self.blocks)
        counts = []
        for slots, steps in self.blocks:
            if family == "dream":
                counts += dream_counts(slots, steps, first_alone=settings.cache != "none")
            else:
                counts += llada_counts(slots, steps)
        self._due = torch.arange(self.steps).repeat_interleave(torch.tensor(counts))

    def due(self, keys: Tensor) -> Tensor:
        if self.settings.alg != "origin":
            return self._due.expand(len(keys), -1)
        # Dream's `origin` reveals each mask with probability 1 - s/t. That is the same as drawing a uniform
        # time for every slot beforehand.
        u = uniform(self.settings.seed, Stream.SCHEDULE, keys[:, None], torch.arange(len(self._due)))
        slots, steps = torch.tensor(self.blocks).T
        first_step, steps = (x.repeat_interleave(slots) for x in (steps.cumsum(0) - steps, steps))
        due: Tensor = first_step + (u * steps / (1 - DREAM_FINAL_TIME)).long().minimum(steps - 1)
        return due.sort(dim=1).values


def llada_counts(slots: int, steps: int) -> list[int]:
    """An even split, with the remainder in the first steps."""
    return [slots // steps + (step < slots % steps) for step in range(steps)]


def dream_counts(slots: int, steps: int, *, first_alone: bool) -> list[int]:
    """floor(masks left x (1 - s/t)), in float32 as in the official code.

    Under a cache, the first step reveals the block's first slot alone: later passes cannot predict it.
    """
    times = torch.linspace(1, DREAM_FINAL_TIME, steps + 1)
    counts = []
    for step, share in enumerate((1 - times[1:-1] / times[:-2]).numpy()):
        counts.append(1 if first_alone and step == 0 else int(slots * share))
        slots -= counts[-1]
    return [*counts, slots]


def _blocks(settings: SamplerSettings) -> Iterator[tuple[int, int]]:
    """Slots and steps of each block. Steps are shared out by size, and no block gets none."""
    assert settings.steps and settings.block_length
    length = settings.gen_length
    for start in range(0, length, settings.block_length):
        end = min(start + settings.block_length, length)
        yield end - start, max(1, settings.steps * end // length - settings.steps * start // length)
