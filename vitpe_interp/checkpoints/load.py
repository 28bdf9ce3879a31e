"""From a name or a live module to a config and weights, whatever the format.

The weights may share memory with their file or module. The model that takes them makes the copy.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from vitpe_interp.checkpoints import live, open_clip_format, timm_format, torchvision_format
from vitpe_interp.checkpoints.files import ADAPTER, CONFIG, FOR_BARE_WEIGHTS, WEIGHT_FILES, Files
from vitpe_interp.checkpoints.hub import Access
from vitpe_interp.checkpoints.layout import Weights
from vitpe_interp.checkpoints.names import locate, locate_registered, registered_config
from vitpe_interp.checkpoints.native import is_native, read_native
from vitpe_interp.checkpoints.processors import given_preprocessing, with_processor
from vitpe_interp.checkpoints.support import model_type, supported_format, supported_library
from vitpe_interp.checkpoints.transformers_format import FAMILIES, from_transformers, stored_form
from vitpe_interp.checkpoints.vision_language import (
    TOWER_PREFIX,
    WHOLE_MODELS,
    tower_config,
    tower_of,
    where_it_reads,
)
from vitpe_interp.config import HookedViTConfig
from vitpe_interp.storage import StrPath, read_json


def read_checkpoint(
    name: StrPath,
    *,
    revision: str | None = None,
    subfolder: str = "",
    preprocessing: object = None,
    **access: Any,
) -> tuple[HookedViTConfig, Weights]:
    """The config and weights that a name stands for. See `HookedViT.from_pretrained`."""
    given, where = given_preprocessing(preprocessing), (revision, subfolder, Access(**access))
    with _loading(str(name)):
        # An unsupported architecture is refused before its weights are downloaded.
        if config := registered_config(name):
            kind = supported_format(config)
            files = locate_registered(config, *where)
        else:
            files = locate(name, *where)
            config = _config_of(files)
            kind = supported_format(config)
        cfg, weights = _READERS[kind](config, files)
        if given is not None:
            cfg = cfg.with_preprocessing(given)
        elif kind == "transformers":
            cfg = with_processor(cfg, files, _processor_for(config["model_type"]))
    # A saved model may tell where it once came from, which is not where these files are.
    kept = {k: v for k, v in cfg.provenance.items() if k not in ("commit", "subfolder")}
    origin = {"source": str(name), **files.origin()} | (
        {"subfolder": subfolder} if subfolder else {}
    )
    return replace(cfg, provenance=kept | origin), weights


def read_module(module: nn.Module, preprocessing: object = None) -> tuple[HookedViTConfig, Weights]:
    """The config of an unwrapped model of a known library, and its weights on the CPU."""
    model: Any = module
    given, name = given_preprocessing(preprocessing), type(model).__name__
    with _loading(name):
        live.require_no_adapter(model)
        library, source = supported_library(model), None
        if library == "transformers":
            source = model.config.name_or_path
            cfg, weights = _from_transformers_module(model)
        elif library == "timm":
            source = getattr(model, "pretrained_cfg", {}).get("architecture")
            cfg, weights = timm_format.from_timm(model, model.state_dict())
            timm_format.require_fresh_buffers(model)
        elif library == "open_clip":
            model = getattr(model, "visual", model)
            cfg, weights = open_clip_format.from_open_clip(model)
        else:
            cfg, weights = torchvision_format.from_torchvision(model, preprocessing)
        live.require_no_added_code(tower_of(model) if model_type(model) in WHOLE_MODELS else model)
        if given is not None:
            cfg = cfg.with_preprocessing(given)
        elif source and library == "transformers":
            cfg = _with_processor_at(source, cfg, _processor_for(model_type(model)))
    origin = {"source": source or name, "live": True}
    return replace(cfg, provenance={**cfg.provenance, **origin}), weights


def float_dtype(dtype: torch.dtype | str | None, weights: Weights) -> torch.dtype | None:
    """A dtype, its name, or "auto" for that of the stored weights."""
    if dtype == "auto":
        return weights["prefix_tokens"].dtype
    found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if dtype is None or found in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        return found
    raise ValueError(f"dtype is float16, bfloat16, float32, float64 or 'auto', not {dtype!r}.")


def _config_of(files: Files) -> dict[str, Any]:
    path = files.find(CONFIG) or files.find(open_clip_format.CONFIG)
    config = read_json(path) if path else {}
    if not is_native(config) and files.find(ADAPTER):
        raise ValueError(
            f"It has a PEFT adapter, such as LoRA ({ADAPTER}). Load the base model with its own "
            "library, then merge the two: HookedViT.from_model("
            "peft.PeftModel.from_pretrained(base, name).merge_and_unload())."
        )
    if path is None:
        raise FileNotFoundError(
            f"{files} has no {CONFIG}. If that is in a folder inside it, pass subfolder=. "
            + FOR_BARE_WEIGHTS
        )
    return config


def _read_transformers(config: Mapping[str, Any], files: Files) -> tuple[HookedViTConfig, Weights]:
    named = config.get("transformers_weights")  # transformers then reads no other file
    names = [named] if named else WEIGHT_FILES
    if config["model_type"] not in WHOLE_MODELS:
        return from_transformers(config, files.tensors(*names))
    cfg, weights = from_transformers(
        tower_config(config), files.tensors(*names, under=TOWER_PREFIX)
    )
    return replace(cfg, provenance=where_it_reads(config, cfg.n_layers)), weights


def _read_timm(config: Mapping[str, Any], files: Files) -> tuple[HookedViTConfig, Weights]:
    tensors = files.tensors(*WEIGHT_FILES, "pytorch_model.pth", "model.pth")
    cfg, weights = timm_format.from_timm(timm_format.skeleton(config, tensors), tensors)
    # A timm model that transformers fine-tuned has this setting too.
    return replace(cfg, problem_type=config.get("problem_type") or cfg.problem_type), weights


_READERS = {
    "native": read_native,
    "transformers": _read_transformers,
    "timm": _read_timm,
    "open_clip": open_clip_format.read_open_clip,
}


def _from_transformers_module(model: Any) -> tuple[HookedViTConfig, Weights]:
    if model_type(model) not in WHOLE_MODELS:
        return from_transformers(*stored_form(model))
    tower = tower_of(model)
    if supported_library(tower) != "transformers":
        raise ValueError("Its vision tower is not one of transformers. Pass that tower by itself.")
    cfg, weights = from_transformers(*stored_form(tower))
    return replace(cfg, provenance=where_it_reads(model.config.to_dict(), cfg.n_layers)), weights


def _processor_for(kind: str) -> str:
    """The image processor that transformers assumes for a model type."""
    return WHOLE_MODELS[kind].processor if kind in WHOLE_MODELS else FAMILIES[kind].processor


def _with_processor_at(name_or_path: str, cfg: HookedViTConfig, kind: str) -> HookedViTConfig:
    """The module is whole without its files, so it loads even if they are out of reach."""
    try:
        return with_processor(cfg, locate(name_or_path, None, "", Access()), kind)
    except (OSError, ValueError) as error:
        reason = f"The image processor at its name_or_path cannot be read. {error}"
        return replace(cfg, why_no_preprocessing=reason)


@contextmanager
def _loading(source: str) -> Iterator[None]:
    """Name the checkpoint in whatever is wrong with its content."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot load {source}. {error}") from error
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"Cannot load {source}. A setting is missing or of the wrong type: {error}"
        ) from error
