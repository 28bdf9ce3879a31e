"""Estimates of the memory that one image takes, for default batch sizes and for refusals."""

import math
from collections.abc import Iterable

from vitpe_interp.hooks.point import TOKEN_AXES, HookPoint
from vitpe_interp.model.network import Network
from vitpe_interp.token_layout import TokenLayout


def point_bytes(
    network: Network, point: HookPoint, layout: TokenLayout, n_kept: int | None = None
) -> int:
    """Of the activation at `point`, if `n_kept` of its tokens are kept."""
    sizes = dict(zip(point.axes, point.shape(layout), strict=True))
    if "height" in sizes:
        sizes |= {"height": layout.n_patches, "width": network.cfg.patch_size**2}
    sizes |= {axis: n_kept for axis in TOKEN_AXES if n_kept and axis in sizes}
    return math.prod(sizes.values()) * network.prefix_tokens.element_size()


def pass_bytes(
    network: Network, layout: TokenLayout, hooked: Iterable[HookPoint], gradients: bool
) -> int:
    """Of a pass's temporaries, or of its whole graph if it keeps one for `gradients`."""
    cfg, position, n_tokens = network.cfg, network.position, layout.n_tokens
    scores = cfg.n_heads * n_tokens**2
    holds_scores = cfg.causal or bool(cfg.window) or position.has("bias") or position.has("values")
    n_values = 4 * n_tokens * cfg.d_model + 3 * scores * holds_scores
    sizes = [point_bytes(network, point, layout) for point in hooked]
    n_bytes = 3 * max(sizes, default=0)
    if gradients:
        in_block = n_tokens * (8 * cfg.d_model + 2 * cfg.d_mlp) + scores * holds_scores
        n_values, n_bytes = n_values + cfg.n_layers * in_block, n_bytes + 3 * sum(sizes)
    return n_bytes + n_values * network.prefix_tokens.element_size()
