"""From a name or a live module to a config and weights, whatever the format.

The weights may share memory with their file or module. The model that takes them makes the copy.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from vitpe_interp.checkpoints import live, timm_families, timm_format
from vitpe_interp.checkpoints.files import ADAPTER, CONFIG, FOR_BARE_WEIGHTS, WEIGHT_FILES, Files
from vitpe_interp.checkpoints.hub import Access
from vitpe_interp.checkpoints.layout import Weights, unsupported
from vitpe_interp.checkpoints.names import locate, locate_registered, registered_config
from vitpe_interp.checkpoints.native import is_native, read_native
from vitpe_interp.checkpoints.processors import given_preprocessing, with_processor
from vitpe_interp.checkpoints.transformers_format import FAMILIES, from_transformers, stored_form
from vitpe_interp.config import HookedViTConfig
from vitpe_interp.storage import StrPath, read_json

_SUPPORTED = (
    "from transformers ViT (DINO too), DeiT, DINOv2, DINOv3, BEiT, MAE, I-JEPA, CLIP and SigLIP; "
    "from timm VisionTransformer (DeiT too), the RoPE ViTs and DINOv3; and our own format"
)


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
            _require_supported(config)
            files = locate_registered(config, *where)
        else:
            files = locate(name, *where)
            config = _config_of(files)
            _require_supported(config)
        cfg, weights = _read(config, files)
        if given is not None:
            cfg = cfg.with_preprocessing(given)
        elif _is_transformers(config):
            cfg = with_processor(cfg, files, FAMILIES[config["model_type"]].processor)
    # A saved model may tell where it once came from, which is not where these files are.
    kept = {k: v for k, v in cfg.provenance.items() if k not in ("commit", "subfolder")}
    origin = {"source": str(name), **files.origin()} | (
        {"subfolder": subfolder} if subfolder else {}
    )
    return replace(cfg, provenance=kept | origin), weights


def read_module(module: nn.Module, preprocessing: object = None) -> tuple[HookedViTConfig, Weights]:
    """The config of an unwrapped timm or transformers model, and its weights on the CPU."""
    model: Any = module
    given, name = given_preprocessing(preprocessing), type(model).__name__
    with _loading(name):
        live.require_no_adapter(model)
        if not _is_supported(model):
            raise _refusal(f"The class {type(model).__module__}.{name}", _way_in(model))
        if name in timm_families.CLASSES:
            source = getattr(model, "pretrained_cfg", {}).get("architecture")
            cfg, weights = timm_format.from_timm(model, model.state_dict())
            timm_format.require_fresh_buffers(model)
        else:
            source = model.config.name_or_path
            cfg, weights = from_transformers(*stored_form(model))
        live.require_no_added_code(model)
        if given is not None:
            cfg = cfg.with_preprocessing(given)
        elif source and name not in timm_families.CLASSES:
            cfg = _with_processor_at(source, cfg, FAMILIES[_model_type(model)].processor)
    return replace(cfg, provenance={"source": source or name, "live": True}), weights


def float_dtype(dtype: torch.dtype | str | None, weights: Weights) -> torch.dtype | None:
    """A dtype, its name, or "auto" for that of the stored weights."""
    if dtype == "auto":
        return weights["patch_embed.weight"].dtype
    found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if dtype is None or found in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        return found
    raise ValueError(f"dtype is float16, bfloat16, float32, float64 or 'auto', not {dtype!r}.")


def _config_of(files: Files) -> dict[str, Any]:
    path = files.find(CONFIG)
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


def _is_transformers(config: dict[str, Any]) -> bool:
    return not (is_native(config) or config.get("architecture"))


def _require_supported(config: dict[str, Any]) -> None:
    if config.get("quantization_config"):
        raise unsupported("quantization_config", config["quantization_config"])
    if _is_transformers(config):
        if "model_type" not in config:
            raise _refusal(f"A {CONFIG} with neither a model_type nor an architecture")
        if config["model_type"] not in FAMILIES:
            raise _refusal(f"The model type {config['model_type']!r}")
    elif not is_native(config) and not timm_format.is_vit(config["architecture"]):
        raise _refusal(f"The timm architecture {config['architecture']!r}")


def _read(config: dict[str, Any], files: Files) -> tuple[HookedViTConfig, Weights]:
    if is_native(config):
        return read_native(config, files)
    if _is_transformers(config):
        named = config.get("transformers_weights")  # transformers then reads no other file
        return from_transformers(config, files.tensors(*[named] if named else WEIGHT_FILES))
    tensors = files.tensors(*WEIGHT_FILES, "pytorch_model.pth", "model.pth")
    model = timm_format.skeleton(config, tensors)
    if not _is_supported(model):
        raise _refusal(f"The timm class {type(model).__name__}")
    cfg, weights = timm_format.from_timm(model, tensors)
    # A timm model that transformers fine-tuned has this setting too.
    return replace(cfg, problem_type=config.get("problem_type") or cfg.problem_type), weights


def _is_supported(module: nn.Module) -> bool:
    """A subclass may compute anything, so only the libraries' own classes pass."""
    library = live.library_of(type(module))
    if library == "timm":
        return type(module).__name__ in timm_families.CLASSES
    return library == "transformers" and _model_type(module) in FAMILIES


def _model_type(module: nn.Module) -> Any:
    """That of the config's class. An instance keeps its file's, as with MAE in a `ViTModel`."""
    return getattr(type(getattr(module, "config", None)), "model_type", None)


def _way_in(module: nn.Module) -> str:
    inner = next((path for path, part in module.named_modules() if _is_supported(part)), None)
    return f" Its part `{inner}` can go to from_model, without what is around it." if inner else ""


def _with_processor_at(name_or_path: str, cfg: HookedViTConfig, kind: str) -> HookedViTConfig:
    """The module is whole without its files, so it loads even if they are out of reach."""
    try:
        return with_processor(cfg, locate(name_or_path, None, "", Access()), kind)
    except (OSError, ValueError) as error:
        reason = f"The image processor at its name_or_path cannot be read. {error}"
        return replace(cfg, why_no_preprocessing=reason)


def _refusal(what: str, advice: str = "") -> ValueError:
    return ValueError(f"{what} is not supported.{advice} Supported are: {_SUPPORTED}.")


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
