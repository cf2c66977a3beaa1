"""Save work on a CPU by running the last block on the predicted slots alone.

That gives nearly every pass a new shape. On a GPU, or compiled, this costs more than it saves.
"""

import torch
from torch import Tensor


class SlotColumns:
    """This holds the columns [B, R] of N slots, packed to the left in each row. `rows` [N] must be in rising order."""

    def __init__(self, rows: Tensor, columns: Tensor, batch_size: int) -> None:
        rows = rows.contiguous()
        index_in_row = torch.arange(len(rows)) - torch.searchsorted(rows, rows)
        width = int(index_in_row.max()) + 1 if len(rows) else 1
        self.places = rows, index_in_row
        self.columns = rows.new_zeros(batch_size, width).index_put_(self.places, columns)

    def select(self, h: Tensor, q: Tensor, visible: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Keep these columns of the states and the queries. The other columns only supply keys and values."""
        index = torch.arange(len(h))[:, None], self.columns
        if visible is not None and visible.shape[2] > 1:
            visible = visible[:, 0].expand(len(h), -1, -1)[index][:, None]
        return h[index], q[index], visible
