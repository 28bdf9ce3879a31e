"""Finding a checkpoint's files: in a folder, among the shipped models, or on the hub."""

import pickle
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import final

import torch
from torch import Tensor

from vitpe_interp.errors import unknown
from vitpe_interp.storage import StrPath, read_json, read_tensors

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHT_FILES = (
    WEIGHTS,
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
SHIPPED = Path(__file__).parent / "shipped"

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Files(ABC):
    """The files of one checkpoint."""

    @abstractmethod
    def find(self, *names: str) -> Path | None:
        """The first of `names` that the checkpoint has."""

    def require(self, *names: str) -> Path:
        if path := self.find(*names):
            return path
        raise FileNotFoundError(
            f"{self} is not a whole checkpoint: it has no {' or '.join(names)}."
        )

    def tensors(self) -> dict[str, Tensor]:
        """Every stored tensor, from one file or from shards."""
        path = self.require(*WEIGHT_FILES)
        if path.suffix != ".json":
            return _read_weights(path)
        shard_of = read_json(path).get("weight_map")
        if not isinstance(shard_of, dict):
            raise ValueError(f"{path} is damaged: it has no weight_map.")
        shards = [self.require(name) for name in sorted(set(shard_of.values()))]
        return {key: tensor for shard in shards for key, tensor in _read_weights(shard).items()}


@final
@dataclass(frozen=True)
class Folder(Files):
    path: Path

    def find(self, *names: str) -> Path | None:
        return next((self.path / name for name in names if (self.path / name).is_file()), None)

    def __str__(self) -> str:
        return str(self.path)


@final
class Hub(Files):
    """A model on the Hugging Face hub. The network is asked only for what the cache lacks."""

    def __init__(self, repo: str) -> None:
        self.repo = repo
        self.revision: str | None = None

    def find(self, *names: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        # Each answer is a path, None for "not known", or a marker for "known not to exist".
        cached = {n: try_to_load_from_cache(self.repo, n, revision=self.revision) for n in names}
        found = next((path for path in cached.values() if isinstance(path, str)), None)
        for name in names:
            if found is None and cached[name] is None:
                found = self._download(name)
        if found is None:
            return None
        self.revision = self.revision or Path(found).parent.name  # all files from one commit
        return Path(found)

    def _download(self, name: str) -> str | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            return hf_hub_download(self.repo, name, revision=self.revision)
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError as error:
            raise PermissionError(
                f"{self.repo} is gated. Accept its terms on the hub, then run `hf auth login`."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise FileNotFoundError(
                f"{self.repo!r} is neither a folder nor a model on the Hugging Face hub. "
                "If it is private, run `hf auth login`."
            ) from error
        except Exception as error:  # a broken transfer raises the HTTP client's own types
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            raise OSError(
                f"{self.repo!r} is not a folder, its {name} is not in the hub cache, and the "
                f"download failed. Check the name and the network. ({reason})"
            ) from error

    def __str__(self) -> str:
        return self.repo


def shipped_models() -> list[str]:
    """The names of the models that come with the package."""
    return sorted(path.parent.name for path in SHIPPED.glob(f"*/{CONFIG}"))


def locate(name: StrPath) -> Files:
    """What `name` means: a checkpoint's folder, else a shipped model, else a hub id."""
    path = Path(name).expanduser()
    if name in shipped_models() and not (path / CONFIG).exists():
        return Folder(SHIPPED / path)
    if name and path.is_dir():
        return Folder(path)
    if path.is_file():
        raise NotADirectoryError(
            f"{path} is a file. Give the folder with {CONFIG} and the weights."
        )
    if isinstance(name, str) and _HUB_ID.fullmatch(name):
        return Hub(name)
    if isinstance(name, str) and re.fullmatch(r"[\w.-]*", name):
        raise FileNotFoundError(
            "A model is a folder, a hub id such as 'facebook/dinov2-small', or a shipped model. "
            + unknown("model", name, shipped_models())
        )
    raise FileNotFoundError(f"There is no folder {path}.")


def _read_weights(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return read_tensors(path)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, EOFError, LookupError, OSError, RuntimeError) as error:
        raise ValueError(f"{path} is truncated, or holds something other than tensors.") from error
    if not isinstance(content, dict) or not all(isinstance(t, Tensor) for t in content.values()):
        raise ValueError(f"{path} is not a state dict: it holds something other than tensors.")
    return content
