"""The linear probe in closed form: ridge for the coordinates, shrinkage LDA for the class."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vitpe_interp.matmul import linear
from vitpe_interp.metrics.activation import Activation
from vitpe_interp.metrics.base import Tally
from vitpe_interp.metrics.probes.readout import Readout
from vitpe_interp.metrics.probes.task import Task, inverse_deviation
from vitpe_interp.precision import precise

# Both are added to the diagonal of a covariance of standardised tokens.
PENALTIES = tuple(10.0**power for power in range(-5, 4))
SHRINKAGE = 1e-3

_WORTH_FP32 = 2**22  # multiplications in one image's XᵀX


def add_sums(
    tally: Tally, activation: Activation, task: Task, labels: Int[Tensor, "2 batch patch"]
) -> None:
    """Add a batch to its stage's XᵀX, and to the sum of each class under both labellings."""
    key = (activation.batch.stage, activation.hook.block)
    wide = precise(activation.patches)
    tokens, width = wide.flatten(0, 1), wide.shape[-1]
    if (key, "products") not in tally.sums:
        tally.start((key, "products"), (width, width), like=wide)
        tally.start((key, "classes"), (2, task.n_classes, width), like=wide)
    tally.add((key, "tokens"), wide.new_full((), len(tokens)))
    for sums, label in zip(tally.sums[key, "classes"], labels.to(wide.device), strict=True):
        sums.index_add_(0, label.flatten(), tokens)

    products = tally.sums[key, "products"]
    if not wide.is_cpu or wide.shape[1] * width**2 < _WORTH_FP32:
        products.addmm_(tokens.T, tokens)
        return
    # fp32 is several times faster, and the solve magnifies its rounding. One centred image at a
    # time, that rounding is small and the same at every batch size.
    means, widened = wide.mean(1), torch.empty_like(products)
    for patches, mean in zip(activation.patches.cpu(), means.float(), strict=True):
        channels = (patches.float() - mean).T.contiguous()
        products += widened.copy_(linear(channels, channels))
    products.addmm_(means.T, means, alpha=wide.shape[1])


@dataclass(frozen=True)
class _Moments:
    """One stage's tokens. Every image has each class equally often."""

    second: Float[Tensor, "width width"]
    class_means: Float[Tensor, "2 classes width"]

    @classmethod
    def of(cls, tally: Tally, key: Hashable) -> "_Moments":
        n_tokens, classes = tally.sums[key, "tokens"], tally.sums[key, "classes"]
        return cls(tally.sums[key, "products"] / n_tokens, classes * classes.shape[1] / n_tokens)

    @property
    def mean(self) -> Float[Tensor, " width"]:
        return self.class_means[0].mean(0)

    def standardised(self, centre: Tensor, scale: Tensor) -> "_Moments":
        """The moments of `(tokens - centre) * scale`."""
        offset = self.mean - centre
        second = self.second - self.mean.outer(self.mean) + offset.outer(offset)
        return _Moments(second * scale.outer(scale), (self.class_means - centre) * scale)


def fit_linear(tally: Tally, layer: int | None, task: Task) -> list[Readout]:
    """The probe and its control, from what `add_sums` gathered."""
    fit, validation = (_Moments.of(tally, (stage, layer)) for stage in ("fit", "validation"))
    centre = fit.mean
    scale = inverse_deviation(centre, fit.second.diagonal() - centre.square())
    fit, validation = (moments.standardised(centre, scale) for moments in (fit, validation))
    coordinates = task.coordinates(centre.device).to(centre)
    middle = coordinates.mean(0)
    slopes = _ridge(fit, validation, coordinates - middle)
    readouts = []
    for class_means, slope in zip(fit.class_means, slopes, strict=True):
        weight, bias = _discriminant(fit.second, class_means)
        weight, bias = torch.cat([weight, slope]) * scale, torch.cat([bias, middle])
        bias += weight @ (centre.float() - centre)  # what storing the centre in fp32 loses
        readouts.append(Readout(centre.float(), weight.float(), bias.float()))
    return readouts


def _ridge(
    fit: _Moments, validation: _Moments, targets: Float[Tensor, "classes axis"]
) -> Float[Tensor, "2 axis width"]:
    """For each labelling, the ridge weights whose penalty does best on the validation images."""
    fit_cross, validation_cross = (
        targets.T @ moments.class_means / len(targets) for moments in (fit, validation)
    )
    values, vectors = torch.linalg.eigh(fit.second)
    penalties = values.new_tensor(PENALTIES).view(-1, 1, 1, 1)
    weights = (fit_cross @ vectors / (values.clamp(min=0) + penalties)) @ vectors.T
    # The squared error, less the variance of the targets, which no penalty changes.
    errors = ((weights @ validation.second - 2 * validation_cross) * weights).sum((2, 3))
    return torch.stack([weights[best, i] for i, best in enumerate(errors.argmin(0))])


def _discriminant(
    covariance: Float[Tensor, "width width"], class_means: Float[Tensor, "classes width"]
) -> tuple[Float[Tensor, "classes width"], Float[Tensor, " classes"]]:
    within = covariance - class_means.T @ class_means / len(class_means)
    within.diagonal().add_(SHRINKAGE)
    weight = torch.linalg.solve(within, class_means.T).T
    return weight, -(weight * class_means).sum(1) / 2
