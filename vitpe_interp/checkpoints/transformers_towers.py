"""The families in transformers' format that were trained beside text: their vision towers."""

from dataclasses import replace
from typing import Any

from vitpe_interp.checkpoints.layout import Layout, PoolLayout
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
        qkv=("head.attention.in_proj_",),
        out="head.attention.out_proj",
        ln="head.layernorm",
        up="head.mlp.fc1",
        down="head.mlp.fc2",
    ),
    absent=(),
    unused=("embeddings.position_ids", "text_model.*", "logit_scale", "logit_bias"),
)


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

TOWERS = {
    "clip": _CLIP_FAMILY,
    "clip_vision_model": _CLIP_FAMILY,
    "siglip": _SIGLIP_FAMILY,
    "siglip_vision_model": _SIGLIP_FAMILY,
}
