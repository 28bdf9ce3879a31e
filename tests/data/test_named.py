import pickle
import urllib.error
from types import SimpleNamespace

import einops
import numpy as np
import pytest

from vitpe_interp import load_images


def test_the_sample_is_128_distinct_colour_crops():
    images = load_images()
    assert len({image.tobytes() for image in images}) == len(images) == 128
    assert all(np.ptp(np.asarray(image), axis=2).mean() > 3 for image in images[:10])
    assert "crops of a few photos" in images[:3].description
    assert images.labels is None

    def photos(part):
        return {name.rpartition(" ")[2] for name in part.names}

    rest, held_out = images.split(0.4)
    assert (len(photos(rest) - photos(held_out)), len(photos(held_out))) == (3, 2)
    assert len(photos(images.sample(24))) == 5
    assert pickle.loads(pickle.dumps(images))[7] == load_images("sample")[7]


def patches(images):
    return einops.rearrange(np.stack(list(images)), "n (r h) (c w) k -> n r c (h w) k", h=4, w=4)


def bags(images):
    return [b"".join(sorted(map(bytes, each.reshape(64, -1)))) for each in patches(images)]


def test_every_bag_of_patches_appears_once_a_class_on_one_side():
    train, test = load_images("shapes", split="train"), load_images("shapes", split="test")
    assert not train.augmentable
    parts = [test[:400], *train[:400].split(0.3)]
    seen = set()
    for part in [*parts, train[400:].sample(40)]:
        labels = {}
        for bag, label in zip(bags(part), part.labels, strict=True):
            labels.setdefault(bag, []).append(label)
        assert all(sorted(each) == [0, 1, 2, 3] for each in labels.values())
        assert seen.isdisjoint(labels)
        seen.update(labels)


def test_the_label_is_the_colour_of_the_only_square():
    images = load_images("shapes", split="test")
    palette = np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255], [255, 255, 0]])
    colours = patches(images).mean(axis=3)
    nearest = np.linalg.norm(colours[..., None, :] - palette, axis=-1).argmin(-1)
    windows = np.lib.stride_tricks.sliding_window_view(nearest, (4, 4), axis=(1, 2))
    squares = np.stack([(windows == k).all((3, 4)).any((1, 2)) for k in range(4)], axis=1)
    np.testing.assert_array_equal(squares, np.eye(4)[images.labels])


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_comes_through_torchvision(name, monkeypatch, tmp_path, ramp, levels):
    def fetch(root, train, download):
        assert download
        assert root.is_relative_to(tmp_path)
        data = ramp[:2] if train else ramp[2:4]
        return SimpleNamespace(data=data, targets=[1, 0], classes=["a", "b"])

    def offline(root, train, download):
        raise urllib.error.URLError("no route")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(f"torchvision.datasets.{name.upper()}", fetch)
    test = load_images(name, split="test")
    assert (levels(test), test.labels.tolist(), test.classes) == ([2, 3], [1, 0], ("a", "b"))
    assert levels(load_images(name)) == [0, 1]
    monkeypatch.setattr(f"torchvision.datasets.{name.upper()}", offline)
    with pytest.raises(OSError, match=f"Could not download {name}.*no route"):
        load_images(name)
