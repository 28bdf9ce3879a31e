"""How far a condition moves the patch tokens: a cost that needs no labels."""

from dataclasses import dataclass
from typing import final

from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional as F

from vitpe_interp.metrics.activation import Activation
from vitpe_interp.metrics.base import Accumulator, Setup, SiteMetric
from vitpe_interp.metrics.per_image import Means, Scores
from vitpe_interp.metrics.reference import NoRows, first_condition


@final
@dataclass(frozen=True)
class FeatureChange(SiteMetric):
    """`feature_change`: 1 less the cosine between a patch's token here and in the first condition.

    It is 0 if nothing changed, and about 1 if the tokens are unrelated. Each image's mean token is
    subtracted first, since a direction that all its patches share would pass for agreement. A
    permuted patch is compared with itself, wherever it went. The first condition has no rows.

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

        def scores(activation: Activation) -> Scores:
            run = activation.hook.run
            here = _directions(activation.patches, run.origins)
            there = _directions(activation.under(first).patches, run.source(first).origins)
            # For unit vectors this is 1 - cosine, and it is 0 for two tokens that are both zero.
            return {"feature_change": (here - there).square().sum(-1).mean(-1) / 2}

        return NoRows() if setup.condition == first else Means(scores, points, {first: points})


def _directions(
    patches: Float[Tensor, "batch patch width"], origins: Int[Tensor, "batch patch"]
) -> Float[Tensor, "batch patch width"]:
    """The centred tokens at unit length, each back in the cell that its content came from."""
    in_place = patches.take_along_dim(origins.argsort()[..., None], 1)
    return F.normalize(in_place - in_place.mean(1, keepdim=True), dim=-1)
