"""The work of a sweep: every cell's effect on the score, gathered a batch at a time."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vitpe_interp.analysis.passes import Outcome, Pass
from vitpe_interp.memory import require_memory
from vitpe_interp.metrics.activation import OUTPUT
from vitpe_interp.metrics.base import Accumulator, Tally
from vitpe_interp.metrics.intervals import from_replicates
from vitpe_interp.patching.runs import Pair, Pixels, Runs, require_one_grid
from vitpe_interp.patching.scores import NO_GRADIENT, one_number
from vitpe_interp.patching.sweeps.cells import Plan, Selection
from vitpe_interp.patching.sweeps.result import Sweep
from vitpe_interp.patching.sweeps.variants import Variants

# A pass with a gradient costs about as much as running this many cells exactly.
_CELLS_PER_GRADIENT = 3
_FURTHEST_MOVE = 0.25  # of all a point's cells together; beyond it they drown out each one's own


class Sweeper:
    """The arguments are those of `patching_sweep`, and `per_pass` images fit in a pass."""

    def __init__(
        self, plan: Plan, runs: Runs, ablate: str | None, method: str, per_pass: int
    ) -> None:
        self.plan, self.runs, self.ablate, self.per_pass = plan, runs, ablate, per_pass
        self.names = list(plan.names.values())
        is_few = len(plan.parts(runs.inputs.layout.grid)) <= _CELLS_PER_GRADIENT
        self.method = "exact" if method == "layerwise" and is_few else method
        runs.source.keep(() if ablate else self.names)
        if self.method != "exact":
            runs.target.keep([*runs.scored, *self.names])
        self.variants: dict[str, Pass] = {}  # by the point that they edit
        for (layer, _), name in plan.names.items() if self.method != "attribution" else ():
            variant = Pass(plan.model, runs.target.interventions, runs.scored, "the sweep")
            variant.follow([runs.target], latest=layer)
            variant.keep([*runs.scored, name] if self.method == "layerwise" else ())
            self.variants[name] = variant
        self.grid: tuple[int, int] | None = None
        self.parts: list[Selection] = []
        self.of_cells: dict[str, list[Accumulator]] = {}  # of the exact method, by point
        self.effects, self.has_slope = Tally(), False  # of the estimates

    def update(self, pixels: Pixels, bar: Any) -> None:
        points = {*self.names, *self.runs.scored} - {OUTPUT}
        pair = self.runs.run(pixels, in_target=() if self.method == "exact" else points)
        if self.ablate is None:
            require_one_grid(pair)
        if self.grid is None:
            self._lay_out(pair.target.run.grid)
        elif self.grid != (grid := pair.target.run.grid):
            raise ValueError(f"Images have grids {self.grid} and {grid}. Use one size.")
        edits = Variants(self.runs.target, pair.target, self.ablate, self.parts)
        (self._replace_each if self.method == "exact" else self._estimate)(pair, edits, bar)

    def _lay_out(self, grid: tuple[int, int]) -> None:
        self.grid, self.parts = grid, self.plan.parts(grid)
        if self.method == "exact":
            n_cells, sums = len(self.parts) * len(self.names), self.runs.of_target.tally.sums
            require_memory(
                n_cells * sum(each.nbytes for each in sums.values()),
                self.plan.model.device,
                f"Keeping {self.runs.metric!r} for each of {n_cells} cells",
                "Give the metric or the sweep fewer layers.",
            )
            fresh = partial(self.runs.accumulators, self.runs.target, len(self.parts))
            self.of_cells = {name: fresh() for name in self.names}

    def _replace_each(self, pair: Pair, edits: Variants, bar: Any) -> None:
        n_images = len(pair.pixels.target)
        for name, variant in self.variants.items():
            n_copies = max(1, self.per_pass // n_images) if variant.takes_copies else 1
            for first in range(0, len(self.parts), n_copies):
                these = slice(first, first + n_copies)
                edit = partial(edits.replace, self.parts[these])
                self.runs.vary("target", variant, pair, self.of_cells[name][these], [(name, edit)])
            bar.update(n_images)

    def _estimate(self, pair: Pair, edits: Variants, bar: Any) -> None:
        """Gradient · change. `layerwise` averages the target's gradient with one on the way."""
        runs, batch = self.runs, pair.pixels.batch
        grads = runs.gradients(pair.target, batch, [*runs.scored, *self.names])
        self.has_slope |= any(bool(grads[name].any()) for name in runs.scored)
        effects = []
        for name in self.names:
            grad, change = grads.pop(name), edits.change(name)
            if self.method == "layerwise":
                moved = self._moved(name, pair, edits.chosen(name) * change)
                grad = (grad + runs.gradients(moved, batch, [name])[name]) / 2
            effects.append(edits.totals(name, grad * change))
            bar.update(len(batch.ids))
        scored = runs.activations(pair.target, batch)[0]
        self.effects.add_by_group("effects", torch.cat(effects, 1), scored)

    def _moved(self, name: str, pair: Pair, change: Tensor) -> Outcome:
        step = min(_FURTHEST_MOVE, _CELLS_PER_GRADIENT / len(self.parts)) * change
        hooks = [(name, lambda x, hook: x + step)]
        return self.runs.vary("target", self.variants[name], pair, (), hooks, [name])

    def solve(self) -> None:
        cells = (each for of_point in self.of_cells.values() for each in of_point)
        for accumulator in (self.runs.of_source, self.runs.of_target, *cells):
            accumulator.solve()

    def finish(self, n_images: int) -> Sweep:
        """Each number here has a last axis, for its value and then the jackknife's replicates."""
        name, source, target, gap = self.runs.baselines()
        if self.method == "exact":
            cells = (each for of_point in self.of_cells.values() for each in of_point)
            changes = np.array([one_number(each)[1] for each in cells]) - target
        elif not self.has_slope:
            raise ValueError(NO_GRADIENT)
        else:
            effects = self.effects.mean("effects")
            changes = np.column_stack([effects.value, effects.replicates])
        with np.errstate(divide="ignore", invalid="ignore"):
            shares = changes / gap
        change, recovered = (from_replicates(x[:, 0], x[:, 1:]) for x in (changes, shares))
        where = [
            {"layer": layer, "point": point, **part.labels}
            for layer, point in self.plan.names
            for part in self.parts
        ]
        table = pd.DataFrame(where).assign(
            score=target[0] + change.value,
            change=change.value,
            recovered=recovered.value,
            change_low=change.low,
            change_high=change.high,
            recovered_low=recovered.low,
            recovered_high=recovered.high,
        )
        return Sweep(table, float(source[0]), float(target[0]), name, self.method, n_images)
