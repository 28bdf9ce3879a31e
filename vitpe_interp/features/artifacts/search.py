"""The search for a few neurons without which the artifacts do not form."""

from collections.abc import Collection
from typing import final

import numpy as np

from vitpe_interp.analysis.measure import batch_info
from vitpe_interp.analysis.passes import Outcome, Pass
from vitpe_interp.features.artifacts.subject import Subject
from vitpe_interp.features.artifacts.writers import find_writers
from vitpe_interp.features.passes import call_options
from vitpe_interp.hooks.intervention import Composed, Intervention
from vitpe_interp.interventions.activations import Ablate
from vitpe_interp.metrics.activation import Activation
from vitpe_interp.streaming import pixel_batches, progress_bar

Neuron = tuple[int, int]  # its layer and its number

LEFT_OVER = 0.05  # artifacts are removed once no layer keeps over this share of the most in any
MAX_NEURONS = 256
_BATCH = 4  # small, since most trials fail on their first images


def ablation_of(neurons: Collection[Neuron]) -> Intervention:
    """Zero these neurons on the patches. The class token and the registers keep theirs."""
    layers = sorted({layer for layer, _ in neurons})
    units = {layer: sorted(unit for own, unit in neurons if own == layer) for layer in layers}
    return Composed(
        tuple(Ablate("post", layers=at, units=units[at], region="patches") for at in layers)
    )


class _TooMany(Exception):
    """Ends a trial at the layer that keeps too many artifacts."""

    def __init__(self, layer: int) -> None:
        self.layer = layer


@final
class Search:
    """Trials of ablations on `images[order]`. Each starts at its first ablated block.

    Args:
        onset: The first layer whose artifacts count.
        n_artifacts: How many these images have, in the layer with most.
    """

    def __init__(self, subject: Subject, order: np.ndarray, onset: int, n_artifacts: int) -> None:
        self.subject, self.order, self.onset = subject, order, onset
        self.allowed = LEFT_OVER * n_artifacts
        self.intact = subject.passing((), "the intact run")
        self.intact.keep(["embedded", *subject.streams()])
        self.batches = []
        n_images = min(_BATCH, subject.batch_size or _BATCH)
        for x, batch in pixel_batches(subject.model, subject.images, n_images, order, subject.size):
            info = batch_info(subject.images, batch, "fit", x.device)
            options = call_options(subject.images, info)
            outcomes: dict[Pass, Outcome] = {}
            outcomes[self.intact] = self.intact.run(x, info, options, [lambda _: None], {})
            self.batches.append((x, info, options, outcomes))

    def smallest(self) -> list[Neuron] | None:
        """Enough neurons to remove the artifacts, less each that can then be spared; or None."""
        neurons = self._sufficient()
        if neurons is None:
            return None
        with progress_bar(len(neurons), "Pruning", self.subject.progress, "neuron") as bar:
            for neuron in neurons[::-1]:
                fewer = [other for other in neurons if other != neuron]
                if fewer and self._failing_layer(fewer) is None:
                    neurons = fewer
                bar.update()
        return neurons

    def _sufficient(self) -> list[Neuron] | None:
        """Take the strongest writers of the first layer that still has artifacts, until none has.

        Later neurons mostly amplify what earlier ones began, so the early ones go furthest.
        """
        neurons: list[Neuron] = []
        while (layer := self._failing_layer(neurons)) is not None:
            written, _, excess = find_writers(self.subject, layer, self.order, ablation_of(neurons))
            strongest = np.argsort(-written, axis=None)[: MAX_NEURONS - len(neurons)]
            enough = np.flatnonzero(written.ravel()[strongest].cumsum() >= excess)
            if not (len(enough) and excess > 0):
                return None
            neurons += [divmod(int(i), written.shape[1]) for i in strongest[: enough[0] + 1]]
        return neurons

    def _failing_layer(self, neurons: list[Neuron]) -> int | None:
        """A layer that keeps too many artifacts without these neurons."""
        layers = range(self.onset, self.subject.model.cfg.n_layers)
        trial = self.subject.passing(self.subject.streams(layers), "a trial", ablation_of(neurons))
        trial.follow([self.intact])
        counts = dict.fromkeys(layers, 0)

        def count(stream: Activation) -> None:
            layer = stream.hook.layer()
            counts[layer] += int(self.subject.artifacts(stream).sum())
            if counts[layer] > self.allowed:
                raise _TooMany(layer)

        try:
            for x, info, options, outcomes in self.batches:
                trial.run(x, info, options, [count], outcomes)
        except _TooMany as failure:
            return failure.layer
        return None
