"""Reading transformers' checkpoints and live models. Only a live one needs that library."""

import copy
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vitpe_interp.checkpoints.layout import Weights, convert, unsupported
from vitpe_interp.checkpoints.live import require_fresh_buffers
from vitpe_interp.checkpoints.transformers_family import VIT_DEFAULTS
from vitpe_interp.checkpoints.transformers_towers import TOWERS
from vitpe_interp.checkpoints.transformers_vits import VITS
from vitpe_interp.config import HookedViTConfig, height_width

FAMILIES = VITS | TOWERS

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_CLASSIFIER = re.compile(
    r"(ViT|DeiT|Dinov2|Dinov2WithRegisters|Beit|IJepa|CLIP|Siglip)ForImageClassification(WithTeacher)?"
)
_SETTINGS_OF_PARTS = (
    *("eps", "variance_epsilon", "approximate", "stride", "padding"),
    *("num_heads", "head_dim", "scale", "scaling", "is_causal", "use_head"),
    *("window_size", "fullatt_block_indexes", "spatial_merge_size", "attention_scaling"),
    *("interpolation_mode", "interpolation_align_corners"),
)


def from_transformers(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[HookedViTConfig, Weights]:
    """Our config and weights. The preprocessing is in neither file, so it is left unknown."""
    family = FAMILIES[config["model_type"]]
    options = options_of(config)
    options["architecture"] = (config.get("architectures") or [""])[0]
    if options["num_channels"] != 3:
        raise unsupported("num_channels", options["num_channels"])
    if options["hidden_act"] not in _ACTIVATIONS:
        raise unsupported("hidden_act", options["hidden_act"])
    if options.get("is_causal"):  # transformers honours it in any model's config
        raise unsupported("is_causal", True)
    d_head = options.get("head_dim")
    if d_head and d_head * options["num_attention_heads"] != options["hidden_size"]:
        raise unsupported("head_dim", d_head)
    patch, patch_width = height_width(options["patch_size"])
    if patch != patch_width:
        raise unsupported("patch_size", options["patch_size"])
    grid = tuple(side // patch for side in height_width(options["image_size"]))

    tensors = _without_root(tensors, family.root)
    own_settings, layout = family.plan(options, tensors)
    head = tensors.get(f"{layout.head[0]}.weight") if layout.head else None
    labels = config.get("id2label")
    classifies = "ForImageClassification" in options["architecture"] and labels != {}
    if head is None and classifies and layout.head:
        raise ValueError(f"The weight {layout.head[0]}.weight is missing.")
    if head is not None and (name := options["architecture"]) and not _CLASSIFIER.fullmatch(name):
        raise ValueError(
            f"Its class {name} is not one of transformers, so what its head reads is not known. "
            "If it computes what the library's classifier does, load it with that class and call "
            "HookedViT.from_model."
        )
    n_classes = 0 if head is None else len(head)
    settings: dict[str, Any] = {
        "image_size": [side * patch for side in grid],
        "patch_size": patch,
        "table_grid": grid,
        "d_model": options["hidden_size"],
        "n_layers": options["num_hidden_layers"],
        "n_heads": options["num_attention_heads"],
        "d_mlp": options["intermediate_size"],
        "ln_eps": options["layer_norm_eps"],
        "activation": _ACTIVATIONS[options["hidden_act"]],
        "n_classes": n_classes,
        "class_names": _class_names(labels or {}, n_classes),
        "why_no_preprocessing": "It came with no image processor (preprocessor_config.json).",
    }
    if n_classes and config.get("problem_type"):
        settings["problem_type"] = config["problem_type"]
    if own_settings.get("pooling") == "distilled" and not n_classes:
        settings["d_projection"] = settings["d_model"]
    cfg = HookedViTConfig(**settings | own_settings)
    return cfg, convert(cfg, layout, tensors)


def options_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """The options of the vision model in a `config.json`, with defaults, and under ViT's names."""
    family = FAMILIES[config["model_type"]]
    if config["model_type"] in ("clip", "siglip", "aimv2"):
        config = config.get("vision_config_dict") or config.get("vision_config") or {}
    options = {**VIT_DEFAULTS, **family.defaults, **config}
    return options | {name: options[own] for name, own in family.aliases.items()}


def stored_form(module: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config and tensors that `module.save_pretrained` would write."""
    # Names in memory change between versions of transformers, and this is its own way back to the
    # stable ones. `save_pretrained` itself edits the config and writes nothing on other ranks.
    from transformers.core_model_loading import revert_weight_conversion

    with torch.device("meta"):
        twin = type(module)(copy.deepcopy(module.config))
    _require_as_configured(module, twin)
    kind = {"architectures": [type(module).__name__], "model_type": type(module.config).model_type}
    # The module itself would undo whatever renaming its own files needed, such as an adapter's.
    return module.config.to_dict() | kind, revert_weight_conversion(twin, module.state_dict())


def _require_as_configured(module: Any, twin: Any) -> None:
    """Only the config is read, so a part that differs from the new `twin`'s would be lost."""
    built = dict(twin.named_modules())

    def initialised(path: str) -> nn.Module:
        fresh: nn.Module = built[path].to_empty(device="cpu", recurse=False)
        twin._init_weights(fresh)
        return fresh

    for path, part in module.named_modules():
        if path not in built or path in ("classifier", "pooler"):  # their weights tell
            continue
        for name in ("__class__", *_SETTINGS_OF_PARTS):
            found, expected = getattr(part, name, None), getattr(built[path], name, None)
            if found != expected:
                where = f"{path}.{name}".removesuffix(".__class__")
                raise ValueError(f"Its {where} is {found!r}, where its config gives {expected!r}.")
        require_fresh_buffers(path, part, partial(initialised, path))


def _without_root(tensors: Mapping[str, Tensor], root: str) -> dict[str, Tensor]:
    """The backbone's keys as a bare backbone has them."""
    if not any(key.startswith(root) for key in tensors):
        return dict(tensors)
    # BEiT's pre-training head has a `layernorm` of its own, beside the backbone's.
    return {
        f"task.{key}" if key.startswith("layernorm.") else key.removeprefix(root): tensor
        for key, tensor in tensors.items()
    }


def _class_names(id2label: Mapping[Any, Any], n_classes: int) -> list[str] | None:
    names = {int(index): str(name) for index, name in id2label.items()}
    placeholders = all(name == f"LABEL_{index}" for index, name in names.items())
    if placeholders or names.keys() != set(range(n_classes)):
        return None
    return [names[index] for index in range(n_classes)]
