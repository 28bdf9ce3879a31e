"""Pairing the labels that a user gives with images: by file, by index, or in the user's order."""

import os
import posixpath
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from vitpe_interp.data import tables
from vitpe_interp.data.images import plain_label

_KEY_BY_FILE = "Give labels= a table (--labels), a dict or a Series that names each file"


def pair(labels: Any, files: Sequence[str], source: Any, ordered: bool) -> Any:
    """One label for each of `files`, the images of `source`.

    `ordered` says whether the user chose the order of the images, as in a list but not a folder.
    """
    if isinstance(labels, str | os.PathLike):
        return _from_file(Path(labels).expanduser().absolute(), files)
    if isinstance(labels, pd.DataFrame):
        labels = _as_series(labels, "The table of labels")
    if isinstance(labels, Mapping):
        if not all(isinstance(key, str | os.PathLike) for key in labels):
            raise ValueError("The keys of a dict of labels are the images' files.")
        return by_file(labels.items(), files, "The dict of labels")
    if isinstance(labels, pd.Series):
        index = source.index if isinstance(source, pd.Series | pd.DataFrame) else None
        if index is not None and (aligned := _aligned(labels, index)) is not None:
            return aligned
        if _has_keys(labels.index):
            return by_file(labels.items(), files, "The index of the labels")
        if ordered and (index is not None or _is_shuffled_range(labels.index)):
            raise ValueError(
                "The index of the labels does not follow the images, so they could be paired by "
                f"index or by position. {_KEY_BY_FILE}. If they are in the order of the images, "
                "pass labels.tolist()."
            )
    if isinstance(labels, set | frozenset) or not isinstance(labels, Iterable):
        raise ValueError(f"labels needs one label an image, in order. Got {type(labels).__name__}.")
    if not ordered:
        raise ValueError(
            f"A folder has no order that a list of labels could follow. {_KEY_BY_FILE}. Or open "
            "the folder first, and pass those images with labels in the order of their .names."
        )
    return labels


def by_file(
    rows: Iterable[tuple[Any, Any]], files: Sequence[str], title: str, base: Path | None = None
) -> list[Any]:
    """The label of each of `files`, from (key, label) rows, some of which may go unused.

    A key is the end of a file's path, with or without its extension. The longest key wins.
    """
    labels: dict[str, Any] = {}
    for written, given in rows:
        key = normal_path(written)
        if key.startswith("../"):
            key = normal_path((base or Path.cwd()) / key)
        label = plain_label(given)
        if labels.setdefault(key, label) != label:
            raise ValueError(
                f"{title} gives {written} two labels, {labels[key]!r} and {label!r}. Keep one."
            )
    keys = [next((end for end in endings(file) if end in labels), None) for file in files]
    if missing := [file for file, key in zip(files, keys, strict=True) if key is None]:
        example = f" It names files such as {next(iter(labels))!r}." if labels else ""
        raise ValueError(
            f"{title} has no entry for {len(missing):,} of the {len(files):,} images, such as "
            f"{missing[0]}.{example} Name each image by its path, or the end of it. To take only "
            "the files that a table lists, pass the table in place of the images. Labels in the "
            "order of a list or an array of images can be passed as a list."
        )
    owners: dict[str | None, str] = {}
    for file, found in zip(files, keys, strict=True):
        if owners.setdefault(found, file) != file:
            raise ValueError(
                f"{title} names {found}, which may be {owners[found]} or {file}. "
                "Write more of each path."
            )
    return [labels[key] for key in keys if key is not None]


def _from_file(path: Path, files: Sequence[str]) -> list[Any]:
    table = tables.read_table(path)
    if not _has_keys(table.index):
        tables.files_of(table, str(path))  # The rows of a file are never paired by their order.
    labels = tables.parse_labels(_as_series(table, str(path)))
    return by_file(labels.items(), files, str(path), path.parent)


def _as_series(table: pd.DataFrame, title: str) -> "pd.Series[Any]":
    """The labels of `table`, with its column of files, if it has one, as their index."""
    if tables.find_column(table, tables.FILE_COLUMNS, title) is not None:
        files = tables.files_of(table, title)
        table = table.drop(columns=[files.name]).set_index(files)
    labels = tables.labels_of(table, title)
    if labels is None and table.shape[1] != 1:
        raise tables.missing_column(table, "label", title)
    return table.iloc[:, 0] if labels is None else labels


def _aligned(labels: "pd.Series[Any]", index: "pd.Index[Any]") -> "pd.Series[Any] | None":
    """`labels` in the order of the images' own `index`, if the two share one."""
    if labels.index.equals(index):
        return labels
    # pandas numbers the rows afresh at many steps, so 0, 1, 2, ... does not identify them.
    fresh = pd.RangeIndex(len(index))
    if index.equals(fresh) or labels.index.equals(fresh):
        return None
    return labels.loc[index] if labels.index.is_unique and index.isin(labels.index).all() else None


def _has_keys(index: "pd.Index[Any]") -> bool:
    """Whether `index` identifies images, and does not just number rows."""
    return index.name is not None or index.dtype.kind not in "iu"


def _is_shuffled_range(index: "pd.Index[Any]") -> bool:
    in_order = pd.RangeIndex(len(index))
    return index.sort_values().equals(in_order) and not index.equals(in_order)


def normal_path(path: object) -> str:
    """One spelling for all the ways to write a path."""
    return posixpath.normpath(unicodedata.normalize("NFC", str(path)).replace("\\", "/"))


def endings(file: str) -> Iterable[str]:
    """The keys that could name `file`, from the longest to the shortest."""
    ending = normal_path(file)
    while ending:
        yield ending
        yield posixpath.splitext(ending)[0]
        ending = ending.partition("/")[2]
