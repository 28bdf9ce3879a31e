"""Files that the user names: one, a list, or those in a table."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vitpe_interp.data.arrays import read_npy
from vitpe_interp.data.images import Images, with_labels
from vitpe_interp.data.parquet import read_parquet
from vitpe_interp.data.sources import FileSource

_ARCHIVE = re.compile(r"\.(zip|npz|tar|t?gz|t?bz2|t?xz|zst|7z|rar)$", re.IGNORECASE)


def absolute(given: str | os.PathLike[str]) -> Path:
    """An absolute path, so that images outlive a change of the working directory."""
    if given == "":
        raise ValueError("The path to the images is empty. The current folder is '.'.")
    return Path(given).expanduser().absolute()


def read_files(paths: Sequence[str], description: str) -> Images:
    """Unlabelled images, one a file."""
    return Images(FileSource(paths), np.arange(len(paths)), description)


def open_file(path: Path) -> Images:
    """One file, which may hold or list many images."""
    if path.suffix.lower() == ".npy":
        return read_npy(path)
    if path.suffix.lower() in (".csv", ".tsv", ".jsonl"):
        return _read_listed(path)
    return open_files([path])


def open_files(paths: list[Path]) -> Images:
    """Image files, or Parquet files."""
    for path in paths:
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path}.")
        if _ARCHIVE.search(path.name):
            raise ValueError(
                f"{path} is an archive. Unpack it, and pass the folder or the .npy file inside."
            )
    title = paths[0].name + (f" and {len(paths) - 1:,} more" if paths[1:] else "")
    if all(path.suffix.lower() == ".parquet" for path in paths):
        return read_parquet(paths, title)
    return read_files([str(path) for path in paths], f"the file {title}")


def _read_listed(path: Path) -> Images:
    """The files that a table lists, from the table's folder, with their labels."""
    from vitpe_interp.data import tables  # pandas is slow to import

    table = tables.read_table(path)
    files = tables.paths_of(table, path)
    if missing := [file for file in files if not file.is_file()]:
        raise FileNotFoundError(
            f"{path} lists {len(missing):,} files that do not exist, such as {missing[0]}. If the "
            "images are elsewhere, pass their folder, and this table as labels= (--labels)."
        )
    images = read_files([str(file) for file in files], f"the table {path.name}")
    labels = tables.labels_of(table, str(path))
    if labels is None:
        return images
    return with_labels(images, tables.parse_labels(labels), None)
