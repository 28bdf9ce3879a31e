"""Spatial similarity distance correlation: are nearby patches alike?"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import final

import numpy as np

from vitpe_interp.metrics.base import Accumulator, Array, Row, Setup, SiteMetric
from vitpe_interp.metrics.intervals import Estimate, jackknife
from vitpe_interp.metrics.seen import Seen

MIN_RELIABILITY = 0.6
_ROUNDING = 1e-6  # cosines that differ by less than this have no order worth ranking


def _standard_ranks(values: np.ndarray) -> np.ndarray:
    """Ranks, ties averaged, scaled so that a dot product of two is Spearman's correlation."""
    if len(values) < 2 or not np.ptp(values) > _ROUNDING:
        return np.full(max(1, len(values)), np.nan)
    # scipy's rankdata sorts stably, which averaged ties do not need, and takes over twice as long.
    _, level, n_tied = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (n_tied.cumsum() - (n_tied + len(values)) / 2)[level]
    return np.asarray(ranks / np.sqrt(np.square(ranks).sum()))


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.clip((first * second).sum(), -1, 1))


@lru_cache(maxsize=4)
def _closeness(grid: tuple[int, int]) -> np.ndarray:
    """Standard ranks of minus the Manhattan distance, over pairs of cells i < j."""
    cells = np.indices(grid).reshape(2, -1)
    first, second = np.triu_indices(cells.shape[1], 1)
    return _standard_ranks(-np.abs(cells[:, first] - cells[:, second]).sum(0))


@final
@dataclass(frozen=True)
class SSDC(SiteMetric):
    """Spearman's correlation of the mean cosine between two patches with their closeness.

    Gives `ssdc`, `ssdc_reliability`, `ssdc_corrected`, and the matrices for `Result.similarity`.
    Under permutation, content noise pulls `ssdc` toward zero until there are enough images. The
    reliability says how much of it is left, and the corrected value removes the pull; it is
    missing when the reliability is under 0.6.
    """

    def start(self, setup: Setup) -> Accumulator:
        return _Similarity(self.points(setup.model))


class _Similarity(Accumulator):
    def update(self, seen: Seen) -> None:
        self.tally.add_by_group((seen.hook.layer(), seen.grid), seen.cosine, seen)

    def finish(self) -> Iterator[Row | Array]:
        for layer, grid in self.tally.grouped():
            counts, sums = self.tally.by_group((layer, grid))
            n_images = int(counts.sum())
            pairs = sums[:, *np.triu_indices(sums.shape[1], 1)]
            ssdc = _ssdc(counts, pairs, grid)
            reliability = _reliability(counts, pairs)
            scale = reliability**-0.5 if reliability >= MIN_RELIABILITY else np.nan
            corrected = Estimate(ssdc.value * scale).clip(-1, 1)
            yield Row("ssdc", ssdc, n_images, layer)
            yield Row("ssdc_reliability", Estimate(reliability), n_images, layer)
            yield Row("ssdc_corrected", corrected, n_images, layer)
            yield Array("similarity", (sums.sum(0) / n_images).reshape(*grid, *grid), layer)


def _ssdc(counts: np.ndarray, pairs: np.ndarray, grid: tuple[int, int]) -> Estimate:
    def statistic(count: float, total: np.ndarray) -> float:
        return _correlation(_standard_ranks(total / count), _closeness(grid))

    return jackknife(statistic, counts, pairs).clip(-1, 1)


def _reliability(counts: np.ndarray, pairs: np.ndarray) -> float:
    """Spearman-Brown from the even and the odd images, which are the even and the odd groups."""
    if not (counts[0::2].any() and counts[1::2].any()):
        return np.nan
    even, odd = (_standard_ranks(pairs[half::2].sum(0) / counts[half::2].sum()) for half in (0, 1))
    agreement = _correlation(even, odd)
    return np.nan if agreement == -1 else 2 * agreement / (1 + agreement)
