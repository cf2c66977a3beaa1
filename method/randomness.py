"""These random numbers depend on keys alone, such as (seed, step, row, slot).

No generator has a state to save, so batch size, process count and interruptions do not change a draw.
"""

from enum import IntEnum

import torch
from torch import Tensor


class Stream(IntEnum):
    """A stream keeps draws for different purposes independent. Runs depend on these values: only add to them."""

    SHUFFLE = 1
    SPLIT = 2
    MASK_RATE = 3
    MASK = 4
    DROPOUT = 5
    TOKEN = 6
    ORDER = 7
    SCHEDULE = 8
    REVEAL_ORDER = 9
    ROLLOUT = 10
    PROMPT_MASK = 11
    ESTIMATE = 12
    USER_NOISE = 13


def keyed_bits(*keys: int | Tensor) -> Tensor:
    """Return 53 random bits for each element of the broadcast keys, from SplitMix64's mixing function."""
    device = next((key.device for key in keys if isinstance(key, Tensor)), None)
    state = torch.zeros((), dtype=torch.int64, device=device)
    for key in keys:
        state = state + key + (0x9E3779B97F4A7C15 - 2**64)  # less 2**64, each constant fits a signed int64
        state = (state ^ _shift(state, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
        state = (state ^ _shift(state, 27)) * (0x94D049BB133111EB - 2**64)
        state = state ^ _shift(state, 31)
    return _shift(state, 11)


def uniform(*keys: int | Tensor) -> Tensor:
    """Return a draw from [0, 1) for each element of the broadcast keys.

    They are float64 on a CPU and on CUDA. Other devices, such as Apple's, may lack it, and get the first 24 bits.
    """
    bits = keyed_bits(*keys)
    if bits.device.type in ("cpu", "cuda"):
        return bits.double() / 2**53
    return (bits >> 29).float() / 2**24


def permutation(count: int, *keys: int) -> Tensor:
    return keyed_bits(*keys, torch.arange(count)).argsort(stable=True)


def _shift(bits: Tensor, by: int) -> Tensor:
    """Shift right and fill with zeros. torch's shift copies the sign bit."""
    return (bits >> by) & ((1 << (64 - by)) - 1)
