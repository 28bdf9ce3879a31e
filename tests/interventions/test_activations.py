import pytest
import torch

import vitpe_interp as vi
from tests.helpers import SCHEMES, noise_images, pixels, small_model

MODEL = small_model(n_registers=1)
X = pixels()
CLEAN = MODEL.run_with_cache(X)[1]
OTHER = MODEL.run_with_cache(pixels(seed=9))[1]


def cached(intervention):
    return MODEL.run_with_cache(X, interventions=intervention)[1]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_point_can_be_patched_and_ablated(scheme):
    model = small_model(scheme, n_layers=1)
    source = model.run_with_cache(pixels(seed=9), lambda name: True)[1]
    for name in model.hook_dict:
        patched = model.run_with_cache(X, name, interventions=vi.Patch(name, source))[1]
        assert torch.equal(patched[name], source[name])
        if source[name].any():
            assert not model.run_with_cache(X, name, interventions=vi.Ablate(name))[1][name].any()
        else:
            with pytest.raises(vi.NotApplicableError, match="would change nothing"):
                model(X, interventions=vi.Ablate(name))


def test_a_mask_is_copied():
    mask = torch.ones(3, 4, dtype=bool)
    ablate = vi.Ablate("patch_embed", region=mask)
    mask[1:] = False
    assert not cached(ablate)["patch_embed"].any()


def test_a_region_of_resized_pixels_is_on_the_new_grid():
    resized = cached(vi.Resize((24, 8)) + vi.Ablate("input", region=vi.Region(5, 1)))["input"]
    assert (resized == 0).all(1).all(0).nonzero().amin(0).tolist() == [20, 4]


@pytest.mark.parametrize(
    ("point", "restriction", "index"),
    [
        (("z", 1), {"heads": 1}, (..., 1, slice(None))),
        (("z", 1), {"heads": [0], "region": "prefix"}, (slice(None), slice(2), 0)),
        (("resid_mid", 0), {"region": vi.Region(1, slice(2, None))}, (slice(None), [8, 9])),
        (("pattern", 2), {"heads": -1, "region": "patches"}, (slice(None), 1, slice(2, None))),
        ("patch_embed", {"region": torch.eye(3, 4, dtype=bool)}, (slice(None), [0, 5, 10])),
        ("input", {"region": vi.Region(-1, 1)}, (..., slice(8, 12), slice(4, 8))),
    ],
)
def test_only_the_chosen_part_is_patched(point, restriction, index):
    expected = CLEAN[point].clone()
    expected[index] = OTHER[point][index]
    assert torch.equal(cached(vi.Patch(point, OTHER, **restriction))[point], expected)


def test_layers():
    cache = cached(vi.Ablate("mlp_out", layers=[0, -1]))
    assert [bool(cache["mlp_out", layer].any()) for layer in range(3)] == [False, True, False]


def test_the_mean_is_each_images_own_over_its_patches():
    expected = CLEAN["z", 1][:, 2:].mean(1, keepdim=True).expand(-1, 14, -1, -1)
    torch.testing.assert_close(cached(vi.Ablate("z", "mean", layers=1))["z", 1], expected)


def test_a_fitted_mean_is_each_tokens_over_the_images():
    images, clear = noise_images(400), vi.ScalePE(10)  # so that no cell's mean is lost in noise
    means = MODEL.run_with_cache(MODEL.preprocess(images), interventions=clear)[1]
    for point, heads in (("v", (slice(None), slice(None))), ("pattern", (slice(None),))):
        edit = vi.Ablate.fit(MODEL, images, point, layers=0, heads=0, interventions=clear)
        edited, mean = cached(edit)[point, 0], means[point, 0].mean(0, keepdim=True)
        torch.testing.assert_close(edited[*heads, 0], mean[*heads, 0].expand(3, -1, -1))
        torch.testing.assert_close(edited[*heads, 1], CLEAN[point, 0][*heads, 1])


def test_a_source_of_one_image_serves_the_whole_batch():
    logits, source = MODEL.run_with_cache(X[:1], remove_batch_dim=True)
    patched = MODEL(X, interventions=vi.Patch(("resid_pre", 1), source))
    torch.testing.assert_close(patched, logits.expand(3, -1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("intervention", "message"),
    [
        (vi.Patch("z", MODEL.run_with_cache(pixels(size=(16, 12)))[1]), r"grid \(4, 3\)"),
        (vi.Patch("z", MODEL.run_with_cache(X[:2])[1]), "is for 2 images, and 3 are being run"),
        (vi.Patch("z", MODEL.run_with_cache(X, "q")[1]), "source has no blocks.0.attn.hook_z"),
        (vi.Patch("z", MODEL.run_with_cache(X, pos_slice=0)[1]), "pos_slice"),
        (vi.Patch("z", "intact"), "only vi.measure"),
        (vi.Ablate("mlp_out", heads=0), "has no heads"),
        (vi.Ablate(("z", 0), layers=1), "names its layer"),
        (vi.Ablate("z", region=vi.Region(rows=3)), "no row 3"),
        (vi.Ablate("z", region=torch.ones(4, 3, dtype=bool)), "mask of the 3×4 grid"),
        (vi.Ablate("patch_embed", region="prefix"), "holds no token"),
    ],
)
def test_what_does_not_line_up_is_refused(intervention, message):
    with pytest.raises(ValueError, match=message):
        MODEL(X, interventions=intervention)
