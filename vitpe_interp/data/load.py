"""`load_images`: one way in for every kind of image source."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset

from vitpe_interp.data.arrays import RawArraySource, read_array
from vitpe_interp.data.classes import class_list, names_as_indices, with_classes
from vitpe_interp.data.datasets import read_dataset
from vitpe_interp.data.files import absolute, open_file, open_files
from vitpe_interp.data.folders import FolderLabels, read_folder
from vitpe_interp.data.images import Images, with_labels
from vitpe_interp.data.named import NAMES, read_named, read_sample
from vitpe_interp.data.pixels import checked_range
from vitpe_interp.data.sources import FileSource, SourceWithRange
from vitpe_interp.errors import require_choice, require_positive

LABEL_KEYWORDS = ("folders", "index", "none")


def load_images(
    source: Any = None,
    *,
    split: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    labels: str | os.PathLike[str] | Iterable[Any] | None = None,
    classes: Iterable[Any] | None = None,
    pixel_range: Sequence[float] | None = None,
) -> Images:
    """Open images without decoding them.

    Example:
        >>> load_images("imagenet/", split="val", limit=500)
        >>> load_images("scans/", labels="diagnoses.csv", pixel_range=(0, 4095))
        >>> load_images(array, labels=[0, 1, 1], classes=["cat", "dog"])

    Args:
        source: An image file or PIL image, or a list of them; a flat folder or class folders;
            a table or DataFrame of files; Parquet in the Hugging Face layout; a map-style data
            set; an array, a tensor or a .npy file; or one of the names "sample" (the default),
            "shapes", "cifar10" and "cifar100". A path that exists wins over a name.
        split: Which split of a folder, a dict of data sets or a named data set.
        limit: Take a seeded sample of at most this many images.
        seed: The seed of that sample.
        labels: Whole numbers or class names, in place of the source's own. Either keyed by file:
            the path of a CSV or JSON Lines table, a DataFrame, a Series or a dict. Or a list in
            the order of the images, unless those are a folder. Or a keyword: "folders" (each
            subfolder is a class), "index" (the class names are logit indices) or "none".
        classes: The name of each label value: a list, or a mapping between names and numbers.
        pixel_range: The values of black and of white in images of more than 8 bits, such as
            (0, 4095). It is needed where the range is not evident. 8-bit images stay as they are.

    Returns:
        The images, each of which is decoded to RGB when it is read.
    """
    if limit is not None:
        require_positive(limit=limit)
    keyword = labels if isinstance(labels, str) and labels in LABEL_KEYWORDS else None
    source, split = _from_dict("sample" if source is None else source, split)
    in_folder = isinstance(source, str | os.PathLike) and absolute(source).is_dir()
    if in_folder:
        own: FolderLabels = "own" if labels is None or keyword == "index" else "none"
        images = read_folder(absolute(source), split, "folders" if keyword == "folders" else own)
    elif keyword == "folders":
        raise ValueError('labels="folders" needs the path of a folder as the source.')
    else:
        images = _open(source, split)
    if not len(images):
        raise ValueError(f"There are no images in {images.description}.")

    names = None if classes is None else class_list(classes)
    ordered = not (in_folder and isinstance(images.source, FileSource))
    if keyword == "none":
        images = replace(images, raw_labels=None, classes=None)
    if keyword == "index":
        images = with_labels(images, names_as_indices(images), names)
    elif labels is not None and keyword is None:
        from vitpe_interp.data.pairing import pair  # pandas is slow to import

        images = with_labels(images, pair(labels, images.names, source, ordered), names)
    elif names is not None:
        images = with_classes(images, names, ordered)

    if pixel_range is not None:
        images = replace(images, source=SourceWithRange(images.source, checked_range(pixel_range)))
    elif isinstance(images.source, RawArraySource):
        images.source.read(0)  # An array whose range is in doubt is refused now.
    return images if limit is None else images.sample(limit, seed)


def _from_dict(source: Any, split: str | None) -> tuple[Any, str | None]:
    """The chosen data set of a dict of them, or else `source` with the split still to choose."""
    if not (isinstance(source, Mapping) and source and all(isinstance(key, str) for key in source)):
        return source, split
    if split is None:
        raise ValueError(f"Got a dict of data sets. Choose a split from: {', '.join(source)}.")
    require_choice("split", split, source)
    return _from_dict(source[split], None)


def _open(source: Any, split: str | None) -> Images:
    """Open anything but a folder."""
    if not isinstance(source, str | os.PathLike):
        images = _open_object(source)
    elif (path := absolute(source)).exists():
        images = open_file(path)
    elif str(source) == "sample":
        images = read_sample()
    elif str(source) in NAMES:
        return read_named(str(source), split)
    else:
        raise FileNotFoundError(
            f"There is no file or folder {path}, and {str(source)!r} is not one of the "
            f"named data sets: sample, {', '.join(NAMES)}."
        )
    if split is not None:
        raise ValueError(f"split={split!r} does not apply to {images.description}: it has none.")
    return images


def _open_object(source: Any) -> Images:
    if isinstance(source, Images):
        return source
    from_pandas = type(source).__module__.partition(".")[0] == "pandas"
    if from_pandas and source.ndim == 2:
        from vitpe_interp.data import tables

        images = _open_object(tables.files_of(source, "The DataFrame"))
        labels = tables.labels_of(source, "The DataFrame")
        return images if labels is None else with_labels(images, labels, None)
    if from_pandas or (isinstance(source, np.ndarray) and source.dtype.kind in "OU"):
        source = source.tolist()
    if isinstance(source, np.ndarray | Tensor):
        return read_array(source)
    if isinstance(source, Image.Image):
        source = [source]
    elif isinstance(source, Iterator):
        source = list(source)
    is_list = isinstance(source, list | tuple)
    if is_list and source and all(isinstance(item, str | os.PathLike) for item in source):
        return open_files([absolute(item) for item in source])
    indexable = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    if not indexable or isinstance(source, bytes | IterableDataset):
        raise ValueError(
            f"Cannot load images from {type(source).__name__}. Pass a path, a list of files or "
            "PIL images, an array, or a data set that has a length and can be indexed."
        )
    return read_dataset(source)
