"""How far a condition moves the patch tokens: a cost that needs no labels."""

from dataclasses import dataclass
from typing import final

from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional as F

from vitpe_interp.errors import NotApplicableError
from vitpe_interp.metrics.activation import Activation
from vitpe_interp.metrics.base import Accumulator, Setup, SiteMetric
from vitpe_interp.metrics.per_image import Means, Scores
from vitpe_interp.metrics.reference import NoRows, first_condition

_Patches = Float[Tensor, "batch patch width"]

_CONSTANT = 1e-5  # a channel that varies by less than this share of its size holds only rounding


@final
@dataclass(frozen=True)
class FeatureChange(SiteMetric):
    """`feature_change`: 1 less the cosine between a patch's token here and in the first condition.

    It is 0 if nothing changed, and about 1 if the tokens are unrelated. Each image's mean token is
    subtracted first, since a direction that all its patches share would pass for agreement. A
    permuted patch is compared with itself, wherever it went. The first condition has no rows.

    One channel can hold much of the variance, as in MAE's output, and then it alone sets the
    cosine. `feature_change_standardised` first scales each channel to unit variance in each image.

    Args:
        site: Any point with a token axis.
        layers: All by default.

    Example:
        ```python
        conditions = {"intact": [], "no PE": vi.AblatePE()}
        vi.measure(model, images, vi.FeatureChange("ln_final_out"), conditions)
        ```
    """

    def start(self, setup: Setup) -> Accumulator:
        first, points = first_condition(self, setup), self.points(setup.model)
        if "key" in setup.model.points[points[0]].axes:
            raise NotApplicableError(f"A shuffle moves the keys of {self.site!r}. Try site='z'.")

        def scores(activation: Activation) -> Scores:
            run = activation.hook.run
            here = _in_place(activation.patches, run.origins)
            there = _in_place(activation.under(first).patches, run.source(first).origins)
            return {
                "feature_change": _change(_centred(here), _centred(there)),
                "feature_change_standardised": _change(_standardised(here), _standardised(there)),
            }

        return NoRows() if setup.condition == first else Means(scores, points, {first: points})


def _in_place(patches: _Patches, origins: Int[Tensor, "batch patch"]) -> _Patches:
    """Each token back in the cell that its content came from."""
    return patches.take_along_dim(origins.argsort()[..., None], 1)


def _centred(patches: _Patches) -> _Patches:
    return patches - patches.mean(1, keepdim=True)


def _standardised(patches: _Patches) -> _Patches:
    centred = _centred(patches)
    spread, size = (each.square().mean(1, keepdim=True).sqrt() for each in (centred, patches))
    return (centred / spread).where(spread > _CONSTANT * size, 0)


def _change(here: _Patches, there: _Patches) -> Float[Tensor, " batch"]:
    """1 less the cosine, in a form that gives 0 for two tokens that are both zero."""
    return (F.normalize(here, dim=-1) - F.normalize(there, dim=-1)).square().sum(-1).mean(-1) / 2
