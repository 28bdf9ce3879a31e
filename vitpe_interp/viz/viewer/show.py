"""`show_attention`: from caches to one self-contained element."""

import base64
import io
from collections.abc import Mapping
from typing import Any, Literal

import torch

from vitpe_interp.cache.entries import CacheEntries
from vitpe_interp.cache.logits import ActivationCache
from vitpe_interp.errors import require_choice
from vitpe_interp.hooks.names import Indices, indices
from vitpe_interp.viz.arrays import one_index
from vitpe_interp.viz.viewer.element import MAX_MEGABYTES, colours, element
from vitpe_interp.viz.viewer.packing import BYTES_PER_WEIGHT, STEPS_PER_OCTAVE, TOP_LEVEL, pack
from vitpe_interp.viz.viewer.patterns import Patterns
from vitpe_interp.viz.viewer.picture import COLOUR_MAP, seen_picture
from vitpe_interp.viz.viewer.view import AttentionView


def show_attention(
    cache: ActivationCache | Mapping[str, ActivationCache],
    images: Any = None,
    *,
    image: int = 0,
    layers: Indices = None,
    heads: Indices = None,
    layer: int | None = None,
    head: int | Literal["mean", "rollout"] = "mean",
    token: int | tuple[int, int] | None = None,
) -> AttentionView:
    """Attention drawn over the picture: point at a patch to see where it looks.

    Each weight is stored to within 3%. One below 2^-15 of the largest in its row may become 0.

    Example:
        ```python
        _, intact = model.run_with_cache(x)
        _, permuted = model.run_with_cache(x, interventions=vi.PermuteTokens())
        vi.show_attention(intact, x, layer=3, head=1)
        vi.show_attention({"intact": intact, "permuted": permuted}, x).save("attention.html")
        ```

    Args:
        cache: A cache with attention patterns, or caches by condition, to show side by side.
        images: The batch that the model ran on, as normalised pixels or as anything that
            `load_images` takes. A cached `hook_input` is drawn instead, and makes this optional.
            It must be cached if an intervention changed the pixels.
        image: Which image of the batch.
        layers: The layers to include. By default, all that were cached.
        heads: The heads to include. By default, all.
        layer: The layer shown first. By default, the first included.
        head: The head shown first, the mean of the included heads, or the rollout.
        token: The token chosen first, as a patch's (row, column) or an index that counts prefix
            tokens. By default the class token, or the central patch if there is none.
    """
    conditions = _conditions(cache, image)
    kept_layers, kept_heads = _selection(conditions, layers, heads)
    depth = min(patterns.rollout_depth for patterns in conditions.values())
    rolled = [kept for kept in kept_layers if kept < depth]
    _require_small(conditions, len(kept_layers), len(kept_heads), len(rolled))

    first = next(iter(conditions.values()))
    cfg = first.cache.model.cfg
    layer = kept_layers[0] if layer is None else one_index("layer", layer, cfg.n_layers)
    require_choice("layer of this view:", layer, kept_layers)
    if isinstance(head, str):
        require_choice("head", head, ["mean", "rollout", *kept_heads])
    else:
        head = one_index("head", head, cfg.n_heads)
        require_choice("head of this view:", head, kept_heads)
    if head == "rollout" and layer not in rolled:
        raise ValueError(
            f"Rollout through layer {layer} needs every earlier pattern, and that of layer "
            f"{depth} was not cached. Name 'pattern' in names_filter."
        )

    data = {
        "layers": kept_layers,
        "heads": kept_heads,
        "rolled": rolled,
        "start": {"layer": layer, "head": head, "token": first.token(token)},
        "levels": {"top": TOP_LEVEL, "perOctave": STEPS_PER_OCTAVE},
        "colours": colours(COLOUR_MAP),
        "conditions": [
            {"name": name, **_condition(patterns, images, kept_layers, kept_heads, rolled)}
            for name, patterns in conditions.items()
        ],
    }
    title = f"image {first.image}, {len(kept_layers)} layer(s) of {len(kept_heads)} head(s)"
    return AttentionView(element("attention", data), f"Attention on {title}")


def _conditions(cache: Any, image: int) -> dict[str, Patterns]:
    if isinstance(cache, CacheEntries) or not isinstance(cache, Mapping):
        cache = {"": cache}
    conditions = {str(name): Patterns.of(each, image) for name, each in cache.items()}
    counts = {name: patterns.n_images for name, patterns in conditions.items()}
    if len(set(counts.values())) != 1:
        raise ValueError(f"Expected caches of one batch of images. Their sizes are {counts}.")
    return conditions


def _selection(
    conditions: dict[str, Patterns], layers: Indices, heads: Indices
) -> tuple[list[int], list[int]]:
    """The layers and heads to include, on which all conditions must agree."""
    chosen = {}
    for name, patterns in conditions.items():
        cfg = patterns.cache.model.cfg
        kept = patterns.layers if layers is None else indices("layer", layers, cfg.n_layers)
        chosen[name] = kept, indices("head", heads, cfg.n_heads)
    first, *others = chosen.values()
    if any(other != first for other in others):
        raise ValueError(
            f"The conditions differ in their (layers, heads): {chosen}. "
            "Choose some that they share with layers= and heads=."
        )
    return first


def _require_small(
    conditions: dict[str, Patterns], n_layers: int, n_heads: int, n_rollouts: int
) -> None:
    per_map = sum(each.n_tokens**2 for each in conditions.values()) * BYTES_PER_WEIGHT / 1e6
    megabytes = (n_layers * n_heads + n_rollouts) * per_map
    if megabytes <= MAX_MEGABYTES:
        return
    room = int(MAX_MEGABYTES / per_map)
    if room > n_heads:
        advice = f"Choose at most {room // (n_heads + 1)} with layers=, or fewer heads with heads=."
    elif room > 1:
        advice = f"Choose one layer with layers=, and at most {room - 1} of its heads with heads=."
    else:
        advice = "Even one head is too large on this grid: run the model on smaller images."
    raise ValueError(
        f"A view of {n_layers} layer(s) of {n_heads} head(s) would take about {megabytes:,.0f} MB, "
        f"and the limit is {MAX_MEGABYTES} MB. {advice}"
    )


def _condition(
    patterns: Patterns, images: Any, layers: list[int], heads: list[int], rolled: list[int]
) -> dict[str, Any]:
    picture, rollouts = io.BytesIO(), patterns.rollouts(rolled)
    seen_picture(patterns, images).save(picture, "PNG")
    weights = {}
    for layer in layers:
        maps = patterns.at(layer)[heads]
        weights[layer] = pack(torch.cat([maps, rollouts[layer][None]]) if layer in rolled else maps)
    return {
        "grid": patterns.cache.grid,
        "prefix": patterns.prefix_names,
        "origins": patterns.origins.tolist(),
        "picture": base64.b64encode(picture.getvalue()).decode(),
        "weights": weights,
    }
