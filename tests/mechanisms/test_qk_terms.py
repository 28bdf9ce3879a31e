"""`decompose_qk` sums to the scores, and each term is the one that its labels name."""

from itertools import combinations

import pytest
import torch

import vitpe_interp as vi
from tests.helpers import ENCODERS, SCHEMES, pixels, relative_error, small_model
from vitpe_interp import memory

FAMILIES = ENCODERS | {
    "clip": {"ln_pre": True, "layer_scale": True, "n_registers": 2},
    "causal": {"causal": True, "pos_encoding": "alibi"},
}


def assert_sums_to_scores(cache, layer, head, tolerance=1e-4, **options):
    terms, labels = cache.decompose_qk(layer, head, **options)
    total, scores = terms.sum((0, 1)), cache["attn_scores", layer][:, head].float()
    assert terms.shape[:2] == (len(labels), len(labels))
    assert torch.equal(total.isneginf(), scores.isneginf())
    assert relative_error(total.nan_to_num(neginf=0), scores.nan_to_num(neginf=0)) < tolerance
    return terms, labels


def test_the_terms_sum_to_the_scores_for_every_scheme_and_pair_of_schemes(monkeypatch):
    monkeypatch.setattr("vitpe_interp.cache.qk._N_PAIRS", 2)  # the sum does not depend on it
    for schemes in [*SCHEMES, *combinations(SCHEMES[1:], 2)]:
        model = small_model(schemes, n_layers=2)
        cache = model.run_with_cache(pixels(2))[1]
        for by in ("block", "head", "position", *["band"] * model.position.has("angles")):
            assert_sums_to_scores(cache, 1, 1, by=by)


@pytest.mark.parametrize("family", FAMILIES)
def test_and_for_every_family_off_the_native_grid(family):
    model = small_model(**FAMILIES[family])
    with torch.inference_mode():
        cache = model.run_with_cache(pixels(2, (16, 8)))[1]
        for layer, by in [(0, "block"), (-1, "head"), (2, "position")]:
            assert_sums_to_scores(cache, layer, 0, by=by)


@pytest.mark.parametrize("lower", [vi.HookedViT.accelerated, vi.HookedViT.half])
def test_half_precision_sums_to_its_own_rounding(lower):
    cache = lower(small_model(("learned", "rope"))).run_with_cache(pixels())[1]
    assert_sums_to_scores(cache, 2, 1, 3e-2, by="head")


def test_a_term_is_what_the_model_scores_when_fed_those_two_parts_alone():
    model, x = small_model(("learned", "rope"), layer_scale=True), pixels()
    cache = model.run_with_cache(x, lambda name: True)[1]
    terms, labels = cache.decompose_qk(2, 1, "head")
    assert labels[:6] == ["embed", "pos_embed", "L0H0", "L0H1", "0_mlp_out", "L1H0"]
    block, head = model.blocks[2], cache["result", 1][:, :, 0] * model.blocks[1].attn_gain

    def only(part, weight):
        normed = (part - part.mean(-1, keepdim=True)) / cache["scale", 2, "ln1"]
        return lambda _, hook: torch.einsum("btd,hde->bthe", normed * block.ln1.weight, weight)

    hooks = [(("q", 2), only(cache["pos_embed"], block.attn.W_Q))]
    hooks += [(("k", 2), only(head, block.attn.W_K))]
    expected = model.run_with_cache(x, fwd_hooks=hooks)[1]["attn_scores", 2][:, 1]
    assert relative_error(terms[labels.index("pos_embed"), labels.index("L1H0")], expected) < 1e-5


@pytest.mark.parametrize("style", ["naver", "qwen"])
def test_a_band_is_the_one_that_scale_pe_turns(style):
    model, x = small_model("rope", rope_style=style), pixels()
    before, after = (
        model.run_with_cache(x, interventions=edit)[1].decompose_qk(0, 0, "band")[0]
        for edit in ([], vi.ScalePE(0.0, band=1))
    )
    assert (before - after).abs().amax((2, 3, 4)).gt(1e-5).nonzero().tolist() == [[1, 1]]
    one_band = model.run_with_cache(x)[1].decompose_qk(0, 0, band=1)[0].sum((0, 1))
    assert relative_error(one_band, before[1, 1]) < 1e-5


def test_position_is_the_mean_of_a_cell_over_every_roll():
    model, x = small_model(), pixels(1)
    terms, labels = model.run_with_cache(x)[1].decompose_qk(1, 0, "position")
    rolls = torch.cat([x.roll((4 * y, 4 * z), (2, 3)) for y in range(3) for z in range(4)])
    means = [model.run_with_cache(rolls)[1][side, 1][:, 1:, 0].mean(0) for side in "qk"]
    q, k = (mean - mean.mean(0) for mean in means)
    assert labels == ["mean", "position", "content"]
    assert (terms[1, 1, 0, 1:, 1:] - q @ k.T / 4).norm() < 0.2 * (q @ k.T / 4).norm()


def test_a_model_without_position_has_none_even_in_one_image():
    model = small_model()
    cache = model.run_with_cache(pixels(1), interventions=vi.AblatePE())[1]
    with pytest.raises(ValueError, match="interventions= again"):
        cache.decompose_qk(2, 0, "position")
    terms, _ = cache.decompose_qk(2, 0, "position", interventions=vi.AblatePE())
    assert max(terms[1].abs().max(), terms[:, 1].abs().max()) < 1e-5 * terms.abs().max()


def test_centred_terms_give_the_same_pattern_under_a_mask():
    cache = small_model("alibi", window=2).run_with_cache(pixels())[1]
    terms, labels = cache.decompose_qk(1, 0, centre=True)
    assert labels[-2:] == ["score_bias", "mask"]
    assert terms[:-1].sum(-1).abs().max() < 1e-4
    torch.testing.assert_close(terms.sum((0, 1)).softmax(-1), cache["pattern", 1][:, 0])


@pytest.mark.parametrize("point", ["pos_bias", "attn_scores"])
def test_a_key_that_a_hook_hides_joins_the_mask(point):
    hooks = [((point, 1), lambda x, hook: x.index_fill(-1, torch.tensor(3), -torch.inf))]
    cache = small_model("alibi", causal=True).run_with_cache(pixels(), fwd_hooks=hooks)[1]
    terms, _ = cache.decompose_qk(1, 0, centre=True, incl_remainder=True)
    assert terms[:-1].isfinite().all()
    assert relative_error(terms.sum((0, 1)).softmax(-1), cache["pattern", 1][:, 0]) < 1e-5


def test_queries_can_be_picked_and_the_batch_axis_dropped():
    model, x = small_model("relative", causal=True), pixels(1)
    whole, _ = model.run_with_cache(x)[1].decompose_qk(1, 0, "head")
    single = model.run_with_cache(x, remove_batch_dim=True)[1]
    torch.testing.assert_close(single.decompose_qk(1, 0, "head", pos_slice=5)[0], whole[:, :, 0, 5])
    assert single.decompose_qk(1, 0, "position", pos_slice=[5])[0].shape == (5, 5, 1, 13)


@pytest.mark.parametrize(
    "point",
    ["resid_pre", "q_input", "k_input", "ln1_out", "q", "k", "rot_q", "rot_k", "attn_scores"],
)
def test_an_edit_on_the_way_is_refused_or_becomes_the_remainder(point):
    hooks = [((point, 1), lambda x, hook: x.flip(0))]
    cache = small_model("rope", window=2).run_with_cache(pixels(), fwd_hooks=hooks)[1]
    with pytest.raises(ValueError, match="incl_remainder=True"):
        cache.decompose_qk(1, 0)
    assert "remainder" in assert_sums_to_scores(cache, 1, 0, incl_remainder=True)[1]


def test_edits_of_parts_and_of_position_need_no_remainder():
    edits = vi.ScalePE(0.5) + vi.Ablate("z", layers=0, heads=1) + vi.Ablate("q", layers=1, heads=0)
    model = small_model(("learned", "rope", "alibi"))
    assert_sums_to_scores(model.run_with_cache(pixels(), interventions=edits)[1], 1, 1, by="head")


def test_what_is_refused(monkeypatch):
    model = small_model()
    cache = model.run_with_cache(pixels())[1]
    with pytest.raises(vi.NotApplicableError, match="no rotary"):
        cache.decompose_qk(0, 0, "band")
    with pytest.raises(ValueError, match="one head"):
        cache.decompose_qk(0, [0, 1])
    with pytest.raises(ValueError, match="every key"):
        model.run_with_cache(pixels(), pos_slice=0)[1].decompose_qk(0, 0)
    with pytest.raises(KeyError, match="hook_q was not cached"):
        model.run_with_cache(pixels(), "resid_pre")[1].decompose_qk(0, 0)
    monkeypatch.setattr(memory, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "free_bytes", lambda device: 50_000)
    with pytest.raises(MemoryError, match="pos_slice"):
        cache.decompose_qk(2, 0, "head")
    assert cache.decompose_qk(2, 0, "head", pos_slice=0)[0].shape == (9, 9, 3, 13)


def test_position_is_not_measured_under_other_edits_than_the_cached():
    model, edit = small_model(), vi.ScalePE(0.2)
    _, cache = model.run_with_cache(pixels(), interventions=edit)
    for wrong in ([], vi.ScalePE(0.5)):
        with pytest.raises(ValueError, match="does not give the cached"):
            cache.decompose_qk(1, 0, by="position", interventions=wrong)
