import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import vitpe_interp as vi
from tests.features.planted_units import GRID, PLANTED, SIZE, with_planted_neurons
from tests.helpers import ENCODERS, noise_images, small_model
from vitpe_interp.features.units.evidence import Bets, q_values
from vitpe_interp.features.units.kinds import classify

IMAGES = noise_images(40)


def activations(model, images, key, interventions=(), size=None):
    """As (image, rows, columns, unit)."""
    options = {"interventions": interventions, "image_ids": torch.arange(len(images))}
    _, cache = model.run_with_cache(model.preprocess(images, size), key, **options)
    return cache[key][:, -cache.layout.n_patches :].unflatten(1, cache.grid).double()


def in_order(units, layer):
    return units.table[units.table.layer == layer].sort_values("unit")


def n_positional(units):
    return int((units.table.kind != "none").sum())


def test_planted_neurons_are_recovered_and_no_others():
    units = vi.find_units(with_planted_neurons(), noise_images(60, SIZE), layers=0)
    found = units.table[units.table.kind != "none"].astype(object)
    found = found.where(found.notna(), None)
    expected = {unit: tuple(rest) for unit, (_, *rest) in PLANTED.items()}
    assert {row.unit: (row.kind, row.row, row.column) for row in found.itertuples()} == expected
    assert list(found.index) == list(range(len(PLANTED)))
    assert found.pos_written.is_monotonic_decreasing
    assert units.maps([3]).shape == (1, *GRID)
    assert repr(units).startswith("Units(48 neurons on 60 images: 1 cell, 2 periodic, 2 row,")


@pytest.mark.parametrize("encoder", ENCODERS)
def test_the_numbers_are_those_of_the_cache(encoder):
    model, size = small_model(**ENCODERS[encoder]), (16, 24)
    units = vi.find_units(model, IMAGES, layers=[0, 2], size=size, batch_size=7)
    rows = in_order(units, 2)
    intact = activations(model, IMAGES, ("post", 2), size=size)
    post = activations(model, IMAGES, ("post", 2), units.permutation, size)
    for condition, values in {"intact": intact, "permuted": post}.items():
        expected = values.mean(0).permute(2, 0, 1)
        np.testing.assert_allclose(units.maps(rows, condition), expected, atol=1e-5)

    sizes = post.mean(0).abs()
    for column, axis in [("row_selectivity", 1), ("column_selectivity", 0)]:
        expected = sizes.mean(axis).amax(0) / sizes.mean((0, 1))
        np.testing.assert_allclose(rows[column], expected, rtol=1e-4)
    np.testing.assert_allclose(rows.firing, (post > 0).double().mean((0, 1, 2)), atol=2e-3)
    centred = (post - post.mean((1, 2), keepdim=True)).flatten(1, 2)
    products = torch.einsum("acu,bcu->abu", centred, centred) / centred.shape[1]
    between = products[~torch.eye(len(IMAGES), dtype=torch.bool)].mean(0).clamp_min(0)
    np.testing.assert_allclose(rows.pos_share, between / products.diagonal().mean(1), atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({}, 1e-3), ({"layer_scale": True, "gated_mlp": True}, 1e-3), ({"ln_mlp": True}, 0.3)],
)
def test_what_a_neuron_writes_is_what_its_ablation_takes_away(settings, tolerance):
    model = small_model(**{"d_mlp": 256} | settings)
    with torch.no_grad():
        model.blocks[1].mlp.down.weight[:, 5] *= 10
    units = vi.find_units(model, IMAGES, layers=1)
    whole, less = (
        activations(model, IMAGES, ("mlp_out", 1), [units.permutation, edit])
        for edit in ([], units.ablate([5]))
    )
    row, written = in_order(units, 1).iloc[5], whole - less
    assert row.total_written == pytest.approx(written.square().sum(-1).mean().item(), rel=tolerance)
    within = written.var((1, 2), correction=0).sum(-1).mean().item()
    assert row.pos_written == pytest.approx(row.pos_share * within, rel=tolerance)


def test_the_batch_size_and_inference_mode_change_nothing():
    model = small_model()
    with torch.inference_mode():
        first = vi.find_units(model, IMAGES, batch_size=3)
    second = vi.find_units(model, IMAGES)
    pd.testing.assert_frame_equal(in_order(first, 1), in_order(second, 1), rtol=1e-3, atol=1e-6)


def test_half_precision_finds_the_same_neurons():
    model = with_planted_neurons().to(torch.bfloat16)
    table = vi.find_units(model, noise_images(40, SIZE), layers=0).table
    assert set(table.unit[table.kind == "row"]) == {3, 4}


def gradients(n):
    """Copies of one picture that is dark at the top: as far from independent photos as can be."""
    ramp = np.linspace(0, 255, 32)[:, None, None] + np.random.default_rng(0).normal(
        0, 9, (32, 32, 3)
    )
    return vi.load_images(np.stack([ramp.clip(0, 255).astype(np.uint8)] * n))


@pytest.mark.parametrize(
    ("settings", "images"),
    [
        ({}, gradients(150)),
        ({}, vi.load_images()),
        ({}, vi.load_images(np.full((150, 32, 32, 3), 77, dtype=np.uint8))),
        ({"window": 4, "class_token": False, "pooling": "mean"}, gradients(150)),
        ({"window": 2, "n_registers": 2, "activation": "relu"}, vi.load_images()),
    ],
    ids=["one picture", "overlapping crops", "blank", "windows", "windows and registers"],
)
def test_no_unit_is_positional_in_a_model_with_no_position(settings, images):
    model = small_model("none", image_size=32, n_layers=2, **settings)
    # Applied first, the user's own shuffle of the same seed must not undo part of the test's.
    units = vi.find_units(model, images, interventions=vi.PermuteTokens())
    assert n_positional(units) == n_positional(vi.find_units(model, images, seed=1)) == 0


def test_a_causal_mask_is_position():
    settings = {"causal": True, "class_token": False, "pooling": "mean"}
    assert n_positional(vi.find_units(small_model("none", **settings), gradients(200))) > 10


def _log_e_values(images):
    bets = Bets(images[0])
    for maps in images:
        centred = maps - maps.mean(0)
        bets.settle(centred, centred.square().sum(0), maps.mean(0))
    return bets.log_e_values()


NULLS = {
    "normal": lambda shape: torch.randn(shape),
    "Cauchy": lambda shape: torch.empty(shape).cauchy_(),
    "rare": lambda shape: (torch.rand(shape) < 0.004) * torch.empty(shape).log_normal_(0, 3),
    "two windows": lambda shape: torch.randn(shape)[:, :2].repeat_interleave(8, 1),
}


@pytest.mark.parametrize("draw", NULLS.values(), ids=NULLS)
def test_the_stated_rate_holds_for_any_activations(draw):
    torch.manual_seed(0)
    images = draw((60, 16, 4000))
    null = _log_e_values(images)
    for rate in (0.2, 0.05, 0.01):
        assert (np.exp(null) >= 1 / rate).mean() <= rate
    images[:, :4, :1000] += images.abs().amax(1, keepdim=True)[..., :1000].clamp_min(1)
    found = q_values(_log_e_values(images)) <= 0.05
    assert found[:1000].mean() > 0.9
    assert found[1000:].sum() <= 0.05 * found.sum()


def test_q_values_are_scipys():
    log_e = np.random.default_rng(0).normal(2, 4, 500).round()
    expected = stats.false_discovery_control(np.exp(-log_e).clip(max=1))
    np.testing.assert_allclose(q_values(log_e), expected)


def test_kinds_of_blurred_and_inverted_maps():
    y, x = torch.meshgrid(torch.arange(14.0), torch.arange(14.0), indexing="ij")
    maps = [
        ("cell", 9, 4, torch.exp(-((y - 9) ** 2 + (x - 4) ** 2) / 2)),
        ("row", 3, -1, -torch.exp(-((y - 3) ** 2) / 3)),
        ("column", -1, 13, x**2),
        ("periodic", -1, -1, torch.sin(1.1 * y + 0.7 * x + 1)),
        ("periodic", -1, -1, y % 2),
        ("border", -1, -1, 1.0 * ((y % 13 == 0) & (x % 13 == 0))),
        ("other", -1, -1, torch.randn(14, 14, generator=torch.Generator().manual_seed(0))),
    ]
    found = classify(torch.stack([each[-1] for each in maps]))
    assert list(zip(*found, strict=True)) == [each[:3] for each in maps]


class RowCoder:
    """Feature 1 is the planted neuron 3's channel, and feature 2 never fires. It has no W_dec."""

    d_in = 48
    directions = torch.eye(48)[[40, 0, 41, 42]] * torch.tensor([1.0, 2, 1, 1])[:, None]

    def encode(self, tokens):
        return (tokens @ self.directions.T / 4 - torch.tensor([0, 0, 99, 0])).relu()

    def decode(self, codes):
        return codes @ self.directions + 5


def test_the_features_of_an_autoencoder():
    model, images = with_planted_neurons(), noise_images(30, SIZE)
    sae = vi.Splice(RowCoder(), "resid_pre", 0)
    units = vi.find_units(model, images, sae)
    first, dead = units.table.iloc[0], in_order(units, 0).iloc[2]
    assert (first.unit, first.kind, first.row, n_positional(units)) == (1, "row", 2, 1)
    assert first.selectivity == first.row_selectivity == pytest.approx(8)
    assert first.pos_written == pytest.approx(1 / 8 * 7 / 8)  # a vector of length 1 in one row of 8
    assert (dead.kind, dead.firing, dead.pos_written, dead.q_value) == ("none", 0, 0, 1)
    assert activations(model, images, ("resid_pre", 0), units.ablate([1]))[..., 0].max() < 1e-6
    with model.intervene(sae):
        pd.testing.assert_frame_equal(vi.find_units(model, images, sae).table, units.table)


def test_channels_outside_the_blocks():
    model = with_planted_neurons()
    units = vi.find_units(model, noise_images(30, SIZE), "hook_pos_embed")
    assert n_positional(units) == 2 * len(PLANTED)
    assert units.table.layer.isna().all()
    assert repr(units.ablate([0])) == "Ablate(point='hook_pos_embed', units=(0,))"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"images": IMAGES[:9]}, vi.NotApplicableError, "among 144 .* takes 15 images or more"),
        ({"site": "z"}, ValueError, "last axis of"),
        ({"site": "psot"}, ValueError, "Did you mean 'post'"),
        ({"site": "sae_acts"}, ValueError, "the autoencoder itself"),
        ({"site": RowCoder()}, TypeError, "vi.Splice"),
        ({"site": vi.Splice(RowCoder(), "resid_pre", 0)}, ValueError, "width 48"),
        ({"site": vi.Splice(RowCoder(), "post", 0), "layers": 1}, ValueError, "its own layer"),
        ({"layers": 3}, ValueError, "no layer 3"),
        ({"false_discovery_rate": 5}, ValueError, "between 0 and 1"),
        ({"seed": -1}, ValueError, "seed"),
        ({"model": "vit"}, TypeError, "HookedViT"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        vi.find_units(**{"model": small_model(), "images": IMAGES} | options)
