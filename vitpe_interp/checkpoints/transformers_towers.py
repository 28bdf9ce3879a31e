"""The families in transformers' format that were trained beside text: their vision towers."""

import math
from dataclasses import replace
from typing import Any

from vitpe_interp.checkpoints.layout import Layout, PoolLayout, unsupported
from vitpe_interp.checkpoints.processors import FIXED_GRID
from vitpe_interp.checkpoints.transformers_family import Family, Options, Plan, Tensors, classifies

_CLIP = Layout(
    patch_embed="embeddings.patch_embedding",
    class_token="embeddings.class_embedding",
    token_axes=(),
    table="embeddings.position_embedding.weight",
    table_axes=(),
    ln_pre="pre_layrnorm",  # spelled so on disk
    block="encoder.layers.{}.",
    ln1="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.out_proj",
    ln2="layer_norm2",
    up=("mlp.fc1",),
    down="mlp.fc2",
    ln_final="post_layernorm",
    head=("classifier",),
    projection="visual_projection",
    absent=("embeddings.patch_embedding.bias", "visual_projection.bias"),
    unused=("embeddings.position_ids", "text_model.*", "text_projection.*", "logit_scale"),
)


_SIGLIP = replace(
    _CLIP,
    pool=PoolLayout(
        query="head.probe",
        qkv="head.attention.in_proj_",
        out="head.attention.out_proj",
        ln="head.layernorm",
        up="head.mlp.fc1",
        down="head.mlp.fc2",
    ),
    absent=(),
    unused=("embeddings.position_ids", "text_model.*", "logit_scale", "logit_bias"),
)


_AIMV2 = Layout(
    patch_embed="embeddings.patch_embed",
    ln_patch="embeddings.rms_norm",
    table="embeddings.position_embedding.weight",
    table_axes=(),
    block="encoder.layers.{}.",
    ln1="rms_norm1",
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    out="attention.out_proj",
    ln2="rms_norm2",
    up=("ffn.gate_proj", "ffn.up_proj"),
    down="ffn.down_proj",
    ln_final="rms_norm",
    pool=PoolLayout(
        query="head.cls_token", kv=("head.k_proj", "head.v_proj"), out="head.output_proj"
    ),
    projection="visual_projection",
    unused=_CLIP.unused,
)

_PIXTRAL = Layout(
    patch_embed="patch_conv",
    ln_pre="ln_pre",
    block="transformer.layers.{}.",
    ln1="attention_norm",
    qkv=_AIMV2.qkv,
    out="attention.o_proj",
    ln2="ffn_norm",
    up=("feed_forward.gate_proj", "feed_forward.up_proj"),
    down="feed_forward.down_proj",
    absent=("*.bias",),
)

_QWEN2_5 = Layout(
    patch_embed="patch_embed.proj",
    block="blocks.{}.",
    ln1="norm1",
    qkv=("attn.qkv",),
    out="attn.proj",
    ln2="norm2",
    up=("mlp.gate_proj", "mlp.up_proj"),
    down="mlp.down_proj",
    ln_final="merger.ln_q",
    merger=("merger.mlp.0", "merger.mlp.2"),
    absent=("patch_embed.proj.bias",),
)

_QWEN3 = replace(
    _QWEN2_5,
    table="pos_embed.weight",
    table_axes=(),
    up=("mlp.linear_fc1",),
    down="mlp.linear_fc2",
    ln_final="merger.norm",
    merger=("merger.linear_fc1", "merger.linear_fc2"),
    absent=(),
    unused=("deepstack_merger_list.*",),  # they read the stream, and write nothing to it
)

_RMS_GATED = {"norm": "rms", "gated_mlp": True, "class_token": False}


def _clip(options: Options, tensors: Tensors) -> Plan:
    if classifies(options, tensors):
        settings = {"ln_pre": True, "pooling": "mean", "ln_final": False}
        return settings, replace(_CLIP, unused=(*_CLIP.unused, "post_layernorm.*"))
    projection = tensors.get("visual_projection.weight")
    if projection is not None:
        return {"ln_pre": True, "d_projection": len(projection)}, _CLIP
    has_one = options["architecture"] in ("CLIPModel", "CLIPVisionModelWithProjection")
    return {"ln_pre": True, "d_projection": options["projection_dim"] if has_one else 0}, _CLIP


def _siglip(options: Options, tensors: Tensors) -> Plan:
    settings: dict[str, Any] = {"class_token": False, "pooling": "mean"}
    if classifies(options, tensors):
        return settings, replace(_SIGLIP, unused=(*_SIGLIP.unused, "head.*"))
    if options["vision_use_head"]:
        settings |= {"pooling": "attention", "d_pool_mlp": options["intermediate_size"]}
    return settings, _SIGLIP


def _aimv2(options: Options, tensors: Tensors) -> Plan:
    settings = _RMS_GATED | {
        "ln_patch": True,
        "pooling": "attention" if options["use_head"] else "mean",
    }
    if options["is_native"]:
        settings |= {"pos_encoding": "sincos", "sincos_style": "mae", "table_grid": None}
    if (projection := tensors.get("visual_projection.weight")) is not None:
        settings["d_projection"] = len(projection)
    elif options["architecture"] == "Aimv2Model":
        raise ValueError("The weight visual_projection.weight is missing.")
    absent = ["visual_projection.bias"]
    absent += [] if options["qkv_bias"] else ["*.attention.*.bias", "head.[kv]_proj.bias"]
    absent += [] if options["mlp_bias"] else ["*.ffn.*.bias"]
    return settings, replace(_AIMV2, absent=tuple(absent))


def _rotary_at_any_size(options: Options, style: str) -> dict[str, Any]:
    """The settings of a tower that has no native size."""
    rope = options.get("rope_scaling") or options.get("rope_parameters") or {}
    if (kind := rope.get("rope_type", rope.get("type", "axial"))) not in ("axial", "default"):
        raise unsupported("rope_type", kind)
    return {
        "image_size": [FIXED_GRID * options["patch_size"]] * 2,
        "table_grid": None,
        "class_token": False,
        "pos_encoding": "rope",
        "rope_style": style,
        "rope_base": rope.get("rope_theta", options.get("rope_theta", 10000.0)),
    }


def _pixtral(options: Options, tensors: Tensors) -> Plan:
    own = {"ln_pre": True, "ln_final": False, "ln_eps": 1e-5, "pooling": "mean"}
    return _RMS_GATED | _rotary_at_any_size(options, "pixtral") | own, _PIXTRAL


def _qwen(options: Options, layout: Layout, own: dict[str, Any]) -> Plan:
    shared = {
        "ln_eps": 1e-6,
        "pooling": "merger",
        "merge_size": options["spatial_merge_size"],
        "d_merged": options["out_hidden_size"],
    }
    settings = _rotary_at_any_size(options, "qwen") | shared | own
    return settings, replace(layout, n_frames=options["temporal_patch_size"])


def _qwen2_5(options: Options, tensors: Tensors) -> Plan:
    merge, layers = options["spatial_merge_size"], range(options["depth"])
    own = {
        "window": options["window_size"] // merge // options["patch_size"] * merge,
        "global_layers": [layer for layer in layers if layer in options["fullatt_block_indexes"]],
    }
    return _qwen(options, _QWEN2_5, _RMS_GATED | own)


def _qwen3(options: Options, tensors: Tensors) -> Plan:
    own = {
        "pos_encoding": ("learned", "rope"),
        "table_grid": [math.isqrt(options["num_position_embeddings"])] * 2,
        "table_interpolation": "bilinear",
        "table_align_corners": True,
    }
    return _qwen(options, _QWEN3, own)


_CLIP_FAMILY = Family(
    root="vision_model.",
    processor="CLIP",
    defaults={
        "patch_size": 32,
        "hidden_act": "quick_gelu",
        "layer_norm_eps": 1e-5,
        "projection_dim": 512,
    },
    plan=_clip,
)
_SIGLIP_FAMILY = Family(
    root="vision_model.",
    processor="Siglip",
    defaults={"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6, "vision_use_head": True},
    plan=_siglip,
)
_AIMV2_FAMILY = Family(
    root="vision_model.",
    processor="CLIP",
    defaults={
        "hidden_size": 1024,
        "intermediate_size": 2816,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "patch_size": 14,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "qkv_bias": False,
        "mlp_bias": False,
        "use_head": True,
        "is_native": False,
    },
    aliases={"layer_norm_eps": "rms_norm_eps"},
    plan=_aimv2,
)
_QWEN_DEFAULTS = {
    "num_heads": 16,
    "in_channels": 3,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "out_hidden_size": 3584,
}
_QWEN3_FAMILY = Family(
    root="visual.",
    processor="Qwen2VL",
    defaults=_QWEN_DEFAULTS
    | {
        "depth": 27,
        "hidden_size": 1152,
        "hidden_act": "gelu_pytorch_tanh",
        "intermediate_size": 4304,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": [8, 16, 24],
    },
    aliases={
        "num_hidden_layers": "depth",
        "num_attention_heads": "num_heads",
        "num_channels": "in_channels",
    },
    plan=_qwen3,
)

TOWERS = {
    "clip": _CLIP_FAMILY,
    "clip_vision_model": _CLIP_FAMILY,
    "siglip": _SIGLIP_FAMILY,
    "siglip_vision_model": _SIGLIP_FAMILY,
    "aimv2": _AIMV2_FAMILY,
    "aimv2_vision_model": _AIMV2_FAMILY,
    "pixtral": Family(
        root="vision_encoder.",
        processor="Pixtral",
        defaults={
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "num_hidden_layers": 24,
            "num_attention_heads": 16,
            "image_size": 1024,
        },
        plan=_pixtral,
    ),
    "qwen2_5_vl_vision": replace(
        _QWEN3_FAMILY,
        defaults=_QWEN_DEFAULTS
        | {
            "depth": 32,
            "hidden_size": 3584,
            "hidden_act": "silu",
            "intermediate_size": 3420,
            "patch_size": 14,
            "window_size": 112,
            "fullatt_block_indexes": [7, 15, 23, 31],
        },
        plan=_qwen2_5,
    ),
    "qwen3_vl_vision": _QWEN3_FAMILY,
    "qwen3_vl_moe_vision": _QWEN3_FAMILY,
}
