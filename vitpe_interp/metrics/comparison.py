"""How alike two sets of patch tokens are: across conditions, across layers, or to content."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, final

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional as F

from vitpe_interp.errors import NotApplicableError, require_choice, require_positive
from vitpe_interp.matmul import linear
from vitpe_interp.memory import require_memory
from vitpe_interp.metrics.activation import Activation
from vitpe_interp.metrics.base import Accumulator, Array, Row, Setup, SiteMetric
from vitpe_interp.metrics.intervals import Estimate
from vitpe_interp.metrics.per_image import Scores
from vitpe_interp.metrics.reference import (
    CHANCE,
    MeansWithChance,
    NoRows,
    first_condition,
)
from vitpe_interp.precision import precise

_Patches = Float[Tensor, "batch patch width"]

_CONTENT = "hook_patch_embed"
_TIE = 1e-6  # cosines that differ by less than this are equal, as in a flat background
_CONSTANT = 1e-12  # a variance this far below the mean square is rounding


@final
@dataclass(frozen=True, kw_only=True)
class CKA(SiteMetric):
    """`cka`: linear centred kernel alignment (Kornblith et al., 2019), from 0 to 1.

    The samples are the patch tokens of all images together. Each condition is compared with the
    first at the same layer, so the first has no rows. There is no interval.

    Args:
        against_layer: Compare each layer with this one instead, within each condition.
        match: Which tokens of two conditions are paired when patches were permuted. `"origin"`
            pairs those with the same content, wherever it went: a model without position scores
            1. `"slot"` pairs those in the same place, and so shows what position alone fixes.
    """

    against_layer: int | None = None
    match: Literal["origin", "slot"] | str = "origin"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("value of match", self.match, ("origin", "slot"))

    def start(self, setup: Setup) -> Accumulator:
        points = self.points(setup.model)
        if self.against_layer is not None:
            return _AcrossLayers(points, setup.model.points.one((self.site, self.against_layer)))
        if self.match == "origin" and "key" in setup.model.points[points[0]].axes:
            raise NotApplicableError(
                f"A shuffle moves the keys of {self.site!r}. Use match='slot'."
            )
        first = first_condition(self, setup)
        if setup.condition == first:
            return NoRows()
        return _AcrossConditions(points, first, self.match == "origin")


class _Alignment(Accumulator):
    """Sums of tokens and of their outer products, from which every covariance follows."""

    def add(self, layer: int | None, here: _Patches, there: _Patches) -> None:
        sides = {"x": here.flatten(0, 1), "y": there.flatten(0, 1)}
        n_tokens, width = sides["x"].shape
        require_memory(48 * width**2, here.device, f"CKA of {width} channels", "Change its site.")
        means = {name: precise(side).mean(0) for name, side in sides.items()}
        # Centred, the products lose nothing that matters in fp32, which is several times faster.
        centred = {
            name: (x - means[name].to(x.dtype).to(x.device)).T.contiguous()
            for name, x in sides.items()
        }
        sums = {name: n_tokens * mean for name, mean in means.items()}
        for a, b in ("xx", "yy", "xy"):
            sums[a + b] = precise(linear(centred[a], centred[b])).addr_(sums[a], means[b])
        sums |= {"tokens": torch.tensor(n_tokens), "images": torch.tensor(len(here))}
        for name, value in sums.items():
            self.tally.add((name, layer), value)

    def finish(self) -> Iterator[Row | Array]:
        sums = self.tally.sums
        for layer in sorted({key[1] for key in sums if isinstance(key, tuple)}):
            size = {pair: self._covariance(pair, layer).norm() for pair in ("xx", "yy", "xy")}
            varies = all(size[own] > _CONSTANT * sums[own, layer].norm() for own in ("xx", "yy"))
            value = float(size["xy"] ** 2 / (size["xx"] * size["yy"])) if varies else torch.nan
            yield Row("cka", Estimate(value).clip(0, 1), int(sums["images", layer]), layer)

    def _covariance(self, pair: str, layer: int | None) -> Float[Tensor, "width width"]:
        sums = self.tally.sums
        of_means = sums[pair[0], layer].outer(sums[pair[1], layer]) / sums["tokens", layer]
        return sums[pair, layer] - of_means


class _AcrossConditions(_Alignment):
    def __init__(self, points: Sequence[str], first: str, by_origin: bool) -> None:
        super().__init__(points, {first: points})
        self.first, self.by_origin = first, by_origin

    def update(self, activation: Activation) -> None:
        origins, there = (
            activation.hook.run.source(self.first).origins,
            activation.under(self.first).patches,
        )
        if self.by_origin:
            slots = origins.argsort().gather(1, activation.hook.run.origins)
            there = there.take_along_dim(slots[..., None], 1)
        self.add(activation.hook.block, activation.patches, there)


class _AcrossLayers(_Alignment):
    def __init__(self, points: Sequence[str], against: str) -> None:
        super().__init__(list(dict.fromkeys([*points, against])))
        self.compared, self.against = points, against
        self._batch: dict[str, Activation] = {}

    def update(self, activation: Activation) -> None:
        self._batch[activation.hook.name] = activation
        if len(self._batch) == len(self.points):
            for point in self.compared:
                here = self._batch[point]
                self.add(here.hook.block, here.patches, self._batch[self.against].patches)
            self._batch.clear()


@final
@dataclass(frozen=True, kw_only=True)
class NeighbourhoodPreservation(SiteMetric):
    """`neighbourhood_overlap`: whether patches with like content stay each other's neighbours.

    It is the share of a patch's `k` nearest patches at the site that are among its `k` nearest at
    `hook_patch_embed`, by cosine and within its image. Patches that tie for the k-th place in
    content all count. Chance is the share of `k` patches taken at random.

    Args:
        k: The size of a neighbourhood.
    """

    k: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(k=self.k)

    def start(self, setup: Setup) -> Accumulator:
        points = self.points(setup.model)
        if points[0] in (_CONTENT, "hook_positions"):
            raise NotApplicableError(f"{self!r} needs a site after {_CONTENT}, its reference.")
        return _Neighbours([_CONTENT, *points], self.k)


def _without_self(cosine: Float[Tensor, "batch patch patch"]) -> Float[Tensor, "batch patch patch"]:
    itself = torch.eye(cosine.shape[1], dtype=torch.bool, device=cosine.device)
    return cosine.masked_fill(itself, -torch.inf)


class _Neighbours(MeansWithChance):
    _near_in_content: Bool[Tensor, "batch patch patch"]  # in the pass that is running

    def __init__(self, points: Sequence[str], k: int) -> None:
        super().__init__(None, points)
        self.k = k

    def update(self, activation: Activation) -> None:
        if activation.hook.name != _CONTENT:
            super().update(activation)
            return
        if self.k >= (others := activation.tensor.shape[1] - 1):
            raise NotApplicableError(
                f"A neighbourhood of k={self.k} holds all of a patch's {others} others. Lower k."
            )
        activation.require_room_for_pairs(n_bytes=24)
        content = F.normalize(activation.tensor.float(), dim=-1)
        cosine = _without_self(content @ content.mT)
        self._near_in_content = cosine >= cosine.topk(self.k).values[..., -1:] - _TIE

    def scores(self, activation: Activation) -> Scores:
        near, name = self._near_in_content.float(), "neighbourhood_overlap"
        nearest_here = _without_self(activation.cosine).topk(self.k).indices
        return {
            name: near.gather(2, nearest_here).mean((1, 2)),
            name + CHANCE: near.sum(2).mean(1) / (near.shape[1] - 1),
        }
