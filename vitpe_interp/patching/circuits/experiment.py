"""Edges put to the test on a set of images: estimated all at once, or cut exactly."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from jaxtyping import Float
from torch import Tensor

from vitpe_interp.analysis.passes import Outcome, Pass
from vitpe_interp.errors import NotApplicableError, require_positive
from vitpe_interp.hooks.draws import content_ids
from vitpe_interp.hooks.point import Hook
from vitpe_interp.interventions.writes import Activations
from vitpe_interp.memory import free_bytes, require_memory
from vitpe_interp.model.footprint import point_bytes
from vitpe_interp.patching.circuits.attribution import (
    FirstOrder,
    gradient_point,
    require_plain_inputs,
)
from vitpe_interp.patching.circuits.rewiring import CutAllBut, Hooks, cut_one
from vitpe_interp.patching.circuits.wiring import Chosen, Wiring
from vitpe_interp.patching.runs import Pair, Pixels, Runs, require_one_grid
from vitpe_interp.patching.scores import NO_GRADIENT, one_number
from vitpe_interp.streaming import default_batch_size, progress_bar

# A search goes over the images many times. The two runs are kept for as many as fit in this.
_KEPT_BYTES = 2**29
_TOLERANCE = 0.01  # of a faithfulness
_STEPS = 4  # gradients on the way from the target to the source

Shares = Float[np.ndarray, "trial estimate"]  # each value, and then the jackknife's replicates


class Experiment:
    """Every result is a share of the gap between the source's score and the target's."""

    def __init__(self, runs: Runs, batch_size: int | None, progress: bool) -> None:
        self.runs, self.model, self.progress = runs, runs.model, progress
        self._edited = runs.source.edited | runs.target.edited
        self.wiring = wiring = Wiring(runs.model, runs.scored, self._edited)
        require_plain_inputs(wiring, runs.source.edited)
        written = {name for outlet in wiring.outlets for name in wiring.points_of(outlet)}
        runs.source.keep([*written, *wiring.signals])
        runs.target.keep([*written, *(inlet.reads for inlet in wiring.inlets)])
        self.order = runs.inputs.scorable(runs.metric)
        self.batch_size = self._suitable_batch_size() if batch_size is None else batch_size
        require_positive(batch_size=self.batch_size)
        self._kept: list[Pair] = []
        self._is_scored = False
        self.contents: list[set[int]] = []  # of each image: a hash of each run's pixels
        self._variants: dict[int, Pass] = {}

    def _suitable_batch_size(self) -> int:
        model, layout, runs = self.model, self.runs.inputs.layout, self.runs
        kept = [self.wiring.points[name] for name in runs.target.kept]
        sent = self.wiring.n_senders * point_bytes(model, model.hook_embed, layout)
        what = f"A stream for each of {self.wiring.n_senders} senders"
        require_memory(2 * sent, model.device, what, "Use smaller images or an earlier score.")
        room = _KEPT_BYTES if model.device.type == "cpu" else free_bytes(model.device) // 4
        return max(1, min(default_batch_size(model, layout, kept, gradients=True), room // sent))

    def _variant(self, layer: int) -> Pass:
        """The source again, from this block on."""
        if layer not in self._variants:
            source = self.runs.source
            variant = Pass(self.model, source.interventions, self.runs.scored, "the circuit")
            variant.follow([source], latest=layer)
            self._variants[layer], self._kept = variant, []  # the source now keeps more
        return self._variants[layer]

    def _pairs(self, differentiated: Sequence[str] = (), keep: bool = False) -> Iterator[Pair]:
        yield from self._kept
        rest = self.order[sum(len(pair.pixels.batch.ids) for pair in self._kept) :]
        for pixels in self.runs.batches(rest, self.batch_size) if len(rest) else ():
            pair = self.runs.run(pixels, is_new=not self._is_scored, in_source=differentiated)
            require_one_grid(pair)
            self.contents += [] if self._is_scored else self._contents(pixels)
            held = (*pair.source.tensors.values(), *pair.target.tensors.values())
            keep = keep and (len(self._kept) + 1) * sum(x.nbytes for x in held) <= _KEPT_BYTES
            self._kept += [pair] if keep else []
            yield pair
        self._is_scored = True

    def _contents(self, pixels: Pixels) -> list[set[int]]:
        is_shared = self.runs.others is not None and len(self.runs.others) == 1
        sides = [pixels.target] if is_shared else [pixels.target, pixels.source]
        return [{int(content_ids(x[None])) for x in own} for own in zip(*sides, strict=True)]

    def require_edges_to_span_the_gap(self) -> None:
        """Raise unless no edge gives the target's score, and all of them give the source's."""
        every = np.ones(self.wiring.n_edges, bool)
        empty, full = self.keep_only([~every, every])[:, 0]
        _, source, target, gap = self.runs.baselines()
        tolerance = max(_TOLERANCE, self.runs.rounding(source[0], target[0]) / abs(gap[0]))
        if not max(abs(empty), abs(full - 1)) <= tolerance:
            raise NotApplicableError(
                f"Edges do not carry all of this difference: with none the faithfulness is "
                f"{empty:z.2f}, and with all it is {full:z.2f}, where it should be 0 and 1. "
                "The two runs must not differ by an edit inside the scored part or the readout."
            )

    def _gap(self) -> np.ndarray:
        name, source, _, gap = self.runs.baselines()
        if np.isnan(gap[0]):
            raise NotApplicableError(
                f"The source and the target have the same {name} ({source[0]:.4g}), so there is no "
                "difference for edges to carry. Choose a target that moves this score."
            )
        return gap

    def estimate(self, method: str) -> Float[np.ndarray, " edge"]:
        """Every edge's effect, from one gradient or from several."""
        runs, wiring = self.runs, self.wiring
        names = list(map(gradient_point, wiring.inlets))
        at = runs.source
        if method == "integrated":
            at = Pass(self.model, at.interventions, (), "the way from the target to the source")
            at.follow([runs.source], latest=0)
        before, self._kept = set(runs.source.kept), []  # none of those has a gradient
        at.keep([*names, *runs.scored, *(inlet.reads for inlet in wiring.inlets)])
        sums = FirstOrder(wiring)
        with progress_bar(len(self.order), "Scoring edges", self.progress) as bar:
            for pair in self._pairs(names if at is runs.source else ()):
                batch, both = pair.pixels.batch, (pair.source.tensors, pair.target.tensors)
                outcomes = [pair.source] if at is runs.source else self._on_the_way(at, pair, names)
                for outcome in outcomes:
                    sums.add(*both, outcome.tensors, runs.gradients(outcome, batch, names))
                bar.update(len(batch.ids))
        runs.source.kept = before
        n_gradients = len(self.order) * (1 if at is runs.source else _STEPS)
        effects = sums.total.numpy() / n_gradients / self._gap()[0]
        if not np.isfinite(effects).all():
            raise ValueError("The score's gradient is not finite. Use fp32, or another score.")
        if not effects.any():
            raise ValueError(NO_GRADIENT)
        return np.asarray(effects)

    def _on_the_way(self, at: Pass, pair: Pair, names: Sequence[str]) -> Iterator[Outcome]:
        """Runs in which all that starts a difference lies part of the way to the source."""
        wiring, target = self.wiring, pair.target.tensors
        edited = (outlet.point for outlet in wiring.outlets if outlet.point in self._edited)
        inside = (name for name in edited if name.startswith("blocks."))
        roots = dict.fromkeys([wiring.inlets[0].reads, *wiring.signals, *inside])

        def move(share: float, x: Tensor, hook: Hook) -> Tensor:
            return x + (1 - share) * (target[hook.name] - x).detach()

        for step in range(_STEPS):
            hooks = [(name, partial(move, (step + 0.5) / _STEPS)) for name in roots]
            yield self.runs.vary("source", at, pair, (), hooks, names)

    def cut_each(self, edges: Sequence[int]) -> Shares:
        """How much is lost when each of these edges alone is cut."""
        trials = []
        for edge in map(self.wiring.edge, edges):
            layer = self.wiring.points[edge.inlet.point].layer()
            trials.append((self._variant(layer), partial(cut_one, self.wiring, edge)))
        return np.asarray(1 - self._shares(trials, "Cutting edges"))

    def keep_only(self, sets: Sequence[Chosen]) -> Shares:
        """The faithfulness of each of these sets of edges."""

        def hooks(chosen: Chosen, source: Activations, target: Activations) -> Hooks:
            return CutAllBut(self.wiring, chosen, source, target).hooks()

        trials = [(self._variant(0), partial(hooks, chosen)) for chosen in sets]
        return self._shares(trials, "Testing sets")

    def _shares(self, trials: Sequence[tuple[Pass, Callable[..., Hooks]]], title: str) -> Shares:
        scores = self.runs.accumulators(self.runs.source, len(trials))
        with progress_bar(len(self.order) * len(trials), title, self.progress) as bar:
            for pair in self._pairs(keep=True):
                for (variant, hooks), score in zip(trials, scores, strict=True):
                    edits = hooks(pair.source.tensors, pair.target.tensors)
                    self.runs.vary("source", variant, pair, [score], edits)
                    bar.update(len(pair.pixels.batch.ids))
        target = self.runs.baselines()[2]
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.array([(one_number(score)[1] - target) / self._gap() for score in scores])
