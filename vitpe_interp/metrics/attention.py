"""What each attention head does with position. Every query here is a patch."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, final

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from vitpe_interp.hooks.names import Indices, indices
from vitpe_interp.metrics.activation import Activation
from vitpe_interp.metrics.base import Accumulator, Array, Metric, Row, Setup
from vitpe_interp.metrics.intervals import Estimate
from vitpe_interp.metrics.per_image import Means, Scores
from vitpe_interp.metrics.reference import (
    CHANCE,
    MeansWithChance,
    NoRows,
    first_condition,
)
from vitpe_interp.metrics.regional import OUTLIER_RATIO, outliers
from vitpe_interp.model.position.scheme import grid_coordinates
from vitpe_interp.precision import widened
from vitpe_interp.vit import HookedViT

_Pattern = Float[Tensor, "batch head patch key"]


def _from_patches(activation: Activation) -> _Pattern:
    """The patches' rows of a pattern, in fp32 or better."""
    return widened(activation.tensor[:, :, activation.hook.run.n_prefix :])


def _among_patches(activation: Activation) -> Float[Tensor, "batch head patch patch"]:
    return _from_patches(activation)[..., activation.hook.run.n_prefix :]


def _uniform(model: HookedViT, activation: Activation) -> Float[Tensor, "1 1 patch key"]:
    """The pattern of a head that weighs alike every key that it may read."""
    layout = activation.layout
    mask = model.attention_mask(activation.hook.layer(), layout)
    visible = torch.ones(layout.n_patches, layout.n_tokens, device=model.device)
    visible = visible if mask is None else mask[layout.patches].float()
    return (visible / visible.sum(-1, keepdim=True))[None, None]


@lru_cache(maxsize=4)
def _distances(grid: tuple[int, int], device: torch.device) -> Float[Tensor, "patch patch"]:
    cells = grid_coordinates(grid, device)
    distances: Tensor = (cells[:, None] - cells).norm(dim=-1)
    return distances


def _with_uniform_level(actual: Scores, uniform: Mapping[str, Tensor], n_images: int) -> Scores:
    levels = {name + CHANCE: level[:, 0].expand(n_images) for name, level in uniform.items()}
    return {**actual, **levels}


@dataclass(frozen=True)
class _HeadMetric(Metric):
    layers: Indices = None
    heads: Indices = field(default=None, kw_only=True, metadata={"added_later": True})

    @abstractmethod
    def _accumulator(self, setup: Setup) -> Any:
        """One that measures every head, and reports those in its `heads`."""

    def start(self, setup: Setup) -> Accumulator:
        accumulator: Any = self._accumulator(setup)
        accumulator.heads = indices("head", self.heads, setup.model.cfg.n_heads)
        return accumulator  # type: ignore[no-any-return]

    def _patterns(self, setup: Setup) -> list[str]:
        return setup.model.points.expand("pattern", self.layers)


@dataclass(frozen=True)
class _AgainstUniform(_HeadMetric):
    """A number for each image and head, whose chance level is what a uniform head gets."""

    @abstractmethod
    def _scores(self, pattern: _Pattern, activation: Activation) -> Scores: ...

    def _accumulator(self, setup: Setup) -> Accumulator:
        uniform: dict[object, Scores] = {}

        def scores(activation: Activation) -> Scores:
            pattern = _from_patches(activation)
            mask = activation.grid, setup.model.cfg.window_in(activation.hook.layer())
            if mask not in uniform:
                uniform[mask] = self._scores(_uniform(setup.model, activation), activation)
            actual = self._scores(pattern, activation)
            return _with_uniform_level(actual, uniform[mask], len(pattern))

        return MeansWithChance(scores, self._patterns(setup))


@final
@dataclass(frozen=True)
class AttentionDistance(_AgainstUniform):
    """`attention_distance`: how far a head looks, as a Euclidean distance in patches.

    It is the mean over pairs of patches, weighted by attention. Weight on prefix tokens is left
    out, so that a head which rests on the class token does not pass for a local one. Chance is
    the distance of a uniform head.

    Args:
        layers: All by default.
        heads: All by default.
    """

    def _scores(self, pattern: _Pattern, activation: Activation) -> Scores:
        weights = pattern[..., activation.hook.run.n_prefix :]
        travelled = (weights * _distances(activation.grid, pattern.device)).sum(3).sum(2)
        return {"attention_distance": travelled / weights.sum(3).sum(2)}


@final
@dataclass(frozen=True)
class AttentionEntropy(_AgainstUniform):
    """`attention_entropy`: the entropy in nats of a patch's attention over all tokens.

    A head that reads one token has 0. Chance is the entropy of a uniform head.

    Args:
        layers: All by default.
        heads: All by default.
    """

    def _scores(self, pattern: _Pattern, activation: Activation) -> Scores:
        terms = pattern.clamp(min=1e-30).log_().mul_(pattern)  # torch's `entr` is not vectorised
        return {"attention_entropy": -terms.sum(-1).mean(-1)}


@final
@dataclass(frozen=True)
class AttentionAtOffset(_AgainstUniform):
    """`attention_at_offset`: the mean weight that a patch gives the patch at one offset from it.

    Patches with no such neighbour are left out. Chance is the weight of a uniform head.

    Args:
        offset: (rows, columns) from the query to the key: `(-1, 0)` is the patch above.
        layers: All by default.
        heads: All by default.

    Example:
        ```python
        vi.measure(model, images, vi.AttentionAtOffset(offset=(-1, 0), layers=2, heads=1))
        ```
    """

    offset: tuple[int, int] = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        offset = torch.as_tensor(self.offset)
        if offset.shape != (2,) or offset.is_floating_point():
            raise ValueError(f"offset is (rows, columns) in whole patches, not {self.offset!r}.")

    def _scores(self, pattern: _Pattern, activation: Activation) -> Scores:
        (rows, columns), (down, right) = activation.grid, map(int, self.offset)
        if abs(down) >= rows or abs(right) >= columns:
            raise ValueError(f"No two patches of a {rows}×{columns} grid are {self.offset} apart.")
        weights = pattern[..., activation.layout.patches].unflatten(3, (rows, columns))
        in_rows = weights.unflatten(2, (rows, columns)).diagonal(down, 2, 4)
        return {"attention_at_offset": in_rows.diagonal(right, 2, 3).mean((2, 3))}


@final
@dataclass(frozen=True)
class AttentionSinks(_HeadMetric):
    """The share of the patches' attention that goes to tokens where heads tend to rest.

    `attention_on_prefix` counts class, distillation and register tokens. `attention_on_high_norm`
    counts patches whose norm, as they enter the block, stands out within their image. Chance is
    the share that a uniform head gives the same tokens.

    Args:
        layers: All by default.
        heads: All by default.
        norm_ratio: A patch stands out when its norm is over this many times the median.
    """

    norm_ratio: float = OUTLIER_RATIO

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.norm_ratio > 1:
            raise ValueError(f"norm_ratio must be above 1, not {self.norm_ratio}.")

    def _accumulator(self, setup: Setup) -> Accumulator:
        streams = setup.model.points.expand("resid_pre", self.layers)
        return _Sinks(streams + self._patterns(setup), self.norm_ratio, setup.model)


class _Sinks(MeansWithChance):
    _high_norm: Bool[Tensor, "batch patch"]  # in the block that is running

    def __init__(self, points: Sequence[str], norm_ratio: float, model: HookedViT) -> None:
        super().__init__(None, points)
        self.norm_ratio, self.model = norm_ratio, model

    def update(self, activation: Activation) -> None:
        if activation.hook.name.endswith("pattern"):
            super().update(activation)
        else:
            self._high_norm = outliers(activation, self.norm_ratio)

    def scores(self, activation: Activation) -> Scores:
        pattern, n_prefix = _from_patches(activation), activation.hook.run.n_prefix
        actual, uniform = (
            {
                "attention_on_prefix": mass[..., :n_prefix].sum(-1),
                "attention_on_high_norm": (mass[..., n_prefix:] * self._high_norm[:, None]).sum(-1),
            }
            for mass in (pattern.mean(2), _uniform(self.model, activation).mean(2))
        )
        return _with_uniform_level(actual, uniform, len(pattern))


@final
@dataclass(frozen=True)
class AttentionByOffset(_HeadMetric):
    """The array `attention_by_offset`: the mean weight of a pair of patches at each offset.

    Each layer has shape (head, 2·rows − 1, 2·columns − 1). An offset is key minus query, and the
    centre is a patch's weight on itself: one row above the centre is the patch above. Heads that
    were not chosen are NaN, so a head's index is always its number.

    Args:
        layers: All by default.
        heads: All by default.
    """

    def _accumulator(self, setup: Setup) -> Accumulator:
        return _Offsets(self._patterns(setup))


class _Offsets(Accumulator):
    heads: Collection[int]

    def update(self, activation: Activation) -> None:
        activation.require_room_for_pairs(n_bytes=16)
        weights, (rows, columns) = _among_patches(activation), activation.grid
        row, column = grid_coordinates(activation.grid, weights.device).long().unbind(-1)
        shape = (2 * rows - 1, 2 * columns - 1)
        place = row * shape[1] + column
        offset = (place - place[:, None] + (rows - 1) * shape[1] + columns - 1).flatten()
        sums = weights.new_zeros(weights.shape[1], shape[0] * shape[1])
        sums.index_add_(1, offset, weights.sum(0).flatten(1))
        means = (sums / offset.bincount()).unflatten(1, shape)
        self.tally.add(("sum", activation.hook.layer()), means)
        self.tally.add(("images", activation.hook.layer()), means.new_tensor(len(weights)))

    def finish(self) -> Iterator[Row | Array]:
        for layer in (int(point.split(".")[1]) for point in self.points):
            mean = self.tally.sums["sum", layer] / self.tally.sums["images", layer]
            mean[[head for head in range(len(mean)) if head not in self.heads]] = torch.nan
            yield Array("attention_by_offset", mean.cpu().numpy(), layer)


@final
@dataclass(frozen=True)
class PositionalScore(_HeadMetric):
    """`positional_score`: how much of a head's attention stays on the same slots under a shuffle.

    For each query it is the overlap Σ√(a·b) of its weights under the first condition and under
    this one, less the overlap if the keys were in random order. Only other patches count as keys:
    a head needs no position to find a prefix token, or the query itself.

    A head that always reads its left neighbour scores near 1. A uniform head, a content head and
    one that reads only the class token score near 0. The first condition has no rows, and the
    value is missing under a condition that does not permute the tokens.

    Args:
        layers: All by default.
        heads: All by default.

    Example:
        ```python
        conditions = {"intact": [], "permuted": vi.PermuteTokens()}
        vi.measure(model, images, vi.PositionalScore(), conditions)
        ```
    """

    def _accumulator(self, setup: Setup) -> Accumulator:
        first, points = first_condition(self, setup), self._patterns(setup)
        return NoRows() if setup.condition == first else _Survival(points, first, setup.model)


class _Survival(Means):
    def __init__(self, points: Sequence[str], first: str, model: HookedViT) -> None:
        super().__init__(None, points, {first: points})
        self.first, self.model = first, model

    def scores(self, activation: Activation) -> Scores:
        if (permutation := activation.hook.run.permutation) is None:
            return {"positional_score": activation.tensor.new_zeros(activation.tensor.shape[:2])}
        self.tally.add(
            "moved", (permutation != activation.hook.run.source(self.first).origins).sum()
        )
        here, there = (  # with no gradient, which the root lacks at a weight of 0
            _among_patches(each).detach().sqrt()
            for each in (activation, activation.under(self.first))
        )
        for roots in (here, there):
            roots.diagonal(dim1=2, dim2=3).zero_()
        among_patches = _uniform(self.model, activation)[..., activation.layout.patches]
        n_keys = ((among_patches > 0).sum(-1) - 1).clamp(min=1)  # less the query itself
        by_chance = here.sum(-1) * there.sum(-1) / n_keys
        return {"positional_score": (here.mul_(there).sum(-1) - by_chance).mean(-1)}

    def finish(self) -> Iterator[Row | Array]:
        # If no content moved, a content head's pattern survives too, and the score says nothing.
        moved = bool(self.tally.sums.get("moved", 0))
        for row in super().finish():
            assert isinstance(row, Row)
            yield replace(row, estimate=row.estimate if moved else Estimate(torch.nan), chance=0.0)
