import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect

import vitpe_interp as vi
from tests.features.planted_units import GRID, SIZE, with_planted_neurons
from tests.helpers import noise_images, pixels, small_model
from tests.viewer.screen import Screen, cache_of

MODEL, IMAGES = with_planted_neurons(), noise_images(30, SIZE)


class Browser(Screen):
    def __init__(self, page):
        self.page, self.viewer = page, page.locator(".vitpe-units")
        self.panel = self.viewer.locator(".detail")
        self.photos = self.viewer.locator(".photos figure")

    def listed(self):
        cards = self.settled().viewer.locator(".gallery button").all_inner_texts()
        return [tuple(map(int, re.match(r"L(\d+) #(\d+)", card).groups())) for card in cards]

    def values(self, figure, legend):
        """What the colours of `figure` mean, going by the ticks of `legend`."""
        low, _, high = map(float, legend.locator(".ticks *").all_inner_texts())
        scale, heat = self.rgb(legend.locator("canvas"))[0], self.rgb(figure.locator(".heat"))
        return low + (high - low) * np.abs(heat[..., None, :] - scale).sum(-1).argmin(-1) / 255

    def reading(self, figure):
        text = figure.locator(".value").inner_text()
        value, row, column = re.search(r"(\S+) at \((\d+), (\d+)\)", text).groups()
        return float(value), (int(row), int(column))


def pairs(rows):
    return list(zip(rows.layer, rows.unit, strict=True))


@pytest.fixture(scope="module")
def units():
    return vi.find_units(MODEL, IMAGES)


def test_a_unit_is_drawn_on_the_photos_where_it_is_strongest(visit, units):
    browser = Browser(visit(units.show([(1, 5), (0, 9)])))
    browser.viewer.get_by_title("Neuron 9 of layer 0").click()
    assert browser.text("h3") == "Neuron 9 of layer 0: column 6"
    maps = browser.viewer.locator(".maps figure").all()
    for figure, condition in zip(maps, ("permuted", "intact"), strict=True):
        (expected,), drawn = (
            units.maps([(0, 9)], condition),
            browser.values(figure, figure.locator(".legend")),
        )
        np.testing.assert_allclose(drawn, expected, atol=0.015 * np.ptp(expected))

    _, cache = MODEL.run_with_cache(MODEL.preprocess(IMAGES), "post")
    post = cache["post", 0][:, 1:, 9].unflatten(1, GRID)
    strongest = post.abs().amax((1, 2)).topk(6).indices.tolist()
    for figure, photo in zip(browser.photos.all(), strongest, strict=True):
        assert figure.locator(".name").inner_text() == IMAGES.names[photo]
        drawn = browser.values(figure, browser.viewer.locator(".toolbar .legend"))
        np.testing.assert_allclose(drawn, post[photo], atol=0.02 * post.max().item())
        grey = browser.rgb(figure.locator(".picture")).mean(-1).ravel()
        assert np.corrcoef(grey, np.mean(IMAGES[photo], -1).ravel())[0, 1] > 0.7
    figure.locator(".stage").hover(position={"x": 30, "y": 2})
    assert browser.reading(figure) == (pytest.approx(post[photo, 0, 1].item(), rel=0.006), (0, 1))


def test_the_strongest_cell_is_named_even_in_a_near_tie(visit):
    model = small_model()
    values = -1 - 1e-5 * torch.arange(13.0)[:, None]
    model.add_hook("post", lambda post, hook: values.expand_as(post).clone())
    browser = Browser(visit(vi.find_units(model, noise_images(20)).show([(0, 0)]))).settled()
    assert browser.reading(browser.photos.first) == (-1, (2, 3))


def test_filters_sorting_and_keys(visit, units):
    browser, table = Browser(visit(units.show())), units.table
    assert browser.listed() == pairs(table)
    browser.viewer.get_by_label("Sort by").select_option("total_written")
    browser.viewer.locator("[name=layer]").select_option("0")
    by_size = table[table.layer == 0].sort_values("total_written", ascending=False)
    assert browser.listed() == pairs(by_size)
    browser.choose("kind", "none")
    listed = browser.listed()
    assert listed == pairs(by_size[by_size.kind == "none"])

    # The focus is on the button of a kind, and arrows still choose a unit and do not scroll.
    browser.page.set_viewport_size({"width": 1000, "height": 600})
    for key in ("ArrowRight", "ArrowDown", "ArrowRight", "ArrowUp"):
        browser.page.keyboard.press(key)
    assert browser.text("h3") == f"Neuron {listed[2][1]} of layer 0: no position found"
    assert browser.page.evaluate("scrollY") == 0
    browser.viewer.get_by_role("textbox").fill("999")
    expect(browser.viewer.locator(".empty")).to_be_visible()
    expect(browser.panel).to_be_hidden()


@pytest.mark.parametrize("kind", ["units", "attention"])
def test_a_notebook_gets_save_and_run_and_no_plain_key(visit, units, kind):
    page = visit(units.show([(0, 3)]) if kind == "units" else vi.show_attention(cache_of(pixels())))
    # JupyterLab listens on the document, either before a key reaches its target or after.
    page.evaluate("""() => {
        window.heard = [[], []];
        [true, false].forEach((before, i) => document.addEventListener("keydown", (event) => {
            const suppressed = event.target.closest("[data-lm-suppress-shortcuts]");
            if (!suppressed && !["Control", "Shift"].includes(event.key)) heard[i].push(event.key);
        }, before));
    }""")
    page.locator(".help").last.click()
    for key in ("d", "Control+s", "ArrowDown", "Shift+Enter", "1"):
        page.keyboard.press(key)
    assert page.evaluate("heard") == [["s", "Enter"]] * 2


def test_a_saved_view_names_its_model_and_files_as_text(visit, tmp_path):
    folder = tmp_path / "<b>photos"
    folder.mkdir()
    for index, image in enumerate(IMAGES[:14]):
        image.save(folder / f"<img src=x onerror=alert({index})>.png")
    view = vi.find_units(MODEL, folder, layers=0, interventions=vi.ScalePE(0.5)).show([3])
    browser = Browser(visit(view)).settled()
    caption = browser.viewer.locator(".caption").inner_text()
    assert all(part in caption for part in (repr(MODEL), "ScalePE", "the folder <b>photos"))
    assert browser.photos.first.locator(".name").inner_text().startswith("<b>photos/<img src=x")
    assert str(tmp_path) not in view.html


def test_crops_of_one_photo_show_once_and_a_dead_unit_shows_none(visit):
    model = small_model(activation="relu")
    with torch.no_grad():
        model.blocks[0].mlp.up.bias[1] = -99
    images = replace(noise_images(21), groups=np.arange(21) % 3)
    browser = Browser(visit(vi.find_units(model, images, layers=0).show([0, 1]))).settled()
    shown = [images.names.index(name) for name in browser.photos.locator(".name").all_inner_texts()]
    post = model.run_with_cache(model.preprocess(images), "post")[1]["post", 0][:, 1:, 0]
    assert sorted(shown) == sorted(
        (3 * post.amax(1).view(7, 3).argmax(0) + torch.arange(3)).tolist()
    )
    browser.viewer.get_by_title("Neuron 1 of").click()
    assert browser.text(".photos") == "It fires on no photo."


def test_200_units_on_1200_photos_of_noise_take_under_10_megabytes():
    from vitpe_interp.viz.viewer.units import UnitsPage

    rng = np.random.default_rng(0)
    rows = vi.find_units(small_model(d_mlp=80), noise_images(20)).table.head(200)
    maps = {name: rng.normal(size=(200, 16, 16)) for name in ("intact", "permuted")}
    page = UnitsPage(rows, maps, np.arange(1200).reshape(200, 6))
    page.add_picture(0, "x" * 60, Image.fromarray(rng.integers(0, 256, (224, 224, 3), np.uint8)))
    for photo in range(1200):
        page._pictures[photo] = page._pictures[0]  # as large as any, without encoding each
        page.add_activation(photo // 6, photo, rng.normal(size=256))
    assert 5e6 < len(page.view("neuron", [], "").html.encode()) < 10e6


def test_what_cannot_be_shown_is_refused(units):
    with MODEL.intervene(vi.AblatePE()), pytest.raises(ValueError, match="no longer fire"):
        units.show(units.table.head(5))
    many = vi.find_units(small_model(d_mlp=200), noise_images(20))
    with pytest.raises(ValueError, match="at most 500 units"):
        many.show(many.table)
