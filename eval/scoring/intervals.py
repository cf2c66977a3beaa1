"""Means with their uncertainty: 95% intervals over items, and over training seeds too."""

import math
from collections.abc import Sequence
from statistics import NormalDist, stdev
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

UPPER_QUANTILE = 0.975


class Interval(TypedDict):
    """The ends are None where one item gives no interval."""

    mean: float
    low: float | None
    high: float | None


def standard_error(values: Sequence[float]) -> float | None:
    """Of the mean, from the sample variance, as in lm-eval."""
    return stdev(map(float, values)) / math.sqrt(len(values)) if len(values) > 1 else None


def paired_means(before: Sequence[float], after: Sequence[float]) -> Interval:
    """Student's interval for the mean of after - before."""
    return crossed_mean([[b - a for a, b in zip(before, after, strict=True)]])


def paired_shares(gained: float, lost: float, n: int) -> Interval:
    """Agresti and Min's interval for a change in accuracy: each of the four outcomes gains half an item.

    Student's would have no width when two runs happen to agree on every item.
    """
    b, c, total = gained + 0.5, lost + 0.5, n + 2
    centre = (b - c) / total
    margin = NormalDist().inv_cdf(UPPER_QUANTILE) * math.sqrt(b + c - (b - c) ** 2 / total) / total
    return Interval(mean=(gained - lost) / n, low=max(-1, centre - margin), high=min(1, centre + margin))


def crossed_mean(values: ArrayLike) -> Interval:
    """For the mean of `values` [seeds, items], had other seeds and other items been drawn.

    The variance is that of the seeds' means plus that of the items' means, with Satterthwaite's degrees of
    freedom. What is peculiar to a seed and an item together is counted in both, which errs on the wide side.
    """
    table = np.asarray(values, dtype=float)
    margins = [means for means in (table.mean(axis=0), table.mean(axis=1)) if len(means) > 1]
    mean, parts = float(table.mean()), [(means.var(ddof=1) / len(means), len(means) - 1) for means in margins]
    if not parts:
        return Interval(mean=mean, low=None, high=None)
    variance = sum(part for part, _ in parts)
    freedom = 1 / sum((part / variance) ** 2 / count for part, count in parts) if variance else 1
    margin = float(stdtrit(freedom, UPPER_QUANTILE)) * math.sqrt(variance)
    return Interval(mean=mean, low=mean - margin, high=mean + margin)


def crossed_share(correct: ArrayLike) -> Interval:
    """As `crossed_mean`, and at least as wide as Wilson's interval, which has a width at 0% and 100% too."""
    table, z = np.asarray(correct, dtype=float), NormalDist().inv_cdf(UPPER_QUANTILE)
    p, n = float(table.mean()), table.shape[1]
    centre = (p + z**2 / (2 * n)) / (1 + z**2 / n)
    margin = z * math.sqrt(p * (1 - p) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
    return _widen(crossed_mean(table), centre - margin, centre + margin, floor=0)


def crossed_share_change(before: ArrayLike, after: ArrayLike) -> Interval:
    """As `crossed_mean` of after - before, and at least as wide as `paired_shares` of an average seed."""
    change = np.asarray(after, dtype=float) - np.asarray(before, dtype=float)
    seeds, n = change.shape
    least = paired_shares((change > 0).sum() / seeds, (change < 0).sum() / seeds, n)
    assert least["low"] is not None and least["high"] is not None
    return _widen(crossed_mean(change), least["low"], least["high"], floor=-1)


def exponentiated(interval: Interval) -> Interval:
    """A mean of logarithms becomes a geometric mean, and a change in them a ratio."""
    low, high = (None if end is None else math.exp(end) for end in (interval["low"], interval["high"]))
    return Interval(mean=math.exp(interval["mean"]), low=low, high=high)


def _widen(interval: Interval, low: float, high: float, floor: float) -> Interval:
    ends = [end for end in (low, high, interval["low"], interval["high"]) if end is not None]
    return Interval(mean=interval["mean"], low=max(floor, float(min(ends))), high=min(1, float(max(ends))))
