"""One token's attention over the picture, as a still figure."""

from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes

from vitpe_interp.cache.logits import ActivationCache
from vitpe_interp.errors import require_choice
from vitpe_interp.viz.arrays import one_index
from vitpe_interp.viz.heatmaps import add_colour_bar, label_cells, outline_cell
from vitpe_interp.viz.style import one_axes, set_title
from vitpe_interp.viz.viewer.patterns import Patterns
from vitpe_interp.viz.viewer.picture import COLOUR_MAP, seen_picture

_PICTURE_OPACITY = 0.45


def attention_map(
    cache: ActivationCache,
    images: Any = None,
    *,
    layer: int,
    head: int | Literal["mean", "rollout"] | str = "mean",
    token: int | tuple[int, int] | None = None,
    image: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Where one token looks, over the picture: a still of `show_attention`, with exact weights.

    The scale runs from 0 to the largest weight on a patch. Prefix tokens have no place in the
    picture, so the title gives the weight that they take.

    Args:
        cache: A cache with this layer's attention pattern, and for rollout every earlier one.
        images: As in `show_attention`: the batch that the model ran on.
        layer: Which layer.
        head: A head, the mean of all heads, or the rollout through `layer`.
        token: A patch's (row, column), which is outlined, or an index that counts prefix tokens.
            By default the class token, or the central patch if there is none.
        image: Which image of the batch.
        ax: Where to draw. By default, a new figure.

    Example:
        ```python
        vi.plot.attention_map(cache, x, layer=2, head=1, token=(7, 7)).figure.savefig("head.pdf")
        ```
    """
    patterns, cfg = Patterns.of(cache, image), cache.model.cfg
    layer, query = one_index("layer", layer, cfg.n_layers), patterns.token(token)
    if isinstance(head, str):
        require_choice("head", head, ["mean", "rollout", *range(cfg.n_heads)])
        name = "mean of heads" if head == "mean" else head
        pattern = (
            patterns.at(layer).mean(0) if head == "mean" else patterns.rollouts([layer])[layer]
        )
    else:
        head = one_index("head", head, cfg.n_heads)
        name, pattern = f"head {head}", patterns.at(layer)[head]
    on_prefix, on_patches = np.split(pattern[query].numpy(), [cfg.n_prefix])
    picture = seen_picture(patterns, images)

    ax = one_axes(ax, (4.4, 3.8))
    top = on_patches.max() or 1.0
    heat = ax.imshow(on_patches.reshape(cache.grid), COLOUR_MAP, vmin=0, vmax=top)
    heat.set_interpolation("nearest")
    # The picture lies on top, so that the weights and their colour bar stay opaque.
    ax.imshow(picture, extent=heat.get_extent(), alpha=_PICTURE_OPACITY)
    if query < cfg.n_prefix:
        looker = f"{patterns.prefix_names[query]} token"
    else:
        row, column = divmod(query - cfg.n_prefix, cache.grid[1])
        looker = f"patch ({row}, {column})"
        outline_cell(ax, row, column, "white")
    rest = f"\n{on_prefix.sum():.2g} on prefix tokens" if cfg.n_prefix else ""
    label_cells(ax)
    set_title(ax, f"Layer {layer}, {name}{rest}")
    add_colour_bar(heat, ax, f"Attention from {looker}")
    return ax
