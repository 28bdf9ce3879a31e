"""Metrics of the logits: accuracy, fragility and loss."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import final

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn import functional as F

from vitpe_interp.data.labels import match_classes
from vitpe_interp.errors import NotApplicableError
from vitpe_interp.metrics.activation import OUTPUT, Activation
from vitpe_interp.metrics.base import Accumulator, Array, Metric, Row, Setup
from vitpe_interp.metrics.intervals import jackknife, wilson


class _Labelled(Accumulator):
    """Reads the output, knowing which logit is right for each image."""

    def __init__(self, setup: Setup, reference: str | None = None) -> None:
        super().__init__([OUTPUT], {} if reference is None else {reference: [OUTPUT]})
        cfg = setup.model.cfg
        if cfg.problem_type == "regression" or cfg.n_classes == 1:
            raise NotApplicableError(
                "The model's head does regression or has one output, so it does not choose among "
                "classes. Score its output with a metric of your own."
            )
        self.reference, self.n_classes = reference, cfg.n_classes
        logit_of_label = match_classes(setup.images, cfg.class_names, cfg.n_classes)
        self.logit_of_label = torch.as_tensor(logit_of_label, device=setup.model.device)

    def targets(self, activation: Activation) -> Int[Tensor, " batch"]:
        if (shape := activation.tensor.shape[1:]) != (self.n_classes,):
            raise ValueError(
                f"The model gives each image an output of shape {tuple(shape)}, and its config has "
                f"{self.n_classes} classes. vi.with_new_head changes the head and its classes."
            )
        assert activation.batch.labels is not None  # match_classes refuses images without labels
        return self.logit_of_label[activation.batch.labels]


@final
@dataclass(frozen=True)
class Accuracy(Metric):
    """Top-1 `accuracy`, and `fragility`: the share of the first condition's accuracy that is lost.

    Classes are matched to the model's by WordNet id or name, never by their order.
    """

    def start(self, setup: Setup) -> Accumulator:
        first = setup.conditions[0]
        return _Hits(setup, None if setup.condition == first else first)


class _Hits(_Labelled):
    def update(self, activation: Activation) -> None:
        targets = self.targets(activation)
        hits = activation.tensor.argmax(-1) == targets
        self.tally.add_by_group("here", hits, activation)
        self.tally.keep_per_image("accuracy", hits, activation)
        if self.reference is not None:
            clean = activation.under(self.reference).tensor
            self.tally.add_by_group("clean", clean.argmax(-1) == targets, activation)

    def finish(self) -> Iterator[Row | Array]:
        counts, hits = self.tally.by_group("here")
        n_images = int(counts.sum())
        share = wilson(hits.sum(), n_images)._replace(replicates=self.tally.mean("here").replicates)
        yield Row("accuracy", share, n_images, chance=1 / self.n_classes)
        if self.reference is not None:
            clean_hits = self.tally.by_group("clean")[1]
            lost = jackknife(_fragility, counts, hits, clean_hits)
            yield Row("fragility", lost.clip(None, 1), n_images)


def _fragility(count: float, hits: float, clean_hits: float) -> float:
    return 1 - hits / clean_hits if clean_hits else np.nan


@final
@dataclass(frozen=True)
class Loss(Metric):
    """Mean cross-entropy in nats. Its rise under `PermuteTokens` is the shuffle test of NoPos."""

    def start(self, setup: Setup) -> Accumulator:
        if setup.model.cfg.problem_type == "multi_label_classification":
            raise NotApplicableError(
                "The model's head is multi-label: its loss needs a yes or no for every class, and "
                "images have one label each. Use Accuracy, or a metric of your own."
            )
        return _CrossEntropy(setup)


class _CrossEntropy(_Labelled):
    def update(self, activation: Activation) -> None:
        loss = F.cross_entropy(
            activation.tensor.float(), self.targets(activation), reduction="none"
        )
        self.tally.add_by_group("loss", loss, activation)
        self.tally.keep_per_image("loss", loss, activation)

    def finish(self) -> Iterator[Row | Array]:
        mean = self.tally.mean("loss").clip(0, None)
        yield Row("loss", mean, self.tally.count("loss"), chance=np.log(self.n_classes))
