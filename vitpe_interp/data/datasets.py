"""Map-style data sets, such as torchvision's and Hugging Face's, and lists of images."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, final

import numpy as np
from PIL import Image
from torch.utils.data import Subset

from vitpe_interp.data.decoding import UnreadableImageError, decode
from vitpe_interp.data.folders import read_files
from vitpe_interp.data.images import Images, with_labels
from vitpe_interp.data.parquet import IMAGE_COLUMNS, label_column
from vitpe_interp.data.sources import Source

# Data sets are written for worker processes, and may share an open file between their items.
_ONE_READER = threading.RLock()


@final
class DatasetSource(Source):
    """Items that are an image, an (image, label) pair, or a dict that holds them."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def read(self, row: int) -> Image.Image:
        with _ONE_READER:
            image, _ = self.item(row)
            if isinstance(image, Image.Image):  # It may still be reading from its file.
                return decode(image, self.name(row))
        return decode(image, self.name(row))

    def name(self, row: int) -> str:
        return f"{type(self.dataset).__name__}, row {row}"

    def item(self, row: int) -> tuple[Any, Any]:
        """The image in `row`, in whatever form it has, and its label or None."""
        try:
            item = self.dataset[row]
        except (OSError, Image.DecompressionBombError) as error:
            raise UnreadableImageError(f"Cannot read {self.name(row)}: {error}") from error
        if isinstance(item, tuple | list) and item:
            return item[0], item[1] if len(item) > 1 else None
        if not isinstance(item, Mapping):
            return item, None
        keys = [key for key in IMAGE_COLUMNS if key in item]
        keys = keys or [key for key, value in item.items() if isinstance(value, Image.Image)]
        if len(keys) != 1:
            raise ValueError(
                f"{self.name(row)} needs one image, under the key 'image'. "
                f"Its keys are: {', '.join(map(str, item))}."
            )
        return item[keys[0]], item.get(label_column(list(item), _class_columns(self.dataset)))


def read_dataset(dataset: Any) -> Images:
    """The items of `dataset`. All are read now only if their labels are to be had no other way."""
    source, n_rows = DatasetSource(dataset), len(dataset)
    kind = type(dataset).__name__
    title = "a list of images" if isinstance(dataset, list | tuple) else f"the data set {kind}"
    images = Images(source, np.arange(n_rows), title)
    if not n_rows:
        return images
    labels, classes = _exposed_labels(dataset)
    if labels is not None and _is_plain_image_folder(dataset):
        files = read_files([str(Path(path).absolute()) for path, _ in dataset.samples], title)
        return with_labels(files, labels, classes)

    def label_of(row: int) -> Any:
        return _plain(source.item(row)[1])

    # A subclass may relabel its items and leave the attribute as it was.
    checked = np.linspace(0, n_rows - 1, min(n_rows, 8), dtype=int).tolist()
    if labels is not None and any(labels[row] != label_of(row) for row in checked):
        labels = classes = None
    if labels is None and any(isinstance(label_of(row), int | str) for row in checked):
        labels = [label_of(row) for row in range(n_rows)]
    # Masks, boxes and scores are not classes.
    if labels is None or not all(isinstance(label, int | str | None) for label in labels):
        return images
    return with_labels(images, labels, classes)


def _plain(label: Any) -> Any:
    return label.tolist() if hasattr(label, "tolist") else label


def _is_plain_image_folder(dataset: Any) -> bool:
    """Whether the files can be read directly: in parallel, upright, and named in messages."""
    return (
        type(dataset).__module__.startswith("torchvision.")
        and getattr(getattr(dataset, "loader", None), "__name__", None) == "default_loader"
        and hasattr(dataset, "samples")
        and dataset.transform is None
    )


def _class_columns(dataset: Any) -> list[str]:
    features = getattr(dataset, "features", None)
    if not isinstance(features, Mapping):
        return []
    return [name for name, feature in features.items() if hasattr(feature, "names")]


def _exposed_labels(dataset: Any) -> tuple[list[Any] | None, list[str] | None]:
    """The labels and class names that `dataset` gives without decoding an image."""
    if isinstance(dataset, Subset):
        labels, classes = _exposed_labels(dataset.dataset)
        return labels and [labels[int(row)] for row in dataset.indices], classes
    if isinstance(features := getattr(dataset, "features", None), Mapping):
        column = label_column(list(features), _class_columns(dataset))
        if column is None:
            return None, None
        return list(map(_plain, dataset[column])), getattr(features[column], "names", None)
    if getattr(dataset, "target_transform", None) is not None:
        return None, None
    names = getattr(dataset, "wnids", getattr(dataset, "classes", None))
    classes = None if names is None else [str(name) for name in names]
    for attribute in ("targets", "labels", "_labels"):
        values: Any = getattr(dataset, attribute, None)
        if hasattr(values, "__len__") and len(values) == len(dataset):
            return list(map(_plain, values)), classes
    return None, classes
