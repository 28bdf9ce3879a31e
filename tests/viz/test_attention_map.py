"""The still picture of attention, on a 3×4 grid after a class token and two registers."""

import numpy as np
import pytest
import torch

import vitpe_interp as vi
from tests.helpers import noise_images, pixels, small_model


@pytest.fixture(scope="module")
def model():
    return small_model(n_registers=2)


def test_a_planted_head_lights_the_cell_that_it_reads(model):
    def plant(pattern, hook):
        pattern[1, 1, 3 + 6] = 0  # of image 1 and head 1, the patch (1, 2)
        pattern[1, 1, 3 + 6, [2, 3 + 8]] = torch.tensor([0.25, 0.75])  # a register, and (2, 0)
        return pattern

    cache = model.run_with_cache(pixels(), fwd_hooks=[(("pattern", 2), plant)])[1]
    expected = np.zeros((3, 4))
    expected[2, 0] = 0.75
    for token in ((1, 2), 9):
        ax = vi.plot.attention_map(cache, layer=-1, head=1, token=token, image=1)
        np.testing.assert_array_equal(ax.images[0].get_array(), expected)
    assert ax.images[0].get_clim() == (0, 0.75)
    assert ax.patches[0].get_xy() == (1.5, 0.5)
    assert ax.get_title() == "Layer 2, head 1\n0.25 on prefix tokens"
    assert ax.images[0].colorbar.ax.get_ylabel() == "Attention from patch (1, 2)"


def test_the_mean_and_the_rollout_of_the_class_token(model):
    cache = model.run_with_cache(pixels())[1]
    first, second = (cache["pattern", layer][0].mean(0) for layer in (0, 1))
    rollout = (second + torch.eye(15)) @ (first + torch.eye(15)) / 4
    for head, pattern in (("mean", second), ("rollout", rollout)):
        ax = vi.plot.attention_map(cache, layer=1, head=head)
        np.testing.assert_allclose(ax.images[0].get_array().ravel(), pattern[0, 3:], atol=1e-6)
        assert not ax.patches


def test_permuted_patches_lie_where_the_model_saw_them(model):
    images, shift = noise_images(2), vi.PermuteTokens(permutation=[*range(1, 12), 0])
    cache = model.run_with_cache(model.preprocess(images), "pattern", interventions=shift)[1]
    heat, picture = vi.plot.attention_map(cache, images, layer=0, image=1).images
    original = np.asarray(list(images)[1])
    np.testing.assert_array_equal(picture.get_array()[:4, 12:], original[4:8, :4])
    assert list(picture.get_extent()) == list(heat.get_extent()) == [-0.5, 3.5, 2.5, -0.5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token": (3, 0)}, "no row 3"),
        ({"token": (0, 4)}, "no column 4"),
        ({"head": "maen"}, "Did you mean 'mean'"),
        ({"head": "rollout"}, "layer 0 was not cached"),
        ({"images": None}, "holds no picture"),
    ],
)
def test_a_wrong_request_says_what_to_do(model, options, message):
    cache = model.run_with_cache(pixels(), [("pattern", 1)])[1]
    with pytest.raises(ValueError, match=message):
        vi.plot.attention_map(cache, **{"images": pixels(), "layer": 1, **options})
