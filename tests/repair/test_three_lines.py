"""The manual's three lines give, on other libraries' own features, what the intervention gives."""

from pathlib import Path

import pytest
import torch

import vitpe_interp as vi
from tests.checkpoints.oracles import timm_model, transformers_model
from tests.helpers import noise_images, pixels
from vitpe_interp.reports.debias_page import THREE_LINES

MANUAL = (Path(__file__).parents[2] / "docs/repair.md").read_text("utf-8")


def last_state(module, x):
    return module(x).last_hidden_state


def normed_state(module, x):
    return getattr(module, "vision_model", module).post_layernorm(last_state(module, x))


@pytest.mark.parametrize(
    ("build", "name", "tokens"),
    [
        (transformers_model, "Dinov2WithRegistersModel", last_state),
        (transformers_model, "SiglipVisionModel", last_state),
        (transformers_model, "CLIPVisionModel", normed_state),
        (timm_model, "vit_tiny_patch16_224", lambda module, x: module.forward_features(x)),
        (timm_model, "vit_medium_patch16_gap_240", lambda module, x: module.forward_features(x)),
    ],
)
@torch.no_grad()
def test_the_three_lines(build, name, tokens, tmp_path, monkeypatch):
    module, x = build(name), pixels(size=(16, 16))
    model = vi.HookedViT.from_model(module, preprocessing=vi.Preprocessing(resize=(16, 16)))
    fix = vi.Debias.fit(model, noise_images(50), rank=4)
    fix.save(tmp_path / "fix")
    monkeypatch.chdir(tmp_path)
    assert all(f"\n{line}\n" in MANUAL for line in THREE_LINES.splitlines())
    names = {"features": tokens(module, x)[:, -16:]}
    exec(THREE_LINES, names)
    expected = model.patch_features(x, interventions=fix).flatten(1, 2)
    torch.testing.assert_close(names["features"], expected, atol=1e-4, rtol=1e-4)
