"""One condition of a measurement: its pass over a batch, shared by all its metrics."""

import graphlib
from collections.abc import Sequence

from torch import Tensor

from vitpe_interp.analysis.finite import FiniteCheck
from vitpe_interp.config import height_width
from vitpe_interp.errors import require_choice
from vitpe_interp.hooks.intervention import Intervention
from vitpe_interp.hooks.point import Hook
from vitpe_interp.hooks.run import Recording
from vitpe_interp.interventions.shifts import Resize
from vitpe_interp.metrics.base import Accumulator, Metric, Setup
from vitpe_interp.metrics.seen import OUTPUT, BatchInfo, Seen
from vitpe_interp.model.call import Call, resolve
from vitpe_interp.model.streaming import default_batch_size

Recorded = dict[str, Recording]  # by condition


class Condition:
    """Interventions, and an accumulator for each metric.

    Attributes:
        sources: The points that it needs from other conditions.
        recorded: The points that other conditions need from it.
    """

    def __init__(
        self, setup: Setup, interventions: Sequence[Intervention], metrics: Sequence[Metric]
    ) -> None:
        self.name, self.model, self.interventions = setup.condition, setup.model, interventions
        resolve(self.model, interventions)  # refuse now what cannot act
        self.accumulators = [metric.start(setup) for metric in metrics]
        needs = [part.sources(self.model) for part in interventions]
        needs += [accumulator.sources for accumulator in self.accumulators]
        self.sources: dict[str, set[str]] = {}
        for need in needs:
            for source, points in need.items():
                require_choice("source condition", source, setup.conditions)
                self.sources.setdefault(source, set()).update(points)
        self.recorded: set[str] = set()

    def batch_size(self) -> int:
        """A number of images that suits its grid and its metrics."""
        cfg = self.model.cfg
        sizes = [part.size for part in self.interventions if isinstance(part, Resize)]
        rows, columns = cfg.grid_of(*height_width(sizes[-1])) if sizes else cfg.grid
        read = (self.model.hook_dict.get(p) for each in self.accumulators for p in each.points)
        reads_patterns = any(point and "key" in point.axes for point in read)
        return default_batch_size(self.model, rows * columns, reads_patterns)

    def run(self, x: Tensor, batch: BatchInfo, recorded: Recorded) -> None:
        """Show one batch to the accumulators, and add what others need of it to `recorded`."""
        readers: dict[str, list[Accumulator]] = {point: [] for point in self.recorded}
        for accumulator in self.accumulators:
            for point in accumulator.points:
                readers.setdefault(point, []).append(accumulator)
        kept: dict[str, Tensor] = {}
        finite = FiniteCheck(batch, f"the condition {self.name!r}")

        def show(tensor: Tensor, hook: Hook) -> None:
            finite.add(hook.name, tensor)
            if hook.name in self.recorded:
                kept[hook.name] = tensor
            seen = Seen(tensor, hook, batch)
            for accumulator in readers[hook.name]:
                accumulator.show(seen)

        call = Call(
            self.model,
            x,
            {"interventions": self.interventions, "image_ids": batch.ids, "sources": recorded},
        )
        # Each stream on the way is checked too, so that a fault is reported with its layer.
        order = self.model.names.order
        last = max((order.get(point, len(order)) for point in readers), default=-1)
        for stream in self.model.names.expand("resid_pre"):
            if order[stream] < last:
                readers.setdefault(stream, [])
        output = call.read({p: show for p in readers if p != OUTPUT}, output=OUTPUT in readers)
        if output is not None:
            show(output, Hook(OUTPUT, ("batch", "output"), run=call.run))
        finite.settle()
        if self.recorded:
            recorded[self.name] = Recording(kept, call.run.grid, call.run.origins)


def in_running_order(conditions: Sequence[Condition]) -> list[Condition]:
    """Sources first, each told what to record."""
    by_name = {condition.name: condition for condition in conditions}
    for condition in conditions:
        for source, points in condition.sources.items():
            by_name[source].recorded |= points
    sorter = graphlib.TopologicalSorter({c.name: list(c.sources) for c in conditions})
    try:
        return [by_name[name] for name in sorter.static_order()]
    except graphlib.CycleError as error:
        cycle = " → ".join(map(repr, error.args[1]))
        raise ValueError(f"These conditions are each other's sources: {cycle}.") from None
