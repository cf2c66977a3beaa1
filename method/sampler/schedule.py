"""Decide when slots are revealed. A reveal schedule [B, L] holds the step at which a row's k-th reveal happens."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rainbow_padding.method.randomness import Stream, uniform
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.families import Family

DREAM_FINAL_TIME = 1e-3


class Schedule:
    def __init__(self, settings: SamplerSettings, family: Family) -> None:
        self.settings = settings
        self.blocks = list(_blocks(settings))
        self.steps = sum(steps for _, steps in self.blocks)
        tokens_per_step = SCHEDULES[family.schedule]
        first_alone = settings.cache in ("prefix", "dual")
        counts = [count for block in self.blocks for count in tokens_per_step(*block, first_alone)]
        self._steps = torch.arange(self.steps).repeat_interleave(torch.tensor(counts))

    def for_rows(self, keys: Tensor) -> Tensor:
        if self.settings.alg != "origin":
            return self._steps.expand(len(keys), -1)
        # Dream's `origin` reveals each mask with probability 1 - s/t. That is the same as drawing a uniform
        # time for every slot beforehand.
        u = uniform(self.settings.seed, Stream.SCHEDULE, keys[:, None], torch.arange(len(self._steps)))
        slots, steps = torch.tensor(self.blocks).T
        first_step = (steps.cumsum(0) - steps).repeat_interleave(slots)
        steps = steps.repeat_interleave(slots)
        drawn: Tensor = first_step + (u * steps / (1 - DREAM_FINAL_TIME)).long().minimum(steps - 1)
        return drawn.sort(dim=1).values


def even_tokens_per_step(slots: int, steps: int, first_alone: bool = False) -> list[int]:
    """LLaDA splits the slots evenly, with the remainder in the first steps."""
    return [slots // steps + (step < slots % steps) for step in range(steps)]


def linear_time_tokens_per_step(slots: int, steps: int, first_alone: bool = False) -> list[int]:
    """Dream reveals floor(masks left x (1 - s/t)), in float32 as in the official code.

    Under Fast-dLLM's caches, the first step reveals the block's first slot alone: later passes cannot predict it.
    """
    times = torch.linspace(1, DREAM_FINAL_TIME, steps + 1)
    counts = []
    for step, share in enumerate((1 - times[1:-1] / times[:-2]).numpy()):
        counts.append(1 if first_alone and step == 0 else int(slots * share))
        slots -= counts[-1]
    return [*counts, slots]


SCHEDULES = {"even": even_tokens_per_step, "linear_time": linear_time_tokens_per_step}
"""The keys are the values of `Family.schedule`."""


def _blocks(settings: SamplerSettings) -> Iterator[tuple[int, int]]:
    """Yield the slots and the steps of each block. Steps are shared out by size, and no block gets none."""
    L = settings.gen_length
    size = settings.slots_per_block
    steps = settings.steps or L
    for start in range(0, L, size):
        end = min(start + size, L)
        yield end - start, max(1, steps * end // L - steps * start // L)
