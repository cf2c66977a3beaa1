"""Means with their uncertainty: 95% intervals over items, and over training seeds too."""

import math
from collections.abc import Sequence
from statistics import NormalDist, stdev
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

UPPER_QUANTILE = 0.975
Z = NormalDist().inv_cdf(UPPER_QUANTILE)


class Interval(TypedDict):
    """An interval has a mean and two ends, which are None where there is a single item."""

    mean: float
    low: float | None
    high: float | None


def standard_error(values: Sequence[float]) -> float | None:
    """Return the standard error of the mean, from the sample variance, as lm-eval does."""
    return stdev(map(float, values)) / math.sqrt(len(values)) if len(values) > 1 else None


def paired_means(before: Sequence[float], after: Sequence[float]) -> Interval:
    """Return Student's interval for the mean of after - before."""
    return crossed_mean([np.subtract(after, before, dtype=float)])


def paired_scores(differences: ArrayLike) -> Interval:
    """Return Agresti and Min's interval for a change in accuracy, from the change [items] or [seeds, items] of each.

    Each of the four outcomes gains half an item. Student's interval would have no width when two runs happen to agree
    on every item. Partial credit counts as that share of an item, which errs on the wide side.
    """
    table = np.atleast_2d(np.asarray(differences, dtype=float))
    seeds, items = table.shape
    gained = float(table.clip(min=0).sum()) / seeds + 0.5
    lost = float(-table.clip(max=0).sum()) / seeds + 0.5
    total = items + 2
    centre = (gained - lost) / total
    margin = Z * math.sqrt(gained + lost - (gained - lost) ** 2 / total) / total
    return within(Interval(mean=float(table.mean()), low=centre - margin, high=centre + margin), -1, 1)


def crossed_mean(values: ArrayLike) -> Interval:
    """Return the interval for the mean of `values` [seeds, items], had other seeds and other items been drawn.

    The variance is that of the seeds' means plus that of the items' means, with Satterthwaite's degrees of
    freedom. What is peculiar to a seed and an item together is counted in both, which errs on the wide side.
    """
    table = np.asarray(values, dtype=float)
    mean = float(table.mean())
    margins = [means for means in (table.mean(axis=0), table.mean(axis=1)) if len(means) > 1]
    if not margins:
        return Interval(mean=mean, low=None, high=None)
    parts = [(means.var(ddof=1) / len(means), len(means) - 1) for means in margins]
    variance = sum(part for part, _ in parts)
    freedom = 1 / sum((part / variance) ** 2 / count for part, count in parts) if variance else 1
    margin = float(stdtrit(freedom, UPPER_QUANTILE)) * math.sqrt(variance)
    return Interval(mean=mean, low=mean - margin, high=mean + margin)


def crossed_share(correct: ArrayLike) -> Interval:
    """Return `crossed_mean`, made at least as wide as Wilson's interval, which has a width at 0% and 100% too."""
    table = np.asarray(correct, dtype=float)
    p = float(table.mean())
    n = table.shape[1]
    centre = (p + Z**2 / (2 * n)) / (1 + Z**2 / n)
    margin = Z * math.sqrt(p * (1 - p) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    wilson = Interval(mean=p, low=centre - margin, high=centre + margin)
    return within(_union(crossed_mean(table), wilson), 0, 1)


def crossed_share_change(before: ArrayLike, after: ArrayLike) -> Interval:
    """Return `crossed_mean` of after - before, made at least as wide as `paired_scores` of an average seed."""
    differences = np.asarray(after, dtype=float) - np.asarray(before, dtype=float)
    return within(_union(crossed_mean(differences), paired_scores(differences)), -1, 1)


def describe_intervals(seeds: int) -> str:
    covered = f"the prompts and {seeds} seeds" if seeds > 1 else "the prompts, but not the training seed"
    return (
        f"Brackets are 95% confidence intervals of the mean, which cover {covered}. Changes are paired. The intervals "
        "are Student's t, cut to the possible values; for accuracies they are at least as wide as Wilson's, or for a "
        "change Agresti and Min's. None is corrected for multiple comparisons."
    )


def within(interval: Interval, lowest: float, highest: float) -> Interval:
    """Cut an interval to the values that its measure can take."""
    if interval["low"] is None or interval["high"] is None:
        return interval
    return interval | {"low": max(lowest, interval["low"]), "high": min(highest, interval["high"])}


def exponentiated(interval: Interval) -> Interval:
    """Turn a mean of logarithms into a geometric mean, or a change in them into a ratio."""
    low, high = (None if end is None else math.exp(end) for end in (interval["low"], interval["high"]))
    return Interval(mean=math.exp(interval["mean"]), low=low, high=high)


def _union(first: Interval, second: Interval) -> Interval:
    ends = [end for end in (first["low"], first["high"], second["low"], second["high"]) if end is not None]
    return Interval(mean=first["mean"], low=float(min(ends)), high=float(max(ends)))
