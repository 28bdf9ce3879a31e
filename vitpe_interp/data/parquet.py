"""Parquet files in the Hugging Face layout, read in any order with bounded memory."""

import io
import json
import os
import re
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, final

import numpy as np
from PIL import Image

from vitpe_interp.data.decoding import decode
from vitpe_interp.data.images import Images, with_labels
from vitpe_interp.data.pixels import PixelRange
from vitpe_interp.data.sources import Indices, Source

IMAGE_COLUMNS = ("image", "img")
LABEL_COLUMNS = ("label", "labels", "fine_label")
_SPOOL_IN_MEMORY = 64 * 2**20
_ROWS_AT_ONCE = 64
_CLASS_TYPE = re.compile(r"u?int|bool|(large_)?string|dictionary")


class _RowGroup(NamedTuple):
    path: Path
    number: int
    start: int
    file_start: int


@final
class _Spool:
    """Encoded images by row: in memory while they are few, then in a temporary file."""

    def __init__(self, n_rows: int) -> None:
        self.lock = threading.Lock()
        self.spans = np.full((n_rows, 2), -1)
        self.file = tempfile.SpooledTemporaryFile(_SPOOL_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def put(self, slot: int, encoded: bytes) -> None:
        try:
            start = self.file.seek(0, io.SEEK_END)
            self.file.write(encoded)
            self.file.flush()
        except OSError as error:
            raise OSError(
                f"Cannot keep Parquet images in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more room, or take fewer images with a limit."
            ) from error
        self.spans[slot] = start, len(encoded)

    def get(self, slot: int) -> bytes:
        start, size = self.spans[slot].tolist()
        self.file.seek(start)
        return self.file.read(size)


@final
@dataclass(frozen=True, eq=False)
class ParquetSource(Source):
    """Parquet reads whole row groups, so the first read of one spools its `wanted` rows."""

    groups: Sequence[_RowGroup]
    starts: Indices
    column: str
    wanted: Indices
    # One a process: a forked worker must not move its parent's place in the file.
    spools: dict[int, _Spool] = field(default_factory=dict, init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return ParquetSource, (self.groups, self.starts, self.column, self.wanted)

    def restricted_to(self, rows: Indices) -> Self:
        return replace(self, wanted=np.unique(rows))

    def read(self, row: int, pixel_range: PixelRange | None = None) -> Image.Image:
        return decode(self.content(row), self.name(row), pixel_range)

    def name(self, row: int) -> str:
        group = self.groups[self._group_of(row)]
        return f"{group.path}, row {row - group.file_start}"

    def content(self, row: int) -> bytes:
        process = os.getpid()
        spool = self.spools.get(process) or self.spools.setdefault(
            process, _Spool(len(self.wanted))
        )
        slot = int(self.wanted.searchsorted(row))
        with spool.lock:
            if spool.spans[slot, 0] < 0:
                for other, encoded in self._wanted_in(self._group_of(row)):
                    spool.put(other, encoded)
            return spool.get(slot)

    def _group_of(self, row: int) -> int:
        return int(self.starts.searchsorted(row, side="right")) - 1

    def _wanted_in(self, index: int) -> Iterator[tuple[int, bytes]]:
        group = self.groups[index]
        slot, end = self.wanted.searchsorted(self.starts[index : index + 2]).tolist()
        start = group.start
        with _open(group.path) as file:
            for batch in file.iter_batches(
                _ROWS_AT_ONCE, [group.number], [self.column], use_threads=False
            ):
                cells = batch.column(0)
                while slot < end and (offset := int(self.wanted[slot]) - start) < len(cells):
                    cell = cells[offset].as_py()
                    yield slot, (cell["bytes"] if isinstance(cell, dict) else cell) or b""
                    slot += 1
                if slot == end:
                    return
                start += len(cells)
        raise OSError(f"{group.path} has lost rows since it was opened.")


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise OSError(f"Cannot read {path} as Parquet: {error}") from error


def _layout(path: Path, schema: Any) -> tuple[str, str | None, list[str] | None]:
    """The image column, the label column and the class names."""
    encoded = [
        column.name
        for column in schema
        if str(column.type) in ("binary", "large_binary") or "bytes: " in str(column.type)
    ]
    images = [name for name in IMAGE_COLUMNS if name in encoded] or encoded
    if len(images) != 1:
        raise ValueError(
            f"{path} needs one column of encoded images, or one named 'image', and has "
            f"{len(images)}. Its columns are: {', '.join(schema.names)}."
        )
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features", {})
    classes = {name: spec["names"] for name, spec in features.items() if "names" in spec}
    label = label_column(schema.names, list(classes))
    if label is not None and not _CLASS_TYPE.match(str(schema.field(label).type)):
        label = None  # Scores, and lists of boxes or tags, are not classes.
    return images[0], label, classes.get(label)


def label_column(columns: Sequence[str], with_classes: Sequence[str]) -> str | None:
    """The column with a usual name for labels, or else the only one that has class names."""
    usual = next((name for name in LABEL_COLUMNS if name in columns), None)
    return usual or (with_classes[0] if len(with_classes) == 1 else None)


def read_parquet(paths: Sequence[Path], title: str) -> Images:
    """The rows of `paths`, one file after another. Only their labels are read now."""
    groups: list[_RowGroup] = []
    labels: list[Any] = []
    layouts = []
    n_rows = 0
    for path in paths:
        with _open(path) as file:
            layouts.append(_layout(path, file.schema_arrow))
            column, label, classes = layouts[-1]
            if layouts[-1] != layouts[0]:
                raise ValueError(f"{path} and {paths[0]} differ in their columns or classes.")
            file_start = n_rows
            for number in range(file.num_row_groups):
                groups.append(_RowGroup(path, number, n_rows, file_start))
                n_rows += file.metadata.row_group(number).num_rows
            if label is not None:
                labels += file.read([label]).column(0).to_pylist()
    starts = np.array([*(group.start for group in groups), n_rows])
    rows = np.arange(n_rows)
    images = Images(ParquetSource(groups, starts, column, rows), rows, f"the data set {title}")
    return images if label is None else with_labels(images, labels, classes)
