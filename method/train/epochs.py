"""The rows of a step are a function of the seed and the step, so there is no loader to resume."""

import math
from functools import lru_cache

from rainbow_padding.errors import require
from rainbow_padding.method.randomness import Stream, permutation
from rainbow_padding.method.train.settings import TrainingSettings

MAX_VALIDATION_SHARE = 0.05
_cached_permutation = lru_cache(maxsize=1)(permutation)


class Epochs:
    """Some rows are held out, and the others get a new order for each epoch. An epoch's last step may be short."""

    def __init__(self, rows: int, validation_rows: int, settings: TrainingSettings) -> None:
        require(rows, "There are no rows to train on.")
        held_out = min(validation_rows, int(rows * MAX_VALIDATION_SHARE))
        order = permutation(rows, Stream.SPLIT)  # no seed: runs that are compared share their validation rows
        self.validation: list[int] = order[:held_out].tolist()
        self.training = order[held_out:]
        self.settings = settings
        self.steps_per_epoch = math.ceil(len(self.training) / settings.rows_per_step)
        self.total_steps = settings.max_steps or settings.epochs * self.steps_per_epoch

    def rows(self, step: int) -> list[int]:
        epoch, index = divmod(step, self.steps_per_epoch)
        order = _cached_permutation(len(self.training), self.settings.seed, Stream.SHUFFLE, epoch)
        size = self.settings.rows_per_step
        return self.training[order[index * size : (index + 1) * size]].tolist()

    def first_epoch(self) -> list[list[int]]:
        """Return the rows of each step, up to the end of the first epoch or of the run."""
        return [self.rows(step) for step in range(min(self.total_steps, self.steps_per_epoch))]

    def validation_batches(self) -> list[list[int]]:
        size = self.settings.rows_per_step
        return [self.validation[start : start + size] for start in range(0, len(self.validation), size)]
