"""The image and the label in one item of a data set."""

from bisect import bisect_right
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from vitpe_interp.data.decoding import UnreadableImageError
from vitpe_interp.data.parquet import IMAGE_COLUMNS, label_column


def item_name(dataset: Any, row: int) -> str:
    return f"{type(dataset).__name__}, row {row}"


def item_of(dataset: Any, row: int) -> tuple[Any, Any]:
    """The image in `row`, in whatever form it has, and its class or None."""
    while is_regrouping(dataset):
        dataset, row = locate(dataset, row)
    if is_plain_image_folder(dataset):
        file, label = dataset.samples[row]
        transform = dataset.target_transform
        return Path(file).absolute(), plain(label if transform is None else transform(label))
    try:
        item = dataset[row]
    except (OSError, Image.DecompressionBombError) as error:
        raise UnreadableImageError(f"Cannot read {item_name(dataset, row)}: {error}") from error
    if isinstance(item, tuple | list) and item:
        return item[0], plain(item[1]) if len(item) > 1 else None
    if not isinstance(item, Mapping):
        return item, None
    keys = [key for key in IMAGE_COLUMNS if key in item]
    keys = keys or [key for key, value in item.items() if isinstance(value, Image.Image)]
    if len(keys) != 1:
        raise ValueError(
            f"{item_name(dataset, row)} needs one image, under the key 'image'. "
            f"Its keys are: {', '.join(map(str, item))}."
        )
    return item[keys[0]], plain(item.get(label_column(list(item), class_columns(dataset))))


def plain(label: Any) -> int | str | None:
    """`label` as a number or a name. Masks, boxes and scores are not classes."""
    label = label.item() if getattr(label, "ndim", None) == 0 else label
    return label if isinstance(label, int | str) else None


def is_regrouping(dataset: Any) -> bool:
    """Whether `dataset` is a Subset or a ConcatDataset that passes items on as they are."""
    getter = getattr(type(dataset), "__getitem__", None)
    return getter in (Subset.__getitem__, ConcatDataset.__getitem__)


def locate(dataset: Any, row: int) -> tuple[Any, int]:
    """The data set and the row behind a row of a Subset or a ConcatDataset."""
    if isinstance(dataset, Subset):
        inner: Any = dataset.dataset
        return inner, range(len(inner))[int(dataset.indices[row])]
    part = bisect_right(dataset.cumulative_sizes, row)
    return dataset.datasets[part], row - (dataset.cumulative_sizes[part - 1] if part else 0)


def is_plain_image_folder(dataset: Any) -> bool:
    """Whether the files can be read directly. torchvision's loader drops alpha and depth."""
    transform = getattr(dataset, "transform", None)
    steps = [] if transform is None else getattr(transform, "transforms", [transform])
    return (
        type(dataset).__module__.startswith("torchvision.")
        and getattr(getattr(dataset, "loader", None), "__name__", None) == "default_loader"
        and hasattr(dataset, "samples")
        and all(type(step).__name__ in ("ToTensor", "PILToTensor", "ToImage") for step in steps)
    )


def class_columns(dataset: Any) -> list[str]:
    """The columns of a Hugging Face data set that have class names."""
    features = getattr(dataset, "features", None)
    if not isinstance(features, Mapping):
        return []
    return [name for name, feature in features.items() if hasattr(feature, "names")]
