"""One condition of a measurement: its pass over a batch, shared by all its metrics."""

import graphlib
from collections.abc import Sequence

from torch import Tensor

from vitpe_interp.analysis.passes import Outcome, Pass
from vitpe_interp.errors import require_choice
from vitpe_interp.hooks.intervention import Intervention
from vitpe_interp.hooks.run import BatchRows, Recording
from vitpe_interp.interventions.shifts import Resize
from vitpe_interp.metrics.activation import Activation, BatchInfo
from vitpe_interp.metrics.base import Metric, Setup
from vitpe_interp.model.call import CallOptions, with_points_of
from vitpe_interp.streaming import default_batch_size


class Condition(Pass):
    """A pass, with an accumulator for each metric.

    Attributes:
        sources: The points that it needs from other conditions.
    """

    def __init__(
        self, setup: Setup, interventions: Sequence[Intervention], metrics: Sequence[Metric]
    ) -> None:
        self.name, self.setup, self.metrics, model = setup.condition, setup, metrics, setup.model
        super().__init__(model, interventions, (), f"the condition {self.name!r}")
        with with_points_of(model, interventions):
            self.accumulators = [metric.start(setup) for metric in metrics]
            needs = [part.sources(model) for part in interventions]
        self.shown.update(point for each in self.accumulators for point in each.points)
        self.sources: dict[str, set[str]] = {}
        for need in (*needs, *(accumulator.sources for accumulator in self.accumulators)):
            for source, points in need.items():
                require_choice("source condition", source, setup.conditions)
                self.sources.setdefault(source, set()).update(points)

    def batch_size(self) -> int:
        """A number of images that suits its grid and its metrics."""
        sizes = [part.size for part in self.interventions if isinstance(part, Resize)]
        layout = self.model.cfg.layout_at(sizes[-1]) if sizes else self.setup.layout
        read = (self.shown | self.kept) & self.points.all.keys()
        return default_batch_size(self.model, layout, [self.points[name] for name in read])

    def show(self, activation: Activation) -> None:
        for accumulator in self.accumulators:
            if activation.hook.name in accumulator.points:
                accumulator.show(activation)


def in_running_order(conditions: Sequence[Condition]) -> list[Condition]:
    """Sources first. Each knows what to keep for the others, and where it can start."""
    by_name = {condition.name: condition for condition in conditions}
    sorter = graphlib.TopologicalSorter({c.name: list(c.sources) for c in conditions})
    try:
        ordered = [by_name[name] for name in sorter.static_order()]
    except graphlib.CycleError as error:
        cycle = " → ".join(map(repr, error.args[1]))
        raise ValueError(f"These conditions are each other's sources: {cycle}.") from None
    for index, condition in enumerate(ordered):
        condition.follow(ordered[:index])
        for source, points in condition.sources.items():
            by_name[source].keep(points)
    return ordered


def run_batch(ordered: Sequence[Condition], x: Tensor, batch: BatchInfo, n_images: int) -> None:
    """Show one batch to the accumulators of every condition."""
    outcomes, sources = dict[Pass, Outcome](), dict[str, Recording]()
    rows = BatchRows(batch.ids, n_images)
    options: CallOptions = {"image_ids": batch.ids, "rows": rows, "sources": sources}
    for condition in ordered:
        outcomes[condition] = condition.run(x, batch, options, [condition.show], outcomes)
        sources[condition.name] = outcomes[condition].recording()
