"""The mean cosines between patches, which `SSDC` summarises."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vitpe_interp.viz.arrays import array_of, spread
from vitpe_interp.viz.heatmaps import add_colour_bar, colour_scale, label_cells, outline_cell
from vitpe_interp.viz.style import AS_TEXT, figure_of, many_axes, one_axes, set_title

_AXES = ("rows", "columns", "rows", "columns")
N_LAYERS_SHOWN = 5


def similarity_matrices(
    result: Any,
    conditions: str | Sequence[str] | None = None,
    layers: int | Sequence[int] | None = None,
    *,
    site: str | None = None,
    variant: str | None = None,
    ax: Any = None,
) -> Figure:
    """The (patch, patch) matrices on one colour scale: conditions down, layers across.

    Args:
        result: A `Result` that holds `SSDC`.
        conditions: All by default.
        layers: By default five, evenly spaced.
        site: Needed only if `SSDC` was measured at several.
        variant: Likewise.
        ax: One axes for each matrix. By default, a new figure.
    """
    keys = [
        key
        for key in getattr(result, "arrays", ())
        if key.name == "similarity" and site in (None, key.site) and variant in (None, key.variant)
    ]
    if not keys:
        raise ValueError("Expected a Result that holds vi.SSDC(), at this site and variant.")
    keys = [key for key in keys if key.variant == variant] or keys  # as `Result.array` chooses
    if conditions is None:
        conditions = list(dict.fromkeys(key.condition for key in keys))
    if layers is None:
        layers = spread(sorted({key.layer for key in keys}), N_LAYERS_SHOWN)
    conditions = [conditions] if isinstance(conditions, str) else list(conditions)
    layers = np.atleast_1d(layers).tolist()
    if not (conditions and layers):
        raise ValueError("There is nothing to draw: conditions or layers is empty.")
    where = {"site": site, "variant": variant}
    matrices = {
        (row, column): array_of(result, "similarity", _AXES, condition=name, layer=layer, **where)
        for row, name in enumerate(conditions)
        for column, layer in enumerate(layers)
    }
    axes, scale = many_axes(ax, (len(conditions), len(layers))), colour_scale(*matrices.values())
    for (row, column), matrix in matrices.items():
        panel, n_patches = axes[row, column], matrix.shape[0] * matrix.shape[1]
        image = panel.imshow(matrix.reshape(n_patches, n_patches), **scale)
        panel.set(xticks=[0, n_patches - 1], yticks=[0, n_patches - 1])
        panel.tick_params(labelsize="x-small", length=2)
        if row == 0 and layers[column] is not None:  # a site outside the blocks has no layer
            set_title(panel, layer=layers[column] % result.about["n_layers"])
        if row == len(conditions) - 1:
            panel.set_xlabel("Patch", labelpad=-6)
        if column == 0:
            panel.set_ylabel(f"{conditions[row]}\nPatch", labelpad=-6, **AS_TEXT)
    add_colour_bar(image, axes, "Mean cosine")
    return figure_of(axes[0, 0])


def patch_similarity(
    result: Any,
    condition: str | None = None,
    layer: int | None = None,
    *,
    patch: tuple[int, int] | None = None,
    site: str | None = None,
    variant: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One patch's mean cosine with every other, on the grid.

    The patch itself is outlined and left out of the colour scale, since its cosine is always 1.

    Args:
        result: A `Result` that holds `SSDC`, or an array of (rows, columns, rows, columns).
        condition: As in `Result.array`, like `layer`, `site` and `variant`.
        patch: Its (row, column). By default, the centre.
        ax: Where to draw. By default, a new figure.
    """
    where = {"condition": condition, "layer": layer, "site": site, "variant": variant}
    similarity = array_of(result, "similarity", _AXES, **where)
    rows, columns = similarity.shape[:2]
    row, column = (rows // 2, columns // 2) if patch is None else patch
    if not (0 <= row < rows and 0 <= column < columns):
        raise ValueError(f"The patch {patch} is off the {rows}×{columns} grid.")
    cosines = similarity[row, column]
    ax = one_axes(ax)
    image = ax.imshow(cosines, **colour_scale(np.delete(cosines, row * columns + column)))
    outline_cell(ax, row, column, "#D55E00")
    label_cells(ax)
    set_title(ax, condition, layer=layer)
    add_colour_bar(image, ax, f"Mean cosine with patch ({row}, {column})")
    return ax
