"""Fitted edits touch the position that is there, and write none that is not."""

import pytest
import torch
from scipy.linalg import subspace_angles

import vitpe_interp as vi
from tests.helpers import noise_images, small_model
from tests.probes.planted import Plant, row, streams

MODEL = small_model(image_size=32, d_model=64, n_layers=1)
FITTING, HELD_OUT = noise_images(24), noise_images(300, seed=7)
RANDOM = torch.Generator().manual_seed(0)
MIXING = torch.randn(64, 64, generator=RANDOM) * torch.logspace(-2, 1, 64)[:, None]
CODE, DIRECTIONS = torch.randn(64, 5, generator=RANDOM), torch.randn(5, 64, generator=RANDOM)
CELLS = torch.cartesian_prod(torch.arange(8.0), torch.arange(8.0))
SMOOTH = (-torch.cdist(CELLS, CELLS).square() / 8).exp()

NOISES = {
    "white": lambda noise: noise,
    "correlated channels, far from zero": lambda noise: 100 + noise @ MIXING,
    "alike in neighbouring patches": lambda noise: SMOOTH @ noise @ MIXING + 0.3 * noise,
    "heavy tails": lambda noise: noise**3 * (2 * noise[:, :1, :1]).exp(),
}


@pytest.mark.parametrize("n_images", [5, 24, 200])
@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_noise_alone_is_not_taken_for_position(noise, n_images):
    options = {"layers": 0, "interventions": Plant(noise)}
    edit = vi.PatchPositionalComponent.fit(MODEL, noise_images(n_images), **options)
    assert not edit.fitted["blocks.0.hook_resid_pre"].any()
    for target in ("coordinates", "row", "cell"):
        with pytest.raises(vi.NotApplicableError, match="no linear trace"):
            vi.ErasePosition.fit(MODEL, noise_images(n_images), target=target, **options)


@pytest.mark.parametrize("noise", list(NOISES.values())[:3], ids=list(NOISES)[:3])
def test_a_planted_subspace_is_found_and_erased(noise):
    planted = Plant(lambda draws: noise(draws) + 3 * CODE @ DIRECTIONS)
    erase = vi.ErasePosition.fit(MODEL, noise_images(200), interventions=planted, target="cell")
    assert erase.rank == {"blocks.0.hook_resid_pre": 5}
    (eraser,) = erase.fitted.values()
    assert subspace_angles(eraser.write.T, DIRECTIONS.T).max() < 0.5
    conditions = {"erased": planted + erase, "control": planted + erase.control()}
    result = vi.measure(MODEL, noise_images(500, seed=1)[200:], vi.PositionProbe(), conditions)
    assert row(result, "probe_accuracy", condition="erased").value < 0.04
    assert row(result, "probe_accuracy", condition="control").value > 0.9


@pytest.mark.parametrize("point", ["attn_out", "z", "post"])
def test_a_mean_ablation_writes_no_code_for_the_cell(point):
    model = small_model("none", image_size=32, n_layers=1)
    ablate = vi.Ablate.fit(model, FITTING, point, interventions=vi.PermuteTokens())
    patches = streams(model, FITTING[:1], 0, ablate, point)[0]
    mean = streams(model, FITTING, 0, vi.PermuteTokens(), point).mean((0, 1))
    torch.testing.assert_close(patches, mean.expand_as(patches), atol=1e-5, rtol=1e-5)


def test_position_in_channels_that_have_no_noise_is_kept_whole():
    model = small_model("manifold", image_size=32, n_layers=1)
    edit = vi.PatchPositionalComponent.fit(model, FITTING)
    intact, edited = (streams(model, HELD_OUT[:4], 0, parts)[..., -4:] for parts in ([], edit))
    assert intact.std(1).min() > 0.2
    assert edited.std(1).max() < 1e-4


@pytest.mark.parametrize("n_images", [1, 4])
def test_too_few_images_for_the_width_are_refused(n_images):
    with pytest.raises(ValueError, match=r"64 channels .* takes 5 images or more"):
        vi.PatchPositionalComponent.fit(MODEL, FITTING[:n_images])


def test_on_photos_removal_writes_no_position_and_erasure_ends_it(data_dir):
    model = vi.HookedViT.from_pretrained("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    fitting, held_out = vi.load_images(data_dir / "imagenet-500", limit=100).split(0.5)
    permuted, options = vi.PermuteTokens(), {"images": fitting, "layers": 1}
    blind = permuted + vi.AblatePE()
    removal = vi.PatchPositionalComponent.fit(model, interventions=blind, **options)
    erasure = vi.ErasePosition.fit(model, interventions=permuted, target="cell", **options)
    conditions = {"permuted": permuted, "removed": blind + removal, "erased": permuted + erasure}
    result = vi.measure(model, held_out, vi.PositionProbe(layers=1), conditions)
    intact, removed, erased = result.table.query("metric == 'probe_accuracy'").value
    assert (intact > 0.99, removed < 0.01, erased < 0.03) == (True, True, True)
