"""A checkpoint's resize and centre crop, as timm and transformers do them."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import UInt8
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from vitpe_interp.config import Preprocessing, height_width
from vitpe_interp.data.decoding import UnreadableImageError
from vitpe_interp.data.images import Images
from vitpe_interp.data.pixels import require_size
from vitpe_interp.data.sources import ArraySource, Indices


def _resized(height: int, width: int, prep: Preprocessing) -> tuple[int, int]:
    if isinstance(prep.resize, Sequence):
        wanted = height_width(prep.resize)
        shrink = min(height / wanted[0], width / wanted[1])
        return (round(height / shrink), round(width / shrink)) if prep.cover else wanted
    short = min(height, width)
    return prep.resize * height // short, prep.resize * width // short


def _crop(pixels: NDArray[np.uint8], prep: Preprocessing) -> NDArray[np.uint8]:
    """The centre of (..., height, width, 3), padded with black where the crop is the larger."""
    if prep.crop is None:
        return pixels
    windows, padding = [], []
    for side, wanted, over in zip(pixels.shape[-3:-1], prep.crop, prep.overhang, strict=True):
        margin, lack = max(side - wanted - over, 0), max(wanted - side, 0)
        start = round(margin / 2) if prep.crop_offset == "round" else margin // 2
        windows.append(slice(start, start + wanted))
        padding.append((lack // 2, lack - lack // 2))
    pixels = pixels[..., windows[0], windows[1], :]
    if padding == [(0, 0), (0, 0)]:
        return pixels
    return np.pad(pixels, [(0, 0)] * (pixels.ndim - 3) + padding + [(0, 0)])


def resize_and_crop(image: Image.Image, prep: Preprocessing) -> UInt8[Tensor, "3 height width"]:
    """An RGB image at the size that the model takes."""
    if image.mode != "RGB":
        raise ValueError(f"Expected an RGB image, not mode {image.mode}. load_images converts it.")
    height, width = _resized(image.height, image.width, prep)
    if (width, height) != image.size:
        require_size(width, height, "once resized it would have")
        image = image.resize((width, height), Image.Resampling[prep.interpolation.upper()])
    return torch.from_numpy(_crop(np.asarray(image), prep).transpose(2, 0, 1).copy())


def prepare_one(images: Images, index: int, prep: Preprocessing) -> UInt8[Tensor, "3 height width"]:
    """`resize_and_crop` of one of `images`, with its name in any error."""
    image = images[index]
    try:
        return resize_and_crop(image, prep)
    except ValueError as error:
        raise UnreadableImageError(f"Cannot read {images.names[index]}: {error}.") from error


def is_ready(images: Images, prep: Preprocessing) -> bool:
    """Whether `images` are an array that needs no resize, and so no Pillow."""
    if not isinstance(images.source, ArraySource):
        return False
    height, width = images.source.pixels.shape[1:3]
    return _resized(height, width, prep) == (height, width)


def take_ready(images: Images, ids: Indices, prep: Preprocessing) -> UInt8[Tensor, "batch 3 h w"]:
    """The cropped pixels of images for which `is_ready` holds, still channels-last in memory."""
    assert isinstance(images.source, ArraySource)
    pixels = _crop(images.source.pixels[images.rows[ids]], prep)
    return torch.from_numpy(np.ascontiguousarray(pixels)).permute(0, 3, 1, 2)
