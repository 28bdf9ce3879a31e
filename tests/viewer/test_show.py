import pytest
import torch

import vitpe_interp as vi
from tests.helpers import noise_images, pixels, small_model
from tests.viewer.screen import cache_of, vit_b_shaped


@pytest.mark.parametrize("spread", [3, 10.4])  # at 10.4 all levels are equally common
def test_the_size_of_vit_b(spread):
    cache = vit_b_shaped(spread)
    assert len(vi.show_attention(cache, layers=[0]).html.encode()) <= 1e6
    assert len(vi.show_attention(cache).html.encode()) <= 8e6


def test_a_huge_view_says_how_to_narrow_it():
    cache = cache_of(pixels(1, (160, 160)), ["pattern", "input"])
    with pytest.raises(ValueError, match=r"48 MB.*at most 1 with layers="):
        vi.show_attention(cache)
    assert len(vi.show_attention(cache, layers=[0]).html) < 25e6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": pixels(2)}, "2 images for a cache of 3"),
        ({"images": noise_images(4)}, "4 images for a cache of 3"),
        ({"images": None}, "holds no picture"),
        ({"images": pixels(size=(16, 12))}, "16×12 pixels, but the model saw 12×16"),
        ({"images": pixels().permute(0, 2, 3, 1)}, r"\(batch, 3, height, width\)"),
        ({"image": 3}, "no image 3"),
        ({"image": [0, 1]}, "one whole number"),
        ({"layers": [1]}, r"layer 1 was not cached, only those of \[0, 2\]"),
        ({"layer": 1}, "Choose from: 0, 2"),
        ({"heads": [4]}, "no head 4"),
        ({"heads": [0, 1], "head": 2}, "Choose from: 0, 1"),
        ({"head": "maen"}, "Did you mean 'mean'"),
        ({"head": "rollout", "layer": 2}, "layer 1 was not cached"),
        ({"token": 15}, "no token 15"),
    ],
)
def test_bad_options(options, message):
    cache = cache_of(pixels(), [("pattern", 0), ("pattern", 2)])
    with pytest.raises(ValueError, match=message):
        vi.show_attention(cache, **{"images": pixels(), **options})


def test_bad_caches():
    model, x = small_model(), pixels()
    result = model.run_with_cache(x)
    negative = [("pattern", lambda pattern, hook: -pattern)]
    for cache, message in [
        (result, "not a tuple"),
        ({}, "one batch"),
        ({"a": result[1], "b": model.run_with_cache(x[:2])[1]}, "one batch"),
        ({"a": result[1], "b": cache_of(x)}, "conditions differ"),
        (model.run_with_cache(x, "resid_pre")[1], "no attention"),
        (model.run_with_cache(x, pos_slice=0)[1], "pos_slice"),
        (model.run_with_cache(x, fwd_hooks=negative)[1], "negative"),
        (model.run_with_cache(x[:2])[1], "3 images for a cache of 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            vi.show_attention(cache, x)


def test_a_half_precision_cache_is_shown_and_left_as_it_was():
    _, cache = small_model().to(torch.bfloat16).run_with_cache(pixels())
    before = {name: tensor.clone() for name, tensor in cache.items()}
    assert repr(vi.show_attention(cache)).startswith(
        "<AttentionView: Attention on image 0, 3 layer"
    )
    assert all(torch.equal(cache[name], tensor) for name, tensor in before.items())


def test_save(tmp_path):
    view = vi.show_attention(cache_of(pixels()))
    view.save(tmp_path / "new" / "view.html")
    assert view.html in (tmp_path / "new" / "view.html").read_text("utf-8")
    with pytest.raises(ValueError, match="is a folder"):
        view.save(tmp_path)


def test_edited_pixels_that_were_not_cached_are_not_replaced_by_the_originals():
    x, blur = pixels(), vi.GaussianBlur(1)
    cache = small_model().run_with_cache(x, "pattern", interventions=blur)[1]
    with pytest.raises(ValueError, match="add 'hook_input' to names_filter"):
        vi.show_attention(cache, x)
