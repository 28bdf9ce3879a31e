"""Metrics of a region, and without the tokens of huge norm."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import vitpe_interp as vi
from tests.helpers import noise_images, small_model
from tests.probes.planted import COORDINATES, Plant, row, streams

MODEL, IMAGES = small_model(), noise_images(30)


def with_outliers(noise):
    """Cell 0 is huge in every image, and cell 5 in about half of them."""
    noise[..., :2] += 0.5 * COORDINATES
    noise[:, 0, 7] = 500
    noise[:, 5, 7] += 400 * (noise[:, 5, 8] > 0)
    return noise


PLANTED = Plant(with_outliers)
TOKENS = streams(MODEL, IMAGES, 0, PLANTED)
MASKS = torch.rand(30, 3, 4, generator=torch.Generator().manual_seed(0)) < 0.7


def measured(metric):
    return vi.measure(MODEL, IMAGES, metric, {"planted": PLANTED}, batch_size=7)


@pytest.mark.parametrize("region", [None, vi.Region(rows=[0, 1]), MASKS], ids=type)
def test_ranks_and_cosine_are_those_of_the_tokens_that_are_left(region):
    cells = torch.ones(3, 4, dtype=bool) if region is None else region
    inside = (cells.mask((3, 4)) if isinstance(cells, vi.Region) else cells).expand(30, 3, 4)
    kinds = (vi.EffectiveRank, vi.EntropyRank, vi.MeanCosine)
    result = measured([kind(layers=0, region=region) for kind in kinds])
    chosen = [tokens[kept.flatten()] for tokens, kept in zip(TOKENS, inside, strict=True)]
    for suffix, sets in (("", chosen), ("_no_outliers", [t[t[:, 7] < 100] for t in chosen])):
        singular = [torch.linalg.svdvals(tokens) for tokens in sets]
        effective = np.mean([s.square().sum() ** 2 / s.pow(4).sum() for s in singular])
        entropy = np.mean([torch.special.entr(s / s.sum()).sum().exp() for s in singular])
        assert row(result, f"effective_rank{suffix}").value == pytest.approx(effective, rel=1e-4)
        assert row(result, f"entropy_rank{suffix}").value == pytest.approx(entropy, rel=1e-4)
    cosine = np.mean([(F.normalize(t) @ F.normalize(t).T).mean() for t in chosen])
    assert row(result, "mean_cosine").value == pytest.approx(cosine, abs=1e-5)


def share_of_cells(kept):
    """The R² of a regression of the kept tokens on their cell."""
    tokens, cells = TOKENS[kept], F.one_hot(torch.arange(12).expand(30, -1)[kept]).double()
    fitted = cells @ torch.linalg.pinv(cells) @ tokens
    return 1 - (tokens - fitted).square().sum() / (tokens - tokens.mean(0)).square().sum()


@pytest.mark.parametrize("region", [None, vi.Region(columns=[0, 1, 3])])
def test_the_positional_share_with_and_without_outliers(region):
    inside = (region or vi.Region()).mask((3, 4)).flatten().expand(30, -1)
    result = measured(vi.PositionalComponents(layers=0, region=region))
    plain, typical = (row(result, f"pos_variance{end}") for end in ("", "_no_outliers"))
    assert plain.value == pytest.approx(share_of_cells(inside).item(), abs=1e-6)
    assert typical.value == pytest.approx(share_of_cells(inside & (TOKENS[..., 7] < 100)).item())
    assert typical.high < 0.1 < 0.7 < plain.low
    assert (result.array("pos_component").any(-1).flatten() == inside[0].numpy()).all()


def test_with_no_outliers_the_two_values_agree():
    table = vi.measure(MODEL, IMAGES, [vi.PositionalComponents(layers=0)]).table
    numbers = table[["value", "low", "high", "chance"]]
    np.testing.assert_allclose(numbers.iloc[0], numbers.iloc[1], atol=1e-9)


def test_a_region_without_patches_is_refused():
    with pytest.raises(ValueError, match="holds no patch"):
        measured(vi.EffectiveRank(region="class"))
    with pytest.raises(ValueError, match="one region for all"):
        measured(vi.PositionalComponents(region=MASKS))


def test_four_corners_make_up_vit_tinys_late_positional_variance(data_dir):
    model = vi.HookedViT.from_pretrained("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    images = vi.load_images(data_dir / "imagenet-500", limit=50)
    result = vi.measure(model, images, vi.PositionalComponents(layers=8))
    assert row(result, "pos_variance").value > 0.85
    assert row(result, "pos_variance_no_outliers").value < 0.08
