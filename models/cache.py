"""Store keys and values, so that a pass can run a few slots against the whole sequence."""

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor


class LayerCache:
    """This holds one layer's keys and values [B, H, S, head_size], and where the next pass writes and reads."""

    def __init__(self) -> None:
        self.stored: tuple[Tensor, ...] = ()
        self.columns: Tensor | None = None
        self.rows: Tensor | None = None
        self.length = 0
        self.start: int | None = None
        """Where all rows write one run of columns from here, a CPU copies it far faster than it scatters."""

    def update(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Take a pass's keys and values, and return all that its queries attend to."""
        if self.columns is None:
            self.stored = k, v
            return k, v
        keys, values = self.stored
        return self._write(keys, k, self.columns), self._write(values, v, self.columns)

    def _write(self, stored: Tensor, new: Tensor, columns: Tensor) -> Tensor:
        if self.start is not None:
            stored.narrow(2, self.start, new.shape[2]).copy_(new)
            return stored.narrow(2, 0, self.length)
        if self.rows is None:
            return stored.scatter_(2, columns[:, None, :, None].expand_as(new), new)[:, :, : self.length]
        stored[self.rows[:, None], :, columns] = new.transpose(1, 2)
        return stored[self.rows, :, : self.length]


class KVCache:
    """An empty cache records the pass that it is given to. `store` copies such a record into a cache that lives
    longer, and `set_write_positions` prepares that one for a pass over a few columns."""

    def __init__(self) -> None:
        self.layers: defaultdict[int, LayerCache] = defaultdict(LayerCache)

    def set_write_positions(self, columns: Tensor, length: int, rows: Tensor | None = None) -> None:
        """The next pass feeds the tokens at `columns` [B, T] of `rows` [B], or of all, and attends to the first
        `length` columns.

        Columns from `length` on are filler. They land in a spare column, which nothing reads.
        """
        columns = columns.clamp(max=length)
        start = None
        if rows is None and columns.is_cpu:
            starts = (columns - torch.arange(columns.shape[1])).unique().tolist()
            start = starts[0] if len(starts) == 1 else None
        for layer in self.layers.values():
            layer.start = start
            layer.columns = columns
            layer.rows = rows
            layer.length = length
            layer.stored = tuple(_grown_to(old, columns.shape[0], length + 1) for old in layer.stored)

    def store(self, rows: Tensor, record: "KVCache", batch_size: int) -> None:
        """Replace `rows` by those of `record`, making room for `batch_size` rows."""
        for index, recorded in record.layers.items():
            layer = self.layers[index]
            length = recorded.stored[0].shape[2]
            before = layer.stored or [new[:0, :, :0] for new in recorded.stored]
            layer.stored = tuple(_grown_to(old, batch_size, length + 1) for old in before)
            for old, new in zip(layer.stored, recorded.stored, strict=True):
                old[rows, :, :length] = new

    def keep(self, rows: Tensor) -> None:
        for layer in self.layers.values():
            layer.stored = tuple(stored[rows] for stored in layer.stored)


def _grown_to(stored: Tensor, rows: int, length: int) -> Tensor:
    more_rows = max(0, rows - stored.shape[0])
    more_columns = max(0, length - stored.shape[2])
    return F.pad(stored, (0, 0, 0, more_columns, 0, 0, 0, more_rows)) if more_rows or more_columns else stored
