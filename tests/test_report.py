import html
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import vitpe_interp as vi
from tests.checkpoints.oracles import timm_model, transformers_model
from tests.helpers import SCHEMES, noise_images, small_model
from vitpe_interp import storage
from vitpe_interp.reports import report as report_module
from vitpe_interp.reports.text import findings
from vitpe_interp.viz import page
from vitpe_interp.viz.console import ascii_symbols


@pytest.fixture
def unpainted(monkeypatch):
    """Figures are built but not turned into pixels, which is most of a small report's time."""
    monkeypatch.setattr(page, "png", lambda figure, dpi: b"")


def text_of(report):
    return html.unescape(report.path.read_text(encoding="utf-8"))


def test_a_report_holds_the_numbers_of_measure(tmp_path):
    model, images = small_model(), noise_images(60)
    report = vi.report(model, images, tmp_path / "new" / "out", seed=3)
    conditions = {"intact": [], "permuted": vi.PermuteTokens(3), "no PE": vi.AblatePE()}
    metrics = [vi.SSDC(), vi.Accuracy(), vi.PositionProbe()]
    expected = vi.measure(model, images, metrics, conditions, seed=3).table
    written = pd.read_csv(report.path.with_name("table.csv"))
    shared = written[written.metric.isin(expected.metric)]
    np.testing.assert_allclose(shared.value, expected.value, atol=1e-4)
    pd.testing.assert_frame_equal(vi.Result.load(report.path.parent).table, report.result.table)

    assert not report.left_out
    best = expected.query("metric == 'ssdc' and condition == 'permuted'").nlargest(1, "value")
    for text in (text_of(report), str(report)):
        assert f"{best.value.item():.3f} (layer {best.layer.item()})" in text
        plain = ascii_symbols(" ".join(text.split()))
        assert all(ascii_symbols(sentence) in plain for sentence in report.findings)
    assert text_of(report).count("data:image/png") == 21


def test_a_report_names_the_head_that_is_most_position(tmp_path, unpainted):
    model = small_model("alibi", alibi_slopes=[0, 50], n_layers=1)
    report = vi.report(model, noise_images(10), tmp_path)
    assert "for 100% in head 1 of layer 0, where" in re.sub(r" \(.*?\)", "", str(report.findings))
    assert "clearly over half in 1 of 2 heads" in text_of(report)
    with model.hooks([("attn_scores", lambda scores, hook: 2 * scores)]):
        left_out = vi.report(model, noise_images(10), tmp_path).left_out
    assert "attn_scores is edited" in left_out["The shares of the heads' scores"]


@pytest.mark.parametrize("scheme", [*SCHEMES, ("learned", "rope")])
def test_every_scheme(scheme, tmp_path, unpainted):
    report = vi.report(small_model(scheme, n_layers=2), noise_images(10), tmp_path)
    has_position = scheme != "none"
    assert ("no PE" in set(report.result.table.condition)) == has_position
    assert ("the model has no position encoding" in text_of(report)) != has_position


@pytest.mark.parametrize(
    ("build", "name", "options"),
    [
        (transformers_model, "ViTForImageClassification", {"num_labels": 5}),
        (transformers_model, "DeiTForImageClassificationWithTeacher", {}),
        (transformers_model, "Dinov2WithRegistersModel", {"use_swiglu_ffn": True}),
        (transformers_model, "DINOv3ViTModel", {"num_register_tokens": 4}),
        (transformers_model, "BeitForImageClassification", {"use_relative_position_bias": True}),
        (transformers_model, "CLIPVisionModelWithProjection", {"projection_dim": 5}),
        (timm_model, "vit_small_patch16_rope_mixed_ape_224", {}),
        (timm_model, "vit_small_patch16_dinov3", {"num_classes": 0}),
    ],
)
def test_every_family(build, name, options, tmp_path, unpainted):
    model = vi.HookedViT.from_model(
        build(name, **options), preprocessing=vi.Preprocessing(resize=(16, 16))
    )
    report = vi.report(model, noise_images(6), tmp_path)
    assert list(report.result.about["conditions"]) == ["intact", "permuted", "no PE"]
    classifies = name == "ViTForImageClassification" or "rope" in name
    assert list(report.left_out) == ([] if classifies else ["Accuracy"])


@pytest.mark.parametrize(
    ("settings", "images", "reason"),
    [
        ({"n_classes": 0, "n_registers": 2}, noise_images(6), "no classification head"),
        ({"class_token": False, "pooling": "mean"}, np.zeros((6, 12, 16, 3), "u1"), "no labels"),
        ({"causal": True}, noise_images(4), "A probe needs 5 or more"),
        ({"n_layers": 1}, noise_images(1), "One image cannot tell"),
    ],
)
def test_what_does_not_apply_is_left_out_with_its_reason(
    settings, images, reason, tmp_path, unpainted
):
    report = vi.report(small_model(**settings), images, tmp_path)
    assert reason in text_of(report)
    assert reason in str(report)
    assert "nan" not in str(report).split("Wrote")[0].replace("-", " ").split()
    assert "ssdc" in set(report.result.table.metric)


def test_no_position_is_claimed_for_a_model_without_it(tmp_path, unpainted):
    images = noise_images(200)
    without = " ".join(vi.report(small_model("none"), images, tmp_path).findings)
    assert "No layer shows reliably" in without
    assert "clearly above both in no layer" in without
    assert "No head's positional score" in without
    model = small_model("sincos")
    model.patch_embed.weight.data *= 0.05
    planted = " ".join(vi.report(model, images, tmp_path).findings)
    assert "Nearby slots stay alike under permutation in layers 0" in planted
    assert "clearly above both in layers 0 to 2" in planted


def test_a_few_images_give_no_verdict(tmp_path, unpainted):
    text = " ".join(vi.report(small_model("sincos"), noise_images(6), tmp_path).findings)
    assert text.count("too few images") == 3
    assert "clearly" not in text


def test_a_probe_that_is_scored_on_one_group_of_images_gets_no_verdict(tmp_path, unpainted):
    images = replace(noise_images(60), groups=np.arange(60) % 5)
    text = " ".join(vi.report(small_model("sincos"), images, tmp_path).findings)
    assert "so it has no interval" in text
    assert "These 60 images count as only 5" in text
    assert "nan" not in text


def test_a_high_ssdc_is_no_finding_where_it_is_unreliable():
    common = {"condition": "permuted", "layer": range(5), "n_images": 50}
    ssdc = pd.DataFrame({"metric": "ssdc", "value": 0.5, "low": 0.45, "high": 0.55, **common})
    reliability = {"metric": "ssdc_reliability", "value": [0.1, 0.2, 0.59, 0.9, np.nan], **common}
    table = pd.concat([ssdc, pd.DataFrame(reliability)], ignore_index=True)
    geometry, caution = findings(vi.Result(table, {}, {}))
    assert "stay alike under permutation in layer 3," in geometry
    assert "in layers 0 to 2 and 4 with patches permuted" in caution


def test_variance_that_sits_in_one_slot_is_not_passed_off_as_a_map(tmp_path, unpainted):
    model, images = small_model(image_size=20, n_layers=1), noise_images(10, (20, 20))
    assert "of the 25 slots" not in " ".join(vi.report(model, images, tmp_path).findings)
    model.W_pos.data[7] *= 100
    assert "lies in 1 of the 25 slots" in " ".join(vi.report(model, images, tmp_path).findings)


def test_values_without_outliers_lead(tmp_path, unpainted):
    model, images = small_model(image_size=20, n_layers=1), noise_images(40, (20, 20))
    model.W_pos.data *= 0
    assert "Outliers take" not in str(vi.report(model, images, tmp_path))
    model.W_pos.data[7] = 100
    report = vi.report(model, images, tmp_path)
    value = report.result.table.query("condition == 'intact'").groupby("metric").value.first()
    share, rank = value.pos_variance_no_outliers, value.effective_rank_no_outliers
    assert share < 0.05
    assert rank > 5
    text = " ".join(report.findings)
    assert f"is positional peaks at {share:.1%} in layer 0 intact" in text
    assert f"Outliers take it from {share:.1%} to {value.pos_variance:.1%} in layer 0" in text
    assert f"Outliers take it from {rank:.1f} to 1.0 in layer 0" in text
    for shown in (str(report), text_of(report)):
        assert shown.index("Positional share without") < shown.index("Positional share of var")
        assert shown.index("Effective rank without") < shown.index("Effective rank, lowest")


def test_a_change_has_its_paired_interval(tmp_path, unpainted):
    report = vi.report(small_model("sincos"), noise_images(20), tmp_path)
    intact = report.result.table.query("metric == 'ssdc' and condition == 'intact'")
    layer = intact.layer[intact.value.idxmax()]
    changes = report.result.compare("no PE", "intact")
    row = changes[(changes.metric == "ssdc") & (changes.layer == layer)].iloc[0]
    assert row.high < 0
    expected = f"{row.value:+.2f} ({row.low:+.2f} to {row.high:+.2f}) with the PE removed"
    assert expected in " ".join(report.findings)
    assert "count as only" not in " ".join(report.findings)


def test_file_and_class_names_stay_text(tmp_path, unpainted):
    photos = tmp_path / "=<b>$x^$"
    for index, image in enumerate(noise_images(6)):
        (folder := photos / ("<b>cat", "=dog")[index % 2]).mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{index}.png")
    (photos / "=dog" / "<script>.png").write_bytes((folder / "5.png").read_bytes()[:100])
    model = small_model(class_names=list("abcde"))
    report = vi.report(model, photos, tmp_path / "out", skip_unreadable=True)
    for name in ("=<b>$x^$", "<b>cat", "<script>.png"):
        assert name in text_of(report)
    source = report.path.read_text(encoding="utf-8")
    assert "<b>" not in source
    assert "<script" not in source
    assert "accuracy" not in set(report.result.table.metric)


@pytest.mark.parametrize("blocked", ["file", "file/below", "taken"])
def test_an_unwritable_folder_fails_before_the_work(blocked, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "taken" / "report.html").mkdir(parents=True)
    monkeypatch.setattr(report_module, "load_images", lambda _: pytest.fail("The work began."))
    with pytest.raises(OSError, match=f"Could not write to .*{blocked}|report.html is in the way"):
        vi.report(small_model(), noise_images(), tmp_path / blocked)


def test_the_sample_is_named_for_what_it_is(tmp_path, unpainted):
    with storage.claim(tmp_path):  # a caller may hold the folder itself
        report = vi.report(small_model(n_layers=1), out=tmp_path)
    assert "crops of a few photos" in text_of(report)
    assert "crops of a few photos" in str(report)


def test_a_grid_of_one_patch_is_refused(tmp_path):
    with pytest.raises(vi.NotApplicableError, match="one patch"):
        vi.report(small_model(image_size=4), Image.new("RGB", (4, 4)), tmp_path / "out")
    assert not (tmp_path / "out").exists()
