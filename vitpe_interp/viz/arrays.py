"""Finding the array that one figure draws, in a result or as the caller gave it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from vitpe_interp.viz.heatmaps import as_array
from vitpe_interp.viz.style import AS_TEXT


def array_of(source: Any, name: str, axes: Sequence[str], **where: Any) -> np.ndarray:
    """`source.array(name, **where)` for a result. Anything else is taken for the array itself."""
    if hasattr(source, "arrays"):
        return as_array(source.array(name, **where), *axes)
    if given := [part for part, value in where.items() if value is not None]:
        raise ValueError(f"{given[0]} chooses among the arrays of a Result, and this is not one.")
    return as_array(source, *axes)


def spread(values: Sequence[Any], n: int) -> list[Any]:
    """At most `n` of `values`, evenly spaced from the first to the last."""
    places = np.linspace(0, len(values) - 1, min(n, len(values))).round().astype(int)
    return [values[place] for place in places]


def title_with(ax: Axes, condition: str | None, layer: int | None) -> None:
    """Say above a panel which array it shows."""
    parts = [condition, None if layer is None else f"layer {layer}"]
    ax.set_title(", ".join(filter(None, parts)), fontsize="medium", **AS_TEXT)
