"""What `vitpe-interp debias` says: one sentence that judges the fix, and a table."""

from typing import Any

import pandas as pd

from vitpe_interp.analysis.result import Result
from vitpe_interp.analysis.tables import GROUPS
from vitpe_interp.interventions.debias import Debias
from vitpe_interp.reports.wording import gap_with_interval

_MIN_CHANGE = 0.01  # a share that moves by less has not moved enough to matter
_MIN_BIAS = 0.02  # likewise for the same-place excess
_MIN_AGREEMENT = 0.75  # of nearest photos. Below it, the fix has changed what the features mean.
_MIN_CHAINS = 5  # of paired photos, which takes ten distinct ones

_LEAKS = "Position leaks into these features"
_IN_WORDS = {
    "flip_match": "a patch finds its own content in a mirrored photo",
    "shift_match": "a patch finds its own content in a shifted crop",
    "accuracy": "the model names the right class",
}
_ROWS = {
    "shift_match": ("Shift: finds its own content", ".1%"),
    "flip_match": ("Flip: finds its own content", ".1%"),
    "same_place_excess": ("Same place: excess over chance", ".1%"),
    "probe_r2": ("Position probe, R²", ".2f"),
    "variance_kept": ("Variance kept", ".1%"),
    "neighbour_agreement": ("Nearest photos kept", ".1%"),
    "accuracy": ("Top-1 accuracy", ".1%"),
}


def verdict(result: Result, fix: Debias) -> str:
    """Whether there is a bias, and whether to use the fix."""
    raw, fixed = (_rows(result, name) for name in ("raw", "fixed"))
    change = result.compare("fixed", "raw").set_index("metric")
    tests = change.loc[change.index.intersection(list(_IN_WORDS))].sort_values("value")
    before, after = (rows["same_place_excess"] for rows in (raw, fixed))
    # On a few photos nothing is clear, which must not pass for no bias or no harm.
    by_value_alone = bool(cautions(result))
    losses = tests[(tests["value"] < -_MIN_CHANGE) & ((tests["high"] < 0) | by_value_alone)]
    gains = tests[(tests["value"] > _MIN_CHANGE) & ((tests["low"] > 0) | by_value_alone)]
    is_biased = before.value > _MIN_BIAS and (before.low > 0 or by_value_alone)

    def moved(metric: str, way: str) -> str:
        now, then = fixed[metric].value, raw[metric].value
        return f"{_IN_WORDS[metric]} {now:.0%} of the time, {way} from {then:.0%}"

    if is_biased and by_value_alone and not fix.rank:
        return "No direction of position was found, but these are too few photos to rule one out."
    if not is_biased and gains.empty:
        return (
            "These features show no positional bias to speak of, so leave them as they are: "
            f"{_staying(before.value)}."
        )
    if len(losses):
        return f"The fix would hurt, so do not use it: with it, {moved(losses.index[0], 'down')}."
    if (agreement := fixed["neighbour_agreement"].value) < _MIN_AGREEMENT:
        return (
            "The fix would hurt, so do not use it: it removes content too, and only "
            f"{agreement:.0%} of each photo's nearest photos stay the same."
        )
    helps = f"{_LEAKS}, and removing {fix.rank} of their {fix.width} directions helps"
    if len(gains):
        return f"{helps}: {moved(gains.index[-1], 'up')}."
    if after.value < before.value / 2:
        return f"{helps}: {_staying(after.value)}, down from {before.value:.1%}."
    return f"{_LEAKS}, and the fix does not remove it: even with it, {_staying(after.value)}."


def cautions(result: Result) -> list[str]:
    """A sentence if the verdict rests on few photos."""
    assert result.replicates is not None
    by_chain = result.replicates.query("metric == 'same_place_excess'")[GROUPS].iloc[0]
    if by_chain.count() >= _MIN_CHAINS:
        return []
    return [
        "This is a rough guide, since it was tested on only a few distinct photos. Pass about 200 "
        "of your own with --images, for a better fix and surer numbers."
    ]


def summary_table(result: Result) -> pd.DataFrame:
    """A row for each test, and a column for each condition. The last is what the fix changes."""
    by_condition = {name.capitalize(): _rows(result, name) for name in result.about["conditions"]}
    change = {row.metric: row for row in result.compare("fixed", "raw").itertuples()}
    return pd.DataFrame(
        {"": title}
        | {name: format(rows[metric].value, "z" + style) for name, rows in by_condition.items()}
        | {"Fixed less raw": gap_with_interval(change[metric], style, "+")}
        for metric, (title, style) in _ROWS.items()
        if metric in change and pd.notna(change[metric].value)
    )


def _rows(result: Result, condition: str) -> dict[Any, Any]:
    own = result.table[result.table["condition"] == condition]
    return {row.metric: row for row in own.itertuples()}


def _staying(excess: float) -> str:
    return f"beyond chance, {excess:z.1%} of patches match their own place in an unrelated photo"
