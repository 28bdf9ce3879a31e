"""A study's images, and whether they are the data set that a claim is about."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import final

from vitpe_interp.data.images import Images
from vitpe_interp.data.load import load_images
from vitpe_interp.data.named import NAMES, read_named
from vitpe_interp.errors import require_positive

# CIFAR-10 is often at hand as files, in any order or format. These marks tell a copy of it.
_CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"
_CIFAR10_COUNTS, _CIFAR10_SIZE = (50_000, 10_000), (32, 32)


@final
@dataclass(frozen=True, kw_only=True)
class Data:
    """A named data set or a folder with splits, and how many images of each split to sample."""

    source: str
    train_split: str = "train"
    test_split: str = "test"
    train_limit: int | None = None
    test_limit: int | None = None
    labels: str | None = None
    pixel_range: Sequence[float] | None = None

    def __post_init__(self) -> None:
        limits = {"train_limit": self.train_limit, "test_limit": self.test_limit}
        require_positive(**{name: limit for name, limit in limits.items() if limit is not None})
        if self.train_split == self.test_split:
            raise ValueError(f"train_split and test_split are both {self.test_split!r}.")

    def train(self) -> Images:
        return self._split(self.train_split, self.train_limit)

    def test(self) -> Images:
        return self._split(self.test_split, self.test_limit)

    def _split(self, split: str, limit: int | None) -> Images:
        load = partial(load_images, limit=limit, labels=self.labels, pixel_range=self.pixel_range)
        if self.source in NAMES:  # whatever the working directory holds under that name
            return load(read_named(self.source, split))
        return load(self.source, split=split)

    def difference_from(self, name: str) -> str | None:
        """Why the source is not the data set `name`, or None if it is that or a copy of it."""
        if self.source == name:
            return None
        if self.source in NAMES or name != "cifar10":
            return "the study has other data"
        whole = replace(self, train_limit=None, test_limit=None)
        test = whole.test()
        if sorted(label.lower() for label in test.classes or ()) != _CIFAR10_CLASSES.split():
            return "the study's data has other class names"
        if (counts := (len(whole.train()), len(test))) != _CIFAR10_COUNTS:
            return "the study's data has {:,} training and {:,} test images".format(*counts)
        if test[0].size != _CIFAR10_SIZE:
            return "the study's images are {}×{} pixels".format(*test[0].size)
        return None
