"""Least-squares erasure of position: LEACE (Belrose et al., 2023)."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self, final

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional as F

from vitpe_interp.data.load import load_images
from vitpe_interp.errors import NotApplicableError, require_choice
from vitpe_interp.hooks.intervention import Interventions
from vitpe_interp.hooks.names import Indices
from vitpe_interp.hooks.point import Hook
from vitpe_interp.interventions.components import FittedEdit, Patches, require_finite, stream_points
from vitpe_interp.model.position.scheme import grid_coordinates
from vitpe_interp.model.streaming import read_images
from vitpe_interp.model.vit import HookedViT
from vitpe_interp.precision import precise

# Below these, what is left is fp32's rounding.
_MIN_VARIANCE = 1e-12  # of a channel, relative to its squared mean
_MIN_EIGENVALUE = 1e-9  # of the channels' correlation matrix
_MIN_CORRELATION = 1e-5  # between the tokens and the target


class Eraser(NamedTuple):
    """The map x − (x − mean) readᵀ write."""

    mean: Float[Tensor, " width"]
    read: Float[Tensor, "rank width"]
    write: Float[Tensor, "rank width"]


@final
@dataclass(frozen=True, eq=False, kw_only=True)
class ErasePosition(FittedEdit):
    """The smallest change of the patch tokens after which no linear probe can read the target.

    Chance is promised only for a linear probe of that target at that site.

    Example:
        ```python
        erase = vi.ErasePosition.fit(model, images, layers=[2, 3])
        erase.rank  # {"blocks.2.hook_resid_pre": 2, "blocks.3.hook_resid_pre": 2}
        vi.measure(
            model, other_images, [vi.PositionProbe(), vi.Accuracy()],
            conditions={"intact": [], "erased": erase, "control": erase.control(seed=0)},
        )
        ```
    """

    target: str = "coordinates"

    @classmethod
    def fit(
        cls,
        model: HookedViT,
        images: Any,
        *,
        site: str = "resid_pre",
        layers: Indices = None,
        interventions: Interventions = None,
        target: Literal["coordinates", "row", "column", "cell"] | str = "coordinates",
    ) -> Self:
        """Fit each layer under the erasures before it, in a pass of its own.

        Args:
            model: The model.
            images: Anything that `load_images` takes.
            site: A point with the stream's shape.
            layers: All by default.
            interventions: The condition that it will be added to.
            target: `"coordinates"` is (row, column) as two numbers, which brings `probe_r2` to
                chance. `"row"`, `"column"` and `"cell"` are one-hot, and bring every score of the
                `PositionProbe` with that target to chance.

        Raises:
            NotApplicableError: If that takes more than half of the width, or nothing at all.
        """
        require_choice("target", target, ("coordinates", "row", "column", "cell"))
        images, width = load_images(images), model.cfg.d_model
        edit = cls(site=site, layers=layers, target=target, grid=(0, 0), width=width, fitted={})
        for name in stream_points(model, site, layers):
            before = [interventions, edit] if edit.fitted else interventions
            second, cell_means, grid = _moments(model, images, name, before)
            eraser = _leace(second, cell_means, _concept(target, grid).to(second))
            if 2 * len(eraser.read) > width:
                raise NotApplicableError(
                    f"Erasing the {target} at {name} would remove {len(eraser.read)} of {width} "
                    "dimensions: more than half, and so far more than position. "
                    "Use target='coordinates', which removes two."
                )
            edit = replace(edit, grid=grid, fitted={**edit.fitted, name: eraser})
        if not any(edit.rank.values()):
            raise NotApplicableError(f"{edit!r} finds no linear trace of position to erase.")
        return edit

    @property
    def rank(self) -> dict[str, int]:
        """The number of dimensions removed at each point."""
        return {name: len(eraser.read) for name, eraser in self.fitted.items()}

    def _edited(self, patches: Patches, fitted: Eraser) -> Patches:
        mean, read, write = (part.to(patches) for part in fitted)
        return patches - (patches - mean) @ read.T @ write

    def _randomised(self, fitted: Eraser, basis: Float[Tensor, "width width"]) -> Eraser:
        directions = basis[: len(fitted.read)].to(fitted.read, copy=True)
        return Eraser(fitted.mean, directions, directions)


def _moments(
    model: HookedViT, images: Any, name: str, interventions: Interventions
) -> tuple[Float[Tensor, "width width"], Float[Tensor, "patch width"], tuple[int, int]]:
    """The mean of xxᵀ over patch tokens, each cell's mean, and the grid."""
    products = cells = torch.zeros((), device=model.device)
    grid = model.cfg.grid

    def add(x: Tensor, hook: Hook) -> None:
        nonlocal products, cells, grid
        patches = x[:, hook.run.n_prefix :].to(precise(x.device))
        tokens = patches.flatten(0, 1)
        products, cells, grid = products + tokens.T @ tokens, cells + patches.sum(0), hook.run.grid

    n_images = read_images(model, images, {name: add}, interventions)
    require_finite(products, name)
    return products / (n_images * len(cells)), cells / n_images, grid


def _concept(target: str, grid: tuple[int, int]) -> Float[Tensor, "patch z"]:
    """Each cell's value of z, centred and whitened."""
    coordinates = grid_coordinates(grid, torch.device("cpu")).long()
    rows, columns = coordinates.unbind(-1)
    classes = {"row": rows, "column": columns, "cell": rows * grid[1] + columns}
    z = (F.one_hot(classes[target]) if target in classes else coordinates).double()
    basis, singular, _ = torch.linalg.svd(z - z.mean(0), full_matrices=False)
    whitened: Tensor = basis[:, singular > 1e-6] * len(z) ** 0.5
    return whitened


def _leace(
    second: Float[Tensor, "width width"],
    cell_means: Float[Tensor, "patch width"],
    concept: Float[Tensor, "patch z"],
) -> Eraser:
    """x − W⁺PW(x − μ). Any whitening W gives the same map; this one standardises first."""
    mean = cell_means.mean(0)
    covariance = second - mean.outer(mean)
    varies = covariance.diagonal() > _MIN_VARIANCE * mean.square()
    deviation = covariance.diagonal().sqrt().where(varies, 0)
    scale = deviation.reciprocal().where(varies, 0)
    values, vectors = torch.linalg.eigh(covariance * scale.outer(scale))
    roots, vectors = values[values > _MIN_EIGENVALUE].sqrt(), vectors[:, values > _MIN_EIGENVALUE]
    whiten, unwhiten = (vectors / roots).T * scale, (vectors * roots).T * deviation
    cross = whiten @ (cell_means - mean).T @ concept / len(concept)
    directions, correlations, _ = torch.linalg.svd(cross, full_matrices=False)
    erased = directions[:, correlations > _MIN_CORRELATION].T
    return Eraser(mean.float(), (erased @ whiten).float(), (erased @ unwhiten).float())
