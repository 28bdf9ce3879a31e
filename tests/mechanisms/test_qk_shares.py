"""`QKShares` against shares that are worked out the long way, and against planted answers."""

from itertools import product

import numpy as np
import pytest
import torch

import vitpe_interp as vi
from tests.helpers import ENCODERS, noise_images, small_model

PARTS = ("mean", "position", "content")
TERMS = [f"qk_{query}_{key}" for query, key in product(PARTS, PARTS)]
IMAGES = noise_images(20)


def shares(model, images=IMAGES, conditions=None, column="value", **settings):
    table = vi.measure(model, images, vi.QKShares(**settings), conditions).table
    return table.pivot(index=["layer", "head"], columns="metric", values=column)


def photos_with_a_sky(n=20):
    array = np.random.default_rng(0).integers(0, 128, (n, 12, 16, 3), dtype=np.uint8)
    array[:, :4] += 127
    return vi.load_images(array)


@torch.no_grad()
def the_long_way(model, layer, head):
    """Every image at every roll, and every term as a whole matrix from the model itself."""
    x, patches = model.preprocess(IMAGES), model.cfg.layout.patches
    rolls = torch.cat([x.roll((4 * y, 4 * z), (2, 3)) for y in range(3) for z in range(4)])
    rolled, cache = (model.run_with_cache(each)[1] for each in (rolls, x))
    mask = model.attention_mask(layer)
    visible = torch.ones(12, 12, dtype=bool) if mask is None else mask[patches, patches]

    def centred(scores):
        scores = scores[:, head, patches, patches].where(visible, torch.nan)
        return (scores - scores.nanmean(-1, keepdim=True)).nan_to_num()

    def scores_of(q, k, interventions=None):
        hooks = [(("q", layer), lambda old, hook: q.expand_as(old))]
        hooks += [(("k", layer), lambda old, hook: k.expand_as(old))]
        if model.position.has("bias"):
            hooks += [(("pos_bias", layer), lambda old, hook: 0 * old)]
        run = model.run_with_cache(x, "attn_scores", fwd_hooks=hooks, interventions=interventions)
        return centred(run[1]["attn_scores", layer])

    parts = {}
    for side in "qk":
        cells = rolled[side, layer].mean(0)
        mean = cells[patches].mean(0)
        parts[side] = [mean, cells - mean, cache[side, layer] - cells]
    terms = dict(zip(TERMS, (scores_of(*p) for p in product(*parts.values())), strict=True))
    if model.position.has("bias"):
        terms["qk_score_bias"] = centred(cache["pos_bias", layer])
    total, unturned, found = centred(cache["attn_scores", layer]), None, {}
    if model.position.has("angles"):
        unturned, q, k = vi.AblatePE(layers=layer, scheme="rope"), *(cache[s, layer] for s in "qk")
        terms["qk_rotation"] = scores_of(q, k) - scores_of(q, k, unturned)
        band = cache.decompose_qk(layer, head, "band")[0][1, 1]
        terms["qk_band_1"] = centred(band[:, None].expand(-1, 2, -1, -1))
        cells = torch.cartesian_prod(torch.arange(3.0), torch.arange(4.0))
        adjacent = (torch.cdist(cells, cells) == 1) & visible
        found["qk_band_1_locality"] = terms["qk_band_1"][:, adjacent].mean().item()
    blind = (mean + content for mean, _, content in parts.values())
    terms["qk_positional"] = total - scores_of(*blind, unturned)
    return found | {n: ((t * total).sum() / total.square().sum()).item() for n, t in terms.items()}


@pytest.mark.parametrize(
    "settings",
    [
        {"pos_encoding": "learned", "n_registers": 1},
        {"pos_encoding": ("learned", "rope", "relative"), "causal": True},
        ENCODERS["qwen"] | {"pos_encoding": "rope", "global_layers": []},
    ],
)
def test_the_shares_are_those_of_whole_terms(settings):
    model = small_model(**settings, n_layers=2)
    found = shares(model, layers=1, heads=1, n_rolled=1600).loc[1, 1]
    expected = the_long_way(model, 1, 1)
    assert set(expected) <= set(found.index)
    for name, value in expected.items():
        is_estimated = name in (*TERMS, "qk_positional")
        assert found[name] == pytest.approx(value, abs=0.025 if is_estimated else 1e-4), name
    assert found[TERMS].sum() + found.get("qk_score_bias", 0) == pytest.approx(1)
    if bands := [f"qk_band_{band}" for band in range(4) if "qk_band_0" in found]:
        assert found[bands].sum() + found.get("qk_score_bias", 0) == pytest.approx(1)


@pytest.mark.parametrize("n_images", [1, 20])
def test_a_model_without_position_shows_none_whatever_layout_its_photos_share(n_images):
    positional = ["qk_positional", *(name for name in TERMS if "position" in name)]
    images = photos_with_a_sky(n_images)
    assert shares(small_model("none"), images)[positional].abs().max().max() < 1e-5
    ablated = {"no PE": vi.AblatePE() + vi.GaussianNoise(0.1) + vi.Resize((16, 20))}
    model = small_model(("learned", "rope"))
    assert shares(model, images, ablated)[positional].abs().max().max() < 1e-5


def test_a_model_that_sees_only_its_table_is_all_position():
    model = small_model()
    with torch.no_grad():
        model.patch_embed.weight.zero_()
    found = shares(model)
    assert found["qk_positional"].to_numpy() == pytest.approx(1, abs=1e-4)
    assert found.filter(like="content").abs().max().max() < 1e-4


def test_intervals_hold_the_noise_in_the_estimate_of_position():
    model, misses = small_model(n_layers=2), []
    expected = the_long_way(model, 1, 0)
    for seed in range(8):
        table = vi.measure(model, IMAGES, vi.QKShares(1, heads=0), seed=seed).table
        rows = table[table["metric"] != "qk_mean_mean"]  # which is zero
        truth = rows["metric"].map(expected)
        misses += list((truth < rows["low"] - 1e-6) | (truth > rows["high"] + 1e-6))
    assert np.mean(misses) < 0.12


def test_the_numbers_do_not_depend_on_the_batch_size_or_on_other_layers():
    model = small_model(("learned", "rope"))
    one, other = (
        vi.measure(model, IMAGES, metric, batch_size=size).table.query("layer == 1 and head == 1")
        for metric, size in ((vi.QKShares(), 3), (vi.QKShares(1, heads=1), 20))
    )
    np.testing.assert_allclose(one[["value", "low"]], other[["value", "low"]], atol=1e-5)


def test_a_head_whose_scores_do_not_vary_has_no_shares():
    found = shares(small_model(), conditions={"flat": vi.Ablate("q", layers=0, heads=0)}, layers=0)
    assert found.loc[0, 0].isna().all()
    assert found.loc[0, 1].notna().all()


def test_unreadable_files_are_skipped_in_the_rolled_runs_too(tmp_path):
    for index, image in enumerate(photos_with_a_sky(3)):
        image.save(tmp_path / f"{index}.png")
    (tmp_path / "3.png").write_bytes((tmp_path / "0.png").read_bytes()[:60])
    result = vi.measure(small_model("none"), tmp_path, vi.QKShares(0), skip_unreadable=True)
    assert len(result.skipped) == 1
    assert result.table.query("metric == 'qk_positional'")["value"].abs().max() < 1e-5


def test_what_is_refused():
    model = small_model("rope")
    with pytest.raises(vi.NotApplicableError, match="rot_k is edited"):
        shares(model, conditions={"edited": vi.Ablate("rot_k", layers=0)})
    with pytest.raises(vi.NotApplicableError, match="source"):
        shares(model, conditions={"intact": [], "patched": vi.Patch("z", source="intact")})
    with pytest.raises(ValueError, match="80 or more"):
        vi.QKShares(n_rolled=10)


def test_the_figures_draw_the_table():
    result = vi.measure(small_model(("learned", "rope", "alibi")), IMAGES, vi.QKShares())
    bars = vi.plot.qk_shares(result, layers=[0, 2]).containers
    heights = np.array([[bar.get_height() for bar in kind] for kind in bars])
    assert heights.shape == (7, 4)
    np.testing.assert_allclose(heights.sum(0), 1, atol=1e-5)
    rows = result.table.query("metric == 'qk_band_2_locality'")
    np.testing.assert_allclose(vi.plot.qk_bands(result).images[0].get_array()[2], rows["value"])
    with pytest.raises(ValueError, match="rotary models only"):
        vi.plot.qk_bands(result.table[~result.table["metric"].str.contains("band")])
