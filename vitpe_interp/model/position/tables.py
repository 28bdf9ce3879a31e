"""Learned tables: their first values, and their values on other grids."""

import einops
import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from vitpe_interp.precision import widened


def new_table(*shape: int, std: float) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * std)


def resize(
    table: Float[Tensor, "_rows _columns width"],
    grid: tuple[int, int],
    mode: str = "bicubic",
    antialias: bool = False,
    align_corners: bool = False,
) -> Float[Tensor, "rows columns width"]:
    """`table` interpolated to `grid`, in fp32 or better."""
    if table.shape[:2] == grid:
        return table
    wide = widened(table)
    image = einops.rearrange(wide, "rows columns width -> 1 width rows columns")
    image = F.interpolate(
        image, size=grid, mode=mode, antialias=antialias, align_corners=align_corners
    )
    return einops.rearrange(image, "1 width rows columns -> rows columns width").to(table.dtype)
