"""The passes that a sweep makes over one batch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from vitpe_interp.analysis.finite import FiniteCheck
from vitpe_interp.analysis.sweeps.cells import Cell, Part
from vitpe_interp.analysis.sweeps.scores import SOURCE, OutputMean
from vitpe_interp.hooks.intervention import Intervention
from vitpe_interp.hooks.point import Hook, HookFn
from vitpe_interp.hooks.run import Recording
from vitpe_interp.interventions.activations import Ablate, Patch
from vitpe_interp.interventions.region import selection
from vitpe_interp.metrics.base import Accumulator
from vitpe_interp.metrics.seen import OUTPUT, BatchInfo, Seen
from vitpe_interp.model.call import Call, CallOptions, resolve
from vitpe_interp.model.vit import HookedViT

_WHOLE = Part({})


def entrance(layer: int) -> str:
    """The point from which a run starts when it is to be edited in `layer`."""
    return f"blocks.{layer}.hook_resid_pre"


def _read(call: Call, points: Iterable[str], reader: HookFn) -> None:
    """Show `reader` these points as `(name, tensor)`, and stop after the last."""
    inside = [point for point in points if point != OUTPUT]
    readers = dict.fromkeys(inside, lambda tensor, hook: reader(hook.name, tensor))
    if (output := call.read(readers, output=OUTPUT in points)) is not None:
        reader(OUTPUT, output)


class Baseline:
    """An unpatched pass, which keeps what it is asked to.

    Args:
        differentiated: Points at which to keep the graph, for `attribute`.
    """

    def __init__(
        self,
        model: HookedViT,
        x: Tensor,
        batch: BatchInfo,
        options: CallOptions,
        points: Iterable[str],
        differentiated: Sequence[str] = (),
    ) -> None:
        self.model, self.batch = model, batch
        call = self.call = Call(model, x, options)
        for name in differentiated:
            call.chain(name).needs_grad = True
        self.tensors: dict[str, Tensor] = {}  # in firing order
        with torch.set_grad_enabled(bool(differentiated)):
            _read(call, {*points, *differentiated}, self.tensors.__setitem__)
        self.run = call.run

    def as_sources(self) -> Mapping[str, Recording]:
        return {SOURCE: Recording(self.tensors, self.run.grid, self.run.origins)}

    def hook(self, name: str) -> Hook:
        """A hook of this pass. It holds for every variant too: same images, same permutation."""
        axes = ("batch", "output") if name == OUTPUT else self.model.hook_dict[name].axes
        return Hook(name, axes, run=self.run)

    def show(self, accumulator: Accumulator, name: str, tensor: Tensor) -> None:
        finite = FiniteCheck(self.batch, "the sweep")
        finite.add(name, tensor)
        finite.settle()
        accumulator.show(Seen(tensor, self.hook(name), self.batch))

    def replay(self, accumulator: Accumulator, points: Sequence[str]) -> None:
        """Show `accumulator` what this pass had at `points`, in firing order."""
        for name, tensor in self.tensors.items():
            if name in points:
                self.show(accumulator, name, tensor)


@dataclass(frozen=True)
class Variants:
    """Runs that differ from the target's in one cell each.

    Attributes:
        ablate: What replaces a cell: the source's value if this is None.
    """

    target: Baseline
    ablate: str | None

    def _replace(self, x: Tensor, name: str, part: Part) -> Tensor:
        edit: Intervention
        if self.ablate is None:
            edit = Patch(name, SOURCE, heads=part.head, region=part.region)
        else:
            edit = Ablate(name, self.ablate, heads=part.head, region=part.region)
        ((_, replace),) = resolve(self.target.model, [edit])
        replaced: Tensor = replace(x, self.target.hook(name))
        return replaced

    def _resumed(self, layer: int, copies: int) -> Call:
        return self.target.call.resumed(layer, self.target.tensors[entrance(layer)], copies)

    def can_share_a_pass(self, layer: int) -> bool:
        """Not if an edit of the user's is still to come: it may expect the batch as it was."""
        return self._resumed(layer, 1).chains.keys() <= {"hook_positions"}

    def run(self, cells: Sequence[Cell], accumulators: Sequence[Accumulator]) -> None:
        """Score cells of one point in one pass, from the stored stream that enters their block."""
        target, call = self.target, self._resumed(cells[0].layer, len(cells))
        points = accumulators[0].points
        later = [point for point in points if point == OUTPUT or point in call.running]
        for accumulator in accumulators:
            target.replay(accumulator, [point for point in points if point not in later])

        def show(name: str, tensor: Tensor) -> None:
            for accumulator, copy in zip(accumulators, tensor.chunk(len(cells)), strict=True):
                target.show(accumulator, name, copy)

        call.chain(cells[0].name).edits.append(partial(self._edit, cells))
        _read(call, later, show)

    def _edit(self, cells: Sequence[Cell], x: Tensor, hook: Hook) -> None:
        for cell, copy in zip(cells, x.chunk(len(cells)), strict=True):
            copy.copy_(self._replace(copy, cell.name, cell.part))

    def attribute(self, cells: Sequence[Cell], score: OutputMean) -> tuple[Tensor, bool]:
        """Each cell's effect on the batch's total score, to first order: gradient · change.

        Also whether the score has any slope here.
        """
        target, names = self.target, list(dict.fromkeys(cell.name for cell in cells))
        with torch.enable_grad():
            total = score.total(Seen(target.tensors[OUTPUT], target.hook(OUTPUT), target.batch))
        if not total.requires_grad:
            raise ValueError(NO_GRADIENT)
        inputs = [target.tensors[name] for name in (OUTPUT, *names)]
        slope, *grads = torch.autograd.grad(total, inputs, materialize_grads=True)
        products = {name: self._product(name, g) for name, g in zip(names, grads, strict=True)}
        effects = []
        for _, _, name, part in cells:
            chosen = selection(products[name], target.hook(name), part.head, part.region)
            effects.append(products[name].where(chosen, 0).sum())
        return torch.stack(effects), bool(slope.any())

    def _product(self, name: str, grad: Tensor) -> Tensor:
        """Gradient times change, summed over all but the heads and tokens."""
        old = self.target.tensors[name]
        new = self._replace(old, name, _WHOLE)
        change = (new.float() - old.float()).where(new != old, 0)  # masked scores are -inf in both
        axes = self.target.hook(name).axes
        summed = [
            index for index, axis in enumerate(axes) if axis not in ("head", "token", "query")
        ]
        return (grad * change).sum(summed, keepdim=True)


NO_GRADIENT = (
    "method='attribution' needs a score with a gradient, and this one has none. Pass a "
    "differentiable function of the output, such as a logit, or use method='exact'."
)
