"""The table that `train` returns."""

import pandas as pd

_COLUMNS = [
    "epoch",
    "loss",
    "train_accuracy",
    "eval_accuracy",
    "lr",
    "seconds",
    "images_per_second",
]


def history_table(rows: list[list[float]]) -> pd.DataFrame:
    """The history of a run, from a row of numbers for each epoch."""
    return pd.DataFrame(rows, columns=_COLUMNS).astype({"epoch": int})
