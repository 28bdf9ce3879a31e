"""Figures of several models, of some heads, and of sites outside the blocks."""

import numpy as np
import pytest

import vitpe_interp as vi
from tests.helpers import noise_images, small_model
from vitpe_interp.viz.overview import summary

CONDITIONS = {"intact": [], "permuted": vi.PermuteTokens()}
IMAGES = noise_images(10)


@pytest.fixture(scope="module")
def result():
    models = {"$two$": small_model(n_layers=2), "<b>four": small_model("rope", n_layers=4)}
    metrics = [vi.SSDC(), vi.MeanCosine("resid_post"), vi.MeanCosine("ln_final_out")]
    return vi.measure(models, IMAGES, [*metrics, vi.PositionalScore(heads=1)], CONDITIONS)


@pytest.mark.parametrize(
    ("metric", "site", "blocks_run"),
    [("ssdc", None, 0), ("mean_cosine", "resid_post", 1), ("positional_score", None, 1)],
)
def test_each_model_has_a_line_by_relative_depth(result, metric, site, blocks_run):
    ax = vi.plot.curves(result, metric, condition="permuted", site=site)
    lines = {line.get_label(): line for line in ax.lines}
    assert ax.get_xlabel().startswith("Relative depth")
    for name, n_layers in (("$two$", 2), ("<b>four", 4)):
        rows = result.of_model(name).table.query("metric == @metric and condition == 'permuted'")
        depths = (np.arange(n_layers) + blocks_run) / n_layers
        np.testing.assert_allclose(lines[name].get_xdata(), depths)
        np.testing.assert_allclose(lines[name].get_ydata(), rows.dropna(subset="layer").value)


def test_conditions_of_several_models_are_not_drawn_on_top_of_each_other(result):
    with pytest.raises(ValueError, match="they differ in condition"):
        vi.plot.curves(result, "ssdc")


def test_the_overview_and_the_notebook_table_keep_models_apart(result):
    figure = result.plot()
    assert [text.get_text() for text in figure.legends[0].get_texts()][:2] == result.models
    titles = [ax.get_title() for ax in figure.axes]
    assert titles.count("permuted, ln_final_out") == 1
    where = "metric == 'ssdc' and condition == 'intact'"
    last = result.table.query(where).groupby("model", sort=False).last()
    expected = [f"{row.value:z.3f} (layer {row.layer})" for row in last.itertuples()]
    assert list(summary(result.table).query(where)["last"]) == expected
    assert "&lt;b&gt;four" in result._repr_html_()


def test_an_overview_of_some_heads_and_of_sites_outside_the_blocks():
    metrics = [vi.AttentionByOffset(heads=[1, 3]), vi.SSDC("ln_final_out"), vi.SSDC(layers=0)]
    result = vi.measure(small_model(n_heads=4), IMAGES, metrics)
    axes = result.plot().axes
    heads = [ax.get_title() for ax in axes if "head" in ax.get_title()]
    assert heads == ["Layer 1, head 1", "Layer 1, head 3"]
    drawn = [ax.images[0].get_array() for ax in axes if ax.get_xlabel() == "Patch"]
    np.testing.assert_allclose(drawn[0], result.similarity(site="ln_final_out"))
    assert "ln_final_out" in result._repr_html_()
