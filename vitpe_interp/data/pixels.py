"""From stored values to the 8-bit RGB that a viewer shows."""

from typing import Any

import numpy as np
from jaxtyping import Shaped, UInt8
from PIL import Image

PixelRange = tuple[float, float]  # the stored values of black and of white

MAX_PIXELS = 150_000_000
SIZE_LIMIT = f"the limit is {MAX_PIXELS // 10**6} million pixels"
# Cameras and scanners write up to 14 bits into a 16-bit file, and do not say how many.
_SENSOR_MAXIMUM = 2**14 - 1


class PixelRangeError(ValueError):
    """The values that stand for black and white are not known, or do not fit."""


def require_size(width: int, height: int, state: str = "it has") -> None:
    """Raise if an image of this size is empty or too large to hold."""
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(f"{state} {height:,}×{width:,} pixels, and {SIZE_LIMIT}")


def checked_range(given: Any) -> PixelRange:
    """A user's `pixel_range` as two numbers."""
    ends = np.asarray(given)
    if (
        ends.shape != (2,)
        or ends.dtype.kind not in "iuf"
        or not -np.inf < ends[0] < ends[1] < np.inf
    ):
        raise ValueError(
            "pixel_range is the value of black and the higher value of white, such as (0, 4095), "
            f"not {given!r}."
        )
    return float(ends[0]), float(ends[1])


def evident_range(values: Shaped[np.ndarray, "*pixels channel"]) -> PixelRange:
    """The range that the type and the values of the colours leave no doubt about."""
    colours = _without_alpha(values)
    if found := _usual_range(colours):
        return found
    if colours.dtype.kind == "f":
        doubt = (
            "floating-point pixels must lie in [0, 1]. Leave normalisation to the model's "
            "preprocessing. If they are on another scale, give"
        )
    else:
        doubt = "that does not tell which value is white. Give"
    raise PixelRangeError(
        f"its {colours.dtype.name} values {_extent(colours)}, and {doubt} the values of black and "
        "white, as in pixel_range=(0, 4095) or --pixel-range 0 4095 for 12 bits"
    )


def to_8_bit(
    values: Shaped[np.ndarray, "height width channel"], pixel_range: PixelRange | None
) -> UInt8[np.ndarray, "height width channel"]:
    """Grey or RGB values, with or without alpha, on the scale of 0 to 255."""
    if values.dtype == np.uint8:
        return values
    pixel_range = pixel_range or evident_range(values)
    colours = _without_alpha(values)
    levels = _rescaled(colours, pixel_range)
    if colours.shape == values.shape:
        return levels
    alpha = values[..., -1:]
    return np.concatenate([levels, _rescaled(alpha, _usual_range(alpha) or pixel_range)], axis=-1)


def to_image(levels: UInt8[np.ndarray, "height width channel"]) -> Image.Image:
    """Grey or RGB levels, with or without alpha, as an RGB image."""
    return over_white(Image.fromarray(levels[..., 0] if levels.shape[-1] == 1 else levels))


def over_white(image: Image.Image) -> Image.Image:
    """An 8-bit image as a new RGB one, with white behind whatever is transparent."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    ink = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(ink, mask=ink)
    return page


def _without_alpha(values: Shaped[np.ndarray, "*pixels _"]) -> Shaped[np.ndarray, "*pixels _"]:
    return values[..., :-1] if values.shape[-1] in (2, 4) else values


def _usual_range(values: Shaped[np.ndarray, "..."]) -> PixelRange | None:
    if values.dtype.name == "uint8":
        return 0.0, 255.0
    if values.dtype.name == "uint16":
        return None if 0 < values.max() <= _SENSOR_MAXIMUM else (0.0, 65535.0)
    return (0.0, 1.0) if values.dtype.kind in "bf" and _fits(values, (0.0, 1.0)) else None


def _fits(values: Shaped[np.ndarray, "..."], pixel_range: PixelRange) -> bool:
    black, white = pixel_range
    rounding = 0.49 * (white - black) / 255  # just under half a grey level
    return black - rounding <= float(values.min()) and float(values.max()) <= white + rounding


def _rescaled(
    values: Shaped[np.ndarray, "*shape"], pixel_range: PixelRange
) -> UInt8[np.ndarray, "*shape"]:
    black, white = pixel_range
    if not _fits(values, pixel_range):
        raise PixelRangeError(
            f"its values {_extent(values)}, outside the pixel range of {black:g} to {white:g}. "
            "Give a range that holds them, or clip them first"
        )
    exact = values.astype(np.result_type(values, np.float32))
    return np.asarray(np.rint((exact - black) * (255 / (white - black))), dtype=np.uint8)


def _extent(values: Shaped[np.ndarray, "..."]) -> str:
    return (
        "include NaN"
        if np.isnan(values.max())
        else f"run from {values.min():g} to {values.max():g}"
    )
