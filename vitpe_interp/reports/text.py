"""The sentences and short table of a report on one model. They say only what the numbers show."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from vitpe_interp.analysis.result import Result
from vitpe_interp.metrics.regional import NO_OUTLIERS
from vitpe_interp.metrics.ssdc import MIN_RELIABILITY
from vitpe_interp.reports.wording import (
    MIN_IMAGES,
    MIN_POSITIONAL_SCORE,
    clears,
    gap_with_interval,
    grouping_caution,
    listed,
    with_interval,
)
from vitpe_interp.viz.page import cell_text
from vitpe_interp.viz.tables import metric_label

_FEW_SLOTS = 0.05  # of the grid
_OUTLIERS_MATTER = 2  # the factor by which they must change a value to be mentioned
_MIN_SHARE = 0.1  # of the variance, likewise
_NO_SHARE = 1e-3  # of the variance of a head's scores

# The value without outliers leads, since a few tokens can make up nearly all of the plain one.
VARIANCES = ("pos_variance" + NO_OUTLIERS, "pos_variance")
RANKS = ("effective_rank" + NO_OUTLIERS, "effective_rank")

_PHRASES = {"intact": "intact", "permuted": "with patches permuted", "no PE": "with the PE removed"}


def rows_of(table: pd.DataFrame, metric: str, condition: str) -> pd.DataFrame:
    """The rows of a metric under a condition that have a value."""
    chosen = (table["metric"] == metric) & (table["condition"] == condition)
    return table[chosen & table["value"].notna()]


def peak(table: pd.DataFrame, metric: str, condition: str) -> Any:
    """The row with the highest value, the earliest of equals, or None if there is no value."""
    rows = rows_of(table, metric, condition)
    return None if rows.empty else rows.iloc[int(rows["value"].argmax())]


def clear_heads(table: pd.DataFrame, level: float = MIN_POSITIONAL_SCORE) -> list[Any]:
    """The rows of the heads whose positional score is clearly above `level`, the highest first."""
    ranked = rows_of(table, "positional_score", "permuted").sort_values("value", ascending=False)
    return [row for row in ranked.itertuples() if clears(row, level)]


def findings(result: Result) -> list[str]:
    """A few statements about the result of a report."""
    table = result.table
    topics = [_accuracy(result), _geometry(result), _reliability(table), _probes(table)]
    topics += [_variance(result), _rank(table), _heads(table), _scores(table)]
    topics += [iter(grouping_caution(result))]
    return [text for sentences in topics if (text := " ".join(sentences))]


def headline_table(table: pd.DataFrame) -> pd.DataFrame:
    """A column of text for each condition: each metric at the layer where it is most extreme."""
    highest = ["accuracy", "ssdc", "probe_r2", "probe_accuracy", *VARIANCES]
    lines = []
    for metric in (*highest, *RANKS):
        word, choose = ("highest", peak) if metric in highest else ("lowest", _trough)
        chosen = {name: choose(table, metric, name) for name in table["condition"].unique()}
        if found := [row for row in chosen.values() if row is not None]:
            label = metric_label(metric) + ("" if pd.isna(found[0].layer) else f", {word}")
            cells = {name: _cell(row) for name, row in chosen.items()}
            levels = {cell_text(row.chance) for row in found}
            chance = levels.pop() if len(levels) == 1 else f"up to {max(levels)}"
            lines.append({"": label, **cells, "chance": chance})
    return pd.DataFrame(lines)


def _trough(table: pd.DataFrame, metric: str, condition: str) -> Any:
    rows = rows_of(table, metric, condition)
    return None if rows.empty else rows.iloc[int(rows["value"].argmin())]


def _cell(row: Any) -> str:
    if row is None:
        return cell_text(None)
    return cell_text(row.value) + ("" if pd.isna(row.layer) else f" (layer {row.layer})")


def _layers(layers: Sequence[int]) -> str:
    """Such as "layers 0 to 3 and 7"."""
    parts = []
    for _, pairs in groupby(enumerate(layers), lambda pair: pair[1] - pair[0]):
        run = [str(layer) for _, layer in pairs]
        parts += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else run
    return f"layer{'s' * (len(layers) > 1)} {listed(parts)}"


def _peaks(table: pd.DataFrame, metric: str) -> dict[str, Any]:
    found = {name: peak(table, metric, name) for name in _PHRASES}
    return {name: row for name, row in found.items() if row is not None}


def _reliable_layers(table: pd.DataFrame, condition: str) -> set[int]:
    reliability = rows_of(table, "ssdc_reliability", condition)
    return set(reliability.loc[reliability["value"] >= MIN_RELIABILITY, "layer"])


def _changes(result: Result, intact: Any, style: str) -> list[str]:
    """The paired difference from a row of the intact run, under each other condition."""
    others = [name for name in result.table["condition"].unique() if name != "intact"]
    parts = []
    for name in others if result.replicates is not None else ():
        for row in result.compare(name, "intact").dropna(subset="value").itertuples():
            if row.metric == intact.metric and (pd.isna(row.layer) or row.layer == intact.layer):
                parts.append(f"{gap_with_interval(row, style, '+')} {_PHRASES[name]}")
    return parts


def _accuracy(result: Result) -> Iterator[str]:
    if rows := _peaks(result.table, "accuracy"):
        parts = [f"{with_interval(row, '.1%')} {_PHRASES[name]}" for name, row in rows.items()]
        yield f"Top-1 accuracy is {listed(parts)}. Chance is {rows['intact'].chance:.1%}."
        if changes := _changes(result, rows["intact"], ".1%"):
            yield f"On the same images, it changes by {listed(changes)}."


def _geometry(result: Result) -> Iterator[str]:
    table = result.table
    rows = _peaks(table, "ssdc")
    if not rows:
        yield "SSDC is undefined: the patches' cosines, or their distances, are all equal."
        return
    parts = [
        f"{with_interval(row, '.2f')} in layer {row.layer} {_PHRASES[name]}"
        for name, row in rows.items()
    ]
    yield (
        "SSDC, the spatial similarity distance correlation, is high when nearby patches are alike. "
        f"It peaks at {listed(parts)}."
    )
    if "intact" in rows and (changes := _changes(result, rows["intact"], ".2f")):
        layer = rows["intact"].layer
        yield f"In layer {layer}, on the same images, it changes by {listed(changes)}."
    reliable = _reliable_layers(table, "permuted")
    permuted = rows_of(table, "ssdc", "permuted").itertuples()
    layers: list[Any] = [row.layer for row in permuted if row.layer in reliable and clears(row, 0)]
    if layers:
        yield (
            f"Nearby slots stay alike under permutation in {_layers(layers)}, so there the model "
            "supplies spatial structure that does not come from the image."
        )
    elif table["n_images"].max() < MIN_IMAGES:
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
        f"the slot of {with_interval(best, '.1%')} of held-out tokens. "
        f"Chance is {best.chance:.1%}, and a probe of shuffled labels gets {best.control:.1%}."
    )
    rows: list[Any] = list(rows_of(table, "probe_accuracy", "permuted").itertuples())
    if best.n_images < MIN_IMAGES:
        yield f"It was scored on too few images ({best.n_images}) to tell that from chance."
    elif pd.isna(best.low):
        yield "It was scored on images that all belong together, so it has no interval."
    elif layers := [row.layer for row in rows if clears(row, max(row.chance, row.control))]:
        yield f"It is clearly above both in {_layers(layers)}."
    else:
        yield "It is clearly above both in no layer."


def _intact_by_layer(table: pd.DataFrame, metric: str) -> Any:
    return rows_of(table, metric, "intact").set_index("layer")["value"]


def _variance(result: Result) -> Iterator[str]:
    peaks = _peaks(result.table, VARIANCES[0])
    if rows := {name: row for name, row in peaks.items() if pd.notna(row.chance)}:
        parts = [
            f"{row.value:.1%} in layer {row.layer} {_PHRASES[name]} (chance {row.chance:.1%})"
            for name, row in rows.items()
        ]
        yield (
            "Without outlier tokens, the share of the stream's variance that is positional peaks "
            f"at {listed(parts)}."
        )
    if "intact" in rows:
        typical, plain = (_intact_by_layer(result.table, metric) for metric in VARIANCES)
        layer = int(plain.idxmax())
        inflated = plain.sub(typical)[plain.gt(_OUTLIERS_MATTER * typical.reindex(plain.index))]
        if inflated.max() > _MIN_SHARE:
            layer = int(inflated.idxmax())
            yield (
                f"Outliers take it from {typical[layer]:.1%} to {plain[layer]:.1%} in layer "
                f"{layer} intact."
            )
        power = np.square(result.array("pos_component", "intact", layer), dtype=float).sum(-1)
        n_slots = 1 + int((np.sort(power.ravel())[::-1].cumsum() < 0.75 * power.sum()).sum())
        if power.any() and n_slots <= _FEW_SLOTS * power.size:
            yield (
                f"With all tokens counted, three quarters of it in layer {layer} intact lies in "
                f"{n_slots} of the {power.size} slots: it marks those few, more than it maps "
                "the grid."
            )


def _rank(table: pd.DataFrame) -> Iterator[str]:
    if (lowest := _trough(table, RANKS[0], "intact")) is None:
        return
    typical, plain = (_intact_by_layer(table, metric) for metric in RANKS)
    yield (
        "Without outlier tokens, the effective rank of an image's patches, intact, is "
        f"{typical.max():.1f} at its highest (layer {typical.idxmax()}) and {lowest.value:.1f} at "
        f"its lowest (layer {lowest.layer})."
    )
    if (factors := typical / plain).max() > _OUTLIERS_MATTER:
        layer = int(factors.idxmax())
        yield f"Outliers take it from {typical[layer]:.1f} to {plain[layer]:.1f} in layer {layer}."


def _heads(table: pd.DataFrame) -> Iterator[str]:
    scores = rows_of(table, "positional_score", "permuted")
    if scores.empty:
        return
    ranked: list[Any] = list(scores.sort_values("value", ascending=False).itertuples())
    if clear := clear_heads(table):
        parts = [f"head {row.head} of layer {row.layer} ({row.value:.2f})" for row in clear[:3]]
        yield (
            f"The positional score is clearly above {MIN_POSITIONAL_SCORE} in {len(clear)} of "
            f"{len(ranked)} heads, led by {listed(parts)}."
        )
    elif ranked[0].n_images < MIN_IMAGES:
        yield (
            f"Head {ranked[0].head} of layer {ranked[0].layer} has the highest positional score "
            f"({ranked[0].value:z.2f}), on too few images to be sure of it."
        )
    else:
        yield (
            f"No head's positional score is clearly above {MIN_POSITIONAL_SCORE}. "
            f"The highest is {with_interval(ranked[0], '.2f')}."
        )
    yield "A score near 1 means that a head reads the same slots whatever they hold."


def _scores(table: pd.DataFrame) -> Iterator[str]:
    rows = rows_of(table, "qk_positional", "intact")
    if rows.empty:
        return
    if rows["value"].abs().max() < _NO_SHARE:
        yield "Position accounts for under 0.1% of the variance of every head's attention scores."
        return
    best: Any = next(rows.nlargest(1, "value").itertuples())
    yield (
        f"Position accounts for {rows['value'].mean():z.0%} of the variance of the mean head's "
        f"attention scores, and for {with_interval(best, '.0%')} in head {best.head} of layer "
        f"{best.layer}, where it is highest."
    )
    if n_mostly := sum(clears(row, 0.5) for row in rows.itertuples()):
        yield f"It is clearly over half in {n_mostly} of {len(rows)} heads."
