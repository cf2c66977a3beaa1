"""Share work between the processes that `accelerate launch` or torchrun started. Alone, all of it is free."""

import heapq
import math
import os
import platform
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor

from rainbow_padding.console import counted
from rainbow_padding.errors import UserError, explain, require
from rainbow_padding.files import locked
from rainbow_padding.models import sharding
from rainbow_padding.models.devices import choose_device

FILLER_WORTH_A_PASS = 512
"""On a GPU, launching a pass takes about as long as feeding this many tokens."""

T = TypeVar("T")
Rows = TypeVar("Rows", list[int], Tensor)


class Processes:
    def __init__(self, device: str) -> None:
        """Join the process group. Accelerate's FSDP plugin is never built, since `sharding` does that work."""
        on_cpu = choose_device(device).type == "cpu"
        local_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        gpus = torch.cuda.device_count()
        require(
            on_cpu or local_count <= max(1, gpus),
            f"{local_count} processes were started on a machine with {counted(gpus, 'GPU')}, and each needs its "
            f"own. Give `accelerate launch` --num_processes {gpus} for each machine, or torchrun --nproc_per_node.",
        )
        # With this set, transformers would load weights on rank 0 alone.
        os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
        # Without `cpu`, each CPU process believes that it is alone. Shares of a benchmark can end hours apart.
        state = PartialState(cpu=on_cpu, timeout=timedelta(days=1))
        self.rank: int = state.process_index
        self.count: int = state.num_processes
        sharding.configure(self.count)
        if self.count > 1 and device not in ("auto", "cpu", "cuda"):
            require(
                len({*self.gather((platform.node(), device))}) == self.count,
                f"--device {device} would put several processes on one GPU. Leave it out: each then takes its own.",
            )

    def share(self, items: Sequence[T], *, consecutive: bool = False) -> Sequence[T]:
        """Return this process's part of `items`, which may be empty. They are dealt in turn, or cut into stretches."""
        if consecutive:
            return items[len(items) * self.rank // self.count : len(items) * (self.rank + 1) // self.count]
        return items[self.rank :: self.count]

    def even_share(self, costs: Mapping[T, int]) -> list[T]:
        """Return this process's part of the items. Costliest first, each goes to the least loaded process."""
        loads = [(0, rank) for rank in range(self.count)]
        share = []
        for item in sorted(costs, key=costs.__getitem__, reverse=True):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + costs[item], rank))
            if rank == self.rank:
                share.append(item)
        return share

    def even_micro_batches(self, rows: list[int], widths: Sequence[int], batch_size: int) -> list[list[int]]:
        """Do as `micro_batches`, for rows of unequal `widths`: each process feeds about as many tokens."""
        if self.count == 1:
            return self.micro_batches(rows, batch_size)
        parts = split_by_tokens(widths, batch_size, self.count)
        return [[rows[place] for place in part] for part in parts[self.rank]]

    def micro_batches(self, rows: Rows, batch_size: int) -> list[Rows]:
        """Return this process's parts of `rows`: of `batch_size` rows, or fewer if a process would be idle."""
        size = max(1, min(batch_size, math.ceil(len(rows) / self.count)))
        return [rows[start : start + size] for start in self.share(range(0, len(rows), size))]

    def gather(self, value: T) -> list[T]:
        """Return every process's value, by rank. All processes wait here for each other."""
        sharding.join_pending_forwards()
        values: list[T] = gather_object([value])
        return values

    def all_reduce_sum(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the processes."""
        if self.count > 1:
            sharding.join_pending_forwards()
            for pending in [torch.distributed.all_reduce(tensor, async_op=True) for tensor in tensors]:
                pending.wait()

    @contextmanager
    def owning(self, folder: Path) -> Iterator[None]:
        """Hold the lock of an output folder for this job, or stop every process if another job has it."""
        with ExitStack() as stack:
            self.on_first(lambda: stack.enter_context(locked(folder)))
            yield

    def on_first(self, action: Callable[[], T]) -> T:
        """Run `action` in the first process. All get its result, or stop with its error."""
        if self.count == 1:
            return action()
        result = None
        failure = None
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


def split_by_tokens(widths: Sequence[int], batch_size: int, processes: int) -> list[list[list[int]]]:
    """Return each process's micro-batches, of at most `batch_size` places in `widths`.

    A step waits for its slowest process, and a micro-batch is as wide as its widest row. So the rows are cut, from
    the widest down, into stretches under the lowest limit of tokens that needs no more than `processes`.
    """
    order = sorted(range(len(widths)), key=lambda place: -widths[place])

    def cut(limit: int) -> list[list[list[int]]]:
        parts: list[list[list[int]]] = []
        tokens = 0
        for place in order:
            last = parts[-1][-1] if parts else []
            room = batch_size - len(last)
            joins = last and room and room * (widths[last[0]] - widths[place]) <= FILLER_WORTH_A_PASS
            tokens += widths[last[0] if joins else place]
            if not parts or tokens > limit:
                parts.append([[place]])
                tokens = widths[place]
            elif joins:
                last.append(place)
            else:
                parts[-1].append([place])
        return parts

    limits = range(len(widths) * max(widths, default=0) + 1)
    parts = cut(bisect_left(limits, True, key=lambda limit: len(cut(limit)) <= processes))
    return parts + [[]] * (processes - len(parts))
