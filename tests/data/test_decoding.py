import re
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from vitpe_interp import load_images
from vitpe_interp.data.decoding import UnreadableImageError


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("L", "PNG"),
        ("LA", "PNG"),
        ("P", "PNG"),
        ("P", "GIF"),
        ("RGBA", "PNG"),
        ("CMYK", "JPEG"),
        ("RGB", "WEBP"),
        ("RGB", "BMP"),
        ("RGB", "TIFF"),
    ],
)
def test_every_mode_and_format_gives_rgb_even_when_misnamed(tmp_path, mode, kind):
    Image.new("RGB", (9, 5), (102, 102, 102)).convert(mode).save(tmp_path / "a.jpg", kind)
    image = load_images(tmp_path)[0]
    assert (image.mode, image.size) == ("RGB", (9, 5))
    np.testing.assert_allclose(np.asarray(image), 102, atol=2)


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.pgm"])
def test_16_bit_grey_keeps_its_tones(tmp_path, name):
    tones = np.arange(256).reshape(16, 16)
    Image.fromarray((tones * 257).astype(np.uint16)).save(tmp_path / name)
    with Image.open(tmp_path / name) as opened:
        for source in (tmp_path / name, opened):
            np.testing.assert_array_equal(np.asarray(load_images(source)[0])[..., 1], tones)


def test_floating_point_grey_is_scaled_or_refused():
    assert load_images(Image.new("F", (4, 4), 0.2))[0].getpixel((0, 0)) == (51, 51, 51)
    with pytest.raises(OSError, match=r"must lie in \[0, 1\]"):
        load_images(Image.new("F", (4, 4), 900.0))[0]


def test_exif_orientation_is_applied_and_the_callers_image_is_kept(tmp_path):
    pixels = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as opened:
        for source in (tmp_path, opened):
            np.testing.assert_array_equal(load_images(source)[0], np.rot90(pixels, -1))
        assert opened.size == (3, 2)


@pytest.mark.parametrize("keep", [0, 10, 900])
def test_a_truncated_file_is_named(tmp_path, keep):
    path = tmp_path / "café 1.JPG"
    Image.effect_noise((64, 64), 50).save(path, "JPEG")
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(UnreadableImageError, match=re.escape(str(path))):
        load_images(tmp_path)[0]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 100_000])
def test_an_oversized_image_is_refused_from_its_header(write_image, side):
    path = write_image("huge.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(UnreadableImageError, match=r"huge\.png.*limit is 150 million pixels"):
        load_images(path)[0]
