"""`Images`: a lazy sequence of images, with labels where their source has them."""

import hashlib
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, final, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from vitpe_interp.data.sources import Indices, Source
from vitpe_interp.errors import require_positive, unknown

UNLABELLED = -1

Selection = slice | Sequence[int | np.integer[Any]] | NDArray[Any] | Tensor


@final
@dataclass(frozen=True, eq=False, repr=False)
class Images:
    """Images that are decoded only when read. `load_images` makes them.

    Example:
        >>> images = load_images("photos/")
        >>> images[0]                          # an RGB PIL image
        >>> images[:8], images[[3, 5]]         # Images again
        >>> rest, held_out = images.split(0.2)

    Attributes:
        description: One phrase that says what these images are.
        classes: The name of each label value, or None.
        groups: A number an image, or None. Images that share one stay on one side of a split.
        augmentable: Whether crops and flips leave the labels true.
    """

    source: Source
    rows: Indices
    description: str
    raw_labels: Indices | None = None
    classes: tuple[str, ...] | None = None
    groups: Indices | None = None
    augmentable: bool = True

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Image.Image]:
        return map(self.source.read, self.rows.tolist())

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> Image.Image: ...
    @overload
    def __getitem__(self, index: Selection) -> Self: ...
    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice | Sequence) and not getattr(index, "ndim", 0):
            position = operator.index(index)
            if not -len(self) <= position < len(self):
                raise IndexError(f"There is no image {position} among {len(self):,}.")
            return self.source.read(int(self.rows[position]))
        chosen = index if isinstance(index, slice) else self.positions(index)
        rows = self.rows[chosen]
        return replace(
            self,
            source=self.source.restricted_to(rows),
            rows=rows,
            raw_labels=None if self.raw_labels is None else self.raw_labels[chosen],
            groups=None if self.groups is None else self.groups[chosen],
        )

    def __repr__(self) -> str:
        classes = f", {len(self.classes):,} classes" if self.classes else ""
        return f"<Images: {len(self):,} from {self.description}{classes}>"

    @property
    def labelled(self) -> NDArray[np.bool_]:
        """Which images have a label. `images[images.labelled]` keeps those."""
        if self.raw_labels is None:
            return np.zeros(len(self), dtype=bool)
        return np.not_equal(self.raw_labels, UNLABELLED)

    @cached_property
    def labels(self) -> Indices | None:
        """Each image's label, or None unless every image has one."""
        return self.raw_labels if self.labelled.all() else None

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Each image's file, or its source and row."""
        return tuple(map(self.source.name, self.rows.tolist()))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of content, order and labels. Files are read once for it, and not decoded."""
        digest = hashlib.sha256(repr((len(self), self.classes, self.augmentable)).encode())
        for row in self.rows.tolist():
            digest.update(self.source.content(row))
        for values in (self.raw_labels, self.groups):
            digest.update(b"none" if values is None else values.tobytes())
        return digest.hexdigest()[:16]

    def positions(self, selection: Any) -> Indices:
        """Indices or a mask as checked indices, counted from the start."""
        chosen = np.asarray(selection.cpu() if isinstance(selection, Tensor) else selection)
        if chosen.dtype == bool and chosen.shape == (len(self),):
            return np.flatnonzero(chosen)
        if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
            raise ValueError(
                f"Select images with whole numbers or a mask of length {len(self):,}, "
                f"not {chosen.dtype} of shape {chosen.shape}."
            )
        chosen = chosen.astype(np.int64)
        if (outside := chosen[(chosen < -len(self)) | (chosen >= len(self))]).size:
            raise IndexError(f"There is no image {outside[0]} among {len(self):,}.")
        return np.where(chosen < 0, chosen + len(self), chosen)

    def sample(self, n: int, seed: int = 0) -> Self:
        """A seeded sample of `n` images in their present order, or all if there are no more.

        Groups of labelled images are taken whole, except for the last if `n` requires it.
        """
        require_positive(n=n)
        if n >= len(self):
            return self
        units = replace(self, groups=None) if self.raw_labels is None else self
        return self[np.sort(np.argsort(units._shuffled_groups(seed), kind="stable")[:n])]

    def split(self, fraction: float, seed: int = 0) -> tuple[Self, Self]:
        """(rest, held out), with a seeded `fraction` of the images, or of the groups, held out."""
        if not 0 < fraction < 1:
            raise ValueError(f"The held-out fraction must lie between 0 and 1, not {fraction}.")
        groups = self._shuffled_groups(seed)
        n_groups = int(groups.max(initial=-1)) + 1
        if n_groups < 2:
            unit = "images" if self.groups is None else "groups of images"
            raise ValueError(f"A split needs 2 {unit} or more, and {self} has {n_groups}.")
        held_out = groups < min(max(round(fraction * n_groups), 1), n_groups - 1)
        return self[~held_out], self[held_out]

    def _shuffled_groups(self, seed: int) -> Indices:
        """The place of each image's group in a seeded order of the groups."""
        distinct, group_of = np.unique(units_of(self), return_inverse=True)
        return np.random.default_rng(seed).permutation(len(distinct))[group_of]


def units_of(images: Images) -> Indices:
    """A number for each image. Those that belong together, such as crops of a photo, share one."""
    return np.arange(len(images)) if images.groups is None else images.groups


def require_held_out(evaluation: Images, training: Images) -> None:
    """Raise if most of `evaluation` is among `training`. Real splits share a few duplicates."""
    sample = evaluation.sample(32)
    unseen = {sample.source.content(row) for row in sample.rows.tolist()}
    n_distinct = len(unseen)
    for row in training.rows.tolist():
        unseen.discard(training.source.content(row))
    if len(unseen) < n_distinct / 2:
        raise ValueError(
            f"The images to score, from {evaluation.description}, are among the training images. "
            "Name a split that training does not see."
        )


def with_labels(images: Images, labels: Any, classes: Sequence[str] | None) -> Images:
    """`images` with checked labels: whole numbers (-1 or None for no label) or class names."""
    names = None if classes is None else tuple(map(str, classes))
    values = list(map(plain_label, labels.tolist() if hasattr(labels, "tolist") else labels))
    if len(values) != len(images):
        raise ValueError(f"Got {len(values):,} labels for {len(images):,} images.")
    if any(isinstance(value, str) for value in values):
        names = names or tuple(sorted({str(value) for value in values if value is not None}))
        index = {name: i for i, name in enumerate(names)}
        if strays := [v for v in values if v is not None and str(v) not in index]:
            raise ValueError(unknown("class", strays[0], names))
        values = [None if value is None else index[str(value)] for value in values]
    for row, value in enumerate(values):
        if not isinstance(value, int | None):
            raise ValueError(
                f"{images.names[row]} has the label {value!r:.60}, which is not a whole number or "
                "a class name."
            )
    numbers = np.array([UNLABELLED if value is None else value for value in values])
    outside = (numbers < UNLABELLED) | (numbers >= (np.inf if names is None else len(names)))
    if outside.any():
        first = int(outside.argmax())
        valid = "0 or more" if names is None else f"0 to {len(names) - 1}"
        raise ValueError(
            f"{images.names[first]} has the label {numbers[first]}. "
            f"A label is {valid}, or -1 for none."
        )
    return replace(images, raw_labels=numbers.astype(np.int64), classes=names)


def plain_label(label: Any) -> Any:
    """`label` as a Python value, or None if it is missing."""
    label = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(label, float) and label.is_integer():  # as in a pandas column with a gap
        label = int(label)
    missing = (isinstance(label, float) and math.isnan(label)) or type(label).__name__ == "NAType"
    return None if missing or label == UNLABELLED else label
