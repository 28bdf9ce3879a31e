"""What a sweep replaces: one cell at a time, each a part of one point in one layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vitpe_interp.errors import require_choice
from vitpe_interp.hooks.names import Indices, indices
from vitpe_interp.region import Region, Where
from vitpe_interp.vit import HookedViT

DEFAULT_POINTS = {
    "component": ("resid_pre", "attn_out", "mlp_out"),
    "head": ("z",),
    "patch": ("resid_pre",),
    "region": ("resid_pre",),
    "unit": ("post",),
}


class Selection(NamedTuple):
    """Some of an activation, and the table's columns that say which."""

    labels: Mapping[str, Any]
    head: int | None = None
    region: Where | None = None
    unit: int | None = None


@dataclass
class Plan:
    """The cells of a sweep, checked against the model before anything runs."""

    model: HookedViT
    over: str
    point: str | Sequence[str] | None
    layers: Indices
    heads: Indices
    regions: Mapping[str, Where] | None
    units: Indices

    def __post_init__(self) -> None:
        require_choice("value of over", self.over, DEFAULT_POINTS)
        if self.heads is not None and self.over != "head":
            raise ValueError("heads= goes with over='head'.")
        if self.units is not None and self.over != "unit":
            raise ValueError("units= goes with over='unit'.")
        if self.regions is not None and self.over != "region":
            raise ValueError("regions= goes with over='region'.")
        if self.over == "region" and not (isinstance(self.regions, Mapping) and self.regions):
            raise ValueError(
                "over='region' needs regions by name, as in "
                "regions={'top': vi.Region(rows=0), 'class token': 'prefix'}."
            )
        points = DEFAULT_POINTS[self.over] if self.point is None else self.point
        if not points:
            raise ValueError("The list of points is empty. Pass None for the usual ones.")
        self._heads = indices("head", self.heads, self.model.cfg.n_heads)
        self.names = {
            (layer, point): self._full_name(point, layer)
            for layer in indices("layer", self.layers, self.model.cfg.n_layers)
            for point in ([points] if isinstance(points, str) else points)
        }
        if self.over == "unit":
            counts = {self.model.points[name].n_units for name in self.names.values()}
            if len(counts) > 1:
                raise ValueError(f"These points have {sorted(counts)} units. Sweep one at a time.")
            self._units = indices("unit", self.units, counts.pop())

    def _full_name(self, point: str, layer: int) -> str:
        name = self.model.points.one((point, layer))
        if self.over == "head" and "head" not in self.model.points[name].axes:
            raise ValueError(f"{point!r} has no heads. Try 'z', 'q', 'k', 'v' or 'pattern'.")
        return name

    def parts(self, grid: tuple[int, int]) -> list[Selection]:
        """The cells of each point. Only a pass tells the grid, since an intervention may resize."""
        if self.over == "unit":
            return [Selection({"unit": unit}, unit=unit) for unit in self._units]
        if self.over == "head":
            return [Selection({"head": head}, head=head) for head in self._heads]
        if self.over == "patch":
            return [
                Selection({"row": row, "column": column}, region=Region(row, column))
                for row, column in np.ndindex(grid)
            ]
        if self.regions is not None:
            return [
                Selection({"region": name}, region=where) for name, where in self.regions.items()
            ]
        return [Selection({})]
