"""The base of edits that are fitted to the patch tokens at a site."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.hooks.intervention import Edits, Intervention, Interventions
from vitpe_interp.hooks.names import Indices
from vitpe_interp.hooks.point import Hook
from vitpe_interp.model.call import with_points_of
from vitpe_interp.precision import widened
from vitpe_interp.vit import HookedViT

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
        """A control for `fitted`: the same edit along the first rows of a random `basis`."""

    def control(self, seed: int = 0) -> Self:
        """The same kind of edit at the same points, in a random subspace of the same rank.

        Args:
            seed: Fixes the subspace.
        """
        generator = torch.Generator().manual_seed(seed)
        fitted = {}
        for name, real in self.fitted.items():
            q, r = torch.linalg.qr(torch.randn(self.width, self.width, generator=generator))
            fitted[name] = self._randomised(real, (q * r.diagonal().sign()).T)
        return replace(self, fitted=fitted, control_seed=seed)

    def resolve(self, model: HookedViT) -> Edits:
        name = model.points.one(next(iter(self.fitted)))
        if (width := model.points[name].width(model.cfg.layout.on(self.grid))) != self.width:
            raise ValueError(f"{self!r} was fitted on width {self.width}, not {width}.")
        return [(name, self._edit) for name in self.fitted]

    def _edit(self, x: Tensor, hook: Hook) -> None:
        if (grid := hook.run.grid) != self.grid:
            raise ValueError(f"{self!r} was fitted on grid {self.grid}, and this run has {grid}.")
        patches = hook.patches(x, hook.run.layout)
        vectors = widened(patches).reshape(*patches.shape[:2], -1)
        patches.copy_(self._edited(vectors, self.fitted[hook.name]).view(patches.shape))


def site_points(
    model: HookedViT, site: str, layers: Indices, interventions: Interventions
) -> list[str]:
    """The full names of `site` in these layers, in a pass under `interventions`."""
    with with_points_of(model, interventions):
        return model.points.sites(site, layers)
