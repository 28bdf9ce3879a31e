"""The work of a sweep: both baselines and every variant, scored a batch at a time."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vitpe_interp.analysis.passes import Outcome, Pass
from vitpe_interp.analysis.sweeps.cells import Cell, Plan
from vitpe_interp.analysis.sweeps.inputs import Inputs
from vitpe_interp.analysis.sweeps.result import Sweep
from vitpe_interp.analysis.sweeps.scores import SOURCE, OutputMean, one_number
from vitpe_interp.analysis.sweeps.variants import NO_GRADIENT, Variants
from vitpe_interp.errors import require_choice
from vitpe_interp.hooks.intervention import Interventions, flatten
from vitpe_interp.hooks.point import Hook
from vitpe_interp.hooks.run import BatchRows
from vitpe_interp.memory import require_memory
from vitpe_interp.metrics.activation import OUTPUT, Activation, BatchInfo
from vitpe_interp.metrics.base import Accumulator, Metric, Setup, Tally
from vitpe_interp.metrics.intervals import from_replicates
from vitpe_interp.model.call import CallOptions, with_points_of

_ROUNDING = 1e-5  # of a score from an fp32 pass, relative to its size


class Sweeper:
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
        self.ablate, self.method, self.per_pass = ablate, method, per_pass
        self.source = Pass(self.model, flatten(source), (), "the sweep's source")
        self.target = Pass(self.model, flatten(target), (), "the sweep's target")
        self.of_source, self.of_target = self._accumulators(["source itself", "target"])
        scored, swept = self.of_target.points, list(plan.names.values())
        self.source.keep([*scored, *(() if ablate else swept)])
        self.target.shown.update(scored)
        with with_points_of(self.model, target):
            needs = [part.sources(self.model) for part in self.target.interventions]
        for need in (self.of_target.sources, *needs):
            for condition, points in need.items():
                require_choice("source condition", condition, [SOURCE])
                self.source.keep(points)
        self.variants: dict[int, Pass] = {}  # by layer
        if method == "attribution":
            if not isinstance(self.of_target, OutputMean):
                raise ValueError(NO_GRADIENT)
            self.target.keep([OUTPUT, *swept])
        for layer in {layer for layer, _ in plan.names} if method == "exact" else ():
            self.variants[layer] = Pass(self.model, flatten(target), scored, "the sweep")
            self.variants[layer].follow([self.target], latest=layer)
        self.grid: tuple[int, int] | None = None
        self.cells: list[Cell] = []
        self.of_cells: list[Accumulator] = []  # of the exact method
        self.effects, self.has_slope = Tally(), False  # of attribution

    def _accumulators(self, runs: Sequence[str]) -> list[Accumulator]:
        """Each run is a condition after the source, which paired metrics then compare it with."""
        inputs, conditions = self.inputs, (SOURCE, *runs)
        setup = partial(Setup, self.model, inputs.images, conditions=conditions, size=inputs.size)
        with with_points_of(self.model, self.target.interventions):
            return [self.metric.start(setup(run)) for run in runs]

    def update(self, x: Tensor, source_x: Tensor, batch: BatchInfo, bar: Any) -> None:
        rows = BatchRows(batch.ids, len(self.inputs))
        options: CallOptions = {"image_ids": self.inputs.draw_ids[batch.ids], "rows": rows}
        source = self._score_source(source_x, batch, options)
        options["sources"] = source.run.sources
        differentiated = [] if self.variants else list(self.plan.names.values())
        target = self.target.run(x, batch, options, [self.of_target.show], {}, (), differentiated)
        self._require_one_grid(source.run.grid, target.run.grid)
        variants = Variants(self.target, target, self.ablate)
        if isinstance(self.of_target, OutputMean) and differentiated:
            effects, has_slope = variants.attribute(self.cells, self.of_target, batch)
            self.effects.add_by_group("effects", effects, variants.output(batch))
            self.has_slope |= has_slope
            bar.update(len(x) * len(self.plan.names))
            return
        pairs = zip(self.cells, self.of_cells, strict=True)
        for name, group in groupby(pairs, lambda pair: pair[0].name):
            cells, accumulators = zip(*group, strict=True)
            variant = self.variants[cells[0].layer]
            n_copies = max(1, self.per_pass // len(x)) if variant.takes_copies else 1
            for first in range(0, len(cells), n_copies):
                edit = partial(variants.edit, cells[first : first + n_copies])
                shows = [each.show for each in accumulators[first : first + n_copies]]
                variant.run(x, batch, options, shows, {self.target: target}, [(name, edit)])
            bar.update(len(x))

    def _score_source(self, x: Tensor, batch: BatchInfo, options: CallOptions) -> Outcome:
        """It is scored once its pass is over, since a paired score compares it with itself."""
        source = self.source.run(x, batch, options, [self.of_source.show], {})
        source.run.sources = {SOURCE: source.recording()}
        for name, tensor in source.tensors.items():
            if name in self.of_source.points:
                hook = Hook(self.source.point(name), source.run)
                self.of_source.show(Activation(tensor, hook, batch))
        return source

    def _require_one_grid(self, source: tuple[int, int], target: tuple[int, int]) -> None:
        if self.ablate is None and source != target:
            raise ValueError(
                f"The source has grid {source} and the target {target}. Patching needs the same."
            )
        if self.grid is None:
            self._lay_out(target)
        elif self.grid != target:
            raise ValueError(f"Images have grids {self.grid} and {target}. Use one size.")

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
        """Each number here has a last axis, for its value and then the jackknife's replicates."""
        (name, source), (_, target) = one_number(self.of_source), one_number(self.of_target)
        if self.method == "exact":
            changes = np.array([one_number(each)[1] for each in self.of_cells]) - target
        elif not self.has_slope:
            raise ValueError(NO_GRADIENT)
        else:
            effects = self.effects.mean("effects")
            changes = np.column_stack([effects.value, effects.replicates])
        rounding = max(_ROUNDING, *(torch.finfo(p.dtype).eps for p in self.model.parameters()))
        differ = abs(source[0] - target[0]) > rounding * max(1, abs(source[0]), abs(target[0]))
        with np.errstate(divide="ignore", invalid="ignore"):
            shares = changes / (source - target if differ else np.nan)
        change, recovered = (from_replicates(x[:, 0], x[:, 1:]) for x in (changes, shares))
        where = [{"layer": c.layer, "point": c.point, **c.part.labels} for c in self.cells]
        table = pd.DataFrame(where).assign(
            score=target[0] + change.value,
            change=change.value,
            recovered=recovered.value,
            change_low=change.low,
            change_high=change.high,
            recovered_low=recovered.low,
            recovered_high=recovered.high,
        )
        return Sweep(table, float(source[0]), float(target[0]), name, self.method, len(self.inputs))
