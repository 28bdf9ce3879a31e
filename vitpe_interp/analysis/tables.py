"""The columns of a result's tables, and the keys of its arrays."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vitpe_interp.metrics.activation import N_GROUPS

KEYS = ("model", "condition", "metric", "variant", "site", "layer", "head")
GROUPS = [f"without group {group}" for group in range(N_GROUPS)]
COLUMNS = {
    **dict.fromkeys(("condition", "metric", "variant", "site"), "str"),
    **dict.fromkeys(("layer", "head"), "Int64"),
    **dict.fromkeys(("value", "low", "high", "chance", "control"), "float64"),
    "n_images": "int64",
}


class ArrayKey(NamedTuple):
    """What an array is and where it was measured, in the table's terms."""

    condition: str
    name: str
    variant: str | None
    site: str | None
    layer: int | None
    model: str | None = None


def tidy_table(rows: Iterable[Any], several_models: bool = False) -> pd.DataFrame:
    columns = {"model": "str"} | COLUMNS if several_models else COLUMNS
    table = pd.DataFrame(list(rows), columns=list(columns), dtype=object)
    return table.astype(columns).where(table.notna())


def beside_keys(table: pd.DataFrame, replicates: Any) -> pd.DataFrame:
    """The `replicates` of the rows of `table`, each beside its row's keys."""
    numbers = pd.DataFrame(np.reshape(replicates, (len(table), len(GROUPS))), columns=GROUPS)
    return table[keys_of(table)].join(numbers)


def keys_of(table: pd.DataFrame) -> list[str]:
    """The columns that tell one row from another."""
    return [column for column in KEYS if column in table]
