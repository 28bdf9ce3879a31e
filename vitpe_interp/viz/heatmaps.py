"""Matrices as colour: the parts that every heat map shares, and the grid of heads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from vitpe_interp.viz.style import AS_TEXT, figure_of, many_axes, one_axes
from vitpe_interp.viz.tables import has, metric_label, require_one_row_each, select, table_of

_MAX_TICKS = 24
_MAX_COLUMNS = 6
_ROUNDING = 1e-9


def as_array(values: Any, *axes: str) -> np.ndarray:
    """An array, or a tensor from any device, as floats with one dimension for each of `axes`."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().double().numpy()
    array = np.asarray(values, dtype=float)
    if array.ndim != len(axes) or not array.size:
        raise ValueError(f"Expected an array of ({', '.join(axes)}), got shape {array.shape}.")
    return array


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
        panel.set_title(title, fontsize="medium", **AS_TEXT)
    add_colour_bar(image, axes, label)
    return figure_of(axes[0, 0])


def labelled_heatmap(
    values: Any,
    *,
    row_labels: Sequence[object],
    column_labels: Sequence[object],
    xlabel: str,
    ylabel: str,
    label: str,
    diverging: bool,
    ax: Axes | None = None,
) -> Axes:
    """A matrix with named rows and columns, and a colour bar. Missing values are grey.

    Args:
        values: (row, column).
        row_labels: One for each row, from the top.
        column_labels: One for each column.
        xlabel: What the columns are.
        ylabel: What the rows are.
        label: What the colour is.
        diverging: Centre the scale on zero, for values whose sign matters.
        ax: Where to draw. By default, a new figure.
    """
    values = as_array(values, "row", "column")
    if values.shape != (len(row_labels), len(column_labels)):
        raise ValueError(
            f"Got {len(row_labels)} row and {len(column_labels)} column labels for a "
            f"{values.shape[0]}×{values.shape[1]} matrix."
        )
    height, width = np.clip(0.28 * np.array(values.shape), 2.2, 6.5)
    ax = one_axes(ax, (width + 2, height + 0.9))
    image = ax.imshow(values, aspect="auto", **colour_scale(values, diverging=diverging))
    for axis, labels in ((ax.xaxis, column_labels), (ax.yaxis, row_labels)):
        # A number that is left out can be counted to, and a name cannot.
        counted = all(str(each).replace(" ", "").isdigit() for each in labels)
        places = range(0, len(labels), -(-len(labels) // _MAX_TICKS) if counted else 1)
        texts = [str(labels[place]) for place in places]
        is_long = axis is ax.xaxis and max(map(len, texts)) > 3
        slant: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
        axis.set_ticks(places, texts, fontsize="small", **(slant if is_long else {}), **AS_TEXT)
    ax.set_xlabel(xlabel, **AS_TEXT)
    ax.set_ylabel(ylabel, **AS_TEXT)
    add_colour_bar(image, ax, label)
    return ax


def head_grid(
    table: Any,
    metric: str,
    condition: str | None = None,
    *,
    variant: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A metric of heads under one condition, with layers across and heads down.

    Example:
        ```python
        vi.plot.head_grid(result, "positional_score", "permuted")
        ```
    """
    rows = select(table_of(table), metric, condition=condition, variant=variant)
    if not has(rows, "head"):
        raise ValueError(f"{metric!r} has no heads. Draw it with curves() or intervals().")
    rows = rows[rows["head"].notna()]
    require_one_row_each(rows, ["layer", "head"])
    grid = rows.pivot(index="head", columns="layer", values="value")
    ax = labelled_heatmap(
        grid.to_numpy(dtype=float),
        row_labels=list(grid.index),
        column_labels=list(grid.columns),
        xlabel="Layer",
        ylabel="Head",
        label=metric_label(metric),
        diverging=bool((rows["value"] < 0).any()),
        ax=ax,
    )
    if has(rows, "condition"):
        ax.set_title(rows["condition"].iloc[0], fontsize="medium", **AS_TEXT)
    return ax
