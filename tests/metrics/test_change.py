import pytest
import torch
from torch.nn import functional as F

import vitpe_interp as vi
from tests.helpers import noise_images, small_model

IMAGES = noise_images(12)


def change(model, site, intervention, first=()):
    conditions = {"first": first, "second": intervention}
    table = vi.measure(model, IMAGES, vi.FeatureChange(site), conditions).table
    assert list(table.condition) == ["second"]
    return table.value.item()


def test_it_is_one_less_the_cosine_of_centred_patch_features():
    model = small_model()
    x = model.preprocess(IMAGES)
    with torch.no_grad():
        sides = [model.patch_features(x, interventions=edit) for edit in ([], vi.AblatePE())]
    centred = [side - side.mean((1, 2), keepdim=True) for side in sides]
    expected = 1 - F.cosine_similarity(*centred, dim=-1).mean().item()
    assert change(model, "ln_final_out", vi.AblatePE()) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("first", [[], vi.PermuteTokens(1)])
def test_a_permuted_patch_is_compared_with_itself(first):
    assert change(small_model("none"), "ln_final_out", vi.PermuteTokens(), first) < 1e-8
    assert change(small_model("sincos"), "ln_final_out", vi.PermuteTokens(), first) > 0.01
