"""What an ablation does to images that had no part in choosing it."""

from contextlib import suppress
from dataclasses import dataclass
from typing import final

from torch.nn import functional as F

from vitpe_interp.analysis.measure import measure
from vitpe_interp.analysis.result import Result
from vitpe_interp.data.images import Images
from vitpe_interp.errors import NotApplicableError
from vitpe_interp.features.artifacts.subject import Subject
from vitpe_interp.hooks.intervention import Intervention
from vitpe_interp.metrics.accuracy import Accuracy
from vitpe_interp.metrics.activation import OUTPUT, Activation
from vitpe_interp.metrics.base import Accumulator, Metric, Setup
from vitpe_interp.metrics.per_image import Means, PerImageMetric, Scores
from vitpe_interp.metrics.reference import NoRows, first_condition
from vitpe_interp.metrics.regional import outliers


@final
@dataclass(frozen=True, kw_only=True)
class ArtifactCount(PerImageMetric):
    """`artifacts`: the number of patches whose norm is over `ratio` times their image's median."""

    ratio: float

    def scores(self, activation: Activation) -> Scores:
        return {"artifacts": outliers(activation, self.ratio).sum(1).float()}


@final
@dataclass(frozen=True)
class OutputAgreement(Metric):
    """`output_cosine` with the first condition's output, and `top1_agreement` if it has classes."""

    def start(self, setup: Setup) -> Accumulator:
        first = first_condition(self, setup)

        def scores(activation: Activation) -> Scores:
            here, there = (each.tensor.float() for each in (activation, activation.under(first)))
            found = {"output_cosine": F.cosine_similarity(here.flatten(1), there.flatten(1))}
            if setup.model.cfg.n_classes > 1:
                found["top1_agreement"] = (here.argmax(-1) == there.argmax(-1)).float()
            return found

        return NoRows() if setup.condition == first else Means(scores, [OUTPUT], {first: [OUTPUT]})


def measure_cost(subject: Subject, held_out: Images, ablation: Intervention) -> Result:
    """The conditions "intact" and "ablated", with accuracy if the images' labels allow it."""
    metrics = [ArtifactCount("resid_post", ratio=subject.ratio), OutputAgreement()]
    with suppress(NotApplicableError):
        Accuracy().start(Setup(subject.model, held_out, "intact", ("intact",)))
        metrics.append(Accuracy())
    conditions = {"intact": subject.interventions, "ablated": (*subject.interventions, ablation)}
    return measure(
        subject.model,
        held_out,
        metrics,
        conditions,
        size=subject.size,
        batch_size=subject.batch_size,
        progress=subject.progress,
    )
