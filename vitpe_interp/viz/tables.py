"""Finding the rows of a table that one figure draws, and naming them for a reader."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from vitpe_interp.errors import require_choice

DEPTH = "relative_depth"  # the column that `table_of` adds for several models

_LABELS = {
    "ssdc": "SSDC",
    "ssdc_reliability": "SSDC reliability",
    "ssdc_corrected": "SSDC, corrected",
    "probe_r2": "Probe R²",
    "probe_distance": "Probe error (cells)",
    "accuracy": "Top-1 accuracy",
    "cka": "CKA",
    "attention_distance": "Attention distance (patches)",
    "attention_entropy": "Attention entropy (nats)",
    "loss": "Loss (nats)",
    "pos_variance": "Positional share of variance",
    "ctx_variance": "Context share of variance",
    "rest_variance": "Remaining share of variance",
    "pos_variance_no_outliers": "Positional share without outliers",
    "effective_rank_no_outliers": "Effective rank without outliers",
    "entropy_rank_no_outliers": "Entropy rank without outliers",
    "feature_change_standardised": "Feature change, standardised",
    "qk_positional": "Positional share of the scores",
    "pos_rank": "Rank of positional component",
}


def metric_label(metric: str) -> str:
    """What an axis calls a value of the `metric` column."""
    return _LABELS.get(metric, metric[:1].upper() + metric[1:].replace("_", " "))


def table_of(source: Any) -> pd.DataFrame:
    """`source` if it is a table, or a result's, which gains `DEPTH` if it has several models."""
    table = source if isinstance(source, pd.DataFrame) else getattr(source, "table", None)
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"Expected a Result or its table, got {type(source).__name__}.")
    if not compares_models(source):
        return table
    return table.assign(**{DEPTH: relative_depth(table, source.about)})


def relative_depth(table: pd.DataFrame, about: Mapping[str, Any]) -> "pd.Series[float]":
    """The share of its model's blocks that lies before each row's site, or has begun by it."""
    n_layers = table["model"].map({name: own["n_layers"] for name, own in about["models"].items()})
    inside = ~table["site"].str.endswith("resid_pre", na=False)
    return ((table["layer"] + inside) / n_layers).astype(float)


def compares_models(source: Any) -> bool:
    """Whether `source` is a result of several models."""
    return not isinstance(source, pd.DataFrame) and bool(getattr(source, "models", None))


def name_of(column: str, cell: Any) -> str:
    """What a legend calls a value: text is itself, and others are `head 3` or `no variant`."""
    if isinstance(cell, str):
        return cell
    return f"no {column}" if pd.isna(cell) else f"{column} {cell}"


def names_in(table: pd.DataFrame, column: str) -> list[str]:
    """The names of a column's values, in order of appearance."""
    require_choice("column", column, table.columns)
    return list(dict.fromkeys(name_of(column, cell) for cell in table[column].unique()))


def select(table: pd.DataFrame, metric: str, **wanted: object) -> pd.DataFrame:
    """The rows of a metric with one value in each of the `wanted` columns.

    None stands for the only value that there is, or else for the rows that leave it empty.
    """
    require_choice("metric", metric, table["metric"].unique())
    rows = table[table["metric"] == metric]
    for column, value in wanted.items():
        cells = rows[column] if column in rows else pd.Series(None, index=rows.index, dtype=object)
        present = list(cells.dropna().unique())
        if value is not None:
            require_choice(f"{column} of {metric!r}", value, present)
            rows = rows[cells == value]
        elif cells.isna().any():
            rows = rows[cells.isna()]
        elif len(present) > 1:
            raise ValueError(f"Say which {column} of {metric!r}: {', '.join(map(str, present))}.")
    return rows


def require_one_row_each(rows: pd.DataFrame, keys: Sequence[str]) -> None:
    """Raise if rows would be drawn on top of each other."""
    if rows.duplicated(list(keys)).any():
        numbers = ("value", "low", "high", "chance", "control", "n_images", DEPTH)
        others = [column for column in rows if column not in (*keys, *numbers)]
        varying = [str(column) for column in others if rows[column].nunique(dropna=False) > 1]
        raise ValueError(
            f"The table has several rows for one {' and '.join(keys)}"
            + (f"; they differ in {', '.join(varying)}" if varying else "")
            + ". Filter or average it first."
        )


def has(rows: pd.DataFrame, column: str) -> bool:
    """Whether any row has a value in a column, which a table of one's own may lack."""
    return column in rows and bool(rows[column].notna().any())
