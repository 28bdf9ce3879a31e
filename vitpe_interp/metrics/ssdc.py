"""Spatial similarity distance correlation: are nearby patches alike?"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import final

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from vitpe_interp.memory import require_memory
from vitpe_interp.metrics.activation import Activation
from vitpe_interp.metrics.base import Accumulator, Array, Row, Setup, SiteMetric
from vitpe_interp.metrics.cores import on_all_cores
from vitpe_interp.metrics.intervals import Estimate, jackknife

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
def _pairs(n_cells: int) -> tuple[np.ndarray, ...]:
    """The pairs of cells i < j."""
    return np.triu_indices(n_cells, 1)


@lru_cache(maxsize=4)
def _above_diagonal(n_cells: int, device: torch.device) -> Int[Tensor, " pair"]:
    """Where those pairs lie in a flattened matrix."""
    first, second = _pairs(n_cells)
    return torch.from_numpy(first * n_cells + second).to(device)


@lru_cache(maxsize=4)
def _closeness(grid: tuple[int, int]) -> np.ndarray:
    """Standard ranks of minus the Manhattan distance of each pair."""
    cells = np.indices(grid).reshape(2, -1)
    first, second = _pairs(cells.shape[1])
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
    def update(self, activation: Activation) -> None:
        key, (rows, columns) = (activation.hook.block, activation.grid), activation.grid
        if key not in self.tally.sums:  # `finish` ranks the pairs of one layer on each core
            n_bytes = 100 * min(len(self.points), torch.get_num_threads()) * (rows * columns) ** 2
            what = f"SSDC on a {rows}×{columns} grid"
            require_memory(n_bytes, torch.device("cpu"), what, "Use smaller images.")
        cosine = activation.cosine
        above = _above_diagonal(cosine.shape[1], cosine.device).expand(len(cosine), -1)
        self.tally.add_by_group(key, cosine.flatten(1).gather(1, above), activation)
        self.tally.add(("itself", key), cosine.diagonal(dim1=1, dim2=2).sum(0))

    def finish(self) -> Iterator[Row | Array]:
        return chain.from_iterable(on_all_cores(self._findings, self.tally.grouped()))

    def _findings(self, key: tuple[int | None, tuple[int, int]]) -> list[Row | Array]:
        (layer, grid), (counts, pairs) = key, self.tally.by_group(key)
        n_images = int(counts.sum())
        ssdc = _ssdc(counts, pairs, grid)
        reliability = _reliability(counts, pairs)
        scale = reliability**-0.5 if reliability >= MIN_RELIABILITY else np.nan
        similarity = np.diag(self.tally.sums["itself", key].cpu().numpy())
        first, second = _pairs(len(similarity))
        similarity[first, second] = similarity[second, first] = pairs.sum(0)
        return [
            Row("ssdc", ssdc, n_images, layer),
            Row("ssdc_reliability", Estimate(reliability), n_images, layer),
            Row("ssdc_corrected", Estimate(ssdc.value * scale).clip(-1, 1), n_images, layer),
            Array("similarity", (similarity / n_images).reshape(*grid, *grid), layer),
        ]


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
