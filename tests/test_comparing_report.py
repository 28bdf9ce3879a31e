"""The report on several models, and the atlas that is built on it."""

import gc
import html
import runpy
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import vitpe_interp as vi
from tests.helpers import noise_images, small_model
from vitpe_interp.metrics.intervals import from_replicates
from vitpe_interp.reports import plan
from vitpe_interp.reports.comparing_page import panel
from vitpe_interp.reports.comparing_text import clear_differences, comparing_findings
from vitpe_interp.reports.quantities import QUANTITIES
from vitpe_interp.viz import page

ROOT = Path(__file__).parent.parent
STRONG = "<b>$strong^$"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    strong = small_model("sincos", n_layers=2, class_token=False, pooling="mean", n_classes=0)
    strong.patch_embed.weight.data *= 0.05
    blind = small_model("none", n_layers=4)
    models = {STRONG: strong, "blind": blind, "twin": blind}
    return vi.report(models, noise_images(100), tmp_path_factory.mktemp("report"))


def test_planted_position_is_a_clear_difference_and_a_twin_is_none(report):
    clear = clear_differences(report.result)
    assert set(clear.Higher) == {STRONG}
    for name in ("Probe R² at the input", "Leak into the output (permuted)"):
        assert set(clear[clear.Quantity == name].Lower) == {"blind", "twin"}
    assert f"{STRONG} is clearly above blind and twin." in report.findings[0]
    assert "sure and large in" in report.findings[-1]
    assert "Top-1 accuracy (intact)" in report.findings[-1]


def test_a_difference_is_that_of_compare(report):
    halfway = next(each for each in QUANTITIES if each.name == "Probe R² halfway")
    gap = next(halfway.differences(report.result)).gap
    rows = report.result.compare(STRONG, "blind").query("metric == 'probe_r2' and layer == 1")
    np.testing.assert_allclose(gap[:3], rows[["value", "low", "high"]].iloc[0])


def test_late_heads_and_the_leak_take_the_right_rows(report):
    result, named = report.result.of_model("blind"), {each.name: each for each in QUANTITIES}
    late = result.table.query("metric == 'positional_score' and layer >= 2").value
    assert named["Mean positional score of late heads"].read(result).value == late.mean()
    # Without position, the share at the output is all noise: about 1 in the 100 images.
    assert abs(named["Leak into the output (permuted)"].read(result).value) < 0.002


def test_the_page_and_its_files(report):
    source = report.path.read_text(encoding="utf-8")
    assert "<b>" not in source
    assert list(report.left_out) == [
        f"Accuracy, for {STRONG}",
        *(f"The condition 'no PE', for {name}" for name in ("blind", "twin")),
    ]
    for text in (*report.findings, *report.left_out.values()):
        assert text in html.unescape(source)
    assert pd.read_csv(report.path.with_name("table.csv")).columns[0] == "model"
    assert comparing_findings(vi.Result.load(report.path.parent)) == report.findings


def test_the_output_ends_each_line(report):
    line = next(
        x for x in panel(report.result, "probe_r2", "permuted").lines if x.get_label() == STRONG
    )
    rows = report.result.of_model(STRONG).table.query("metric == 'probe_r2'")
    assert list(rows.site) == ["resid_pre", "resid_pre", "ln_final_out"]
    np.testing.assert_allclose(line.get_data(), [[0, 0.5, 1], rows.value])


def planted(n_images=100, **replicates):
    """A result in which each model's top-1 has these values without each group of images."""

    def one(values):
        row = vi.Row("accuracy", from_replicates(values.mean(), values), n_images)
        about = {"images": "", "n_images": n_images, "seed": 0, "skipped": [], "n_layers": 1}
        return vi.Result.from_findings([("intact", None, None, row)], about)

    return vi.Result.from_models({name: one(values) for name, values in replicates.items()})


def test_a_clear_difference_is_paired_sure_and_large():
    noisy = 0.5 + 0.02 * np.array([1, -1] * 5)  # each model's own interval is ±0.14
    (sentence,) = comparing_findings(planted(a=noisy, b=noisy + 0.03))
    assert sentence.endswith("b is clearly above a, by 3.0 points.")
    for unsure_or_small in (noisy[::-1] + 0.3, noisy + 0.01):
        (sentence,) = comparing_findings(planted(a=noisy, b=unsure_or_small))
        assert sentence.startswith("No difference is both sure and large")
    (sentence,) = comparing_findings(planted(9, a=noisy, b=noisy + 0.3))
    assert sentence.startswith("There are too few independent images")


def test_crops_of_a_few_photos_give_no_verdict_on_probes(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "png", lambda figure, dpi: b"")
    models = {scheme: small_model(scheme, n_layers=1) for scheme in ("sincos", "none")}
    *_, unjudged, caution = vi.report(models, out=tmp_path).findings
    assert "too few independent images to judge: Probe R² at the input" in unjudged
    assert "128 images count as only 5" in caution


def test_names_are_checked_first_and_loaded_one_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "png", lambda figure, dpi: b"")
    names, held, load = (
        [tmp_path / "a", tmp_path / "b"],
        weakref.WeakSet(),
        vi.HookedViT.from_pretrained,
    )
    small_model(n_layers=1).save_pretrained(names[0])
    small_model(n_layers=2, pooling="mean", pool_before_norm=True).save_pretrained(names[1])

    def load_alone(name, **options):
        gc.collect()
        assert not held
        held.add(model := load(name, **options))
        return model

    monkeypatch.setattr(vi.HookedViT, "from_pretrained", load_alone)
    table = vi.report(names, noise_images(3), tmp_path / "out").result.table
    assert list(table.query("variant == 'output'").site.unique()) == ["ln_final_out", "resid_post"]
    monkeypatch.setattr(plan, "measure", lambda *_, **__: pytest.fail("The work began."))
    with pytest.raises(OSError, match="missing"):
        vi.report([*names, tmp_path / "missing"], noise_images(3), tmp_path / "other")
    assert not (tmp_path / "other").exists()


def test_the_atlas_is_redrawn_from_a_stored_result(report, tmp_path, capsys):
    pytest.importorskip("resource")
    atlas = runpy.run_path(str(ROOT / "scripts/atlas.py"))
    results = {name: report.result.of_model(name) for name in (STRONG, "blind")}
    vi.Result.from_models({"strong": results[STRONG], "blind": results["blind"]}).save(tmp_path)
    (tmp_path / "images").mkdir()
    written = tmp_path / "atlas.md"
    written.write_text(f"before\n{atlas['BEGIN']}\nstale\n{atlas['END']}\nafter\n")
    atlas["main"](["--redraw", "--out", str(tmp_path), "--docs", str(tmp_path)])
    text = written.read_text(encoding="utf-8")
    first = results[STRONG].table.query("metric == 'probe_r2'").value.iloc[0]
    assert f"| Probe R² at the input | {first:.2f} " in text
    assert (text[:6], text[-6:], "stale" in text) == ("before", "after\n", False)
    assert (tmp_path / "images/atlas.png").exists()
    assert "| Probe R² at the input | strong | blind |" in capsys.readouterr().out
