"""The labels of a data set and what they mean, through whatever wraps it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from vitpe_interp.data.classes import class_list, numerals
from vitpe_interp.data.dataset_items import class_columns, is_regrouping, item_of, locate, plain
from vitpe_interp.data.images import UNLABELLED
from vitpe_interp.data.parquet import label_column

_NAME_LISTS = ("classes", "class_names", "classnames", "label_names", "categories")
_NAME_MAPPINGS = [
    joint.join(ends)
    for name in ("class", "label", "name")
    for number in ("idx", "id", "index")
    for joint in ("_to_", "2")
    for ends in ((name, number), (number, name))
]
_N_CHECKED = 8
_DEEPEST_WRAPPING = 8


class Labels(NamedTuple):
    """For some rows: what the items carry, the labels that this means, and the class names."""

    carried: list[Any]
    values: list[Any]
    classes: list[str] | None


def read_labels(dataset: Any, rows: Sequence[int]) -> Labels:
    """The labels in `rows`. Numbers that may be the data set's own, unnamed, get numerals."""
    if is_regrouping(dataset):
        return _of_parts(dataset, rows)
    stored, classes = _stored_labels(dataset, rows), _own_classes(dataset)
    transform = getattr(dataset, "target_transform", None)
    expected = stored if transform is None else _transformed(stored, transform)
    carried = _carried_labels(dataset, rows, expected)
    numbers = [label for label in carried if isinstance(label, int)]

    as_given, named = Labels(carried, carried, None), Labels(carried, carried, classes)
    if not numbers:
        return named if classes and {*carried} <= {*classes, None} else as_given
    renumbered = stored is not None and isinstance(stored[0], int) and carried != stored
    if renumbered and carried == expected:
        return as_given  # The user chose these numbers, with a target_transform.
    if classes is not None:
        doubtful = renumbered or (transform is not None and stored is None)
        if not (doubtful or max(numbers) >= len(classes) or _contradicts_folders(dataset, rows)):
            return named
    elif not (inner := _named_inner(dataset)):
        return as_given
    elif passed_on := _passed_on(dataset, inner, rows, carried):
        return passed_on
    return Labels(carried, carried, numerals(carried))


def _carried_labels(dataset: Any, rows: Sequence[int], expected: list[Any] | None) -> list[Any]:
    """The items' labels. All items are read only if a few show that `expected` will not do."""
    checked = np.linspace(0, len(rows) - 1, min(len(rows), _N_CHECKED), dtype=int).tolist()
    seen = [item_of(dataset, rows[i])[1] for i in checked]
    if expected is not None and seen == [expected[i] for i in checked]:
        return expected
    if all(label is None for label in seen):
        return [None] * len(rows)
    return [item_of(dataset, row)[1] for row in rows]


def _passed_on(
    wrapper: Any, inner: list[Any], rows: Sequence[int], carried: list[Any]
) -> Labels | None:
    """The labels beneath `wrapper`, unless it has reordered or renumbered them."""
    if isinstance(wrapper, Subset | ConcatDataset):
        beneath = iter([_of_parts(wrapper, rows)])
    else:
        beneath = (read_labels(each, rows) for each in inner if len(each) == len(wrapper))
    return next((labels for labels in beneath if labels.carried == carried), None)


def _of_parts(dataset: Any, rows: Sequence[int]) -> Labels:
    """The labels of a Subset or a ConcatDataset, from the data sets that it is made of."""
    owners = []
    wanted: dict[int, tuple[Any, list[int]]] = {}
    for row in rows:
        part, inner_row = locate(dataset, row)
        owners.append(id(part))
        wanted.setdefault(id(part), (part, []))[1].append(inner_row)
    parts = {key: read_labels(*part_and_rows) for key, part_and_rows in wanted.items()}
    lists = [part.classes for part in parts.values()]
    classes = lists[0] if lists else None
    if any(names != classes for names in lists):  # Each part numbers its classes in its own way.
        parts = {key: _by_name(part) for key, part in parts.items()}
        classes = list(
            dict.fromkeys(name for part in parts.values() for name in part.classes or ())
        )
    queues = {key: zip(part.carried, part.values, strict=True) for key, part in parts.items()}
    pairs = [next(queues[owner]) for owner in owners]
    return Labels([pair[0] for pair in pairs], [pair[1] for pair in pairs], classes)


def _by_name(labels: Labels) -> Labels:
    names = dict(enumerate(labels.classes or numerals(labels.values))) | {UNLABELLED: None}
    values = [
        names.get(label, label) if isinstance(label, int) else label for label in labels.values
    ]
    spelled = sorted({value for value in values if isinstance(value, str)})
    return Labels(labels.carried, values, labels.classes or spelled)


def _transformed(stored: list[Any] | None, transform: Callable[[Any], Any]) -> list[Any] | None:
    if stored is None or not all(isinstance(label, int) for label in stored):
        return None
    outcomes = {label: plain(transform(label)) for label in set(stored)}
    return [outcomes[label] for label in stored]


def _stored_labels(dataset: Any, rows: Sequence[int]) -> list[Any] | None:
    """The labels that `dataset` keeps beside its items, which cost no decoding."""
    kept: list[Any]
    if isinstance(features := getattr(dataset, "features", None), Mapping):
        column = label_column(list(features), class_columns(dataset))
        kept = [] if column is None else [dataset[column]]
    elif samples := _samples(dataset):
        kept = [[label for _, label in samples]]
    else:
        kept = [getattr(dataset, name, None) for name in ("targets", "labels", "_labels")]
    for values in kept:
        if hasattr(values, "__len__") and len(values) == len(dataset):
            listed = list(values)
            return [plain(listed[row]) for row in rows]
    return None


def _own_classes(dataset: Any) -> list[str] | None:
    """The name of each label value, as `dataset` itself gives it."""
    if isinstance(features := getattr(dataset, "features", None), Mapping):
        column = label_column(list(features), class_columns(dataset))
        return getattr(features.get(column), "names", None)
    if (wordnet_ids := getattr(dataset, "wnids", None)) is not None:
        return class_list(wordnet_ids)
    listed = _first_names(dataset, _NAME_LISTS)
    mapped = _first_names(dataset, _NAME_MAPPINGS)
    # The mapping says which number a class has. A list of wholly other names is a renaming.
    if listed and mapped and len(listed) == len(mapped) and set(listed).isdisjoint(mapped):
        return listed
    return listed if mapped is None else mapped


def _first_names(dataset: Any, attributes: Sequence[str]) -> list[str] | None:
    """The names in the first of `attributes` that there is; empty if they cannot be numbered."""
    for attribute in attributes:
        given: Any = getattr(dataset, attribute, None)
        if hasattr(given, "__len__") and len(given):
            try:
                names = class_list(given)
            except ValueError:
                return []
            one_an_item = len(set(names)) < len(names) == len(dataset)
            return [] if one_an_item and attribute != "classes" else names
    return None


def _samples(dataset: Any) -> Sequence[tuple[Any, Any]]:
    """The (file, label) pairs of a data set in the manner of torchvision's ImageFolder."""
    samples = getattr(dataset, "samples", None)
    if not (isinstance(samples, list) and samples and len(samples) == len(dataset)):
        return []
    first = samples[0]
    is_pair = isinstance(first, tuple | list) and len(first) == 2
    return samples if is_pair and isinstance(first[0], str | Path) else []


def _contradicts_folders(dataset: Any, rows: Sequence[int]) -> bool:
    """Whether the samples or `class_to_idx` were renumbered, and the other was not."""
    numbers, samples = getattr(dataset, "class_to_idx", {}), _samples(dataset)
    pairs = (samples[row] for row in rows if samples)
    return any(numbers.get(Path(file).parent.name, label) != label for file, label in pairs)


def _named_inner(wrapper: Any, depth: int = _DEEPEST_WRAPPING) -> list[Any]:
    """The data sets among the attributes of `wrapper` that have class names, or wrap some."""
    held: list[Any] = []
    for value in getattr(wrapper, "__dict__", {}).values() if depth else ():
        is_group = isinstance(value, list | tuple) and value and _is_dataset(value[0])
        held += value if is_group else [value]
    return [
        inner
        for inner in filter(_is_dataset, held)
        if _own_classes(inner) or _named_inner(inner, depth - 1)
    ]


def _is_dataset(value: Any) -> bool:
    indexable = all(hasattr(value, name) for name in ("__getitem__", "__len__", "__dict__"))
    return indexable and not isinstance(value, Mapping | type) and not hasattr(value, "ndim")
