"""What a metric is shown: one activation of one batch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from jaxtyping import Float, Int
from torch import Tensor

from vitpe_interp.hooks.point import Hook
from vitpe_interp.model.matmul import products
from vitpe_interp.precision import widened

N_GROUPS = 10
OUTPUT = "output"  # stands among the names of hook points for the model's output

Stage = Literal["fit", "validation", "test"]


@dataclass(frozen=True)
class BatchInfo:
    """The images behind an activation.

    Attributes:
        ids: Their indices among all the images.
        groups: The jackknife group of each, below `N_GROUPS`.
        labels: Their labels, if there are any.
        stage: Their side of the split that probes use. A batch never spans two.
    """

    ids: Int[Tensor, " batch"]
    groups: Int[Tensor, " batch"]
    labels: Int[Tensor, " batch"] | None
    stage: Stage


@dataclass(eq=False)
class Seen:
    """An activation, with the products that metrics share.

    Nothing here is a copy. So edit nothing in place, and use `reshape`, not `view`.
    """

    tensor: Tensor
    hook: Hook
    batch: BatchInfo

    @property
    def grid(self) -> tuple[int, int]:
        return self.hook.run.grid

    @cached_property
    def patches(self) -> Float[Tensor, "batch patch width"]:
        """The patch tokens, in fp32 or better."""
        return widened(self.tensor[:, self.hook.run.n_prefix :])

    @cached_property
    def gram(self) -> Float[Tensor, "batch patch patch"]:
        """Inner products of the patch tokens."""
        return products(self.patches, self.patches).contiguous()

    @cached_property
    def cosine(self) -> Float[Tensor, "batch patch patch"]:
        """Cosines of the patch tokens. A zero token has cosine 0 with everything."""
        squared_norm = self.gram.diagonal(dim1=1, dim2=2)
        inverse = squared_norm.rsqrt().where(squared_norm != 0, 0)
        return (self.gram * inverse[:, :, None]).mul_(inverse[:, None])

    def under(self, condition: str) -> "Seen":
        """The same point and images under another condition, named in `Accumulator.sources`.

        The two conditions must have the same grid, unless this is the output.
        """
        run, name = self.hook.run, self.hook.name
        tensor = (run.sources[condition] if name == OUTPUT else run.source(condition)).tensors[name]
        return Seen(tensor, self.hook, self.batch)
