"""Replacing part of any activation: with zeros, a mean, or its value in another run."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, Self, final

import torch
from torch import Tensor

from vitpe_interp.cache.entries import CacheEntries
from vitpe_interp.config import Size
from vitpe_interp.data.images import Images
from vitpe_interp.data.load import load_images
from vitpe_interp.errors import NotApplicableError, require_choice
from vitpe_interp.hooks.intervention import Edits, Intervention, Interventions
from vitpe_interp.hooks.names import Indices, Key, indices
from vitpe_interp.hooks.point import TOKEN_AXES, Hook
from vitpe_interp.interventions.identity import ModelIdentity
from vitpe_interp.interventions.saving import Fitted
from vitpe_interp.interventions.subspace import CellStatistics, require_finite
from vitpe_interp.model.call import with_points_of
from vitpe_interp.precision import precise
from vitpe_interp.region import Region, Where, selection
from vitpe_interp.streaming import read_images
from vitpe_interp.vit import HookedViT


@dataclass(frozen=True, eq=False)
class _Replacement(Intervention):
    """Puts `_replacement` in the chosen layers, heads, region and units of a point."""

    point: Key
    _: KW_ONLY
    layers: Indices = None
    heads: Indices = None
    region: Where | None = None
    units: Indices = field(default=None, metadata={"added_later": True})

    def _replacement(self, x: Tensor, hook: Hook) -> Tensor:
        raise NotImplementedError

    def resolve(self, model: HookedViT) -> Edits:
        indices("head", self.heads, model.cfg.n_heads)
        names = model.points.expand(self.point, self.layers)
        for name in names if self.units is not None else ():
            indices("unit", self.units, model.points[name].n_units)
        return [(name, self.apply) for name in names]

    def apply(self, x: Tensor, hook: Hook) -> Tensor:
        """`x`, the activation at `hook`, with the chosen part replaced."""
        chosen = selection(x, hook, self.heads, self.region, self.units)
        return torch.where(chosen, self._replacement(x, hook).to(x), x)


def _recorded(source: Mapping[Any, Tensor], x: Tensor, hook: Hook) -> Tensor:
    """The source's value at this point, once it is known to line up with `x`."""
    if hook.name not in source:
        raise ValueError(f"The source has no {hook.name}. Name that point in its names_filter.")
    value = source[hook.name]
    if isinstance(source, CacheEntries):
        if source.tokens is not None:
            raise ValueError("The source was cached with a pos_slice. Use region= in its place.")
        if source.grid != hook.run.grid:
            raise ValueError(f"The source has grid {source.grid}, and this run {hook.run.grid}.")
        value = source.batched(hook.name)
    if value.shape[1:] != x.shape[1:]:
        raise ValueError(
            f"The source's {hook.name} has shape {tuple(value.shape)}, and this run's "
            f"{tuple(x.shape)}. It needs the same shape for each image."
        )
    return value


@final
@dataclass(frozen=True, eq=False)
class Patch(_Replacement):
    """Replace an activation with its value in another run.

    Args:
        point: A full name, or a short one such as `"z"`.
        source: That run's cache, of one image, or of all the images that are run, in their order.
            In `measure`, it can be a condition's name.
        layers: The layers of a short name; all by default.
        heads: Only these heads.
        region: Only these tokens: a `Region`, `"class"`, `"registers"`, `"prefix"`, `"patches"`,
            or a boolean mask of shape (rows, columns) or (image, rows, columns). In scores and
            patterns it selects queries.
        units: Only these entries of the last axis: neurons at `"post"`, features at `"sae_acts"`.

    Example:
        ```python
        _, clean = model.run_with_cache(x)
        model(x, interventions=vi.AblatePE() + vi.Patch("pattern", clean, layers=0, heads=[1]))
        ```
    """

    source: Mapping[Any, Tensor] | str

    def sources(self, model: HookedViT) -> Mapping[str, Sequence[str]]:
        if not isinstance(self.source, str):
            return {}
        return {self.source: model.points.expand(self.point, self.layers)}

    def _replacement(self, x: Tensor, hook: Hook) -> Tensor:
        if isinstance(self.source, str):
            return _recorded(hook.run.source(self.source).tensors, x, hook)
        return hook.run.per_image(_recorded(self.source, x, hook), "The source of Patch")


@final
class _Means(dict[str, Tensor]):
    """What `Ablate.fit` found, by the full name of each point."""

    def __repr__(self) -> str:
        return "<fitted means>"


@final
@dataclass(frozen=True, eq=False)
class Ablate(_Replacement, Fitted):
    """Replace an activation with zeros or a mean. It takes the restrictions of `Patch`.

    No mean is taken over the batch, since results would then depend on its size.

    Args:
        to: `"zero"`, or `"mean"` for each image's own mean over its patches. `Ablate.fit` gives
            each token's mean over a set of images, and only such an edit can be saved.
    """

    to: Literal["zero", "mean"] | str | Mapping[Any, Tensor] = "zero"
    grid: tuple[int, int] | None = field(  # that of the means which `fit` found
        default=None, kw_only=True, repr=False, metadata={"added_later": True}
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.to, Mapping):
            require_choice("ablation", self.to, ("zero", "mean"))

    def resolve(self, model: HookedViT) -> Edits:
        edits = list(super().resolve(model))
        if edits[0][0] == "hook_pos_embed" and not model.position.providers("embed"):
            raise NotApplicableError(
                f"{self!r} would change nothing: this model adds no position to the embedding. "
                "AblatePE removes position of any kind."
            )
        self.require_fitted_to(model)
        return edits

    @classmethod
    def fit(
        cls,
        model: HookedViT,
        images: Any,
        point: Key,
        *,
        layers: Indices = None,
        heads: Indices = None,
        region: Where | None = None,
        units: Indices = None,
        interventions: Interventions = None,
        size: Size | None = None,
    ) -> Self:
        """Ablation to each token's mean over `images`.

        The patches' means differ only where that stands above their sampling noise, which would
        otherwise tell the cells apart. Pixels, scores and patterns get their plain means.

        Args:
            model: The model.
            images: Anything that `load_images` takes. Too few for the width are refused.
            point: As in `Patch`, like `layers`, `heads`, `region` and `units`.
            interventions: The condition that it will be added to.
            size: As in `measure`, where it must be the same.

        Returns:
            An `Ablate` whose `to` maps the full name of each point to its mean, as one image.
        """
        images = load_images(images)
        means, grid = _mean_activations(model, images, point, layers, interventions, size)
        edit = cls(point, _Means(means), layers=layers, heads=heads, region=region, units=units)
        return replace(edit, grid=grid, fitted_to=ModelIdentity.of(model, means))

    def _replacement(self, x: Tensor, hook: Hook) -> Tensor:
        if self.grid not in (None, grid := hook.run.grid):
            raise ValueError(f"{self!r} was fitted on grid {self.grid}, and this run has {grid}.")
        if isinstance(self.to, Mapping):
            return hook.run.per_image(_recorded(self.to, x, hook), "The value of Ablate")
        if self.to == "zero":
            return x.new_zeros(())
        if hook.name == "hook_input":
            return x.mean((2, 3), keepdim=True)
        axis = hook.axis(*TOKEN_AXES)
        if axis is None or (hook.name.endswith("scores") and x.isinf().any()):
            raise NotApplicableError(f"{hook.name} has no mean over patches in this model.")
        n_patches = hook.run.layout.n_patches
        return x.narrow(axis, -n_patches, n_patches).float().mean(axis, keepdim=True)

    def _parts(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        if self.grid is None or isinstance(self.to, str):
            raise ValueError(f"{self!r} was not made by Ablate.fit, so there is nothing to save.")
        converted: dict[str, Any] = {"to": list(self.to)}
        if isinstance(self.region, Region):  # which may hold slices
            cells = self.region.mask(self.grid)
            rows, columns = (cells.any(axis).nonzero()[:, 0] for axis in (1, 0))
            converted["region"] = {"rows": rows, "columns": columns}
        return converted, dict(self.to)

    @classmethod
    def _from_parts(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        if isinstance(settings["region"], dict):
            settings["region"] = Region(**settings["region"])
        settings["to"] = _Means({name: tensors[name] for name in settings["to"]})
        return cls(**settings)


def _mean_activations(
    model: HookedViT,
    images: Images,
    point: Key,
    layers: Indices,
    interventions: Interventions,
    size: Size | None,
) -> tuple[dict[str, Tensor], tuple[int, int]]:
    with with_points_of(model, interventions):
        points = model.points
    names = points.expand(point, layers)
    has_cells = points[names[0]].axis("token", "patch") is not None
    statistics = {name: CellStatistics(len(images)) for name in names if has_cells}
    means: dict[str, Tensor] = {}
    layout = model.cfg.layout

    def add(x: Tensor, hook: Hook) -> None:
        nonlocal layout
        layout = hook.run.layout
        means[hook.name] = means.get(hook.name, 0) + precise(x).sum(0, keepdim=True) / len(images)
        if has_cells:
            statistics[hook.name].add(x, hook)

    read_images(model, images, dict.fromkeys(names, add), interventions, size)
    for name, cells in statistics.items():
        require_finite(means[name], name)
        patches = points[name].patches(means[name], layout)
        patches.copy_((cells.mean + cells.component()[0]).view(patches.shape))
    return {name: mean.float().to(model.device) for name, mean in means.items()}, layout.grid
