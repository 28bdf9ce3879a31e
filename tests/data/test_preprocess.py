import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from vitpe_interp import Preprocessing, load_images
from vitpe_interp.data.preprocess import denormalize, normalize, preprocess
from vitpe_interp.data.resizing import resize_and_crop

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


@pytest.fixture(scope="module")
def photos():
    """Sizes that give odd and even margins, and long sides that round either way."""
    sizes = [(257, 256), (259, 256), (256, 263), (500, 375), (333, 500), (31, 47), (248, 251)]
    return [image.resize(size) for image, size in zip(load_images(), sizes, strict=False)]


@pytest.mark.parametrize(
    ("size", "crop_pct", "crop_mode", "resize", "interpolation"),
    [
        (224, 0.9, "center", 248, "bicubic"),
        (224, 0.875, "center", 256, "bilinear"),
        (96, 1.0, "squash", (96, 96), "bicubic"),
        (96, 1.15, "center", 83, "bicubic"),
    ],
)
def test_it_equals_timm(photos, size, crop_pct, crop_mode, resize, interpolation):
    from timm.data import create_transform

    shared = {"interpolation": interpolation, **IMAGENET}
    oracle = create_transform(size, crop_pct=crop_pct, crop_mode=crop_mode, **shared)
    prep = Preprocessing(resize=resize, crop=(size, size), **shared)
    assert torch.equal(preprocess(photos, prep), torch.stack([oracle(p) for p in photos]))


def test_a_size_that_is_not_square_is_covered_as_timm_does(photos):
    from timm.data import create_transform

    oracle = create_transform((3, 48, 96), crop_pct=0.8, interpolation="bicubic", **IMAGENET)
    prep = Preprocessing(resize=(60, 120), cover=True, crop=(48, 96), **IMAGENET)
    assert torch.equal(preprocess(photos, prep), torch.stack([oracle(p) for p in photos]))


@pytest.mark.parametrize(
    ("checkpoint", "prep"),
    [
        ("google/vit-base-patch16-224", Preprocessing(resize=(224, 224), interpolation="bilinear")),
        (
            "facebook/dinov2-small",
            Preprocessing(resize=256, crop=(224, 224), crop_offset="floor", **IMAGENET),
        ),
    ],
)
def test_it_matches_transformers(photos, checkpoint, prep):
    from transformers import AutoImageProcessor

    x = preprocess(photos, prep)
    for backend, grey_levels in [("pil", 0.01), ("torchvision", 2.01)]:
        processor = AutoImageProcessor.from_pretrained(checkpoint, backend=backend)
        expected = processor(photos, return_tensors="pt").pixel_values
        assert (denormalize(x, prep) - denormalize(expected, prep)).abs().max() * 255 < grey_levels


def test_normalize_round_trips_and_leaves_its_input():
    prep = Preprocessing(resize=4, **IMAGENET)
    pixels = torch.randint(256, (2, 3, 4, 5), dtype=torch.uint8)
    unit = pixels / 255
    assert torch.equal(normalize(unit, prep), normalize(pixels, prep))
    assert torch.equal(unit, pixels / 255)
    torch.testing.assert_close(denormalize(normalize(pixels, prep), prep), unit)
    assert normalize(unit.half(), prep).dtype == torch.float32
    assert normalize(pixels.to("meta"), prep).is_meta


def test_an_array_of_the_right_size_never_meets_pillow(monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(40, 8, 11, 3), dtype=np.uint8)
    prep = Preprocessing(resize=8, crop=(6, 8))
    expected = preprocess([Image.fromarray(each) for each in pixels[::-1]], prep)
    monkeypatch.delattr(Image, "fromarray")
    assert torch.equal(preprocess(load_images(pixels)[::-1], prep), expected)


def test_what_cannot_fit_is_refused():
    many = np.broadcast_to(np.uint8(0), (10**6, 8, 8, 3))
    with pytest.raises(MemoryError, match="1,000,000 images of 1024×1024"):
        preprocess(many, Preprocessing(resize=1024))
    with pytest.raises(OSError, match=r"row 0: once resized.*limit"):
        preprocess(Image.new("RGB", (20_000, 1)), Preprocessing(resize=224))
    with pytest.raises(ValueError, match="not mode L"):
        resize_and_crop(Image.new("L", (8, 8)), Preprocessing(resize=8))


def test_slow_libraries_are_not_imported():
    code = (
        "import sys, vitpe_interp.data.preprocess, vitpe_interp.data.labels;"
        "print({'torchvision', 'timm', 'pyarrow', 'skimage'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
