import numpy as np
import pytest
from PIL import Image

TINY = """
title = "Étude <b>"
seeds = 2

[data]
source = "données"

[model]
image_size = 16
d_model = 16
n_layers = 2
n_heads = 2
d_mlp = 16

[train]
epochs = 2
batch_size = 8

[runs.plain]
model.pos_encoding = "none"

[runs."appris é"]

[conditions]
permuted = ["PermuteTokens"]

[measure.all]
metrics = ["Loss", { type = "SSDC", site = "ln1_out", layers = [0, 1] }]
conditions = ["intact", "permuted"]

[[claims]]
text = "With no position, a shuffle changes nothing"
value = { metric = "loss", run = "plain", condition = "permuted" }
over = { condition = "intact" }
above = 0.9999
below = 1.0001

[[claims]]
text = "=A loss is negative"
value = { metric = "loss", run = "appris é", condition = "intact" }
below = 0
"""


@pytest.fixture
def write_images():
    def write(folder, splits=("train", "test"), side=16, seed=0):
        rng = np.random.default_rng(seed)
        for path in (folder / split / label for split in splits for label in ("cat", "dog")):
            path.mkdir(parents=True, exist_ok=True)
            for index in range(8):
                pixels = rng.integers(0, 256, (side, side, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(path / f"{index}.png")
        return folder

    return write


@pytest.fixture
def tiny(tmp_path, write_images):
    """A study file that runs in a moment, with its images beside it."""
    write_images(tmp_path / "données")
    path = tmp_path / "tiny.toml"
    path.write_text(TINY, encoding="utf-8")
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
