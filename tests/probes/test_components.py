import numpy as np
import pytest
import torch

import vitpe_interp as vi
from tests.helpers import noise_images, pixels, small_model
from tests.probes.planted import COORDINATES, Plant, row, streams

fit = vi.PatchPositionalComponent.fit


def pos(tokens):
    return tokens.mean(0) - tokens.mean((0, 1))


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def close_within_noise(actual, expected, tokens):
    """An edit leaves the sampling noise of the means, which is far less than their signal."""
    noise = (tokens - tokens.mean(0)).square().mean().sqrt() / len(tokens) ** 0.5
    assert (actual - expected).square().mean().sqrt() < 1.5 * noise < pos(tokens).std() / 10


def with_strong_table(**settings):
    model = small_model(**settings)
    model.W_pos.data.mul_(10)
    return model


def test_the_decomposition_sums_to_the_stream():
    model, images = with_strong_table(n_registers=2), noise_images(200)
    result = vi.measure(model, images, vi.PositionalComponents(layers=2), batch_size=7)
    stream = streams(model, images, 2)
    component = torch.tensor(result.array("pos_component")).flatten(0, 1)
    removed = streams(model, images, 2, fit(model, images, layers=2))
    mu = removed.mean((0, 1))
    ctx = removed.mean(1, keepdim=True) - mu
    rest = removed - mu - ctx
    close(mu + component + ctx + rest, stream)
    close(rest.mean(0), 0)
    total = (stream - mu).square().mean()
    for name, part in (("pos", component), ("ctx", ctx), ("rest", rest)):
        share = row(result, f"{name}_variance")
        close(share.value, part.square().mean() / total)
        assert share.low < share.value < share.high
    squares = torch.linalg.svdvals(component).square()
    close(row(result, "pos_rank").value, squares.sum() ** 2 / squares.square().sum())


def test_noise_alone_has_the_chance_share():
    noise = {"noise": Plant(lambda noise: 1000 + noise)}
    result = vi.measure(small_model(), noise_images(20), vi.PositionalComponents(layers=0), noise)
    share = row(result, "pos_variance")
    assert share.chance == pytest.approx(11 / 12 / 20, rel=0.05)
    assert share.value == pytest.approx(share.chance, rel=0.2)


def test_a_planted_wave_has_rank_two_and_one_frequency():
    def wave(noise):
        angle = 2 * torch.pi * COORDINATES[:, 1] / 4
        return torch.stack([angle.sin(), angle.cos()], -1) @ torch.eye(32)[:2] + noise[:, :1]

    conditions = {"wave": Plant(wave), "flat": Plant(lambda noise: noise[:, :1])}
    result = vi.measure(
        small_model(), noise_images(), vi.PositionalComponents(layers=0), conditions
    )
    close(row(result, "pos_rank", condition="wave").value, 2)
    close(result.array("pos_spectrum", "wave"), [[0, 0, 0, 0], [0, 0.5, 0, 0.5], [0, 0, 0, 0]])
    assert np.isnan(row(result, "pos_rank", condition="flat").value)
    assert np.isnan(result.array("pos_spectrum", "flat")).all()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, torch.zeros_like),
        ({"scale": 0.5}, lambda component: component / 2),
        ({"to": torch.arange(12).roll(1)}, lambda component: component.roll(1, 0)),
    ],
)
def test_the_edit_holds_at_every_layer(settings, expected):
    model, images = with_strong_table(), noise_images(400)
    edit = fit(model, images, **settings)
    for layer in range(3):
        intact = streams(model, images, layer)
        close_within_noise(pos(streams(model, images, layer, edit)), expected(pos(intact)), intact)


def test_the_component_of_another_condition_is_patched_in():
    model, images, ablated = with_strong_table(), noise_images(400), vi.AblatePE()
    edit = fit(model, images, site="resid_mid", layers=[0, 2], interventions=ablated, source=[])
    for layer in (0, 2):
        restored = streams(model, images, layer, ablated + edit, "resid_mid")
        intact = streams(model, images, layer, site="resid_mid")
        close_within_noise(pos(restored), pos(intact), intact)


def test_the_control_makes_a_change_of_the_same_shape_in_other_directions():
    model, images = small_model(), noise_images()
    edit, intact = fit(model, images, layers=1), streams(model, images, 1)
    real, random = ((streams(model, images, 1, e) - intact)[0] for e in (edit, edit.control(0)))
    close(random @ random.T, real @ real.T)
    assert torch.cosine_similarity(real.flatten(), random.flatten(), 0).abs() < 0.4


@pytest.mark.parametrize("kind", [vi.PatchPositionalComponent, vi.ErasePosition])
def test_fitted_edits_spare_prefix_tokens_and_refuse_other_shapes(kind):
    model, images = small_model(n_registers=2), noise_images()
    edit = kind.fit(model, images, layers=1)
    intact, edited = (
        model.run_with_cache(pixels(), interventions=parts)[1]["resid_pre", 1]
        for parts in ([], edit)
    )
    assert torch.equal(intact[:, :3], edited[:, :3])
    assert (intact != edited)[:, 3:].any(-1).all()
    bound = edit
    if kind is vi.ErasePosition:  # which holds on any grid, unless its vectors run over the keys
        clear = vi.ScalePE(10)
        bound = kind.fit(model, images, site="attn_scores", layers=0, interventions=clear)
    with pytest.raises(ValueError, match=r"grid \(3, 4\), and this run has \(4, 3\)"):
        model(pixels(size=(16, 12)), interventions=bound)
    with pytest.raises(ValueError, match="width 32, not 16"):
        small_model(d_model=16)(pixels(), interventions=edit)
    with pytest.raises(ValueError, match="needs a token axis"):
        kind.fit(model, images, site="input")
    with pytest.raises(ValueError, match="not finite"):
        kind.fit(model, images, interventions=Plant(lambda noise: noise / 0))
