"""Working out what a folder holds: loose images, class folders, splits or Parquet files."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from vitpe_interp.data.images import Images, with_labels
from vitpe_interp.data.parquet import read_parquet
from vitpe_interp.data.sources import FileSource
from vitpe_interp.errors import require_choice

# HEIC and JPEG XL need a Pillow plug-in. They are listed so that they fail, and are not left out.
_IMAGE = re.compile(
    r"\.(jpe?g|jpe|jfif|a?png|webp|bmp|gif|tiff?|p[bgnp]m|jp2|tga|avif|hei[cf]|jxl)$", re.IGNORECASE
)
_PARQUET = re.compile(r"(?<!^metadata)\.parquet$", re.IGNORECASE)
_SHARD_NUMBER = re.compile(r"[-_]\d+-of-\d+.*|(^|[-_])\d+$")
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


def read_files(paths: Sequence[str], description: str) -> Images:
    """Unlabelled images, one a file."""
    return Images(FileSource(paths), np.arange(len(paths)), description)


def read_folder(folder: Path, split: str | None) -> Images:
    """The images in `folder`, or in one of its splits."""
    if split is not None and (folder / split).is_dir():
        return _read_whole(folder / split, f"{folder.name}/{split}", None)
    return _read_whole(folder, folder.name, split)


def _read_whole(folder: Path, title: str, split: str | None) -> Images:
    files = list(_walk(str(folder)))
    images = [path for name, path in files if _IMAGE.search(name)]
    tables = [Path(path) for name, path in files if _PARQUET.search(name)]
    if images and tables:
        raise ValueError(
            f"{folder} holds both Parquet files ({tables[0].name}) and images "
            f"({Path(images[0]).name}). Pass the files or the subfolder that you mean."
        )
    if tables:
        return _read_shards(folder, tables, title, split)
    if not images:
        raise ValueError(f"{folder} holds no images (JPEG, PNG, ...) and no Parquet files.")

    start = len(str(folder).rstrip(os.sep)) + 1
    owners = [path[start:].rpartition(os.sep)[0].partition(os.sep)[0] for path in images]
    subfolders = sorted(set(owners) - {""})
    if split is not None:
        if not subfolders:
            raise ValueError(f"{folder} has no subfolders, so split={split!r} does not apply.")
        require_choice(f"split of {folder}:", split, subfolders)
    if not subfolders:
        return read_files(images, f"the folder {title}")
    if "" in owners:
        raise ValueError(
            f"{folder} holds loose images ({Path(images[owners.index('')]).name}) beside folders "
            f"of images ({subfolders[0]}), so their classes are unclear. Move the loose images "
            "into a class folder, or pass a list of files."
        )
    # Among other names, one "train" with images directly in it is a class, as in CIFAR-100.
    splits = [name for name in subfolders if name.lower() in _SPLITS]
    if len(splits) >= min(2, len(subfolders)) or (
        splits and Path(images[owners.index(splits[0])]).parent != folder / splits[0]
    ):
        raise _needs_split(folder, subfolders)
    return with_labels(read_files(images, f"the folder {title}"), owners, subfolders)


def _read_shards(folder: Path, tables: list[Path], title: str, split: str | None) -> Images:
    shards: dict[str, list[Path]] = {}
    for path in tables:
        in_split_folder = path.parent != folder and path.parent.name.lower() in _SPLITS
        name = "" if in_split_folder else _SHARD_NUMBER.sub("", path.stem)
        shards.setdefault(name or path.parent.name, []).append(path)
    if split is not None:
        require_choice(f"split of {folder}:", split, sorted(shards))
        tables, title = shards[split], f"{title} ({split})"
    elif len(shards) > 1:
        raise _needs_split(folder, sorted(shards))
    if len(parents := sorted({str(path.parent) for path in tables})) > 1:
        raise ValueError(
            f"{folder} holds several data sets. Pass one of these folders: {', '.join(parents)}."
        )
    return read_parquet(tables, title)


def _needs_split(folder: Path, splits: list[str]) -> ValueError:
    return ValueError(f"{folder} is divided into splits. Choose a split from: {', '.join(splits)}.")


def _walk(folder: str) -> Iterator[tuple[str, str]]:
    """(name, path) of the files under `folder` that are not hidden, sorted, through links."""
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from _walk(entry.path)
        else:
            yield entry.name, entry.path
