"""Turning a file, its bytes, a PIL image or an array into upright 8-bit RGB."""

import io
import os
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError
from torch import Tensor

from vitpe_interp.data.axes import as_one_image
from vitpe_interp.data.deep import read_deep_png, read_deep_tiff
from vitpe_interp.data.pixels import (
    SIZE_LIMIT,
    PixelRange,
    PixelRangeError,
    over_white,
    require_size,
    to_8_bit,
    to_image,
)

_PNG_BIT_DEPTH = 24  # its place in the header


class UnreadableImageError(OSError):
    """One image cannot be decoded. The message names it."""


def decode(image: object, name: str, pixel_range: PixelRange | None = None) -> Image.Image:
    """`image` as a new RGB image. Any failure is an `OSError` that gives `name`."""
    try:
        return _decode(image, pixel_range)
    except MemoryError:
        raise
    except PixelRangeError as error:
        # Not an UnreadableImageError, which can be skipped: that would drop just the dark images.
        raise OSError(f"Cannot read {name}: {error}.") from error
    except Exception as error:  # Pillow's decoders raise many types on damaged input.
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        if isinstance(error, UnidentifiedImageError):
            reason = "Pillow does not recognise it as an image"
        elif isinstance(error, Image.DecompressionBombError):
            reason = f"it is too large: {SIZE_LIMIT}"
        raise UnreadableImageError(f"Cannot read {name}: {reason}.") from error


def _decode(image: object, pixel_range: PixelRange | None) -> Image.Image:
    if isinstance(image, dict):  # Hugging Face's undecoded form
        image = image.get("bytes") or image.get("path")
    if isinstance(image, bytes):
        if not image:
            raise ValueError("it holds no image bytes")
        return _decode_file(io.BytesIO(image), pixel_range)
    if isinstance(image, str | os.PathLike):
        with Path(image).open("rb") as file:
            return _decode_file(file, pixel_range)
    if isinstance(image, Image.Image):
        require_size(*image.size)
        _require_sound_tiff(image)
        return _to_rgb(ImageOps.exif_transpose(image), image.format, pixel_range)
    if isinstance(image, np.ndarray | Tensor):
        return to_image(to_8_bit(as_one_image(image), pixel_range))
    raise ValueError(f"it holds {type(image).__name__}, not an image")


def _decode_file(file: IO[bytes], pixel_range: PixelRange | None) -> Image.Image:
    header = file.read(_PNG_BIT_DEPTH + 1)
    file.seek(0)
    if header.startswith(np.lib.format.MAGIC_PREFIX):
        return _decode(np.load(file, allow_pickle=False), pixel_range)
    if header[:4] in TiffImagePlugin.PREFIXES and (deep := read_deep_tiff(file, pixel_range)):
        return deep
    with Image.open(file) as opened:
        require_size(*opened.size)
        if opened.format == "PNG" and header[_PNG_BIT_DEPTH] == 16:
            return read_deep_png(file, pixel_range)
        ImageOps.exif_transpose(opened, in_place=True)
        return _to_rgb(opened, opened.format, pixel_range)


def _to_rgb(image: Image.Image, kind: str | None, pixel_range: PixelRange | None) -> Image.Image:
    if not image.mode.startswith(("I", "F")):
        return over_white(image)
    values = np.asarray(image)[..., None]
    if kind == "PPM" and image.mode == "I":  # Pillow widens a 16-bit PGM to 32 bits.
        values = values.astype(np.uint16)
    return to_image(to_8_bit(values, pixel_range))


def _require_sound_tiff(image: Image.Image) -> None:
    """Raise for an open TIFF whose planes or polarity Pillow gets wrong."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return
    tags = image.tag_v2
    in_planes = tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2 and len(image.getbands()) > 1
    white_is_zero = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
    if max(tags.get(TiffImagePlugin.BITSPERSAMPLE, [1])) > 8 and (in_planes or white_is_zero):
        raise ValueError("Pillow misreads this kind of deep TIFF. Pass its path, not a PIL image")
