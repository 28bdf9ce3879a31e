"""timm's `VisionTransformer` and `Eva` (RoPE ViTs, DINOv3, EVA-02, Perception Encoder).

timm's config names an architecture and no more, so the settings come from looking at a module.
Only parts whose computation we know pass: anything else is refused by name.
"""

from dataclasses import replace
from typing import Any

from torch import nn

from vitpe_interp.checkpoints.layout import Layout, PoolLayout, Stored, Weights, unsupported
from vitpe_interp.checkpoints.live import activation, kind, patch_size, require_kind, the_same
from vitpe_interp.config import HookedViTConfig

CLASSES = ("VisionTransformer", "VisionTransformerDistilled", "Eva")

_LAYOUT = Layout(
    patch_embed="patch_embed.proj",
    ln_patch="patch_embed.norm",
    class_token="cls_token",
    distillation_token="dist_token",
    registers="reg_token",
    table="pos_embed",
    ln_pre="norm_pre",
    block="blocks.{}.",
    ln1="norm1",
    qkv=("attn.qkv",),
    ln_attn="attn.norm",
    out="attn.proj",
    ln2="norm2",
    up=("mlp.fc1",),
    ln_mlp="mlp.norm",
    down="mlp.fc2",
    gains=("ls1.gamma", "ls2.gamma"),
    ln_final="norm",
    pool=PoolLayout(
        query="attn_pool.latent",
        q="attn_pool.q",
        kv=("attn_pool.kv",),
        out="attn_pool.proj",
        ln="attn_pool.norm",
        up="attn_pool.mlp.fc1",
        down="attn_pool.mlp.fc2",
    ),
    head=("head",),
    absent=("*.bias",),  # `timm_format` has already compared the keys with the module's own
)

_NORMS = {"LayerNorm": "layer", "LayerNormFp32": "layer", "RmsNorm": "rms", "RmsNormFp32": "rms"}

# Our name for each (grid_indexing, grid_offset, rotate_half) of `RotaryEmbeddingCat`.
_AXIAL_STYLES = {
    ("xy", 0, False): "naver",
    ("xy", 1, False): "perception",
    ("ij", 0, False): "eva",
    ("ij", 0, True): "qwen",
}

# For each rotary class: our settings, and the only values of its options that they describe.
_ROTARY: dict[str, tuple[dict[str, str], dict[str, Any]]] = {
    "RotaryEmbeddingCat": ({"pos_encoding": "rope"}, {"in_pixels": False, "grid_type": "index"}),
    "RotaryEmbeddingMixed": ({"pos_encoding": "rope_mixed"}, {"grid_indexing": "xy"}),
    "RotaryEmbeddingDinoV3": (
        {"pos_encoding": "rope", "rope_style": "dinov3"},
        {
            "grid_indexing": "ij",
            "normalize_coords": "separate",
            "grid_offset": 0,
            "min_period": None,
            "rotate_half": True,
        },
    ),
}


def plan(model: Any) -> tuple[dict[str, Any], Layout]:
    """The settings of `model`'s architecture, and where it keeps its weights."""
    settings = _embedding(model) | _position(model) | _readout(model)
    blocks = [_block(block, settings) for block in model.blocks]
    if len({tuple(block.items()) for block in blocks}) != 1:
        raise ValueError("Only a model whose blocks are all alike is supported.")
    settings |= blocks[0] | {"n_layers": len(blocks)} | _norms(model)
    if _has(model, "attn_pool"):
        settings |= _attention_pool(model, settings)

    layout, block = _LAYOUT, model.blocks[0]
    if kind(block) == "EvaBlock":
        layout = replace(layout, gains=("gamma_1", "gamma_2"))
    if block.attn.qkv is None:
        layout = replace(layout, qkv=("attn.q_proj", "attn.k_proj", "attn.v_proj"))
    if kind(block.mlp) == "SwiGLU":
        layout = replace(layout, up=("mlp.fc1_g", "mlp.fc1_x"))
    if settings["pool_before_norm"]:
        layout = replace(layout, ln_final="fc_norm")
    if settings["distillation_token"]:
        layout = replace(layout, head=("head", "head_dist"))
    if kind(getattr(model, "rope", None)) == "RotaryEmbeddingMixed":
        layout = replace(layout, position=_mixed_frequencies)
    return settings, layout


def _has(owner: object, name: str) -> bool:
    return not isinstance(getattr(owner, name, None), nn.Identity | None)


def _refuse_parts(owner: object, **options: str) -> None:
    for name, option in options.items():
        if _has(owner, name):
            raise unsupported(option, True)


def _embedding(model: Any) -> dict[str, Any]:
    embed = model.patch_embed
    require_kind("embed_layer", embed, "PatchEmbed")
    conv = embed.proj
    return {
        "patch_size": patch_size(conv),
        "d_model": conv.out_channels,
        "class_token": _has(model, "cls_token"),
        "distillation_token": _has(model, "dist_token"),
        "n_registers": model.reg_token.shape[1] if _has(model, "reg_token") else 0,
        "ln_patch": _has(embed, "norm"),
        "ln_pre": _has(model, "norm_pre"),
    }


def _position(model: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {"pos_encoding": "none"}
    if _has(model, "rope"):
        require_kind("rope_type", model.rope, *_ROTARY)
        ours, required = _ROTARY[kind(model.rope)]
        for option, only in required.items():
            if (value := getattr(model.rope, option, only)) != only:
                raise unsupported(f"The rotary embedding's {option}", value)
        settings |= ours | {"rope_base": float(model.rope.temperature)}
        if kind(model.rope) == "RotaryEmbeddingCat":
            settings |= _axial_style(model.rope)
    if _has(model, "pos_embed"):
        rotary = settings["pos_encoding"]
        settings |= {
            "pos_encoding": "learned" if rotary == "none" else ("learned", rotary),
            "prefix_position": "zero" if model.no_embed_class else "learned",
            "table_grid": tuple(model.patch_embed.grid_size),
            "table_antialias": True,
        }
    return settings


def _axial_style(rope: Any) -> dict[str, Any]:
    options = rope.grid_indexing, rope.grid_offset, getattr(rope, "rotate_half", False)
    if options not in _AXIAL_STYLES:
        raise unsupported(
            "The rotary embedding's (grid_indexing, grid_offset, rotate_half)", options
        )
    return {"rope_style": _AXIAL_STYLES[options], "rope_grid": rope.ref_feat_shape}


def _mixed_frequencies(cfg: HookedViTConfig, stored: Stored) -> Weights:
    column_row = stored.take("rope.freqs", 2, cfg.n_layers, cfg.n_heads, cfg.d_head // 2)
    return {"position.schemes.rope_mixed.table": column_row.flip(0).transpose(0, 1)}


def _readout(model: Any) -> dict[str, Any]:
    require_kind("head", model.head, "Linear", "Identity")
    n_classes = getattr(model.head, "out_features", 0)
    pool = model.global_pool
    if not pool and not n_classes:  # timm returns every token, and we return pooled features
        pool = "token" if _has(model, "cls_token") else "avg"
    if _has(model, "attn_pool"):  # which timm then applies, whatever `global_pool` says
        pool = "map"
    elif pool not in ("token", "avg"):
        raise unsupported("global_pool", pool)
    if pool == "avg" and getattr(model, "pool_include_prefix", False):
        raise unsupported("pool_include_prefix", True)
    if _has(model, "norm"):
        _refuse_parts(model, fc_norm="Beside a final norm, use_fc_norm")
    settings = {
        "n_classes": n_classes,
        "pooling": {"token": "class", "avg": "mean", "map": "attention"}[pool],
        "pool_before_norm": _has(model, "fc_norm"),
        "ln_final": _has(model, "norm") or _has(model, "fc_norm"),
    }
    if _has(model, "dist_token"):
        _refuse_parts(model, fc_norm="In a distilled model, fc_norm", attn_pool="attn_pool")
        settings |= {"pooling": "distilled", "d_projection": 0 if n_classes else model.embed_dim}
    return settings


def _attention_pool(model: Any, settings: dict[str, Any]) -> dict[str, Any]:
    pool = model.attn_pool
    require_kind("attn_pool", pool, "AttentionPoolLatent")
    require_kind("The pooling's q_proj", pool.q, "Linear")
    require_kind("The pooling's MLP", pool.mlp, "Mlp")
    _refuse_parts(pool, pos_embed="The pooling's pos_embed", q_norm="The pooling's qk_norm")
    the_same("activation", [settings["activation"], activation(pool.mlp.act)])
    if pool.scale != pool.head_dim**-0.5 or pool.pool not in ("token", "avg"):
        raise unsupported("The pooling's (scale, pool_type)", (pool.scale, pool.pool))
    if model.num_prefix_tokens and not getattr(model, "pool_include_prefix", True):
        raise unsupported("With prefix tokens and global_pool='map', pool_include_prefix", False)
    return {"n_pool_heads": pool.num_heads, "d_pool_mlp": pool.mlp.fc2.in_features}


def _block(block: Any, settings: dict[str, Any]) -> dict[str, Any]:
    require_kind("block_fn", block, "Block", "EvaBlock")
    attn, mlp = block.attn, block.mlp
    require_kind("attn_layer", attn, "Attention", "AttentionRope", "EvaAttention")
    _refuse_parts(attn, q_norm="qk_norm", k_norm="qk_norm", gate="gated")
    if getattr(attn, "num_kv_groups", 1) != 1:
        raise unsupported("num_kv_heads", attn.num_kv_heads)
    if attn.scale != (settings["d_model"] // attn.num_heads) ** -0.5:
        raise unsupported("The attention's scale", attn.scale)
    # The attention pairs the channels, whatever the rotary embedding says.
    halves = getattr(attn, "rotate_half", False)
    if "rope_base" in settings and halves != (settings.get("rope_style") in ("dinov3", "qwen")):
        raise unsupported("The attention's rotate_half", halves)

    require_kind("mlp_layer", mlp, "Mlp", "GluMlp", "SwiGLU")
    if getattr(mlp, "gate_last", False):
        raise unsupported("The MLP's gate_last", True)

    layer_scale = _has(block, "ls1") or _has(block, "gamma_1")
    if layer_scale != (_has(block, "ls2") or _has(block, "gamma_2")):
        raise unsupported("attn_only_layer_scale", True)
    return {
        "n_heads": attn.num_heads,
        "d_mlp": mlp.fc2.in_features,
        "gated_mlp": kind(mlp) != "Mlp",
        "activation": activation(mlp.act),
        "ln_attn": _has(attn, "norm"),
        "ln_mlp": _has(mlp, "norm"),
        "layer_scale": layer_scale,
    }


def _norms(model: Any) -> dict[str, Any]:
    optional = [(model, name) for name in ("norm_pre", "norm", "fc_norm")]
    optional += [(model.patch_embed, "norm")]
    optional += [(part, "norm") for block in model.blocks for part in (block.attn, block.mlp)]
    norms = [getattr(owner, name) for owner, name in optional if _has(owner, name)]
    norms += [norm for block in model.blocks for norm in (block.norm1, block.norm2)]
    norms += (
        [model.attn_pool.norm]
        if kind(getattr(model, "attn_pool", None)) == "AttentionPoolLatent"
        else []
    )
    for norm in norms:
        require_kind("norm_layer", norm, *_NORMS)
    return {
        "norm": the_same("kind of norm", (_NORMS[kind(norm)] for norm in norms)),
        "ln_eps": the_same("LayerNorm eps", (float(norm.eps) for norm in norms)),
    }
