"""Paired differences between two conditions or two models of a result."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from vitpe_interp.analysis.tables import GROUPS, keys_of
from vitpe_interp.errors import require_choice
from vitpe_interp.metrics.intervals import from_replicates
from vitpe_interp.viz.tables import relative_depth

if TYPE_CHECKING:
    from vitpe_interp.analysis.result import Result


def compare(result: "Result", first: str, second: str, by: str | None) -> pd.DataFrame:
    """`Result.compare`."""
    if result.replicates is None:
        raise ValueError("This result was stored without what pairs its rows. Measure it again.")
    table, keys = result.table, keys_of(result.table)
    by = _column_of(table, first, second, by)
    rows = table.merge(result.replicates, on=keys, validate="one_to_one")
    keys.remove(by)
    if by == "model":
        rows = rows[rows["head"].isna()]  # head 3 of one model is nothing to head 3 of another
        rows = rows.assign(depth=relative_depth(rows, result.about))
        keys = ["depth" if key == "layer" else key for key in keys]
    one, other = (rows[rows[by] == name] for name in (first, second))
    pairs = one.merge(other, on=keys, suffixes=("", " of the second"))
    if pairs.empty:
        raise ValueError(f"{first!r} and {second!r} have no row in common.")

    def difference(columns: list[str]) -> np.ndarray:
        others = [f"{column} of the second" for column in columns]
        return np.asarray(pairs[columns].to_numpy(float) - pairs[others].to_numpy(float))

    value, low, high, _ = from_replicates(difference(["value"])[:, 0], difference(GROUPS))
    shown = [key for key in keys_of(table) if key != by]
    return pairs[shown].assign(value=value, low=low, high=high, n_images=pairs["n_images"])


def _column_of(table: pd.DataFrame, first: str, second: str, by: str | None) -> str:
    names = {column: set(table[column]) for column in ("condition", "model") if column in table}
    if by is None:
        holding = [column for column, present in names.items() if first in present]
        if len(holding) > 1 and all(second in present for present in names.values()):
            raise ValueError("These names are both models and conditions. Say which with by=.")
        if not holding:
            require_choice("condition or model", first, sorted(set().union(*names.values())))
        by = max(holding, key=lambda column: second in names[column])
    require_choice("value of by", by, names)
    for name in (first, second):
        require_choice(by, name, sorted(names[by]))
    return by
