"""Reading timm's checkpoints and live models."""

import copy
import math
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vitpe_interp.checkpoints import live
from vitpe_interp.checkpoints.layout import (
    Layout,
    Weights,
    convert,
    listed,
    unsupported,
    with_own_preprocessing,
)
from vitpe_interp.checkpoints.timm_families import CLASSES, plan
from vitpe_interp.config import HookedViTConfig, Preprocessing, Size, height_width

_CLIP_EMBEDDING_WIDTHS = (512, 640, 768, 1024, 1280)


def is_vit(architecture: str) -> bool:
    """Whether timm builds `architecture` in one of the files whose classes we read."""
    from timm.models import is_model_in_modules

    return bool(is_model_in_modules(architecture, ["vision_transformer", "deit", "eva"]))


def skeleton(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> nn.Module:
    """The module that a `config.json` describes, with no memory behind its weights."""
    from timm.models import PretrainedCfg, model_entrypoint

    given = {**config.get("pretrained_cfg", config), **config}  # early files are flat
    given.setdefault("label_names", given.get("labels"))
    known = {spec.name: given[spec.name] for spec in fields(PretrainedCfg) if spec.name in given}
    arguments = dict(config.get("model_args") or {})
    pool = config.get("global_pool")
    if pool and ("fc_norm.weight" in tensors or "attn_pool.latent" in tensors):
        arguments.setdefault("global_pool", pool)
    try:
        with torch.device("meta"):
            build = model_entrypoint(config["architecture"])
            model: Any = build(pretrained=False, pretrained_cfg=known, **arguments)
    except (AssertionError, RuntimeError, TypeError) as error:
        raise ValueError(f"timm cannot build it with model_args={arguments}: {error}") from error
    model.global_pool = pool or model.global_pool  # it may have been changed after construction
    module: nn.Module = model
    return module


def checked_plan(
    model: Any, tensors: Mapping[str, Tensor], added: Collection[str] = ()
) -> tuple[dict[str, Any], Layout, Weights]:
    """The settings, layout and tensors to convert, once the keys are `model`'s and `added`."""
    live.require_kind("The timm class", model, *CLASSES)
    settings, layout = plan(model)
    expected = model.state_dict().keys() | set(added)
    if missing := expected - tensors.keys():
        raise ValueError(f"These weights are missing: {listed(missing)}.")
    if extra := tensors.keys() - expected:
        raise ValueError(f"The architecture has no place for these weights: {listed(extra)}.")
    return settings, layout, _with_fused_biases(tensors)


def whole_patches(size: Size, patch_size: int, model: Any = None) -> tuple[int, int]:
    """The part of an image that a patch projection reads: 378 of 384 pixels, in patches of 14."""
    height, width = height_width(size)
    if model and model.patch_embed.dynamic_img_pad and (height % patch_size or width % patch_size):
        raise unsupported("At a size that the patch does not divide, dynamic_img_pad", True)
    return height - height % patch_size, width - width % patch_size


def from_timm(model: Any, tensors: Mapping[str, Tensor]) -> tuple[HookedViTConfig, Weights]:
    """Our config and weights, from a timm module and a state dict for it."""
    settings, layout, tensors = checked_plan(model, tensors)
    pretrained = getattr(model, "pretrained_cfg", None) or {}
    size = model.patch_embed.img_size
    if model.dynamic_img_size and not pretrained.get("fixed_input_size", True):
        size = pretrained["input_size"][1:]
    n_outputs = settings["n_classes"]
    names = _class_names(pretrained, n_outputs)
    is_clip = any(
        word in (pretrained.get("architecture") or "") for word in ("_clip_", "_pe_core_")
    )
    if is_clip and names is None and n_outputs in _CLIP_EMBEDDING_WIDTHS:
        # timm stores CLIP's projection as a head, but an embedding is not logits.
        settings |= {"n_classes": 0, "d_projection": n_outputs}
        layout = replace(layout, projection="head")
    read = whole_patches(size, settings["patch_size"], model)
    cfg = HookedViTConfig(**settings, image_size=read, class_names=names)
    try:
        cfg = with_own_preprocessing(cfg, _preprocessing(pretrained, height_width(size)))
    except ValueError as error:
        cfg = replace(cfg, why_no_preprocessing=str(error))
    return cfg, convert(cfg, layout, tensors)


def require_fresh_buffers(model: nn.Module) -> None:
    """Refuse a live model whose rotary tables or key biases were edited."""
    for path, part in model.named_modules():
        if hasattr(part, "init_non_persistent_buffers"):
            live.require_fresh_buffers(path, part, partial(_reset_copy, part))


def _reset_copy(part: nn.Module) -> nn.Module:
    fresh: Any = copy.deepcopy(part).cpu().float()
    fresh.init_non_persistent_buffers()
    module: nn.Module = fresh
    return module


def _with_fused_biases(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`Eva` keeps the biases of a fused projection apart, and has none for keys."""
    fused = dict(tensors)
    for attn in [key.removesuffix("q_bias") for key in tensors if key.endswith(".q_bias")]:
        q, v = fused.pop(f"{attn}q_bias"), fused.pop(f"{attn}v_bias")
        fused[f"{attn}qkv.bias"] = torch.cat([q, torch.zeros_like(q), v])
    return fused


def _preprocessing(pretrained: Mapping[str, Any], size: tuple[int, int]) -> Preprocessing:
    from timm.data.config import resolve_data_config

    if "mean" not in pretrained:
        raise ValueError("It has no pretrained_cfg, which is where timm keeps that.")
    data = resolve_data_config({"input_size": (3, *size)}, pretrained_cfg=dict(pretrained))
    if data["crop_mode"] not in ("center", "squash"):
        raise unsupported("Its crop_mode", data["crop_mode"])
    height, width = (math.floor(side / data["crop_pct"]) for side in size)
    return Preprocessing(
        resize=height if data["crop_mode"] == "center" and height == width else (height, width),
        cover=data["crop_mode"] == "center",
        crop=size,
        interpolation=data["interpolation"],
        mean=tuple(data["mean"]),
        std=tuple(data["std"]),
    )


def _class_names(pretrained: Mapping[str, Any], n_classes: int) -> list[str] | None:
    from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset

    if not n_classes or n_classes != pretrained.get("num_classes"):
        return None  # the head is not the one that the names describe
    if names := pretrained.get("label_names"):
        if isinstance(names, Mapping):
            by_index = {int(index): name for index, name in names.items()}
            names = [by_index.get(index, str(index)) for index in range(n_classes)]
        described = pretrained.get("label_descriptions") or {}
        return [f"{name}, {described[name]}" if name in described else str(name) for name in names]
    if subset := infer_imagenet_subset({"num_classes": n_classes}):
        info = ImageNetInfo(subset)
        return [info.index_to_description(index) for index in range(n_classes)]
    return None
