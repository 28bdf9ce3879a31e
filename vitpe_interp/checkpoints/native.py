"""The package's own format: `config.json` beside `model.safetensors`."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from vitpe_interp.checkpoints.files import CONFIG, WEIGHT_FILES, WEIGHTS, Files, Folder
from vitpe_interp.config import HookedViTConfig
from vitpe_interp.storage import (
    StrPath,
    read_json,
    read_tensors,
    tensor_bytes,
    versioned_json,
    write_files,
)

_CHECKSUM = "weights_sha256"


def is_native(config: Mapping[str, Any]) -> bool:
    """Whether this content of a `config.json` is ours."""
    return _CHECKSUM in config


def write_checkpoint(
    folder: StrPath, cfg: HookedViTConfig, state_dict: Mapping[str, Tensor]
) -> None:
    """Save a model, in its own precision. Only a checkpoint in this format is ever replaced."""
    require_replaceable(folder)
    weights = tensor_bytes(state_dict)
    try:
        config = versioned_json(
            {_CHECKSUM: hashlib.sha256(weights).hexdigest(), "config": cfg.to_dict()}
        )
    except TypeError as error:
        raise ValueError(f"The config holds a value that JSON cannot: {error}.") from error
    # The config goes first, so that a folder is known as ours however far the write got.
    write_files(folder, {CONFIG: config, WEIGHTS: weights})


def require_replaceable(folder: StrPath) -> None:
    """Raise if saving into `folder` would spoil a checkpoint in another format."""
    found = Folder(Path(folder).expanduser()).find(CONFIG, *WEIGHT_FILES)
    if found and not (found.name == CONFIG and is_native(read_json(found))):
        raise FileExistsError(
            f"{found} was not written by vitpe_interp, so it is left alone. Choose another folder."
        )


def read_native(
    config: Mapping[str, Any], files: Files
) -> tuple[HookedViTConfig, dict[str, Tensor]]:
    """The inverse of `write_checkpoint`."""
    cfg = HookedViTConfig.from_dict(config["config"])
    path = files.require(WEIGHTS)
    weights = read_tensors(path)
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != config[_CHECKSUM]:
            raise ValueError(
                f"{path} is damaged, or is not the file that this {CONFIG} was saved with: "
                "its checksum differs."
            )
    return cfg, weights
