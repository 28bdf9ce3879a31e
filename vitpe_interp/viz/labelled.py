"""Heat maps with named rows and columns: of a matrix, and of a table's rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from vitpe_interp.viz.arrays import as_array
from vitpe_interp.viz.heatmaps import add_colour_bar, colour_scale
from vitpe_interp.viz.style import AS_TEXT, one_axes, set_title
from vitpe_interp.viz.tables import has, metric_label, require_one_row_each, select, table_of

_MAX_TICKS = 24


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


def table_heatmap(
    rows: pd.DataFrame,
    value: str,
    down: Sequence[str],
    across: str = "layer",
    *,
    label: str,
    diverging: bool,
    ax: Axes | None,
) -> Axes:
    """A cell for each row of a table. Those in `down` keep their order, and `across` is sorted."""
    require_one_row_each(rows, [across, *down])
    order = rows.set_index(list(down)).index.unique()
    grid = rows.pivot(index=list(down), columns=across, values=value).reindex(order)
    return labelled_heatmap(
        grid.to_numpy(dtype=float),
        row_labels=[" ".join(map(str, parts)) for parts in order.to_frame().to_numpy()],
        column_labels=list(grid.columns),
        xlabel=across.capitalize(),
        ylabel=", ".join(down).capitalize(),
        label=label,
        diverging=diverging,
        ax=ax,
    )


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
    rows, label = rows[rows["head"].notna()].sort_values("head"), metric_label(metric)
    signed = bool((rows["value"] < 0).any())
    ax = table_heatmap(rows, "value", ["head"], label=label, diverging=signed, ax=ax)
    if has(rows, "condition"):
        set_title(ax, rows["condition"].iloc[0])
    return ax
