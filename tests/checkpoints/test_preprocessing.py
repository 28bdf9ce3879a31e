"""Each checkpoint's preprocessing, against its library's own."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

import vitpe_interp as vi
from tests.checkpoints.oracles import save, timm_model, transformers_model

RNG = np.random.default_rng(0)
IMAGES = [
    Image.fromarray(RNG.integers(0, 256, (*size, 3), dtype=np.uint8))
    for size in [(37, 50), (61, 33), (40, 47)]
]
CROP = {"do_center_crop": True, "crop_size": {"height": 16, "width": 12}}


def assert_same_pixels(model, expected):
    assert expected.shape[2:] == tuple(model.cfg.image_size)
    torch.testing.assert_close(model.preprocess(IMAGES), expected, atol=1e-5, rtol=0)


def processed(processor):
    return processor(IMAGES, return_tensors="pt")["pixel_values"]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ViT", {"size": {"height": 12, "width": 20}, "image_mean": [0.1, 0.2, 0.3]}),
        ("ViT", {"do_normalize": False, "resample": 1}),
        ("DeiT", {"size": {"height": 19, "width": 19}} | CROP),
        ("Bit", {"size": {"shortest_edge": 19}} | CROP),
    ],
)
def test_a_saved_processor(kind, options, tmp_path):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**options)
    processor.save_pretrained(save(transformers_model("ViTModel"), tmp_path))
    live = vi.HookedViT.from_model(transformers.ViTModel.from_pretrained(tmp_path))
    for model in (vi.HookedViT.from_pretrained(tmp_path), live):
        assert model.cfg.stored_grid == (4, 4)
        assert_same_pixels(model, processed(processor))


@pytest.mark.parametrize("kind", ["ViT", "DeiT", "Beit", "Bit", "CLIP"])
@pytest.mark.parametrize("options", [{}, {"size": 20, "crop_size": 16}])
def test_an_old_file_that_leaves_options_out(kind, options, tmp_path):
    path = save(transformers_model("ViTModel"), tmp_path) / "preprocessor_config.json"
    path.write_text(json.dumps({"feature_extractor_type": f"{kind}FeatureExtractor"} | options))
    processor = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(tmp_path)
    assert_same_pixels(vi.HookedViT.from_pretrained(tmp_path), processed(processor))


def test_a_processor_saved_together_with_a_tokenizer(tmp_path):
    processor = transformers.CLIPImageProcessorPil(size=18, **CROP)
    path = save(transformers_model("CLIPModel"), tmp_path) / "processor_config.json"
    path.write_text(json.dumps({"image_processor": json.loads(processor.to_json_string())}))
    assert_same_pixels(vi.HookedViT.from_pretrained(tmp_path), processed(processor))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("ViTModel", "ViT"),
        ("DeiTModel", "DeiT"),
        ("BeitModel", "Beit"),
        ("CLIPVisionModel", "CLIP"),
    ],
)
def test_with_no_processor_the_family_has_a_default(name, kind):
    model = vi.HookedViT.from_model(transformers_model(name, image_size=224, patch_size=32))
    assert_same_pixels(model, processed(getattr(transformers, f"{kind}ImageProcessorPil")()))


def test_dinov3_differs_only_by_rounding_to_bytes():
    model = vi.HookedViT.from_model(transformers_model("DINOv3ViTModel", image_size=224))
    expected = processed(transformers.DINOv3ViTImageProcessor())
    assert (model.preprocess(IMAGES) - expected).abs().max() < 1.05 / 255 / 0.224


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"image_processor_type": "ConvNextImageProcessor"}, "ConvNextImageProcessor"),
        ({"do_resize": False}, "do_resize"),
        ({"rescale_factor": 1}, "rescale_factor"),
        ({"size": {"longest_edge": 16}}, "longest_edge"),
        ({"size": {"shortest_edge": 16}}, "shortest_edge"),
    ],
)
def test_other_preprocessing_is_refused_by_name(options, named, tmp_path):
    path = save(transformers_model("ViTModel"), tmp_path) / "preprocessor_config.json"
    path.write_text(json.dumps(options))
    with pytest.raises(ValueError, match=f"{named}.* is not supported"):
        vi.HookedViT.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "overlay",
    [{}, {"crop_pct": 0.8, "interpolation": "bilinear"}, {"crop_mode": "squash", "std": (1, 2, 3)}],
)
def test_timm(overlay, tmp_path):
    module = timm_model("deit_tiny_patch16_224", pretrained_cfg_overlay=overlay)
    data = timm.data.resolve_data_config({"img_size": 16}, model=module)
    transform = timm.data.create_transform(**data)
    stored = vi.HookedViT.from_pretrained(save(module, tmp_path))
    for model in (stored, vi.HookedViT.from_model(module)):
        assert_same_pixels(model, torch.stack([transform(image) for image in IMAGES]))


@pytest.mark.parametrize("nested", [{}, {"image_processor": {"size": 20}}])
def test_with_both_files_the_same_one_counts_as_in_transformers(nested, tmp_path):
    save(transformers_model("ViTModel"), tmp_path)
    transformers.ViTImageProcessorPil(size=12).save_pretrained(tmp_path)
    (tmp_path / "processor_config.json").write_text(json.dumps(nested))
    processor = transformers.ViTImageProcessorPil.from_pretrained(tmp_path)
    assert_same_pixels(vi.HookedViT.from_pretrained(tmp_path), processed(processor))
