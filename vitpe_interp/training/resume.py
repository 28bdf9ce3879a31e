"""A run's checkpoint: what the run is, and how far it has come."""

import hashlib
import json
import time
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, final

import numpy as np
import torch
from torch import Tensor

from vitpe_interp import storage
from vitpe_interp.data.images import Images

_SETTINGS, _STATE = "training.json", "training.safetensors"
_SECONDS_BETWEEN_SAVES = 3.0


def digest(value: object) -> str:
    """A hash of a value's whole content, which a `repr` abbreviates."""
    if isinstance(value, Images):
        return value.fingerprint
    if isinstance(value, Tensor):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray):
        content = repr(value.shape).encode() + value.tobytes()
    elif is_dataclass(value):
        parts = [getattr(value, spec.name) for spec in fields(value)]
        content = (type(value).__name__ + digest(parts)).encode()
    elif isinstance(value, Mapping):
        content = digest(sorted(value.items(), key=lambda item: str(item[0]))).encode()
    elif isinstance(value, list | tuple):
        content = " ".join(map(digest, value)).encode()
    else:
        content = repr(value).encode()
    return hashlib.sha256(content).hexdigest()[:16]


@final
class Checkpoint:
    """The settings never change, and all that does is in one file, so no crash can split them.

    Args:
        folder: Where the two files live.
        settings: All that decides the run's result, as JSON values.
        weights: The model's own tensors, as the run starts.

    Attributes:
        was_ahead: Whether `restore` changed the weights.
    """

    def __init__(
        self, folder: Path, settings: Mapping[str, Any], weights: Mapping[str, Tensor]
    ) -> None:
        self.folder, self.weights = folder, weights
        self.settings = json.loads(json.dumps({**settings, "initial weights": digest(weights)}))
        self.saved_at = -float("inf")
        self.was_ahead = False

    def restore(self, optimizer_state: Mapping[str, Tensor]) -> list[list[float]]:
        """Load the weights and `optimizer_state` in place, and return the history so far."""
        if not (self.folder / _STATE).exists():
            return []
        found = storage.read_json(self.folder / _SETTINGS)
        saved = storage.read_tensors(self.folder / _STATE)
        saved_weights = {name: saved.get(name) for name in self.weights}
        self.was_ahead = digest(saved_weights) != digest(self.weights)
        if not self.was_ahead:  # the very model that this run trained
            self.settings["initial weights"] = found.get("initial weights")
        self._require_same(found)
        live = {**self.weights, **optimizer_state}
        shapes = {name: tensor.shape for name, tensor in saved.items() if name != "history"}
        if "history" not in saved or shapes != {name: t.shape for name, t in live.items()}:
            raise ValueError(f"{self.folder / _STATE} does not hold this run's tensors. Delete it.")
        for name, tensor in live.items():
            tensor.copy_(saved[name])
        history: list[list[float]] = saved["history"].tolist()
        return history

    def save(
        self, optimizer_state: Mapping[str, Tensor], history: list[list[float]], is_last: bool
    ) -> None:
        """Save after an epoch, unless the last save was moments ago."""
        if not is_last and time.monotonic() - self.saved_at < _SECONDS_BETWEEN_SAVES:
            return
        rows = torch.tensor(history, dtype=torch.float64)
        state = storage.tensor_bytes({**self.weights, **optimizer_state, "history": rows})
        settings = storage.versioned_json(self.settings)
        storage.write_files(self.folder, {_SETTINGS: settings, _STATE: state})
        self.saved_at = time.monotonic()

    def _require_same(self, found: Mapping[str, Any]) -> None:
        changed = [name for name, value in self.settings.items() if found.get(name) != value]
        if not changed:
            return
        name, advice = changed[0], "Use the same settings, or another folder"
        if name == "initial weights":
            advice = "Start from the same model, as new_model(cfg, seed) gives, or another folder"
        raise ValueError(
            f"The checkpoint in {self.folder} is of another run: it has {name} = "
            f"{found.get(name)!r}, and this run {self.settings[name]!r}. {advice}."
        )
