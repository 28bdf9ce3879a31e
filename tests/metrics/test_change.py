import pytest
import torch
from torch.nn import functional as F

import vitpe_interp as vi
from tests.helpers import noise_images, small_model

IMAGES = noise_images(12)


def change(model, site, intervention, first=()):
    conditions = {"first": first, "second": intervention}
    table = vi.measure(model, IMAGES, vi.FeatureChange(site), conditions).table
    assert list(table.condition) == ["second"] * 2
    return table.value.to_numpy()


def test_it_is_one_less_the_cosine_of_centred_patch_features():
    model = small_model()
    x = model.preprocess(IMAGES)
    with torch.no_grad():
        sides = [model.patch_features(x, interventions=edit) for edit in ([], vi.AblatePE())]
    centred = [side - side.mean((1, 2), keepdim=True) for side in sides]
    expected = 1 - F.cosine_similarity(*centred, dim=-1).mean().item()
    assert change(model, "ln_final_out", vi.AblatePE())[0] == pytest.approx(expected, rel=1e-4)


def test_a_huge_channel_and_a_constant_one_leave_the_standardised_value_alone():
    model = small_model()
    model.ln_final.weight.data[1] = model.ln_final.bias.data[1] = 0
    before = change(model, "ln_final_out", vi.AblatePE())
    model.ln_final.weight.data[0] *= 1000
    model.ln_final.bias.data[1] = 0.3
    after = change(model, "ln_final_out", vi.AblatePE())
    assert after[0] != pytest.approx(before[0], rel=0.1)
    assert after[1] == pytest.approx(before[1], rel=1e-4)


@pytest.mark.parametrize("first", [[], vi.PermuteTokens(1)])
def test_a_permuted_patch_is_compared_with_itself(first):
    assert max(change(small_model("none"), "ln_final_out", vi.PermuteTokens(), first)) < 1e-8
    assert min(change(small_model("sincos"), "ln_final_out", vi.PermuteTokens(), first)) > 0.01
