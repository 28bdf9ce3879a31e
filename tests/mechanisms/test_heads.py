import math

import numpy as np
import pytest
import torch

import vitpe_interp as vi
from tests.helpers import noise_images, small_model
from tests.mechanisms import planted

PERMUTED = {"intact": [], "permuted": vi.PermuteTokens()}


def with_patterns(model, *heads):
    """Force these (token, token) patterns on layer 0."""
    pattern = torch.stack(heads)
    return model.hooks([(("pattern", 0), lambda x, hook: pattern.expand_as(x))])


def reads_cell_above():
    """On a 3×4 grid. The top row reads the class token."""
    pattern = torch.zeros(13, 13)
    pattern[:5, 0] = 1
    pattern[torch.arange(5, 13), torch.arange(1, 9)] = 1
    return pattern


UNIFORM = torch.full((13, 13), 1 / 13)


def test_distance_leaves_out_the_prefix_and_a_uniform_head_is_at_chance():
    cells = [(row, column) for row in range(3) for column in range(4)]
    level = np.mean([math.dist(a, b) for a in cells for b in cells])
    with with_patterns(small_model(), reads_cell_above(), UNIFORM) as model:
        table = vi.measure(model, noise_images(4), vi.AttentionDistance(layers=0)).table
    assert table["head"].tolist() == [0, 1]
    assert table.site.isna().all()
    np.testing.assert_allclose(table.value, [1, level], rtol=1e-5)
    np.testing.assert_allclose(table.chance, level, rtol=1e-5)


def test_entropy_of_planted_patterns():
    with with_patterns(small_model(), reads_cell_above(), UNIFORM) as model:
        table = vi.measure(model, noise_images(4), vi.AttentionEntropy(layers=0)).table
    np.testing.assert_allclose(table.value, [0, math.log(13)], atol=1e-5)
    np.testing.assert_allclose(table.chance, math.log(13), rtol=1e-5)


@pytest.mark.parametrize("settings", [{"causal": True}, {"n_registers": 2}])
def test_chance_is_what_a_head_with_no_queries_gets(settings):
    model = small_model(**settings)
    metrics = [vi.AttentionDistance(), vi.AttentionEntropy(), vi.AttentionSinks(norm_ratio=1.1)]
    table = vi.measure(model, noise_images(4), metrics, {"flat": vi.Ablate("q")}).table
    np.testing.assert_allclose(table.value, table.chance, atol=1e-5)


def test_offsets_are_key_minus_query_and_a_mean_for_each_pair():
    with with_patterns(small_model(), reads_cell_above(), UNIFORM) as model:
        result = vi.measure(model, noise_images(5), vi.AttentionByOffset(layers=0), batch_size=2)
    above, uniform = result.array("attention_by_offset")
    expected = np.zeros((5, 7))
    expected[1, 3] = 1
    np.testing.assert_allclose(above, expected, atol=1e-6)
    np.testing.assert_allclose(uniform, 1 / 13, rtol=1e-5)


def test_sinks_find_the_prefix_and_a_planted_high_norm_patch():
    def enlarge(stream, hook):
        stream[:, 2] *= 100

    model = small_model()
    with with_patterns(model, reads_cell_above(), UNIFORM), model.hooks([("embed", enlarge)]):
        table = vi.measure(model, noise_images(4), vi.AttentionSinks(layers=0)).table
    values = table.groupby("metric").value.agg(list)
    np.testing.assert_allclose(values["attention_on_prefix"], [4 / 12, 1 / 13], rtol=1e-5)
    np.testing.assert_allclose(values["attention_on_high_norm"], [1 / 12, 1 / 13], rtol=1e-5)


def test_positional_score_singles_out_the_planted_head():
    model, images = planted.planted_model(), noise_images(60)
    table = vi.measure(model, images, vi.PositionalScore(), PERMUTED).table
    assert set(table.condition) == {"permuted"}
    is_planted = (table.layer == 1) & (table["head"] == planted.POSITIONAL)
    assert table.value[is_planted].item() == pytest.approx(1 - 1 / 11, abs=0.01)
    assert table.value[~is_planted].abs().max() < 0.02

    # The others are not at zero for want of a pattern.
    pattern = model.run_with_cache(model.preprocess(images))[1]["pattern", 1]
    assert pattern[:, planted.CLASS_READER, :, 0].min() > 0.99
    assert pattern[:, planted.CONTENT, 1:, 1:].amax(-1).mean() > 0.5


def test_a_head_that_reads_itself_needs_no_position():
    with with_patterns(small_model(), torch.eye(13), UNIFORM) as model:
        table = vi.measure(model, noise_images(4), vi.PositionalScore(layers=0), PERMUTED).table
    np.testing.assert_allclose(table.value, 0, atol=1e-6)


@pytest.mark.parametrize("first", [[], vi.PermuteTokens()])
def test_positional_score_is_missing_where_no_content_moved(first):
    conditions = {"first": first, "scaled": [first, vi.ScalePE(0.5)]}
    table = vi.measure(small_model(), noise_images(4), vi.PositionalScore(), conditions).table
    assert len(table) == 6
    assert table.value.isna().all()


@pytest.mark.parametrize("metric", [vi.PositionalScore(), vi.CKA()])
def test_a_paired_metric_refuses_one_condition(metric):
    with pytest.raises(vi.NotApplicableError, match="only one"):
        vi.measure(small_model(), noise_images(4), metric)


def test_nothing_depends_on_batch_size():
    metrics = [
        vi.AttentionDistance(),
        vi.AttentionSinks(norm_ratio=1.1),
        vi.PositionalScore(),
        vi.CKA(),
        vi.CKA(against_layer=1, variant="layers"),
        vi.NeighbourhoodPreservation(k=3),
    ]
    one, other = (
        vi.measure(small_model(), noise_images(11), metrics, PERMUTED, batch_size=size).table
        for size in (3, 11)
    )
    np.testing.assert_allclose(one.value, other.value, atol=1e-5)


def test_a_uniform_causal_head_is_not_positional():
    model = small_model("none", causal=True)
    model.add_hook("q", lambda q, hook: 0 * q)
    conditions = {"intact": [], "permuted": vi.PermuteTokens()}
    table = vi.measure(model, noise_images(), vi.PositionalScore(), conditions).table
    assert table.value.abs().max() < 1e-5
