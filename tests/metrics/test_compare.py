"""Paired differences, several models, and each image's own values."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch.nn import functional as F

import vitpe_interp as vi
from scripts.check_coverage import coverage
from tests.helpers import noise_images, small_model
from vitpe_interp.data.sources import ArraySource

MODEL, IMAGES = small_model(), noise_images(30)
CONDITIONS = {"intact": [], "weaker": vi.ScalePE(0.8), "permuted": vi.PermuteTokens()}


def losses(model, images, interventions=None):
    logits = model(model.preprocess(images), interventions=interventions).detach()
    return F.cross_entropy(logits, torch.tensor(images.labels), reduction="none").numpy()


def test_with_one_image_a_group_it_is_the_paired_t_interval():
    images = IMAGES[:10]
    (row,) = (
        vi.measure(MODEL, images, vi.Loss(), CONDITIONS).compare("weaker", "intact").itertuples()
    )
    test = stats.ttest_rel(losses(MODEL, images, vi.ScalePE(0.8)), losses(MODEL, images))
    np.testing.assert_allclose([row.low, row.high], test.confidence_interval(), atol=1e-5)
    assert row.n_images == 10


def test_ssdc_is_paired_by_leaving_out_the_same_images():
    def difference(images):
        table = vi.measure(MODEL, images, vi.SSDC(layers=1), CONDITIONS).table
        return np.subtract(*table.query("metric == 'ssdc'").value[:2])

    without = [difference(IMAGES[np.arange(30) % 10 != group]) for group in range(10)]
    margin = stats.t.ppf(0.975, 9) * np.std(without) * 3
    without_permutation = dict(list(CONDITIONS.items())[:2])
    result = vi.measure(MODEL, IMAGES, vi.SSDC(layers=1), without_permutation)
    row, own = result.compare("intact", "weaker").iloc[0], result.table.iloc[0]
    expected = difference(IMAGES) + np.array([0, -margin, margin])
    np.testing.assert_allclose(row[["value", "low", "high"]].astype(float), expected, atol=1e-6)
    assert row.high - row.low < (own.high - own.low) / 2


def test_intervals_cover_a_true_difference_of_zero():
    shares = coverage(60)
    assert shares.min() > 0.85
    assert 0.92 < shares.mean() < 0.98


OTHER = small_model(
    "rope",
    n_layers=6,
    image_size=8,
    preprocessing=vi.Preprocessing(resize=10, crop=8, mean=(0.1, 0.2, 0.3)),
)
METRICS = [vi.SSDC(), vi.Loss(), vi.PositionProbe(layers=0), vi.AttentionDistance(layers=0)]


def test_several_models_give_their_own_numbers_from_one_decoding(monkeypatch):
    reads, read = [], ArraySource.read
    monkeypatch.setattr(ArraySource, "read", lambda self, row: reads.append(row) or read(self, row))
    models = {"a": MODEL, "b": OTHER, "c": small_model(seed=4)}
    result = vi.measure(models, IMAGES, METRICS, CONDITIONS, batch_size=7)
    assert sorted(reads) == list(range(30))
    assert result.models == list(result.table.model.unique()) == ["a", "b", "c"]
    for name, model in models.items():
        alone, own = vi.measure(model, IMAGES, METRICS, CONDITIONS), result.of_model(name)
        pd.testing.assert_frame_equal(own.table, alone.table, atol=1e-4)
        np.testing.assert_allclose(*(r.similarity("intact", -1) for r in (own, alone)), atol=1e-5)
    with pytest.raises(ValueError, match=r"of_model\('a'\)"):
        result.similarity("intact", 0)


def test_models_are_compared_at_equal_shares_of_their_depth():
    metrics = [vi.MeanCosine(), vi.MeanCosine("resid_post"), vi.Loss(), vi.AttentionDistance()]
    result = vi.measure({"a": MODEL, "b": OTHER}, IMAGES[:10], metrics)
    table, a, b = result.compare("a", "b"), *(result.of_model(n).table.value for n in "ab")
    np.testing.assert_allclose(table.value, a[:7] - b[[0, 2, 4, 7, 9, 11, 12]].to_numpy())
    test = stats.ttest_rel(losses(MODEL, IMAGES[:10]), losses(OTHER, IMAGES[:10]))
    np.testing.assert_allclose([table.low[6], table.high[6]], test.confidence_interval(), atol=1e-5)


def test_models_given_by_name_are_loaded_one_at_a_time(tmp_path, monkeypatch):
    folders, alive, load = [tmp_path / "a", tmp_path / "b"], [], vi.HookedViT.from_pretrained
    for model, folder in zip((MODEL, OTHER), folders, strict=True):
        model.save_pretrained(folder)

    def watched(name, **options):
        assert not any(earlier() for earlier in alive)
        alive.append(weakref.ref(model := load(name, **options)))
        return model

    monkeypatch.setattr(vi.HookedViT, "from_pretrained", watched)
    gc.disable()
    try:
        result = vi.measure(folders, IMAGES, [*METRICS, vi.AttentionSinks(0)], CONDITIONS)
    finally:
        gc.enable()
    loss = result.table.query("metric == 'loss' and condition == 'intact'").value
    np.testing.assert_allclose(loss, [losses(m, IMAGES).mean() for m in (MODEL, OTHER)], atol=1e-5)
    with pytest.raises(FileNotFoundError):
        vi.measure([folders[0], tmp_path / "c"], IMAGES)
    assert len(alive) == 2


def test_each_images_values_are_kept_on_request():
    metrics = [*METRICS[:3], vi.Accuracy(), vi.AttentionEntropy(layers=1, heads=1)]
    result = vi.measure(MODEL, IMAGES, metrics, CONDITIONS, per_image=True, batch_size=4)
    own = result.per_image
    weaker = own.query("metric == 'loss' and condition == 'weaker'")
    np.testing.assert_allclose(weaker.value, losses(MODEL, IMAGES, vi.ScalePE(0.8)), atol=1e-5)
    assert (list(weaker.image), tuple(weaker.name)) == (list(range(30)), IMAGES.names)
    means = own.groupby(["condition", "metric"]).value.agg(["mean", "size"])
    table = result.table.set_index(["condition", "metric"]).loc[means.index]
    np.testing.assert_allclose(means, table[["value", "n_images"]], atol=1e-6)
    assert len(means) == 3 * 6
    with pytest.raises(ValueError, match="per_image=True"):
        _ = vi.measure(MODEL, IMAGES, vi.Loss()).per_image
    with pytest.raises(ValueError, match="a mean over images"):
        vi.measure(MODEL, IMAGES, vi.SSDC(), per_image=True)


def test_a_stored_result_compares_as_before(tmp_path):
    result = vi.measure({"a": MODEL, "b": OTHER}, IMAGES, METRICS, CONDITIONS, per_image=True)
    expected = result.compare("permuted", "intact")
    result.save(tmp_path)
    loaded = vi.Result.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.table, result.table)
    pd.testing.assert_frame_equal(loaded.per_image, result.per_image)
    pd.testing.assert_frame_equal(loaded.compare("permuted", "intact"), expected)
    assert loaded.of_model("b").probe("intact", 0).task.grid == (2, 2)
    loaded = replace(loaded, table=loaded.table.sort_values("value", ignore_index=True))
    assert sorted(loaded.compare("permuted", "intact").low.dropna()) == sorted(
        expected.low.dropna()
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.compare("a", "b"), "both models and conditions"),
        (lambda r: r.compare("a", "nope"), "Unknown (condition|model) 'nope'"),
        (lambda r: r.compare("nope", "a"), "Unknown condition or model"),
        (lambda r: vi.measure({"x": small_model("none")}, IMAGES, None, CONDITIONS), "model 'x'"),
        (lambda r: vi.measure(MODEL, IMAGES, device="cpu"), "given by name"),
        (lambda r: vi.Result.load("tests/format_1/result").compare("a", "b"), "Measure it again"),
    ],
)
def test_what_cannot_be_compared_is_refused(call, message):
    result = vi.measure({"a": MODEL, "b": OTHER}, IMAGES[:4], vi.Loss(), {"a": [], "b": []})
    assert not result.compare("a", "b", by="condition").value.any()
    with pytest.raises(ValueError, match=message):
        call(result)


@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_a_sweep_has_the_paired_interval_of_each_change(method):
    x, options = MODEL.preprocess(IMAGES[:10]), {"target": vi.AblatePE(), "method": method}
    table = vi.patching_sweep(MODEL, x, batch_size=4, **options).table
    changes = np.array([vi.patching_sweep(MODEL, one[None], **options).table.change for one in x])
    expected = stats.ttest_1samp(changes, 0).confidence_interval()
    np.testing.assert_allclose([table.change_low, table.change_high], expected, atol=1e-4)
    assert (
        (table.recovered_low < table.recovered) & (table.recovered < table.recovered_high)
    ).all()


def test_a_sweep_scored_by_a_metric_has_intervals_and_by_a_batchs_mean_has_none():
    options = {"target": vi.AblatePE(), "layers": 0, "heads": 1}
    row = vi.patching_sweep(MODEL, IMAGES, score=vi.Loss(), **options).table.iloc[0]
    patched = vi.AblatePE() + vi.Patch("z", "intact", layers=0, heads=1)
    conditions = {"intact": [], "target": vi.AblatePE(), "patched": patched}
    paired = vi.measure(MODEL, IMAGES, vi.Loss(), conditions).compare("patched", "target").iloc[0]
    assert (row.change_low, row.change_high) == pytest.approx((paired.low, paired.high), abs=1e-5)
    table = vi.patching_sweep(MODEL, IMAGES, score=lambda out: out.mean(), **options).table
    assert table.change_low.isna().all()
