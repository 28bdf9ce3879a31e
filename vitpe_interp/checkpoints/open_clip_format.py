"""Reading open_clip's image towers: its own ViT, or a trunk of timm. Files need no open_clip."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from vitpe_interp.checkpoints import live, timm_format
from vitpe_interp.checkpoints.files import Files
from vitpe_interp.checkpoints.layout import (
    Layout,
    Weights,
    convert,
    unsupported,
    with_own_preprocessing,
)
from vitpe_interp.checkpoints.processors import OPENAI
from vitpe_interp.config import HookedViTConfig, Preprocessing, height_width

CONFIG = "open_clip_config.json"
CLASSES = ("CLIP", "CustomTextCLIP", "VisionTransformer", "TimmModel")

_WEIGHT_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")

_LAYOUT = Layout(
    patch_embed="conv1",
    class_token="class_embedding",
    token_axes=(),
    table="positional_embedding",
    table_axes=(),
    ln_pre="ln_pre",
    block="transformer.resblocks.{}.",
    ln1="ln_1",
    qkv=("attn.in_proj_",),
    out="attn.out_proj",
    ln2="ln_2",
    up=("mlp.c_fc",),
    down="mlp.c_proj",
    gains=("ls_1.gamma", "ls_2.gamma"),
    ln_final="ln_post",
    projection="proj",
    absent=("conv1.bias", "proj.bias"),
)

# What `vision_cfg` may leave out.
_DEFAULTS: dict[str, Any] = {
    "layers": 12,
    "width": 768,
    "head_width": 64,
    "mlp_ratio": 4.0,
    "patch_size": 16,
    "image_size": 224,
    "ls_init_value": None,
    "no_ln_pre": False,
    "final_ln_after_pool": False,
    "pool_type": "tok",
    "act_kwargs": None,
    "norm_kwargs": None,
    "timm_model_name": None,
    "timm_pool": "avg",
    "timm_proj": "linear",
    "timm_proj_bias": False,
    "timm_model_kwargs": None,
}
# These act only in training, or show in the weights. Any other option must be off.
_IGNORED = (
    *("patch_dropout", "timm_drop", "timm_drop_path", "timm_model_pretrained", "output_tokens"),
    *("pos_embed_type", "attn_pooler_queries", "attn_pooler_heads"),
)
_POOLING = {"tok": "class", "avg": "mean"}

_PARTS = {
    "conv1": "Conv2d",
    "patch_dropout": "PatchDropout Identity",
    "ln_pre": "LayerNorm LayerNormFp32 Identity",
    "*.attn.ln_*": "Identity",
    "*ln_*": "LayerNorm LayerNormFp32",
    "transformer": "Transformer",
    "transformer.resblocks": "ModuleList",
    "*.attn": "Attention MultiheadAttention",
    "*_drop": "Dropout Identity",
    "*.ls_?": "LayerScale Identity",
    "*.mlp": "Sequential",
    "*.mlp.gelu": "GELU QuickGELU",
    "*.mlp.c_fc": "Linear",
    "*.mlp.c_proj": "Linear",
    "*.out_proj": "Linear NonDynamicallyQuantizableLinear",
    "transformer.resblocks.*": "ResidualAttentionBlock",
}


def require_supported(config: Mapping[str, Any]) -> dict[str, Any]:
    """The options of the image tower in an `open_clip_config.json`, if we implement them."""
    options: dict[str, Any] = _DEFAULTS | config["model_cfg"]["vision_cfg"]
    if options.get("image_seq_len") or "naflex" in (options["timm_model_name"] or ""):
        raise ValueError("NaFlex, which pads images of mixed grids into a batch, is not supported.")
    for option, value in options.items():
        if option not in (*_DEFAULTS, *_IGNORED) and value and value != "default":
            raise unsupported(option, value)
    if (name := options["timm_model_name"]) is None:
        if not isinstance(options["layers"], int):
            raise ValueError("Its image tower is a ResNet, which is not supported.")
    elif not timm_format.is_vit(name):
        raise unsupported("timm_model_name", name)
    elif options["timm_proj"] == "mlp" or options["timm_pool"] in ("abs_attn", "rot_attn"):
        raise unsupported("(timm_pool, timm_proj)", (options["timm_pool"], options["timm_proj"]))
    return options


def read_open_clip(config: Mapping[str, Any], files: Files) -> tuple[HookedViTConfig, Weights]:
    """Our config and weights, from a folder or repository in open_clip's format."""
    options, model = require_supported(config), config["model_cfg"]
    tensors = files.tensors(*_WEIGHT_FILES, under=r"visual\.")
    if options["timm_model_name"]:
        trunk, has_proj = _skeleton(options, model["embed_dim"]), options["timm_proj"] == "linear"
        projection = (model["embed_dim"], options["timm_proj_bias"]) if has_proj else None
        cfg, weights = _from_trunk(trunk, options["image_size"], projection, tensors)
    else:
        cfg, weights = _from_vit(_settings_in(options, model), tensors)
    return _with_preprocessing(
        cfg, options["image_size"], config.get("preprocess_cfg") or {}
    ), weights


def from_open_clip(tower: Any) -> tuple[HookedViTConfig, Weights]:
    """Our config and weights, from a live image tower."""
    live.require_kind("Its image tower", tower, "VisionTransformer", "TimmModel")
    if live.kind(tower) == "TimmModel":
        live.require_parts(tower.head, {"drop": "Dropout", "proj": "Linear"})
        proj = getattr(tower.head, "proj", None)
        projection = None if proj is None else (proj.out_features, proj.bias is not None)
        cfg, weights = _from_trunk(tower.trunk, tower.image_size, projection, tower.state_dict())
        timm_format.require_fresh_buffers(tower.trunk)
    else:
        cfg, weights = _from_vit(_settings_of(tower), tower.state_dict())
    if not hasattr(tower, "preprocess_cfg"):
        reason = "It has no preprocess_cfg, which is where open_clip keeps that."
        return replace(cfg, why_no_preprocessing=reason), weights
    given = tower.preprocess_cfg
    return _with_preprocessing(cfg, given.get("size", tower.image_size), given), weights


def _settings_in(options: Mapping[str, Any], model: Mapping[str, Any]) -> dict[str, Any]:
    tanh = (options["act_kwargs"] or {}).get("approximate") == "tanh"
    return {
        "image_size": options["image_size"],
        "patch_size": live.the_same("patch side", height_width(options["patch_size"])),
        "d_model": options["width"],
        "n_layers": options["layers"],
        "n_heads": options["width"] // options["head_width"],
        "d_mlp": int(options["width"] * options["mlp_ratio"]),
        "pooling": options["pool_type"],
        "pool_before_norm": options["final_ln_after_pool"],
        "d_projection": model["embed_dim"],
        "ln_pre": not options["no_ln_pre"],
        "ln_eps": (options["norm_kwargs"] or {}).get("eps", 1e-5),
        "activation": "quick_gelu" if model.get("quick_gelu") else "gelu_tanh" if tanh else "gelu",
        "layer_scale": options["ls_init_value"] is not None,
    }


def _settings_of(tower: Any) -> dict[str, Any]:
    if tower.attn_pool is not None:
        raise unsupported("attentional_pool", True)
    live.require_parts(tower, _PARTS)
    blocks = list(tower.transformer.resblocks)
    for attn in (block.attn for block in blocks):
        if getattr(attn, "scale", attn.head_dim**-0.5) != attn.head_dim**-0.5:
            raise unsupported("The attention's scale", attn.scale)
    return {
        "image_size": tower.image_size,
        "patch_size": live.patch_size(tower.conv1),
        "d_model": tower.conv1.out_channels,
        "n_layers": len(blocks),
        "n_heads": live.the_same("num_heads", (block.attn.num_heads for block in blocks)),
        "d_mlp": blocks[0].mlp.c_fc.out_features,
        "pooling": tower.pool_type,
        "pool_before_norm": tower.final_ln_after_pool,
        "d_projection": 0 if tower.proj is None else tower.proj.shape[1],
        "ln_pre": live.kind(tower.ln_pre) != "Identity",
        "ln_eps": live.the_same(
            "LayerNorm eps", (m.eps for m in tower.modules() if hasattr(m, "eps"))
        ),
        "activation": live.the_same("activation", (live.activation(b.mlp.gelu) for b in blocks)),
        "layer_scale": live.kind(blocks[0].ls_1) != "Identity",
    }


def _from_vit(
    settings: dict[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[HookedViTConfig, Weights]:
    if settings["pooling"] not in _POOLING:
        raise unsupported("pool_type", settings["pooling"])
    size = timm_format.whole_patches(settings["image_size"], settings["patch_size"])
    own: dict[str, Any] = {
        "image_size": size,
        "pooling": _POOLING[settings["pooling"]],
        "table_antialias": True,
    }
    cfg, stored = HookedViTConfig(**settings | own, n_classes=0), dict(tensors)
    if "proj" in stored:
        stored["proj.weight"] = stored.pop("proj").T
    return cfg, convert(cfg, _LAYOUT, stored)


def _skeleton(options: Mapping[str, Any], embed_dim: int) -> Any:
    """The trunk as open_clip builds it, with no memory behind its weights."""
    name, pool = options["timm_model_name"].partition(".")[0], options["timm_pool"]
    arguments = dict(options["timm_model_kwargs"] or {})
    if options["timm_proj"] != "linear":
        n_outputs = 0 if options["timm_proj"] == "none" else embed_dim
        arguments |= {"num_classes": n_outputs, "global_pool": pool}
    trunk: Any = timm_format.skeleton({"architecture": name, "model_args": arguments}, {})
    if options["timm_proj"] == "linear":
        trunk.reset_classifier(0, pool or None)
    return trunk


def _from_trunk(
    trunk: Any, size: Any, projection: tuple[int, bool] | None, tensors: Mapping[str, Tensor]
) -> tuple[HookedViTConfig, Weights]:
    """`projection` is the width of a map after the trunk, and whether it has a bias."""
    stored = {key.removeprefix("trunk."): tensor for key, tensor in tensors.items()}
    width, has_bias = projection or (0, False)
    added = ["head.proj.weight"] * bool(width) + ["head.proj.bias"] * has_bias
    settings, layout, stored = timm_format.checked_plan(trunk, stored, added)
    # Without such a map, the trunk's own head is the projection.
    own: dict[str, Any] = {"n_classes": 0, "d_projection": width or settings["n_classes"]}
    size = timm_format.whole_patches(size, settings["patch_size"], trunk)
    cfg = HookedViTConfig(**settings | own, image_size=size)
    return cfg, convert(cfg, replace(layout, projection="head.proj" if width else "head"), stored)


def _with_preprocessing(
    cfg: HookedViTConfig, size: Any, given: Mapping[str, Any]
) -> HookedViTConfig:
    options = {key: value for key, value in given.items() if value is not None}
    mode, (height, width) = options.get("resize_mode", "shortest"), height_width(size)
    try:
        if mode not in ("shortest", "squash"):
            raise unsupported("Its resize_mode", mode)
        keeps_aspect = mode == "shortest"
        preprocessing = Preprocessing(
            resize=height if keeps_aspect and height == width else (height, width),
            cover=keeps_aspect,
            crop=(height, width),
            interpolation="bilinear" if options.get("interpolation") == "bilinear" else "bicubic",
            mean=options.get("mean", OPENAI["image_mean"]),
            std=options.get("std", OPENAI["image_std"]),
        )
        return with_own_preprocessing(cfg, preprocessing)
    except ValueError as error:
        return replace(cfg, why_no_preprocessing=str(error))
