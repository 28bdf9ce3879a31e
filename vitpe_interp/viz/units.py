"""Figures of neurons and features."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from vitpe_interp.viz.heatmaps import colour_scale
from vitpe_interp.viz.style import figure_of, many_axes, new_figure

_MAX_UNITS = 64
_IN_A_LINE = 8
_SIDE = 1.35  # inches


def kind_labels(rows: pd.DataFrame) -> list[str]:
    """Such as "row 3", "cell (0, 5)" and "border", for rows of a table of units."""
    forms = {"row": "row {0}", "column": "column {1}", "cell": "cell ({0}, {1})"}
    places = zip(rows["kind"], rows["row"], rows["column"], strict=True)
    return [forms.get(kind, kind).format(row, column) for kind, row, column in places]


def unit_maps(rows: pd.DataFrame, maps: Mapping[str, np.ndarray], noun: str, ax: Any) -> Figure:
    """A column for each unit, whose (unit, rows, columns) `maps` share one colour scale."""
    if len(rows) > _MAX_UNITS:
        raise ValueError(
            f"A figure holds at most {_MAX_UNITS} units, and {len(rows):,} are chosen. Choose "
            "fewer rows of the table, or browse them with show()."
        )
    if ax is None:
        ax = _new_axes(len(rows), maps)
    axes = many_axes(ax, (len(maps), len(rows)))
    names = zip(rows["layer"], rows["unit"], kind_labels(rows), strict=True)
    for index, (layer, unit, kind) in enumerate(names):
        panels = axes[:, index]
        scale = colour_scale(*(values[index] for values in maps.values()))
        for panel, (condition, values) in zip(panels, maps.items(), strict=True):
            image = panel.imshow(values[index], **scale)
            panel.set(xticks=[], yticks=[], ylabel="" if index % _IN_A_LINE else condition)
        place = "" if pd.isna(layer) else f"layer {layer}, "
        panels[0].set_title(f"{place}{noun} {unit}\n{kind}", fontsize="x-small")
        ends = [scale["vmin"], scale["vmax"]]
        below = panels[-1].inset_axes((0, -0.1, 1, 0.06))
        bar = figure_of(panels[0]).colorbar(image, cax=below, orientation="horizontal")
        bar.set_ticks(ends, labels=[f"{end:.3g}" for end in ends], fontsize="x-small")
        bar.outline.set_visible(False)
        for label, side in zip(below.get_xticklabels(), ("left", "right"), strict=True):
            label.set(horizontalalignment=side)
    return figure_of(axes[0, 0])


def _new_axes(n_units: int, maps: Mapping[str, np.ndarray]) -> np.ndarray:
    """Shape (condition, unit), wrapped into lines."""
    rows, columns = next(iter(maps.values())).shape[1:]
    n_lines, in_line = -(-n_units // _IN_A_LINE), min(n_units, _IN_A_LINE)
    height = len(maps) * _SIDE * np.clip(rows / columns, 0.3, 2) + 0.6
    figure = new_figure(_SIDE * in_line + 0.3, height * n_lines)
    cells = figure.add_gridspec(len(maps) * n_lines, in_line)
    return np.array(
        [
            [
                figure.add_subplot(cells[u // in_line * len(maps) + c, u % in_line])
                for u in range(n_units)
            ]
            for c in range(len(maps))
        ]
    )
