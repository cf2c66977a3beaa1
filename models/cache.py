"""Stored keys and values, so that a pass can run a few slots against the whole sequence."""

import torch.nn.functional as F
from torch import Tensor


class KVCache:
    """Per layer, keys and values [B, H, S, head_size].

    An empty cache records the pass that it is given to. `store` copies such a record into a cache that lives
    longer, and `aim` prepares that one for a pass over a few columns.
    """

    def __init__(self) -> None:
        self.layers: list[tuple[Tensor, ...]] = []
        self._columns: Tensor | None = None
        self._length = 0

    def update(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Take one layer's new keys and values, and return all that its queries attend to."""
        if self._columns is None:
            self.layers.append((k, v))
            return k, v
        index = self._columns[:, None, :, None].expand_as(k)
        keys, values = self.layers[layer]
        return keys.scatter_(2, index, k)[:, :, : self._length], values.scatter_(2, index, v)[
            :, :, : self._length
        ]

    def aim(self, columns: Tensor, length: int) -> None:
        """The next pass feeds the tokens at `columns` [B, T] and attends to the first `length` columns.

        Columns from `length` on are filler. They land in a spare column, which nothing reads.
        """
        self._columns, self._length = columns.clamp(max=length), length
        for layer, pair in enumerate(self.layers):
            self.layers[layer] = tuple(_at_least(stored, len(stored), length + 1) for stored in pair)

    def store(self, rows: Tensor, record: "KVCache", batch_size: int) -> None:
        """Replace `rows` by those of `record`, making room for `batch_size` rows."""
        for layer, pair in enumerate(record.layers):
            if layer == len(self.layers):
                self.layers.append(tuple(new[:0, :, :0] for new in pair))
            length = pair[0].shape[2]
            self.layers[layer] = tuple(_at_least(old, batch_size, length + 1) for old in self.layers[layer])
            for old, new in zip(self.layers[layer], pair, strict=True):
                old[rows, :, :length] = new

    def keep(self, rows: Tensor) -> None:
        for layer, pair in enumerate(self.layers):
            self.layers[layer] = tuple(stored[rows] for stored in pair)


def _at_least(stored: Tensor, rows: int, length: int) -> Tensor:
    more_rows, more_columns = rows - len(stored), max(0, length - stored.shape[2])
    return F.pad(stored, (0, 0, 0, more_columns, 0, 0, 0, more_rows)) if more_rows or more_columns else stored
