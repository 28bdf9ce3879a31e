"""Fitting an autoencoder: planted features, exact gradients, and honest reports."""

import numpy as np
import pytest
import torch

import vitpe_interp as vi
from tests.features.autoencoders import dense_codes, planted_directions, planted_tokens, random_sae
from tests.helpers import ENCODERS, noise_images, pixels, small_model
from vitpe_interp.features.sae import trainer
from vitpe_interp.features.sae.sparse import top_k

IMAGES = noise_images(40)


def fit(model=None, images=IMAGES, site="resid_pre", layer=1, **settings):
    quick = {"k": 4, "expansion": 2, "steps": 5, "batch_size": 64, "progress": False}
    return vi.SAE.fit(model or small_model(), images, site, layer, **quick | settings)


def fit_planted(directions, outlier_share=0.0):
    """On a model whose tokens a hook replaces with planted ones."""
    model, generator = (
        small_model(image_size=(32, 32), n_layers=1),
        torch.Generator().manual_seed(1),
    )

    def plant(x, hook):
        tokens = planted_tokens(directions, x.shape[0] * x.shape[1], generator)
        is_outlier = torch.rand(len(tokens), 1, generator=generator) < outlier_share
        return (tokens + 300 * is_outlier * torch.randn(tokens.shape, generator=generator)).view_as(
            x
        )

    with model.hooks([(("resid_pre", 0), plant)]):
        images = noise_images(200, (32, 32))
        return fit(model, images, layer=0, k=3, expansion=3, steps=600, batch_size=256)


def recovered(directions, sae):
    return ((directions @ sae.W_dec.T).amax(1) > 0.95).float().mean()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_planted_features_are_recovered(dtype, monkeypatch):
    monkeypatch.setattr(trainer, "fastest_float", lambda device: dtype)
    directions = planted_directions()
    sae = fit_planted(directions)
    assert recovered(directions, sae) > 0.95
    assert sae.quality.fvu < 0.1
    torch.testing.assert_close(sae.W_dec.norm(dim=1), torch.ones(96))


def test_huge_outliers_neither_drown_the_features_nor_hide_in_the_report():
    directions = planted_directions()
    sae = fit_planted(directions, outlier_share=0.01)
    assert recovered(directions, sae) > 0.95
    assert sae.quality.fvu_no_outliers < 0.15 < sae.quality.fvu


@torch.no_grad()
def started_trainer():
    tokens = planted_tokens(planted_directions(), 400, torch.Generator().manual_seed(0))
    tokens[-2:] *= 20
    started = trainer.Trainer(tokens, 96, 5, torch.float32)
    started.b_enc -= 0.35 * started.W_enc.norm(dim=1)  # so that the ReLU cuts some of the top k
    started.b_dec += 0.1
    return started, tokens[200:]


def test_the_sparse_gradients_are_those_of_the_dense_loss():
    started, tokens = started_trainer()
    with torch.no_grad():
        started.set_gradients(tokens)
    weights = [started.W_enc, started.b_enc, started.W_dec, started.b_dec]
    W_enc, b_enc, W_dec, b_dec = copies = [w.detach().clone().requires_grad_() for w in weights]
    x = (tokens - started.centre) / started.scale
    codes = dense_codes(x, W_enc.T, b_enc, 0, 5)
    assert 0 < codes.count_nonzero() < 5 * len(x)
    errors = (codes @ W_dec + b_dec - x) / (x.norm(dim=1, keepdim=True) / 3).clamp(min=1)
    (errors.square().sum() / 2).backward()
    for weight, copy in zip(weights, copies, strict=True):
        torch.testing.assert_close(weight.grad, copy.grad, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_the_finished_weights_do_on_raw_tokens_what_training_did_on_scaled_ones():
    started, tokens = started_trainer()
    errors = started.set_gradients(tokens[:-2])
    sae = vi.SAE(started.weights(), 5, "resid_pre", 0)
    torch.testing.assert_close(
        sae.decode(sae.encode(tokens[:-2])) - tokens[:-2], started.scale * errors
    )


@torch.no_grad()
def test_dead_features_fire_again_after_a_restart():
    started, tokens = started_trainer()
    started.b_enc[:30] = -100
    errors = started.set_gradients(tokens)
    alive, before = started.firings > 0, started.W_dec.clone()
    assert not alive[:30].any()
    started.restart_rare_features(errors)
    started.set_gradients(tokens)
    assert (started.firings[:30] > 0).float().mean() > 0.8
    assert torch.equal(started.W_dec[alive], before[alive])


@pytest.mark.parametrize(("n_features", "k"), [(3840, 64), (97, 3), (96, 96), (64, 1), (90, 10)])
def test_the_search_in_two_steps_finds_the_top_k(n_features, k):
    scores = torch.randn(20, n_features, generator=torch.Generator().manual_seed(0))
    assert torch.equal(top_k(scores, k).sort().values, scores.topk(k).indices.sort().values)


def test_a_seed_repeats_and_leaves_the_global_generator_alone():
    model = small_model()
    state = torch.get_rng_state()
    first, again, other = (fit(model, steps=40, seed=seed) for seed in (0, 0, 1))
    assert torch.equal(torch.get_rng_state(), state)
    assert all(torch.equal(first.weights[name], again.weights[name]) for name in first.weights)
    assert first.quality == again.quality
    assert not torch.equal(first.W_dec, other.W_dec)


def test_held_out_images_are_scored_and_never_trained_on():
    array = np.stack(list(IMAGES))
    held = IMAGES.split(0.25, seed=0)[1].rows
    first = fit(images=array, held_out=0.25, steps=30)
    array[held] //= 2
    second = fit(images=array, held_out=0.25, steps=30)
    assert torch.equal(first.W_dec, second.W_dec)
    assert first.quality != second.quality == second.evaluate(small_model(), array[held])
    assert fit(held_out=noise_images(7, seed=9)).quality.n_images == 7


@torch.no_grad()
def test_quality_by_hand():
    model, sae = small_model(), random_sae(k=2)
    model.head.weight *= torch.tensor([1, -1, 1, -1, 1])[:, None]
    x = model.preprocess(IMAGES)
    model.head.bias -= model(x).mean(0)  # so that the images differ in class
    stream = model(x, stop_at_layer=1)
    tokens = stream[:, 1:].clone()
    codes = dense_codes(tokens, sae.W_enc, sae.b_enc, sae.b_dec, 2)
    stream[:, 1:] = codes @ sae.W_dec + sae.b_dec
    agrees = model(stream, start_at_layer=1).argmax(1) == model(x).argmax(1)
    quality = sae.evaluate(model, IMAGES)
    variance = (tokens - tokens.mean((0, 1))).square().sum()
    fvu = (stream[:, 1:] - tokens).square().sum() / variance
    assert quality.fvu == pytest.approx(fvu.item(), 1e-4)
    assert 0 < quality.dead == pytest.approx((codes.amax((0, 1)) == 0).float().mean().item())
    assert quality.active == pytest.approx(2)
    assert 0 < quality.top1_agreement == pytest.approx(agrees.float().mean().item()) != 1


@pytest.mark.parametrize(
    ("settings", "site", "layer", "options"),
    [
        *((settings, "post", -1, {}) for settings in ENCODERS.values()),
        ({"n_registers": 2}, "z", 0, {"tokens": "all"}),
        ({"n_classes": 0}, "blocks.2.hook_resid_post", None, {"size": (8, 20)}),
        ({}, "ln_final_normalized", None, {"interventions": vi.PermuteTokens()}),
        ({}, "patch_embed", None, {"tokens": "all"}),
        ({}, "pattern", 1, {"size": (16, 16)}),
    ],
)
def test_any_family_and_site(settings, site, layer, options, tmp_path):
    model = small_model(**settings)
    sae = fit(model, site=site, layer=layer, steps=40, **options)
    assert sae.quality.fvu < 0.8
    assert (sae.quality.top1_agreement is None) == (model.head is None)
    sae.save(tmp_path)
    x = pixels(size=options.get("size", (12, 16)))
    swapped = model.patch_features(x, interventions=vi.SAE.load(tmp_path).without_error())
    assert torch.equal(swapped, model.patch_features(x, interventions=sae.without_error()))
    assert not torch.allclose(swapped, model.patch_features(x), atol=1e-3)


def test_a_fit_in_half_precision_and_inference_mode_still_passes_gradients():
    with torch.inference_mode():
        sae = fit(small_model().bfloat16())
    cache = small_model().run_with_cache(pixels(), interventions=sae, incl_bwd=True)[1]
    assert cache["blocks.1.hook_sae_acts_grad"].abs().max() > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"images": IMAGES[:5]}, "Too few tokens: the 4 images .* give 48, and 64 features"),
        ({"k": 65}, "only 64 features"),
        ({"k": 0}, "k must be a whole number"),
        ({"expansion": 1.5}, "expansion must be a whole number"),
        ({"lr": float("nan")}, "lr must be"),
        ({"layer": None}, "reads one layer"),
        ({"layer": 3}, "no layer 3"),
        ({"site": "hook_input", "layer": None}, "token axis"),
        ({"tokens": "class"}, "Choose from: patches, all"),
        ({"held_out": IMAGES[:4]}, "among the training images"),
        ({"held_out": 1.5}, "between 0 and 1"),
        ({"capacity": 8}, "cannot hold a batch"),
        ({"interventions": vi.Ablate("resid_pre", layers=1)}, "Every token .* is the same"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(ValueError, match=message):
        fit(**settings)


def test_activations_that_are_not_finite_are_refused():
    model = small_model()
    model.add_hook(("mlp_out", 0), lambda x, hook: x / 0)
    with pytest.raises(ValueError, match=r"not finite at blocks\.1\.hook_resid_pre"):
        fit(model)
