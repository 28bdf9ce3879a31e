"""Working out what a folder holds: images, splits or Parquet files."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from vitpe_interp.data.files import read_files
from vitpe_interp.data.folder_labels import (
    METADATA_FILES,
    Place,
    with_own_labels,
    with_subfolder_labels,
)
from vitpe_interp.data.images import Images
from vitpe_interp.data.parquet import read_parquet
from vitpe_interp.errors import require_choice

FolderLabels = Literal["own", "folders", "none"]

# The last few need a Pillow plug-in. They are listed so that they fail, and are not left out.
_IMAGE = re.compile(
    r"\.(jpe?g|jpe|jfif|mpo|a?png|webp|bmp|gif|tiff?|p[bgnp]m|jp2|j2k|tga|pcx|qoi|avif"
    r"|hei[cf]|jxl)$",
    re.IGNORECASE,
)
_PARQUET = re.compile(r"(?<!^metadata)\.parquet$", re.IGNORECASE)
_SHARD_NUMBER = re.compile(r"[-_]\d+-of-\d+.*|(^|[-_])\d+$")
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


def read_folder(folder: Path, split: str | None, labels: FolderLabels) -> Images:
    """The images in `folder`, or in one of its splits."""
    title, metadata = folder.name, []
    if split is not None and (folder / split).is_dir():
        metadata = [folder / name for name in METADATA_FILES if (folder / name).exists()]
        folder, title, split = folder / split, f"{title}/{split}", None
    files = list(_walk(str(folder), (os.path.realpath(folder),)))
    paths = [path for name, path in files if _IMAGE.search(name)]
    tables = [Path(path) for name, path in files if _PARQUET.search(name)]
    metadata += [Path(path) for name, path in files if name.lower() in METADATA_FILES]
    if paths and tables:
        raise ValueError(
            f"{folder} holds both Parquet files ({tables[0].name}) and images "
            f"({Path(paths[0]).name}). Pass the files or the subfolder that you mean."
        )
    if tables:
        if labels == "folders":
            raise ValueError(f'{folder} holds Parquet files, so labels="folders" does not apply.')
        return _read_shards(folder, tables, title, split)
    if not paths:
        raise ValueError(
            f"{folder} holds no images (JPEG, PNG, ...) and no Parquet files. "
            "Pass a .npy file by its own path, and unpack an archive first."
        )

    start = len(str(folder).rstrip(os.sep)) + 1
    places = [tuple(path[start:].split(os.sep)[:-1]) for path in paths]  # noqa: PTH206 (faster)
    subfolders = sorted({place[0] for place in places if place})
    if split is not None:
        if not subfolders:
            raise ValueError(f"{folder} has no subfolders, so split={split!r} does not apply.")
        require_choice(f"split of {folder}:", split, subfolders)
    images = read_files(paths, f"the folder {title}")
    if labels == "folders":
        return with_subfolder_labels(images, folder, places)
    if subfolders and _are_splits(subfolders, set(places)):
        raise _needs_split(folder, subfolders)
    return images if labels == "none" else with_own_labels(images, folder, places, metadata)


def _are_splits(subfolders: list[str], places: set[Place]) -> bool:
    splits = [name for name in subfolders if name.lower() in _SPLITS]
    # Among other names, one "train" with images directly in it is a class, as in CIFAR-100.
    if len(splits) >= min(2, len(subfolders)) or any((name,) not in places for name in splits):
        return True
    # Such as seg_train and seg_test, but not a bullet train and a test tube among many classes.
    words = [_SPLITS.intersection(re.findall("[a-z]+", name.lower())) for name in subfolders]
    return len(set().union(*words)) > max(1, len(subfolders) / 2)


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


def _walk(folder: str, above: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """(name, path) of the files under `folder` that are not hidden, sorted, through links.

    `above` has the real path of each folder on the way here, and of this one.
    """
    try:
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
    except OSError as error:
        raise _unreachable(folder, str(error.strerror)) from error
    for entry in entries:
        if entry.name.startswith("."):
            continue
        # A broken link may stand for a whole class. One to an image fails when it is read.
        if entry.is_symlink() and not _IMAGE.search(entry.name):
            try:
                entry.stat()
            except OSError as error:
                target = Path(entry.path).readlink()
                raise _unreachable(entry.path, f"a link to {target}: {error.strerror}") from error
        if not entry.is_dir():
            yield entry.name, entry.path
        elif (real := os.path.realpath(entry.path)) in above:
            raise _unreachable(entry.path, f"a link that loops back to {real}")
        else:
            yield from _walk(entry.path, (*above, real))


def _unreachable(path: str, reason: str) -> OSError:
    return OSError(
        f"Cannot look for images in {path} ({reason}). Mend it, or move it out of the folder."
    )
