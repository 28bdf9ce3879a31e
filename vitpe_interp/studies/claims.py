"""A published claim, the rule that decides it, and the verdict."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, final

import pandas as pd

from vitpe_interp.data.named import NAMES
from vitpe_interp.errors import require_choice
from vitpe_interp.studies.selection import NO_LAYER, Selection, listed
from vitpe_interp.studies.settings import within

COLUMNS = [
    *("claim", "published", "rule", "value", "deviation", "layer", "verdict"),
    *("value_beside", "deviation_beside", "layer_beside", "verdict_beside"),
]
_ROUNDING = 1e-9  # 0.3 - 0.2 must count as 0.1


@final
@dataclass(frozen=True, kw_only=True)
class Claim:
    """It holds if the mean over seeds lies within the bounds, at every layer that is selected.

    Attributes:
        text: The claim in words.
        published: The published value, in words.
        data: The named data set that it is about, if it says nothing of other data.
        value: What is measured. Several runs or conditions get a verdict each.
        minus: Subtracted from it, seed by seed.
        over: What it is divided by, seed by seed.
        above: A bound that it must exceed. `at_least` also admits the bound itself.
        below: A bound that it must stay under. `at_most` also admits the bound itself.
    """

    text: str
    published: str = ""
    data: str | None = None
    value: Selection
    minus: Selection | None = None
    over: Selection | None = None
    above: float | None = None
    at_least: float | None = None
    below: float | None = None
    at_most: float | None = None

    def __post_init__(self) -> None:
        if self.minus and self.over:
            raise ValueError("A claim takes minus or over, not both.")
        if not self._bounds:
            raise ValueError("A claim needs a bound: above, at_least, below or at_most.")
        if not self._can_hold():
            raise ValueError(f"No value is {self._bounds_text}.")
        if self.data is not None:
            require_choice("data set", self.data, NAMES)
        if not self.value.run:
            raise ValueError("A claim's value needs a run.")

    @property
    def _bounds(self) -> dict[str, float]:
        bounds = {">": self.above, "≥": self.at_least, "<": self.below, "≤": self.at_most}
        return {sign: bound for sign, bound in bounds.items() if bound is not None}

    @property
    def _bounds_text(self) -> str:
        return " and ".join(f"{sign} {bound:g}" for sign, bound in self._bounds.items())

    def _can_hold(self) -> bool:
        lows = [bound for sign, bound in self._bounds.items() if sign in ">≥"] or [-math.inf]
        highs = [bound for sign, bound in self._bounds.items() if sign in "<≤"] or [math.inf]
        return all(low <= high for low in lows for high in highs)

    def verdicts(
        self, table: pd.DataFrame, runs: Collection[str], beside: str | None, other_data: str | None
    ) -> Iterator[dict[str, Any]]:
        """A row of `COLUMNS` for each comparison that the claim makes."""
        for sides in self._comparisons():
            row = {"claim": self.text, "published": self.published, "rule": self._rule(sides)}
            if other_data:
                rule = f"{row['rule']}. It is about {self.data}, and {other_data}."
                yield row | {"rule": rule, "verdict": "not tested"}
                continue
            if any(side.run not in runs for side in sides):
                yield row | {"verdict": "not run"}
                continue
            row |= self._judge(sides, table)
            # A claim that compares two sites would compare `beside` with itself.
            if beside is not None and sides[0].site is not None and sides[0].site == sides[-1].site:
                moved = [replace(side, site=beside) for side in sides]
                row |= {f"{key}_beside": cell for key, cell in self._judge(moved, table).items()}
            yield row

    def _comparisons(self) -> Iterator[list[Selection]]:
        """Where both sides list the same runs or conditions, each is paired with itself."""
        other = self.minus or self.over
        for first in _singles(self.value):
            if other is None:
                yield [first]
                continue
            shared = [
                k for k in ("run", "condition") if getattr(other, k) == getattr(self.value, k)
            ]
            paired = replace(other, **{key: getattr(first, key) for key in shared})
            yield from ([first, second] for second in _singles(paired))

    def _judge(self, sides: Sequence[Selection], table: pd.DataFrame) -> dict[str, Any]:
        values, *others = (_by_seed_and_layer(side, table) for side in sides)
        for other in others:
            values = _combined(values, other, "sub" if self.minus else "div")
        means = values.mean(skipna=False)
        if not means.map(math.isfinite).all():
            return {"verdict": "undefined"}
        margins = means.map(self._margin)
        layer = int(margins.index[int(margins.argmin())])
        return {
            "value": means[layer],
            "deviation": values[layer].std(),
            "layer": None if layer == NO_LAYER else layer,
            "verdict": "held" if margins[layer] > 0 else "failed",
        }

    def _margin(self, value: float) -> float:
        """How far `value` is inside the nearest bound."""
        return min(
            (value - bound if sign in ">≥" else bound - value)
            + (_ROUNDING if sign in "≥≤" else -_ROUNDING)
            for sign, bound in self._bounds.items()
        )

    def _rule(self, sides: Sequence[Selection]) -> str:
        words = [side.words() for side in sides]
        if sides[0].measurement != sides[-1].measurement:
            words = [[*own, side.measurement or ""] for own, side in zip(words, sides, strict=True)]
        shared = [word for word in words[0] if all(word in side for side in words)]
        own = [", ".join(word for word in side if word not in shared) for side in words]
        operator = " − " if self.minus else " ÷ "
        compared = operator.join(f"({side or 'each value'})" for side in own) if own[1:] else ""
        return " ".join(filter(None, [", ".join(shared) + ":", compared, self._bounds_text]))


def judge(
    claims: Sequence[Claim],
    table: pd.DataFrame,
    runs: Collection[str],
    beside: str | None,
    other_data: Mapping[str, str | None],
) -> pd.DataFrame:
    """The verdicts on `claims`, given the `runs` that were made.

    `other_data` says, for a data set's name, why the table is not of that data set.
    """
    rows: list[dict[str, Any]] = []
    for claim in claims:
        with within(f"The claim {claim.text!r}"):
            rows += claim.verdicts(table, runs, beside, other_data.get(claim.data or ""))
    return verdict_table(rows)


def verdict_table(rows: Any) -> pd.DataFrame:
    kinds = {"value": "float64", "deviation": "float64", "layer": "Int64"}
    types = {name: kinds.get(name.removesuffix("_beside"), "str") for name in COLUMNS}
    table = pd.DataFrame(rows, columns=COLUMNS, dtype=object)
    return table.astype(types).where(table.notna())


def _singles(selection: Selection) -> Iterator[Selection]:
    conditions: Sequence[str | None] = listed(selection.condition) or [None]
    for run, condition in itertools.product(listed(selection.run), conditions):
        yield replace(selection, run=run, condition=condition)


def _by_seed_and_layer(side: Selection, table: pd.DataFrame) -> pd.DataFrame:
    rows = side.values(table)
    if len(conditions := rows["condition"].unique()) > 1:
        raise ValueError(f"Say which condition of {side.metric!r}: {', '.join(conditions)}.")
    return rows.pivot(index="seed", columns="layer", values="value")


def _combined(first: pd.DataFrame, second: pd.DataFrame, operation: str) -> pd.DataFrame:
    """Layer by layer. A side with one value meets every layer of the other."""
    if list(first) == [NO_LAYER]:
        first = pd.DataFrame(dict.fromkeys(second, first[NO_LAYER]))
    if list(second) == [NO_LAYER]:
        second = pd.DataFrame(dict.fromkeys(first, second[NO_LAYER]))
    if list(first) != list(second):
        raise ValueError(f"Its sides have different layers: {list(first)} and {list(second)}.")
    combined: pd.DataFrame = getattr(first, operation)(second)
    return combined
