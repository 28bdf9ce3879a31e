"""Position as a vector for each cell: the additive table, and the component in the stream."""

from typing import Any

import einops
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vitpe_interp.cache.entries import CacheEntries
from vitpe_interp.errors import NotApplicableError, require_positive
from vitpe_interp.model.hookable import Hookable
from vitpe_interp.viz.arrays import array_of, as_array, spread
from vitpe_interp.viz.heatmaps import (
    add_colour_bar,
    centred_extent,
    colour_scale,
    label_cells,
    small_maps,
)
from vitpe_interp.viz.style import one_axes, set_title

_AXES = ("rows", "columns", "width")
_MAX_TILES = 16  # a side


def table_similarity(source: Any, *, ax: Axes | None = None) -> Axes:
    """A tile for each cell of the position table, which shows its cosine with every cell.

    A grid of more than 16 cells a side gets tiles for 16 evenly spaced ones.

    Args:
        source: A model, a cache that holds `hook_pos_embed` (of which the first image is drawn), or
            an array of (rows, columns, width) such as `result.array("pos_component", ...)`.
        ax: Where to draw. By default, a new figure.
    """
    table = _table(source)
    rows, columns = table.shape[:2]
    with np.errstate(invalid="ignore"):
        unit = table / np.linalg.norm(table, axis=-1, keepdims=True)
    shown = [spread(range(side), _MAX_TILES) for side in (rows, columns)]
    tiles = np.einsum("ijd,rcd->ijrc", unit[np.ix_(*shown)], unit, optimize=True)
    tallness = rows * len(shown[0]) / (columns * len(shown[1]))
    ax = one_axes(ax, (5.6, np.clip(0.7 + 3.9 * tallness, 2.2, 6.5)))
    mosaic = einops.rearrange(tiles, "i j r c -> (i r) (j c)")
    extent = (-0.5, len(shown[1]) - 0.5, len(shown[0]) - 0.5, -0.5)
    signed = bool((mosaic < 0).any())
    image = ax.imshow(mosaic, extent=extent, **colour_scale(mosaic, diverging=signed))
    ax.set_aspect(rows / columns)
    for axis, cells, rule in zip(
        (ax.yaxis, ax.xaxis), shown, (ax.axhline, ax.axvline), strict=True
    ):
        places = range(0, len(cells), 1 if len(cells) <= _MAX_TILES // 2 else 2)
        axis.set_ticks(places, [str(cells[place]) for place in places])
        for edge in range(1, len(cells)):
            rule(edge - 0.5, color="#333333" if signed else "white", linewidth=0.8)
    ax.set(xlabel="Column of the cell", ylabel="Row of the cell")
    add_colour_bar(image, ax, "Cosine with each cell")
    return ax


def table_components(source: Any, n: int = 6, *, ax: Any = None) -> Figure:
    """The first principal components of the position table, each with its share of variance.

    Args:
        source: As for `table_similarity`.
        n: How many, or as many as the table's rank if that is fewer.
        ax: One axes for each component. By default, a new figure.
    """
    require_positive(n=n)
    table = _table(source)
    cells = table.reshape(-1, table.shape[-1])
    left, singular, _ = np.linalg.svd(cells - cells.mean(0), full_matrices=False)
    n = min(n, int((singular > 1e-6 * np.linalg.norm(cells)).sum()))
    if not n:
        raise NotApplicableError("The table is the same in every cell, so it has no components.")
    scores = (left * singular).T[:n]
    scores *= np.sign(scores[np.arange(n), np.abs(scores).argmax(1)])[:, None]  # SVD's is arbitrary
    shares = singular**2 / (singular**2).sum()
    titles = [f"PC {i + 1} ({shares[i]:.0%})" for i in range(n)]
    maps = scores.reshape(n, *table.shape[:2])
    return small_maps(maps, titles, xlabel="Column", ylabel="Row", label="Projection", ax=ax)


def positional_spectrum(
    result: Any,
    condition: str | None = None,
    layer: int | None = None,
    *,
    site: str | None = None,
    variant: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """How the power of the positional component is shared among spatial frequencies.

    Args:
        result: A `Result` that holds `PositionalComponents`, or one of its spectra.
        condition: As in `Result.array`, like `layer`, `site` and `variant`.
        ax: Where to draw. By default, a new figure.
    """
    where = {"condition": condition, "layer": layer, "site": site, "variant": variant}
    power = array_of(result, "pos_spectrum", ("row frequency", "column frequency"), **where)
    ax = one_axes(ax)
    image = ax.imshow(power, extent=centred_extent(power), **colour_scale(power, np.zeros(1)))
    label_cells(ax, "Cycles across the image", "Cycles down the image")
    set_title(ax, condition, layer=layer)
    add_colour_bar(image, ax, "Share of positional power")
    return ax


@torch.no_grad()
def _table(source: Any) -> np.ndarray:
    if not isinstance(source, Hookable | CacheEntries):
        return as_array(source, *_AXES)
    model = source.model if isinstance(source, CacheEntries) else source
    if not model.position.providers("embed"):
        raise NotApplicableError(
            f"A model with pos_encoding={model.cfg.pos_encoding!r} adds no table to its embedding."
        )
    if isinstance(source, CacheEntries):
        table = source.as_grid("pos_embed")
        return as_array(table[0] if source.has_batch_dim else table, *_AXES)
    return as_array(model.W_pos[model.cfg.n_prefix :].unflatten(0, model.cfg.stored_grid), *_AXES)
