"""Label tables: reading one, and finding its files and its labels."""

import re
import unicodedata
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from vitpe_interp.data.parquet import LABEL_COLUMNS

# In order of preference.
FILE_COLUMNS = (
    *("file_name", "path", "file_path", "filepath", "image_path", "filename", "file"),
    *("image", "img", "image_name", "image_id", "id"),
)
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE]\+\d+)?")  # 007 is a name.
_NO_NUMBER = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None")


def read_table(path: Path) -> pd.DataFrame:
    """The rows of a CSV, JSON Lines or Parquet file that are not blank."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no label table {path}.")
    readers: dict[str, Any] = {
        ".csv": _read_csv,
        ".tsv": _read_csv,
        ".jsonl": partial(pd.read_json, lines=True, dtype=False, encoding="utf-8-sig"),
        ".parquet": pd.read_parquet,
    }
    if path.suffix.lower() not in readers:
        raise ValueError(f"Cannot read {path} as a label table. Save it as {', '.join(readers)}.")
    try:
        table: pd.DataFrame = readers[path.suffix.lower()](path)
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except Exception as error:  # Each reader has error types of its own.
        raise ValueError(
            f"Cannot read {path}: {str(error).strip().rstrip('.')}. A CSV starts with the names of "
            "its columns and has one row an image. JSON Lines has one object a line."
        ) from error
    return table.dropna(how="all")


def _read_csv(path: Path) -> pd.DataFrame:
    # As text, so that the file 007 and the class "None" stay what they are. With the header as a
    # row, so that pandas refuses a row that is too long, and does not shift its columns.
    cells = pd.read_csv(
        path,
        sep=None,
        engine="python",
        header=None,
        dtype=str,
        skipinitialspace=True,
        keep_default_na=False,
        encoding="utf-8-sig",
    ).map(str.strip, na_action="ignore")
    rows = cells.iloc[1:].set_axis(cells.iloc[0].tolist(), axis="columns")
    return rows.mask(rows == "")


def find_column(table: pd.DataFrame, names: tuple[str, ...], title: str) -> "pd.Series[Any] | None":
    """The column with the first of `names` that `table` has, whatever its case."""
    headers = [str(header).strip().lower().replace(" ", "_") for header in table.columns]
    for name in names:
        if headers.count(name) > 1:
            raise ValueError(f"{title} has more than one column named {name}. Rename the others.")
        if name in headers:
            return table.iloc[:, headers.index(name)]
    return None


def files_of(table: pd.DataFrame, title: str) -> "pd.Series[Any]":
    """The column that says which image a row is about."""
    files = find_column(table, FILE_COLUMNS, title)
    if files is None:
        raise missing_column(table, "file_name", title)
    if files.isna().any():
        row = table[files.isna().to_numpy()].iloc[0].dropna().to_dict()
        raise ValueError(f"A row of {title} names no file: {row}. Fill it in, or remove the row.")
    return files


def labels_of(table: pd.DataFrame, title: str) -> "pd.Series[Any] | None":
    """The column of labels, if there is one."""
    return find_column(table, (*LABEL_COLUMNS, "class", "class_name", "category", "target"), title)


def missing_column(table: pd.DataFrame, name: str, title: str) -> ValueError:
    return ValueError(
        f"{title} needs a column named {name}, and its header has: "
        f"{', '.join(map(repr, table.columns))}. Rename a column, or put the header first."
    )


def parse_labels(labels: "pd.Series[Any]") -> "pd.Series[Any]":
    """Labels from a file: numbers if all of them spell one or are missing, or else as they are."""
    labels = labels.astype(object).map(_tidy)
    given = labels[labels.notna() & ~labels.isin(_NO_NUMBER)]
    if len(given) and all(isinstance(cell, str) and _NUMBER.fullmatch(cell) for cell in given):
        return pd.to_numeric(labels, errors="coerce")
    return labels


def _tidy(cell: Any) -> Any:
    """Names that look the same are one class, and a blank is no label."""
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell.strip()) or None
    return cell


def paths_of(table: pd.DataFrame, path: Path) -> list[Path]:
    """The files that the table in `path` lists, from its own folder."""
    return [path.parent / str(name).replace("\\", "/") for name in files_of(table, str(path))]
