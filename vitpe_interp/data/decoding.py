"""Turning a file, its bytes, a PIL image or an array into upright 8-bit RGB."""

import io
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

MAX_PIXELS = 150_000_000
_LIMIT = f"the limit is {MAX_PIXELS // 10**6} million pixels"
_CHANNELS = (1, 3, 4)


class UnreadableImageError(OSError):
    """One image cannot be decoded. The message names it."""


def require_size(width: int, height: int, state: str = "it has") -> None:
    """Raise if an image of this size is empty or too large to hold."""
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(f"{state} {height:,}×{width:,} pixels, and {_LIMIT}")


def decode(image: object, name: str) -> Image.Image:
    """`image` as a new RGB image. Any failure is an `UnreadableImageError` that gives `name`."""
    try:
        return _decode(image)
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types on damaged input.
        reason = getattr(error, "strerror", None) or str(error)
        if isinstance(error, UnidentifiedImageError):
            reason = "it is damaged, or in a format that Pillow does not read"
        elif isinstance(error, Image.DecompressionBombError):
            reason = f"it is too large: {_LIMIT}"
        raise UnreadableImageError(f"Cannot read {name}: {reason}.") from error


def _decode(image: object) -> Image.Image:
    if isinstance(image, dict):  # Hugging Face's undecoded form
        image = image.get("bytes") or image.get("path")
    if isinstance(image, bytes) and not image:
        raise ValueError("it holds no image bytes")
    if isinstance(image, bytes | str | os.PathLike):
        with Image.open(io.BytesIO(image) if isinstance(image, bytes) else image) as opened:
            require_size(*opened.size)
            ImageOps.exif_transpose(opened, in_place=True)
            return _to_rgb(opened)
    if isinstance(image, Image.Image):
        require_size(*image.size)
        return _to_rgb(ImageOps.exif_transpose(image))
    if isinstance(image, np.ndarray | Tensor):
        array = _as_numpy(image)
        (pixels,) = as_rgb_stack((_from_unit(array) if array.dtype.kind == "f" else array)[None])
        return Image.fromarray(pixels)
    raise ValueError(f"it holds {type(image).__name__}, not an image")


def _to_rgb(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips deep grey at 255, which turns nearly all of it white.
    if image.mode.startswith("I"):
        grey = np.asarray(image)
        if grey.min() < 0 or grey.max() > 65535:
            raise ValueError("its grey levels do not fit 16 bits")
        image = Image.fromarray(((grey.astype(np.uint32) + 128) // 257).astype(np.uint8))
    elif image.mode == "F":
        image = Image.fromarray(_from_unit(np.asarray(image)))
    elif image.mode == "P":
        image = image.convert("RGBA")
    return image.convert("RGB")


def _from_unit(values: NDArray[Any]) -> NDArray[np.uint8]:
    if not 0 <= values.min() <= values.max() <= 1:
        raise ValueError(
            f"its values run from {values.min():.3g} to {values.max():.3g}, and floating-point "
            "pixels must lie in [0, 1]. Leave normalisation to the model's preprocessing"
        )
    return np.asarray(np.rint(values * 255), dtype=np.uint8)


def _as_numpy(array: NDArray[Any] | Tensor) -> NDArray[Any]:
    return array.numpy(force=True) if isinstance(array, Tensor) else array


def as_rgb_stack(stack: NDArray[Any] | Tensor) -> NDArray[np.uint8]:
    """A view of several images, grey or with channels first or last, as (image, h, w, 3)."""
    if not str(stack.dtype).endswith("uint8"):
        raise ValueError(f"An array of images must be uint8 (0 to 255), not {stack.dtype}.")
    array = _as_numpy(stack)
    if array.ndim == 3:
        array = array[..., None]
    elif array.ndim == 4 and array.shape[1] in _CHANNELS and array.shape[3] != 3:
        array = array.transpose(0, 2, 3, 1)
    if array.ndim != 4 or array.shape[3] not in _CHANNELS or 0 in array.shape[1:]:
        raise ValueError(
            "An array of images is (image, height, width) with 1, 3 or 4 channels second or "
            f"last, not {tuple(stack.shape)}."
        )
    return np.broadcast_to(array[..., :3], (*array.shape[:3], 3))


def as_images(array: NDArray[Any] | Tensor) -> NDArray[np.uint8]:
    """Like `as_rgb_stack`, for an array that may also be a single image."""
    single = array.ndim == 2 or (
        array.ndim == 3 and (array.shape[0] == 3 or array.shape[2] in _CHANNELS)
    )
    return as_rgb_stack(array[None] if single else array)
