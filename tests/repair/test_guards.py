"""Copies of photos, too few of them, features with no variance, and weights that were edited."""

import numpy as np
import pytest
import torch

import vitpe_interp as vi
from tests.helpers import noise_images, pixels, small_model
from vitpe_interp.repair.pairs import with_copies_together
from vitpe_interp.reports.debias import debias

MODEL = small_model(n_layers=1)


def copies(n_photos, n_copies):
    photos = np.stack(list(noise_images(n_photos)))
    return vi.load_images(np.tile(photos, (n_copies, 1, 1, 1)))


def values(result, condition):
    return result.table.query("condition == @condition").set_index("metric").value


def test_copies_of_a_photo_stay_on_one_side_and_are_not_paired(tmp_path):
    halves = with_copies_together(copies(12, 2)).split(0.5)
    first, second = ({image.tobytes() for image in half} for half in halves)
    assert (len(first), len(second), first & second) == (6, 6, set())
    with pytest.raises(ValueError, match="got 3"):
        debias(MODEL, copies(3, 10), tmp_path)
    assert "The probe" in vi.audit(MODEL, copies(3, 4)).about["left_out"]


def test_a_photos_copies_are_not_its_neighbours():
    conditions = {"raw": [], "scrambled": vi.Ablate("ln_final_out", units=range(1, 32))}
    assert values(vi.audit(MODEL, copies(8, 6), conditions), "scrambled").neighbour_agreement < 0.8
    assert np.isnan(values(vi.audit(MODEL, copies(3, 1)), "raw").neighbour_agreement)


def test_no_variance_is_kept_of_none():
    conditions = {"constant": vi.Ablate("resid_post"), "raw": []}
    assert np.isnan(values(vi.audit(MODEL, noise_images(6), conditions), "raw").variance_kept)


def test_a_few_photos_do_not_accuse_a_model_without_position(tmp_path):
    found = debias(small_model("none", seed=2), noise_images(4), tmp_path)
    assert "too few photos" in repr(found)


def test_a_write_through_data_shows_in_the_next_fit_and_measurement():
    model, images = small_model(n_layers=1), noise_images(50)
    before = vi.Debias.fit(model, images, rank=2)
    model(pixels(), interventions=before)
    model.W_pos.data.mul_(3)
    with pytest.raises(ValueError, match="another model"):
        vi.measure(model, images, conditions={"fixed": before})
    model.W_pos.data.mul_(3)
    with pytest.raises(ValueError, match="another model"):
        MODEL(pixels(), interventions=vi.Debias.fit(model, images, rank=2).control(np.int64(1)))


def test_tokens_are_not_drawn_as_a_strip():
    with pytest.raises(ValueError, match="batch, tokens, width"):
        vi.plot.pca_rgb(torch.randn(2, 196, 8))
