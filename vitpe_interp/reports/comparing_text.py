"""The sentences and tables of a report on several models."""

from collections import defaultdict
from collections.abc import Iterator

import pandas as pd

from vitpe_interp.analysis.result import Result
from vitpe_interp.reports.quantities import (
    COST,
    HEADS,
    LEAK,
    QUANTITIES,
    QUESTIONS,
    READ,
    Difference,
    Quantity,
)
from vitpe_interp.reports.text import clear_heads, peak, rows_of
from vitpe_interp.reports.wording import (
    MIN_IMAGES,
    MIN_POSITIONAL_SCORE,
    gap_with_interval,
    grouping_caution,
    listed,
    with_interval,
)
from vitpe_interp.viz.page import cell_text

_HEAD_LEVELS = (MIN_POSITIONAL_SCORE, 0.5)
_MEANINGS = {
    READ: "An R² of 1 means that a linear probe reads each token's row and column exactly.",
    HEADS: "A score near 1 means that a head reads the same slots whatever they hold.",
    COST: "A feature change near 1 means that the output becomes unrelated to what it was.",
    LEAK: "The leak is the share of the patch features' variance that is set by the slot.",
}


def comparing_findings(result: Result) -> list[str]:
    """The clear differences between the models, and then where there is none."""
    sentences, alike, unjudged = [], [], []
    for question, quantities in QUESTIONS.items():
        opening = [question, _MEANINGS[question]]
        for quantity in quantities:
            differences = list(quantity.differences(result))
            if clear := [each for each in differences if each.is_clear]:
                sentences.append(" ".join([*opening, *_ranking(result, quantity, clear)]))
                opening = []
            elif any(each.can_be_judged for each in differences):
                alike.append(quantity.name)
            elif differences:
                unjudged.append(quantity.name)
    if alike:
        sentences.append(f"No difference is both sure and large in: {listed(alike)}.")
    if unjudged:
        sentences.append(f"There are too few independent images to judge: {listed(unjudged)}.")
    return sentences + grouping_caution(result)


def _ranking(result: Result, quantity: Quantity, clear: list[Difference]) -> Iterator[str]:
    readings = quantity.readings(result)
    values = [f"{each.value:z{quantity.style}} in {name}" for name, each in readings.items()]
    yield f"{quantity.name} is {listed(values)}."
    if len(clear) == 1:
        yield f"{clear[0].higher} is clearly above {clear[0].lower}, by {_gap(clear[0])}."
        return
    above: dict[tuple[str, ...], list[str]] = {}  # models that are above the same others
    for name in readings:
        if lower := tuple(each.lower for each in clear if each.higher == name):
            above.setdefault(lower, []).append(name)
    for lower, names in above.items():
        yield f"{listed(names)} {'are' if len(names) > 1 else 'is'} clearly above {listed(lower)}."
    yield f"The smallest of these gaps is {_gap(min(clear, key=lambda each: each.gap.value))}."


def _gap(difference: Difference) -> str:
    return gap_with_interval(difference.gap, difference.quantity.style)


def comparing_table(result: Result, intervals: bool = True) -> pd.DataFrame:
    """A row of text for each quantity that some model has, and a column for each model."""
    lines = {}
    for question, quantities in QUESTIONS.items():
        for quantity in quantities:
            lines[quantity.name] = {
                name: with_interval(each, quantity.style)
                if intervals
                else f"{each.value:z{quantity.style}}"
                for name, each in quantity.readings(result).items()
            }
        if question == HEADS:
            lines |= _head_lines(result)
    rows = [
        [label, *(cell_text(cells.get(name)) for name in result.models)]
        for label, cells in lines.items()
        if cells
    ]
    return pd.DataFrame(rows, columns=["", *result.models])


def _head_lines(result: Result) -> dict[str, dict[str, str]]:
    lines: dict[str, dict[str, str]] = defaultdict(dict)
    for name in result.models:
        table = result.of_model(name).table
        if (top := peak(table, "positional_score", "permuted")) is None:
            continue
        n_heads = len(rows_of(table, "positional_score", "permuted"))
        for level in _HEAD_LEVELS if top.n_images >= MIN_IMAGES and pd.notna(top.low) else ():
            count = f"{len(clear_heads(table, level))} of {n_heads}"
            lines[f"Heads that score clearly above {level}"][name] = count
        lines["Top head, as layer.head (score)"][name] = (
            f"{top.layer}.{top['head']} ({top.value:z.2f})"
        )
    return lines


def clear_differences(result: Result) -> pd.DataFrame:
    """A row of text for each clear difference between two models."""
    rows = [
        (quantity.name, each.higher, each.lower, _gap(each))
        for quantity in QUANTITIES
        for each in quantity.differences(result)
        if each.is_clear
    ]
    return pd.DataFrame(rows, columns=["Quantity", "Higher", "Lower", "By (95% interval)"])
