"""Shuffling patch content while position stays with the slot."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, final

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vitpe_interp.config import Size, height_width
from vitpe_interp.errors import NotApplicableError, require_choice
from vitpe_interp.hooks.intervention import Edits, Intervention
from vitpe_interp.hooks.point import Hook
from vitpe_interp.hooks.run import Run
from vitpe_interp.hooks.value import freeze
from vitpe_interp.model.position.scheme import grid_coordinates
from vitpe_interp.vit import HookedViT

_Patches = Float[Tensor, "batch patch width"]


def patch_indices(given: Any, run: Run, what: str) -> Int[Tensor, "batch patch"]:
    """A patch's index for each slot: one list for all images, or one for each."""
    index, n_patches = torch.atleast_2d(torch.as_tensor(given)), run.layout.n_patches
    if index.is_floating_point() or index.shape[1:] != (n_patches,):
        raise ValueError(
            f"{what} needs integers of shape ({n_patches},) or (images, {n_patches}) on this grid, "
            f"not {index.dtype} of shape {tuple(torch.as_tensor(given).shape)}."
        )
    if index.min() < 0 or index.max() >= n_patches:
        raise ValueError(f"{what} must count patches from 0 to {n_patches - 1}.")
    return run.per_image(index, what).to(run.given.device).long().expand(len(run.given), -1)


def take(patches: _Patches, index: Int[Tensor, "batch patch"]) -> _Patches:
    """Slot i of each image gets the patch `index[i]`."""
    return patches.gather(1, index[..., None].expand_as(patches))


@final
@dataclass(frozen=True)
class PermuteTokens(Intervention):
    """Shuffle patch content after the projection, with a different draw for each image.

    The position signal stays with the slot, so what structure remains comes from it.
    `cache.permutation` gives each slot's origin.

    Args:
        seed: With the image's id and the training step, it fixes the draw.
        within: Keep each patch in its `"rows"`, its `"columns"`, or its window of this size.
            Windows start at the top left, and those at the edges may be smaller.
        fraction: Shuffle only this share of the patches, chosen at random, among themselves.
        permutation: No draw: slot i gets patch `permutation[i]`. One list, or one for each image.
    """

    seed: int = 0
    _: KW_ONLY
    within: Literal["rows", "columns"] | str | Size | None = None
    fraction: float = 1.0
    permutation: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.fraction <= 1:
            raise ValueError(f"fraction must lie in [0, 1], not {self.fraction}.")
        if isinstance(self.within, str):
            require_choice("value of within", self.within, ("rows", "columns"))
        elif self.within is not None:
            height_width(self.within)
        if self.permutation is not None:
            if self.within is not None or self.fraction != 1:
                raise ValueError("A given permutation cannot be combined with within or fraction.")
            given = torch.as_tensor(self.permutation).cpu()
            if given.ndim == 0 or (given.sort().values != torch.arange(given.shape[-1])).any():
                raise ValueError("permutation must hold each patch's index, from 0, exactly once.")
            object.__setattr__(self, "permutation", freeze(given.tolist()))

    def resolve(self, model: HookedViT) -> Edits:
        return [("hook_patch_embed", self._permute)]

    def _permute(self, content: _Patches, hook: Hook) -> _Patches:
        run = hook.run
        if self.permutation is None:
            order = self._draw(run)
        else:
            order = patch_indices(self.permutation, run, "permutation")
        run.permutation = run.origins.gather(1, order)
        return take(content, order)

    def _draw(self, run: Run) -> Int[Tensor, "batch patch"]:
        """Sorting by (group, random key) shuffles every group at once."""
        (height, width), columns = self._window(run), run.grid[1]
        row, column = grid_coordinates(run.grid, run.given.device).long().unbind(-1)
        group = (row // height * columns + column // width).expand(len(run.given), -1)
        n_patches = group.shape[1]
        n_chosen = round(self.fraction * n_patches)
        if self.fraction and (n_chosen < 2 or height * width == 1):
            raise NotApplicableError(f"{self!r} can move no patch of a grid of {run.grid}.")
        if self.fraction < 1:
            rank = run.draws.integers(self.seed, "choose tokens", n_patches).argsort().argsort()
            group = torch.where(rank < n_chosen, group, n_patches + rank)
        keys = (group << 40) + run.draws.integers(self.seed, "permute tokens", n_patches)
        return torch.empty_like(keys).scatter_(1, group.argsort(stable=True), keys.argsort())

    def _window(self, run: Run) -> tuple[int, int]:
        rows, columns = run.grid
        if self.within is None:
            return rows, columns
        if isinstance(self.within, str):
            return (1, columns) if self.within == "rows" else (rows, 1)
        return height_width(self.within)
