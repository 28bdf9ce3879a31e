"""Giving patches other positions while their content stays."""

from dataclasses import dataclass
from typing import Any, Literal, final

import torch
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.errors import NotApplicableError, require_choice
from vitpe_interp.hooks.intervention import Edits, Intervention
from vitpe_interp.hooks.point import Hook
from vitpe_interp.hooks.run import Run
from vitpe_interp.hooks.value import freeze
from vitpe_interp.interventions.tokens import patch_indices, take
from vitpe_interp.region import cell_mask
from vitpe_interp.vit import HookedViT

_Coordinates = Float[Tensor, "batch patch 2"]


@final
@dataclass(frozen=True, kw_only=True)
class MovePositions(Intervention):
    """Change the (row, column) at which the model takes each patch to be.

    Give one move; `+` chains several.

    Args:
        shift: Add (rows, columns).
        flip: Mirror the columns (`"horizontal"`) or the rows (`"vertical"`).
        transpose: Exchange row and column.
        swap: Two regions of one size, whose patches exchange positions in raster order.
        to: Any map. A function from (batch, patch, 2) positions to new ones; or indices, where
            patch i gets the position of patch `to[i]`, as one list or one for each image.
        wrap: Wrap positions round the grid. Otherwise one that leaves a learned table is an error.

    Example:
        ```python
        vi.MovePositions(shift=(0, 3), wrap=True)
        vi.MovePositions(swap=(vi.Region(rows=0), vi.Region(rows=-1)))
        vi.MovePositions(to=lambda positions: positions // 2)
        ```
    """

    shift: tuple[float, float] | list[float] | None = None
    flip: Literal["horizontal", "vertical"] | str | None = None
    transpose: bool = False
    swap: tuple[Any, ...] | list[Any] | None = None
    to: Any = None
    wrap: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        moves = (self.shift, self.flip, self.transpose or None, self.swap, self.to)
        if sum(move is not None for move in moves) != 1:
            raise ValueError("Give exactly one of shift, flip, transpose, swap and to.")
        if self.flip is not None:
            require_choice("flip", self.flip, ("horizontal", "vertical"))
        for name, pair in (("shift", self.shift), ("swap", self.swap)):
            if pair is not None and not (isinstance(pair, tuple) and len(pair) == 2):
                raise ValueError(f"{name} takes a pair, not {pair!r}.")
        if hasattr(self.to, "tolist"):
            object.__setattr__(self, "to", freeze(self.to.tolist()))

    def resolve(self, model: HookedViT) -> Edits:
        if unmovable := [n for n, s in model.position.schemes.items() if not s.reads_positions]:
            raise NotApplicableError(
                f"{self!r} cannot act on {unmovable[0]}, which takes position from the layout of "
                "the patches and reads no coordinates. PermuteTokens changes that layout."
            )
        if not model.cfg.schemes:
            raise NotApplicableError(f"{self!r} cannot act: the model has no position encoding.")
        return [("hook_positions", self._move)]

    def _move(self, positions: _Coordinates, hook: Hook) -> Any:
        moved = self._moved(positions, hook.run)
        return moved % positions.new_tensor(hook.run.grid) if self.wrap else moved

    def _moved(self, positions: _Coordinates, run: Run) -> Any:
        if self.shift is not None:
            return positions + positions.new_tensor(self.shift)
        if self.flip is not None:
            axis = 1 if self.flip == "horizontal" else 0
            positions[..., axis] = run.grid[axis] - 1 - positions[..., axis]
            return positions
        if self.transpose:
            if self.wrap and run.grid[0] != run.grid[1]:
                raise ValueError(f"Wrapping a transposed grid of {run.grid} would merge positions.")
            return positions.flip(-1)
        if self.swap is not None:
            first, second = (cell_mask(region, run.grid) for region in self.swap)
            if first.ndim > 2 or second.ndim > 2:
                raise ValueError("swap takes one pair of regions for all images. Use to= for more.")
            first, second = first.flatten(), second.flatten()
            if first.sum() != second.sum() or (first & second).any() or not first.any():
                raise ValueError(
                    "swap needs two regions of one size that do not overlap. These have "
                    f"{first.sum()} and {second.sum()} cells, and share {(first & second).sum()}."
                )
            index = torch.arange(len(first))
            index[first], index[second] = index[second], index[first]
            return positions[:, index]
        if callable(self.to):
            return self.to(positions)
        return take(positions, patch_indices(self.to, run, "to"))
