"""The tests that match patches by cosine: between two views of a photo, and between two photos."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import final

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional as F

from vitpe_interp.errors import NotApplicableError
from vitpe_interp.matmul import linear, products
from vitpe_interp.metrics.activation import N_GROUPS, Activation
from vitpe_interp.metrics.base import Accumulator, Array, Row, Setup, SiteMetric
from vitpe_interp.metrics.intervals import jackknife
from vitpe_interp.metrics.per_image import Means, Scores
from vitpe_interp.repair.pairs import Chains

_N_PARTNERS = 7  # earlier photos that each photo is paired with. A pair costs far less than a pass.

_Patches = Float[Tensor, "batch patch width"]


@final
@dataclass(frozen=True, eq=False)
class Correspondence:
    """Where the same content lies in two views of a photo, and the first view's features.

    Attributes:
        name: Of its rows in the table.
        cells: Those of the first view whose content the second has too.
        partners: The cell of the second view that each of them has become.
        waiting: By condition, the features of `cells` in the present batch.
    """

    name: str
    cells: Int[Tensor, " shared"]
    partners: Int[Tensor, " shared"]
    waiting: dict[str, Tensor] = field(default_factory=dict)


@final
@dataclass(frozen=True, kw_only=True)
class FirstView(SiteMetric):
    """Holds the features of one view until `SecondView` has those of the other. It has no rows."""

    test: Correspondence = field(repr=False)

    def start(self, setup: Setup) -> Accumulator:
        def hold(activation: Activation) -> Scores:
            features = _by_content(activation, setup)
            self.test.waiting[setup.condition] = features[:, self.test.cells.to(features.device)]
            return {}

        return Means(hold, self.points(setup.model))


@final
@dataclass(frozen=True, kw_only=True)
class SecondView(SiteMetric):
    """The share of the first view's patches whose nearest patch here is their own content."""

    test: Correspondence = field(repr=False)

    def start(self, setup: Setup) -> Accumulator:
        return _Matches(self.points(setup.model), self.test, setup)


class _Matches(Means):
    def __init__(self, points: list[str], test: Correspondence, setup: Setup) -> None:
        super().__init__(None, points)
        self.test, self.setup = test, setup

    def scores(self, activation: Activation) -> Scores:
        activation.require_room_for_pairs(n_bytes=8)
        first = self.test.waiting.pop(self.setup.condition)
        nearest = products(first, _by_content(activation, self.setup)).argmax(-1)
        return {self.test.name: (nearest == self.test.partners.to(nearest.device)).float().mean(1)}

    def finish(self) -> Iterator[Row | Array]:
        (key,), chance = self.tally.grouped(), 1 / self.setup.layout.n_patches
        share = self.tally.mean(key).clip(0, 1)
        yield Row(self.test.name, share, self.tally.count(key), layer=key[1], chance=chance)


def _by_content(activation: Activation, setup: Setup) -> _Patches:
    """Features of unit length, each in the cell that its content came from if it was permuted."""
    if activation.grid != setup.layout.grid:
        raise NotApplicableError(
            f"The condition {setup.condition!r} resizes the images, so its patches do not line up "
            "between two views. Give audit a size= instead."
        )
    origins = activation.hook.run.origins
    return F.normalize(activation.patches, dim=-1).take_along_dim(origins.argsort()[..., None], 1)


@final
@dataclass(frozen=True, kw_only=True)
class SamePlace(SiteMetric):
    """How much more often than by chance a patch's nearest in another photo lies in its place."""

    chains: Chains = field(repr=False)

    def start(self, setup: Setup) -> Accumulator:
        return _SamePlace(self.points(setup.model), self.chains, setup)


class _SamePlace(Accumulator):
    def __init__(self, points: list[str], chains: Chains, setup: Setup) -> None:
        super().__init__(points)
        self.chains, self.layer = chains, setup.model.points[points[0]].block
        self.recent: deque[tuple[int, Tensor]] = deque(maxlen=_N_PARTNERS)
        sides = [torch.arange(side, device=setup.model.device) for side in setup.layout.grid]
        self.places = torch.cartesian_prod(*sides)
        n_near = [((side[:, None] - side).abs() <= 1).sum(1) for side in sides]
        self.chance = torch.outer(*n_near).flatten() / len(self.places)

    def update(self, activation: Activation) -> None:
        activation.require_room_for_pairs(n_bytes=8)
        ids, features = activation.batch.ids.tolist(), F.normalize(activation.patches, dim=-1)
        sums = features.new_zeros(len(ids), 2)  # the number of pairs, and their excess
        for row, (image, own) in enumerate(zip(ids, features, strict=True)):
            for earlier, other in self.recent:
                if self.chains.are_paired(image, earlier):
                    sums[row, 0] += 1
                    sums[row, 1] += self._excess(linear(own, other))
            self.recent.append((image, own.clone()))
        # No pair spans two chains, so chains are independent, as the groups of an interval must be.
        groups = torch.from_numpy(self.chains.of_image[ids] % N_GROUPS)
        by_chain = replace(activation, batch=replace(activation.batch, groups=groups))
        self.tally.add_by_group("pairs", sums, by_chain)

    def _excess(self, cosines: Float[Tensor, "patch patch"]) -> Float[Tensor, ""]:
        """Matching both ways. Chance is the share of all cells that are near a match."""
        landed = torch.stack([cosines.argmax(0), cosines.argmax(1)])
        is_near = (self.places[landed] - self.places).abs().amax(-1) <= 1
        return (is_near.float() - self.chance[landed]).mean()

    def finish(self) -> Iterator[Row | Array]:
        excess = jackknife(
            lambda _, sums: np.divide(sums[1], sums[0]), *self.tally.by_group("pairs")
        )
        yield Row("same_place_excess", excess, self.tally.count("pairs"), self.layer, chance=0.0)
