"""What a condition keeps of the first condition's features: variance, and nearest photos."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import final

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional as F

from vitpe_interp.data.images import units_of
from vitpe_interp.metrics.activation import N_GROUPS, Activation
from vitpe_interp.metrics.base import Accumulator, Array, Row, Setup, SiteMetric
from vitpe_interp.metrics.intervals import Estimate, jackknife
from vitpe_interp.precision import precise

_N_NEIGHBOURS = 5
_FEWEST_UNITS = 5  # with fewer, any features have much the same neighbours
_ROUNDING = 1e-10  # a variance below this share of the mean square is no variance
_MOST_IMAGES = 1000  # among which neighbours are sought, since each one's mean feature is held


@final
@dataclass(frozen=True)
class Kept(SiteMetric):
    """`variance_kept` and `neighbour_agreement`. Both are 1 under the first condition."""

    def start(self, setup: Setup) -> Accumulator:
        return _Kept(self.points(setup.model), setup)


class _Kept(Accumulator):
    def __init__(self, points: list[str], setup: Setup) -> None:
        self.first = None if setup.condition == setup.conditions[0] else setup.conditions[0]
        super().__init__(points, {} if self.first is None else {self.first: points})
        self.layer, self.units = setup.model.points[points[0]].block, units_of(setup.images)
        order = np.random.default_rng(setup.seed).permutation(len(setup.images))
        self.held = torch.from_numpy(np.sort(order[:_MOST_IMAGES]))

    def update(self, activation: Activation) -> None:
        first = activation if self.first is None else activation.under(self.first)
        sides = precise(torch.stack([activation.patches, first.patches], 1))
        means = sides.mean(2)
        self.tally.add_by_group("means", means, activation)
        self.tally.add_by_group("squares", sides.square().mean(2), activation)
        # One block for all: a small tensor kept from each batch would fragment the heap.
        if "held" not in self.tally.sums:
            self.tally.start("held", (len(self.held), *means.shape[1:]), like=means)
            self.tally.start("seen", (len(self.held),), like=means)
        slots, rows = (
            (self.held[:, None] == activation.batch.ids.cpu()).nonzero().to(means.device).T
        )
        self.tally.sums["held"][slots] = means[rows]
        self.tally.sums["seen"][slots] = 1

    def finish(self) -> Iterator[Row | Array]:
        sums = (*self.tally.by_group("means"), self.tally.by_group("squares")[1])
        kept = jackknife(_variance_ratio, *sums)
        yield Row("variance_kept", kept, self.tally.count("means"), self.layer)
        yield self._agreement()

    def _agreement(self) -> Row:
        """The share of a photo's nearest photos that are among its nearest under the first."""
        is_seen = self.tally.sums["seen"].cpu() > 0  # and not skipped as unreadable
        ids = self.held[is_seen]
        units = torch.from_numpy(self.units[ids.numpy()])
        if len(units.unique()) < _FEWEST_UNITS:
            return Row("neighbour_agreement", Estimate(np.nan), len(ids), self.layer)
        is_own = units[:, None] == units  # itself, its copies and its other crops
        n_others = int((~is_own).sum(1).min())
        n_nearest = min(_N_NEIGHBOURS, max(1, n_others // 4))
        sides = self.tally.sums["held"].cpu()[is_seen].unbind(1)
        here, there = (_nearest(means, is_own, n_nearest) for means in sides)
        shares = ((here & there).sum(1) / n_nearest).numpy()
        groups = units.numpy() % N_GROUPS
        counts, totals = (np.bincount(groups, weights, N_GROUPS) for weights in (None, shares))
        agreement = jackknife(lambda count, total: total / count, counts, totals).clip(0, 1)
        chance = n_nearest / n_others
        return Row("neighbour_agreement", agreement, len(ids), self.layer, chance=chance)


def _variance_ratio(count: float, means: np.ndarray, squares: np.ndarray) -> float:
    here, first = (squares / count - (means / count) ** 2).sum(1)
    return float(here / first) if first > _ROUNDING * squares[1].sum() / count else np.nan


def _nearest(
    means: Float[Tensor, "image width"], is_own: Bool[Tensor, "image image"], n: int
) -> Bool[Tensor, "image image"]:
    unit = F.normalize(means, dim=-1)
    cosines = (unit @ unit.T).masked_fill_(is_own, -torch.inf)
    return torch.zeros_like(cosines, dtype=torch.bool).scatter(1, cosines.topk(n).indices, True)
