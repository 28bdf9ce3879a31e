"""What hooks may know about the pass that they fire in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from numpy import ndarray
from torch import Tensor

from vitpe_interp.hooks.draws import Draws, content_ids

ImageIds = Tensor | ndarray | Sequence[int]


class Recording(NamedTuple):
    """Activations of the same images under another condition, with that run's `origins`."""

    tensors: Mapping[str, Tensor]
    grid: tuple[int, int]
    origins: Tensor


@dataclass(eq=False)
class Run:
    """One forward pass, as `hook.run`.

    Attributes:
        given: The caller's tensor, before any edit.
        n_prefix: How many tokens come before the patches.
        grid: (rows, columns) of patches. An edit at `hook_input` may change it.
        image_ids: What the caller named each row; see `draws`.
        step: The training step; see `draws`.
        sources: What other conditions recorded of the same images; see `source`.
        positions: The (row, column) that each patch is told, once `hook_positions` has fired.
        permutation: The cell that each slot's content came from, once it has been permuted.
    """

    given: Tensor = field(repr=False)
    n_prefix: int
    grid: tuple[int, int]
    image_ids: ImageIds | None = None
    step: int | Int[Tensor, ""] = 0
    sources: Mapping[str, Recording] = field(default_factory=dict, repr=False)
    positions: Float[Tensor, "_ patch 2"] | None = field(default=None, repr=False)
    permutation: Int[Tensor, "batch patch"] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.image_ids is not None:
            ids = self.image_ids = torch.as_tensor(self.image_ids, device=self.given.device)
            if ids.shape != (len(self.given),) or ids.is_floating_point():
                raise ValueError(
                    f"image_ids needs one integer for each of the {len(self.given)} images; "
                    f"got {ids.dtype} of shape {tuple(ids.shape)}."
                )

    @cached_property
    def draws(self) -> Draws:
        """Random numbers for each image of this pass."""
        ids = content_ids(self.given) if self.image_ids is None else self.image_ids
        return Draws(torch.as_tensor(ids).long(), self.step)

    @property
    def origins(self) -> Int[Tensor, "batch patch"]:
        """`permutation`, or the identity where there is none."""
        if self.permutation is not None:
            return self.permutation
        cells = torch.arange(self.grid[0] * self.grid[1], device=self.given.device)
        return cells.expand(len(self.given), -1)

    def source(self, condition: str) -> Recording:
        """What `condition` recorded, once it is known to line up with this pass token by token."""
        if condition not in self.sources:
            raise ValueError(
                f"The source {condition!r} names a condition, which only vi.measure has. "
                "In a direct call, pass a cache."
            )
        if (grid := self.sources[condition].grid) != self.grid:
            raise ValueError(
                f"The grid is {grid} under {condition!r} and {self.grid} here, so their tokens do "
                "not correspond."
            )
        return self.sources[condition]
