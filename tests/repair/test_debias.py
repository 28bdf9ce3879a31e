import numpy as np
import pytest
import torch
from scipy.linalg import subspace_angles

import vitpe_interp as vi
from tests.helpers import ENCODERS, noise_images, pixels, small_model
from tests.repair.planted import IMAGES, AtTheOutput, blind_model, landscapes, positional_part

FAMILIES = ENCODERS | {
    "registers": {"n_registers": 2},
    "pooled first": {"pooling": "mean", "pool_before_norm": True},
    "no final norm": {"ln_final": False},
}


def degrees_between(found, planted):
    return np.degrees(subspace_angles(found.T.numpy(), planted.T.numpy()).max())


@pytest.mark.parametrize("sizes", [[1.0], [1.0, 1.0, 1.0], [8.0, 4.0, 2.0, 1.0, 0.5, 0.4]])
def test_a_planted_subspace_and_its_rank_are_recovered(sizes):
    planted, directions = positional_part(sizes)
    fix = vi.Debias.fit(blind_model(), IMAGES, interventions=planted)
    assert fix.rank == len(sizes)
    assert degrees_between(fix.directions, directions) < 10


def test_a_loud_channel_of_noise_does_not_hide_the_position_behind_it():
    planted, _ = positional_part([1.0, 1.0])
    loud = AtTheOutput(lambda x, noise: x + 30 * noise * (torch.arange(32) == 0))
    assert vi.Debias.fit(blind_model(), IMAGES, interventions=loud + planted).rank == 2


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("noise", [0, 1])
def test_with_none_planted_the_rank_is_zero_and_nothing_changes(noise, seed):
    model, noisy = blind_model(), AtTheOutput(lambda x, drawn: x + noise * drawn)
    fix = vi.Debias.fit(model, IMAGES, interventions=noisy, seed=seed)
    assert fix.rank == fix.control().rank == 0
    assert torch.equal(
        model.patch_features(pixels(), interventions=fix), model.patch_features(pixels())
    )


def test_a_layout_that_photos_share_is_not_taken_for_bias():
    model, photos = blind_model(), landscapes()
    assert vi.ErasePosition.fit(model, photos, site="ln_final_out", target="row").rank != {
        "ln_final.hook_out": 0
    }
    assert vi.Debias.fit(model, photos).rank == 0
    planted, directions = positional_part([1.0, 1.0])
    fix = vi.Debias.fit(model, photos, interventions=planted)
    assert fix.rank == 2
    assert degrees_between(fix.directions, directions) < 10


def test_a_few_photos_are_used_several_times():
    planted, directions = positional_part([1.0, 1.0])
    fix = vi.Debias.fit(blind_model(), IMAGES[:5], interventions=planted)
    assert fix.rank == 2
    assert degrees_between(fix.directions, directions) < 10


def test_the_fit_follows_its_seed_and_not_its_batches():
    model, images = small_model(n_layers=1), noise_images(50)
    first, again, other = (
        vi.Debias.fit(model, images, rank=4, **options).weight
        for options in ({}, {"batch_size": 7}, {"seed": 1})
    )
    torch.testing.assert_close(again, first, atol=1e-4, rtol=0)
    assert (other - first).abs().max() > 1e-2


def test_the_black_image_projection_is_the_published_one():
    model = small_model(image_size=24)
    black = model.preprocess(np.zeros((1, 24, 24, 3), np.uint8))
    cells = model.patch_features(black).detach().flatten(0, 2).double().numpy()
    cells /= np.linalg.norm(cells, axis=1, keepdims=True)
    top = np.linalg.eigh(np.cov(cells.T)).eigenvectors[:, -20:]
    features = model.patch_features(pixels()).detach().numpy()
    fixed = model.patch_features(pixels(), interventions=vi.Debias.fit(model, method="black"))
    np.testing.assert_allclose(fixed.detach(), features - features @ top @ top.T, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_is_one_affine_map_of_the_patch_features_on_any_grid(family):
    model = small_model(**FAMILIES[family])
    fix = vi.Debias.fit(model, noise_images(50), rank=3)
    for edit in (fix, fix.control(1)):
        assert torch.linalg.matrix_rank(edit.weight, atol=1e-4) == 29
        for x in (pixels(), pixels(size=(24, 8))):
            expected = model.patch_features(x) @ edit.weight.T + edit.bias
            fixed = model.patch_features(x, interventions=edit)
            torch.testing.assert_close(fixed, expected, atol=1e-4, rtol=1e-4)
    change = (model(pixels(), interventions=fix) - model(pixels())).abs().max()
    assert (change > 1e-4) == model.pool.reads_patches


def test_it_keeps_the_mean_feature_and_the_prefix_tokens():
    model = blind_model(n_registers=2)
    fix, x = vi.Debias.fit(model, IMAGES, rank=5), model.preprocess(IMAGES)
    raw, fixed = (model.run_with_cache(x, interventions=c)[1]["ln_final_out"] for c in ([], fix))
    assert torch.equal(raw[:, :3], fixed[:, :3])
    torch.testing.assert_close(fixed[:, 3:].mean((0, 1)), raw[:, 3:].mean((0, 1)))


def test_it_fits_in_half_precision_and_in_inference_mode():
    images, exact = noise_images(50), small_model(n_layers=1)
    with torch.inference_mode():
        fix = vi.Debias.fit(small_model(n_layers=1).bfloat16(), images, rank=2)
    assert degrees_between(fix.directions, vi.Debias.fit(exact, images, rank=2).directions) < 5
    exact.patch_features(pixels(), interventions=fix).square().sum().backward()
    assert exact.patch_embed.weight.grad.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "white"}, "Unknown method"),
        ({"method": "black", "rank": 2}, "takes no images"),
        ({"rank": 0}, "rank must be a whole number above 0"),
        ({"rank": 12}, "rank of at most 11, not 12"),
        ({"size": 4}, "one patch"),
        ({"interventions": vi.Resize(24)}, "Give fit a size="),
        ({"interventions": AtTheOutput(lambda x, noise: x / 0)}, "not finite"),
    ],
)
def test_what_cannot_be_fitted_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        vi.Debias.fit(small_model(), noise_images(), **options)


def test_a_black_image_that_shows_no_position_is_refused():
    with pytest.raises(vi.NotApplicableError, match="all have the same features"):
        vi.Debias.fit(blind_model(), method="black")
