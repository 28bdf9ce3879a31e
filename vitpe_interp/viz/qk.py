"""Figures of `QKShares`: what each head's scores are made of."""

from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from vitpe_interp.errors import require_choice
from vitpe_interp.hooks.names import Indices, indices
from vitpe_interp.viz.labelled import labelled_heatmap
from vitpe_interp.viz.style import GREY, add_legend, one_axes, set_title, tidy
from vitpe_interp.viz.tables import has, require_one_row_each, select, table_of

_HEAD = ["layer", "head"]
_MOST_HEADS_NUMBERED = 48
# From the bottom of a bar. Warm colours need position, and cool ones do not.
_KINDS = {
    "score bias": ("#882255", ["score_bias"]),
    "mean × mean (by rotation)": ("#CC79A7", ["mean_mean"]),
    "position × position": ("#D55E00", ["position_position"]),
    "mean × position": ("#E69F00", ["position_mean", "mean_position"]),
    "position × content": ("#F0D9A0", ["position_content", "content_position"]),
    "mean × content": ("#A9D5F0", ["content_mean", "mean_content"]),
    "content × content": ("#4C9BD0", ["content_content"]),
}


def _by_head(
    table: pd.DataFrame, metric: str, condition: str | None, variant: str | None, layers: Indices
) -> pd.DataFrame:
    rows = select(table, metric, condition=condition, variant=variant)
    if layers is not None:
        chosen = indices("layer", layers, int(rows["layer"].max()) + 1)
        for layer in chosen:
            require_choice("measured layer", layer, rows["layer"].unique())
        rows = rows[rows["layer"].isin(chosen)]
    require_one_row_each(rows, _HEAD)
    return rows.set_index(_HEAD).sort_index()


def qk_shares(
    table: Any,
    condition: str | None = None,
    *,
    layers: Indices = None,
    variant: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A bar for each head, split into the shares of its scores. Negative shares hang below zero.

    A term and its mirror image, such as position × content and content × position, are drawn as
    one. The dot is `qk_positional`, with its 95% interval.

    Args:
        table: A result of `QKShares`, or its table.
        condition: Needed if there are several.
        layers: All that were measured, by default.
        variant: Needed if there are several.
        ax: Where to draw. By default, a new figure.

    Example:
        ```python
        vi.plot.qk_shares(vi.measure(model, images, vi.QKShares()))
        ```
    """
    table = table_of(table)
    total = _by_head(table, "qk_positional", condition, variant, layers)
    layer, head = (total.index.get_level_values(level).to_numpy(int) for level in _HEAD)
    places = np.arange(len(total)) + 0.7 * np.unique(layer, return_inverse=True)[1]
    ax = one_axes(ax, (float(np.clip(3.4 + 0.17 * places[-1], 5.5, 13)), 3.4))
    above, below = np.zeros((2, len(total)))
    legend: dict[str, Artist] = {}
    for kind, (colour, terms) in _KINDS.items():
        measured = [name for term in terms if (name := f"qk_{term}") in set(table["metric"])]
        parts = [_by_head(table, name, condition, variant, layers)["value"] for name in measured]
        share = sum((part.reindex(total.index).fillna(0).to_numpy() for part in parts), 0 * above)
        if np.abs(share).max() > 1e-4:
            ax.bar(places, share, 0.9, np.where(share > 0, above, below), color=colour)
            above, below = above + share.clip(min=0), below + share.clip(max=0)
            legend[kind] = Patch(color=colour)
    ax.vlines(places, total["low"], total["high"], color="black", linewidth=0.9)
    (legend["all that needs position"],) = ax.plot(places, total["value"], "k.", markersize=4)
    ax.axhline(0, color=GREY, linewidth=0.8)
    layers_shown = np.unique(layer)
    ax.set_xticks([places[layer == each].mean() for each in layers_shown], map(str, layers_shown))
    is_numbered = len(total) <= _MOST_HEADS_NUMBERED
    if is_numbered:
        ax.xaxis.remove_overlapping_locs = False
        ax.set_xticks(places, map(str, head), minor=True, fontsize="x-small", color=GREY)
        ax.tick_params("x", which="minor", length=0)
    ax.tick_params("x", length=0, pad=13 if is_numbered else 4)
    xlabel = "Head and layer" if is_numbered else "Layer, with its heads in order"
    tidy(ax, xlabel, "Share of the scores' variance")
    ax.grid(False, axis="x")
    ax.margins(x=0.01)
    add_legend(ax, dict(reversed(legend.items())), loc="center left", bbox_to_anchor=(1, 0.5))
    if has(total, "condition"):
        set_title(ax, total["condition"].iloc[0])
    return ax


def qk_bands(
    table: Any,
    condition: str | None = None,
    *,
    value: Literal["locality", "share"] | str = "locality",
    layers: Indices = None,
    variant: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """What each frequency band of a rotary model does in each head.

    Args:
        table: A result of `QKShares`, or its table.
        condition: Needed if there are several.
        value: `"locality"`, by how much the band raises the score of a patch's neighbours over that
            of the mean key, or its `"share"` of the scores' variance.
        layers: All that were measured, by default.
        variant: Needed if there are several.
        ax: Where to draw. By default, a new figure.

    Example:
        ```python
        vi.plot.qk_bands(vi.measure("cifar10-rope", images, vi.QKShares()), layers=[0, 1])
        ```
    """
    require_choice("value", value, ("locality", "share"))
    table, suffix = table_of(table), "_locality" if value == "locality" else ""
    n_bands = sum(name.endswith("_locality") for name in table["metric"].unique())
    if not n_bands:
        raise ValueError("The table has no bands. QKShares measures them in rotary models only.")
    names = (f"qk_band_{band}{suffix}" for band in range(n_bands))
    bands = [_by_head(table, name, condition, variant, layers) for name in names]
    ax = labelled_heatmap(
        np.stack([rows["value"] for rows in bands]),
        row_labels=range(n_bands),
        column_labels=[f"{layer}.{head}" for layer, head in bands[0].index],
        xlabel="Layer.head",
        ylabel="Band, from the highest frequency",
        label="Score added at the neighbours" if suffix else "Share of the scores' variance",
        diverging=True,
        ax=ax,
    )
    ax.tick_params("x", labelrotation=90)
    if has(bands[0], "condition"):
        set_title(ax, bands[0]["condition"].iloc[0])
    return ax
