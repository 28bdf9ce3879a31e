"""AIMv2, Pixtral and Qwen's towers, alone and inside whole vision-language models."""

import json

import einops
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.nn import functional as F
from transformers.vision_utils import get_vision_window_index

import vitpe_interp as vi
from tests.checkpoints.oracles import (
    NATIVE,
    TOLERANCE,
    WIDE,
    edit_json,
    save,
    worst_error,
)
from tests.checkpoints.towers import EXPERTS, QWEN2_5, QWEN3, TEXT, VIT, built, whole_model
from tests.helpers import pixels, relative_error

# Whole windows of 4×4 patches; windows that one edge cuts; and that both do.
QWEN_SIZES = [(32, 32), (16, 40), (40, 24)]


def live_and_stored(module, folder, **options):
    live = vi.HookedViT.from_model(module)
    stored = vi.HookedViT.from_pretrained(save(module, folder, **options))
    assert live.cfg == stored.cfg
    return live, stored


def qwen_output(tower, x):
    """The tower's output for pixels, which it takes as two frames, in squares of 2×2 patches."""
    pattern = "b c (y i h) (x j w) -> (b y x i j) (c frame h w)"
    patches = einops.repeat(x, pattern, i=2, j=2, h=4, w=4, frame=2)
    return tower(patches, torch.tensor([[1, x.shape[2] // 4, x.shape[3] // 4]] * len(x)))


def qwen_error(model, tower, x):
    def in_raster_order(stream):
        squares = stream.unflatten(0, (-1, 4))
        if hasattr(tower, "window_size"):
            grids = torch.tensor([[1, x.shape[2] // 4, x.shape[3] // 4]] * len(x))
            squares = squares[get_vision_window_index(grids, 2, tower.window_size, 4)[0].argsort()]
        pattern = "(b y x) (i j) d -> b (y i x j) d"
        return einops.rearrange(squares, pattern, b=len(x), y=x.shape[2] // 8, i=2)

    with torch.no_grad():
        merged = qwen_output(tower, x).pooler_output.unflatten(0, (len(x), -1))
    ours = model.run_with_cache(x, ["merged", "pattern"])[1]["merged"]  # by the mask, this time
    assert ours.shape == merged.shape

    def mean(tower, x):
        return qwen_output(tower, x).pooler_output.unflatten(0, (len(x), -1)).mean(1)

    return max(relative_error(ours, merged), worst_error(model, tower, x, mean, in_raster_order))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Qwen2_5_VLForConditionalGeneration", QWEN2_5),
        ("Qwen2_5_VLModel", QWEN2_5 | {"window_size": 28, "rope_theta": 7.0}),
        ("Qwen3VLForConditionalGeneration", QWEN3),
        ("Qwen3VLMoeForConditionalGeneration", QWEN3),
    ],
)
def test_qwen_agrees_with_transformers(name, options, tmp_path):
    module = built(name, vision_config=options, text_config=TEXT | EXPERTS)
    tower = module.base_model.visual
    models = [*live_and_stored(module, tmp_path), *live_and_stored(tower, tmp_path / "tower")]
    for model in models:
        for size in QWEN_SIZES:
            assert qwen_error(model, tower, pixels(2, size)) < TOLERANCE
    early = ["blocks.0.hook_resid_post"] if name.startswith("Qwen3") else []
    for model in models[:2]:
        assert model.cfg.provenance["language_model_reads"] == [*early, "pool.hook_merged"]


def test_qwen3_has_a_table_and_a_rotation_that_are_ablated_apart():
    tower, x = built("Qwen3VLVisionModel", **QWEN3), pixels(2, (16, 40))
    model = vi.HookedViT.from_model(tower)
    (frequencies,) = (each for name, each in tower.named_buffers() if name.endswith(".inv_freq"))
    for scheme, tensor in [("learned", tower.pos_embed.weight), ("rope", frequencies)]:
        kept = tensor.data.clone()
        tensor.data.zero_()
        expected = qwen_output(tower, x).pooler_output.unflatten(0, (2, -1)).mean(1)
        tensor.data.copy_(kept)
        assert relative_error(model(x, interventions=vi.AblatePE(scheme=scheme)), expected) < 1e-5
        assert relative_error(model(x), expected) > 1e-3


def test_pixtral_agrees_with_transformers(tmp_path):
    module = built("PixtralVisionModel", **VIT, hidden_act="silu", rope_theta=50.0)

    def by_image(stream):
        return stream[0].unflatten(0, (2, -1))

    def mean(module, x):
        return by_image(module(x).last_hidden_state).mean(1)

    models = live_and_stored(module, tmp_path)
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_theta=50.0)  # as older files
    for model in (*models, vi.HookedViT.from_pretrained(tmp_path)):
        for size in (NATIVE, WIDE):
            assert worst_error(model, module, pixels(2, size), mean, by_image) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Aimv2Model", {}),
        ("Aimv2VisionModel", {"qkv_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-2}),
        ("Aimv2VisionModel", {"is_native": True, "use_head": False}),
    ],
)
def test_aimv2_agrees_with_transformers(name, options, tmp_path):
    whole = {"vision_config": VIT, "text_config": TEXT, "projection_dim": 6}
    module = built(name, **whole if name == "Aimv2Model" else VIT | options)
    tower = getattr(module, "vision_model", module)

    def output(module, x):
        out = getattr(module, "get_image_features", module)(pixel_values=x)
        return out.last_hidden_state.mean(1) if out.pooler_output is None else out.pooler_output

    models = live_and_stored(module, tmp_path)
    for size in (NATIVE, WIDE):
        if size == WIDE and not options.get("is_native"):  # transformers cannot resize this table
            table = tower.embeddings.position_embedding.weight.T.reshape(1, 32, 4, 4)
            table = F.interpolate(table, (3, 7), mode="bicubic")[0].flatten(1).T
            tower.embeddings.position_embedding = torch.nn.Embedding.from_pretrained(table)
            tower.embeddings.position_ids = torch.arange(21)[None]
        for model in models:
            assert worst_error(model, module, pixels(2, size), output) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "tower", "options"),
    [
        ("LlavaForConditionalGeneration", "clip_vision_model", {}),
        ("LlavaModel", "siglip_vision_model", {"vision_feature_layer": [0, -1]}),
        ("LlavaForConditionalGeneration", "pixtral", {"vision_feature_layer": -1}),
        ("LlavaNextForConditionalGeneration", "clip_vision_model", {}),
        ("LlavaOnevisionForConditionalGeneration", "siglip_vision_model", {}),
        ("Mistral3ForConditionalGeneration", "pixtral", {}),
    ],
)
def test_the_tower_of_a_llava_and_where_it_is_read(name, tower, options, tmp_path):
    module, x = whole_model(name, tower, **options), pixels(1, NATIVE)
    streams = module.base_model.vision_tower(x, output_hidden_states=True).hidden_states
    expected = [streams[depth] for depth in np.ravel(module.config.vision_feature_layer)]
    for model in live_and_stored(module, tmp_path):
        points = model.cfg.provenance["language_model_reads"]
        cache = model.run_with_cache(x, points)[1]
        for point, stream in zip(points, expected, strict=True):
            assert relative_error(cache[point], stream) < TOLERANCE


def test_paligemma_reads_the_patches_after_the_final_norm(tmp_path):
    vision = VIT | {"vision_use_head": False}
    module = built("PaliGemmaForConditionalGeneration", vision_config=vision, text_config=TEXT)
    x = pixels(2, NATIVE)
    expected = module.model.get_image_features(x).pooler_output
    for model in live_and_stored(module, tmp_path):
        (point,) = model.cfg.provenance["language_model_reads"]
        read = model.run_with_cache(x, point)[1][point]
        assert relative_error(module.model.multi_modal_projector(read), expected) < TOLERANCE


def test_a_whole_model_with_another_tower_is_refused(tmp_path):
    save(whole_model("LlavaModel", "clip_vision_model"), tmp_path)
    edit_json(tmp_path / "config.json", vision_config={"model_type": "swin"})
    with pytest.raises(ValueError, match="'swin' is not supported"):
        vi.HookedViT.from_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", vision_config=None)
    with pytest.raises(ValueError, match="no vision_config"):
        vi.HookedViT.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("swinv2", "no one grid"), ("siglip2", "NaFlex"), ("videomae", "time axis")],
)
def test_what_has_no_single_grid_is_refused_with_the_reason(kind, reason, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    with pytest.raises(ValueError, match=f"'{kind}' is not supported.*{reason}"):
        vi.HookedViT.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("path", "name"), [("", "window_size"), ("merger.ln_q", "variance_epsilon")]
)
def test_a_tower_edited_by_hand_is_refused(path, name):
    module = built("Qwen2_5_VLModel", vision_config=QWEN2_5, text_config=TEXT)
    setattr(module.visual.get_submodule(path), name, 8)
    with pytest.raises(ValueError, match=f"{name} is 8"):
        vi.HookedViT.from_model(module)


@pytest.mark.parametrize("family", ["Qwen2VL", "Pixtral"])
def test_a_processor_for_any_size_gives_one_size(family, tmp_path):
    name, options = (
        ("PixtralVisionModel", VIT) if family == "Pixtral" else ("Qwen3VLVisionModel", QWEN3)
    )
    module = built(name, **options)
    cls = getattr(transformers, f"{family}ImageProcessorPil")
    processor = cls(patch_size=4, image_mean=[0.1, 0.2, 0.3])
    processor.save_pretrained(save(module, tmp_path))
    model = vi.HookedViT.from_pretrained(tmp_path)
    assert model.cfg.grid == (32, 32)

    def agrees(shape, **resized):
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
        theirs = processor(image, return_tensors="pt")
        ours = model.preprocess(image, **resized)
        if family == "Pixtral":
            return relative_error(ours, theirs["pixel_values"]) < 1e-5
        merged = module(theirs["pixel_values"], theirs["image_grid_thw"]).pooler_output
        return relative_error(model.run_with_cache(ours, "merged")[1]["merged"][0], merged) < 1e-4

    assert agrees((126, 126))  # which the processor itself takes to 128
    assert agrees((63, 102), size=(64, 104))
    assert model.preprocess(Image.new("RGB", (200, 90))).shape == (1, 3, 128, 128)
