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
from vitpe_interp.analysis.result_files import RECORD
from vitpe_interp.config import HookedViTConfig
from vitpe_interp.data.images import Images
from vitpe_interp.fingerprint import fingerprint, settings_of
from vitpe_interp.studies.study import RUNS_FOLDER, Measurement, ModelSpec
from vitpe_interp.training.loop import count_classes, hardware, train
from vitpe_interp.training.resume import scheme_code
from vitpe_interp.training.untrained import new_model
from vitpe_interp.vit import HookedViT

_RUN_FILE = "run.json"  # written last, so it marks a whole model


@final
class MeasureTask:
    """A measurement on its images.

    Attributes:
        key: A hash of both. It is taken once, since a user's metric may change its own globals.
    """

    def __init__(self, measurement: Measurement, test_images: Images) -> None:
        self.measurement = measurement
        self.images = test_images.sample(measurement.limit or len(test_images))
        # A list, since the order of the conditions decides what fragility is measured against.
        conditions = list(measurement.conditions.items())
        self.key = fingerprint([measurement.metrics, conditions, self.images.fingerprint])


@final
@dataclass(frozen=True)
class Job:
    """A model to train and measure. Its folder depends on all that decides its weights, only."""

    run: ModelSpec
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
        return (self.folder / _RUN_FILE).exists()

    def record(self) -> dict[str, Any]:
        """What was really run: the recipe, the hardware and the time."""
        return storage.read_json(self.folder / _RUN_FILE)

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
        storage.write_files(self.folder, {**files, _RUN_FILE: storage.versioned_json(record)})
        shutil.rmtree(checkpoint, ignore_errors=True)

    def measurement_folder(self, task: MeasureTask) -> Path:
        return self.folder / "measured" / task.key

    def is_measured(self, task: MeasureTask) -> bool:
        return (self.measurement_folder(task) / RECORD.name).exists()

    def measure(self, task: MeasureTask, device: torch.device, progress: bool) -> None:
        """Measure the stored model, and store the result."""
        model, block = HookedViT.from_pretrained(self.folder, device=device), task.measurement
        result = measure(
            model, task.images, list(block.metrics), block.conditions, progress=progress
        )
        result = replace(result, about={**result.about, "hardware": hardware(device)})
        result.save(self.measurement_folder(task))
