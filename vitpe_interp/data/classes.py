"""Class names: from a list or a mapping, and in place of those that images have."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from vitpe_interp.data.images import UNLABELLED, Images, with_labels


def class_list(classes: Any) -> list[str]:
    """The name of each number, from a list or from a mapping between names and numbers."""
    if isinstance(classes, str | set | frozenset):
        raise ValueError(f"classes is a list of names in order, not {classes!r}.")
    if hasattr(classes, "iloc") and list(classes.index) != list(range(len(classes))):
        raise ValueError(
            "The index of classes may or may not number them. Pass classes.to_dict() if it does, "
            "and classes.tolist() if their order does."
        )
    if not isinstance(classes, Mapping):
        return [str(name) for name in classes]
    names = defaultdict(list)
    for key, value in classes.items():
        # JSON turns the numbers of {0: "cat"} into strings.
        name, number = (value, key) if isinstance(value, str) else (key, value)
        try:
            names[int(number) if isinstance(number, str) else operator.index(number)].append(name)
        except (TypeError, ValueError):
            raise ValueError(
                f"A mapping of classes pairs names with numbers, not {key!r} with {value!r}."
            ) from None
    n_classes = max(names, default=-1) + 1
    return [" or ".join(map(str, names[number])) or str(number) for number in range(n_classes)]


def numerals(labels: list[Any]) -> list[str]:
    """Names for numbers whose meaning is unknown, which keep them from being taken as logits."""
    highest = max((label for label in labels if isinstance(label, int)), default=-1)
    return [str(number) for number in range(highest + 1)]


def are_numerals(names: Iterable[str]) -> bool:
    return all(name.isdecimal() for name in names)


def names_as_indices(images: Images) -> Any:
    """Each image's label as the number that its class name spells."""
    if images.raw_labels is None:
        raise ValueError(f'labels="index" needs labels, and {images.description} has none.')
    if images.classes is None:
        return images.raw_labels
    if words := [name for name in images.classes if not name.isdecimal()]:
        raise ValueError(
            f'labels="index" needs classes that are named by numbers, and {images.description} '
            f"has {words[0]!r}. Give labels= a table of files and their logits."
        )
    return np.array([*map(int, images.classes), UNLABELLED])[images.raw_labels]


def with_classes(images: Images, names: list[str], ordered: bool) -> Images:
    """`images` with other class names. `ordered`: whether the user knows the present order."""
    if images.raw_labels is None:
        raise ValueError(f"classes needs labels, and {images.description} has none.")
    old = images.classes
    if old is None or old == tuple(names):
        return with_labels(images, images.raw_labels, names)
    if all(names.count(name) == 1 for name in old):
        return with_labels(images, np.array([*old, None])[images.raw_labels], names)
    if are_numerals(old):
        if old == tuple(map(str, range(len(old)))):
            return with_labels(images, images.raw_labels, names)
        raise ValueError(
            f"The classes of {images.description} are named by numbers. If those are places in "
            'classes, say so with labels="index". To rename them in order, open the images '
            "first, and pass their .labels as labels=."
        )
    if len(names) != len(old):
        raise ValueError(f"Got {len(names)} class names for {len(old)} classes.")
    moved = any(new != name and new in old for name, new in zip(old, names, strict=True))
    if moved or not ordered:
        stray = next(name for name in old if names.count(name) != 1)
        raise ValueError(
            f"It is not clear which of classes is {stray!r} of {images.description}. To rename "
            "classes, open the images first, and give names in the order of their .classes."
        )
    return with_labels(images, images.raw_labels, names)
