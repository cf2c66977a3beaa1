"""The processes that `accelerate launch` or torchrun started. Alone, every operation here is free."""

import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TypeVar

import torch
from accelerate import Accelerator
from accelerate.state import is_initialized
from accelerate.utils import InitProcessGroupKwargs, gather_object
from torch import Tensor

from rainbow_padding.errors import UserError, explain
from rainbow_padding.models import sharding
from rainbow_padding.models.loading import choose_device

T = TypeVar("T")
Rows = TypeVar("Rows", list[int], Tensor)


class Processes:
    def __init__(self, device: str) -> None:
        """Join the process group. With `cpu` left unset, each CPU process would believe that it is alone."""
        self.accelerator = Accelerator(
            # Accelerate raises if `cpu=` changes after its first initialisation.
            cpu=choose_device(device).type == "cpu" and not is_initialized(),
            # The default is ten minutes, but shares of a benchmark can end hours apart.
            kwargs_handlers=[InitProcessGroupKwargs(timeout=timedelta(days=1))],
        )
        self.rank: int = self.accelerator.process_index
        self.count: int = self.accelerator.num_processes
        sharding.configure(self.count)

    def share(self, items: Sequence[T], *, consecutive: bool = False) -> Sequence[T]:
        """This process's part of `items`, which may be empty. They are dealt in turn, or cut into stretches."""
        if consecutive:
            return items[len(items) * self.rank // self.count : len(items) * (self.rank + 1) // self.count]
        return items[self.rank :: self.count]

    def micro_batches(self, rows: Rows, most: int) -> list[Rows]:
        """This process's parts of `rows`: of `most` rows, or fewer if a process would be idle."""
        size = max(1, min(most, math.ceil(len(rows) / self.count)))
        return [rows[start : start + size] for start in self.share(range(0, len(rows), size))]

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank. All processes wait here for each other."""
        sharding.join_pending_forwards()
        values: list[T] = gather_object([value])
        return values

    def all_reduce_sum(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the processes."""
        if self.count > 1:
            sharding.join_pending_forwards()
            for pending in [torch.distributed.all_reduce(tensor, async_op=True) for tensor in tensors]:
                pending.wait()

    def on_first(self, action: Callable[[], T]) -> T:
        """Run `action` in the first process. All get its result, or stop with its error."""
        if self.count == 1:
            return action()
        result, failure = None, None
        if self.rank == 0:
            try:
                result = action()
            except Exception as error:
                failure = explain(error)
                if failure is None:
                    raise
        result, failure = self.gather((result, failure))[0]
        if failure:
            raise UserError(failure)
        return result  # type: ignore[return-value]
