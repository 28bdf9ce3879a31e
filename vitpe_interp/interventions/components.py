"""Editing `pos` in h = μ + pos + ctx + rest, and the base of edits that are fitted to a stream."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, final

import torch
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.data.load import load_images
from vitpe_interp.hooks.intervention import Edits, Intervention, Interventions, flatten
from vitpe_interp.hooks.names import Indices
from vitpe_interp.hooks.point import Hook
from vitpe_interp.hooks.run import Run
from vitpe_interp.interventions.activations import mean_activations
from vitpe_interp.interventions.tokens import patch_indices
from vitpe_interp.model.vit import HookedViT
from vitpe_interp.precision import widened

Patches = Float[Tensor, "batch patch width"]


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedEdit(Intervention):
    """An edit of the patch tokens that holds only on the grid and width it was fitted on.

    Attributes:
        fitted: What the edit needs at each point, by full name and in forward order.
        control_seed: Set in what `control` returns.
    """

    site: str
    layers: Indices = None
    control_seed: int | None = None
    grid: tuple[int, int] = field(repr=False)
    width: int = field(repr=False)
    fitted: Mapping[str, Any] = field(repr=False)

    @abstractmethod
    def _edited(self, patches: Patches, fitted: Any) -> Patches: ...

    @abstractmethod
    def _randomised(self, fitted: Any, basis: Float[Tensor, "width width"]) -> Any:
        """The like of `fitted` along the first rows of a random orthonormal basis."""

    def control(self, seed: int = 0) -> Self:
        """The same kind of edit at the same points, in a random subspace of the same rank."""
        generator = torch.Generator().manual_seed(seed)
        fitted = {}
        for name, real in self.fitted.items():
            q, r = torch.linalg.qr(torch.randn(self.width, self.width, generator=generator))
            fitted[name] = self._randomised(real, (q * r.diagonal().sign()).T)
        return replace(self, fitted=fitted, control_seed=seed)

    def resolve(self, model: HookedViT) -> Edits:
        if model.cfg.d_model != self.width:
            raise ValueError(f"{self!r} was fitted on width {self.width}, not {model.cfg.d_model}.")
        return [(name, self._edit) for name in self.fitted]

    def _edit(self, x: Tensor, hook: Hook) -> Tensor:
        grid, n_prefix = hook.run.grid, hook.run.n_prefix
        if grid != self.grid:
            raise ValueError(f"{self!r} was fitted on grid {self.grid}, and this run has {grid}.")
        edited = self._edited(widened(x[:, n_prefix:]), self.fitted[hook.name])
        return torch.cat([x[:, :n_prefix], edited.to(x)], 1)


def stream_points(model: HookedViT, site: str, layers: Indices) -> list[str]:
    """The full names of a site that holds one vector of the stream's width for each token."""
    names = model.names.expand(site, layers)
    if (axes := model.hook_dict[names[0]].axes) != ("batch", "token", "d_model"):
        raise ValueError(f"The site must be a stream such as 'resid_pre'; {site!r} has {axes}.")
    return names


@final
@dataclass(frozen=True, eq=False, kw_only=True)
class PatchPositionalComponent(FittedEdit):
    """Replace `pos`, each cell's mean over images less the global mean, and leave the rest.

    Example:
        ```python
        fit = vi.PatchPositionalComponent.fit
        removed = fit(model, images, layers=3)
        halved = fit(model, images, layers=3, scale=0.5)
        restored = vi.AblatePE() + fit(
            model, images, layers=3, interventions=vi.AblatePE(), source=[]
        )
        ```
    """

    scale: float = 0.0
    moved: bool = False
    source: tuple[Intervention, ...] | None = None

    @classmethod
    def fit(
        cls,
        model: HookedViT,
        images: Any,
        *,
        site: str = "resid_pre",
        layers: Indices = None,
        interventions: Interventions = None,
        scale: float | None = None,
        to: Any = None,
        source: Interventions = None,
    ) -> Self:
        """Estimate `pos` on `images`. With none of `scale`, `to` and `source`, the edit removes it.

        Each layer is fitted under the edits before it, in a pass of its own. So `scale=0.5` leaves
        half of the unedited `pos` at every chosen layer, and does not compound.

        Args:
            model: The model.
            images: Anything that `load_images` takes.
            site: A point with the stream's shape.
            layers: All by default.
            interventions: The condition that it will be added to.
            scale: Multiply the component by this.
            to: Cell i gets the component of cell `to[i]`, in raster order.
            source: Take the component from a run under these interventions; `[]` is intact.
        """
        images, names = load_images(images), stream_points(model, site, layers)
        if scale is None:
            scale = 0.0 if to is None and source is None else 1.0
        if not math.isfinite(scale):
            raise ValueError(f"scale must be a finite number, not {scale}.")
        origin = interventions if source is None else source
        wanted, grid = _components(model, images, names, origin)
        order: Tensor | slice = slice(None)
        if to is not None:
            order = patch_indices(to, Run(wanted[names[0]][None], 0, grid), "to")[0]
        edit = cls(
            site=site,
            layers=layers,
            grid=grid,
            width=model.cfg.d_model,
            fitted={},
            scale=scale,
            moved=to is not None,
            source=None if source is None else flatten(source),
        )
        for name in names:
            present = wanted
            if edit.fitted or source is not None:
                before = [interventions, edit] if edit.fitted else interventions
                present, own_grid = _components(model, images, [name], before)
                if own_grid != grid:
                    raise ValueError(f"The source has grid {grid}, and this condition {own_grid}.")
            offset = scale * wanted[name][order] - present[name]
            edit = replace(edit, fitted={**edit.fitted, name: offset})
        return edit

    def _edited(self, patches: Patches, fitted: Float[Tensor, "patch width"]) -> Patches:
        return patches + fitted.to(patches)

    def _randomised(self, fitted: Tensor, basis: Float[Tensor, "width width"]) -> Tensor:
        return fitted @ basis.to(fitted)


def _components(
    model: HookedViT, images: Any, names: list[str], interventions: Interventions
) -> tuple[dict[str, Float[Tensor, "patch width"]], tuple[int, int]]:
    """`pos` at each point, and the grid."""
    means = mean_activations(model, images, names, interventions)
    cells = {name: means[name][0, means.n_prefix :] for name in names}
    for name, mean in cells.items():
        require_finite(mean, name)
    return {name: mean - mean.mean(0) for name, mean in cells.items()}, means.grid


def require_finite(statistic: Tensor, name: str) -> None:
    if not statistic.isfinite().all():
        raise ValueError(f"Activations are not finite at {name}, so nothing can be fitted there.")
