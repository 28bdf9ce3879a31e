"""Metrics of some of the patches: those in a region, and of those the ones that are no outliers."""

from dataclasses import dataclass, field

from jaxtyping import Bool
from torch import Tensor

from vitpe_interp.metrics.activation import Activation
from vitpe_interp.metrics.base import SiteMetric
from vitpe_interp.region import Where, cell_mask

OUTLIER_RATIO = 3.0  # of a token's norm to the median in its image
NO_OUTLIERS = "_no_outliers"  # ends the name of a value that leaves them out

Kept = Bool[Tensor, "batch patch"]


def outliers(activation: Activation, ratio: float = OUTLIER_RATIO) -> Kept:
    """The patches whose norm is over `ratio` times their image's median, unless that is zero."""
    median = activation.norms.median(-1, keepdim=True).values
    return (activation.norms > ratio * median) & (median > 0)


@dataclass(frozen=True)
class RegionalMetric(SiteMetric):
    """A `SiteMetric` that takes a region."""

    region: Where | None = field(default=None, kw_only=True, metadata={"added_later": True})

    def in_region(self, activation: Activation) -> Kept:
        cells = cell_mask("patches" if self.region is None else self.region, activation.grid)
        cells = cells.reshape(-1, activation.layout.n_patches)
        if not cells.any(1).all():
            raise ValueError(f"The region of {self!r} holds no patch, in at least one image.")
        own = activation.hook.run.per_image(cells, "The region's mask")
        return own.to(activation.tensor.device).expand(len(activation.tensor), -1)
