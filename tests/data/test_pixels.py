"""Transparency, depth and arrays, against values that the tests plant."""

import io
import pickle
import shutil
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
import torch
from PIL import Image

from vitpe_interp import Preprocessing, load_images
from vitpe_interp.data.batches import batches

RGBA = np.random.default_rng(0).integers(256, size=(6, 7, 4), dtype=np.uint8)
RGB, GREY, ALPHA = RGBA[..., :3], RGBA[..., :1], RGBA[..., 3:]
LA = RGBA[..., [0, 3]]


def deep(levels, white=65535):
    return np.rint(levels * (white / 255)).astype(np.uint16)


def on_white(colours):
    return np.rint(colours * (ALPHA / 255) + (255 - ALPHA))


def assert_shows(source, expected, atol=0, **options):
    shown = np.asarray(load_images(source, **options)[0], dtype=int)
    np.testing.assert_allclose(shown, np.broadcast_to(expected, (*expected.shape[:2], 3)), 0, atol)


def write_deep_png(path, values, extra=b""):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, [0, 4, 2, 6][channels - 1], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    key = chunk(b"tRNS", extra) if extra else b""
    body = chunk(b"IHDR", header) + key + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    return path


def write_lzw_tiff(path, values, **options):
    """tifffile writes the tags around a strip that Pillow has compressed as plain bytes."""
    flat = Image.fromarray(values.reshape(len(values), -1).view(np.uint8))
    flat.save(buffer := io.BytesIO(), "TIFF", compression="tiff_lzw")
    tags = Image.open(buffer).tag_v2
    strip = buffer.getvalue()[tags[273][0] :][: tags[279][0]]
    tifffile.imwrite(
        path, iter([strip]), shape=values.shape, dtype=values.dtype, compression="zlib", **options
    )
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tiff.pages.first.tags["Compression"].overwrite(5)


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.webp"])
def test_transparency_lies_over_white(tmp_path, name):
    Image.fromarray(RGBA).save(tmp_path / name, lossless=True)
    channels_first = torch.from_numpy(RGBA).permute(2, 0, 1)
    for source in (tmp_path, Image.fromarray(RGBA), RGBA, [channels_first], RGBA / 255, deep(RGBA)):
        assert_shows(source, on_white(RGB))


def test_transparency_of_grey_and_of_palettes(tmp_path):
    Image.fromarray(LA).save(tmp_path / "la.png")
    assert_shows(tmp_path / "la.png", on_white(GREY))
    indexed = Image.frombytes("P", (7, 6), bytes(range(42)))
    indexed.putpalette(RGB.tobytes())
    indexed.save(tmp_path / "p.png", transparency=ALPHA.tobytes())
    assert_shows(tmp_path / "p.png", on_white(RGB))


def test_one_transparent_colour(tmp_path):
    expected = np.array([[[255], [90]]])
    grey = Image.frombytes("L", (2, 1), bytes([0, 90]))
    for name, image, key in [
        ("a.gif", grey, 0),
        ("a.png", grey, 0),
        ("b.png", grey.convert("RGB"), (0, 0, 0)),
    ]:
        image.save(tmp_path / name, transparency=key)
        assert_shows(tmp_path / name, expected)
    values = deep(np.array([[[0], [90]]]))
    assert_shows(write_deep_png(tmp_path / "c.png", values, b"\0\0"), expected)


def test_image_folders_show_the_same_pixels_when_wrapped(tmp_path):
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import Compose, ToTensor

    (tmp_path / "ink").mkdir()
    Image.fromarray(RGBA).save(tmp_path / "ink/a.png")
    assert_shows(torch.utils.data.Subset(ImageFolder(tmp_path), [0]), on_white(RGB))
    assert_shows(ImageFolder(tmp_path, Compose([ToTensor()])), on_white(RGB))


PREMULTIPLIED = np.dstack([RGB * (ALPHA / 255), ALPHA])
PLANES = {"photometric": "rgb", "planarconfig": "separate"}


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (deep(RGB), {}, RGB),
        (deep(RGB).transpose(2, 0, 1), PLANES, RGB),
        (RGB.transpose(2, 0, 1), PLANES, RGB),
        (deep(RGBA).transpose(2, 0, 1), PLANES | {"compression": "zlib"}, on_white(RGB)),
        (deep(PREMULTIPLIED), {"photometric": "rgb", "extrasamples": [1]}, on_white(RGB)),
        (deep(LA), {"photometric": "minisblack", "extrasamples": [2]}, on_white(GREY)),
        (deep(255 - GREY[..., 0]), {"photometric": "miniswhite", "byteorder": ">"}, GREY),
        (255 - GREY[..., 0], {"photometric": "miniswhite"}, GREY),
        (1 - GREY[..., 0] / 255, {"photometric": "miniswhite"}, GREY),
        (np.float32(RGB / 255), {"photometric": "rgb", "tile": (16, 16), "bigtiff": True}, RGB),
        (deep(RGB), {"extratags": [(274, "H", 1, 6)]}, np.rot90(RGB, -1)),
    ],
)
def test_tiffs_keep_their_planes_polarity_and_orientation(tmp_path, values, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    assert_shows(tmp_path, expected, atol=1)


@pytest.mark.parametrize(
    ("levels", "options", "expected"),
    [
        (RGB, {"photometric": "rgb"}, RGB),
        (RGBA, {"photometric": "rgb", "extrasamples": [2]}, on_white(RGB)),
        (PREMULTIPLIED, {"photometric": "rgb", "extrasamples": [1]}, on_white(RGB)),
        (255 - GREY[..., 0], {"photometric": "miniswhite"}, GREY),
        (GREY[..., 0], {"extratags": [(274, "H", 1, 6)]}, np.rot90(GREY, -1)),
        (RGB, {"extratags": [(274, "H", 1, 6)]}, np.rot90(RGB, -1)),
    ],
)
def test_deep_tiffs_compressed_with_lzw(tmp_path, levels, options, expected):
    write_lzw_tiff(tmp_path / "a.tif", np.ascontiguousarray(deep(levels, 4095)), **options)
    assert_shows(tmp_path, expected, atol=1, pixel_range=(0, 4095))


@pytest.mark.parametrize(
    ("levels", "expected"), [(GREY, GREY), (LA, on_white(GREY)), (RGB, RGB), (RGBA, on_white(RGB))]
)
def test_deep_pngs(tmp_path, levels, expected):
    assert_shows(write_deep_png(tmp_path / "a.png", deep(levels)), expected)
    path = write_deep_png(tmp_path / "a.png", deep(levels, 1023))
    assert_shows(path, expected, pixel_range=(0, 1023))
    with pytest.raises(OSError, match=r"a\.png.*--pixel-range"):
        load_images(path)[0]


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (np.zeros((5, 6, 7), np.uint8), {}, "stack of 5 pages"),
        (deep(RGB).transpose(2, 0, 1), {"imagej": True}, "stack of 3 pages"),
        (deep(RGB), {"photometric": "minisblack", "planarconfig": "contig"}, "not grey or RGB"),
    ],
)
def test_tiffs_that_are_not_one_picture_are_refused(tmp_path, values, options, message):
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    with pytest.raises(OSError, match=message):
        load_images(tmp_path)[0]


def test_a_tiff_that_pillow_has_misread_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", deep(GREY[..., 0]), photometric="miniswhite")
    with Image.open(tmp_path / "a.tif") as image, pytest.raises(OSError, match="Pass its path"):
        load_images(image)[0]


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [("u2", 0, 4080), ("u2", 0, 255), ("i2", -1020, 1020), ("i4", 0, 255), ("f4", 0, 255)],
)
def test_a_range_in_doubt_is_asked_for_and_then_used(tmp_path, dtype, black, white):
    values = (black + GREY[..., 0] * ((white - black) / 255)).round().astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", values)
    np.save(tmp_path / "a.npy", values)
    pq.write_table(pa.table({"image": [(tmp_path / "a.tif").read_bytes()]}), tmp_path / "a.parquet")
    files = [tmp_path / name for name in ("a.tif", "a.npy", "a.parquet")]
    for source in (*files, [tmp_path / "a.npy"], values, [values], Image.fromarray(values)):
        with pytest.raises((OSError, ValueError), match="pixel_range="):
            load_images(source)[0]
        assert_shows(source, GREY, pixel_range=(black, white))
        with pytest.raises((OSError, ValueError), match="outside the pixel range"):
            load_images(source, pixel_range=(black, white / 2))[0]


def test_a_range_in_doubt_cannot_be_skipped(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", deep(RGB, 4095))
    with pytest.raises(OSError, match="pixel_range="):
        list(batches(load_images(tmp_path), Preprocessing(resize=4), 1, on_unreadable=print))


@pytest.mark.parametrize("pixel_range", [4095, (1, 1), (0, 1, 2), ("0", "9"), (0, np.inf)])
def test_a_range_is_two_rising_numbers(pixel_range):
    with pytest.raises(ValueError, match="pixel_range is the value of black"):
        load_images(RGB, pixel_range=pixel_range)


def test_a_range_enters_the_fingerprint_only_where_it_changes_pixels(tmp_path):
    def fingerprints(source, *ranges):
        return {load_images(source, pixel_range=each).fingerprint for each in ranges}

    Image.fromarray(RGB).save(tmp_path / "a.png")
    assert_shows(tmp_path, RGB, pixel_range=(0, 4095))
    assert len(fingerprints(tmp_path, None, (0, 4095))) == 1
    tifffile.imwrite(tmp_path / "b.tif", deep(RGB))
    for source in (tmp_path, deep(RGB)):
        assert len(fingerprints(source, None, (0, 65535))) == 1
        assert len(fingerprints(source, None, (0, 70000), (0, 80000))) == 3
    opaque = np.dstack([RGB, np.full_like(ALPHA, 255)])
    assert fingerprints(opaque, None) == fingerprints(RGB, None)


def test_float_arrays_tensors_and_npy_files(tmp_path):
    stack = np.stack([RGB, RGB // 8])
    tensor = torch.from_numpy(stack).permute(0, 3, 1, 2) / 255
    np.save(tmp_path / "a.npy", stack)
    np.save(tmp_path / "b.npy", tensor.numpy())
    # The dark image of the 16-bit stack takes its range from the bright one.
    sources = [tensor.requires_grad_(), stack / 255, deep(stack), *tmp_path.iterdir()]
    for source in sources:
        images = pickle.loads(pickle.dumps(load_images(source)))
        (batch,) = batches(images, Preprocessing(resize=(6, 7)), 2)
        np.testing.assert_array_equal(batch.pixels.permute(0, 2, 3, 1), stack)
    assert_shows(tensor.bfloat16(), RGB, atol=1)
    with pytest.raises(ValueError, match="include NaN"):
        load_images(np.where(stack > 9, stack / 255, np.nan))


class TouchesWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_npy_files_are_never_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", np.array([TouchesWhenUnpickled(tmp_path / "ran")]))
    for source in (tmp_path / "a.npy", [tmp_path / "a.npy"]):
        with pytest.raises((ValueError, OSError), match=r"a\.npy.*[Oo]bject"):
            load_images(source)[0]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "shape", [(3, 28, 28), (4, 28, 28), (64, 64, 2), (64, 48, 13), (2, 3, 8, 3), (2, 4, 8, 1)]
)
def test_a_shape_with_two_readings_is_refused(shape):
    with pytest.raises(ValueError, match=r"may (be|come)"):
        load_images(np.zeros(shape, np.uint8))


def test_the_added_axis_settles_a_shape():
    planes = RGB.transpose(2, 0, 1)
    assert_shows(planes[None], RGB)
    assert_shows(RGB[None, :4], RGB[:4])
    assert_shows(planes[:, None], GREY)


def test_a_sound_archive_is_called_an_archive(tmp_path, write_image):
    folder = write_image("photos/a.png").parent
    np.savez(tmp_path / "x.npz", RGB)
    made = [shutil.make_archive(tmp_path / "x", kind, folder) for kind in ("zip", "tar", "gztar")]
    for path in (*made, tmp_path / "x.npz"):
        with pytest.raises(ValueError, match=r"is an archive\. Unpack it"):
            load_images(path)
