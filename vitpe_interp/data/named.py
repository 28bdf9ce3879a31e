"""Data by name: the built-in sample, `shapes`, and CIFAR."""

import http.client
import importlib.resources
from pathlib import Path
from typing import final

import filelock
import numpy as np
import torch
from PIL import Image

from vitpe_interp.data.decoding import decode
from vitpe_interp.data.images import Images, with_labels
from vitpe_interp.data.pixels import PixelRange
from vitpe_interp.data.shapes import shapes
from vitpe_interp.data.sources import ArraySource, Source
from vitpe_interp.errors import require_choice

NAMES = ("shapes", "cifar10", "cifar100")  # of the data sets that have splits
_PHOTOS = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
_N_CROPS = 128
_CROP_SIDES = (160, 280)


@final
class _Crops(Source):
    """Square crops of scikit-image's photos. A row's number is the seed of its crop."""

    def __init__(self) -> None:
        folder = importlib.resources.files("skimage") / "data"
        self.photos = [decode((folder / name).read_bytes(), name) for name in _PHOTOS]

    def read(self, row: int, pixel_range: PixelRange | None = None) -> Image.Image:
        photo, rng = self.photos[row % len(_PHOTOS)], np.random.default_rng(row)
        side = int(rng.integers(*_CROP_SIDES))
        left, top = (int(rng.integers(length - side + 1)) for length in photo.size)
        return photo.crop((left, top, left + side, top + side))

    def name(self, row: int) -> str:
        return f"sample, row {row} (a crop of {_PHOTOS[row % len(_PHOTOS)]})"


def read_sample() -> Images:
    description = f"the built-in sample (crops of a few photos: {len(_PHOTOS)} in all)"
    rows = np.arange(_N_CROPS)  # crops of one photo overlap, so they stay on one side of a split
    return Images(_Crops(), rows, description, groups=rows % len(_PHOTOS))


def read_named(name: str, split: str | None) -> Images:
    """A split of one of `NAMES`: `train` by default."""
    split = "train" if split is None else split
    require_choice(f"split of {name}:", split, ("train", "test"))
    return shapes(split) if name == "shapes" else _cifar(name, split)


def _cifar(name: str, split: str) -> Images:
    import torchvision.datasets

    root = Path(torch.hub.get_dir()) / "datasets"
    title = f"CIFAR-{name.removeprefix('cifar')} ({split})"
    fetch = getattr(torchvision.datasets, name.upper())
    try:
        root.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(root / f".{name}.lock"):
            dataset = fetch(root, train=split == "train", download=True)
    except (OSError, RuntimeError, http.client.HTTPException) as error:
        raise OSError(
            f"Could not download {name} to {root}: {error}. Check the network, or pass a folder "
            "that holds it as images or Parquet files."
        ) from error
    images = Images(ArraySource(dataset.data, title), np.arange(len(dataset.data)), title)
    return with_labels(images, dataset.targets, dataset.classes)
