"""`PositionProbe`: fit on some images, tune on others, and score on the rest."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal, final

import numpy as np
import torch
from torch import Tensor

from vitpe_interp.errors import NotApplicableError, require_choice
from vitpe_interp.memory import require_memory
from vitpe_interp.metrics.activation import Activation
from vitpe_interp.metrics.base import Accumulator, Array, Row, Setup, SiteMetric, Tally
from vitpe_interp.metrics.probes.fitted import stored_arrays
from vitpe_interp.metrics.probes.linear import add_sums, fit_linear
from vitpe_interp.metrics.probes.mlp import fit_mlp, keep_tokens
from vitpe_interp.metrics.probes.readout import Readout
from vitpe_interp.metrics.probes.scoring import add_scores, findings, image_marks, unseen_rows
from vitpe_interp.metrics.probes.task import AXES, SUBJECTS, Task


@final
@dataclass(frozen=True)
class PositionProbe(SiteMetric):
    """How well one patch token tells its position: a probe a layer, scored on unseen images.

    Gives `probe_r2`, `probe_accuracy` and `probe_distance`, each with its chance level and a
    control fitted on shuffled labels. Photos leak position (the sky is up), so the test of position
    that comes from the slot is a probe under `PermuteTokens`. `Result.probe` returns the probes.

    Args:
        kind: `"linear"` is ridge for R² and shrinkage LDA for accuracy and distance. `"mlp"` is the
            probe of NoPos, with one hidden layer.
        target: The `"cell"`, or its `"row"` or `"column"` alone.
        of: The `"slot"` that the token is in, or the `"origin"` that a permutation took it from.
        budget_mb: The most that an MLP probe keeps of activations, for all layers of one condition.

    Example:
        ```python
        result = vi.measure(
            model, images, [vi.PositionProbe(), vi.PositionProbe(kind="mlp", layers=[0, -1])],
            conditions={"intact": [], "permuted": vi.PermuteTokens()},
        )
        ```
    """

    _: KW_ONLY
    kind: Literal["linear", "mlp"] | str = "linear"
    target: Literal["cell", "row", "column"] | str = "cell"
    of: Literal["slot", "origin"] | str = "slot"
    budget_mb: float = 1000
    fits: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("kind of probe", self.kind, ("linear", "mlp"))
        require_choice("target", self.target, AXES)
        require_choice("value of of=", self.of, SUBJECTS)
        if not 0 < self.budget_mb < float("inf"):
            raise ValueError(f"budget_mb must be a number above 0, not {self.budget_mb!r}.")

    @property
    def labels(self) -> tuple[str | None, str | None]:
        words = [word for word in (self.kind, self.target, self.of) if word not in ("cell", "slot")]
        return self.variant or " ".join(words), self.site

    def start(self, setup: Setup) -> Accumulator:
        return _Probing(self, setup)


class _Probing(Accumulator):
    def __init__(self, probe: PositionProbe, setup: Setup) -> None:
        super().__init__(probe.points(setup.model))
        if probe.of == "origin" and self.points == ["hook_positions"]:
            raise NotApplicableError("hook_positions comes before any shuffle, so has no origin.")
        self.probe, self.setup = probe, setup
        self.layers = [setup.model.points[point].block for point in self.points]
        self.width = setup.model.points[self.points[0]].width(setup.layout)
        bytes_per_token = 4 * self.width * len(self.points)
        self.tokens_per_image = 1e6 * probe.budget_mb / bytes_per_token / len(setup.images)
        self._require_memory(bytes_per_token)
        # The batch's task and labels, which all layers share, and what `solve` finds.
        self.task: Task
        self.labels: Tensor
        self.readouts: dict[int | None, list[Readout]] = {}
        self.unseen: Tensor
        self.marks: set[tuple[int, ...]] = set()

    def _require_memory(self, bytes_per_token: int) -> None:
        model, n_conditions = self.setup.model, len(self.setup.conditions)
        n_patches = self.setup.layout.n_patches
        if self.probe.kind == "linear":
            n_tokens, device = 4 * (self.width + 2 * n_patches), model.device
            advice = "Ask for fewer layers or conditions."
        else:
            n_tokens = int(min(self.tokens_per_image, n_patches) * len(self.setup.images))
            device, advice = torch.device("cpu"), "Lower its budget_mb."
        require_memory(n_tokens * bytes_per_token * n_conditions, device, repr(self.probe), advice)

    def update(self, activation: Activation) -> None:
        stage, seed = activation.batch.stage, self.setup.seed
        if activation.hook.name == self.points[0]:
            self.task = Task(self.probe.target, self.probe.of, activation.grid)
            self.labels = self.task.labels(activation.hook.run, seed)
            self.tally.kept["grid"] = [torch.tensor(activation.grid)]
            if stage == "test":  # a copy of a fitting image would be scored from memory
                self.unseen = unseen_rows(self.setup.images, activation.batch.ids, self.marks)
            else:
                marks = image_marks(self.setup.images, activation.batch.ids)
                self.tally.kept.setdefault(stage, []).append(marks)
        if stage == "test":
            readouts = self.readouts[activation.hook.block]
            add_scores(self.tally, activation, self.task, readouts, self.labels, self.unseen)
        elif self.probe.kind == "linear":
            add_sums(self.tally, activation, self.task, self.labels)
        else:
            keep_tokens(self.tally, activation, self.labels, self.tokens_per_image, seed)

    def solve(self) -> None:
        tally, self.tally = self.tally, Tally()
        for stage in ("fit", "validation"):
            _require_images(stage in tally.kept, stage)
        self.marks = set(
            map(tuple, torch.cat(tally.kept["fit"] + tally.kept["validation"]).tolist())
        )
        rows, columns = tally.kept["grid"][0].tolist()  # this rank may have had no image
        self.task = Task(self.probe.target, self.probe.of, (rows, columns))
        seed, device = self.setup.seed, self.setup.model.device
        for layer in self.layers:
            if self.probe.kind == "linear":
                self.readouts[layer] = [r.to(device) for r in fit_linear(tally, layer, self.task)]
            else:
                self.readouts[layer] = fit_mlp(tally, layer, self.task, seed, device)

    def finish(self) -> Iterator[Row | Array]:
        for layer, (readout, _) in self.readouts.items():
            yield from findings(self.tally, layer, self.task)
            yield from stored_arrays(layer, readout, self.task)
        yield Array("probe_images", np.array(sorted(self.marks)))


def _require_images(present: bool, stage: str) -> None:
    if not present:
        raise NotApplicableError(f"None of the probe's {stage} images can be read. Give it more.")
