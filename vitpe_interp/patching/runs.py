"""The source run and the target run that a sweep or a circuit compares, a batch at a time."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vitpe_interp.analysis.measure import checked_models
from vitpe_interp.analysis.passes import Outcome, Pass
from vitpe_interp.config import Size
from vitpe_interp.errors import require_choice
from vitpe_interp.hooks.intervention import Interventions, flatten
from vitpe_interp.hooks.point import Hook, HookFn
from vitpe_interp.hooks.run import BatchRows
from vitpe_interp.metrics.activation import Activation, BatchInfo, Stage
from vitpe_interp.metrics.base import Accumulator, Setup
from vitpe_interp.metrics.probes.fitted import FittedProbe
from vitpe_interp.model.call import CallOptions, with_points_of
from vitpe_interp.patching.inputs import Inputs
from vitpe_interp.patching.scores import SOURCE, Score, as_metric, image_scores, one_number
from vitpe_interp.storage import StrPath
from vitpe_interp.vit import HookedViT

_ROUNDING = 1e-5  # of a score from an fp32 pass, relative to its size


class Pixels(NamedTuple):
    """One batch, as each of the two runs is given it."""

    source: Tensor
    target: Tensor
    batch: BatchInfo


class Pair(NamedTuple):
    """Both runs over one batch, and the options with which any variant of them is run."""

    pixels: Pixels
    options: CallOptions
    source: Outcome
    target: Outcome


class Runs:
    """The arguments are those of `patching_sweep`.

    Attributes:
        source: The pass that activations come from.
        target: The other.
        of_source: The source's score, gathered over the batches; `of_target` likewise.
        scored: The points that the score reads.
    """

    def __init__(
        self,
        model: HookedViT,
        images: Any,
        source: Interventions,
        target: Interventions,
        source_images: Any,
        score: Score,
        size: Size | None,
    ) -> None:
        self.model, self.inputs, self.metric = model, Inputs(model, images, size), as_metric(score)
        if isinstance(self.metric, FittedProbe) and self.inputs.pixels is not None:
            raise ValueError(
                "A fitted probe must recognise its own images. Pass images, not pixels."
            )
        self.others = None if source_images is None else Inputs(model, source_images, size)
        if self.others is not None and len(self.others) not in (1, len(self.inputs)):
            raise ValueError(
                f"There are {len(self.others)} source_images for {len(self.inputs)} images. "
                "Pass as many, or one."
            )
        self.source = Pass(model, flatten(source), (), "the source")
        self.target = Pass(model, flatten(target), (), "the target")
        (self.of_source,) = self.accumulators(self.source, 1)
        self.of_target, self._scorer = self.accumulators(self.target, 2)
        self.scored = self.of_target.points
        self.source.keep(self.scored)
        self.target.shown.update(self.scored)
        with with_points_of(model, target):
            needs = [part.sources(model) for part in self.target.interventions]
        for need in (self.of_target.sources, *needs):
            for condition, points in need.items():
                require_choice("source condition", condition, [SOURCE])
                self.source.keep(points)

    def accumulators(self, like: Pass, count: int) -> list[Accumulator]:
        """Fresh scores, for runs `like` the source or the target. Paired ones use the source."""
        inputs, conditions = self.inputs, (SOURCE, "run")
        setup = Setup(
            self.model, inputs.images, "run", conditions, 0, inputs.size, like.interventions
        )
        with with_points_of(self.model, like.interventions):
            return [self.metric.start(setup) for _ in range(count)]

    def batches(self, order: np.ndarray, count: int, stage: Stage = "test") -> Iterator[Pixels]:
        """The images at these indices, `count` at a time."""
        others = self.others
        paired = None if others is None else others.batches(order % len(others), count, stage)
        for x, batch in self.inputs.batches(order, count, stage):
            yield Pixels(x if paired is None else next(paired)[0], x, batch)

    def run(
        self,
        pixels: Pixels,
        *,
        is_new: bool = True,
        in_source: Collection[str] = (),
        in_target: Collection[str] = (),
    ) -> Pair:
        """Both passes.

        Args:
            is_new: Whether these images are still to be added to the two scores.
            in_source: The points of the source to differentiate; `in_target` likewise.
        """
        batch = pixels.batch
        rows = BatchRows(batch.ids, len(self.inputs))
        options: CallOptions = {"image_ids": self.inputs.draw_ids[batch.ids], "rows": rows}
        run = partial(Pass.run, batch=batch, options=options, outcomes={})
        source = run(self.source, pixels.source, shows=[_ignore], differentiated=in_source)
        recorded = source.run.recording({n: x.detach() for n, x in source.tensors.items()})
        options["sources"] = source.run.sources = {SOURCE: recorded}
        # It is scored once its pass is over, since a paired score compares it with itself.
        for activation in self.activations(Outcome(dict(recorded.tensors), source.run), batch):
            (self.of_source.show if is_new else _ignore)(activation)
        shows = [self.of_target.show if is_new else _ignore]
        target = run(self.target, pixels.target, shows=shows, differentiated=in_target)
        return Pair(pixels, options, source, target)

    def vary(
        self,
        side: Literal["source", "target"],
        variant: Pass,
        pair: Pair,
        scores: Sequence[Accumulator],
        hooks: Sequence[tuple[str, HookFn]],
        differentiated: Collection[str] = (),
    ) -> Outcome:
        """Run `variant`, which follows that `side`, under `hooks`: a copy for each of `scores`."""
        x, before = getattr(pair.pixels, side), {getattr(self, side): getattr(pair, side)}
        shows = [score.show for score in scores] or [_ignore]
        return variant.run(x, pair.pixels.batch, pair.options, shows, before, hooks, differentiated)

    def activations(self, outcome: Outcome, batch: BatchInfo) -> list[Activation]:
        """What the score reads of a pass that kept it."""
        return [
            Activation(tensor, Hook(self.target.point(name), outcome.run), batch)
            for name, tensor in outcome.tensors.items()
            if name in self.scored
        ]

    def gradients(
        self, outcome: Outcome, batch: BatchInfo, names: Sequence[str]
    ) -> dict[str, Tensor]:
        """Of each image's score, at points that `outcome` kept and differentiated."""
        with torch.enable_grad():
            total = image_scores(self._scorer, self.activations(outcome, batch)).sum()
        inputs = [outcome.tensors[name] for name in names]
        grads = torch.autograd.grad(total, inputs, materialize_grads=True)
        return dict(zip(names, grads, strict=True))

    def baselines(self) -> tuple[str, np.ndarray, np.ndarray, np.ndarray]:
        """The score's name; the source's, the target's, and their gap, as `one_number` gives them.

        The gap is NaN where it is no more than rounding.
        """
        (name, source), (_, target) = one_number(self.of_source), one_number(self.of_target)
        differ = abs(source[0] - target[0]) > self.rounding(source[0], target[0])
        return name, source, target, source - target if differ else np.full_like(source, np.nan)

    def rounding(self, *scores: float) -> float:
        """How far rounding can move scores of this size."""
        dtypes, kind = {p.dtype for p in self.model.parameters()}, self.model.device.type
        dtypes |= {torch.get_autocast_dtype(kind)} if torch.is_autocast_enabled(kind) else set()
        relative = max(_ROUNDING, *(torch.finfo(dtype).eps for dtype in dtypes))
        return relative * max(1.0, *map(abs, scores))


def loaded(model: HookedViT | StrPath) -> HookedViT:
    """The model, which may be given by name as in `measure`."""
    (given,) = checked_models({"model": model}, None).values()
    return given if isinstance(given, HookedViT) else HookedViT.from_pretrained(given)


def require_one_grid(pair: Pair) -> None:
    if (source := pair.source.run.grid) != (target := pair.target.run.grid):
        raise ValueError(
            f"The source has grid {source} and the target {target}. Patching needs the same."
        )


def _ignore(activation: Activation) -> None:
    pass
