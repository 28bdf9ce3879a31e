"""What a number is read against: its chance level, or the first condition."""

from collections.abc import Iterator
from dataclasses import replace

from vitpe_interp.errors import NotApplicableError
from vitpe_interp.metrics.activation import Activation
from vitpe_interp.metrics.base import Accumulator, Array, Metric, Row, Setup
from vitpe_interp.metrics.per_image import Means

CHANCE = " by chance"


class MeansWithChance(Means):
    """`Means` in which the score `name + CHANCE` is the chance level of the score `name`."""

    def finish(self) -> Iterator[Row | Array]:
        rows = [row for row in super().finish() if isinstance(row, Row)]
        levels = {(row.metric, row.layer): float(row.estimate.value) for row in rows}
        for row in rows:
            if not row.metric.endswith(CHANCE):
                yield replace(row, chance=levels[row.metric + CHANCE, row.layer])


class NoRows(Accumulator):
    """A paired metric under the first condition, which has nothing to be compared with."""

    def __init__(self) -> None:
        super().__init__([])

    def update(self, activation: Activation) -> None:
        """It reads no point."""

    def finish(self) -> Iterator[Row | Array]:
        return iter(())


def first_condition(metric: Metric, setup: Setup) -> str:
    """The condition that `metric` compares the others with."""
    if len(setup.conditions) < 2:
        raise NotApplicableError(
            f"{metric!r} compares each condition with the first, and there is only one. Pass "
            "conditions={'intact': [], 'permuted': vi.PermuteTokens()} or the like."
        )
    return setup.conditions[0]
