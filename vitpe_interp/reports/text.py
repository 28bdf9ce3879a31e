"""The report's sentences and short table. They say only what the numbers show."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from vitpe_interp.analysis.result import Result
from vitpe_interp.metrics.ssdc import MIN_RELIABILITY
from vitpe_interp.viz.page import cell_text
from vitpe_interp.viz.tables import metric_label

# The best of many layers or heads often clears one 95% interval by luck. So a level counts as
# cleared only by twice the interval's margin, and only with an image in every jackknife group.
_MARGINS = 2
_MIN_IMAGES = 10
_FEW_SLOTS = 0.05  # of the grid
_MIN_POSITIONAL_SCORE = 0.05  # below this, a score is too small to matter however sure it is

_PHRASES = {"intact": "intact", "permuted": "with patches permuted", "no PE": "with the PE removed"}


def rows_of(table: pd.DataFrame, metric: str, condition: str) -> pd.DataFrame:
    """The rows of a metric under a condition that have a value."""
    chosen = (table["metric"] == metric) & (table["condition"] == condition)
    return table[chosen & table["value"].notna()]


def peak(table: pd.DataFrame, metric: str, condition: str) -> Any:
    """The row with the highest value, the earliest of equals, or None if there is no value."""
    rows = rows_of(table, metric, condition)
    return None if rows.empty else rows.iloc[int(rows["value"].argmax())]


def findings(result: Result) -> list[str]:
    """A few statements about the result of a report."""
    topics = [topic(result.table) for topic in (_accuracy, _geometry, _reliability, _probes)]
    topics += [_variance(result), _heads(result.table)]
    return [text for sentences in topics if (text := " ".join(sentences))]


def headline_table(table: pd.DataFrame) -> pd.DataFrame:
    """A column of text for each condition: each metric at the layer where it is highest."""
    lines = []
    for metric in ("accuracy", "ssdc", "probe_r2", "probe_accuracy", "pos_variance"):
        peaks = {name: peak(table, metric, name) for name in table["condition"].unique()}
        if found := [row for row in peaks.values() if row is not None]:
            label = metric_label(metric) + ("" if pd.isna(found[0].layer) else ", highest")
            cells = {name: _cell(row) for name, row in peaks.items()}
            levels = {cell_text(row.chance) for row in found}
            chance = levels.pop() if len(levels) == 1 else f"up to {max(levels)}"
            lines.append({"": label, **cells, "chance": chance})
    return pd.DataFrame(lines)


def _cell(row: Any) -> str:
    if row is None:
        return cell_text(None)
    return cell_text(row.value) + ("" if pd.isna(row.layer) else f" (layer {row.layer})")


def _clears(row: Any, level: float) -> bool:
    cautious = row.value - _MARGINS * (row.value - row.low)
    return bool(row.n_images >= _MIN_IMAGES and cautious > level)


def _estimate(row: Any, style: str) -> str:
    value, low, high = (f"{number:z{style}}" for number in (row.value, row.low, row.high))
    return value if low == high or pd.isna(row.low) else f"{value} ({low} to {high})"


def _listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _layers(layers: Sequence[int]) -> str:
    """Such as "layers 0 to 3 and 7"."""
    parts = []
    for _, pairs in groupby(enumerate(layers), lambda pair: pair[1] - pair[0]):
        run = [str(layer) for _, layer in pairs]
        parts += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else run
    return f"layer{'s' * (len(layers) > 1)} {_listed(parts)}"


def _peaks(table: pd.DataFrame, metric: str) -> dict[str, Any]:
    found = {name: peak(table, metric, name) for name in _PHRASES}
    return {name: row for name, row in found.items() if row is not None}


def _reliable_layers(table: pd.DataFrame, condition: str) -> set[int]:
    reliability = rows_of(table, "ssdc_reliability", condition)
    return set(reliability.loc[reliability["value"] >= MIN_RELIABILITY, "layer"])


def _accuracy(table: pd.DataFrame) -> Iterator[str]:
    if rows := _peaks(table, "accuracy"):
        parts = [f"{_estimate(row, '.1%')} {_PHRASES[name]}" for name, row in rows.items()]
        yield f"Top-1 accuracy is {_listed(parts)}. Chance is {rows['intact'].chance:.1%}."


def _geometry(table: pd.DataFrame) -> Iterator[str]:
    rows = _peaks(table, "ssdc")
    if not rows:
        yield "SSDC is undefined: the patches' cosines, or their distances, are all equal."
        return
    parts = [
        f"{_estimate(row, '.2f')} in layer {row.layer} {_PHRASES[name]}"
        for name, row in rows.items()
    ]
    yield f"SSDC, which is high when nearby patches are alike, peaks at {_listed(parts)}."
    reliable = _reliable_layers(table, "permuted")
    permuted = rows_of(table, "ssdc", "permuted").itertuples()
    layers: list[Any] = [row.layer for row in permuted if row.layer in reliable and _clears(row, 0)]
    if layers:
        yield (
            f"Nearby slots stay alike under permutation in {_layers(layers)}, so there the model "
            "supplies spatial structure that does not come from the image."
        )
    elif table["n_images"].max() < _MIN_IMAGES:
        yield "There are too few images to say whether nearby slots stay alike when permuted."
    else:
        yield "No layer shows reliably that nearby slots stay alike under permutation."


def _reliability(table: pd.DataFrame) -> Iterator[str]:
    parts = []
    for name, phrase in _PHRASES.items():
        reliable = _reliable_layers(table, name)
        if weak := [i for i in rows_of(table, "ssdc", name)["layer"] if i not in reliable]:
            parts.append(f"in {_layers(weak)} {phrase}")
    if parts:
        yield (
            f"The reliability of SSDC is under {MIN_RELIABILITY}, or unknown, {'; '.join(parts)}. "
            "There noise from content pulls SSDC toward zero: either the tokens hold little "
            "position, or it takes more images to see it."
        )


def _probes(table: pd.DataFrame) -> Iterator[str]:
    best = peak(table, "probe_accuracy", "permuted")
    if best is None:
        return
    yield (
        f"With patches permuted, a linear probe does best in layer {best.layer}, where it names "
        f"the slot of {_estimate(best, '.1%')} of held-out tokens. Chance is {best.chance:.1%}, "
        f"and a probe of shuffled labels gets {best.control:.1%}."
    )
    rows: list[Any] = list(rows_of(table, "probe_accuracy", "permuted").itertuples())
    if best.n_images < _MIN_IMAGES:
        yield f"It was scored on too few images ({best.n_images}) to tell that from chance."
    elif pd.isna(best.low):
        yield "It was scored on images that all belong together, so it has no interval."
    elif layers := [row.layer for row in rows if _clears(row, max(row.chance, row.control))]:
        yield f"It is clearly above both in {_layers(layers)}."
    else:
        yield "It is clearly above both in no layer."


def _variance(result: Result) -> Iterator[str]:
    peaks = _peaks(result.table, "pos_variance")
    if rows := {name: row for name, row in peaks.items() if pd.notna(row.chance)}:
        parts = [
            f"{row.value:.1%} in layer {row.layer} {_PHRASES[name]} (chance {row.chance:.1%})"
            for name, row in rows.items()
        ]
        yield f"The share of the stream's variance that is positional peaks at {_listed(parts)}."
    if "intact" in rows:
        layer = int(rows["intact"].layer)
        power = np.square(result.array("pos_component", "intact", layer), dtype=float).sum(-1)
        n_slots = 1 + int((np.sort(power.ravel())[::-1].cumsum() < 0.75 * power.sum()).sum())
        if power.any() and n_slots <= _FEW_SLOTS * power.size:
            yield (
                f"In layer {layer} intact, three quarters of it lies in {n_slots} of the "
                f"{power.size} slots: it marks those few, more than it maps the grid."
            )


def _heads(table: pd.DataFrame) -> Iterator[str]:
    scores = rows_of(table, "positional_score", "permuted")
    if scores.empty:
        return
    ranked: list[Any] = list(scores.sort_values("value", ascending=False).itertuples())
    if clear := [row for row in ranked if _clears(row, _MIN_POSITIONAL_SCORE)]:
        parts = [f"head {row.head} of layer {row.layer} ({row.value:.2f})" for row in clear[:3]]
        yield (
            f"The positional score is clearly above {_MIN_POSITIONAL_SCORE} in {len(clear)} of "
            f"{len(ranked)} heads, led by {_listed(parts)}."
        )
    elif ranked[0].n_images < _MIN_IMAGES:
        yield (
            f"Head {ranked[0].head} of layer {ranked[0].layer} has the highest positional score "
            f"({ranked[0].value:z.2f}), on too few images to be sure of it."
        )
    else:
        yield (
            f"No head's positional score is clearly above {_MIN_POSITIONAL_SCORE}. "
            f"The highest is {_estimate(ranked[0], '.2f')}."
        )
    yield "A score near 1 means that a head reads the same slots whatever they hold."
