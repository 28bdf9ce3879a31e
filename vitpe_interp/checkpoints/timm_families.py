"""timm's `VisionTransformer` and `Eva` (its RoPE ViTs and DINOv3), read from the modules.

timm's config names an architecture and no more, so the settings come from looking at a module.
Only parts whose computation we know pass: anything else is refused by name.
"""

from dataclasses import replace
from typing import Any

from torch import nn

from vitpe_interp.checkpoints.layout import Layout, Stored, Weights, unsupported
from vitpe_interp.config import HookedViTConfig

CLASSES = ("VisionTransformer", "VisionTransformerDistilled", "Eva")

_LAYOUT = Layout(
    patch_embed="patch_embed.proj",
    class_token="cls_token",
    distillation_token="dist_token",
    registers="reg_token",
    table="pos_embed",
    ln_pre="norm_pre",
    block="blocks.{}.",
    ln1="norm1",
    qkv=("attn.qkv",),
    out="attn.proj",
    ln2="norm2",
    up=("mlp.fc1",),
    down="mlp.fc2",
    gains=("ls1.gamma", "ls2.gamma"),
    ln_final="norm",
    head=("head",),
    absent=("*.bias",),  # `timm_format` has already compared the keys with the module's own
)

_ACTIVATIONS = {
    "GELU": "gelu",
    "GELUTanh": "gelu_tanh",
    "QuickGELU": "quick_gelu",
    "ReLU": "relu",
    "SiLU": "silu",
    "Swish": "silu",
}

# For each rotary class: our settings, and the only values of its options that they describe.
_ROTARY: dict[str, tuple[dict[str, str], dict[str, Any]]] = {
    "RotaryEmbeddingCat": (
        {"pos_encoding": "rope"},
        {
            "grid_indexing": "xy",
            "ref_feat_shape": None,
            "grid_offset": 0,
            "in_pixels": False,
            "grid_type": "index",
            "rotate_half": False,
        },
    ),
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
    settings |= blocks[0] | {"n_layers": len(blocks), "ln_eps": _epsilon(model)}

    layout, block = _LAYOUT, model.blocks[0]
    if _kind(block) == "EvaBlock":
        layout = replace(layout, gains=("gamma_1", "gamma_2"))
    if block.attn.qkv is None:
        layout = replace(layout, qkv=("attn.q_proj", "attn.k_proj", "attn.v_proj"))
    if _kind(block.mlp) == "SwiGLU":
        layout = replace(layout, up=("mlp.fc1_g", "mlp.fc1_x"))
    if settings["pool_before_norm"]:
        layout = replace(layout, ln_final="fc_norm")
    if settings["distillation_token"]:
        layout = replace(layout, head=("head", "head_dist"))
    if _kind(getattr(model, "rope", None)) == "RotaryEmbeddingMixed":
        layout = replace(layout, position=_mixed_frequencies)
    return settings, layout


def _kind(part: object) -> str:
    """A part's class name. One from outside torch and timm gets its module's name too."""
    cls = type(part)
    known = cls.__module__.partition(".")[0] in ("torch", "timm")
    return cls.__name__ if known else f"{cls.__module__}.{cls.__name__}"


def _has(owner: object, name: str) -> bool:
    return not isinstance(getattr(owner, name, None), nn.Identity | None)


def _require_kind(option: str, part: object, *kinds: str) -> None:
    if _kind(part) not in kinds:
        raise unsupported(option, _kind(part))


def _refuse_parts(owner: object, **options: str) -> None:
    for name, option in options.items():
        if _has(owner, name):
            raise unsupported(option, True)


def _embedding(model: Any) -> dict[str, Any]:
    embed = model.patch_embed
    _require_kind("embed_layer", embed, "PatchEmbed")
    _refuse_parts(embed, norm="embed_norm_layer")
    conv = embed.proj
    if conv.in_channels != 3:
        raise unsupported("in_chans", conv.in_channels)
    if conv.kernel_size[0] != conv.kernel_size[1]:
        raise unsupported("patch_size", conv.kernel_size)
    if conv.stride != conv.kernel_size or any(conv.padding):
        raise unsupported("The patch projection's (stride, padding)", (conv.stride, conv.padding))
    return {
        "patch_size": conv.kernel_size[0],
        "d_model": conv.out_channels,
        "class_token": _has(model, "cls_token"),
        "distillation_token": _has(model, "dist_token"),
        "n_registers": model.reg_token.shape[1] if _has(model, "reg_token") else 0,
        "ln_pre": _has(model, "norm_pre"),
    }


def _position(model: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {"pos_encoding": "none"}
    if _has(model, "rope"):
        _require_kind("rope_type", model.rope, *_ROTARY)
        ours, required = _ROTARY[_kind(model.rope)]
        for option, only in required.items():
            if (value := getattr(model.rope, option, only)) != only:
                raise unsupported(f"The rotary embedding's {option}", value)
        settings |= ours | {"rope_base": float(model.rope.temperature)}
    if _has(model, "pos_embed"):
        rotary = settings["pos_encoding"]
        settings |= {
            "pos_encoding": "learned" if rotary == "none" else ("learned", rotary),
            "prefix_position": "zero" if model.no_embed_class else "learned",
            "table_grid": tuple(model.patch_embed.grid_size),
            "table_antialias": True,
        }
    return settings


def _mixed_frequencies(cfg: HookedViTConfig, stored: Stored) -> Weights:
    column_row = stored.take("rope.freqs", 2, cfg.n_layers, cfg.n_heads, cfg.d_head // 2)
    return {"position.schemes.rope_mixed.table": column_row.flip(0).transpose(0, 1)}


def _readout(model: Any) -> dict[str, Any]:
    _require_kind("head", model.head, "Linear", "Identity")
    n_classes = getattr(model.head, "out_features", 0)
    pool = model.global_pool
    if not pool and not n_classes:  # timm returns every token, and we return pooled features
        pool = "token" if _has(model, "cls_token") else "avg"
    if pool not in ("token", "avg"):
        raise unsupported("global_pool", pool)
    _refuse_parts(model, attn_pool="attn_pool")
    if pool == "avg" and getattr(model, "pool_include_prefix", False):
        raise unsupported("pool_include_prefix", True)
    if _has(model, "norm"):
        _refuse_parts(model, fc_norm="Beside a final norm, use_fc_norm")
    settings = {
        "n_classes": n_classes,
        "pooling": "class" if pool == "token" else "mean",
        "pool_before_norm": _has(model, "fc_norm"),
        "ln_final": _has(model, "norm") or _has(model, "fc_norm"),
    }
    if _has(model, "dist_token"):
        _refuse_parts(model, fc_norm="In a distilled model, fc_norm")
        settings |= {"pooling": "distilled", "d_projection": 0 if n_classes else model.embed_dim}
    return settings


def _block(block: Any, settings: dict[str, Any]) -> dict[str, Any]:
    _require_kind("block_fn", block, "Block", "EvaBlock")
    attn, mlp = block.attn, block.mlp
    _require_kind("attn_layer", attn, "Attention", "AttentionRope", "EvaAttention")
    _refuse_parts(attn, q_norm="qk_norm", k_norm="qk_norm", norm="scale_attn_norm", gate="gated")
    if getattr(attn, "num_kv_groups", 1) != 1:
        raise unsupported("num_kv_heads", attn.num_kv_heads)
    if attn.scale != (settings["d_model"] // attn.num_heads) ** -0.5:
        raise unsupported("The attention's scale", attn.scale)
    # The attention pairs the channels, whatever the rotary embedding says.
    halves = getattr(attn, "rotate_half", False)
    if "rope_base" in settings and halves != (settings.get("rope_style") == "dinov3"):
        raise unsupported("The attention's rotate_half", halves)

    _require_kind("mlp_layer", mlp, "Mlp", "GluMlp", "SwiGLU")
    _refuse_parts(mlp, norm="scale_mlp_norm")
    if getattr(mlp, "gate_last", False):
        raise unsupported("The MLP's gate_last", True)
    _require_kind("act_layer", mlp.act, *_ACTIVATIONS)
    tanh = getattr(mlp.act, "approximate", None) == "tanh"

    layer_scale = _has(block, "ls1") or _has(block, "gamma_1")
    if layer_scale != (_has(block, "ls2") or _has(block, "gamma_2")):
        raise unsupported("attn_only_layer_scale", True)
    return {
        "n_heads": attn.num_heads,
        "d_mlp": mlp.fc2.in_features,
        "gated_mlp": _kind(mlp) != "Mlp",
        "activation": "gelu_tanh" if tanh else _ACTIVATIONS[_kind(mlp.act)],
        "layer_scale": layer_scale,
    }


def _epsilon(model: Any) -> float:
    norms = [getattr(model, name) for name in ("norm_pre", "norm", "fc_norm") if _has(model, name)]
    norms += [norm for block in model.blocks for norm in (block.norm1, block.norm2)]
    for norm in norms:
        _require_kind("norm_layer", norm, "LayerNorm", "LayerNormFp32")
    if len(values := {float(norm.eps) for norm in norms}) > 1:
        raise unsupported("More than one LayerNorm eps", sorted(values))
    return values.pop()
