"""The few numbers by which models are compared, and their paired differences."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple, final

import numpy as np
import pandas as pd

from vitpe_interp.analysis.result import Result
from vitpe_interp.analysis.tables import GROUPS, keys_of
from vitpe_interp.metrics.intervals import from_replicates
from vitpe_interp.reports.plan import AT_OUTPUT
from vitpe_interp.reports.wording import MIN_IMAGES, clears


class Reading(NamedTuple):
    """One number with its 95% interval, and its value without each group of images."""

    value: float
    low: float
    high: float
    replicates: np.ndarray
    n_images: int

    def less(self, other: "Reading") -> "Reading":
        """The paired difference."""
        paired = from_replicates(self.value - other.value, self.replicates - other.replicates)
        return Reading(*paired, min(self.n_images, other.n_images))


@final
@dataclass(frozen=True)
class Quantity:
    """One number for each model. Its place is fixed beforehand, so that no peak is picked by luck.

    Attributes:
        name: What a table or a sentence calls it.
        metric: Its rows in the result, with `condition`.
        condition: See `metric`.
        depth: The relative depth of its layer, where 1 is the output; or a range of depths, for
            the mean of the blocks that start in it. None for a metric that has no layers.
        style: How it is written, as for `format`.
        matters: The least difference between two models that is worth stating.
        less_chance: Subtract the level that noise alone would have, which differs by model.
    """

    name: str
    metric: str
    condition: str
    depth: float | tuple[float, float] | None = None
    style: str = ".2f"
    matters: float = 0.05
    less_chance: bool = False

    def read(self, result: Result) -> Reading | None:
        """Its value in the result of one model, or None if it is missing there."""
        table = result.table
        rows = table[(table["metric"] == self.metric) & (table["condition"] == self.condition)]
        if self.depth == 1:
            rows = rows[rows["variant"] == AT_OUTPUT]
        elif isinstance(self.depth, tuple):
            rows = rows[(rows["layer"] / result.about["n_layers"]).between(*self.depth, "left")]
        elif self.depth is not None:
            at_layer = rows["layer"] == int(self.depth * result.about["n_layers"])
            rows = rows[at_layer & (rows["site"] == "resid_pre")]
        if rows.empty or rows["value"].isna().any() or result.replicates is None:
            return None
        replicates = rows.merge(result.replicates, on=keys_of(table))[GROUPS].to_numpy(float)
        parts = from_replicates(rows["value"].mean(), replicates.mean(0))
        if len(rows) == 1:  # its own interval keeps to the metric's range
            parts = parts._replace(low=rows["low"].item(), high=rows["high"].item())
        level = rows["chance"].mean() if self.less_chance else 0
        value, low, high = (float(part - level) for part in parts[:3])
        return Reading(value, low, high, parts.replicates - level, int(rows["n_images"].min()))

    def readings(self, result: Result) -> dict[str, Reading]:
        """Its value in each model that has one, from the highest down."""
        found = {name: self.read(result.of_model(name)) for name in result.models}
        present = [(name, reading) for name, reading in found.items() if reading is not None]
        return dict(sorted(present, key=lambda pair: -pair[1].value))

    def differences(self, result: Result) -> Iterator["Difference"]:
        """That of each pair of models, the higher first."""
        for (higher, one), (lower, other) in combinations(self.readings(result).items(), 2):
            yield Difference(self, higher, lower, one.less(other))


class Difference(NamedTuple):
    """By how much one model is above another."""

    quantity: Quantity
    higher: str
    lower: str
    gap: Reading

    @property
    def can_be_judged(self) -> bool:
        return self.gap.n_images >= MIN_IMAGES and bool(pd.notna(self.gap.low))

    @property
    def is_clear(self) -> bool:
        """Whether it is both sure and large enough to matter."""
        return clears(self.gap, 0) and self.gap.value >= self.quantity.matters


def _heads(which: str, depths: tuple[float, float]) -> Quantity:
    """Early and late apart, since late heads often score by resting on outliers in fixed slots."""
    name = f"Mean positional score of {which} heads"
    return Quantity(name, "positional_score", "permuted", depths, ".3f", 0.02)


def _leak(condition: str) -> Quantity:
    name = f"Leak into the output ({condition})"
    return Quantity(name, "pos_variance_no_outliers", condition, 1, ".1%", 0.02, less_chance=True)


READ = "Where can position be read?"
HEADS = "Which heads use it?"
COST = "What does removing it cost?"
LEAK = "How much leaks into the output?"
QUESTIONS = {
    READ: (
        Quantity("Probe R² at the input", "probe_r2", "permuted", 0),
        Quantity("Probe R² halfway", "probe_r2", "permuted", 0.5),
        Quantity("Probe R² at the output", "probe_r2", "permuted", 1),
    ),
    HEADS: (_heads("early", (0, 0.5)), _heads("late", (0.5, 1))),
    COST: (
        Quantity("Top-1 accuracy (intact)", "accuracy", "intact", style=".1%", matters=0.02),
        Quantity("Share of top-1 lost with no PE", "fragility", "no PE", style=".1%"),
        Quantity(
            "Feature change with no PE (standardised)", "feature_change_standardised", "no PE", 1
        ),
        Quantity("Feature change with no PE (raw)", "feature_change", "no PE", 1),
    ),
    LEAK: (_leak("intact"), _leak("permuted")),
}
QUANTITIES = [quantity for quantities in QUESTIONS.values() for quantity in quantities]
