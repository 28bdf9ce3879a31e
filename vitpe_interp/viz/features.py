"""Patch features as pictures: their principal components as colours, and their matches."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from torch import Tensor

from vitpe_interp.data.load import load_images
from vitpe_interp.data.preprocess import denormalize
from vitpe_interp.errors import require_positive
from vitpe_interp.hooks.intervention import Interventions
from vitpe_interp.hooks.run import Run
from vitpe_interp.vit import HookedViT
from vitpe_interp.viz.arrays import as_array
from vitpe_interp.viz.style import AS_TEXT, add_legend, figure_of, many_axes, new_figure, set_title

_MOST_PICTURES = 16
_FEWEST_TOKENS = 49  # of the usual encoders, and more than a grid has columns
_CLIPPED = 1  # per cent of a component's values at each end, so that outliers do not set the scale
_SIDE = 2.4  # inches of a picture's width
_GAP = 0.06  # between two matched pictures, as a share of their width
_RIGHT, _WRONG = "#56B4E9", "#F0149B"  # orange would be lost on wood and skin
_GOLDEN = (5**0.5 - 1) / 2


def pca_rgb(
    source: Any,
    images: Any = None,
    conditions: Mapping[str, Interventions] | None = None,
    *,
    joint: bool = False,
    ax: Any = None,
) -> Figure:
    """The first three principal components of patch features, as red, green and blue.

    There is a column for each picture and a row for each condition. Positional bias shows as a
    smooth change of colour across a picture, where its content does not change.

    Args:
        source: A model. Or features, as (rows, columns, width) or (batch, rows, columns, width),
            or several such arrays by name.
        images: With a model: up to 16 pictures, as normalised pixels or as anything that
            `load_images` takes. They are shown in the first row.
        conditions: With a model: interventions by name. By default, none.
        joint: Find the components of all pictures together, so that a colour means the same along
            a row. By default each picture has its own.
        ax: One axes for each panel. By default, a new figure.

    Returns:
        The figure.

    Example:
        ```python
        vi.plot.pca_rgb(model, images[:4], {"raw": [], "fixed": fix})
        vi.plot.pca_rgb(model.patch_features(x))
        ```
    """
    rows: list[tuple[str, Any]] = []
    if isinstance(source, HookedViT):
        x = _pixels(source, images, _MOST_PICTURES)
        rows.append(("", _pictures(source, x)))
        features = _features(source, x, conditions)
    elif images is not None or conditions is not None:
        raise ValueError("images and conditions go with a model, and this is not one.")
    else:
        given = source if isinstance(source, Mapping) else {"": source}
        features = {name: _batch(each) for name, each in given.items()}
    if len(counts := {len(batch) for batch in features.values()}) != 1:
        raise ValueError(f"Every row needs as many pictures as the others. Got {sorted(counts)}.")
    for name, batch in features.items():
        rows.append((name, _colours(batch) if joint else [_colours(each) for each in batch]))

    shape, (height, width) = (len(rows), counts.pop()), rows[0][1][0].shape[:2]
    size = (0.75 * _SIDE * shape[1] + 0.3, 0.75 * _SIDE * shape[0] * height / width + 0.05)
    axes = many_axes(new_figure(*size).subplots(*shape) if ax is None else ax, shape)
    for own, (name, pictures) in zip(axes, rows, strict=True):
        for each, picture in zip(own, pictures, strict=True):
            each.imshow(picture)
            _no_frame(each)
        own[0].set_ylabel(name, **AS_TEXT)
    return figure_of(axes[0, 0])


def patch_matches(
    model: HookedViT,
    images: Any,
    conditions: Mapping[str, Interventions] | None = None,
    *,
    n: int = 16,
    ax: Any = None,
) -> Figure:
    """Lines from patches of one picture to their nearest in another, by cosine of their features.

    A single picture is matched with its mirror image. The right answer is then known, so every
    patch that misses its own content is shaded, and the title gives the share that find it.

    Args:
        model: The model.
        images: One picture or two, as normalised pixels or as anything that `load_images` takes.
        conditions: Interventions by name, for a panel each. By default, none.
        n: How many patches get a line. They are spread evenly, whatever they match.
        ax: One axes for each condition. By default, a new figure.

    Returns:
        The figure.

    Example:
        ```python
        vi.plot.patch_matches(model, images[:2], {"raw": [], "fixed": fix})
        ```
    """
    require_positive(n=n)
    x = _pixels(model, images, 2)
    is_mirror = len(x) == 1
    x = torch.cat([x, x.flip(-1)]) if is_mirror else x
    features, pictures = _features(model, x, conditions), _pictures(model, x)
    shape, apart = (1, len(features)), {"wspace": 0.08}
    size = (2.2 * _SIDE * len(features), _SIDE * x.shape[2] / x.shape[3] + 0.4 + 0.3 * is_mirror)
    axes = many_axes(
        new_figure(*size).subplots(*shape, gridspec_kw=apart) if ax is None else ax, shape
    )[0]
    for each, (name, pair) in zip(axes, features.items(), strict=True):
        _draw_matches(each, name, pair, pictures, n, is_mirror)
    figure = figure_of(axes[0])
    if is_mirror and ax is None:
        colours = {"finds its own content": _RIGHT, "finds something else": _WRONG}
        entries = {label: Line2D([], [], color=colour) for label, colour in colours.items()}
        add_legend(figure, entries, loc="outside lower center", ncols=2)
    return figure


def _draw_matches(
    ax: Axes, name: str, pair: np.ndarray, pictures: np.ndarray, n: int, is_mirror: bool
) -> None:
    """In units of cells, with the second picture to the right of the first."""
    rows, columns = pair.shape[1:3]
    unit = torch.nn.functional.normalize(torch.from_numpy(pair).flatten(1, 2), dim=-1)
    nearest, cells = (unit[0] @ unit[1].T).argmax(1).numpy(), np.arange(rows * columns)
    starts, ends = (np.stack(np.divmod(each, columns), 1) for each in (cells, nearest))
    left = columns * (1 + _GAP)
    for picture, edge in zip(pictures, (0, left), strict=True):
        ax.imshow(picture, extent=(edge, edge + columns, rows, 0))
    if is_mirror:
        is_right = nearest == cells.reshape(rows, columns)[:, ::-1].ravel()
        shade = np.c_[np.tile(to_rgb(_WRONG), (len(cells), 1)), 0.6 * ~is_right]
        ax.imshow(shade.reshape(rows, columns, 4), extent=(0, columns, rows, 0))
        score = f"{is_right.mean():.0%} of patches find their own content"
    else:
        score = (
            f"{(np.abs(ends - starts).max(1) <= 1).mean():.0%} match within a cell of their place"
        )
    steps = np.arange(min(n, len(cells))) + 0.5
    shown = (steps / len(steps) * rows).astype(int) * columns + steps * _GOLDEN % 1 * columns
    for index, cell in enumerate(np.unique(shown.astype(int))):
        colour = (_RIGHT if is_right[cell] else _WRONG) if is_mirror else f"C{index}"
        ys, xs = np.array([starts[cell], ends[cell] + (0, left)]).T + 0.5
        ax.plot(xs, ys, "o-", color=colour, linewidth=1.3, markersize=4.5, mec="white", mew=0.6)
    ax.set(xlim=(0, left + columns), ylim=(rows, 0))
    _no_frame(ax)
    set_title(ax, ": ".join(filter(None, [str(name), score])))


def _pixels(model: HookedViT, images: Any, most: int) -> Tensor:
    if images is None:
        raise ValueError("Give the pictures too, as in (model, images[:2]).")
    is_pixels = isinstance(images, Tensor) and images.is_floating_point()
    given = (images[None] if images.ndim == 3 else images) if is_pixels else load_images(images)
    _require_few(len(given), most)
    return given if isinstance(given, Tensor) else model.preprocess(given)


def _require_few(n_pictures: int, most: int) -> None:
    if n_pictures > most:
        raise ValueError(f"This figure takes at most {most} pictures, not {n_pictures:,}.")


def _pictures(model: HookedViT, x: Tensor) -> np.ndarray:
    return denormalize(x.detach().cpu(), model.cfg.transform).clamp(0, 1).movedim(1, -1).numpy()


@torch.no_grad()
def _features(
    model: HookedViT, x: Tensor, conditions: Mapping[str, Interventions] | None
) -> dict[str, np.ndarray]:
    conditions = {"": None} if conditions is None else conditions
    if not isinstance(conditions, Mapping) or not conditions:
        raise TypeError("conditions maps names to interventions, as in {'raw': [], 'fixed': fix}.")
    features = {}
    for name, edits in conditions.items():
        runs: list[Run] = []
        with model.hooks([(("resid_post", -1), lambda _, hook, runs=runs: runs.append(hook.run))]):
            found = model.patch_features(x, interventions=edits)
        # A permuted patch is drawn where its content lies in the picture.
        in_place = found.flatten(1, 2).take_along_dim(runs[0].origins.argsort()[..., None], 1)
        features[name] = _batch(in_place.view(found.shape))
    return features


def _batch(features: Any) -> np.ndarray:
    axes = ("rows", "columns", "width")
    is_single = getattr(features, "ndim", 4) == 3
    if is_single and features.shape[1] >= max(_FEWEST_TOKENS, 2 * features.shape[0]):
        raise ValueError(
            f"Shape {tuple(features.shape)} looks like (batch, tokens, width). Keep the patches "
            "alone, and call .unflatten(1, (rows, columns)). For one wide picture, add [None]."
        )
    batch = as_array(features, *axes)[None] if is_single else as_array(features, "batch", *axes)
    _require_few(len(batch), _MOST_PICTURES)
    if not np.isfinite(batch).all():
        raise ValueError("The features are not all finite, so they cannot be drawn.")
    return batch


def _colours(features: np.ndarray) -> np.ndarray:
    """From (..., width) to (..., 3) in [0, 1]. A component that does not vary is grey."""
    tokens = features.reshape(-1, features.shape[-1])
    left, singular, _ = np.linalg.svd(tokens - tokens.mean(0), full_matrices=False)
    colours = np.full((len(tokens), 3), 0.5)
    for channel in range(min(3, int((singular > 1e-6 * np.linalg.norm(tokens)).sum()))):
        scores = left[:, channel] * np.copysign(1, (left[:, channel] ** 3).sum())  # SVD's is free
        low, high = np.percentile(scores, [_CLIPPED, 100 - _CLIPPED])
        low, high = (low, high) if high - low > 1e-9 else (scores.min(), scores.max())
        colours[:, channel] = np.clip((scores - low) / (high - low), 0, 1)
    return colours.reshape(*features.shape[:-1], 3)


def _no_frame(ax: Axes) -> None:
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set_visible(False)
