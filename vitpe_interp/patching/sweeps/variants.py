"""Replacing cells of the target's pass: exactly, or as the change that an estimate multiplies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from vitpe_interp.analysis.passes import Outcome, Pass
from vitpe_interp.hooks.point import TOKEN_AXES, Hook
from vitpe_interp.interventions.activations import Ablate, Patch
from vitpe_interp.patching.scores import SOURCE
from vitpe_interp.patching.sweeps.cells import Selection
from vitpe_interp.precision import widened
from vitpe_interp.region import selection


@dataclass(frozen=True)
class Variants:
    """Runs over one batch that differ from the target's in one cell each.

    Attributes:
        ablate: What replaces a cell: the source's value if this is None.
        parts: The cells of each point.
    """

    target: Pass
    outcome: Outcome
    ablate: str | None
    parts: Sequence[Selection]

    def _hook(self, name: str) -> Hook:
        """A hook of the target's pass. Every variant has the same images and permutation."""
        return Hook(self.target.point(name), self.outcome.run)

    def _replaced(self, x: Tensor, name: str, part: Selection) -> Tensor:
        kind, value = (Patch, SOURCE) if self.ablate is None else (Ablate, self.ablate)
        edit = kind(name, value, heads=part.head, region=part.region, units=part.unit)
        return edit.apply(x, self._hook(name))

    def replace(self, parts: Sequence[Selection], x: Tensor, hook: Hook) -> None:
        """Replace one of `parts` in each copy of the batch."""
        for part, copy in zip(parts, x.chunk(len(parts)), strict=True):
            copy.copy_(self._replaced(copy, hook.name, part))

    def change(self, name: str) -> Tensor:
        """What replacing the whole of a point would add to it."""
        old = self.outcome.tensors[name].detach()
        new = self._replaced(old, name, Selection({}))
        return (widened(new) - widened(old)).where(new != old, 0)  # masked scores are -inf in both

    @property
    def _units(self) -> list[int]:
        return [part.unit for part in self.parts if part.unit is not None]

    def chosen(self, name: str) -> Bool[Tensor, "..."]:
        """The entries of a point that lie in any cell."""
        x, hook = self.outcome.tensors[name], self._hook(name)
        if self._units:
            return selection(x, hook, None, None, self._units)
        return reduce(or_, (selection(x, hook, part.head, part.region) for part in self.parts))

    def totals(self, name: str, values: Tensor) -> Float[Tensor, "batch cell"]:
        """The sum over each cell of `values`, which have the shape of the point."""
        hook = self._hook(name)
        if self._units:
            return values.flatten(1, -2).sum(1)[:, self._units]
        axes = enumerate(hook.axes)
        if others := [index for index, axis in axes if axis not in ("batch", "head", *TOKEN_AXES)]:
            values = values.sum(others, keepdim=True)
        masks = (selection(values, hook, part.head, part.region) for part in self.parts)
        return torch.stack([values.where(mask, 0).flatten(1).sum(1) for mask in masks], 1)
