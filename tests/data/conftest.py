import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def write_image(tmp_path):
    """Write a flat grey image, whose level identifies it, at a path under `tmp_path`."""

    def write(name, level=0, size=(8, 6)):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size, (level,) * 3).save(path, "PNG")
        return path

    return write


@pytest.fixture
def levels():
    return lambda images: [image.getpixel((0, 0))[0] for image in images]


@pytest.fixture
def ramp():
    """100 flat images, each at the grey level of its index."""
    return np.arange(100, dtype=np.uint8)[:, None, None, None] * np.ones((6, 8, 3), np.uint8)


@pytest.fixture
def named(levels):
    """The class name of each image, by its grey level."""
    return lambda images: dict(
        zip(levels(images), [images.classes[label] for label in images.labels], strict=True)
    )
