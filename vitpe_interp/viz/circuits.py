"""The token-by-token views of circuitsvis, straight from a cache."""

import math
from html import escape
from typing import Any

from jaxtyping import Float
from torch import Tensor

from vitpe_interp.cache.logits import ActivationCache
from vitpe_interp.hooks.names import Indices, indices
from vitpe_interp.viz.arrays import one_index
from vitpe_interp.viz.viewer.patterns import Patterns
from vitpe_interp.viz.viewer.view import AttentionView

_MAX_CELLS = 200_000  # circuitsvis draws each cell as an object of its own

# A frame closes the tag that circuitsvis leaves open, lets one view appear twice, and keeps its
# dark text on white in a dark theme.
_FRAME = """<!doctype html><meta charset="utf-8">
<body style="margin: 0; padding: 8px 24px; font: 13px system-ui, sans-serif; display: flow-root">
<script>
new ResizeObserver(() => {{
  if (frameElement) frameElement.style.height = document.body.offsetHeight + "px";
}}).observe(document.body);
</script>
<p>{caption}</p>
{source}"""


def attention_heads(
    cache: ActivationCache,
    layer: int,
    *,
    image: int = 0,
    heads: Indices = None,
    max_value: float | None = None,
) -> AttentionView:
    """The heads of one layer as token-by-token matrices, drawn by circuitsvis.

    Example:
        ```python
        vi.attention_heads(cache, 3, heads=[0, 5])
        ```

    Args:
        cache: A cache with this layer's attention pattern.
        layer: Which layer.
        image: Which image of the batch.
        heads: The heads to include. By default, all.
        max_value: The weight that gets the full colour. By default the 99.5th percentile.
    """
    patterns, cfg = Patterns.of(cache, image), cache.model.cfg
    layer, kept = one_index("layer", layer, cfg.n_layers), indices("head", heads, cfg.n_heads)
    weights = _drawable(patterns, layer, kept)
    names = [f"Head {head}" for head in kept]
    title = f"Layer {layer}"
    return _view("attention_heads", patterns, weights, title, max_value, attention_head_names=names)


def attention_pattern(
    cache: ActivationCache,
    layer: int,
    head: int,
    *,
    image: int = 0,
    max_value: float | None = None,
) -> AttentionView:
    """One head as a token-by-token matrix, drawn by circuitsvis. See `attention_heads`.

    Example:
        ```python
        vi.attention_pattern(cache, 3, 5).save("head.html")
        ```
    """
    patterns, cfg = Patterns.of(cache, image), cache.model.cfg
    layer, head = one_index("layer", layer, cfg.n_layers), one_index("head", head, cfg.n_heads)
    weights = _drawable(patterns, layer, [head])[0]
    return _view("attention_pattern", patterns, weights, f"Layer {layer}, head {head}", max_value)


def _drawable(
    patterns: Patterns, layer: int, heads: list[int]
) -> Float[Tensor, "head token token"]:
    n_tokens = patterns.n_tokens
    room = _MAX_CELLS // n_tokens**2
    if len(heads) > room:
        advice = f"Choose at most {room} with heads=" if room else "Run on smaller images"
        raise ValueError(
            f"{len(heads)} head(s) of {n_tokens}×{n_tokens} weights would stall the browser in "
            f"circuitsvis. {advice}, or use vi.show_attention, which draws them quickly."
        )
    return patterns.at(layer)[heads]


def _labels(patterns: Patterns) -> list[str]:
    """`r2c5` is the patch in row 2 and column 5; `r2c5←r0c1` holds the content of `r0c1`."""
    rows, columns = patterns.cache.grid
    cells = [f"r{row}c{column}" for row in range(rows) for column in range(columns)]
    origins = [cells[origin] for origin in patterns.origins.tolist()]
    slots = zip(cells, origins, strict=True)
    return patterns.prefix_names + [a if a == b else f"{a}←{b}" for a, b in slots]


def _rounded(values: Any) -> Any:
    return list(map(_rounded, values)) if isinstance(values, list) else float(f"{values:.3g}")


def _view(
    kind: str,
    patterns: Patterns,
    weights: Float[Tensor, "*head token token"],
    title: str,
    max_value: float | None,
    **options: Any,
) -> AttentionView:
    import circuitsvis.attention

    if max_value is None:
        max_value = _rounded(weights.quantile(0.995).item() or weights.max().item() or 1.0)
    if not 0 < max_value < math.inf:
        raise ValueError(f"max_value must be a weight above 0, not {max_value!r}.")
    rendered = getattr(circuitsvis.attention, kind)(
        attention=_rounded(weights.tolist()),
        tokens=_labels(patterns),
        max_value=float(max_value),
        mask_upper_tri=False,
        **options,
    )
    title = f"{title}, image {patterns.image}"
    caption = f"{title}. Rows look at columns. Full colour is a weight of {max_value:g} or more."
    # Every other way to read `rendered` probes the network, or loads its script from there.
    page = _FRAME.format(caption=caption, source=rendered.local_src)
    style = "width: 100%; max-width: 800px; height: 900px; border: 0; background: #fff"
    return AttentionView(
        f'<iframe title="{title}" style="{style}" srcdoc="{escape(page)}"></iframe>', title
    )
