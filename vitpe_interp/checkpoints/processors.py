"""The preprocessing that a transformers image processor describes."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vitpe_interp.checkpoints import torchvision_format
from vitpe_interp.checkpoints.files import Files
from vitpe_interp.checkpoints.layout import unsupported, with_own_preprocessing
from vitpe_interp.checkpoints.live import library_of
from vitpe_interp.config import HookedViTConfig, Preprocessing, Size, height_width
from vitpe_interp.storage import read_json

_COMMON = {
    "size": 224,
    "default_to_square": True,
    "resample": 3,
    "do_center_crop": False,
    "crop_size": 224,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
OPENAI = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_SHORT_SIDE = {"default_to_square": False, "do_center_crop": True}

# What each processor class assumes of the options that its file leaves out.
PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": _COMMON | {"resample": 2},
    "DeiT": _COMMON | {"size": 256, "do_center_crop": True},
    "Beit": _COMMON,
    "Bit": _COMMON | _SHORT_SIDE | OPENAI,
    "CLIP": _COMMON | _SHORT_SIDE | OPENAI,
    "Llava": _COMMON | _SHORT_SIDE | OPENAI,
    "Siglip": _COMMON | {"size": (224, 224), "default_to_square": False},
    "Pixtral": _COMMON | OPENAI | {"patch_size": 16},
    "Qwen2VL": _COMMON | OPENAI | {"patch_size": 14},
    "Qwen2_5_VL": _COMMON | OPENAI | {"patch_size": 14},
    "DINOv3ViT": _COMMON | _IMAGENET | {"resample": 2},
}
# These choose a size for each image, and keep its aspect. We keep the aspect too, and crop.
_AT_ANY_SIZE = ("Pixtral", "Qwen2VL", "Qwen2_5_VL")
FIXED_GRID = 32  # patches a side

_ONLY_VALUES = {"do_resize": True, "do_rescale": True, "do_pad": False, "use_square_size": False}
_FILTERS: dict[int, Any] = dict(
    enumerate(["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"])
)


def with_processor(cfg: HookedViTConfig, files: Files, processor: str) -> HookedViTConfig:
    """`cfg` with the preprocessing of the checkpoint's image processor, or with why it has none.

    `processor` is the class to assume if the file names none.
    """
    try:
        options = _stored_options(files)
        return cfg if options is None else with_own_preprocessing(cfg, _parsed(options, processor))
    except (TypeError, ValueError) as error:
        return replace(cfg, why_no_preprocessing=f"Its image processor cannot be followed. {error}")


def given_preprocessing(given: Any) -> Preprocessing | None:
    """What a user passed as `preprocessing=`."""
    if given is None or isinstance(given, Preprocessing):
        return given
    if library_of(type(given)) == "torchvision":
        return torchvision_format.preprocessing(given)
    given = getattr(given, "image_processor", given)  # CLIP's processor holds a tokenizer too
    if not hasattr(given, "to_json_string"):
        raise TypeError(
            "preprocessing is a vi.Preprocessing, an image processor of transformers or weights of "
            f"torchvision, not {type(given).__name__}."
        )
    return _parsed(json.loads(given.to_json_string()), type(given).__name__)


def _stored_options(files: Files) -> dict[str, Any] | None:
    """From the same file as in transformers."""
    joint = files.find("processor_config.json")
    if joint and (options := read_json(joint).get("image_processor")) is not None:
        return dict(options)
    own = files.find("preprocessor_config.json")
    return read_json(own) if own else None


def _parsed(given: Mapping[str, Any], processor: str) -> Preprocessing:
    if kind := given.get("image_processor_type") or given.get("feature_extractor_type"):
        processor = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", kind)
    if processor not in PROCESSORS:
        raise unsupported("image_processor_type", kind or processor)
    options = PROCESSORS[processor] | {k: v for k, v in given.items() if v is not None}
    if processor in _AT_ANY_SIZE:
        if options["do_center_crop"]:
            raise unsupported("The image processor's do_center_crop", True)
        side = FIXED_GRID * height_width(_size("patch_size", options["patch_size"], square=True))[0]
        # Their padding only fills out a batch of mixed sizes.
        options |= _SHORT_SIDE | {"size": side, "crop_size": side, "do_pad": False}
    for option, only in _ONLY_VALUES.items():
        if options.get(option, only) != only:
            raise unsupported(f"The image processor's {option}", options[option])
    if not math.isclose(options.get("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-5):
        raise unsupported("The image processor's rescale_factor", options["rescale_factor"])

    resize = _size("size", options["size"], options["default_to_square"])
    crop = None
    if options["do_center_crop"]:
        crop = height_width(_size("crop_size", options["crop_size"], square=True))
    elif isinstance(resize, int):
        raise unsupported("With no centre crop, the image processor's shortest_edge", resize)
    normalised = options["do_normalize"]
    return Preprocessing(
        resize=resize,
        crop=crop,
        interpolation=_FILTERS.get(options["resample"], options["resample"]),
        crop_offset="floor",
        mean=_per_channel(options["image_mean"] if normalised else 0.0),
        std=_per_channel(options["image_std"] if normalised else 1.0),
    )


def _size(option: str, value: Any, square: bool) -> Size:
    if not isinstance(value, Mapping):
        return value if isinstance(value, int) and not square else height_width(value)
    sides = {key: side for key, side in value.items() if side is not None}
    if sides.keys() == {"height", "width"}:
        return height_width((sides["height"], sides["width"]))
    if sides.keys() == {"shortest_edge"}:
        return height_width(sides["shortest_edge"])[0]
    raise unsupported(f"The image processor's {option}", sides)


def _per_channel(value: Any) -> tuple[float, ...]:
    return (float(value),) * 3 if isinstance(value, int | float) else tuple(value)
