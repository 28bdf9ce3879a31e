"""Each checkpoint's preprocessing, against its library's own."""

import json
from functools import partial

import numpy as np
import pytest
import skimage.data
import timm
import torch
import transformers
from PIL import Image

import vitpe_interp as vi
from tests.checkpoints.oracles import (
    NATIVE,
    TOLERANCE,
    save,
    timm_model,
    transformers_model,
    worst_error,
)
from tests.helpers import pixels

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


@pytest.mark.parametrize("name", ["ViTModel", "Dinov2Model", "CLIPVisionModel"])
def test_a_missing_processor_is_not_guessed(name, tmp_path):
    module, x = transformers_model(name), pixels(2, NATIVE)
    vi.HookedViT.from_model(module).save_pretrained(tmp_path / "ours")
    processor = transformers.ViTImageProcessorPil(size=12, image_mean=[0.1, 0.2, 0.3])
    processor.save_pretrained(tmp_path)  # where a Trainer leaves it, above its checkpoints
    for load in (
        partial(vi.HookedViT.from_model, module),
        partial(vi.HookedViT.from_pretrained, save(module, tmp_path / "checkpoint-1")),
        partial(vi.HookedViT.from_pretrained, tmp_path / "ours"),
    ):
        assert worst_error(load(), module, x) < TOLERANCE
        with pytest.raises(ValueError, match=r"no image processor.*preprocessing="):
            load().preprocess(IMAGES)
        with pytest.raises(ValueError, match="preprocessing="):
            vi.measure(load(), IMAGES, vi.SSDC())
        told = load(preprocessing=processor)
        assert_same_pixels(told, processed(processor))
        assert worst_error(told, module, told.preprocess(IMAGES)) < TOLERANCE


@pytest.mark.parametrize("name", ["deit_tiny_patch16_224", "vit_small_patch16_rope_mixed_ape_224"])
def test_given_preprocessing_replaces_the_checkpoints_own(name, tmp_path):
    mean, std = (0.1, 0.2, 0.3), (0.4, 0.5, 0.6)
    given = vi.Preprocessing(resize=24, crop=24, mean=mean, std=std)
    transform = timm.data.create_transform(
        24, interpolation="bicubic", mean=mean, std=std, crop_pct=1
    )
    model = vi.HookedViT.from_pretrained(save(timm_model(name), tmp_path), preprocessing=given)
    x = torch.stack([transform(image) for image in IMAGES])
    assert_same_pixels(model, x)
    assert worst_error(model, timm_model(name, dynamic_img_size=True), x) < TOLERANCE


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"resize": 32}, TypeError, "not dict"),
        (vi.Preprocessing(resize=32), ValueError, "Add a crop"),
        (vi.Preprocessing(resize=(30, 30)), ValueError, "does not divide"),
        (transformers.ConvNextImageProcessorPil(), ValueError, "ConvNext.* is not supported"),
    ],
)
def test_given_preprocessing_that_cannot_work(given, error, message):
    with pytest.raises(error, match=message):
        vi.HookedViT.from_pretrained("cifar10-rope", preprocessing=given)


def test_timm_preprocessing_that_is_absent_or_not_implemented():
    bare = timm.models.VisionTransformer(16, 4, embed_dim=32, depth=2, num_heads=2)
    padded = timm_model("vit_tiny_patch16_224", pretrained_cfg_overlay={"crop_mode": "border"})
    for module, named in [(bare, "no pretrained_cfg"), (padded, "border")]:
        model = vi.HookedViT.from_model(module)
        assert worst_error(model, module, pixels(2, NATIVE)) < TOLERANCE
        with pytest.raises(ValueError, match=f"{named}.*preprocessing="):
            model.preprocess(IMAGES)


def test_a_file_that_names_no_class_is_read_as_by_the_auto_class(tmp_path):
    path = save(transformers_model("Dinov2Model"), tmp_path) / "preprocessor_config.json"
    path.write_text(json.dumps({"size": {"shortest_edge": 20}, "crop_size": 16}))
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    assert_same_pixels(vi.HookedViT.from_pretrained(tmp_path), processed(processor))


def test_dinov3_differs_only_by_rounding_to_bytes():
    processor = transformers.DINOv3ViTImageProcessor()
    model = vi.HookedViT.from_model(transformers_model("DINOv3ViTModel"), preprocessing=processor)
    expected = processed(processor)
    assert (model.preprocess(IMAGES) - expected).abs().max() < 1.05 / 255 / 0.224


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"image_processor_type": "ConvNextImageProcessor"}, "ConvNextImageProcessor"),
        ({"do_resize": False}, "do_resize"),
        ({"rescale_factor": 1}, "rescale_factor"),
        ({"size": {"longest_edge": 16}}, "longest_edge"),
        ({"size": {"shortest_edge": 16}}, "shortest_edge"),
        ({"size": {"height": 18, "width": 30}}, "does not divide"),
        ({"use_square_size": True}, "use_square_size"),
        ([], "not an object"),
    ],
)
def test_a_processor_that_cannot_be_followed_blocks_only_preprocessing(options, named, tmp_path):
    module = transformers.ViTModel.from_pretrained(save(transformers_model("ViTModel"), tmp_path))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(options))
    for model in (vi.HookedViT.from_pretrained(tmp_path), vi.HookedViT.from_model(module)):
        assert worst_error(model, module, pixels(2, NATIVE)) < TOLERANCE
        with pytest.raises(ValueError, match=f"image processor.*{named}.*preprocessing="):
            model.preprocess(IMAGES)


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


def test_an_edge_narrower_than_a_patch_is_dropped_as_the_model_drops_it(tmp_path):
    image = Image.fromarray(skimage.data.chelsea())
    processor = transformers.SiglipImageProcessorPil(size={"height": 19, "width": 19})
    processor.save_pretrained(
        save(transformers_model("SiglipVisionModel", image_size=19), tmp_path)
    )
    module = timm_model("vit_tiny_patch16_224", img_size=19)
    data = timm.data.resolve_data_config({"input_size": (3, 19, 19)}, model=module)
    for model, theirs in [
        (
            vi.HookedViT.from_pretrained(tmp_path),
            processor(image, return_tensors="pt")["pixel_values"],
        ),
        (vi.HookedViT.from_model(module), timm.data.create_transform(**data)(image)[None]),
    ]:
        torch.testing.assert_close(
            model.preprocess(image), theirs[..., :16, :16], atol=1e-5, rtol=0
        )
