"""Parts of the patch grid, rolls of it, and masks that select part of an activation."""

from dataclasses import dataclass
from typing import Any, Literal, final

import torch
from jaxtyping import Bool, Float, Int
from numpy import ndarray
from torch import Tensor

from vitpe_interp.errors import require_choice
from vitpe_interp.hooks.names import Indices, indices
from vitpe_interp.hooks.point import TOKEN_AXES, Hook
from vitpe_interp.hooks.value import Value
from vitpe_interp.token_layout import TokenLayout


@final
@dataclass(frozen=True)
class Region(Value):
    """The cells in these rows and columns. Each is an index, a list, a range, a slice, or all.

    Args:
        rows: Counted from the top; negative ones from the bottom.
        columns: Counted from the left.

    Example:
        ```python
        vi.Region(rows=range(7))           # the top half of a 14×14 grid
        vi.Region(rows=0, columns=-1)      # the top right patch
        ```
    """

    rows: Indices | slice = None
    columns: Indices | slice = None

    def mask(self, grid: tuple[int, int]) -> Bool[Tensor, "rows columns"]:
        """Which cells of `grid` it holds."""
        rows, columns = (
            index_mask(kind, range(side)[chosen] if isinstance(chosen, slice) else chosen, side)
            for kind, chosen, side in (
                ("row", self.rows, grid[0]),
                ("column", self.columns, grid[1]),
            )
        )
        return rows[:, None] & columns


# A Region, a boolean mask of the grid or one for each image, or the name of a kind of token.
Where = (
    Region
    | Tensor
    | ndarray
    | Literal["class", "registers", "prefix", "patches"]
    | tuple[Any, ...]
    | list[Any]
)


def index_mask(kind: str, chosen: Indices, count: int) -> Bool[Tensor, " count"]:
    """Which of `count` heads, rows or the like are chosen."""
    mask = torch.zeros(count, dtype=torch.bool)
    mask[indices(kind, chosen, count)] = True
    return mask


def cell_mask(region: Where, grid: tuple[int, int]) -> Bool[Tensor, "*image rows columns"]:
    """Which cells of `grid` are in `region`, for all images or for each."""
    if isinstance(region, Region):
        return region.mask(grid)
    if isinstance(region, str):
        require_choice("region", region, ("class", "registers", "prefix", "patches"))
        return torch.full(grid, region == "patches")
    mask = torch.as_tensor(region, device="cpu")
    if mask.dtype != torch.bool or mask.shape[-2:] != grid or mask.ndim > 3:
        raise ValueError(
            f"A region is a vi.Region or a boolean mask of the {grid[0]}×{grid[1]} grid, or one "
            f"for each image, not {mask.dtype} of shape {tuple(mask.shape)}."
        )
    return mask


def _prefix_mask(region: Where, layout: TokenLayout) -> Bool[Tensor, " prefix"]:
    places = {
        "prefix": slice(None),
        "class": slice(int(layout.class_token)),
        "registers": layout.registers,
    }
    mask = torch.zeros(layout.n_prefix, dtype=torch.bool)
    if isinstance(region, str) and region in places:
        mask[places[region]] = True
    return mask


def rolled(
    x: Float[Tensor, "batch _ _ ..."], offsets: Int[Tensor, "batch 2"], axes: tuple[int, int]
) -> Float[Tensor, "batch _ _ ..."]:
    """Each image moved by its own offsets along two of its axes. What leaves comes in opposite."""
    pairs = zip(x, offsets.tolist(), strict=True)
    return torch.stack([image.roll(offset, axes) for image, offset in pairs])


def along(axis: int, values: Tensor, like: Tensor) -> Tensor:
    """`values`, laid along the axes of `like` from `axis` on, to broadcast against it."""
    trailing = like.ndim - axis - values.ndim
    return values.to(like.device).view(*values.shape, *[1] * trailing)


def selection(
    x: Tensor, hook: Hook, heads: Indices, region: Where | None, units: Indices = None
) -> Bool[Tensor, "..."]:
    """The entries of `x` in these heads, region and units. In a pattern, a region is of queries."""
    mask = x.new_ones((), dtype=torch.bool)
    if units is not None:
        mask = index_mask("unit", units, hook.n_units).to(x.device)
    if heads is not None:
        if (axis := hook.axis("head")) is None:
            raise ValueError(f"{hook.name} has no heads: its axes are {hook.axes}.")
        mask = mask & along(axis, index_mask("head", heads, x.shape[axis]), x)
    if region is None:
        return mask
    if (axis := hook.axis(*TOKEN_AXES, "height")) is None:
        raise ValueError(f"{hook.name} has no tokens, so no region: its axes are {hook.axes}.")
    run = hook.run
    cells, prefix = cell_mask(region, run.grid), _prefix_mask(region, run.layout)
    if not (cells.any() or (prefix.any() and hook.axes[axis] in ("token", "query"))):
        raise ValueError(f"The region holds no token of {hook.name}.")
    cells = run.per_image(cells.reshape(-1, *run.grid), "The region's mask")
    if hook.axes[axis] == "height":
        patch = x.shape[axis] // run.grid[0]
        chosen = cells.repeat_interleave(patch, 1).repeat_interleave(patch, 2)
    else:
        tokens = torch.cat([prefix.expand(len(cells), -1), cells.flatten(1)], 1)
        chosen = tokens[:, -x.shape[axis] :]
    return mask & along(0, chosen.unflatten(0, (-1, *[1] * (axis - 1))), x)
