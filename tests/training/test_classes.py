"""A label reaches a logit by name or by an explicit index, and a head keeps its names."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import vitpe_interp as vi
from tests.helpers import noise_images, pixels, small_model

NAMES = ("ant", "bee", "cat", "dog", "eel")
PIXELS = np.stack(list(noise_images(6)))
STILL = {"muon_lr": 0, "adamw_lr": 0, "augment": 0, "precision": "fp32", "label_smoothing": 0}


@pytest.mark.parametrize(
    ("labels", "classes", "logits"),
    [
        (["ant", "eel", "dog"], NAMES[::-1], [0, 4, 3]),
        (["eel", "cat", "cat"], None, [4, 2, 2]),
        (["Dog", "BEE", "Dog"], ["Dog", "BEE", "unused", "spare", "idle", "extra"], [3, 1, 3]),
        ([3, 0, 1], None, [3, 0, 1]),
    ],
    ids=["reversed", "subset", "other spelling", "indices"],
)
def test_the_loss_is_that_of_the_named_logits(labels, classes, logits):
    model = small_model(class_names=NAMES)
    images = vi.load_images(PIXELS, labels=2 * labels, classes=classes)
    expected = F.cross_entropy(model(model.preprocess(images)), torch.tensor(2 * logits)).item()
    history = vi.train(model, images, epochs=1, progress=False, **STILL)
    assert history["loss"][0] == pytest.approx(expected, rel=1e-5)
    assert model.cfg.class_names == NAMES


@pytest.mark.parametrize("classes", [list("vwxyz"), [*NAMES[:4], "fox"]])
def test_other_classes_are_refused_though_their_number_fits(classes):
    model = small_model(class_names=NAMES)
    with pytest.raises(ValueError, match=r"no match.*with_new_head"):
        vi.train(model, vi.load_images(PIXELS, labels=[*classes, classes[0]]))
    assert model.cfg.class_names == NAMES


@pytest.mark.parametrize(
    "settings",
    [{"class_names": NAMES}, {"n_classes": 0, "d_projection": 6}, {"pooling": "class_and_mean"}],
)
def test_a_new_head_learns_new_classes_on_the_same_features(settings):
    model = small_model(("learned", "rope_mixed"), **settings).requires_grad_(False)
    before = model(pixels())
    images = vi.load_images(PIXELS, labels=3 * ["fox", "owl"])
    tuned = vi.with_new_head(model, images.classes)
    vi.train(tuned, images, epochs=40, adamw_lr=0.3, augment=0, progress=False)

    assert tuned.cfg.class_names == ("fox", "owl")
    assert tuned(tuned.preprocess(images)).argmax(1).tolist() == 3 * [0, 1]
    features = [each.run_with_cache(pixels())[1]["ln_final.hook_out"] for each in (tuned, model)]
    assert torch.equal(*features)
    assert torch.equal(model(pixels()), before)


def test_a_new_head_follows_its_seed_and_may_have_no_names():
    model = small_model(class_names=NAMES)
    one, same, other = (vi.with_new_head(model, 3, seed) for seed in (0, 0, 1))
    assert (one.cfg.n_classes, one.cfg.class_names) == (3, None)
    assert torch.equal(one(pixels()), same(pixels()))
    assert not torch.equal(one(pixels()), other(pixels()))
    for classes in ("cat", [], None):
        with pytest.raises(ValueError, match="class"):
            vi.with_new_head(model, classes)
