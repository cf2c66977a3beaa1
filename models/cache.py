"""Stored keys and values, so that a pass can run a few slots against the whole sequence."""

from torch import Tensor


class KVCache:
    """Per layer, keys and values [B, H, S, head_size].

    A pass over the whole sequence fills an empty cache. Before a later pass, set `columns` [B, T] to the
    place of each token that it feeds: their keys and values replace the stored ones.
    """

    def __init__(self) -> None:
        self.layers: list[tuple[Tensor, Tensor]] = []
        self.columns: Tensor | None = None

    def update(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self.columns is None:
            self.layers.append((k, v))
            return k, v
        index = self.columns[:, None, :, None].expand_as(k)
        keys, values = self.layers[layer]
        return keys.scatter_(2, index, k), values.scatter_(2, index, v)
