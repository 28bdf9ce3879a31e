"""95% intervals over images."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special


class Estimate(NamedTuple):
    """A value and its interval: numbers, or arrays of one shape. NaN is missing.

    Attributes:
        value: The estimate.
        low: The lower end of its 95% interval.
        high: The upper end.
        replicates: The value without each group of images in turn, along one more axis at the end.
            `Result.compare` pairs these.
    """

    value: Any
    low: Any = np.nan
    high: Any = np.nan
    replicates: Any = np.nan

    def clip(self, lowest: float | None, highest: float | None) -> "Estimate":
        value, low, high = (np.clip(part, lowest, highest) for part in self[:3])
        return Estimate(value, low, high, self.replicates)


def jackknife(statistic: Callable[..., Any], counts: np.ndarray, *sums: np.ndarray) -> Estimate:
    """A delete-a-group jackknife, with Student's t. One group gives no interval.

    Args:
        statistic: Called as `statistic(count, *totals)`, with all groups and with each left out.
        counts: The number of images in each group.
        sums: Sums over each group's images, with groups on the first axis.
    """
    parts = (counts, *sums)
    totals = [part.sum(0) for part in parts]
    groups = np.flatnonzero(counts)
    with np.errstate(divide="ignore", invalid="ignore"):
        value = np.asarray(statistic(*totals), dtype=float)
        replicates = np.full((*value.shape, len(counts)), np.nan)
        for group in groups if len(groups) > 1 else ():
            rest = (total - part[group] for total, part in zip(totals, parts, strict=True))
            replicates[..., group] = statistic(*rest)
    # A statistic that is undefined without some group has no interval.
    replicates[np.isnan(replicates[..., groups]).any(-1)] = np.nan
    return from_replicates(value, replicates)


def from_replicates(value: Any, replicates: np.ndarray) -> Estimate:
    """The jackknife's interval. A replicate is NaN where its group has no image."""
    present = np.ma.masked_invalid(replicates)
    freedom = present.count(-1) - 1
    error = np.ma.filled(present.std(-1), np.nan) * np.sqrt(np.maximum(freedom, 0))
    margin = special.stdtrit(freedom, 0.975) * error
    return Estimate(value, value - margin, value + margin, replicates)


def wilson(hits: float, count: float) -> Estimate:
    """Wilson's interval for a proportion, which keeps its width when all or none are hits."""
    z = special.ndtri(0.975)
    centre = (hits + z**2 / 2) / (count + z**2)
    margin = z * np.sqrt(hits * (count - hits) / count + z**2 / 4) / (count + z**2)
    value = hits / count
    return Estimate(value, np.clip(centre - margin, 0, value), np.clip(centre + margin, value, 1))
