import numpy as np
import pytest
import torch
from PIL import Image

import vitpe_interp as vi
from vitpe_interp.training.augment import N_DRAWS, augment, random_crop

FLIP, SHARE, CUT, TURN, RIGHT = 0, 1, 2, 5, 8
PIXELS = torch.rand(2, 3, 16, 24, generator=torch.Generator().manual_seed(0))


def only(use=FLIP, draw=0.9):
    draws = torch.full((2, N_DRAWS), 0.5)
    draws[:, SHARE] = 0
    draws[:, use] = draw
    return augment(PIXELS, torch.eye(2), draws, 1.0, 0.2, cropped=False)


def test_middling_draws_change_nothing():
    torch.testing.assert_close(only(), (PIXELS, torch.eye(2)))


def test_flip_and_shift_move_whole_pixels():
    torch.testing.assert_close(only(FLIP, 0.1)[0], PIXELS.flip(3))
    torch.testing.assert_close(only(RIGHT, 1.0)[0][..., :-3], PIXELS[..., 3:])


def test_a_turn_blurs_nothing():
    turned = only(TURN, 1.0)[0]
    assert not torch.allclose(turned, PIXELS)
    distances = (turned[0, 0].flatten()[:, None] - PIXELS[0, 0].flatten()).abs()
    assert distances.min(1).values.max() < 1e-6


def test_cutout_greys_one_rectangle():
    expected = PIXELS.clone()
    expected[..., 5:11, 7:17] = 0.5
    torch.testing.assert_close(only(CUT, 0.1)[0], expected)


def test_mixup_blends_images_and_targets_alike():
    pixels, targets = only(SHARE, 1.0)
    torch.testing.assert_close(targets, torch.tensor([[0.8, 0.2], [0.2, 0.8]]))
    torch.testing.assert_close(pixels, torch.einsum("ij,jchw->ichw", targets, PIXELS))


@pytest.mark.parametrize("size", [(1, 1), (300, 7), (40, 90)])
def test_random_crops_fit_any_image_and_follow_their_seed(size):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), dtype=np.uint8))
    settings = {"recipe": vi.Recipe(), "cfg": vi.HookedViTConfig(image_size=(12, 16))}
    crops = [
        random_crop(image, i, epoch=e, **settings) for i, e in [(0, 0), (0, 0), (1, 0), (0, 1)]
    ]
    assert crops[0].shape == (3, 12, 16)
    assert torch.equal(crops[0], crops[1])
    assert size == (1, 1) or not any(torch.equal(crops[0], crop) for crop in crops[2:])
