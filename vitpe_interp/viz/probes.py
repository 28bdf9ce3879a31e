"""Where a position probe errs, and which way."""

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from vitpe_interp.errors import require_choice
from vitpe_interp.viz.arrays import array_of
from vitpe_interp.viz.heatmaps import add_colour_bar, colour_scale, label_cells
from vitpe_interp.viz.style import GREY, add_legend, line_styles, one_axes, set_title, tidy
from vitpe_interp.viz.tables import names_in

_GRID_AXES = ("row", "column")
_MAX_TICKS = 8


def probe_map(
    result: Any,
    condition: str | None = None,
    layer: int | None = None,
    *,
    site: str | None = None,
    variant: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A probe's mean error in each cell of the grid, on a scale that starts at zero.

    Args:
        result: A `Result` that holds `PositionProbe`, or an array of (rows, columns).
        condition: As in `Result.array`, like `layer`, `site` and `variant`.
        ax: Where to draw. By default, a new figure.
    """
    where = {"condition": condition, "layer": layer, "site": site, "variant": variant}
    errors = array_of(result, "probe_error_map", ("rows", "columns"), **where)
    ax = one_axes(ax)
    # The scale spans one cell or more, so that a near-perfect probe does not look uneven.
    image = ax.imshow(errors, **colour_scale(errors, np.array([0.0, 1.0])))
    label_cells(ax)
    set_title(ax, condition, layer=layer)
    add_colour_bar(image, ax, "Probe error (cells)")
    return ax


def probe_predictions(
    result: Any,
    condition: str | None = None,
    layer: int | None = None,
    *,
    axis: str | None = None,
    site: str | None = None,
    variant: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Predicted against true position, as in NoPos: the mean, a band and one image's points.

    The band holds 95% of the predictions. It is their spread, not the mean's interval.

    Args:
        result: A `Result` that holds `PositionProbe`.
        condition: As in `Result.array`, like `layer`, `site` and `variant`.
        axis: `"row"` or `"column"`. By default the first that the probe predicts.
        ax: Where to draw. By default, a new figure.
    """
    if not hasattr(result, "arrays"):
        raise TypeError(f"Expected a Result, got {type(result).__name__}.")
    where = {"condition": condition, "layer": layer, "site": site, "variant": variant}
    bands = array_of(result, "probe_predicted", ("axis", "index", "3"), **where)
    example = array_of(result, "probe_example", ("patch", "2", "axis"), **where)
    probed = [name for name, band in zip(_GRID_AXES, bands, strict=True) if np.isfinite(band).any()]
    axis = probed[0] if axis is None else axis
    require_choice("probed axis", axis, probed)
    band, points = bands[_GRID_AXES.index(axis)], example[..., _GRID_AXES.index(axis)]
    true = np.flatnonzero(np.isfinite(band[:, 0]))
    mean, low, high = band[true].T

    names = names_in(result.table, "condition")
    colour = line_styles(names)[condition or names[0]].color
    ax = one_axes(ax)
    entries: dict[str, Artist] = {
        "mean": ax.plot(true, mean, color=colour)[0],
        "95%": ax.fill_between(true, low, high, color=colour, alpha=0.18, linewidth=0),
        "one image": ax.scatter(points[:, 0], points[:, 1], s=9, c="black", alpha=0.3, lw=0),
        "exact": ax.plot(true, true, color=GREY, linestyle=":")[0],
    }
    tidy(ax, f"True {axis}", f"Predicted {axis}")
    set_title(ax, condition, layer=layer)
    # A poor probe's band fills the axes, so the legend gets a strip of its own above them.
    ax.set_ylim(*np.multiply((-0.05, 1.2), max(1, true[-1])))
    ticks = true[:: -(-len(true) // _MAX_TICKS)]
    ax.set(xticks=ticks, yticks=ticks)
    strip = {"ncols": 4, "columnspacing": 1, "handlelength": 1.4, "handletextpad": 0.4}
    add_legend(ax, entries, loc="upper center", borderaxespad=0, **strip)
    return ax
