"""What is scored. A function of the output becomes a metric, so that both take one path."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, final

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional as F

from vitpe_interp.errors import NotApplicableError
from vitpe_interp.metrics.activation import N_GROUPS, OUTPUT, Activation
from vitpe_interp.metrics.base import Accumulator, Array, Metric, Row, Setup, Tally
from vitpe_interp.metrics.intervals import Estimate
from vitpe_interp.metrics.qk import QKShares
from vitpe_interp.precision import widened

SOURCE = "source"  # the name of the source run among conditions: the first, for paired metrics

NO_GRADIENT = (
    "An estimate needs a score with a gradient, and this one has none. Pass a differentiable "
    "function of the output, or a metric such as Loss, AttentionDistance or a probe. A sweep "
    "with method='exact' takes any score."
)

Score = Callable[[Tensor], Any] | Metric | None


@final
@dataclass(frozen=True)
class OutputScore(Metric):
    """The mean over images of a function of the output, or of the default score."""

    function: Callable[[Tensor], Any] | None = None

    def start(self, setup: Setup) -> Accumulator:
        return OutputMean(self.function, has_logits=setup.model.head is not None)


class OutputMean(Accumulator):
    def __init__(self, function: Callable[[Tensor], Any] | None, has_logits: bool) -> None:
        super().__init__([OUTPUT], {SOURCE: [OUTPUT]} if function is None else None)
        self.function, self.has_logits = function, has_logits
        self.is_by_image = True  # a batch's mean says nothing of the spread over images

    def scores(self, activation: Activation) -> Float[Tensor, " batch"]:
        """Each image's score, or their mean for each, with its gradient if it has one."""
        out = widened(activation.tensor).clone()
        if self.function is None:
            source = activation.under(SOURCE).tensor.to(out)
            if self.has_logits:
                return out.gather(1, source.argmax(1, keepdim=True))[:, 0]
            return (out * F.normalize(source, dim=1)).sum(1)
        values = torch.as_tensor(self.function(out))
        if values.shape not in ((), (len(out),)):
            raise ValueError(
                f"The score returned shape {tuple(values.shape)}. It must give a number for each "
                f"of the {len(out)} images, or their mean."
            )
        values = values if values.is_floating_point() else values.float()
        if not values.isfinite().all():
            raise ValueError(
                f"The score is not finite among images {activation.batch.ids.tolist()[:8]}."
            )
        self.is_by_image &= values.numel() == len(out)
        return values.expand(len(out))

    def update(self, activation: Activation) -> None:
        scores = self.scores(activation)
        self.tally.add_by_group("score", scores, activation)
        self.tally.keep_per_image("score", scores, activation)

    def finish(self) -> Iterator[Row | Array]:
        default = "source's top logit" if self.has_logits else "projection on source's features"
        name = default if self.function is None else getattr(self.function, "__name__", "score")
        mean, n_images = self.tally.mean("score"), self.tally.count("score")
        mean = mean if self.is_by_image else Estimate(mean.value)
        yield Row(name.replace("<lambda>", "score"), mean, n_images)


def as_metric(score: Score) -> Metric:
    if isinstance(score, QKShares):
        raise NotApplicableError(
            "QKShares makes runs of its own, which a patch would not reach. Score a head's pattern "
            "with AttentionDistance or AttentionAtOffset, or compare conditions in vi.measure."
        )
    if isinstance(score, Metric):
        return score
    if isinstance(score, type) or not (score is None or callable(score)):
        raise TypeError(
            f"score is a function of the output, or a metric such as vi.SSDC(), not {score!r}."
        )
    return OutputScore(score)


class _Overheard(Tally):
    """Sums nothing, and holds each image's values with their graph."""

    def add_by_group(self, key: Hashable, values: Tensor, activation: Activation) -> None:
        pass

    def keep_per_image(self, metric: str, values: Tensor, activation: Activation) -> None:
        self.kept.setdefault(("values", metric), []).append(values)


def image_scores(
    accumulator: Accumulator, activations: Sequence[Activation]
) -> Float[Tensor, " scored"]:
    """`one_number` for each image, with its graph. The accumulator's own tally is lost."""
    accumulator.tally = heard = _Overheard()
    for activation in activations:
        accumulator.show(activation)
    found = [v for key, v in heard.kept.items() if isinstance(key, tuple) and key[0] == "values"]
    if not (found and found[0][0].requires_grad):
        raise ValueError(NO_GRADIENT)
    values, heads = torch.stack(found[0]).mean(0), getattr(accumulator, "heads", None)
    return values if values.ndim == 1 else values[:, heads or slice(None)].mean(1)


def one_number(accumulator: Accumulator) -> tuple[str, np.ndarray]:
    """A metric's first quantity, averaged over its layers and heads.

    Returns:
        Its name, and its value followed by the jackknife's replicates.
    """
    rows = [row for row in accumulator.finish() if isinstance(row, Row)]
    if not rows:
        raise NotApplicableError("This metric gives only arrays, and a sweep needs a number.")
    name = rows[0].metric
    estimates = [row.estimate for row in rows if row.metric == name]
    values = [np.append(e.value, np.broadcast_to(e.replicates, N_GROUPS)) for e in estimates]
    return name if len(values) == 1 else f"mean {name}", np.mean(values, 0)
