"""The figure of a model's high-norm tokens."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from vitpe_interp.viz.heatmaps import add_colour_bar, label_cells
from vitpe_interp.viz.style import (
    GREY,
    PANEL,
    figure_of,
    line_styles,
    many_axes,
    new_figure,
    set_title,
    tidy,
)


def artifact_panels(
    table: pd.DataFrame,
    held_out: pd.DataFrame | None,
    cells: np.ndarray,
    layer: int | None,
    ratio: float,
    ax: Any,
) -> Figure:
    """Norms and counts by layer, with those of `held_out` if there was an ablation, and a map."""
    ax = new_figure(2.7 * PANEL[0], PANEL[1]).subplots(1, 3) if ax is None else ax
    norms, counts, grid = many_axes(ax, (1, 3))[0]

    ratios = {"largest patch": "largest_ratio", "class token or register": "prefix_ratio"}
    for name, style in line_styles(ratios, in_order=True).items():
        if table[ratios[name]].notna().any():
            norms.plot(table["layer"], table[ratios[name]], label=name, **style._asdict())
    norms.axhline(ratio, color=GREY, linestyle=":", label="threshold")
    norms.set_yscale("log")
    norms.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    norms.yaxis.set_major_formatter("{x:g}")
    norms.minorticks_off()
    tidy(norms, "Layer", "Norm over the median patch's")
    set_title(norms, "In a typical image")

    if held_out is None:
        lines = {"intact": table["per_image"]}
    else:
        lines = {str(name): own["value"] for name, own in held_out.groupby("condition", sort=False)}
    for name, style in line_styles(lines, in_order=True).items():
        counts.plot(table["layer"], lines[name], label=name, **style._asdict())
    tidy(counts, "Layer", "Artifacts per image")
    set_title(counts, "On all images" if held_out is None else "On held-out images")
    for panel in (norms, counts):
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        panel.legend(frameon=False, fontsize="small")

    image = grid.imshow(cells, vmin=0, vmax=cells.max() or 1)
    label_cells(grid)
    set_title(grid, "None found" if layer is None else "Where they are", layer=layer)
    add_colour_bar(image, grid, "Share of images")
    return figure_of(grid)
