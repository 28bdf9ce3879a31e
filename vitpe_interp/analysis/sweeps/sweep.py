"""`patching_sweep`: which part of the model carries the difference between two runs?"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vitpe_interp.analysis.measure import stages
from vitpe_interp.analysis.sweeps.cells import Cell, Plan
from vitpe_interp.analysis.sweeps.inputs import Inputs
from vitpe_interp.analysis.sweeps.passes import NO_GRADIENT, Baseline, Variants, entrance
from vitpe_interp.analysis.sweeps.result import Sweep
from vitpe_interp.analysis.sweeps.scores import SOURCE, OutputMean, Score, as_metric, one_number
from vitpe_interp.errors import require_choice, require_positive
from vitpe_interp.hooks.intervention import Interventions, flatten
from vitpe_interp.hooks.names import Indices
from vitpe_interp.interventions.region import Where
from vitpe_interp.memory import require_memory
from vitpe_interp.metrics.base import Accumulator, Metric, Setup
from vitpe_interp.metrics.probes.fitted import FittedProbe
from vitpe_interp.metrics.seen import BatchInfo
from vitpe_interp.model.call import CallOptions, resolve
from vitpe_interp.model.streaming import default_batch_size, progress_bar
from vitpe_interp.model.vit import HookedViT

_ROUNDING = 1e-5  # of a score from an fp32 pass, relative to its size


@torch.inference_mode(False)
@torch.no_grad()
def patching_sweep(
    model: HookedViT,
    images: Any,
    over: Literal["component", "head", "patch", "region"] | str = "head",
    *,
    source: Interventions = None,
    target: Interventions = None,
    source_images: Any = None,
    ablate: Literal["zero", "mean"] | str | None = None,
    score: Score = None,
    method: Literal["exact", "attribution"] | str = "exact",
    point: str | Sequence[str] | None = None,
    layers: Indices = None,
    heads: Indices = None,
    regions: Mapping[str, Where] | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Sweep:
    """Copy one activation at a time from a source run into a target run, and score each result.

    Args:
        model: The model. Its hooks and open scopes apply to both runs.
        images: The target's input: a float tensor of normalised pixels, or anything else that
            `load_images` takes, which is streamed.
        over: What is replaced in each layer: each `"component"`, `"head"`, `"patch"` or `"region"`.
        source: The interventions of the run that activations come from; none by default.
        target: The interventions of the run that they go into.
        source_images: The source's input, if not `images`: as many images, or one.
        ablate: Replace with `"zero"` or `"mean"`, as `Ablate` does, in place of patching.
        score: A function from a batch's output to a number for each image, or to their mean. Or a
            metric, whose first quantity is averaged over its layers and heads. By default, the
            logit of the class that the source predicts; with no head, the length of the features
            along the source's.
        method: `"attribution"` estimates every cell from one gradient, to first order.
        point: Short names. By default `"z"` for heads (try `"q"`, `"k"`, `"v"` and `"pattern"`);
            `"resid_pre"` for patches and regions; and `"resid_pre"`, `"attn_out"` and `"mlp_out"`
            for components.
        layers: All by default.
        heads: With `over="head"`; all by default.
        regions: With `over="region"`: a `Region`, a mask, `"prefix"` or `"patches"`, by name.
        batch_size: Images in a batch. By default a tensor is one batch.
        progress: Show a bar on long work.

    Example:
        ```python
        sweep = vi.patching_sweep(model, images, "head", target=vi.AblatePE())
        sweep.table.nlargest(3, "recovered")
        sweep.plot()
        ```
    """
    require_choice("method", method, ("exact", "attribution"))
    _require_a_difference(source, target, source_images, ablate)
    plan = Plan(model, over, point, layers, heads, regions)
    inputs, metric = Inputs(model, images), as_metric(score)
    if isinstance(metric, FittedProbe) and inputs.pixels is not None:
        raise ValueError("A fitted probe must recognise its own images. Pass images, not pixels.")
    others = None if source_images is None else Inputs(model, source_images)
    if others is not None and len(others) not in (1, len(inputs)):
        raise ValueError(
            f"There are {len(others)} source_images for {len(inputs)} images. Pass as many, or one."
        )
    per_pass = default_batch_size(model) if batch_size is None else batch_size
    require_positive(batch_size=per_pass)
    size = len(inputs) if batch_size is None and inputs.pixels is not None else per_pass
    sweeper = _Sweeper(plan, inputs, metric, source, target, ablate, method, per_pass)

    with progress_bar(len(inputs) * len(plan.names), "Sweeping", progress, "img·point") as bar:
        for stage, order in stages(inputs.images, metric.fits, seed=0).items():
            if metric.fits and stage == "test":
                sweeper.solve()
            paired = None if others is None else others.batches(order % len(others), size, stage)
            for x, batch in inputs.batches(order, size, stage):
                sweeper.update(x, x if paired is None else next(paired)[0], batch, bar)
    return sweeper.finish()


def _require_a_difference(
    source: Interventions, target: Interventions, source_images: Any, ablate: str | None
) -> None:
    has_source = bool(flatten(source)) or source_images is not None
    if ablate is not None:
        require_choice("ablation", ablate, ("zero", "mean"))
        if has_source:
            raise ValueError("An ablation copies nothing, so it takes no source or source_images.")
    elif not has_source and not flatten(target):
        raise ValueError(
            "The source and target runs are the same, so patching changes nothing. Pass "
            "target=vi.AblatePE() or the like, source_images=, or ablate='zero'."
        )


class _Sweeper:
    """The scores of both baselines and of every cell, gathered a batch at a time."""

    def __init__(
        self,
        plan: Plan,
        inputs: Inputs,
        metric: Metric,
        source: Interventions,
        target: Interventions,
        ablate: str | None,
        method: str,
        per_pass: int,
    ) -> None:
        self.model, self.plan, self.inputs, self.metric = plan.model, plan, inputs, metric
        self.source, self.target = flatten(source), flatten(target)
        self.ablate, self.method, self.per_pass = ablate, method, per_pass
        resolve(self.model, self.source + self.target)  # refuse now what cannot act
        self.of_source, self.of_target = self._accumulators(["source itself", "target"])
        if method == "attribution" and not isinstance(self.of_target, OutputMean):
            raise ValueError(NO_GRADIENT)
        self.from_source = {*self.of_source.points, *(() if ablate else plan.names.values())}
        for need in (self.of_target.sources, *(part.sources(self.model) for part in self.target)):
            for condition, points in need.items():
                require_choice("source condition", condition, [SOURCE])
                self.from_source.update(points)
        self.grid: tuple[int, int] | None = None
        self.cells: list[Cell] = []
        self.of_cells: list[Accumulator] = []  # of the exact method
        self.effects, self.has_slope = np.zeros(()), False  # of attribution

    def _accumulators(self, runs: Sequence[str]) -> list[Accumulator]:
        """Each run is a condition after the source, which paired metrics then compare it with."""
        images, conditions = self.inputs.images, (SOURCE, *runs)
        return [self.metric.start(Setup(self.model, images, run, conditions)) for run in runs]

    def update(self, x: Tensor, source_x: Tensor, batch: BatchInfo, bar: Any) -> None:
        variants = Variants(self._baselines(x, source_x, batch), self.ablate)
        if self.method == "attribution":
            assert isinstance(self.of_target, OutputMean)
            effects, has_slope = variants.attribute(self.cells, self.of_target)
            self.effects = self.effects + effects.cpu().numpy()
            self.has_slope |= has_slope
            bar.update(len(x) * len(self.plan.names))
            return
        # Last layer first, so that what a user's hook remembers from before a run's start is the
        # target's own, and not left over from another variant.
        pairs = zip(reversed(self.cells), reversed(self.of_cells), strict=True)
        for _, group in groupby(pairs, lambda pair: pair[0].name):
            cells, accumulators = zip(*group, strict=True)
            n = max(1, self.per_pass // len(x)) if variants.can_share_a_pass(cells[0].layer) else 1
            for first in range(0, len(cells), n):
                variants.run(cells[first : first + n], accumulators[first : first + n])
            bar.update(len(x))

    def _baselines(self, x: Tensor, source_x: Tensor, batch: BatchInfo) -> Baseline:
        """Score the source and the target, and return the target's pass."""
        ids, scored = self.inputs.draw_ids[batch.ids], self.of_target.points
        options: CallOptions = {"interventions": self.source, "image_ids": ids}
        source = Baseline(self.model, source_x, batch, options, self.from_source)
        source.run.sources = source.as_sources()
        source.replay(self.of_source, scored)

        options = {"interventions": self.target, "image_ids": ids, "sources": source.run.sources}
        if self.method == "exact":
            entrances = [entrance(layer) for layer, _ in self.plan.names]
            target = Baseline(self.model, x, batch, options, [*scored, *entrances])
        else:
            target = Baseline(self.model, x, batch, options, scored, [*self.plan.names.values()])
        if self.ablate is None and source.run.grid != target.run.grid:
            raise ValueError(
                f"The source has grid {source.run.grid} and the target {target.run.grid}. "
                "Patching needs the same."
            )
        target.replay(self.of_target, scored)
        if self.grid is None:
            self._lay_out(target.run.grid)
        elif self.grid != target.run.grid:
            raise ValueError(f"Images have grids {self.grid} and {target.run.grid}. Use one size.")
        return target

    def _lay_out(self, grid: tuple[int, int]) -> None:
        self.grid, self.cells = grid, self.plan.cells(grid)
        if self.method == "exact":
            require_memory(
                len(self.cells) * sum(sums.nbytes for sums in self.of_target.tally.sums.values()),
                self.model.device,
                f"Keeping {self.metric!r} for each of {len(self.cells)} cells",
                "Give the metric or the sweep fewer layers.",
            )
            self.of_cells = self._accumulators([f"cell {i}" for i in range(len(self.cells))])

    def solve(self) -> None:
        for accumulator in (self.of_source, self.of_target, *self.of_cells):
            accumulator.solve()

    def finish(self) -> Sweep:
        (name, source), (_, target) = one_number(self.of_source), one_number(self.of_target)
        if self.method == "exact":
            scores = np.array([one_number(accumulator)[1] for accumulator in self.of_cells])
        elif not self.has_slope:
            raise ValueError(NO_GRADIENT)
        else:
            scores = target + self.effects / len(self.inputs)
        rounding = max(_ROUNDING, *(torch.finfo(p.dtype).eps for p in self.model.parameters()))
        differ = abs(source - target) > rounding * max(1, abs(source), abs(target))
        where = [{"layer": c.layer, "point": c.point, **c.part.labels} for c in self.cells]
        table = pd.DataFrame(where).assign(
            score=scores,
            change=scores - target,
            recovered=(scores - target) / (source - target) if differ else np.nan,
        )
        return Sweep(table, source, target, name, self.method, len(self.inputs))
