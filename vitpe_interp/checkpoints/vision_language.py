"""Whole vision-language models of transformers: finding the tower, and where its output is read."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from vitpe_interp.checkpoints.transformers_format import options_of


class Whole(NamedTuple):
    """One `model_type`.

    Attributes:
        tower: The `model_type` of its tower.
        processor: The class to assume for a processor file that names none.
        any_tower: Whether its `vision_config` may name another.
        feature_layer: The default of `vision_feature_layer`, if it has that option.
        reads: Otherwise, the hook point whose value goes on towards the language model.
    """

    tower: str
    processor: str
    any_tower: bool = True
    feature_layer: int | None = None
    reads: str = ""


_QWEN = Whole("", "Qwen2VL", any_tower=False, reads="pool.hook_merged")

WHOLE_MODELS = {
    "llava": Whole("clip_vision_model", "Llava", feature_layer=-2),
    "llava_next": Whole("clip_vision_model", "LlavaNext", feature_layer=-2),
    "llava_onevision": Whole("siglip_vision_model", "LlavaOnevision", feature_layer=-1),
    "mistral3": Whole("pixtral", "Pixtral", feature_layer=-1),
    "paligemma": Whole("siglip_vision_model", "Siglip", reads="ln_final.hook_out"),
    "qwen2_5_vl": _QWEN._replace(tower="qwen2_5_vl_vision"),
    "qwen3_vl": _QWEN._replace(tower="qwen3_vl_vision"),
    "qwen3_vl_moe": _QWEN._replace(tower="qwen3_vl_moe_vision"),
}

TOWER_PREFIX = re.compile(r"(model\.)?(vision_tower|visual)\.")  # of its keys, and of no others


def tower_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The `config.json` that the tower would have by itself."""
    if not config.get("vision_config"):
        raise ValueError(
            "Its config has no vision_config. If it names its tower, as the first LLaVAs do in "
            "mm_vision_tower, load that tower."
        )
    whole, vision = WHOLE_MODELS[config["model_type"]], dict(config["vision_config"])
    kind = vision.get("model_type", whole.tower) if whole.any_tower else whole.tower
    return vision | {"model_type": kind, "architectures": None}


def tower_of(module: nn.Module) -> nn.Module:
    """The tower inside a live model."""
    for path, _ in module.named_modules():
        if TOWER_PREFIX.fullmatch(f"{path}."):
            return module.get_submodule(path)
    raise ValueError("It has no vision tower.")


def where_it_reads(config: Mapping[str, Any], n_layers: int) -> dict[str, list[str]]:
    """For provenance: the hook points whose values go on towards the language model."""
    whole = WHOLE_MODELS[config["model_type"]]
    streams = ["blocks.0.hook_resid_pre", *(f"blocks.{i}.hook_resid_post" for i in range(n_layers))]
    if whole.feature_layer is None:
        early = options_of(tower_config(config)).get("deepstack_visual_indexes", ())
        points = [*(streams[layer + 1] for layer in range(n_layers) if layer in early), whole.reads]
    else:
        given = config.get("vision_feature_layer", whole.feature_layer)
        depths = [given] if isinstance(given, int) else given
        if not all(-len(streams) <= depth < len(streams) for depth in depths):
            raise ValueError(f"vision_feature_layer={given} is outside its {n_layers} layers.")
        points = [streams[depth] for depth in depths]
    return {"language_model_reads": points}
