"""From a name or a live module to a config and weights, whatever the format.

The weights may share memory with their file or module. The model that takes them makes the copy.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from vitpe_interp.checkpoints import timm_families, timm_format
from vitpe_interp.checkpoints.files import CONFIG, Files, locate
from vitpe_interp.checkpoints.layout import Weights
from vitpe_interp.checkpoints.native import is_native, read_native
from vitpe_interp.checkpoints.processors import processor_options
from vitpe_interp.checkpoints.transformers_families import FAMILIES
from vitpe_interp.checkpoints.transformers_format import from_transformers, stored_form
from vitpe_interp.config import HookedViTConfig
from vitpe_interp.storage import StrPath, read_json

_SUPPORTED = (
    "from transformers ViT (DINO too), DeiT, DINOv2, DINOv3, BEiT and CLIP's vision tower; from "
    "timm VisionTransformer (DeiT too), the RoPE ViTs and DINOv3; and what save_pretrained writes"
)


def read_checkpoint(name: StrPath) -> tuple[HookedViTConfig, Weights]:
    """The config and weights of a hub id, a folder, or a model that ships with the package."""
    files = locate(name)
    config = read_json(files.require(CONFIG))
    with _loading(str(name)):
        cfg, weights = _read(config, files)
    return replace(cfg, provenance={**cfg.provenance, "source": str(name)}), weights


def read_module(module: nn.Module) -> tuple[HookedViTConfig, Weights]:
    """The config of a live timm or transformers model, and its weights on the CPU."""
    model: Any = module
    # A subclass may compute anything, so only the libraries' own classes pass.
    library, name = type(model).__module__.partition(".")[0], type(model).__name__
    with _loading(name):
        if library == "timm" and name in timm_families.CLASSES:
            source = getattr(model, "pretrained_cfg", {}).get("architecture")
            cfg, weights = timm_format.from_timm(model, model.state_dict())
        elif library == "transformers" and _model_type(model) in FAMILIES:
            source = model.config.name_or_path
            cfg, weights = from_transformers(*stored_form(model), _processor_at(source))
        else:
            raise _refusal(f"The class {type(model).__module__}.{name}")
    return replace(cfg, provenance={"source": source or name}), weights


def _read(config: dict[str, Any], files: Files) -> tuple[HookedViTConfig, Weights]:
    """An unsupported architecture is refused before its weights are downloaded."""
    if is_native(config):
        return read_native(config, files)
    if architecture := config.get("architecture"):
        if not timm_format.is_vit(architecture):
            raise _refusal(f"The timm architecture {architecture!r}")
        tensors = files.tensors()
        model = timm_format.skeleton(config, tensors)
        if type(model).__name__ not in timm_families.CLASSES:
            raise _refusal(f"The timm class {type(model).__name__}")
        return timm_format.from_timm(model, tensors)
    if "model_type" not in config:
        raise _refusal(f"A {CONFIG} with neither a model_type nor an architecture")
    if config["model_type"] not in FAMILIES:
        raise _refusal(f"The model type {config['model_type']!r}")
    return from_transformers(config, files.tensors(), processor_options(files))


def _model_type(model: Any) -> Any:
    return getattr(getattr(model, "config", None), "model_type", None)


def _processor_at(name_or_path: str) -> dict[str, Any] | None:
    try:
        return processor_options(locate(name_or_path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise OSError(
            f"{error} To use the family's usual preprocessing instead, set the model's "
            "config.name_or_path to ''."
        ) from error


def _refusal(what: str) -> ValueError:
    return ValueError(f"{what} is not supported. These are: {_SUPPORTED}.")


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
