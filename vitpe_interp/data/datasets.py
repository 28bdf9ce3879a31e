"""Map-style data sets, such as torchvision's and Hugging Face's, and lists of images."""

import threading
from pathlib import Path
from typing import Any, final

import numpy as np
from PIL import Image

from vitpe_interp.data.dataset_items import is_plain_image_folder, item_name, item_of
from vitpe_interp.data.dataset_labels import read_labels
from vitpe_interp.data.decoding import decode
from vitpe_interp.data.files import read_files
from vitpe_interp.data.images import Images, with_labels
from vitpe_interp.data.pixels import PixelRange
from vitpe_interp.data.sources import Source

# Data sets are written for worker processes, and may share an open file between their items.
_ONE_READER = threading.RLock()


@final
class DatasetSource(Source):
    """Items that are an image, an (image, label) pair, or a dict that holds them.

    `labels` may come from a list that the data set keeps, so each item is checked against them.
    """

    def __init__(self, dataset: Any, labels: list[Any]) -> None:
        self.dataset = dataset
        self.labels = labels

    def read(self, row: int, pixel_range: PixelRange | None = None) -> Image.Image:
        with _ONE_READER:
            image, label = item_of(self.dataset, row)
            if self.labels[row] not in (label, None):
                raise ValueError(
                    f"{self.name(row)} has the label {label!r}, but {self.labels[row]!r} when the "
                    "data set was opened. Make its items agree with its list of labels (targets, "
                    "labels or samples), and be the same at every read."
                )
            if isinstance(image, Image.Image):  # It may still be reading from its file.
                return decode(image, self.name(row), pixel_range)
        return decode(image, self.name(row), pixel_range)

    def name(self, row: int) -> str:
        return item_name(self.dataset, row)


def read_dataset(dataset: Any) -> Images:
    """The items of `dataset`, with their labels if they have any."""
    kind = type(dataset).__name__
    title = "a list of images" if isinstance(dataset, list | tuple) else f"the data set {kind}"
    labels = read_labels(dataset, range(len(dataset)))
    # These are read in parallel, and named in messages.
    if is_plain_image_folder(dataset) and dataset.transform is dataset.target_transform is None:
        images = read_files([str(Path(path).absolute()) for path, _ in dataset.samples], title)
    else:
        images = Images(DatasetSource(dataset, labels.carried), np.arange(len(dataset)), title)
    if all(label is None for label in labels.values):
        return images
    return with_labels(images, labels.values, labels.classes)
