"""Everything in a result at a glance: as one figure, and as a short table."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vitpe_interp.viz.arrays import spread
from vitpe_interp.viz.curves import curves, intervals
from vitpe_interp.viz.embedding import positional_spectrum
from vitpe_interp.viz.heatmaps import small_maps_shape
from vitpe_interp.viz.labelled import head_grid
from vitpe_interp.viz.offsets import attention_by_offset, measured_heads
from vitpe_interp.viz.page import cell_text
from vitpe_interp.viz.probes import probe_map, probe_predictions
from vitpe_interp.viz.qk import qk_shares
from vitpe_interp.viz.similarity import N_LAYERS_SHOWN, similarity_matrices
from vitpe_interp.viz.style import AS_TEXT, PANEL, add_legend, figure_of, new_figure, set_title
from vitpe_interp.viz.tables import compares_models, has, table_of

_COLUMNS = 3
_N_LAYERS_LISTED = 4
_MAP_HEIGHT = 1.9  # inches
_PANELS_OF_ARRAYS: dict[str, Callable[..., Axes]] = {
    "probe_predicted": probe_predictions,
    "probe_error_map": probe_map,
    "pos_spectrum": positional_spectrum,
}


class _Panel(NamedTuple):
    draw: Callable[..., Axes]
    title: str


class _ArrayFigure(NamedTuple):
    draw: Callable[..., Figure]
    title: str
    shape: tuple[int, int]


def overview(result: Any) -> Figure:
    """A panel for each metric of a `Result`, then its arrays, most of them at the middle layer.

    Several models get a line each, by relative depth. Their arrays and single heads are not drawn.
    """
    if compares_models(result):
        panels, blocks = list(_model_panels(table_of(result))), []
    else:
        panels = [*_table_panels(result.table), *_array_panels(result)]
        blocks = list(_blocks(result))
    if not (panels or blocks):
        raise ValueError("The result holds nothing that can be drawn.")
    columns = _COLUMNS if blocks else min(_COLUMNS, len(panels))
    rows = [panels[first : first + columns] for first in range(0, len(panels), columns)]
    heights = [PANEL[1]] * len(rows) + [_MAP_HEIGHT * block.shape[0] + 0.7 for block in blocks]
    figure = new_figure(PANEL[0] * columns, sum(heights))
    places = figure.add_gridspec(len(heights), columns, height_ratios=heights)
    for index, panel in enumerate(panels):
        ax = panel.draw(ax=figure.add_subfigure(places[divmod(index, columns)]).add_subplot())
        set_title(ax, ax.get_title(), panel.title)
    if compares_models(result):
        _share_one_legend(figure)
    for index, block in enumerate(blocks, len(rows)):
        part = figure.add_subfigure(places[index, :])
        block.draw(ax=part.subplots(*block.shape, squeeze=False))
        part.suptitle(block.title, fontsize="medium", **AS_TEXT)
    return figure


def _share_one_legend(figure: Figure) -> None:
    """Above all the panels, since models' names are long enough to hide the lines."""
    entries: dict[str, Artist] = {}
    for ax in figure.axes:
        if (legend := ax.get_legend()) is not None:
            handles = zip(legend.get_texts(), legend.legend_handles, strict=True)
            entries |= {text.get_text(): handle for text, handle in handles if handle is not None}
            legend.remove()
    entries = dict(sorted(entries.items(), key=lambda entry: entry[0] == "chance"))
    n_columns = round(figure.get_figwidth() / PANEL[0])
    if entries:
        add_legend(figure, entries, loc="outside upper center", ncols=n_columns)


def _groups(table: pd.DataFrame) -> Iterator[tuple[str, dict[str, Any], pd.DataFrame]]:
    """The rows of each metric, site and variant."""
    for _, rows in table.groupby(["metric", "site", "variant"], sort=False, dropna=False):
        first = rows.iloc[0]
        if first["metric"].startswith("qk_") and first["metric"] != "qk_positional":
            continue  # the many terms of `QKShares`, which have a figure of their own
        where = {c: None if pd.isna(first[c]) else first[c] for c in ("site", "variant")}
        yield first["metric"], where, rows


def _table_panels(table: pd.DataFrame) -> Iterator[_Panel]:
    for metric, where, rows in _groups(table):
        title = _title(where, rows)
        if not has(rows, "head"):
            draw = curves if has(rows, "layer") else intervals
            # The whole table goes in, so that each condition keeps its look in every panel.
            yield _Panel(partial(draw, table, metric, **where), title)
            continue
        yield _Panel(partial(curves, table, metric, **where), title)
        for condition in rows.loc[rows["value"].notna(), "condition"].unique():
            yield _Panel(partial(head_grid, rows, metric, condition), title)


def _model_panels(table: pd.DataFrame) -> Iterator[_Panel]:
    for metric, where, rows in _groups(table):
        draw = curves if has(rows, "layer") else intervals
        for condition in rows.loc[rows["value"].notna(), "condition"].unique():
            panel = partial(draw, table, metric, by="model", condition=condition, **where)
            yield _Panel(panel, ", ".join(filter(None, [condition, _title(where, rows)])))


def _title(where: dict[str, Any], rows: pd.DataFrame) -> str:
    """The variant; and the site, unless an axis of layers names it."""
    return ", ".join(
        filter(None, [None if has(rows, "layer") else where["site"], where["variant"]])
    )


def _layers_by_source(
    result: Any, name: str
) -> dict[tuple[str, str | None, str | None], list[int]]:
    """The layers of an array, for each (condition, site, variant)."""
    found: dict[tuple[str, str | None, str | None], list[int]] = {}
    for key in result.arrays:
        if key.name == name:
            found.setdefault((key.condition, key.site, key.variant), []).append(key.layer)
    return found


def _array_panels(result: Any) -> Iterator[_Panel]:
    for name, draw in _PANELS_OF_ARRAYS.items():
        for (condition, site, variant), layers in _layers_by_source(result, name).items():
            layer = layers[len(layers) // 2]
            panel = partial(draw, result, condition, layer, site=site, variant=variant)
            yield _Panel(panel, ", ".join(filter(None, [site, variant])))


def _shares(result: Any, condition: str, variant: str | None, ax: np.ndarray) -> Figure:
    return figure_of(qk_shares(result, condition, variant=variant, ax=ax.item()))


def _blocks(result: Any) -> Iterator[_ArrayFigure]:
    shares = result.table[result.table["metric"] == "qk_positional"]
    for condition, variant in shares[["condition", "variant"]].drop_duplicates().to_numpy():
        variant = None if pd.isna(variant) else variant
        yield _ArrayFigure(partial(_shares, result, condition, variant), variant or "", (1, 1))
    found = _layers_by_source(result, "similarity")
    for (site, variant), layers in {key[1:]: layers for key, layers in found.items()}.items():
        draw = partial(similarity_matrices, result, site=site, variant=variant)
        shape = (sum(key[1:] == (site, variant) for key in found), min(len(layers), N_LAYERS_SHOWN))
        yield _ArrayFigure(draw, ", ".join(filter(None, ["Similarity", site, variant])), shape)
    for (condition, _, variant), layers in _layers_by_source(result, "attention_by_offset").items():
        layer = layers[len(layers) // 2]
        maps = result.array("attention_by_offset", condition, layer, variant=variant)
        n_heads = len(measured_heads(maps))
        draw = partial(attention_by_offset, result, condition, layer, variant=variant)
        title = ", ".join(filter(None, ["Attention by offset", condition, variant]))
        yield _ArrayFigure(draw, title, small_maps_shape(n_heads))


def summary(table: pd.DataFrame) -> pd.DataFrame:
    """One row for each metric, condition and model, with its values at a few evenly spaced layers.

    Heads are averaged. A metric that has no layers goes under `value`. Models differ in depth, so
    where there are several, each shows the first, the middle and the last layer that it has.
    """
    measured = (sorted(rows["layer"].dropna().unique()) for _, _, rows in _groups(table))
    layers = sorted({layer for own in measured for layer in spread(own, _N_LAYERS_LISTED)})
    keys = [key for key in ("condition", "model") if key in table]
    lines = []
    for metric, where, rows in _groups(table):
        for names, own in rows.groupby(keys, sort=False):
            cells = (
                _by_depth(own) if "model" in keys else {f"layer {i}": _mean(own, i) for i in layers}
            )
            cells["value"] = own.loc[own["layer"].isna(), "value"].mean(skipna=False)
            chance = own["chance"].iloc[0] if own["chance"].nunique() == 1 else np.nan
            name = f"{metric} (mean of heads)" if has(own, "head") else metric
            which = dict(zip(keys, names, strict=True))
            lines.append({"metric": name, **where, **which, **cells, "chance": chance})
    return pd.DataFrame(lines).dropna(axis=1, how="all")


def _mean(rows: pd.DataFrame, layer: int) -> float:
    return float(rows.loc[rows["layer"].isin([layer]), "value"].mean(skipna=False))


def _by_depth(rows: pd.DataFrame) -> dict[str, Any]:
    layers = sorted(rows["layer"].dropna().unique())
    places = {"first": 0, "middle": len(layers) // 2, "last": -1}
    return {
        name: f"{cell_text(_mean(rows, layers[i]))} (layer {layers[i]})" if layers else None
        for name, i in places.items()
    }
