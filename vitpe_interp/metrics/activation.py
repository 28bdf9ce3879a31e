"""What a metric is shown: one activation of one batch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vitpe_interp.errors import NotApplicableError
from vitpe_interp.hooks.point import Hook
from vitpe_interp.matmul import products
from vitpe_interp.memory import require_memory
from vitpe_interp.precision import widened
from vitpe_interp.token_layout import TokenLayout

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
        per_image: Whether each image's values are to be kept.
    """

    ids: Int[Tensor, " batch"]
    groups: Int[Tensor, " batch"]
    labels: Int[Tensor, " batch"] | None
    stage: Stage
    per_image: bool = False


@dataclass(eq=False)
class Activation:
    """What a metric is shown: one point of one batch, with the products that metrics share.

    Nothing here is a copy. So edit nothing in place, and use `reshape`, not `view`.

    Attributes:
        tensor: The activation, with the axes `hook.axes`.
        hook: Its point, with `name`, `block` and `run`.
        batch: The images behind it, with their `ids` and `labels`.
    """

    tensor: Tensor
    hook: Hook
    batch: BatchInfo

    @property
    def layout(self) -> TokenLayout:
        """Which token is which."""
        return self.hook.run.layout

    @property
    def grid(self) -> tuple[int, int]:
        """(rows, columns) of patches."""
        return self.layout.grid

    @cached_property
    def patches(self) -> Float[Tensor, "batch patch width"]:
        """A vector for each patch, in fp32 or better. Heads lie side by side in it."""
        patches = widened(self.hook.patches(self.tensor, self.layout))
        if self.hook.name.endswith("hook_attn_scores") and patches.isinf().any():
            raise NotApplicableError(f"{self.hook.name} is masked with -inf. Try site='pattern'.")
        return patches.reshape(*patches.shape[:2], -1)

    @cached_property
    def norms(self) -> Float[Tensor, "batch patch"]:
        """The length of each patch's vector."""
        lengths: Tensor = torch.linalg.vector_norm(self.patches, dim=-1)
        return lengths

    @cached_property
    def gram(self) -> Float[Tensor, "batch patch patch"]:
        """Inner products of the patch tokens."""
        self.require_room_for_pairs(n_bytes=16)  # with the cosines, and what metrics make of them
        return products(self.patches, self.patches).contiguous()

    def require_room_for_pairs(self, n_bytes: int) -> None:
        """Raise `MemoryError` unless `n_bytes` fit for each pair of patches in each image."""
        n_images, (rows, columns) = len(self.tensor), self.grid
        require_memory(
            n_bytes * n_images * self.layout.n_patches**2,
            self.tensor.device,
            f"Comparing every pair of patches in {n_images} images on a {rows}×{columns} grid",
            "Use a smaller batch_size or smaller images.",
        )

    @cached_property
    def cosine(self) -> Float[Tensor, "batch patch patch"]:
        """Cosines of the patch tokens. A zero token has cosine 0 with everything."""
        squared_norm = self.gram.diagonal(dim1=1, dim2=2)
        inverse = squared_norm.rsqrt().where(squared_norm != 0, 0)
        return (self.gram * inverse[:, :, None]).mul_(inverse[:, None])

    def under(self, condition: str) -> "Activation":
        """The same point and images under another condition, named in `Accumulator.sources`.

        The two conditions must have the same grid, unless this is the output.
        """
        run, name = self.hook.run, self.hook.name
        tensor = (run.sources[condition] if name == OUTPUT else run.source(condition)).tensors[name]
        return Activation(tensor, self.hook, self.batch)
