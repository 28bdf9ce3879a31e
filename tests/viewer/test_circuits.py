import html
import json
import re

import numpy as np
import pytest
from circuitsvis.utils import render
from playwright.sync_api import expect

import vitpe_interp as vi
from tests.helpers import pixels
from tests.viewer.screen import cache_of, vit_b_shaped


@pytest.fixture(autouse=True)
def no_probe(monkeypatch):
    monkeypatch.setattr(render, "internet_on", lambda: pytest.fail("It probed the network"))


def properties(view):
    source = html.unescape(view._repr_html_())
    return json.loads(re.search(r"CircuitsVis\.Attention\w+,\s*(\{.*\})\s*\)", source)[1])


def test_heads_are_unmasked_labelled_and_scaled():
    swap = vi.PermuteTokens(permutation=[5, 1, 2, 3, 4, 11, *range(6, 11), 0])
    cache = cache_of(pixels(), interventions=swap)
    given = properties(vi.attention_heads(cache, -1, image=2, heads=[1, 3]))
    expected = cache["pattern", 2][2, [1, 3]].numpy()
    np.testing.assert_allclose(given["attention"], expected, rtol=0.005)
    assert given["maskUpperTri"] is False
    assert given["maxValue"] == pytest.approx(np.quantile(expected, 0.995), rel=0.005)
    assert given["attentionHeadNames"] == ["Head 1", "Head 3"]
    assert given["tokens"][:5] == ["class", "register 0", "register 1", "r0c0←r1c1", "r0c1"]
    assert given["tokens"][-2:] == ["r2c2", "r2c3←r0c0"]
    assert len(given["tokens"]) == 15


def test_one_pattern_has_no_batch_axis():
    cache = cache_of(pixels(1)).remove_batch_dim()
    given = properties(vi.attention_pattern(cache, 1, 2, max_value=0.25))
    np.testing.assert_allclose(given["attention"], cache["pattern", 1][2], rtol=0.005)
    assert (given["maxValue"], given["maskUpperTri"]) == (0.25, False)


def test_refusals():
    cache = vit_b_shaped(spread=3)
    with pytest.raises(ValueError, match=r"at most 5 with heads=.*show_attention"):
        vi.attention_heads(cache, 0)
    with pytest.raises(ValueError, match="no head 12"):
        vi.attention_pattern(cache, 0, 12)
    with pytest.raises(ValueError, match="max_value"):
        vi.attention_pattern(cache, 0, 0, max_value=0)


def test_views_draw_offline_and_twice_on_a_page(visit):
    cache = cache_of(pixels())
    heads, pattern = vi.attention_heads(cache, 0).html, vi.attention_pattern(cache, 0, 1).html
    page = visit(f'<meta charset="utf-8">{heads}{pattern}{pattern}<p>after</p>')
    for frame, n_canvases in zip(page.locator("iframe").all(), [5, 1, 1], strict=True):
        expect(frame.content_frame.locator("canvas")).to_have_count(n_canvases, timeout=30_000)
    assert page.locator("body > p").inner_text() == "after"
