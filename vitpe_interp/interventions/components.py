"""Editing `pos` in h = μ + pos + ctx + rest."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self, final

import torch
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.config import Size
from vitpe_interp.data.load import load_images
from vitpe_interp.hooks.intervention import Intervention, Interventions, flatten
from vitpe_interp.hooks.names import Indices
from vitpe_interp.hooks.run import Run
from vitpe_interp.interventions.fitted import FittedEdit, Patches, site_points
from vitpe_interp.interventions.identity import ModelIdentity
from vitpe_interp.interventions.subspace import cell_statistics
from vitpe_interp.interventions.tokens import patch_indices
from vitpe_interp.vit import HookedViT


@final
@dataclass(frozen=True, eq=False, kw_only=True)
class PatchPositionalComponent(FittedEdit):
    """Replace `pos`, each cell's mean over images less the global mean, and leave the rest.

    Only the part of `pos` that stands above its sampling noise is touched, so the edit writes no
    position where there was none.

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
    source: tuple[Intervention | str, ...] | None = None  # only in words, once it was saved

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
        size: Size | None = None,
    ) -> Self:
        """Estimate `pos` on `images`. With none of `scale`, `to` and `source`, the edit removes it.

        Each layer is fitted under the edits before it, in a pass of its own. So `scale=0.5` leaves
        half of the unedited `pos` at every chosen layer, and does not compound.

        Args:
            model: The model.
            images: Anything that `load_images` takes. Too few for the width are refused.
            site: Any point with a token axis.
            layers: All by default.
            interventions: The condition that it will be added to.
            scale: Multiply the component by this.
            to: Cell i gets the component of cell `to[i]`, in raster order.
            source: Take the component from a run under these interventions; `[]` is intact.
            size: As in `measure`, where it must be the same.

        Returns:
            The edit. Its `fitted` maps each point to what is added there, as (patch, width).
        """
        images, names = load_images(images), site_points(model, site, layers, interventions)
        if scale is None:
            scale = 0.0 if to is None and source is None else 1.0
        if not math.isfinite(scale):
            raise ValueError(f"scale must be a finite number, not {scale}.")
        origin = interventions if source is None else source
        wanted = cell_statistics(model, images, names, origin, size)
        layout, width = wanted[names[0]].layout, len(wanted[names[0]].mean)
        order: Tensor | slice = slice(None)
        if to is not None:
            order = patch_indices(to, Run(torch.empty(1), layout), "to")[0]
        edit = cls(
            site=site,
            layers=layers,
            grid=layout.grid,
            width=width,
            fitted={},
            scale=scale,
            moved=to is not None,
            source=None if source is None else flatten(source),
        )
        for name in names:
            present = component = wanted[name].component()[0]
            if edit.fitted or source is not None:
                before = [interventions, edit] if edit.fitted else interventions
                own = cell_statistics(model, images, [name], before, size)[name]
                if own.layout != layout:
                    grids = f"{layout.grid}, and this condition {own.layout.grid}"
                    raise ValueError(f"The source has grid {grids}.")
                present = own.component()[0]
            offset = (scale * component[order] - present).float().to(model.device)
            edit = replace(edit, fitted={**edit.fitted, name: offset})
        return replace(edit, fitted_to=ModelIdentity.of(model, names))

    def _edited(self, patches: Patches, fitted: Float[Tensor, "patch width"]) -> Patches:
        return patches + fitted.to(patches)

    def _randomised(self, fitted: Tensor, basis: Float[Tensor, "width width"]) -> Tensor:
        return fitted @ basis.to(fitted)

    def _parts(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        converted, tensors = super()._parts()
        return converted | {"source": self.source and list(map(str, self.source))}, tensors
