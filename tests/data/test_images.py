import pickle
import shutil

import numpy as np
import pytest
import torch

from vitpe_interp import load_images


@pytest.fixture
def images(ramp):
    return load_images(ramp, labels=np.arange(100) // 10)


@pytest.mark.parametrize(
    "index",
    [
        slice(5, 60, 50),
        [5, -45],
        (5, 55),
        range(5, 60, 50),
        np.array([5, 55], np.uint8),
        torch.tensor([5, 55]),
        np.arange(100) % 50 == 5,
    ],
)
def test_a_selection_keeps_pixels_labels_and_names_together(images, levels, index):
    chosen = pickle.loads(pickle.dumps(images[index]))
    assert levels(chosen) == [5, 55]
    assert chosen.labels.tolist() == [0, 5]
    assert chosen.labels.dtype == np.int64
    assert chosen.names == ("array, row 5", "array, row 55")


def test_single_indices_and_bad_indices(images, levels):
    assert levels(images[i] for i in (3, np.int64(4), torch.tensor(5), -1)) == [3, 4, 5, 99]
    assert len(images[[]]) == 0
    for index in (100, -101, [0, 100]):
        with pytest.raises(IndexError, match="among 100"):
            images[index]
    for index in ([0.5], [True, False], [[1]]):
        with pytest.raises(ValueError, match="whole numbers"):
            images[index]


def test_a_sample_is_seeded_and_is_not_the_first_images(images, levels):
    sample = levels(images.sample(20))
    assert sample == levels(load_images(images, limit=20)) != levels(images.sample(20, seed=1))
    assert len(set(sample)) == 20
    assert len(set(images.sample(20).labels)) > 5
    assert len(images.sample(500)) == 100


def test_a_split_is_a_seeded_partition(images, levels):
    rest, held_out = images.split(0.2)
    assert sorted(levels(rest) + levels(held_out)) == list(range(100))
    assert len(held_out) == 20
    assert len(set(held_out.labels)) > 5
    assert levels(held_out) == levels(images.split(0.2)[1]) != levels(images.split(0.2, 1)[1])
    assert [len(part) for part in images[:2].split(0.01)] == [1, 1]
    with pytest.raises(ValueError, match="needs 2 images"):
        images[:1].split(0.5)
    with pytest.raises(ValueError, match="between 0 and 1"):
        images.split(20)


def test_a_fingerprint_follows_content_order_and_labels(images, ramp):
    edited = ramp.copy()
    edited[57, 3, 3, 1] += 1
    others = [
        images[::-1],
        images[1:],
        load_images(ramp),
        load_images(images, labels=np.arange(100) % 10),
        load_images(images, classes=list("abcdefghij")),
        load_images(edited, labels=images.labels),
    ]
    assert len({each.fingerprint for each in [images, *others]}) == 7
    assert load_images(ramp.copy(), labels=images.labels).fingerprint == images.fingerprint


def test_a_fingerprint_survives_a_move_but_not_an_edit(tmp_path, write_image):
    write_image("old/cat/a.png", 1)
    before = load_images(tmp_path / "old").fingerprint
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copyfile)
    assert load_images(tmp_path / "new").fingerprint == before
    write_image("new/cat/a.png", 2)
    assert load_images(tmp_path / "new").fingerprint != before


def test_minus_one_never_appears_among_labels(ramp):
    images = load_images(ramp[:3], labels=[1, -1, 0])
    assert images.labels is None
    assert images[images.labelled].labels.tolist() == [1, 0]
