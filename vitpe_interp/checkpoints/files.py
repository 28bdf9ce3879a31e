"""The files of a checkpoint, wherever they are, and the tensors in them."""

import argparse
import pickle
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, final

import torch
from torch import Tensor

from vitpe_interp.storage import read_json, read_tensors

CONFIG = "config.json"
ADAPTER = "adapter_config.json"
WEIGHTS = "model.safetensors"
WEIGHT_FILES = (
    WEIGHTS,
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)

FOR_BARE_WEIGHTS = (
    "Weights alone do not tell the architecture: build the model with its own library, load "
    "the state dict into it, and call HookedViT.from_model(module, preprocessing=...)."
)

# Where a training script nests its state dict, in timm's order of preference.
_NESTS = ("state_dict_ema", "model_ema", "state_dict", "model")
# What DataParallel, torch.compile (of single blocks too) and TimmWrapperModel add to keys.
_WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.|timm_model\.)+|(?<=\.)_orig_mod\.")


class Files(ABC):
    """The files of one checkpoint."""

    @abstractmethod
    def find(self, *names: str) -> Path | None:
        """The first of `names` that the checkpoint has."""

    def origin(self) -> dict[str, str]:
        """What provenance needs, beside the name, to find these files again."""
        return {}

    def require(self, *names: str) -> Path:
        if path := self.find(*names):
            return path
        raise FileNotFoundError(
            f"{self} is not a whole checkpoint: it has no {' or '.join(names)}."
        )

    def tensors(self, *names: str, under: str | re.Pattern[str] = "") -> dict[str, Tensor]:
        """The tensors in the first of `names`, a file of weights or an index of shards.

        `under` keeps those whose keys begin with that pattern, and takes it off them. A shard that
        holds none of those is neither downloaded nor read.
        """
        shards = [self.require(*names)]
        if shards[0].suffix == ".json":
            shard_of = read_json(shards[0]).get("weight_map")
            if not isinstance(shard_of, dict):
                raise ValueError(f"{shards[0]} is damaged: it has no weight_map.")
            needed = {
                shard
                for key, shard in shard_of.items()
                if re.match(under, _WRAPPER_PREFIXES.sub("", key))
            }
            shards = [self.require(name) for name in sorted(needed)]
        return {
            key[prefix.end() :]: tensor
            for shard in shards
            for key, tensor in _read_weights(shard).items()
            if (prefix := re.match(under, key))
        }


@final
@dataclass(frozen=True)
class Folder(Files):
    path: Path

    def find(self, *names: str) -> Path | None:
        return next((self.path / name for name in names if (self.path / name).is_file()), None)

    def __str__(self) -> str:
        return str(self.path)


def _read_weights(path: Path) -> dict[str, Tensor]:
    stored = read_tensors(path) if path.suffix == ".safetensors" else _unpickled(path)
    tensors = {_WRAPPER_PREFIXES.sub("", key): tensor for key, tensor in stored.items()}
    if len(tensors) < len(stored):
        raise ValueError(f"{path} holds a weight twice, with and without a wrapper's prefix.")
    return tensors


def _unpickled(path: Path) -> dict[str, Tensor]:
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # a training script's flags
            content: Any = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, EOFError, LookupError, OSError, RuntimeError) as error:
        raise ValueError(f"{path} is truncated, or holds something other than tensors.") from error
    if isinstance(content, dict):
        content = next((content[key] for key in _NESTS if content.get(key) is not None), content)
    if not isinstance(content, dict) or not all(isinstance(t, Tensor) for t in content.values()):
        raise ValueError(
            f"{path} is not a state dict: it holds something other than tensors. Load the weights "
            "into the timm or transformers model yourself, and call HookedViT.from_model."
        )
    return content
