"""`load_images`: one way in for every kind of image source."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset

from vitpe_interp.data.datasets import read_dataset
from vitpe_interp.data.decoding import as_images
from vitpe_interp.data.folders import read_files, read_folder
from vitpe_interp.data.images import Images, with_labels
from vitpe_interp.data.named import NAMES, read_named, read_sample
from vitpe_interp.data.parquet import read_parquet
from vitpe_interp.data.sources import ArraySource
from vitpe_interp.errors import require_choice, require_positive


def load_images(
    source: Any = None,
    *,
    split: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    labels: Iterable[Any] | None = None,
    classes: Sequence[str] | None = None,
) -> Images:
    """Open images without decoding them.

    Example:
        >>> load_images("imagenet/", split="val", limit=500)
        >>> load_images(array, labels=[0, 1, 1], classes=["cat", "dog"])

    Args:
        source: An image file or PIL image, or a list of them; a flat folder or class folders;
            Parquet in the Hugging Face layout; a map-style data set; a uint8 array or tensor;
            or one of the names "sample" (the default), "shapes", "cifar10" and "cifar100".
            A path that exists wins over a name.
        split: Which split of a folder, a dict of data sets or a named data set.
        limit: Take a seeded sample of at most this many images.
        seed: The seed of that sample.
        labels: A whole number or class name for each image of the source, in place of its own.
        classes: The name of each label value.
    """
    if limit is not None:
        require_positive(limit=limit)
    images = _open("sample" if source is None else source, split)
    if not len(images):
        raise ValueError(f"There are no images in {images.description}.")
    if labels is not None:
        images = with_labels(images, labels, classes)
    elif classes is not None:
        if images.raw_labels is None:
            raise ValueError(f"classes needs labels, and {images.description} has none.")
        if images.classes is not None and len(classes) != len(images.classes):
            raise ValueError(f"Got {len(classes)} class names for {len(images.classes)} classes.")
        images = with_labels(images, images.raw_labels, classes)
    return images if limit is None else images.sample(limit, seed)


def _open(source: Any, split: str | None) -> Images:
    """Open the sources that may have splits, and pass on the others."""
    if isinstance(source, Mapping) and source and all(isinstance(key, str) for key in source):
        if split is None:
            raise ValueError(f"Got a dict of data sets. Choose a split from: {', '.join(source)}.")
        require_choice("split", split, source)
        return _open(source[split], None)
    if isinstance(source, str | os.PathLike):
        path = _path(source)
        if path.is_dir():
            return read_folder(path, split)
        if path.exists():
            images = _open_files([path])
        elif str(source) == "sample":
            images = read_sample()
        elif str(source) in NAMES:
            return read_named(str(source), split)
        else:
            raise FileNotFoundError(
                f"There is no file or folder {path}, and {str(source)!r} is not one of the "
                f"named data sets: sample, {', '.join(NAMES)}."
            )
    else:
        images = _open_object(source)
    if split is not None:
        raise ValueError(f"split={split!r} does not apply to {images.description}: it has none.")
    return images


def _open_object(source: Any) -> Images:
    if isinstance(source, Images):
        return source
    if isinstance(source, np.ndarray) and source.dtype.kind in "OU":
        source = source.tolist()
    if isinstance(source, np.ndarray | Tensor):
        pixels = as_images(source)
        return Images(ArraySource(pixels, "array"), np.arange(len(pixels)), "an array")
    if isinstance(source, Image.Image):
        source = [source]
    elif isinstance(source, Iterator):
        source = list(source)
    is_list = isinstance(source, list | tuple)
    if is_list and source and all(isinstance(item, str | os.PathLike) for item in source):
        return _open_files([_path(item) for item in source])
    indexable = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    if not indexable or isinstance(source, bytes | IterableDataset):
        raise ValueError(
            f"Cannot load images from {type(source).__name__}. Pass a path, a list of files or "
            "PIL images, a uint8 array, or a data set that has a length and can be indexed."
        )
    return read_dataset(source)


def _open_files(paths: list[Path]) -> Images:
    for path in paths:
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path}.")
    title = paths[0].name + (f" and {len(paths) - 1:,} more" if paths[1:] else "")
    if all(path.suffix.lower() == ".parquet" for path in paths):
        return read_parquet(paths, title)
    return read_files([str(path) for path in paths], f"the file {title}")


def _path(given: str | os.PathLike[str]) -> Path:
    """An absolute path, so that images outlive a change of the working directory."""
    if given == "":
        raise ValueError("The path to the images is empty. The current folder is '.'.")
    return Path(given).expanduser().absolute()
