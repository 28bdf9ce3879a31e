"""The bases of edits that are fitted to the patch tokens at a site."""

import operator
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.hooks.intervention import Edits, Interventions
from vitpe_interp.hooks.names import Indices
from vitpe_interp.hooks.point import Hook
from vitpe_interp.interventions.saving import Fitted
from vitpe_interp.model.call import with_points_of
from vitpe_interp.precision import widened
from vitpe_interp.vit import HookedViT

Patches = Float[Tensor, "batch patch width"]


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedEdit(Fitted):
    """An edit of the patch tokens that holds only on the model it was fitted to.

    Attributes:
        grid: The grid that it was fitted on.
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

    def _holds_on_any_grid(self, hook: Hook) -> bool:
        return False

    def control(self, seed: int = 0) -> Self:
        """The same kind of edit at the same points, in a random subspace of the same rank.

        Args:
            seed: Fixes the subspace.

        Example:
            ```python
            conditions = {"intact": [], "edited": edit, "control": edit.control(seed=0)}
            ```
        """
        seed = operator.index(seed)
        generator = torch.Generator().manual_seed(seed)
        fitted = {}
        for name, real in self.fitted.items():
            q, r = torch.linalg.qr(torch.randn(self.width, self.width, generator=generator))
            fitted[name] = self._randomised(real, (q * r.diagonal().sign()).T)
        return replace(self, fitted=fitted, control_seed=seed)

    def resolve(self, model: HookedViT) -> Edits:
        points = model.points
        name = points.one(next(iter(self.fitted)))
        if (width := points[name].width(model.cfg.layout.on(self.grid))) != self.width:
            raise ValueError(f"{self!r} was fitted on width {self.width}, not {width}.")
        self.require_fitted_to(model)
        return [(name, self._edit) for name in self.fitted]

    def _edit(self, x: Tensor, hook: Hook) -> None:
        if (grid := hook.run.grid) != self.grid and not self._holds_on_any_grid(hook):
            raise ValueError(f"{self!r} was fitted on grid {self.grid}, and this run has {grid}.")
        patches = hook.patches(x, hook.run.layout)
        vectors = widened(patches).reshape(*patches.shape[:2], -1)
        patches.copy_(self._edited(vectors, self.fitted[hook.name]).view(patches.shape))

    @classmethod
    def _restored(cls, content: Mapping[str, Any], tensors: dict[str, Tensor]) -> Self:
        if len(content["settings"]["grid"]) != 2 or not content["settings"]["fitted"]:
            raise ValueError("it needs a grid of (rows, columns), and one point or more.")
        return super()._restored(content, tensors)

    def _parts(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return {"fitted": list(self.fitted)}, dict(self.fitted)

    @classmethod
    def _from_parts(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        settings["fitted"] = {name: tensors[name] for name in settings["fitted"]}
        return cls(**settings)


class Eraser(NamedTuple):
    """The map x − (x − mean) readᵀ write."""

    mean: Float[Tensor, " width"]
    read: Float[Tensor, "rank width"]
    write: Float[Tensor, "rank width"]


@dataclass(frozen=True, eq=False, kw_only=True)
class ErasingEdit(FittedEdit):
    """One `Eraser` at each point. It is the same in every cell, so it holds on any grid."""

    def _holds_on_any_grid(self, hook: Hook) -> bool:
        return "key" not in hook.axes  # where a token's vector has an entry for each cell

    def _edited(self, patches: Patches, fitted: Eraser) -> Patches:
        # Copies, since autograd refuses a tensor that was fitted or loaded in inference mode.
        mean, read, write = (part.to(patches, copy=True) for part in fitted)
        along = ((patches - mean) @ read.T).flatten(0, 1)
        return torch.addmm(patches.flatten(0, 1), along, write, alpha=-1).view(patches.shape)

    def _randomised(self, fitted: Eraser, basis: Float[Tensor, "width width"]) -> Eraser:
        directions = basis[: len(fitted.read)].to(fitted.read, copy=True)
        return Eraser(fitted.mean, directions, directions)

    def _parts(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tensors = {
            f"{name} {part}": tensor.clone()  # safetensors refuses two names for one tensor
            for name, eraser in self.fitted.items()
            for part, tensor in eraser._asdict().items()
        }
        return {"fitted": list(self.fitted)}, tensors

    @classmethod
    def _from_parts(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        settings["fitted"] = {
            name: Eraser(*(tensors[f"{name} {part}"] for part in Eraser._fields))
            for name in settings["fitted"]
        }
        return cls(**settings)


def output_site(model: HookedViT) -> tuple[str, int | None]:
    """The site and layer of the tokens that `model.patch_features` returns."""
    has_norm = model.ln_final is not None and not model.cfg.pool_before_norm
    return ("ln_final_out", None) if has_norm else ("resid_post", -1)


def site_points(
    model: HookedViT, site: str, layers: Indices, interventions: Interventions
) -> list[str]:
    """The full names of `site` in these layers, in a pass under `interventions`."""
    with with_points_of(model, interventions):
        return model.points.sites(site, layers)
