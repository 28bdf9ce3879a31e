"""Matrices as colour: the parts that every heat map shares."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from vitpe_interp.viz.style import AS_TEXT, figure_of, many_axes, set_title

_MAX_COLUMNS = 6
_ROUNDING = 1e-9


def colour_scale(*arrays: np.ndarray, diverging: bool = False) -> dict[str, Any]:
    """`imshow`'s keywords for one scale that spans all `arrays`. Missing values are grey."""
    finite = np.concatenate([array[np.isfinite(array)] for array in arrays])
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 1.0)
    if diverging:
        high = max(-low, high) or 1.0
        low = -high
    elif low == high:
        low, high = low - 0.5, high + 0.5
    colours = colormaps["RdBu_r" if diverging else "viridis"].with_extremes(bad="#c8c8c8")
    return {"cmap": colours, "vmin": low, "vmax": high, "interpolation": "auto"}


def add_colour_bar(image: AxesImage, axes: Any, label: str) -> None:
    """One bar beside an axes, or an array of them."""
    listed = list(np.ravel(axes))
    bar = listed[0].figure.colorbar(
        image, ax=listed, shrink=0.9, pad=0.02, aspect=20 * len(np.atleast_2d(axes)) ** 0.5
    )
    bar.set_label(label, **AS_TEXT)
    bar.outline.set_visible(False)


def label_cells(ax: Axes, xlabel: str = "Column", ylabel: str = "Row") -> None:
    """Name the axes of an image, and put ticks on whole cells only."""
    ax.set_xlabel(xlabel, **AS_TEXT)
    ax.set_ylabel(ylabel, **AS_TEXT)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))


def outline_cell(ax: Axes, row: int, column: int, colour: str) -> None:
    """Mark one cell of an image."""
    ax.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, fill=False, color=colour, lw=2))


def centred_extent(values: np.ndarray) -> tuple[float, float, float, float]:
    """The `extent` that puts zero at the middle cell, or the later of the middle two."""
    rows, columns = values.shape[-2:]
    top, left = -(rows // 2) - 0.5, -(columns // 2) - 0.5
    return left, left + columns, top + rows, top


def small_maps_shape(n: int) -> tuple[int, int]:
    """(rows, columns) for `n` small maps, with no panel left empty."""
    columns = max(c for c in range(1, _MAX_COLUMNS + 1) if n % c == 0)
    return (1, n) if columns == 1 else (n // columns, columns)


def small_maps(
    maps: np.ndarray,
    titles: Sequence[str],
    *,
    xlabel: str,
    ylabel: str,
    label: str,
    centred: bool = False,
    ax: Any = None,
) -> Figure:
    """Several maps on one colour scale, which diverges from zero if they have both signs."""
    axes = many_axes(ax, small_maps_shape(len(maps)))
    axes = axes.reshape(np.shape(ax)) if np.ndim(ax) == 2 else axes
    scale = colour_scale(maps, diverging=bool((maps < 0).any() and (maps > _ROUNDING).any()))
    for ((row, column), panel), values, title in zip(
        np.ndenumerate(axes), maps, titles, strict=True
    ):
        image = panel.imshow(values, extent=centred_extent(values) if centred else None, **scale)
        label_cells(panel, xlabel if row == len(axes) - 1 else "", "" if column else ylabel)
        panel.tick_params(labelsize="small")
        set_title(panel, title)
    add_colour_bar(image, axes, label)
    return figure_of(axes[0, 0])
