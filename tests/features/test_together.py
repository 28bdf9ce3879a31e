"""Autoencoders with one another, with held-out images, and in sweeps and circuits."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import vitpe_interp as vi
from tests.features.autoencoders import random_sae
from tests.helpers import noise_images, pixels, small_model

IMAGES = noise_images(40)
fit = partial(vi.SAE.fit, layer=1, k=4, expansion=1, steps=2, batch_size=64)


def test_copies_and_crops_of_held_out_images_are_not_trained_on():
    sae = fit(small_model(), IMAGES[:30], held_out=IMAGES[27:])
    assert (sae.provenance["fit"]["n_images"], sae.quality.n_images) == (27, 13)
    crops = vi.load_images()
    with pytest.raises(ValueError, match="crop or copy"):
        fit(small_model(), crops[::2], held_out=crops[1::2])


def test_a_changed_copy_has_no_quality_and_another_scheme_is_refused():
    sae = fit(small_model("rope"), IMAGES)
    assert sae.quality is not None
    assert replace(sae, k=1).quality is None
    with pytest.raises(ValueError, match="its pos_encoding is"):
        small_model("none")(pixels(), interventions=sae)


def test_a_clash_of_names_shows_before_training_and_a_name_mends_it():
    model, first = small_model(), random_sae()
    with pytest.raises(ValueError, match="Two autoencoders"):
        fit(model, IMAGES, "post", interventions=first, steps=10**9)
    assert fit(model, IMAGES, "post", interventions=first, name="mlp").name == "mlp"


def test_an_autoencoder_is_not_scored_under_its_own_edit():
    sae = random_sae()
    with pytest.raises(ValueError, match="sae_error is edited"):
        sae.evaluate(small_model(), IMAGES, interventions=sae.without_error())


class Normalising:
    """It divides each token by its deviation, and multiplies that back in when it decodes."""

    d_in, inner = 32, random_sae()

    def encode(self, tokens):
        self.scale = tokens.std(-1, keepdim=True)
        return self.inner.encode(tokens / self.scale)

    def decode(self, codes):
        return self.scale * self.inner.decode(codes)


def test_what_a_feature_writes_includes_the_scale_of_a_normalising_autoencoder():
    model, splice = small_model(), vi.Splice(Normalising(), "resid_pre", 1)
    units = vi.find_units(model, IMAGES, splice)
    row, x = units.table.nlargest(1, "total_written"), model.preprocess(IMAGES)
    run = partial(model.run_with_cache, x, "resid_pre", image_ids=range(40))
    intact, ablated = (
        run(interventions=[units.permutation, edit])[1]["resid_pre", 1]
        for edit in ([], units.ablate(row))
    )
    removed = (intact - ablated)[:, 1:].square().sum(-1).mean().item()
    assert row.total_written.item() == pytest.approx(removed, rel=0.15)


def test_units_that_could_be_mistaken_are_refused():
    units = vi.find_units(small_model(), IMAGES, random_sae())
    with pytest.raises(ValueError, match="another autoencoder"):
        units.control(random_sae(seed=1) + vi.Ablate("sae_acts", units=[3]))
    with pytest.raises(ValueError, match="Give a list"):
        units.ablate((1, 5))


@torch.no_grad()
def test_a_sweep_over_features_equals_a_plain_loop_and_its_gradient():
    model, sae, x = small_model(), random_sae(), pixels()
    options = {"target": sae, "ablate": "zero", "point": "sae_acts", "layers": 1}
    options["score"] = lambda logits: logits[:, 0]
    estimate = vi.patching_sweep(model, x, "unit", method="attribution", **options).table
    _, cache = model.run_with_cache(x, "sae_acts", incl_bwd=options["score"], interventions=sae)
    expected = -(cache["sae_acts", 1] * cache["sae_acts_grad", 1]).sum(1).mean(0)
    np.testing.assert_allclose(estimate.change, expected, atol=1e-5)
    unit = estimate.change.abs().idxmax()
    exact = vi.patching_sweep(model, x, "unit", units=unit, **options).table.score.item()
    edit = sae + vi.Ablate("sae_acts", units=unit)
    assert exact == pytest.approx(model(x, interventions=edit)[:, 0].mean().item(), abs=1e-5)


def test_a_circuit_follows_ablated_features_from_their_site():
    target = random_sae() + vi.Ablate("sae_acts", units=range(48))
    circuit = vi.find_circuit(small_model(), pixels(), target=target, faithfulness=0.5)
    assert "1_resid_pre edit" in set(circuit.edges.sender)
