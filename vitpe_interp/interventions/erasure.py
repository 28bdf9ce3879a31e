"""Least-squares erasure of position: LEACE (Belrose et al., 2023)."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self, final

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional as F

from vitpe_interp.config import Size
from vitpe_interp.data.load import load_images
from vitpe_interp.errors import NotApplicableError, require_choice
from vitpe_interp.hooks.intervention import Interventions
from vitpe_interp.hooks.names import Indices
from vitpe_interp.interventions.fitted import Eraser, ErasingEdit, site_points
from vitpe_interp.interventions.identity import ModelIdentity
from vitpe_interp.interventions.subspace import CellStatistics, cell_statistics
from vitpe_interp.model.position.scheme import grid_coordinates
from vitpe_interp.vit import HookedViT


@final
@dataclass(frozen=True, eq=False, kw_only=True)
class ErasePosition(ErasingEdit):
    """The smallest change of the patch tokens after which no linear probe can read the target.

    Chance is promised only for a linear probe of that target at that site, on the grid that it was
    fitted on. The edit itself applies on any grid.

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
        size: Size | None = None,
    ) -> Self:
        """Fit each layer under the erasures before it, in a pass of its own.

        Args:
            model: The model.
            images: Anything that `load_images` takes. Too few for the width are refused.
            site: Any point with a token axis.
            layers: All by default.
            interventions: The condition that it will be added to.
            target: `"coordinates"` is (row, column) as two numbers, which brings `probe_r2` to
                chance. `"row"` and `"column"` are every pattern along that axis, and `"cell"` is
                the whole positional subspace. Only what stands above the sampling noise is erased.
            size: As in `measure`.

        Returns:
            The edit. Its `rank` tells how many dimensions go at each point.

        Raises:
            NotApplicableError: If that takes more than half of the width, or nothing at all.
        """
        require_choice("target", target, ("coordinates", "row", "column", "cell"))
        images = load_images(images)
        edit = cls(site=site, layers=layers, target=target, grid=(0, 0), width=0, fitted={})
        for name in site_points(model, site, layers, interventions):
            before = [interventions, edit] if edit.fitted else interventions
            cells = cell_statistics(model, images, [name], before, size)[name]
            eraser = Eraser(*(part.to(model.device) for part in _leace(cells, target)))
            rank, width = eraser.read.shape
            if 2 * rank > width:
                raise NotApplicableError(
                    f"Erasing the {target} at {name} would remove {rank} of {width} "
                    "dimensions: more than half, and so far more than position. "
                    "Use target='coordinates', which removes two."
                )
            fitted = {**edit.fitted, name: eraser}
            edit = replace(edit, grid=cells.layout.grid, width=width, fitted=fitted)
        if not any(edit.rank.values()):
            raise NotApplicableError(f"{edit!r} finds no linear trace of position to erase.")
        return replace(edit, fitted_to=ModelIdentity.of(model, edit.fitted))

    @property
    def rank(self) -> dict[str, int]:
        """The number of dimensions removed at each point."""
        return {name: len(eraser.read) for name, eraser in self.fitted.items()}


def _target_patterns(target: str, grid: tuple[int, int]) -> Float[Tensor, "patch pattern"]:
    """An orthonormal basis of the centred patterns over the cells that the target tells apart."""
    coordinates = grid_coordinates(grid, torch.device("cpu")).long()
    classes = dict(zip(("row", "column"), coordinates.unbind(-1), strict=True))
    z = (F.one_hot(classes[target]) if target in classes else coordinates).double()
    basis, singular, _ = torch.linalg.svd(z - z.mean(0), full_matrices=False)
    patterns: Tensor = basis[:, singular > 1e-6]
    return patterns


def _leace(cells: CellStatistics, target: str) -> Eraser:
    """x − W⁺PW(x − μ), for the patterns of the target that stand above the noise."""
    means = cells.raw_component
    among = None if target == "cell" else _target_patterns(target, cells.layout.grid).to(means)
    whitening = cells.whitening()
    erased = torch.linalg.qr((cells.patterns(among).T @ means @ whitening.forward).T).Q.T
    parts = (cells.mean, erased @ whitening.forward.T, erased @ whitening.backward)
    return Eraser(*(part.float() for part in parts))
