"""One forward pass: what its modules are handed, and what hooks may know of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, final

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vitpe_interp.hooks.draws import Draws, content_ids
from vitpe_interp.hooks.firing import PointHooks
from vitpe_interp.hooks.point import Hook
from vitpe_interp.token_layout import TokenLayout


class BatchRows(NamedTuple):
    """Where a batch lies among all the images of a job: their `indices`, out of `n_images`."""

    indices: Tensor
    n_images: int


class Recording(NamedTuple):
    """Activations by full name, and what their pass knew of its tokens; see `Run`."""

    tensors: Mapping[str, Tensor]
    layout: TokenLayout
    origins: Tensor
    permutation: Tensor | None
    positions: Tensor | None
    positions_moved: bool


@final
@dataclass(eq=False)
class Run:
    """One forward pass. Modules get it as `run`, and hooks as `hook.run`.

    Attributes:
        given: The caller's tensor, before any edit.
        layout: Which token is which. An edit at `hook_input` may change its grid.
        start: The block that the pass starts at, from `stream`, or else from `given`.
        stop: The block that it stops before, if it does not go on to the output.
        stream: What enters that block, if the pass takes it from an earlier one.
        image_ids: What the caller named each row; see `draws`.
        step: The training step; see `draws`.
        rows: Where this batch lies among all the images, if it is one of several.
        sources: What other conditions recorded of the same images; see `source`.
        dropout: The share that dropout zeroes: 0 except in training.
        positions: The (row, column) of each patch, once `hook_positions` has fired.
        positions_moved: Whether those may differ from the grid's own.
        permutation: The cell that each slot's content came from, once it has been permuted.
        kept: The activations that an intervention asked for with `keep`, by full name.
        hooks: What happens at each point that is in use. No module holds a hook.
    """

    given: Tensor = field(repr=False)
    layout: TokenLayout
    start: int | None = None
    stop: int | None = None
    stream: Tensor | None = field(default=None, repr=False)
    image_ids: Int[Tensor, " batch"] | None = None
    step: int | Int[Tensor, ""] = 0
    rows: BatchRows | None = field(default=None, repr=False)
    sources: Mapping[str, Recording] = field(default_factory=dict, repr=False)
    dropout: float = 0.0
    positions: Float[Tensor, "_ patch 2"] | None = field(default=None, repr=False)
    positions_moved: bool = False
    permutation: Int[Tensor, "batch patch"] | None = field(default=None, repr=False)
    kept: dict[str, Tensor] = field(default_factory=dict, repr=False)
    hooks: dict[str, PointHooks] = field(default_factory=dict, repr=False)

    @property
    def grid(self) -> tuple[int, int]:
        """(rows, columns) of patches."""
        return self.layout.grid

    @property
    def n_prefix(self) -> int:
        """How many tokens come before the patches."""
        return self.layout.n_prefix

    @cached_property
    def draws(self) -> Draws:
        """Random numbers for each image of this pass."""
        ids = content_ids(self.given) if self.image_ids is None else self.image_ids
        return Draws(ids.long(), self.step)

    @property
    def origins(self) -> Int[Tensor, "batch patch"]:
        """`permutation`, or the identity where there is none."""
        if self.permutation is not None:
            return self.permutation
        cells = torch.arange(self.layout.n_patches, device=self.given.device)
        return cells.expand(len(self.given), -1)

    def fire(self, name: str, tensor: Tensor) -> Tensor:
        """Show `tensor` to the hooks at the point `name`, and return what the pass goes on with."""
        hooks = self.hooks.get(name)
        return tensor if hooks is None else hooks.fire(tensor, Hook(hooks.point, self))

    def per_image(self, values: Tensor, what: str) -> Tensor:
        """This batch's rows of `values`, which has one for each image of the job, or one for all.

        Args:
            values: Of shape (image, ...) or (1, ...).
            what: What an error calls them.

        Returns:
            Shape (batch, ...) or (1, ...).
        """
        n_images = len(self.given) if self.rows is None else self.rows.n_images
        if len(values) not in (1, n_images):
            raise ValueError(
                f"{what} is for {len(values):,} images, and {n_images:,} are being run. It needs "
                "as many, in the same order, or a single image."
            )
        if self.rows is None or len(values) == 1:
            return values
        return values[self.rows.indices.to(values.device)]

    def source(self, condition: str) -> Recording:
        """What `condition` recorded, once it is known to line up with this pass token by token."""
        if condition not in self.sources:
            raise ValueError(
                f"The source {condition!r} names a condition, which only vi.measure has. "
                "In a direct call, pass a cache."
            )
        if (grid := self.sources[condition].layout.grid) != self.grid:
            raise ValueError(
                f"The grid is {grid} under {condition!r} and {self.grid} here, so their tokens do "
                "not correspond."
            )
        return self.sources[condition]

    def recording(self, tensors: Mapping[str, Tensor]) -> Recording:
        """These activations of this pass, for other passes to read or start from."""
        moved = (self.permutation, self.positions, self.positions_moved)
        return Recording(tensors, self.layout, self.origins, *moved)


def keep(tensor: Tensor, hook: Hook) -> None:
    """As an intervention's edit: hold the activation in `run.kept`, as all the edits left it."""
    hook.run.kept[hook.name] = tensor


UNHOOKED = Run(torch.empty(0), TokenLayout((0, 0)))  # for a module that is called by itself
