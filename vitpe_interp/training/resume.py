"""A run's checkpoint: what the run is, and how far it has come."""

import json
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, final

import torch
from torch import Tensor

from vitpe_interp import storage
from vitpe_interp.config import HookedViTConfig
from vitpe_interp.fingerprint import fingerprint, own_code
from vitpe_interp.model.position.scheme import SCHEMES
from vitpe_interp.training.history import history_table

_SETTINGS, _STATE = "training.json", "training.safetensors"
_SECONDS_BETWEEN_SAVES = 3.0


def scheme_code(cfg: HookedViTConfig) -> dict[str, str]:
    """A hash of each scheme that the user wrote, since its name stays when it is edited."""
    codes = {name: own_code(SCHEMES[name]) for name in cfg.schemes}
    return {f"the code of {name}": fingerprint(code) for name, code in codes.items() if code}


def holds_weights(folder: Path, weights_file: Path) -> bool:
    """Whether the checkpoint in `folder` has these very weights, so that they cannot be lost."""
    if not (folder / _STATE).exists():
        return False
    saved, weights = storage.read_tensors(folder / _STATE), storage.read_tensors(weights_file)
    return all(name in saved and torch.equal(saved[name], w) for name, w in weights.items())


def holds_history(folder: Path, history_file: Path) -> bool:
    """Whether the checkpoint in `folder` has the very history that this CSV file has."""
    if not (folder / _STATE).exists():
        return False
    history = history_table(storage.read_tensors(folder / _STATE)["history"].tolist())
    return history_file.read_bytes().splitlines() == storage.csv_text(history).encode().splitlines()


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
        self.settings = json.loads(
            json.dumps({**settings, "initial weights": fingerprint(weights)})
        )
        self.saved_at = -float("inf")
        self.was_ahead = False

    @staticmethod
    def reserve(folder: storage.StrPath) -> AbstractContextManager[Path]:
        """Hold `folder` for a run. One where a save would replace a user's file is refused."""
        return storage.Record(_SETTINGS, key="initial weights").reserve(folder, [_STATE])

    def restore(self, optimizer_state: Mapping[str, Tensor]) -> list[list[float]]:
        """Load the weights and `optimizer_state` in place, and return the history so far."""
        if not (self.folder / _STATE).exists():
            return []
        found = storage.read_json(self.folder / _SETTINGS)
        saved = storage.read_tensors(self.folder / _STATE)
        saved_weights = {name: saved.get(name) for name in self.weights}
        self.was_ahead = fingerprint(saved_weights) != fingerprint(self.weights)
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

    def _require_same(self, found: dict[str, Any]) -> None:
        changed = [
            name for name in self.settings | found if found.get(name) != self.settings.get(name)
        ]
        if not changed:
            return
        name, advice = changed[0], "Use the same settings, or another folder"
        if name == "initial weights":
            advice = "Start from the same model, as new_model(cfg, seed) gives, or another folder"
        elif name in ("hooks", "interventions") or name.startswith("the code of"):
            advice += ". The globals that your code reads count too, even a list that it fills"
        raise ValueError(
            f"The checkpoint in {self.folder} is of another run: it has {name} = "
            f"{found.get(name)!r}, and this run {self.settings.get(name)!r}. {advice}."
        )
