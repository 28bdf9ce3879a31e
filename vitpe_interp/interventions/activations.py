"""Replacing part of any activation: with zeros, a mean, or its value in another run."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self, final

import torch
from torch import Tensor

from vitpe_interp.errors import NotApplicableError, require_choice
from vitpe_interp.hooks.intervention import Edits, Intervention, Interventions
from vitpe_interp.hooks.names import Indices, Key, indices
from vitpe_interp.hooks.point import TOKEN_AXES, Hook
from vitpe_interp.interventions.region import Where, selection
from vitpe_interp.model.activations import Activations
from vitpe_interp.model.streaming import read_images
from vitpe_interp.model.vit import HookedViT
from vitpe_interp.precision import precise


@dataclass(frozen=True, eq=False)
class _Replacement(Intervention):
    """Puts `_replacement` in the chosen layers, heads and region of a point."""

    point: Key
    _: KW_ONLY
    layers: Indices = None
    heads: Indices = None
    region: Where | None = None

    def _replacement(self, x: Tensor, hook: Hook) -> Tensor:
        raise NotImplementedError

    def resolve(self, model: HookedViT) -> Edits:
        indices("head", self.heads, model.cfg.n_heads)
        return [(name, self._replace) for name in model.names.expand(self.point, self.layers)]

    def _replace(self, x: Tensor, hook: Hook) -> Tensor:
        chosen = selection(x, hook, self.heads, self.region)
        return torch.where(chosen, self._replacement(x, hook).to(x), x)


def _recorded(source: Mapping[Any, Tensor], x: Tensor, hook: Hook) -> Tensor:
    """The source's value at this point, once it is known to line up with `x`."""
    if hook.name not in source:
        raise ValueError(f"The source has no {hook.name}. Name that point in its names_filter.")
    value = source[hook.name]
    if isinstance(source, Activations):
        if source.tokens is not None:
            raise ValueError("The source was cached with a pos_slice. Use region= in its place.")
        if source.grid != hook.run.grid:
            raise ValueError(f"The source has grid {source.grid}, and this run {hook.run.grid}.")
        value = source.batched(hook.name)
    if value.shape[1:] != x.shape[1:] or len(value) not in (1, len(x)):
        raise ValueError(
            f"The source's {hook.name} has shape {tuple(value.shape)}, and this run's "
            f"{tuple(x.shape)}. It needs the same shape, or a single image."
        )
    return value


@final
@dataclass(frozen=True, eq=False)
class Patch(_Replacement):
    """Replace an activation with its value in another run.

    Args:
        point: A full name, or a short one such as `"z"`.
        source: That run's cache, of as many images or of one. In `measure`, a condition's name.
        layers: The layers of a short name; all by default.
        heads: Only these heads.
        region: Only these tokens: a `Region`, a boolean mask of the grid, `"prefix"` or
            `"patches"`. In scores and patterns it selects queries.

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
        return {self.source: model.names.expand(self.point, self.layers)}

    def _replacement(self, x: Tensor, hook: Hook) -> Tensor:
        source = self.source
        return _recorded(
            hook.run.source(source).tensors if isinstance(source, str) else source, x, hook
        )


@final
@dataclass(frozen=True, eq=False)
class Ablate(_Replacement):
    """Replace an activation with zeros or a mean. It takes the restrictions of `Patch`.

    No mean is taken over the batch, since results would then depend on its size.

    Args:
        to: `"zero"`, or `"mean"` for each image's own mean over its patches. `Ablate.fit` gives
            each token's mean over a set of images.
    """

    to: Literal["zero", "mean"] | str | Activations = "zero"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.to, Activations):
            require_choice("ablation", self.to, ("zero", "mean"))

    def resolve(self, model: HookedViT) -> Edits:
        edits = list(super().resolve(model))
        if edits[0][0] == "hook_pos_embed" and not model.position.providers("embed"):
            raise NotApplicableError(
                f"{self!r} would change nothing: this model adds no position to the embedding. "
                "AblatePE removes position of any kind."
            )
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
        interventions: Interventions = None,
    ) -> Self:
        """Ablation to each token's mean over `images`, run under `interventions`."""
        means = mean_activations(model, images, model.names.expand(point, layers), interventions)
        return cls(point, means, layers=layers, heads=heads, region=region)

    def _replacement(self, x: Tensor, hook: Hook) -> Tensor:
        if isinstance(self.to, Activations):
            return _recorded(self.to, x, hook)
        if self.to == "zero":
            return x.new_zeros(())
        if hook.name == "hook_input":
            return x.mean((2, 3), keepdim=True)
        axis = hook.axis(*TOKEN_AXES)
        if axis is None or (hook.name.endswith("scores") and x.isinf().any()):
            raise NotApplicableError(f"{hook.name} has no mean over patches in this model.")
        n_patches = hook.run.grid[0] * hook.run.grid[1]
        return x.narrow(axis, -n_patches, n_patches).float().mean(axis, keepdim=True)


def mean_activations(
    model: HookedViT, images: Any, names: Sequence[str], interventions: Interventions = None
) -> Activations:
    """The mean over `images` at each of these points, as the cache of a single image."""
    sums: dict[str, Tensor] = {}
    grid = model.cfg.grid

    def add(x: Tensor, hook: Hook) -> None:
        nonlocal grid
        grid = hook.run.grid
        sums[hook.name] = sums.get(hook.name, 0) + x.to(precise(x.device)).sum(0, keepdim=True)

    n_images = read_images(model, images, dict.fromkeys(names, add), interventions)
    means = {name: (total / n_images).float() for name, total in sums.items()}
    return Activations(means, model, grid, torch.arange(grid[0] * grid[1])[None])
