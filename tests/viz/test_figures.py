"""What is drawn equals the numbers."""

import io

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
import torch
from IPython.core.formatters import DisplayFormatter
from matplotlib.figure import Figure
from sklearn.decomposition import PCA
from sklearn.metrics.pairwise import cosine_similarity

import vitpe_interp as vi
from tests.helpers import noise_images, pixels, small_model
from vitpe_interp.viz.style import line_styles

ODD = ["_hidden", "$x^$ and $5", "</script><b>", "=1+1"]


@pytest.fixture(scope="module")
def result():
    metrics = [vi.SSDC(), vi.Accuracy(), vi.PositionProbe(), vi.PositionalComponents()]
    metrics += [vi.AttentionDistance(), vi.AttentionByOffset(), vi.PositionalScore()]
    conditions = {"intact": [], "permuted": vi.PermuteTokens()}
    return vi.measure(small_model(), noise_images(), metrics, conditions)


def rows(result, metric, condition):
    return result.table.query("metric == @metric and condition == @condition")


def lines(ax):
    return {line.get_label(): line for line in ax.lines}


def shown(figure):
    return [ax.images[0].get_array().filled(np.nan) for ax in figure.axes if ax.images]


def svg(figure):
    file = io.StringIO()
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, format="svg")
    return file.getvalue()


def test_curves_draw_values_bands_and_chance(result):
    ax = vi.plot.curves(result.table.sample(frac=1, random_state=0), "probe_distance")
    for name, band in zip(["intact", "permuted"], ax.collections, strict=True):
        expected = rows(result, "probe_distance", name)
        np.testing.assert_array_equal(lines(ax)[name].get_xydata(), expected[["layer", "value"]])
        corners = {*zip(expected.layer, expected.low, strict=True)}
        corners |= {*zip(expected.layer, expected.high, strict=True)}
        assert set(map(tuple, band.get_paths()[0].vertices)) == corners
    assert lines(ax)["chance"].get_ydata()[0] == expected.chance.iloc[0]


def test_chance_that_differs_by_condition_is_drawn_for_each(result):
    ax = vi.plot.curves(result, "pos_variance")
    drawn = [line.get_ydata() for line in ax.lines if line.get_label() == "chance"]
    expected = [rows(result, "pos_variance", name).chance for name in ("intact", "permuted")]
    np.testing.assert_array_equal(drawn, expected)


def test_curves_of_heads_are_their_mean_and_say_so(result):
    ax = vi.plot.curves(result, "attention_distance")
    heads = rows(result, "attention_distance", "permuted").value.to_numpy().reshape(3, 2)
    np.testing.assert_allclose(lines(ax)["permuted"].get_ydata(), heads.mean(1))
    assert "mean of heads" in ax.get_ylabel()
    assert not ax.collections


def test_a_missing_value_leaves_a_gap():
    table = pd.DataFrame({"model": "a", "metric": "m", "layer": [0, 1, 2], "value": [1, None, 3]})
    ax = vi.plot.curves(table, "m", by="model")
    np.testing.assert_array_equal(lines(ax)["a"].get_ydata(), [1, np.nan, 3])


def test_ambiguous_rows_are_refused_and_never_mixed(result):
    table = result.table
    two_sites = pd.concat([table, table.assign(site="mlp_out", value=table.value + 1)])
    with pytest.raises(ValueError, match="Say which site of 'ssdc': resid_pre, mlp_out"):
        vi.plot.curves(two_sites, "ssdc")
    ax = vi.plot.curves(two_sites, "ssdc", site="mlp_out")
    expected = rows(result, "ssdc", "intact").value + 1
    np.testing.assert_array_equal(lines(ax)["intact"].get_ydata(), expected)
    with pytest.raises(ValueError, match="they differ in seed"):
        vi.plot.curves(pd.concat([table.assign(seed=0), table.assign(seed=1)]), "ssdc")


@pytest.mark.parametrize(
    ("draw", "arguments", "message"),
    [
        ("curves", ["sdc"], "Did you mean 'ssdc'"),
        ("curves", ["accuracy"], "has no layers"),
        ("intervals", ["ssdc"], "Say which layer"),
        ("head_grid", ["ssdc", "intact"], "has no heads"),
        ("head_grid", ["attention_distance"], "Say which condition"),
        ("probe_map", ["intact"], "Say which layer"),
        ("similarity_matrices", [["permute"]], "Did you mean 'permuted'"),
    ],
)
def test_a_wrong_request_says_what_to_do(result, draw, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(vi.plot, draw)(result, *arguments)


def test_intervals_draw_values_and_their_ends(result):
    ax = vi.plot.intervals(result, "accuracy")
    assert [label.get_text() for label in ax.get_yticklabels()] == ["intact", "permuted"]
    for y, name in enumerate(["intact", "permuted"]):
        row = rows(result, "accuracy", name).iloc[0]
        assert lines(ax)[name].get_xydata().tolist() == [[row.value, y]]
        assert ax.collections[y].get_segments()[0].tolist() == [[row.low, y], [row.high, y]]


def test_a_condition_keeps_its_look_in_every_figure(result):
    alone = result.table.query("condition == 'permuted'")
    drawn = [
        lines(vi.plot.curves(result, "ssdc"))["permuted"],
        lines(vi.plot.curves(alone, "ssdc"))["permuted"],
        lines(vi.plot.intervals(result, "fragility"))["permuted"],
        vi.plot.probe_predictions(result, "permuted", 0).lines[0],
    ]
    assert len({line.get_color() for line in drawn}) == 1


def test_looks_differ_even_without_colour():
    names = ["intact", *(f"scale {i}" for i in range(29))]
    assert len({look.color for look in line_styles(names[:10]).values()}) == 10
    assert len({(look.marker, look.linestyle) for look in line_styles(names).values()}) == 30


def test_similarity_matrices_share_one_scale(result):
    figure = vi.plot.similarity_matrices(result, layers=[0, -1])
    expected = [result.similarity(name, i) for name in ("intact", "permuted") for i in (0, 2)]
    np.testing.assert_array_equal(shown(figure), expected)
    limits = {ax.images[0].get_clim() for ax in figure.axes if ax.images}
    assert limits == {(np.min(expected), np.max(expected))}
    assert figure.axes[1].get_title() == "layer 2"


def test_maps_show_their_arrays(result):
    where = ("permuted", 1)
    patch = vi.plot.patch_similarity(result, *where, patch=(1, 3))
    np.testing.assert_array_equal(shown(patch.figure)[0].ravel(), result.similarity(*where)[7])
    for draw, name in [("probe_map", "probe_error_map"), ("positional_spectrum", "pos_spectrum")]:
        ax = getattr(vi.plot, draw)(result, *where)
        np.testing.assert_array_equal(shown(ax.figure)[0], result.array(name, *where))
    assert ax.images[0].get_extent() == [-2.5, 1.5, 1.5, -1.5]  # np.fft's frequencies of 4 and 3
    offsets = vi.plot.attention_by_offset(result, *where)
    np.testing.assert_array_equal(shown(offsets), result.array("attention_by_offset", *where))
    assert offsets.axes[0].images[0].get_extent() == [-3.5, 3.5, 2.5, -2.5]
    with pytest.raises(ValueError, match="off the 3×4 grid"):
        vi.plot.patch_similarity(result, *where, patch=(3, 1))


def test_head_grid_has_layers_across(result):
    drawn = shown(vi.plot.head_grid(result, "positional_score").figure)[0]
    for row in rows(result, "positional_score", "permuted").itertuples():
        assert drawn[row.head, row.layer] == row.value


@pytest.mark.parametrize(("index", "axis", "side"), [(0, "row", 3), (1, "column", 4)])
def test_probe_predictions(result, index, axis, side):
    ax = vi.plot.probe_predictions(result, "permuted", 2, axis=axis)
    mean, low, high = result.array("probe_predicted", "permuted", 2)[index, :side].T
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), mean)
    band, points = ax.collections
    assert set(map(tuple, band.get_paths()[0].vertices)) == {*enumerate(low), *enumerate(high)}
    example = result.array("probe_example", "permuted", 2)
    np.testing.assert_array_equal(points.get_offsets(), example[:, :, index])


def test_table_figures_agree_with_scikit_learn():
    model = small_model(n_registers=2)
    table = model.W_pos[3:].detach().double().numpy()
    cache = model.run_with_cache(pixels())[1]
    for source in (model, cache, table.reshape(3, 4, -1)):
        mosaic = shown(vi.plot.table_similarity(source).figure)[0]
        tile = mosaic[3:6, 8:12]  # of the cell in row 1, column 2
        np.testing.assert_allclose(tile.ravel(), cosine_similarity(table)[6], atol=1e-6)
    figure, pca = vi.plot.table_components(model, 2), PCA(2)
    expected = pca.fit_transform(table).T.reshape(2, 3, 4)
    np.testing.assert_allclose(np.abs(shown(figure)), np.abs(expected), atol=1e-6)
    assert figure.axes[1].get_title() == f"PC 2 ({pca.explained_variance_ratio_[1]:.0%})"


def test_alibi_and_rope_kernels_match_their_formulas():
    d_row, d_column = np.mgrid[-2:3, -3:4]
    frequencies = 100.0 ** (-4 * np.arange(4) / 16)
    angles = np.concatenate([np.multiply.outer(d, frequencies) for d in (d_row, d_column)], -1)
    cases = [
        ("alibi", vi.plot.bias_kernels, [-s * np.hypot(d_row, d_column) for s in (2**-4, 2**-8)]),
        ("rope", vi.plot.rotary_kernels, [np.cos(angles).mean(-1)] * 2),
    ]
    for scheme, draw, expected in cases:
        model = small_model(scheme, n_registers=1)
        for source in (model, model.run_with_cache(pixels(1), remove_batch_dim=True)[1]):
            np.testing.assert_allclose(shown(draw(source, -1)), expected, atol=1e-6)


def test_a_kernel_is_key_minus_query():
    model = small_model("relative_bias")
    cache = model.run_with_cache(pixels())[1]
    query, key = (1, 1), (0, 3)
    expected = cache.as_grid("pos_bias", 1)[0, 1, *query, *key]
    for source in (model, cache):
        assert shown(vi.plot.bias_kernels(source, 1))[1][2 - 1, 3 + 2] == pytest.approx(
            expected.item()
        )


@pytest.mark.parametrize("scheme", ["relative", "semantic"])
def test_a_bias_that_reads_content_needs_a_cache(scheme):
    model = small_model(scheme)
    with pytest.raises(vi.NotApplicableError, match="Pass a cache"):
        vi.plot.bias_kernels(model)
    cache = model.run_with_cache(pixels())[1]
    corner = cache.as_grid("pos_bias", 0)[:, 0, 0, 0, 2, 3].mean()
    assert shown(vi.plot.bias_kernels(cache))[0][-1, -1] == pytest.approx(corner.item(), abs=1e-6)


@pytest.mark.parametrize("draw", ["table_similarity", "bias_kernels", "rotary_kernels"])
def test_a_signal_that_the_model_lacks_is_refused(draw):
    with pytest.raises(vi.NotApplicableError, match="pos_encoding='none'"):
        getattr(vi.plot, draw)(small_model("none"))


def test_labelled_heatmap():
    words = {"xlabel": ODD[1], "ylabel": ODD[1], "label": ODD[1], "diverging": True}
    values = torch.tensor([[1.0, -3, torch.nan, 0]], requires_grad=True)
    ax = vi.plot.labelled_heatmap(values, row_labels=ODD[1:2], column_labels=ODD, **words)
    assert ax.images[0].get_clim() == (-3, 3)
    assert svg(ax.figure).count(f">{ODD[1]}<") == 5
    with pytest.raises(ValueError, match="1 row and 3 column labels for a 1×4 matrix"):
        vi.plot.labelled_heatmap(values, row_labels=[0], column_labels=ODD[:3], **words)


def test_names_stay_text_in_figures_and_in_a_notebook():
    conditions = {name: [] for name in ODD}
    metrics = [vi.SSDC(layers=0, variant="$\\bad$"), vi.Accuracy(), vi.AttentionDistance(layers=0)]
    result = vi.measure(small_model(), noise_images(6), metrics, conditions)
    for ax in (vi.plot.curves(result, "ssdc"), vi.plot.intervals(result, "accuracy")):
        text = svg(ax.figure)
        for name in ["_hidden", "$x^$ and $5", "&lt;/script&gt;&lt;b&gt;", "=1+1"]:
            assert f">{name}<" in text
    assert ">$\\bad$<" in svg(result.plot())
    assert "&lt;/script&gt;&lt;b&gt;" in result._repr_html_()
    assert "<b>" not in result._repr_html_()


def test_plot_shows_everything_and_leaves_no_panel_empty(result):
    panels = [ax for ax in result.plot().axes if ax.get_label() != "<colorbar>"]
    assert all(ax.has_data() for ax in panels)
    # A panel a metric and 3 head grids; then, for each of two conditions, 3 probe and
    # spectrum panels, 3 similarity matrices and 2 heads' offsets.
    assert result.table.metric.nunique() == 15
    assert len(panels) == 15 + 3 + 2 * (3 + 3 + 2)


def test_a_result_displays_its_numbers(result):
    page = DisplayFormatter().format(result)[0]["text/html"]
    for metric in ("ssdc", "accuracy"):
        assert f"<td>{rows(result, metric, 'permuted').value.iloc[-1]:z.3f}</td>" in page


def test_figures_show_in_a_notebook_without_global_state(result):
    import matplotlib.pyplot as plt

    settings, open_figures = mpl.rcParams.copy(), plt.get_fignums()
    for drawn in (vi.plot.curves(result, "ssdc"), vi.plot.similarity_matrices(result, layers=0)):
        assert "image/png" in DisplayFormatter().format(drawn)[0]
    assert dict.__eq__(settings, mpl.rcParams)
    assert plt.get_fignums() == open_figures


def test_figures_draw_on_the_axes_they_are_given(result):
    figure = Figure()
    axes = figure.subplots(1, 3)
    assert vi.plot.curves(result, "ssdc", ax=axes[0]) is axes[0]
    assert vi.plot.similarity_matrices(result, layers=0, ax=axes[1:]) is figure
    assert all(ax.has_data() for ax in axes)
    with pytest.raises(ValueError, match="needs 2×3 axes"):
        vi.plot.similarity_matrices(result, ax=axes)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_a_line_for_each_head_is_not_called_their_mean(result):
    ax = vi.plot.curves(result, "positional_score", by="head")
    expected = rows(result, "positional_score", "permuted").query("head == 1")
    np.testing.assert_array_equal(lines(ax)["head 1"].get_ydata(), expected.value)
    assert ax.get_ylabel() == "Positional score"
    assert len(ax.collections) == 2


def test_the_legend_names_every_line(result):
    table = result.table.replace({"permuted": "chance"})
    assert legend(vi.plot.curves(table, "probe_r2")) == ["intact", "chance", "chance level"]
    intact = rows(result, "ssdc", "intact")
    variants = pd.concat([intact, intact.assign(variant="other")])
    assert legend(vi.plot.curves(variants, "ssdc", by="variant")) == ["no variant", "other"]


def test_variants_of_ssdc_may_differ_in_their_layers():
    metrics = [vi.SSDC(layers=0), vi.SSDC(variant="all")]
    result = vi.measure(small_model(), noise_images(6), metrics)
    assert len(shown(vi.plot.similarity_matrices(result))) == 1
    assert len(shown(result.plot())) == 1 + 3


def test_a_wrong_kind_of_argument_is_named(result):
    with pytest.raises(TypeError, match=r"array of \(rows, columns, width\), got Result"):
        vi.plot.table_similarity(result)
    with pytest.raises(ValueError, match="layer must be one whole number"):
        vi.plot.bias_kernels(small_model("alibi"), [0, 1])


@pytest.mark.filterwarnings("error")
def test_probe_predictions_on_a_grid_of_one_row():
    model, images = small_model(image_size=(4, 16)), noise_images(10, (4, 16))
    result = vi.measure(model, images, vi.PositionProbe(layers=0))
    assert vi.plot.probe_predictions(result, axis="row").get_ylim() == (-0.05, 1.2)


def sweep(over, **options):
    return vi.patching_sweep(small_model(), pixels(), over, target=vi.AblatePE(), **options)


@pytest.mark.parametrize(
    ("over", "options", "down"),
    [
        ("head", {}, ["head"]),
        ("head", {"point": ["v", "q"]}, ["point", "head"]),
        ("component", {}, ["point"]),
        ("patch", {"layers": [0, 2]}, ["row", "column"]),
        ("region", {"regions": {"top": vi.Region(rows=0), "class": "prefix"}}, ["region"]),
    ],
)
def test_a_sweep_has_layers_across_like_head_grid(over, options, down):
    swept = sweep(over, **options)
    ax = swept.plot(value="change")
    names, layers = (
        [tick.get_text() for tick in axis.get_ticklabels()] for axis in (ax.yaxis, ax.xaxis)
    )
    drawn, cells = shown(ax.figure)[0], swept.table[down].astype(str).agg(" ".join, axis=1)
    assert ax.get_xlabel() == "Layer"
    assert names == list(cells.unique())
    for name, row in zip(cells, swept.table.itertuples(), strict=True):
        assert drawn[names.index(name), layers.index(str(row.layer))] == row.change


@pytest.mark.parametrize("points", [["resid_pre"], ["resid_pre", "mlp_out"]])
def test_one_layer_of_a_sweep_over_patches_lies_on_its_grid(points):
    swept = sweep("patch", point=points, layers=[0, 1], method="attribution")
    ax = swept.plot(value="change", layer=1)
    expected = swept.table.query("layer == 1").change.to_numpy().reshape(-1, 4)
    np.testing.assert_array_equal(shown(ax.figure)[0], expected)
    assert ax.get_title().endswith("attribution, layer 1")
