"""Files of more than 8 bits a channel, which Pillow's own conversion clips or misreads."""

import sys
from typing import IO, Any

import numpy as np
from jaxtyping import Shaped
from PIL import ExifTags, Image, ImageOps

from vitpe_interp.data.pixels import PixelRange, require_size, to_8_bit, to_image

_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def read_deep_png(file: IO[bytes], pixel_range: PixelRange | None) -> Image.Image:
    """A PNG of 16 bits a channel."""
    values, image = _pillow_values(file), Image.open(file)
    levels = to_8_bit(values, pixel_range)
    if "transparency" in image.info:  # the one colour that is transparent
        levels[(values == image.info["transparency"]).all(axis=-1)] = 255
    return _upright(to_image(levels), image.getexif().get(ExifTags.Base.Orientation, 1))


def read_deep_tiff(file: IO[bytes], pixel_range: PixelRange | None) -> Image.Image | None:
    """A TIFF of one image, or None if it has 8 bits or fewer, which Pillow reads well."""
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        # Pages of other sizes are previews.
        full_size = [series for series in tiff.series if series.keyframe.shape == page.shape]
        if (n_pages := sum(series.size for series in full_size) // page.size) > 1:
            raise ValueError(
                f"it is a stack of {n_pages} pages, which may be channels, slices or frames. "
                "Save each image as a file of its own"
            )
        if page.bitspersample <= 8 and page.sampleformat == tifffile.SAMPLEFORMAT.UINT:
            return None
        require_size(page.imagewidth, page.imagelength)
        colours = tifffile.PHOTOMETRIC(page.photometric).name
        extra = [tifffile.EXTRASAMPLE(sample).name for sample in page.extrasamples]
        if colours not in ("MINISBLACK", "MINISWHITE", "RGB") or "UNSPECIFIED" in extra:
            raise ValueError(
                f"its {page.samplesperpixel} channels are not grey or RGB. Save it as one of those"
            )
        orientation = page.tags.valueof("Orientation", 1)
        # tifffile leaves LZW and packed bits to an optional package. Pillow misreads planes.
        built_in = (
            page.compression in tifffile.TIFF.DECOMPRESSORS
            and page.predictor != tifffile.PREDICTOR.FLOATINGPOINT
            and page.bitspersample % 8 == 0
        )
        if page.axes == "SYX":
            values = np.moveaxis(page.asarray(), 0, -1)
        elif built_in:
            values = np.atleast_3d(page.asarray())
        else:
            values, orientation = _pillow_values(file), 1  # Pillow has turned it.
    if page.bitspersample % 8:
        pixel_range = pixel_range or (0.0, 2.0**page.bitspersample - 1)
    levels = to_8_bit(values, pixel_range)
    if colours == "MINISWHITE":
        levels[..., 0] = 255 - levels[..., 0]
    if extra == ["ASSOCALPHA"]:  # The colours are multiplied by alpha already.
        levels = np.minimum(levels[..., :-1], levels[..., -1:]) + (255 - levels[..., -1:])
    return _upright(to_image(levels), orientation)


def _pillow_values(file: IO[bytes]) -> Shaped[np.ndarray, "height width channel"]:
    image = Image.open(file)
    if len(image.getbands()) == 1:
        return np.asarray(image)[..., None]
    # Pillow keeps the high byte of a 16-bit colour. Told the other byte order, it keeps the low.
    args: Any = image.tile[0].args
    layout = args if isinstance(args, str) else args[0]
    if layout == "LA;16B":
        return _unpacked(file, "RGBA").view(">u2")
    layout = layout.replace("a", "A")  # Premultiplied colours stay as they are stored.
    low = _unpacked(file, layout[:-1] + _OTHER_BYTE_ORDER[layout[-1]])
    return np.asarray(_unpacked(file, layout).astype(np.uint16) << 8 | low)


def _unpacked(file: IO[bytes], layout: str) -> Shaped[np.ndarray, "height width channel"]:
    image: Any = Image.open(file)
    image.tile = [
        tile._replace(args=layout if isinstance(tile.args, str) else (layout, *tile.args[1:]))
        for tile in image.tile
    ]
    return np.asarray(image)


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    image.getexif()[ExifTags.Base.Orientation] = int(orientation)
    return ImageOps.exif_transpose(image)
