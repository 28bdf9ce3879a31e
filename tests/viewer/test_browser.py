import io

import nbformat
import numpy as np
import pytest
import torch
from nbconvert import HTMLExporter
from PIL import Image

import vitpe_interp as vi
from tests.helpers import noise_images, pixels, small_model
from tests.viewer.screen import Screen, cache_of, vit_b_shaped

SHIFT = vi.PermuteTokens(permutation=[*range(1, 12), 0])  # not its own inverse


@pytest.fixture(scope="module")
def cache():
    return cache_of(pixels())


def token(row, column):
    return 3 + 4 * row + column


def test_clicking_a_patch_and_changing_layer_and_head(visit, cache):
    screen = Screen(visit(vi.show_attention(cache, pixels(), image=1)))
    screen.assert_shows(cache["pattern", 0][1, :, 0].mean(0))
    screen.click(2, 1)
    for layer, head in [(0, 3), (2, 3), (1, 0)]:
        screen.choose("layer", layer)
        screen.choose("head", head)
        screen.assert_shows(cache["pattern", layer][1, head, token(2, 1)])
    assert screen.text(".subject") == "Where patch (2, 1) looks"
    screen.choose("direction", "to")
    screen.assert_shows(cache["pattern", 1][1, 0, :, token(2, 1)])
    screen.panel.get_by_role("button", name="register 1").click()
    screen.assert_shows(cache["pattern", 1][1, 0, :, 2])
    assert screen.text(".subject") == "What looks at register 1"


def test_the_screen_itself_has_the_colours_and_the_mark_in_place(visit, cache):
    screen = Screen(visit(vi.show_attention(cache, head=2, token=token(0, 3))))
    screen.viewer.get_by_label("Overlay").fill("1")
    shot = np.asarray(Image.open(io.BytesIO(screen.settled().stage.screenshot())).convert("RGB"))
    weights = cache["pattern", 0][0, 2, token(0, 3), 3:].reshape(3, 4)
    seen = screen.heights(shot[50::100, 50::100].astype(int))
    np.testing.assert_allclose(seen, weights / weights.max(), rtol=0.06, atol=0.003)
    stage, mark = screen.stage.bounding_box(), screen.panel.locator(".chosen").bounding_box()
    place = (mark["x"] - stage["x"], mark["y"] - stage["y"], mark["width"], mark["height"])
    assert place == pytest.approx((300, 0, 100, 100), abs=1)


def test_pointing_follows_until_a_click_pins_and_then_reads_values(visit, cache):
    screen, pattern = Screen(visit(vi.show_attention(cache, head=1))), cache["pattern", 0][0, 1]
    screen.hover(1, 3)
    screen.assert_shows(pattern[token(1, 3)])
    screen.stage.page.mouse.move(0, 0)
    screen.assert_shows(pattern[0])
    screen.click(0, 2)
    screen.hover(2, 0)
    screen.assert_shows(pattern[token(0, 2)])
    value, place = screen.text(".value").split(" on ")
    assert place == "patch (2, 0)"
    assert float(value) == pytest.approx(pattern[token(0, 2), token(2, 0)].item(), rel=0.08)
    screen.click(0, 2)
    screen.hover(2, 0)
    screen.assert_shows(pattern[token(2, 0)])


def test_keyboard(visit, cache):
    screen = Screen(visit(vi.show_attention(cache, head=0, token=token(1, 2))))
    for key in ["ArrowRight", "ArrowRight", "ArrowUp", "Shift+L", "h", "h"]:
        screen.stage.press(key)
    screen.assert_shows(cache["pattern", 2][0, 2, token(0, 3)])
    for key in ["Tab", "Tab", "Enter"]:
        screen.stage.page.keyboard.press(key)
    screen.assert_shows(cache["pattern", 2][0, 2, 1])


def test_small_maps_and_a_narrowed_view(visit, cache):
    screen = Screen(visit(vi.show_attention(cache, layers=[-1], heads=[1, 3], token=5)))
    rows = cache["pattern", 2][0, :, 5]
    screen.assert_shows(rows[[1, 3]].mean(0))
    for head in (1, 3):
        small = screen.rgb(
            screen.panel.get_by_role("button", name=f"head {head}").locator("canvas")
        )
        expected = rows[head, 3:].reshape(3, 4) / rows[head, 3:].max()
        np.testing.assert_allclose(screen.heights(small), expected, rtol=0.06, atol=0.003)


def test_log_scale(visit, cache):
    screen = Screen(visit(vi.show_attention(cache, head=0)))
    screen.choose("scale", "log")
    weights = cache["pattern", 0][0, 0, 0, 3:].reshape(3, 4)
    expected = (1 + (weights / weights.max()).log10() / 3).clamp_min(0)
    np.testing.assert_allclose(screen.heat(), expected, atol=0.012)
    np.testing.assert_allclose(
        screen.ticks(), float(weights.max()) * np.logspace(-3, 0, 3), rtol=0.08
    )


def test_rollout_uses_all_heads_and_layers_even_in_a_narrowed_view(visit, cache):
    a, b, c = ((cache["pattern", layer][0].mean(0) + torch.eye(15)) / 2 for layer in range(3))
    screen = Screen(visit(vi.show_attention(cache, layers=[2], heads=[0], head="rollout")))
    screen.assert_shows((c @ b @ a)[0])


def test_rollout_is_hidden_after_a_missing_layer(visit):
    cache = cache_of(pixels(), [("pattern", 0), ("pattern", 2)])
    screen = Screen(visit(vi.show_attention(cache, pixels(), head="rollout"))).settled()
    button = screen.panel.locator("[value=rollout]")
    assert button.is_visible()
    screen.choose("layer", 2)
    screen.assert_shows(cache["pattern", 2][0, :, 0].mean(0))
    assert not button.is_visible()


def test_two_conditions_share_a_scale_and_patches_are_where_the_model_saw_them(visit):
    images = noise_images(2)
    x = small_model().preprocess(images)
    caches = {"intact": cache_of(x, "pattern"), "permuted": cache_of(x, "pattern", SHIFT)}
    page = visit(vi.show_attention(caches, images, image=1, head=1))
    left, right = Screen(page), Screen(page, panel=1)
    photo = np.asarray(images[1])
    np.testing.assert_array_equal(left.picture(), photo)
    np.testing.assert_array_equal(right.picture()[:4, :12], photo[:4, 4:])
    np.testing.assert_array_equal(right.picture()[8:, 12:], photo[:4, :4])
    left.click(1, 0)
    for link, twin in [("position", token(1, 0)), ("content", token(0, 3))]:
        left.choose("link", link)
        a = caches["intact"]["pattern", 0][1, 1, token(1, 0)]
        b = caches["permuted"]["pattern", 0][1, 1, twin]
        top = max(a[3:].max(), b[3:].max()).item()
        left.assert_shows(a, top=top)
        right.assert_shows(b, top=top)
    assert right.text(".subject") == "Where patch (0, 3) [content of (1, 0)] looks"


def test_conditions_with_other_grids_and_tokens(visit, cache):
    other = cache_of(pixels(size=(36, 48)), n_registers=0)
    page = visit(vi.show_attention({"small": cache, "large": other}, head=0, token=1))
    left, right = Screen(page), Screen(page, panel=1)
    assert right.text(".subject") == "This model has no such token"
    left.click(1, 2)
    a, b = cache["pattern", 0][0, 0, token(1, 2)], other["pattern", 0][0, 0, 1 + 4 * 12 + 7]
    right.assert_shows(b, (9, 12), top=max(a[3:].max(), b[1:].max()).item())


def test_the_cached_input_wins_over_the_images(visit):
    images, model = noise_images(1), small_model()
    flip = [("hook_input", lambda x, hook: x.flip(-1))]
    _, cache = model.run_with_cache(model.preprocess(images), fwd_hooks=flip, remove_batch_dim=True)
    screen = Screen(visit(vi.show_attention(cache, images)))
    np.testing.assert_array_equal(screen.picture(), np.asarray(images[0])[:, ::-1])


def test_images_go_through_the_models_own_crop(visit):
    images = noise_images(1, size=(12, 24))
    model = small_model(preprocessing=vi.Preprocessing(resize=12, crop=(12, 16), std=(1, 2, 3)))
    _, cache = model.run_with_cache(model.preprocess(images), "pattern")
    screen = Screen(visit(vi.show_attention(cache, images)))
    np.testing.assert_array_equal(screen.picture(), np.asarray(images[0])[:, 4:20])


def test_a_causal_model_without_prefix_tokens(visit):
    cache = cache_of(pixels(), n_registers=0, class_token=False, pooling="mean", causal=True)
    screen = Screen(visit(vi.show_attention(cache, head=0)))
    screen.assert_shows(cache["pattern", 0][0, 0, 6])


def test_names_stay_text(visit, cache):
    names = ["</script><script>document.title = 'ran'</script>", "<b>a</b> \"&amp;' <!-- é"]
    page = visit(vi.show_attention(dict.fromkeys(names, cache)))
    assert [Screen(page, panel=i).text("h3") for i in range(2)] == names
    assert page.locator("b").count() == 0
    assert page.title() != "ran"


def test_one_view_twice_in_an_nbconvert_export(visit, cache):
    html = vi.show_attention(cache, head=0)._repr_html_()
    output = nbformat.v4.new_output("display_data", {"text/html": html})
    cells = [nbformat.v4.new_code_cell("view", outputs=[output]) for _ in range(2)]
    # The template's own libraries would come from the network.
    exporter = HTMLExporter(mathjax_url="", require_js_url="")
    page = visit(exporter.from_notebook_node(nbformat.v4.new_notebook(cells=cells))[0])
    first, second = Screen(page), Screen(page, viewer=1)
    second.click(2, 3)
    second.choose("layer", 1)
    first.assert_shows(cache["pattern", 0][0, 0, 0])
    second.assert_shows(cache["pattern", 1][0, 0, token(2, 3)])


def test_every_stored_weight_is_within_three_percent(visit):
    cache = vit_b_shaped(spread=14)
    screen = Screen(visit(vi.show_attention(cache, layers=[5], heads=[7]))).settled()
    read = """async viewer => {
        const weight = await viewer.panels[0].load(5), tokens = [...Array(197).keys()];
        return tokens.map(query => tokens.map(key => weight(0, query, key)));
    }"""
    stored, true = torch.tensor(screen.viewer.evaluate(read)), cache["pattern", 5][0, 7]
    kept = stored > 0
    assert (stored / true - 1)[kept].abs().max() < 0.03
    assert (true / true.amax(-1, keepdim=True))[~kept].max() < 2**-15
    assert torch.equal(stored.amax(-1), true.amax(-1))
