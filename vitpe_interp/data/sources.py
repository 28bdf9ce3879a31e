"""Where pixels are kept: a source reads one numbered row at a time, from any thread."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Self, final

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vitpe_interp.data.decoding import decode
from vitpe_interp.data.pixels import PixelRange

Indices = NDArray[np.int64]


def file_digest(path: str | Path) -> bytes:
    """A hash of a file's bytes, which neither its name nor its date enters."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


class Source(ABC):
    """Numbered images. A source can be pickled."""

    @abstractmethod
    def read(self, row: int, pixel_range: PixelRange | None = None) -> Image.Image:
        """The RGB image in `row`, or an `UnreadableImageError`."""

    @abstractmethod
    def name(self, row: int) -> str:
        """What a message calls the image in `row`."""

    def content(self, row: int) -> bytes:
        """Bytes that differ whenever the image in `row` does."""
        return _pixel_bytes(self.read(row))

    def restricted_to(self, rows: Indices) -> Self:
        """A source with the same numbering, of which only `rows` will be read."""
        return self


@final
class FileSource(Source):
    """One file an image."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths

    def read(self, row: int, pixel_range: PixelRange | None = None) -> Image.Image:
        return decode(self.paths[row], self.paths[row], pixel_range)

    def name(self, row: int) -> str:
        return self.paths[row]

    def content(self, row: int) -> bytes:
        return file_digest(self.paths[row])


@final
class ArraySource(Source):
    """Decoded pixels, as (image, height, width, 3)."""

    def __init__(self, pixels: NDArray[np.uint8], title: str) -> None:
        self.pixels = pixels
        self.title = title

    def read(self, row: int, pixel_range: PixelRange | None = None) -> Image.Image:
        return Image.fromarray(self.pixels[row])

    def name(self, row: int) -> str:
        return f"{self.title}, row {row}"

    def content(self, row: int) -> bytes:
        return array_bytes(self.pixels[row])


@final
class SourceWithRange(Source):
    """Another source, whose deep images are read with the range that the user gave."""

    def __init__(self, source: Source, pixel_range: PixelRange) -> None:
        self.source = source
        self.pixel_range = pixel_range

    def read(self, row: int, pixel_range: PixelRange | None = None) -> Image.Image:
        return self.source.read(row, pixel_range or self.pixel_range)

    def name(self, row: int) -> str:
        return self.source.name(row)

    def content(self, row: int) -> bytes:
        """As without the range, unless the range changes the pixels."""
        image = _if_readable(self, row)
        if image is None or image == _if_readable(self.source, row):
            return self.source.content(row)
        return _pixel_bytes(image)

    def restricted_to(self, rows: Indices) -> "SourceWithRange":
        return SourceWithRange(self.source.restricted_to(rows), self.pixel_range)


def _if_readable(source: Source, row: int) -> Image.Image | None:
    try:
        return source.read(row)
    except (OSError, ValueError):
        return None


def _pixel_bytes(image: Image.Image) -> bytes:
    return repr(image.size).encode() + image.tobytes()


def array_bytes(pixels: NDArray[np.uint8]) -> bytes:
    """The content of one image of an array."""
    return repr(pixels.shape).encode() + pixels.tobytes()
