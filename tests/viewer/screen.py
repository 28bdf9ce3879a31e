"""Reading weights off a viewer as a person would: by their colours and the colour scale."""

import numpy as np
import torch
from playwright.sync_api import expect

from tests.helpers import small_model

_PIXELS = """canvas => [canvas.height, canvas.width,
    [...canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data]]"""


def cache_of(x, names=None, interventions=(), **settings):
    """A 3×4 grid after a class token and two registers, with 3 layers of 4 heads."""
    model = small_model(**{"n_registers": 2, "n_heads": 4, **settings})
    return model.run_with_cache(x, names, interventions=interventions)[1]


def vit_b_shaped(spread):
    """ViT-B's patterns in shape. Independent weights and noise pixels compress the least."""
    model = small_model(image_size=224, patch_size=16, d_model=12, n_heads=12, n_layers=12)
    generator = torch.Generator().manual_seed(0)
    x = 2 * torch.rand(1, 3, 224, 224, generator=generator) - 1

    def scores(tensor, hook):
        return spread * torch.rand(tensor.shape, generator=generator)

    return model.run_with_cache(x, ["pattern", "input"], fwd_hooks=[("attn_scores", scores)])[1]


class Screen:
    def __init__(self, page, viewer=0, panel=0):
        self.viewer = page.locator(".vitpe-attention").nth(viewer)
        self.panel = self.viewer.locator(".panel").nth(panel)
        self.stage = self.panel.locator(".stage")

    def settled(self):
        expect(self.viewer).to_have_attribute("aria-busy", "false", timeout=30_000)
        return self

    def rgb(self, canvas):
        self.settled()
        height, width, values = canvas.evaluate(_PIXELS)
        return np.reshape(values, (height, width, 4))[..., :3]

    def heights(self, rgb):
        """Where each colour lies on the colour scale, from 0 to 1."""
        scale = self.rgb(self.viewer.locator(".legend canvas"))[0]
        return np.abs(rgb[..., None, :] - scale).sum(-1).argmin(-1) / (len(scale) - 1)

    def ticks(self):
        return [float(tick) for tick in self.settled().viewer.locator(".ticks *").all_inner_texts()]

    def heat(self):
        return self.heights(self.rgb(self.panel.locator(".heat")))

    def picture(self):
        return self.rgb(self.panel.locator(".picture"))

    def text(self, selector):
        return self.settled().panel.locator(selector).inner_text()

    def centre(self, row, column):
        (rows, columns), box = self.heat().shape, self.stage.bounding_box()
        return {
            "x": (column + 0.5) / columns * box["width"],
            "y": (row + 0.5) / rows * box["height"],
        }

    def click(self, row, column):
        self.stage.click(position=self.centre(row, column))

    def hover(self, row, column):
        self.stage.hover(position=self.centre(row, column))

    def choose(self, name, value):
        self.viewer.locator(f"[data-choose={name}] [value='{value}']").first.click()

    def assert_shows(self, weights, grid=(3, 4), top=None):
        """`weights` has one for every token, and `top` is the end of a shared scale."""
        patches = weights[-grid[0] * grid[1] :].reshape(grid).numpy()
        top = top or patches.max()
        np.testing.assert_allclose(self.heat(), patches / top, rtol=0.06, atol=0.003)
        np.testing.assert_allclose(self.ticks(), [0, top / 2, top], rtol=0.08)
        printed = [float(text) for text in self.panel.locator(".prefix output").all_inner_texts()]
        np.testing.assert_allclose(printed, weights[: -patches.size], rtol=0.08, atol=2**-15)
