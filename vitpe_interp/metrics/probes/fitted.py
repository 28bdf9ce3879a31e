"""`FittedProbe`: probes taken from a result, to read tokens or to score under other conditions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self, final

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from vitpe_interp.metrics.activation import Activation
from vitpe_interp.metrics.base import Accumulator, Array, Metric, Row, Setup
from vitpe_interp.metrics.probes.readout import Readout
from vitpe_interp.metrics.probes.scoring import add_scores, findings, unseen_rows
from vitpe_interp.metrics.probes.task import Task

_WEIGHTS = "probe_weights."


def stored_arrays(layer: int | None, readout: Readout, task: Task) -> Iterator[Array]:
    """One layer's probe, as `FittedProbe.from_arrays` reads it."""
    yield Array("probe_task", task.to_array(), layer)
    for name, tensor in readout.tensors().items():
        yield Array(_WEIGHTS + name, tensor.cpu().numpy(), layer)


@final
@dataclass(frozen=True, eq=False)
class FittedProbe(Metric):
    """What `Result.probe` returns: the probe of one layer, or those of all the probed layers.

    As a metric it is applied unchanged under each condition, to the images that it was neither
    fitted nor tuned on. It knows them by content, so their order and names do not matter.

    Example:
        ```python
        probe = result.probe("intact", 3)
        probe.predict(cache.as_grid("resid_pre", 3))  # batch, rows, columns, (row, column)
        vi.measure(model, images, probe, {"no PE": vi.AblatePE()})
        ```
    """

    site: str
    task: Task
    readouts: Mapping[int | None, Readout] = field(repr=False)
    fitted_on: frozenset[tuple[int, ...]] = field(repr=False)

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[tuple[int | None, str], np.ndarray], site: str, variant: str
    ) -> Self:
        """Rebuild it from the arrays of one `PositionProbe`, by layer and name."""
        weights: dict[int | None, dict[str, Tensor]] = {}
        for (layer, name), array in arrays.items():
            if name.startswith(_WEIGHTS):
                weights.setdefault(layer, {})[name.removeprefix(_WEIGHTS)] = torch.tensor(array)
        readouts = {layer: Readout(**tensors) for layer, tensors in weights.items()}
        task = Task.from_array(arrays[next(iter(readouts)), "probe_task"])
        fitted_on = frozenset(map(tuple, arrays[None, "probe_images"].astype(int).tolist()))
        return cls(site, task, readouts, fitted_on, variant=variant)

    @property
    def labels(self) -> tuple[str | None, str | None]:
        return self.variant, self.site

    @property
    def directions(self) -> Float[Tensor, "direction width"]:
        """What it reads, in the site's own coordinates.

        For a linear probe, a vector for each axis of the target: its dot product with a change of a
        token is the change of the estimated coordinate. For an MLP, a vector for each hidden unit.
        """
        readout = self._only()
        if readout.hidden_weight is not None:
            return readout.hidden_weight.clone()
        return readout.weight[self.task.n_classes :].clone()

    def predict(
        self, tokens: Float[Tensor, "*rows width"], *, continuous: bool = False
    ) -> Float[Tensor, "*rows axis"]:
        """The likeliest (row, column) of each token; one coordinate, for a row or a column.

        Args:
            tokens: Patch tokens of this probe's site and layer, in any shape.
            continuous: Give the real-valued estimate behind `probe_r2` instead.
        """
        readout = self._only()
        _require_width(readout, tokens.shape[-1])
        classes, estimates = readout.to(tokens.device)(tokens, self.task)
        return estimates if continuous else self.task.coordinates(tokens.device)[classes].float()

    def start(self, setup: Setup) -> Accumulator:
        return _Applying(self, setup)

    def _only(self) -> Readout:
        if len(self.readouts) > 1:
            raise ValueError(
                f"This holds the probes of layers {list(self.readouts)}. "
                f"Take one, as in result.probe(condition, {next(iter(self.readouts))})."
            )
        return next(iter(self.readouts.values()))


def _require_width(readout: Readout, width: int) -> None:
    if width != len(readout.mean):
        raise ValueError(f"The probe was fitted on width {len(readout.mean)}, not {width}.")


class _Applying(Accumulator):
    def __init__(self, probe: FittedProbe, setup: Setup) -> None:
        layers = None if None in probe.readouts else list(probe.readouts)
        super().__init__(setup.model.points.sites(probe.site, layers))
        self.probe, self.setup = probe, setup
        self.readouts = {layer: r.to(setup.model.device) for layer, r in probe.readouts.items()}
        width = setup.model.points[self.points[0]].width(setup.layout.on(probe.task.grid))
        _require_width(next(iter(self.readouts.values())), width)
        # Of the present batch, which all layers share.
        self.unseen: Int[Tensor, " scored"]
        self.labels: Int[Tensor, "2 batch patch"]

    def update(self, activation: Activation) -> None:
        task = self.probe.task
        if activation.grid != task.grid:
            raise ValueError(
                f"The probe was fitted on grid {task.grid}, and this is {activation.grid}."
            )
        if activation.hook.name == self.points[0]:
            self.unseen = unseen_rows(self.setup.images, activation.batch.ids, self.probe.fitted_on)
            self.labels = task.labels(activation.hook.run, self.setup.seed)
        readouts = [self.readouts[activation.hook.block]] * 2
        add_scores(self.tally, activation, task, readouts, self.labels, self.unseen)

    def finish(self) -> Iterator[Row | Array]:
        for layer in self.readouts:
            yield from findings(self.tally, layer, self.probe.task)
