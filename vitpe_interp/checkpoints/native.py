"""The package's own format: `config.json` beside `model.safetensors`.

Two files cannot be replaced at once. So while a save is under way, `config.json` describes both the
new weights and those that they replace, and the checksum says which of them the folder holds.
"""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from vitpe_interp.checkpoints.files import CONFIG, WEIGHT_FILES, WEIGHTS, Files, Folder
from vitpe_interp.config import HookedViTConfig
from vitpe_interp.distributed import is_main
from vitpe_interp.storage import (
    StrPath,
    claim,
    read_json,
    read_tensors,
    tensor_bytes,
    versioned_json,
    write_files,
)

_CHECKSUM, _REPLACED = "weights_sha256", "replaces"


def is_native(config: Mapping[str, Any]) -> bool:
    """Whether this content of a `config.json` is ours."""
    return _CHECKSUM in config


def write_checkpoint(
    folder: StrPath, cfg: HookedViTConfig, state_dict: Mapping[str, Tensor]
) -> None:
    """Save a model, in its own precision. Only a checkpoint in this format is ever replaced."""
    require_replaceable(folder)
    weights = tensor_bytes(state_dict)
    record = {_CHECKSUM: hashlib.sha256(weights).hexdigest(), "config": cfg.to_dict()}
    try:
        config = versioned_json(record)
    except TypeError as error:
        raise ValueError(f"The config holds a value that JSON cannot: {error}.") from error
    if not is_main():
        return
    with claim(folder) as path:
        if (path / CONFIG).exists():
            both = versioned_json(record | {_REPLACED: read_json(path / CONFIG)})
            write_files(path, {CONFIG: both, WEIGHTS: weights})
            write_files(path, {CONFIG: config})
        else:  # the config goes first, so that the folder is known as ours however far this gets
            write_files(path, {CONFIG: config, WEIGHTS: weights})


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
    path = files.require(WEIGHTS)
    with path.open("rb") as file:
        weights = read_tensors(path)
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
        if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            raise ValueError(f"{path} was replaced while it was being read. Try again.")
    while config[_CHECKSUM] != checksum:
        if _REPLACED not in config:
            raise ValueError(
                f"{path} is damaged, or is not the file that this {CONFIG} was saved with: "
                "its checksum differs."
            )
        config = config[_REPLACED]
    return HookedViTConfig.from_dict(config["config"]), weights
