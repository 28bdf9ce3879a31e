"""One condition of a measurement: its pass over a batch, shared by all its metrics."""

import graphlib
from collections.abc import Mapping, Sequence
from typing import Unpack

import torch
from torch import Tensor

from vitpe_interp.errors import require_choice
from vitpe_interp.hooks.intervention import Intervention
from vitpe_interp.hooks.point import Hook
from vitpe_interp.metrics.base import Accumulator, Metric, Setup
from vitpe_interp.metrics.reference import ORIGINS
from vitpe_interp.metrics.seen import OUTPUT, BatchInfo, Seen
from vitpe_interp.model.call import Call, CallOptions, resolve

Recorded = dict[str, dict[str, Tensor]]  # by condition, then by point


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

    def run(
        self, x: Tensor, batch: BatchInfo, recorded: Recorded, **options: Unpack[CallOptions]
    ) -> None:
        """Show one batch to the accumulators, and add what others need of it to `recorded`."""
        readers: dict[str, list[Accumulator]] = {point: [] for point in self.recorded}
        for accumulator in self.accumulators:
            for point in accumulator.points:
                readers.setdefault(point, []).append(accumulator)
        kept = recorded[self.name] = {}
        extremes: dict[str, Tensor] = {}

        def show(tensor: Tensor, hook: Hook) -> None:
            # Masked scores are -inf by design.
            is_scores = hook.name.endswith("hook_attn_scores")
            extremes[hook.name] = tensor.amax() if is_scores else tensor.sum(dtype=torch.float32)
            if tensor.is_cpu:  # a GPU is asked once a pass, so that it need not wait
                self._require_finite({hook.name: extremes.pop(hook.name)}, batch)
            if hook.name in self.recorded:
                kept[hook.name] = tensor
            seen = Seen(tensor, hook, batch)
            for accumulator in readers[hook.name]:
                version = tensor._version
                accumulator.update(seen)
                if tensor._version != version:
                    raise ValueError(f"A metric edited {hook.name} in place. It must only read.")

        own: CallOptions = {"interventions": self.interventions, "image_ids": batch.ids}
        call = Call(self.model, x, {**own, "sources": recorded, **options})
        # Each stream on the way is checked too, so that a fault is reported with its layer.
        order = self.model.names.order
        last = max((order.get(point, len(order)) for point in readers), default=-1)
        for stream in self.model.names.expand("resid_pre"):
            if stream in call.running and order[stream] < last:
                readers.setdefault(stream, [])
        output = call.read({p: show for p in readers if p != OUTPUT}, output=OUTPUT in readers)
        if output is not None:
            show(output, Hook(OUTPUT, ("batch", "output"), run=call.run))
        self._require_finite(extremes, batch)
        if self.recorded:
            kept[ORIGINS] = call.run.origins.unflatten(1, call.run.grid)

    def _require_finite(self, extremes: Mapping[str, Tensor], batch: BatchInfo) -> None:
        if not extremes:
            return
        finite = torch.stack([value.isfinite() for value in extremes.values()]).tolist()
        if not all(finite):
            raise ValueError(
                f"Activations are not finite at {list(extremes)[finite.index(False)]} under the "
                f"condition {self.name!r}, among images {batch.ids.tolist()[:8]}. Check the "
                "weights and interventions, and use fp32 if the model is in half precision."
            )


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
