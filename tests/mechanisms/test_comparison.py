import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors

import vitpe_interp as vi
from tests.helpers import noise_images, small_model


def cached(model, images, interventions=None):
    x, ids = model.preprocess(images), torch.arange(len(images))
    return model.run_with_cache(x, interventions=interventions, image_ids=ids)[1]


def kernel_cka(first, second):
    """From centred Gram matrices of the samples, which the streamed form never builds."""
    grams = []
    for stream in (first, second):
        samples = stream[:, 1:].flatten(0, 1).double()
        centring = torch.eye(len(samples)).double() - 1 / len(samples)
        grams.append(centring @ samples @ samples.T @ centring)
    return ((grams[0] * grams[1]).sum() / grams[0].norm() / grams[1].norm()).item()


def test_cka_by_slot_matches_the_kernel_form():
    model, images, permute = small_model(), noise_images(8), vi.PermuteTokens()
    conditions = {"intact": [], "permuted": permute}
    table = vi.measure(model, images, vi.CKA(match="slot"), conditions, batch_size=3).table
    first, second = cached(model, images), cached(model, images, permute)
    expected = [kernel_cka(first["resid_pre", i], second["resid_pre", i]) for i in range(3)]
    assert set(table.condition) == {"permuted"}
    np.testing.assert_allclose(table.value, expected, atol=1e-5)


def test_cka_across_layers_matches_the_kernel_form():
    model, images = small_model(), noise_images(8)
    metric = vi.CKA(site="resid_post", layers=[0, 2], against_layer=1)
    table, cache = vi.measure(model, images, metric, batch_size=3).table, cached(model, images)
    expected = [kernel_cka(cache["resid_post", i], cache["resid_post", 1]) for i in (0, 2)]
    assert table.layer.tolist() == [0, 2]
    np.testing.assert_allclose(table.value, expected, atol=1e-5)


@pytest.mark.parametrize("first", [[], vi.PermuteTokens(seed=5)])
def test_without_position_tokens_matched_by_origin_are_the_same(first):
    conditions = {"first": first, "permuted": vi.PermuteTokens()}
    table = vi.measure(small_model("none"), noise_images(8), vi.CKA(), conditions).table
    np.testing.assert_allclose(table.value, 1, atol=1e-5)


def test_cka_with_a_constant_is_missing():
    conditions = {"intact": [], "blank": vi.Ablate("patch_embed")}
    table = vi.measure(small_model("none"), noise_images(4), vi.CKA(layers=1), conditions).table
    assert table.value.isna().all()


def test_neighbourhood_overlap_matches_scikit_learn():
    model, images, permute = small_model(), noise_images(6), vi.PermuteTokens()
    metric = vi.NeighbourhoodPreservation(layers=2, k=3)
    row = vi.measure(model, images, metric, {"permuted": permute}).table.iloc[0]
    cache = cached(model, images, permute)

    def neighbours(tokens):
        search = NearestNeighbors(n_neighbors=3, metric="cosine").fit(tokens.numpy())
        return search.kneighbors_graph().toarray()

    pairs = zip(cache["patch_embed"], cache["resid_pre", 2][:, 1:], strict=True)
    expected = np.mean([(neighbours(a) * neighbours(b)).sum() / 36 for a, b in pairs])
    assert (row.value, row.chance) == pytest.approx((expected, 3 / 11))


def test_identical_patches_are_all_neighbours_and_so_at_chance():
    flat = np.full((2, 12, 16, 3), 200, np.uint8)
    table = vi.measure(small_model(), flat, vi.NeighbourhoodPreservation(k=3)).table
    np.testing.assert_allclose(table[["value", "chance"]], 1)


def test_a_neighbourhood_of_everything_is_refused():
    with pytest.raises(vi.NotApplicableError, match="Lower k"):
        vi.measure(small_model(), noise_images(2), vi.NeighbourhoodPreservation(k=11))
