"""Means with their uncertainty, and 95% intervals for the change between two scores of the same items."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev
from typing import TypedDict

from scipy.special import stdtrit

UPPER_QUANTILE = 0.975


class Difference(TypedDict):
    """The ends are None where one item gives no interval."""

    mean: float
    low: float | None
    high: float | None


def standard_error(values: Sequence[float]) -> float | None:
    """Of the mean, from the sample variance, as in lm-eval."""
    return stdev(map(float, values)) / math.sqrt(len(values)) if len(values) > 1 else None


def paired_means(before: Sequence[float], after: Sequence[float]) -> Difference:
    """Student's interval for the mean of after - before."""
    changes = [b - a for a, b in zip(before, after, strict=True)]
    mean, error = fmean(changes), standard_error(changes)
    if error is None:
        return Difference(mean=mean, low=None, high=None)
    margin = float(stdtrit(len(changes) - 1, UPPER_QUANTILE)) * error
    return Difference(mean=mean, low=mean - margin, high=mean + margin)


def paired_shares(gained: int, lost: int, n: int) -> Difference:
    """Agresti and Min's interval for a change in accuracy: each of the four outcomes gains half an item.

    Student's would have no width when two runs happen to agree on every item.
    """
    b, c, total = gained + 0.5, lost + 0.5, n + 2
    centre = (b - c) / total
    margin = NormalDist().inv_cdf(UPPER_QUANTILE) * math.sqrt(b + c - (b - c) ** 2 / total) / total
    return Difference(mean=(gained - lost) / n, low=max(-1, centre - margin), high=min(1, centre + margin))
