"""Images from an array, a tensor or a .npy file."""

from functools import cached_property
from pathlib import Path
from typing import final

import numpy as np
from jaxtyping import Shaped
from PIL import Image

from vitpe_interp.data.axes import Array, as_stack
from vitpe_interp.data.images import Images
from vitpe_interp.data.pixels import PixelRange, PixelRangeError, evident_range, to_8_bit, to_image
from vitpe_interp.data.sources import ArraySource, Source, array_bytes


@final
class RawArraySource(Source):
    """Values that are deeper than 8 bits or have alpha, and are converted as they are read."""

    def __init__(
        self, values: Shaped[np.ndarray, "image height width channel"], title: str
    ) -> None:
        self.values = values
        self.title = title

    @cached_property
    def own_range(self) -> PixelRange:
        """One range for the whole array, because a dark image alone would not tell it."""
        return evident_range(self.values)

    def read(self, row: int, pixel_range: PixelRange | None = None) -> Image.Image:
        try:
            return to_image(to_8_bit(self.values[row], pixel_range or self.own_range))
        except PixelRangeError as error:
            what = self.name(row) if pixel_range else f"the {self.title}"
            raise ValueError(f"Cannot read {what}: {error}.") from None

    def name(self, row: int) -> str:
        return f"{self.title}, row {row}"

    def content(self, row: int) -> bytes:
        return array_bytes(np.asarray(self.read(row)))


def read_array(array: Array, title: str = "array", description: str = "an array") -> Images:
    """The images in `array`, which is not copied."""
    stack = as_stack(array)
    source: Source
    if stack.dtype == np.uint8 and stack.shape[-1] in (1, 3):
        source = ArraySource(np.broadcast_to(stack, (*stack.shape[:3], 3)), title)
    else:
        source = RawArraySource(stack, title)
    return Images(source, np.arange(len(stack)), description)


def read_npy(path: Path) -> Images:
    """The images in a .npy file, which stay on disk until they are read."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")  # This never unpickles.
    except (ValueError, EOFError) as error:
        raise ValueError(
            f"Cannot read {path}: {str(error).rstrip('.')}. Save one array of numbers with "
            "numpy.save, or images of different sizes as files."
        ) from error
    return read_array(np.asarray(array), f"file {path}", f"the file {path.name}")
