"""Naming the shape of a map over the grid."""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional as F

SHAPES = ("cell", "periodic", "row", "column", "border")  # the first that fits is the map's kind
KINDS = (*SHAPES, "other", "none")

_FITS = 0.6  # of the map's variance, beyond what a shape of as many free values gets by chance
_SPOT_FROM = 8  # on a grid with this side or more, a cell may spill over to its eight neighbours
_FREQUENCIES_A_CYCLE = 3  # so that a wave need not fit the grid a whole number of times
_VALUES_AT_ONCE = 2**18

_Maps = Float[Tensor, "unit rows columns"]
_PerUnit = Float[Tensor, " unit"]


class Shapes(NamedTuple):
    """Each map's kind, and the row and column where it stands out, or -1 if that kind has none."""

    kind: np.ndarray
    row: np.ndarray
    column: np.ndarray


def classify(maps: _Maps) -> Shapes:
    """The first of `SHAPES` that fits each map, or `"other"`."""
    n_at_once = max(1, _VALUES_AT_ONCE // (maps.shape[1] * maps.shape[2]))
    parts = [_classify(part) for part in maps.split(n_at_once)]
    return Shapes(*map(np.concatenate, zip(*parts, strict=True)))


def _classify(maps: _Maps) -> Shapes:
    (rows, columns), n_cells = maps.shape[1:], maps.shape[1] * maps.shape[2]
    maps = F.normalize((maps - maps.mean((1, 2), keepdim=True)).flatten(1)).view_as(maps)
    row_means, column_means = maps.mean(2), maps.mean(1)
    row, column = torch.unravel_index(maps.flatten(1).abs().argmax(1), (rows, columns))
    reach = int(min(rows, columns) >= _SPOT_FROM)
    y, x = torch.arange(rows)[:, None], torch.arange(columns)
    spot = ((y - row[:, None, None]).abs() <= reach) & ((x - column[:, None, None]).abs() <= reach)
    ring = (y == 0) | (y == rows - 1) | (x == 0) | (x == columns - 1)
    explained = {  # each shape's share of the variance, and its number of free values
        "cell": (_share_within(maps, spot), (2 * reach + 1) ** 2),
        "periodic": (_share_of_best_wave(maps), 2),
        "row": (columns * row_means.square().sum(1), rows - 1),
        "column": (rows * column_means.square().sum(1), columns - 1),
        "border": (_share_within(maps, ring[None]), int(ring.sum())),
    }
    fits = []
    for share, n_free in map(explained.__getitem__, SHAPES):
        chance = n_free / (n_cells - 1)
        fits.append((share.numpy() >= chance + _FITS * (1 - chance)) & (chance < 1))
    kind = np.select(fits, SHAPES, "other")
    best_row, best_column = (means.abs().argmax(1).numpy() for means in (row_means, column_means))
    return Shapes(
        kind,
        np.select([kind == "cell", kind == "row"], [row.numpy(), best_row], -1),
        np.select([kind == "cell", kind == "column"], [column.numpy(), best_column], -1),
    )


def _share_within(maps: _Maps, inside: Tensor) -> _PerUnit:
    """What is explained by any values `inside` and one value elsewhere."""
    outside = maps * ~inside
    n_outside = (~inside).sum((1, 2)).clamp_min(1)
    return 1 - outside.square().sum((1, 2)) + outside.sum((1, 2)).square() / n_outside


def _share_of_best_wave(maps: _Maps) -> _PerUnit:
    """What is explained by the best plane wave that repeats at least twice across the grid."""
    grid = maps.shape[1:]
    padded = [_FREQUENCIES_A_CYCLE * side for side in grid]
    down, across = torch.fft.fftfreq(padded[0]), torch.fft.rfftfreq(padded[1])
    cycles = torch.maximum(grid[0] * down.abs()[:, None], grid[1] * across)
    # A wave's power is split between two frequencies, except where those two look alike on the
    # grid, as they do for stripes one cell wide.
    alike = [
        torch.exp(4j * torch.pi * frequencies[:, None] * torch.arange(side)).mean(1).abs()
        for frequencies, side in zip((down, across), grid, strict=True)
    ]
    weight = 2 / (1 + alike[0][:, None] * alike[1]) / grid.numel() * (cycles > 1.99)
    spectrum = torch.fft.rfft2(maps, padded)
    power: Tensor = spectrum.real.square() + spectrum.imag.square()
    return (power * weight).amax((1, 2))
