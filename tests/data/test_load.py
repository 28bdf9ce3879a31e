import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from vitpe_interp import load_images


def test_a_messy_flat_folder(tmp_path, write_image, levels):
    for level, name in enumerate(["a b.JPG", "b.jpeg", "é.png"]):
        write_image(name, level, size=(5 + level, 9))
    write_image(".ipynb_checkpoints/a.png")
    for name in (".DS_Store", "._b.jpeg", "README.md", "notes.csv"):
        (tmp_path / name).write_text("not an image")
    images = pickle.loads(pickle.dumps(load_images(str(tmp_path))))
    assert levels(images) == [0, 1, 2]
    assert (images.labels, images.classes, images.groups) == (None, None, None)
    assert images.names[2] == str(tmp_path / "é.png")


def test_class_folders_may_nest_and_be_links(tmp_path, write_image, levels):
    write_image("data/train/a.png", 2)
    write_image("data/cat/2024/a.png", 0)
    (tmp_path / "data/dog").symlink_to(write_image("elsewhere/a.png", 1).parent)
    images = load_images(tmp_path / "data")
    assert images.classes == ("cat", "dog", "train")
    assert levels(images) == images.labels.tolist() == [0, 1, 2]


def test_split_folders(tmp_path, write_image, levels):
    write_image("train/cat/a.png", 1)
    write_image("val/cat/a.png", 2)
    assert levels(load_images(tmp_path, split="val")) == [2]
    with pytest.raises(ValueError, match="Choose a split from: train, val"):
        load_images(tmp_path)
    with pytest.raises(ValueError, match="Did you mean 'val'"):
        load_images(tmp_path, split="valid")
    (tmp_path / "val").rename(tmp_path / "holdout")
    with pytest.raises(ValueError, match="Choose a split from: holdout, train"):
        load_images(tmp_path)


def test_unclear_folders_are_refused(tmp_path, write_image):
    with pytest.raises(ValueError, match="holds no images"):
        load_images(tmp_path)
    write_image("loose.png")
    with pytest.raises(ValueError, match="does not apply"):
        load_images(tmp_path, split="train")
    write_image("cat/a.png")
    with pytest.raises(ValueError, match=r"loose images \(loose.png\)"):
        load_images(tmp_path)
    (tmp_path / "train.parquet").touch()
    with pytest.raises(ValueError, match="both Parquet"):
        load_images(tmp_path)


def test_files_lists_and_pil_images(write_image, levels):
    a, b = write_image("a.png", 1), write_image("b.png", 2)
    pil = Image.new("L", (4, 4), 3)
    assert levels(load_images(a)) == [1]
    assert levels(load_images([b, str(a)])) == [2, 1]
    assert levels(load_images(a.parent.glob("b.*"))) == [2]
    assert levels(load_images(pil)) == [3]
    assert levels(load_images([pil, a])) == [3, 1]
    images = load_images(a)
    assert load_images(images) is images


def test_a_path_wins_over_a_name_and_outlives_a_chdir(tmp_path, write_image, levels, monkeypatch):
    write_image("shapes/a.png", 7)
    monkeypatch.chdir(tmp_path)
    images = load_images("shapes")
    monkeypatch.chdir(tmp_path.parent)
    assert levels(images) == [7]


def test_arrays_in_every_layout():
    pixels = np.random.default_rng(0).integers(256, size=(2, 5, 7, 3), dtype=np.uint8)
    tensor = torch.from_numpy(pixels).permute(0, 3, 1, 2)
    for source in (pixels, tensor, tensor.numpy(), pixels[1], tensor[1][None], list(tensor)):
        np.testing.assert_array_equal(load_images(source)[-1], pixels[1])
    for source in (pixels[..., 0], tensor[:, :1], pixels[1, ..., 0]):
        np.testing.assert_array_equal(load_images(source)[-1], pixels[1][..., [0, 0, 0]])


def test_labels_may_be_names(ramp):
    images = load_images(ramp[:3], labels=["dog", "cat", "dog"])
    assert (images.classes, images.labels.tolist()) == (("cat", "dog"), [1, 0, 1])
    images = load_images(ramp[:2], labels=["dog", "cat"], classes=["dog", "cat"])
    assert images.labels.tolist() == [0, 1]


TWO = np.zeros((2, 5, 5, 3), np.uint8)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("cifar-10", {}, "no file or folder.*cifar10"),
        (["missing.png"], {}, r"no file .*missing\.png"),
        ("", {}, "empty"),
        ([], {}, "no images"),
        (3, {}, "from int"),
        (TWO - 0.5, {}, "Leave normalisation"),
        (np.zeros((2, 5, 5, 5), np.uint8), {}, r"shape \(2, 5, 5, 5\)"),
        (TWO, {"split": "test"}, "does not apply"),
        ("shapes", {"split": "val"}, "train, test"),
        (TWO, {"limit": 0}, "limit must be"),
        (TWO, {"labels": [0]}, "1 labels for 2 images"),
        (TWO, {"labels": [0.5, 1]}, "not a whole number"),
        (TWO, {"labels": [0, -2]}, "row 1 has the label -2"),
        (TWO, {"labels": [1, 2], "classes": ["a", "b"]}, "0 to 1"),
        (TWO, {"labels": ["cat", "dgo"], "classes": ["cat", "dog"]}, "Did you mean 'dog'"),
        (TWO, {"classes": ["a"]}, "needs labels"),
    ],
)
def test_bad_input_gets_a_message(source, options, message):
    with pytest.raises((ValueError, OSError), match=message):
        load_images(source, **options)


class Counting:
    def __init__(self, ramp, item=lambda image, label: (image, label)):
        self.ramp, self.item, self.reads = ramp, item, 0

    def __len__(self):
        return len(self.ramp)

    def __getitem__(self, row):
        if isinstance(row, str):
            return torch.arange(len(self)) % 2
        self.reads += 1
        return self.item(Image.fromarray(self.ramp[row]), row % 2)


def test_exposed_labels_are_used_without_decoding_every_image(ramp, levels):
    vision = Counting(ramp)
    vision.targets, vision.classes = torch.arange(100) % 2, ["even", "odd"]
    hub = Counting(ramp, lambda image, label: {"img": image, "fine_label": label})
    hub.features = {"img": None, "fine_label": SimpleNamespace(names=["even", "odd"])}
    subset = torch.utils.data.Subset(vision, range(1, 99))
    for source, options in [(vision, {}), ({"test": hub}, {"split": "test"}), (subset, {})]:
        vision.reads = hub.reads = 0
        images = load_images(source, **options)
        assert vision.reads + hub.reads < 20
        assert images.classes == ("even", "odd")
        assert images.labels.tolist() == [level % 2 for level in levels(images)]


def test_items_have_the_last_word_on_labels(ramp):
    relabelled = Counting(ramp[:4], lambda image, label: (image, 1 - label))
    relabelled.targets, relabelled.classes = [0, 1, 0, 1], ["even", "odd"]
    images = load_images(relabelled)
    assert (images.labels.tolist(), images.classes) == ([1, 0, 1, 0], ("0", "1"))
    assert load_images(Counting(ramp, lambda image, _: (image, image))).labels is None


def test_torchvision_data_sets(tmp_path, write_image, levels):
    from torchvision import datasets, transforms

    write_image("cat/a.png", 10)
    path = write_image("dog/a.png", 200)
    for transform in (None, transforms.ToTensor()):
        images = load_images(datasets.ImageFolder(tmp_path, transform))
        assert levels(images) == [10, 200]
        assert (images.labels.tolist(), images.classes) == ([0, 1], ("cat", "dog"))
    assert load_images(datasets.ImageFolder(tmp_path)).names[1] == str(path)
    shifted = load_images(datasets.ImageFolder(tmp_path, target_transform=lambda y: y + 5))
    assert (shifted.labels.tolist(), shifted.classes) == ([5, 6], None)
    normalised = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    with pytest.raises(OSError, match="Leave normalisation"):
        load_images(datasets.ImageFolder(tmp_path, normalised))[0]
