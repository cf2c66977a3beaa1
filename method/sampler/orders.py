"""An unmasking order gives a score to every masked slot, and the highest are revealed first.

Importing this file does not import torch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Slots:
    """This holds what an order may know of N masked slots."""

    p: "Tensor"
    """`p` [N, V] is the distribution that ranks them."""
    confidence: "Tensor"
    """`confidence` [N] is `p` of the token that each would get."""
    place: "Tensor"
    """`place` [N] is each slot's number on the canvas."""
    uniform: Callable[[], "Tensor"]
    """`uniform()` [N] draws from [0, 1), keyed by seed, row, step and place."""


def margin(slots: Slots) -> "Tensor":
    best, second = slots.p.topk(2).values.unbind(dim=-1)
    return best - second


def negative_entropy(slots: Slots) -> "Tensor":
    return (slots.p * (slots.p + 1e-10).log()).sum(dim=-1)


ORDERS: dict[str, Callable[[Slots], "Tensor"]] = {
    "confidence": lambda slots: slots.confidence,
    "margin": margin,
    "entropy": negative_entropy,
    "random": lambda slots: slots.uniform(),
    "left_to_right": lambda slots: -slots.place.float(),
    "origin": lambda slots: slots.uniform(),  # Dream's, which also draws how many slots a step reveals
}
OFFICIAL_NAMES = {
    "low_confidence": "confidence",
    "maskgit_plus": "confidence",
    "confidence_threshold": "confidence",
    "topk_margin": "margin",
}
