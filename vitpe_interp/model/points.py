"""The hook points that a model has, in firing order, and their sizes."""

import math
from collections.abc import Iterable

from vitpe_interp.config import HookedViTConfig
from vitpe_interp.hooks.point import HookPoint
from vitpe_interp.model.position.encoding import AXIS_GAIN, PositionEncoding

_STREAM = "batch token d_model"
_HEADS = "batch token head d_head"
_PAIRS = "batch head query key"
_HIDDEN = "batch token d_mlp"

_Rows = list[tuple[str, str, bool]]  # name, axes, whether this model has it


def _layer_norm(owner: str, present: bool = True, token: str = "token") -> _Rows:
    return [
        (f"{owner}.hook_scale", f"batch {token} one", present),
        (f"{owner}.hook_normalized", f"batch {token} d_model", present),
        (f"{owner}.hook_out", f"batch {token} d_model", present),
    ]


def _block(cfg: HookedViTConfig, position: PositionEncoding, layer: int) -> _Rows:
    rotates = bool(position.providers("angles", layer))
    return [
        ("hook_resid_pre", _STREAM, True),
        *_layer_norm("ln1"),
        ("attn.hook_q", _HEADS, True),
        ("attn.hook_k", _HEADS, True),
        ("attn.hook_v", _HEADS, True),
        ("attn.hook_rot_angles", "batch token head pair", rotates),
        ("attn.hook_rot_q", _HEADS, rotates),
        ("attn.hook_rot_k", _HEADS, rotates),
        ("attn.hook_pos_bias", _PAIRS, bool(position.providers("bias", layer))),
        ("attn.hook_attn_scores", _PAIRS, True),
        ("attn.hook_pattern", _PAIRS, True),
        ("attn.hook_pos_values", _HEADS, bool(position.providers("values", layer))),
        ("attn.hook_z", _HEADS, True),
        ("attn.hook_result", "batch token head d_model", True),
        ("hook_attn_out", _STREAM, True),
        ("hook_resid_mid", _STREAM, True),
        *_layer_norm("ln2"),
        ("mlp.hook_pre", _HIDDEN, True),
        ("mlp.hook_pre_linear", _HIDDEN, cfg.gated_mlp),
        ("mlp.hook_post", _HIDDEN, True),
        ("hook_mlp_out", _STREAM, True),
        ("hook_pos_out", _STREAM, bool(position.providers("stream", layer) or position.n_held)),
        ("hook_resid_post", _STREAM, True),
    ]


def hook_points(cfg: HookedViTConfig, position: PositionEncoding) -> dict[str, HookPoint]:
    """Every public point by name."""
    rows = [
        ("hook_input", "batch channel height width", True),
        ("hook_positions", "batch patch coordinate", position.reads_positions),
        ("hook_patch_embed", "batch patch d_model", True),
        ("hook_embed", _STREAM, True),
        ("hook_pos_embed", _STREAM, True),
        *_layer_norm("ln_pre", cfg.ln_pre),
    ]
    for layer in range(cfg.n_layers):
        rows += [(f"blocks.{layer}.{name}", *rest) for name, *rest in _block(cfg, position, layer)]  # type: ignore[misc]
    rows += _layer_norm("ln_final", cfg.ln_final, "pooled" if cfg.pool_before_norm else "token")
    return {name: HookPoint(name, tuple(axes.split())) for name, axes, present in rows if present}


def gain_points(cfg: HookedViTConfig) -> dict[str, HookPoint]:
    """The private points through which `ScalePE` reaches one axis of a scheme."""
    names = [AXIS_GAIN, *(f"blocks.{layer}.{AXIS_GAIN}" for layer in range(cfg.n_layers))]
    return {name: HookPoint(name, ("coordinate", "head", "pair")) for name in names}


def values_per_image(
    points: Iterable[HookPoint],
    cfg: HookedViTConfig,
    grid: tuple[int, int],
    n_kept: int | None = None,
) -> list[int]:
    """How many numbers one image has at each point, if `n_kept` of its tokens are kept."""
    n_tokens = cfg.n_prefix + grid[0] * grid[1]
    sizes = {
        **dict.fromkeys(("batch", "one", "pooled"), 1),
        **dict.fromkeys(("token", "patch", "query"), n_kept or n_tokens),
        "key": n_tokens,
        "channel": 3,
        "height": grid[0] * cfg.patch_size,
        "width": grid[1] * cfg.patch_size,
        "coordinate": 2,
        "head": cfg.n_heads,
        "pair": cfg.d_head // 2,
        "d_head": cfg.d_head,
        "d_model": cfg.d_model,
        "d_mlp": cfg.d_mlp,
    }
    return [math.prod(map(sizes.__getitem__, point.axes)) for point in points]
