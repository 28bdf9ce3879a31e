"""What describes a family in transformers' format: a table of key names and a config mapping."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from vitpe_interp.checkpoints.layout import Layout

Options = Mapping[str, Any]
Tensors = Mapping[str, Tensor]
Plan = tuple[dict[str, Any], Layout]


@dataclass(frozen=True, kw_only=True)
class Family:
    """One `model_type`.

    Attributes:
        root: What precedes the backbone's keys in a checkpoint with a head.
        processor: Its entry in `processors.PROCESSORS`, for a processor file that names no class.
        defaults: The options that `config.json` may leave out, where they differ from ViT's.
        aliases: Its own name for each of ViT's options that it calls otherwise.
        plan: From options and stored tensors to the settings that are its own, and its layout.
    """

    root: str
    processor: str
    defaults: Options
    aliases: Mapping[str, str] = field(default_factory=dict)
    plan: Callable[[Options, Tensors], Plan]


VIT_DEFAULTS = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "image_size": 224,
    "patch_size": 16,
    "num_channels": 3,
    "qkv_bias": True,
}


def classifies(options: Options, tensors: Tensors) -> bool:
    """With `num_labels=0` a classifier has no weights, and still pools in its own way."""
    return "classifier.weight" in tensors or "ForImageClassification" in options["architecture"]
