"""Which format a config or a live module is in, and the refusal of those that we do not read."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from vitpe_interp.checkpoints import live, open_clip_format, timm_families, timm_format
from vitpe_interp.checkpoints.files import CONFIG
from vitpe_interp.checkpoints.layout import unsupported
from vitpe_interp.checkpoints.native import is_native
from vitpe_interp.checkpoints.transformers_format import FAMILIES
from vitpe_interp.checkpoints.vision_language import WHOLE_MODELS, tower_config

_SUPPORTED = (
    "from transformers ViT (DINO too), DeiT, DINOv2, DINOv3, BEiT, MAE, I-JEPA, and the vision "
    "towers of CLIP, SigLIP (2 too, at a fixed size), AIMv2, Pixtral, LLaVA, PaliGemma, Qwen2.5-VL "
    "and Qwen3-VL; from timm VisionTransformer (DeiT, SigLIP and AIMv2 too), the RoPE ViTs, "
    "DINOv3, EVA-02 and Perception Encoder; the ViTs of torchvision and open_clip; and what "
    "save_pretrained writes"
)
_REASONS = {
    "swin": "Swin merges patches between its stages, so it has no one grid.",
    "naflex|siglip2": "NaFlex pads images of mixed grids into one batch, and here a batch "
    "has one grid. SigLIP 2's checkpoints of a fixed size load.",
    "video|vivit|timesformer|vjepa": "Video models have a time axis, and positions here have none.",
}
_CLASSES = {
    "timm": timm_families.CLASSES,
    "torchvision": ("VisionTransformer",),
    "open_clip": open_clip_format.CLASSES,
}


def supported_format(config: Mapping[str, Any]) -> str:
    """Whose config this is: `native`, `timm`, `open_clip` or `transformers`. Others are refused."""
    if config.get("quantization_config"):
        raise unsupported("quantization_config", config["quantization_config"])
    if is_native(config):
        return "native"
    if config.get("architecture"):
        if not timm_format.is_vit(config["architecture"]):
            raise _refusal(f"The timm architecture {config['architecture']!r}")
        return "timm"
    if "model_type" not in config:
        if "model_cfg" not in config:
            raise _refusal(f"A {CONFIG} with neither a model_type nor an architecture")
        open_clip_format.require_supported(config)
        return "open_clip"
    kind = (tower_config(config) if config["model_type"] in WHOLE_MODELS else config)["model_type"]
    if kind not in FAMILIES:
        raise _refusal(f"The model type {kind!r}")
    return "transformers"


def supported_library(module: nn.Module) -> str:
    """Whose class this is. A subclass may compute anything, so only the libraries' own pass."""
    cls = type(module)
    if _is_supported(module):
        return live.library_of(cls)
    inner = next((path for path, part in module.named_modules() if _is_supported(part)), None)
    advice = (
        f" Its part `{inner}` can go to from_model, without what is around it." if inner else ""
    )
    raise _refusal(f"The class {cls.__module__}.{cls.__name__}", advice)


def model_type(module: nn.Module) -> Any:
    """That of the config's class. An instance keeps its file's, as with MAE in a `ViTModel`."""
    return getattr(type(getattr(module, "config", None)), "model_type", None)


def _is_supported(module: nn.Module) -> bool:
    library = live.library_of(type(module))
    if library == "transformers":
        return model_type(module) in (*FAMILIES, *WHOLE_MODELS)
    return type(module).__name__ in _CLASSES.get(library, ())


def _refusal(what: str, advice: str = "") -> ValueError:
    reasons = "".join(f" {why}" for name, why in _REASONS.items() if re.search(name, what.lower()))
    return ValueError(f"{what} is not supported.{reasons}{advice} Supported are: {_SUPPORTED}.")
