"""Replacing one cell of the target's pass: exactly, or to first order."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vitpe_interp.analysis.passes import Outcome, Pass
from vitpe_interp.analysis.sweeps.cells import Cell, Selection
from vitpe_interp.analysis.sweeps.scores import SOURCE, OutputMean
from vitpe_interp.hooks.point import TOKEN_AXES, Hook
from vitpe_interp.interventions.activations import Ablate, Patch
from vitpe_interp.metrics.activation import OUTPUT, Activation, BatchInfo
from vitpe_interp.region import selection

NO_GRADIENT = (
    "method='attribution' needs a score with a gradient, and this one has none. Pass a "
    "differentiable function of the output, such as a logit, or use method='exact'."
)


@dataclass(frozen=True)
class Variants:
    """Runs over one batch that differ from the target's in one cell each.

    Attributes:
        ablate: What replaces a cell: the source's value if this is None.
    """

    target: Pass
    outcome: Outcome
    ablate: str | None

    def _hook(self, name: str) -> Hook:
        """A hook of the target's pass. Every variant has the same images and permutation."""
        return Hook(self.target.point(name), self.outcome.run)

    def _replaced(self, x: Tensor, name: str, part: Selection) -> Tensor:
        kind, value = (Patch, SOURCE) if self.ablate is None else (Ablate, self.ablate)
        return kind(name, value, heads=part.head, region=part.region).apply(x, self._hook(name))

    def edit(self, cells: Sequence[Cell], x: Tensor, hook: Hook) -> None:
        """Replace one of `cells` in each copy of the batch."""
        for cell, copy in zip(cells, x.chunk(len(cells)), strict=True):
            copy.copy_(self._replaced(copy, cell.name, cell.part))

    def output(self, batch: BatchInfo) -> Activation:
        """The target's own."""
        return Activation(self.outcome.tensors[OUTPUT], self._hook(OUTPUT), batch)

    def attribute(
        self, cells: Sequence[Cell], score: OutputMean, batch: BatchInfo
    ) -> tuple[Tensor, bool]:
        """Each cell's effect on each image's score, to first order: gradient · change.

        Returns:
            The effects as (batch, cell), and whether the score has any slope here.
        """
        tensors, names = self.outcome.tensors, list(dict.fromkeys(cell.name for cell in cells))
        with torch.enable_grad():
            total = score.scores(self.output(batch)).sum()
        if not total.requires_grad:
            raise ValueError(NO_GRADIENT)
        inputs = [tensors[name] for name in (OUTPUT, *names)]
        slope, *grads = torch.autograd.grad(total, inputs, materialize_grads=True)
        products = {name: self._product(name, g) for name, g in zip(names, grads, strict=True)}
        effects = []
        for _, _, name, part in cells:
            chosen = selection(products[name], self._hook(name), part.head, part.region)
            effects.append(products[name].where(chosen, 0).flatten(1).sum(1))
        return torch.stack(effects, 1), bool(slope.any())

    def _product(self, name: str, grad: Tensor) -> Tensor:
        """Gradient times change, summed over all but the images, heads and tokens."""
        old = self.outcome.tensors[name]
        new = self._replaced(old, name, Selection({}))
        change = (new.float() - old.float()).where(new != old, 0)  # masked scores are -inf in both
        axes = enumerate(self._hook(name).axes)
        summed = [index for index, axis in axes if axis not in ("batch", "head", *TOKEN_AXES)]
        return (grad * change).sum(summed, keepdim=True) if summed else grad * change
