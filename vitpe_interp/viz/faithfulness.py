"""The faithfulness of a circuit against its number of edges."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from vitpe_interp.viz.style import GREY, add_legend, line_styles, one_axes, set_title, tidy


def faithfulness_curve(table: pd.DataFrame, n_edges: int, title: str, ax: Axes | None) -> Axes:
    """`table` is that of a `Faithfulness`, and `n_edges` the size of its circuit."""
    ax, sizes = one_axes(ax, (5.0, 3.2)), table["n_edges"]
    look = line_styles(["strongest"], in_order=True)["strongest"]
    (ranked,) = ax.plot(sizes, table["faithfulness"], **look._asdict(), markersize=4)
    ax.fill_between(sizes, table["low"], table["high"], color=look.color, alpha=0.2, linewidth=0)
    (random,) = ax.plot(sizes, table["random"], color=GREY, marker="s", markersize=3, ls="--")
    ax.fill_between(sizes, table["random_min"], table["random_max"], color=GREY, alpha=0.2, lw=0)
    own = table[sizes == n_edges]
    (circuit,) = ax.plot(own["n_edges"], own["faithfulness"], "o", color="black", mfc="none", ms=11)
    for level in (0, 1):
        ax.axhline(level, color=GREY, linewidth=0.7, zorder=1)
    ax.set_xscale("log")
    ax.set_xticks(sizes, [f"{size:,}" for size in sizes])
    ax.xaxis.set_minor_locator(NullLocator())
    tidy(ax, "edges kept", "faithfulness (0: target, 1: source)")
    set_title(ax, title)
    entries = {"strongest edges": ranked, "the circuit": circuit, "random edges": random}
    add_legend(ax, entries, loc="center left", bbox_to_anchor=(1, 0.5))
    return ax
