"""The labels of a folder's images: from its metadata files, or else from its subfolders."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from vitpe_interp.data.classes import are_numerals
from vitpe_interp.data.images import Images, with_labels

Place = tuple[str, ...]  # the subfolders on the way to an image

METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")

_OTHER_LABELS = (
    'Or set labels= (--labels) to a table of files and labels, to "folders" if each subfolder is '
    'a class, or to "none".'
)


def with_own_labels(
    images: Images, folder: Path, places: list[Place], metadata: list[Path]
) -> Images:
    """The images of `folder` with the labels that it gives them beyond doubt, if any."""
    if metadata:
        try:
            labels = _from_metadata(metadata, folder, images.names, flat=not any(places))
            if labels is None:
                return images
            if not _numbers_the_subfolders(labels, places):
                return with_labels(images, labels, None)
        except ValueError as error:
            raise ValueError(f"{error} {_OTHER_LABELS}") from error
    elif not any(places):
        return images
    else:
        _require_one_level(folder, places)
    return with_subfolder_labels(images, folder, places)


def with_subfolder_labels(images: Images, folder: Path, places: list[Place]) -> Images:
    """The images of `folder`, each in the class of the subfolder that holds it at any depth."""
    if not any(places):
        raise ValueError(f"{folder} has no subfolders to take classes from.")
    if () in places:
        raise ValueError(
            f"{folder} holds loose images ({Path(images.names[places.index(())]).name}) beside "
            f"folders of images ({max(places)[0]}), so their classes are unclear. Move the loose "
            'images into a class folder, or set labels= (--labels) to a table or to "none".'
        )
    return with_labels(images, [place[0] for place in places], None)


def _from_metadata(
    metadata: list[Path], folder: Path, files: tuple[str, ...], flat: bool
) -> list[Any] | None:
    from vitpe_interp.data import tables  # pandas is slow to import
    from vitpe_interp.data.pairing import by_file, endings, normal_path

    rows: list[tuple[str, Any]] = []
    for path in metadata:
        table = tables.read_table(path)
        labels = tables.labels_of(table, str(path))
        if labels is not None:
            listed = map(normal_path, tables.paths_of(table, path))
            rows += zip(listed, tables.parse_labels(labels), strict=True)
        elif not flat:  # Its labels may have another name, and the subfolders be no classes.
            raise tables.missing_column(table, "label", str(path))
    if not rows and flat:
        return None
    title = " with ".join(map(str, metadata))
    found = by_file(rows, files, title)
    expected = {file for file, _ in rows if file.startswith(f"{normal_path(folder)}/")}
    if absent := sorted(expected.difference(*map(endings, files))):
        raise ValueError(
            f"{title} lists {len(absent):,} files that are not among the images, such as "
            f"{absent[0]}. Restore them, or remove their rows."
        )
    return found


def _numbers_the_subfolders(labels: list[Any], places: list[Place]) -> bool:
    """Whether `labels` are just one number for each named subfolder. Names say more."""
    owners = [place[0] if place else "" for place in places]
    if not all(isinstance(label, int) for label in labels) or "" in owners:
        return False
    n_pairs = len(set(zip(labels, owners, strict=True)))
    return 1 < n_pairs == len(set(labels)) == len(set(owners)) and not are_numerals(owners)


def _require_one_level(folder: Path, places: list[Place]) -> None:
    """Raise if the folders inside the subfolders could just as well be the classes."""
    inner: dict[str, set[str]] = defaultdict(set)
    for place in set(places) - {()}:
        inner[place[0]].update(place[1:2])
    if len(inner) == 1:
        doubtful = [owner for owner, names in inner.items() if names]
    else:
        counts = Counter(name for names in inner.values() for name in names)
        shared = {name for name, count in counts.items() if count > 1}
        doubtful = sorted(o for o, names in inner.items() if len(names) > 1 and names & shared)
    if doubtful:
        raise ValueError(
            f"{folder} may be a level too high: its subfolder {doubtful[0]} holds "
            f"{', '.join(sorted(inner[doubtful[0]])[:3])}, which could be the classes. Pass the "
            f"folder that holds the classes, such as {folder / doubtful[0]}. {_OTHER_LABELS}"
        )
