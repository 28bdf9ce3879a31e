"""An autoencoder inside the pass: nothing moves until it is edited, and then exactly that much."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import vitpe_interp as vi
from tests.features.autoencoders import dense_codes, random_sae
from tests.helpers import ENCODERS, noise_images, pixels, small_model

MODEL, SAE, X = small_model(n_registers=2), random_sae(), pixels()
UNITS = list(range(0, 96, 3))
ABLATE = vi.Ablate("sae_acts", layers=1, units=UNITS)


def codes_of(tokens):
    return dense_codes(tokens, SAE.W_enc, SAE.b_enc, SAE.b_dec, SAE.k)


def at_site(edit, first=3):
    """A hook by which `edit` changes the tokens from `first` on, at the input of block 1."""
    return [(("resid_pre", 1), lambda x, hook: torch.cat([x[:, :first], edit(x[:, first:])], 1))]


def by_hand(edit, first=3):
    return MODEL.run_with_hooks(X, at_site(edit, first))


def without_units(tokens):
    return tokens - codes_of(tokens)[..., UNITS] @ SAE.W_dec[UNITS]


def test_encode_and_decode_follow_the_formula():
    tokens = torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(0))
    assert_close(SAE.encode(tokens), codes_of(tokens))
    assert_close(SAE.encode(tokens[0, 0]), codes_of(tokens)[0, 0])
    assert_close(SAE.decode(codes_of(tokens)), codes_of(tokens) @ SAE.W_dec + SAE.b_dec)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("settings", [{}, *ENCODERS.values()])
def test_the_output_keeps_every_bit_until_something_is_edited(settings, dtype):
    model, x = small_model(**settings).to(dtype), pixels(size=(16, 8))
    untouched = [(lambda name: "sae" in name, lambda tensor, hook: tensor)]
    out, cache = model.run_with_cache(x, interventions=SAE, fwd_hooks=untouched)
    assert torch.equal(out, model.run_with_cache(x)[0])
    assert cache["sae_acts", 1].shape == (3, 8, 96)
    both = cache["sae_recons", 1] + cache["sae_error", 1]
    assert_close(both, cache["resid_pre", 1][:, -8:].to(both))


@pytest.mark.parametrize("sae", [SAE, vi.Splice(SAE, "resid_pre", 1)], ids=["ours", "spliced"])
def test_edits(sae):
    assert not torch.allclose(by_hand(without_units), MODEL(X), atol=1e-3)
    assert_close(MODEL(X, interventions=sae + ABLATE), by_hand(without_units))
    assert_close(MODEL.run_with_cache(X, interventions=ABLATE + sae)[0], by_hand(without_units))
    everywhere = replace(sae, tokens="all") + ABLATE
    assert_close(MODEL(X, interventions=everywhere), by_hand(without_units, first=0))
    swapped = by_hand(lambda tokens: codes_of(tokens) @ SAE.W_dec + SAE.b_dec)
    assert_close(MODEL(X, interventions=sae.without_error()), swapped)
    error_alone = by_hand(lambda tokens: tokens - codes_of(tokens) @ SAE.W_dec - SAE.b_dec)
    assert_close(MODEL(X, interventions=sae + vi.Ablate("sae_recons")), error_alone)


def test_patching_the_codes_and_the_error_gives_the_other_run():
    sae = replace(SAE, tokens="all")
    other, cache = MODEL.run_with_cache(pixels(seed=5), interventions=sae)
    patches = vi.Patch("sae_acts", cache) + vi.Patch("sae_error", cache)
    assert_close(MODEL(X, interventions=sae + patches), other)


@pytest.mark.parametrize("sae", [SAE, vi.Splice(SAE, "resid_pre", 1)], ids=["ours", "spliced"])
def test_gradients_reach_the_features_and_pass_the_splice_unchanged(sae):
    plain = MODEL.run_with_cache(X, incl_bwd=True)[1]
    of_site = plain["blocks.1.hook_resid_pre_grad"][:, 3:]
    for names in (["sae_acts", "embed"], None):
        cache = MODEL.run_with_cache(X, names, interventions=sae, incl_bwd=True)[1]
        assert_close(cache["blocks.1.hook_sae_acts_grad"], of_site @ SAE.W_dec.T)
        assert_close(cache["hook_embed_grad"], plain["hook_embed_grad"])


def test_measure_reads_features_and_shares_passes_rightly():
    images, metric = noise_images(12), vi.MeanCosine(layers=2)
    conditions = {"plain": [], "spliced": SAE, "ablated": SAE + ABLATE}
    plain, spliced, ablated = vi.measure(MODEL, images, metric, conditions).table.value
    with MODEL.hooks(at_site(without_units)):
        (expected,) = vi.measure(MODEL, images, metric).table.value
    assert plain == pytest.approx(spliced) != ablated == pytest.approx(expected, abs=1e-5)
    at_codes = vi.measure(MODEL, images, vi.MeanCosine(site="sae_acts"), {"spliced": SAE}).table
    assert list(at_codes.layer) == [1]


def test_one_autoencoder_given_twice_acts_once():
    with MODEL.intervene(SAE):
        assert_close(MODEL(X, interventions=SAE + ABLATE + SAE), by_hand(without_units))


def test_two_autoencoders_in_one_layer_need_two_names():
    other = random_sae("mlp_out", d_sae=40)
    with pytest.raises(ValueError, match="Two autoencoders would both add"):
        MODEL(X, interventions=other + SAE)
    with MODEL.intervene(SAE), pytest.raises(ValueError, match="Two autoencoders"):
        MODEL(X, interventions=other)
    cache = MODEL.run_with_cache(X, interventions=SAE + replace(other, name="mlp_sae"))[1]
    assert_close(cache["mlp_sae_acts", 1], other.encode(cache["mlp_out", 1][:, 3:]))
    assert_close(cache["sae_acts", 1], codes_of(cache["resid_pre", 1][:, 3:]))


def test_dropping_one_error_term_leaves_the_others():
    swap = random_sae("embed", None).without_error()
    assert_close(MODEL(X, interventions=swap + SAE), MODEL(X, interventions=swap))


def test_any_object_with_encode_and_decode():
    signs = SimpleNamespace(
        encode=lambda x: torch.cat([x, -x], -1).relu(), decode=lambda z: z[..., :32] - z[..., 32:]
    )
    splice = vi.Splice(signs, "blocks.1.hook_resid_pre", width=32)
    assert (splice.d_sae, splice.layer) == (64, 1)
    assert_close(splice.W_dec, torch.cat([torch.eye(32), -torch.eye(32)]))
    positive = splice + vi.Ablate("sae_acts", units=range(32, 64))
    assert_close(MODEL(X, interventions=positive), by_hand(torch.relu))
    with pytest.raises(ValueError, match="width=768"):
        MODEL(X, interventions=vi.Splice(signs, "resid_pre", 1))
    with pytest.raises(TypeError, match="needs `encode` and `decode`"):
        vi.Splice(torch.nn.Linear(2, 2), "resid_pre", 1)
    with pytest.raises(TypeError, match="codes alone, not a tuple"):
        vi.Splice(SimpleNamespace(encode=lambda x: (x, x), decode=abs), "z", 1, width=2).encode(
            X[0, 0, :, :2]
        )


def test_a_wrong_width_is_refused():
    with pytest.raises(ValueError, match=r"width 32, and blocks\.1\.hook_resid_pre has width 16"):
        small_model(d_model=16)(X, interventions=SAE)
    with pytest.raises(ValueError, match=r"width 32, and blocks\.1\.mlp\.hook_post has width 48"):
        MODEL(X, interventions=vi.Splice(SAE, "post", 1))
    with pytest.raises(ValueError, match="width 32, and the input has width 64"):
        SAE.encode(torch.ones(3, 64))
    with pytest.raises(ValueError, match="96 features, not 32"):
        SAE.decode(torch.ones(3, 32))


def test_a_fitted_one_refuses_another_model_or_site_of_the_same_width(tmp_path):
    model, other = small_model(), small_model(seed=1)
    vi.SAE.fit(model, noise_images(), layer=1, k=4, steps=2, batch_size=64).save(tmp_path)
    sae = vi.SAE.load(tmp_path)
    with pytest.raises(ValueError, match=r"another model: its weight .* differs"):
        other(X, interventions=sae)
    with pytest.raises(ValueError, match=r"fitted at blocks\.1\.hook_resid_pre, not at blocks\.2"):
        model(X, interventions=replace(sae, layer=2))
    other(X, interventions=vi.Splice(sae, "resid_pre", 2))
    for same in (model.accelerated(), vi.with_new_head(model, ["a", "b"]), model.half()):
        same(X, interventions=sae)
