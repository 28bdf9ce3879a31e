"""One seed of one run: the folder that its settings name, and the work that fills it."""

import hashlib
import json
import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, final

import torch

from vitpe_interp import storage
from vitpe_interp.analysis.measure import measure
from vitpe_interp.config import HookedViTConfig
from vitpe_interp.data.images import Images
from vitpe_interp.fingerprint import fingerprint, settings_of
from vitpe_interp.studies.study import RUNS_FOLDER, Measurement, Run
from vitpe_interp.training.loop import count_classes, hardware, new_model, train
from vitpe_interp.training.resume import scheme_code
from vitpe_interp.vit import HookedViT

_RECORD = "run.json"  # written last, so it marks a whole model


@final
@dataclass(frozen=True)
class Job:
    """A model to train and measure. Its folder depends on all that decides its weights, only."""

    run: Run
    seed: int
    images: Images
    out: Path

    @cached_property
    def cfg(self) -> HookedViTConfig:
        n_classes = count_classes(self.images)
        return replace(self.run.cfg, n_classes=n_classes, class_names=self.images.classes)

    @cached_property
    def identity(self) -> dict[str, Any]:
        recipe = self.run.recipe
        return {
            "model": settings_of(self.cfg) | {"pos_encoding": self.cfg.schemes},
            "recipe": None if recipe is None else settings_of(replace(recipe, seed=self.seed)),
            "interventions": [fingerprint(edit) for edit in self.run.interventions],
            **scheme_code(self.cfg),
            "seed": self.seed,
            "data": self.images.fingerprint,
        }

    @cached_property
    def folder(self) -> Path:
        """Named after the settings and not the run, so that other studies find it too."""
        words = ["+".join(self.cfg.schemes) or "none"]
        words += ["causal"] if self.cfg.causal else []
        words += ["untrained"] if self.run.recipe is None else []
        words += [type(edit).__name__.lower() for edit in self.run.interventions]
        key = hashlib.sha256(json.dumps(self.identity, sort_keys=True).encode()).hexdigest()[:12]
        return self.out / RUNS_FOLDER / "-".join([*words, f"seed{self.seed}", key])

    @property
    def is_trained(self) -> bool:
        return (self.folder / _RECORD).exists()

    def record(self) -> dict[str, Any]:
        """What was really run: the recipe, the hardware and the time."""
        return storage.read_json(self.folder / _RECORD)

    def train(self, device: torch.device, progress: bool) -> None:
        """Train from the last checkpoint, if there is one, and store the model."""
        model, files, seconds = new_model(self.cfg, self.seed).to(device), {}, 0.0
        checkpoint = self.folder / "checkpoint"
        if self.run.recipe is not None:
            history = train(
                model,
                self.images,
                interventions=self.run.interventions,
                checkpoint=checkpoint,
                progress=progress,
                **self.identity["recipe"],
            )
            files, seconds = {"history.csv": storage.csv_text(history)}, history["seconds"].sum()
        model.save_pretrained(self.folder)
        record = {
            "identity": self.identity,
            "recipe": model.cfg.provenance.get("recipe"),
            "hardware": hardware(device),
            "seconds": float(seconds),
        }
        storage.write_files(self.folder, {**files, _RECORD: storage.versioned_json(record)})
        shutil.rmtree(checkpoint, ignore_errors=True)

    def measurement_folder(self, measurement: Measurement, images: Images) -> Path:
        # A list, since the order of the conditions decides what fragility is measured against.
        conditions = list(measurement.conditions.items())
        key = fingerprint([measurement.metrics, conditions, images.fingerprint])
        return self.folder / "measured" / key

    def is_measured(self, measurement: Measurement, images: Images) -> bool:
        return (self.measurement_folder(measurement, images) / "result.json").exists()

    def measure(
        self, measurement: Measurement, images: Images, device: torch.device, progress: bool
    ) -> None:
        """Measure the stored model, and store the result."""
        model = HookedViT.from_pretrained(self.folder, device=device)
        result = measure(
            model, images, list(measurement.metrics), measurement.conditions, progress=progress
        )
        result = replace(result, about={**result.about, "hardware": hardware(device)})
        result.save(self.measurement_folder(measurement, images))
