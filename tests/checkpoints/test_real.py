"""Released weights, from the hub or its cache. `pytest -s` prints the errors."""

import pytest
import skimage.data
import timm
import torch
import transformers
from PIL import Image

import vitpe_interp as vi
from tests.checkpoints.oracles import TOLERANCE, worst_error
from tests.helpers import pixels

TINY, DINOV2 = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", "facebook/dinov2-small"
VIT_B, SIGLIP = "google/vit-base-patch16-224", "google/siglip-base-patch16-224"
MAE, REGISTERS = "facebook/vit-mae-base", "facebook/dinov2-with-registers-small"


def reference(name, image):
    """The library's own model, and its own preprocessing of `image`."""
    if name == TINY:
        module = timm.create_model(f"hf-hub:{name}", pretrained=True, dynamic_img_size=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_data_config(model=module))
        return module, transform(image)[None]
    cls = transformers.ViTForImageClassification if name == VIT_B else transformers.AutoModel
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    return cls.from_pretrained(name), processor(image, return_tensors="pt")["pixel_values"]


@pytest.mark.parametrize(
    ("name", "stored_grid", "eps", "antialias", "top_class"),
    [
        (TINY, (14, 14), 1e-6, True, "cat"),
        (DINOV2, (37, 37), 1e-6, False, None),
        (VIT_B, (14, 14), 1e-12, False, "cat"),
        (SIGLIP, (14, 14), 1e-6, False, None),
        (MAE, (14, 14), 1e-12, False, None),
        (REGISTERS, (37, 37), 1e-6, True, None),
    ],
)
def test_agrees_with_its_library(name, stored_grid, eps, antialias, top_class):
    image = Image.fromarray(skimage.data.chelsea())
    module, x = reference(name, image)
    model = vi.HookedViT.from_pretrained(name)
    cfg = model.cfg
    assert (cfg.stored_grid, cfg.ln_eps, cfg.table_antialias) == (stored_grid, eps, antialias)
    assert cfg.image_size == (224, 224)
    torch.testing.assert_close(model.preprocess(image), x, atol=1e-5, rtol=0)

    errors = [worst_error(model, module, batch) for batch in (x, x[:, :, 56:168])]
    print(f"{name}: {errors[0]:.1e} at 224×224, {errors[1]:.1e} at 112×224")
    assert all(error < TOLERANCE for error in errors)
    if top_class:
        assert cfg.class_names[0] == "tench, Tinca tinca"
        assert top_class in cfg.class_names[model(x).argmax()]

    live = vi.HookedViT.from_model(module)
    assert live.cfg == cfg
    assert all(map(torch.equal, live.parameters(), model.parameters()))
    with pytest.raises(ValueError, match="does not divide"):
        model(x[..., :-1])


def test_a_bare_timm_name():
    name, x = TINY.removeprefix("timm/"), pixels(1, (224, 224))
    module = timm.create_model(name, pretrained=True).eval()
    model = vi.HookedViT.from_pretrained(name)
    assert worst_error(model, module, x) < TOLERANCE
    assert model.cfg == vi.HookedViT.from_pretrained(TINY).cfg
