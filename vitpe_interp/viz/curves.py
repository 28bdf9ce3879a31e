"""Charts of a table's values with their intervals: across depth, and side by side."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from vitpe_interp.viz.style import (
    AS_TEXT,
    GREY,
    PANEL,
    LineStyle,
    add_legend,
    line_styles,
    one_axes,
    tidy,
)
from vitpe_interp.viz.tables import (
    DEPTH,
    compares_models,
    has,
    metric_label,
    name_of,
    names_in,
    require_one_row_each,
    select,
    table_of,
)

_LONG_NAME = 26  # letters; a model's hub id is often longer
_LEGEND_LINE = 0.2  # inches
_CHANCE: dict[str, Any] = {"color": GREY, "linestyle": ":", "linewidth": 1.3, "zorder": 1.5}
_ABOVE: dict[str, Any] = {
    **{"xytext": (0, 6), "textcoords": "offset points", "ha": "center", "fontsize": "small"},
    "bbox": {"facecolor": "white", "linewidth": 0, "pad": 0.5},
}


def curves(
    table: Any,
    metric: str,
    *,
    by: str | None = None,
    condition: str | None = None,
    site: str | None = None,
    variant: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A metric across depth: a line for each condition, with its 95% band and chance level.

    A metric of heads is drawn as the mean of each layer's heads, with no band, unless `by` is
    `"head"`. A missing value leaves a gap. A result of several models is drawn by relative depth:
    the share of each model's blocks that have run, or begun.

    Args:
        table: A `Result`, or a table with its columns.
        metric: A value of the `metric` column, such as `"ssdc"`.
        by: The column whose values get a line each. By default `"condition"`, or `"model"` for a
            result of several.
        condition: Draw this one alone. Needed if the lines are models and there are several.
        site: Needed only if the metric was measured at several.
        variant: Likewise.
        ax: Where to draw. By default, a new figure.

    Returns:
        The axes.

    Example:
        ```python
        vi.plot.curves(result, "ssdc").figure.savefig("ssdc.pdf")
        ```
    """
    table, by = table_of(table), by or _lines_of(table)
    look, rows = (
        _looks(table, by),
        _rows(table, metric, by, condition, site, variant),
    )
    if not has(rows, "layer"):
        raise ValueError(f"{metric!r} has no layers. Draw it with intervals().")
    rows, label = rows[rows["layer"].notna()], metric_label(metric)
    across = DEPTH if DEPTH in rows else "layer"
    averages_heads = by != "head" and has(rows, "head")
    if averages_heads and rows["head"].notna().all():
        require_one_row_each(rows, [by, "layer", "head"])
        numbers = [column for column in ("value", "chance", DEPTH) if column in rows]
        groups = rows.groupby([by, "layer"], sort=False, dropna=False)[numbers]
        rows = groups.agg(pd.Series.mean, skipna=False).reset_index()
        label += "\n(mean of heads)"
    elif averages_heads:
        rows = rows[rows["head"].isna()]
    require_one_row_each(rows, [by, "layer"])

    legend_below = ax is None and by == "model" and max(map(len, look)) > _LONG_NAME
    ax = one_axes(ax, (PANEL[0], PANEL[1] + legend_below * _LEGEND_LINE * (len(look) + 1)))
    entries: dict[str, Artist] = {}
    for name, line in rows.sort_values("layer").groupby(by, dropna=False):
        name, layers = name_of(by, name), _numbers(line, across)
        style: dict[str, Any] = {**look[name]._asdict(), "markersize": 4, "linewidth": 1.5}
        (entries[name],) = ax.plot(layers, _numbers(line, "value"), label=name, **style)
        low, high = _numbers(line, "low"), _numbers(line, "high")
        if len(line) == 1:
            ax.vlines(layers, low, high, color=look[name].color)
        elif has(line, "low"):
            ax.fill_between(layers, low, high, color=look[name].color, alpha=0.18, linewidth=0)
    entries = {name: entries[name] for name in names_in(rows, by)}
    if has(rows, "chance"):
        _draw_chance(ax, rows, by, across, look)
        entries["chance level" if "chance" in entries else "chance"] = Line2D([], [], **_CHANCE)
    if across == "layer":
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    else:
        ax.set_xlim(-0.04, 1.04)
    sites = rows["site"].dropna().unique() if "site" in rows else []
    tidy(ax, metric_label(across) + (f" ({sites[0]})" if len(sites) == 1 else ""), label)
    _say_if_empty(ax, rows)
    below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.2)}
    add_legend(ax, entries, **(below if legend_below else {}))
    return ax


def intervals(
    table: Any,
    metric: str,
    *,
    by: str | None = None,
    condition: str | None = None,
    layer: int | None = None,
    site: str | None = None,
    variant: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One value for each condition with its 95% interval, as for accuracy or fragility.

    The arguments are those of `curves`. `layer` picks one layer of a metric that has several.

    Returns:
        The axes.
    """
    table, by = table_of(table), by or _lines_of(table)
    look, rows = (
        _looks(table, by),
        _rows(table, metric, by, condition, site, variant),
    )
    rows = select(rows, metric, layer=layer) if by != "layer" else rows
    require_one_row_each(rows, [by])
    names = names_in(rows, by)
    is_wide = by == "model" and max(map(len, names)) > _LONG_NAME
    ax = one_axes(ax, (PANEL[0] + 1.6 * is_wide, 1.1 + 0.35 * len(names)))
    parts = (_numbers(rows, column) for column in ("value", "low", "high"))
    for y, (name, value, low, high) in enumerate(zip(names, *parts, strict=True)):
        colour = look[name].color
        ax.hlines(y, low, high, color=colour, linewidth=2)
        ax.plot(value, y, color=colour, marker=look[name].marker, linestyle="", label=name)
        if np.isfinite(value):
            ax.annotate(f"{value:z.3f}", (value, y), **_ABOVE)
    if has(rows, "chance"):
        places = np.arange(len(names))
        marks = ax.vlines(_numbers(rows, "chance"), places - 0.5, places + 0.5, **_CHANCE)
        add_legend(ax, {"chance": marks}, loc="lower right", bbox_to_anchor=(1, 1), borderpad=0)
    ticks = [textwrap.fill(name, _LONG_NAME) for name in names] if is_wide else names
    ax.set_yticks(range(len(names)), ticks, **AS_TEXT)
    ax.set_ylim(len(names) - 0.5, -0.7)
    ax.margins(x=0.1)
    tidy(ax, metric_label(metric), "")
    _say_if_empty(ax, rows)
    return ax


def _looks(table: pd.DataFrame, by: str) -> dict[str, LineStyle]:
    return line_styles(names_in(table, by), in_order=by == "model")


def _lines_of(source: Any) -> str:
    return "model" if compares_models(source) else "condition"


def _rows(
    table: pd.DataFrame,
    metric: str,
    by: str,
    condition: str | None,
    site: str | None,
    variant: str | None,
) -> pd.DataFrame:
    wanted = {"site": site, "variant": variant}
    if condition is not None:
        table = select(table, metric, condition=condition)
    return select(table, metric, **{k: v for k, v in wanted.items() if k != by or v is not None})


def _numbers(rows: pd.DataFrame, column: str) -> np.ndarray:
    if column not in rows:
        return np.full(len(rows), np.nan)
    return rows[column].to_numpy(dtype=float, na_value=np.nan)


def _draw_chance(
    ax: Axes, rows: pd.DataFrame, by: str, across: str, look: dict[str, LineStyle]
) -> None:
    """One grey line where the conditions share their chance level, and else one in each colour."""
    levels = np.unique(_numbers(rows, "chance"))
    if len(levels) == 1:
        ax.axhline(levels[0], label="chance", **_CHANCE)
        return
    for name, line in rows.sort_values("layer").groupby(by, dropna=False):
        style = {**_CHANCE, "color": look[name_of(by, name)].color}
        ax.plot(_numbers(line, across), _numbers(line, "chance"), label="chance", **style)


def _say_if_empty(ax: Axes, rows: pd.DataFrame) -> None:
    if not has(rows, "value"):
        ax.text(0.5, 0.5, "Every value is missing", ha="center", color=GREY, transform=ax.transAxes)
