from functools import partial

import pytest
import timm
import torch
from safetensors.torch import save_file
from timm.layers import GluMlp
from timm.models.vision_transformer import ResPostBlock
from torch import nn

import vitpe_interp as vi
from tests.checkpoints.oracles import (
    NATIVE,
    TALL,
    TOLERANCE,
    WIDE,
    edit_json,
    randomised,
    save,
    timm_model,
    worst_error,
)
from tests.helpers import pixels
from vitpe_interp.checkpoints.load import read_checkpoint

VIT, ROPE = "vit_tiny_patch16_224", "vit_small_patch16_rope_224"
DISTILLED, DINOV3 = "deit_tiny_distilled_patch16_224", "vit_small_patch16_dinov3"
SIGLIP, PERCEPTION = "vit_base_patch16_siglip_224", "vit_pe_core_base_patch16_224"
CASES = [
    (VIT, {}),
    (VIT, {"num_classes": 0, "qkv_bias": False, "proj_bias": False}),
    (VIT, {"reg_tokens": 2}),
    (VIT, {"reg_tokens": 2, "no_embed_class": True, "init_values": 0.1}),
    (VIT, {"global_pool": "avg", "reg_tokens": 2}),
    (VIT, {"global_pool": "avg", "class_token": False, "fc_norm": False}),
    (VIT, {"fc_norm": True, "act_layer": "gelu_tanh"}),
    (VIT, {"final_norm": False, "act_layer": "relu"}),
    (VIT, {"pos_embed": "none", "act_layer": "silu"}),
    ("vit_base_patch16_clip_quickgelu_224", {}),
    ("vit_giant_patch14_reg4_dinov2", {"mlp_ratio": 4}),
    ("deit3_small_patch16_224", {}),
    (DISTILLED, {}),
    (DISTILLED, {"num_classes": 0}),
    (ROPE, {}),
    (ROPE, {"qkv_fused": False, "rope_temperature": 7.0, "num_reg_tokens": 2}),
    ("vit_small_patch16_rope_mixed_224", {}),
    ("vit_small_patch16_rope_ape_224", {}),
    ("vit_small_patch16_rope_mixed_ape_224", {}),
    (DINOV3, {"num_classes": 0}),
    (DINOV3, {"global_pool": "token", "swiglu_mlp": True}),
    ("vit_small_plus_patch16_dinov3_qkvb", {}),
    (SIGLIP, {"num_classes": 0}),
    (SIGLIP, {"act_layer": "gelu_tanh", "fc_norm": True}),
    (VIT, {"global_pool": "map", "pool_include_prefix": True, "norm_layer": "rmsnorm"}),
    (VIT, {"scale_attn_norm": True, "scale_mlp_norm": True, "embed_norm_layer": "layernorm"}),
    ("aimv2_large_patch14_224", {"num_classes": 0}),
    ("eva02_tiny_patch14_224", {}),
    ("eva02_base_patch14_224", {"ref_feat_shape": (3, 5)}),
    ("eva02_base_patch16_clip_224", {}),
    (PERCEPTION, {}),
    ("vit_pe_lang_large_patch14_448", {"num_classes": 0}),
    (ROPE, {"rope_grid_indexing": "ij", "rope_rotate_half": True}),
]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_agrees_with_timm(name, options, tmp_path):
    module = timm_model(name, **options)
    resizing = timm_model(name, **options, dynamic_img_size=True)
    live = vi.HookedViT.from_model(module)
    stored = vi.HookedViT.from_pretrained(save(module, tmp_path))
    assert live.cfg == stored.cfg
    for model in (live, stored):
        assert worst_error(model, module, pixels(2, NATIVE)) < TOLERANCE
        for size in (WIDE, TALL):
            assert worst_error(model, resizing, pixels(2, size)) < TOLERANCE


@pytest.mark.parametrize("name", [VIT, ROPE, "vit_small_patch16_rope_mixed_ape_224", DINOV3])
def test_a_model_whose_native_size_is_not_square(name, tmp_path):
    module = timm_model(name, img_size=WIDE)
    model = vi.HookedViT.from_pretrained(save(module, tmp_path))
    assert model.cfg.grid == (3, 7)
    assert worst_error(model, module, pixels(2, WIDE)) < TOLERANCE


@pytest.mark.parametrize("name", [PERCEPTION, "eva02_base_patch16_clip_224"])
def test_an_image_embedding_is_not_logits(name):
    module = timm_model(name, num_classes=512)
    model = vi.HookedViT.from_model(module)
    assert (model.cfg.n_classes, model.cfg.d_projection) == (0, 512)
    assert worst_error(model, module, pixels(2, NATIVE)) < TOLERANCE


def test_a_size_that_the_patch_does_not_divide_loses_the_same_edge():
    module, x = timm_model(SIGLIP, img_size=18), pixels(2, (18, 18))
    model = vi.HookedViT.from_model(module)
    assert model.cfg.image_size == (16, 16)
    torch.testing.assert_close(model(x[..., :16, :16]), module(x), atol=1e-4, rtol=0)


def test_a_module_made_without_the_registry():
    module = timm.models.VisionTransformer(
        16, 4, embed_dim=32, depth=2, num_heads=2, norm_layer=partial(nn.LayerNorm, eps=0.1)
    )
    model = vi.HookedViT.from_model(randomised(module))
    assert model.cfg.class_names is None
    assert worst_error(model, module, pixels(2, NATIVE)) < TOLERANCE


def test_a_module_that_returns_tokens_gives_its_class_token():
    module, x = timm_model(VIT, num_classes=0, global_pool=""), pixels(2, NATIVE)
    torch.testing.assert_close(vi.HookedViT.from_model(module)(x), module(x)[:, 0])


def test_a_head_replaced_for_fine_tuning(tmp_path):
    module = timm_model(VIT, num_classes=1000)
    assert vi.HookedViT.from_model(module).cfg.class_names[0] == "tench, Tinca tinca"
    module.reset_classifier(3, global_pool="avg")
    assert vi.HookedViT.from_model(randomised(module)).cfg.class_names is None
    labels = {"label_names": ["a", "b", "c"], "label_descriptions": {"b": "bee"}}
    model = vi.HookedViT.from_pretrained(save(module, tmp_path, model_config=labels))
    assert model.cfg.class_names == ("a", "b, bee", "c")
    assert worst_error(model, module, pixels(2, NATIVE)) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        (VIT, {"qk_norm": True}, "qk_norm"),
        (VIT, {"global_pool": "map"}, "pool_include_prefix=False"),
        (VIT, {"global_pool": "prr"}, "attn_pool='AttentionPoolPrr'"),
        (PERCEPTION, {"swiglu_mlp": True}, "More than one activation"),
        (VIT, {"img_size": 18, "dynamic_img_pad": True}, "dynamic_img_pad"),
        (VIT, {"global_pool": "max"}, "global_pool='max'"),
        (VIT, {"global_pool": ""}, "global_pool=''"),
        (VIT, {"global_pool": "avg", "pool_include_prefix": True}, "pool_include_prefix"),
        (VIT, {"act_layer": "mish"}, "act_layer='Mish'"),
        (VIT, {"norm_layer": "simplenorm"}, "norm_layer='SimpleNorm'"),
        (VIT, {"embed_norm_layer": "rmsnorm"}, "More than one kind of norm"),
        (VIT, {"block_fn": ResPostBlock}, "block_fn='ResPostBlock'"),
        (VIT, {"mlp_layer": GluMlp}, "gate_last"),
        (VIT, {"in_chans": 1}, "in_chans"),
        (VIT, {"patch_size": (4, 2)}, "patch_size"),
        (ROPE, {"rope_grid_offset": 0.5}, "grid_offset"),
        (ROPE, {"rope_rotate_half": True}, "rotate_half"),
        (ROPE, {"use_post_norm": True}, "EvaBlockPostNorm"),
        (ROPE, {"use_fc_norm": True, "use_post_transformer_norm": True}, "use_fc_norm"),
        (DINOV3, {"rope_rotate_half": False}, "rotate_half"),
    ],
)
def test_an_unimplemented_option_is_refused_by_name(name, options, named):
    with pytest.raises(ValueError, match=f"{named}.* is not supported"):
        vi.HookedViT.from_model(timm_model(name, **options))


@pytest.mark.parametrize(
    ("path", "name", "value", "message"),
    [
        ("blocks.1.attn", "scale", 1.0, "scale"),
        ("blocks.1.norm2", "eps", 0.5, "eps"),
        ("blocks.1.mlp", "act", nn.ReLU(), "all alike"),
        ("patch_embed.proj", "stride", (2, 2), "stride"),
    ],
)
def test_a_module_edited_by_hand_is_refused(path, name, value, message):
    module = timm_model(VIT)
    setattr(module.get_submodule(path), name, value)
    with pytest.raises(ValueError, match=message):
        vi.HookedViT.from_model(module)


def test_a_rotary_pairing_edited_by_hand_is_refused():
    module = timm_model(ROPE)
    module.blocks[1].attn.rotate_half = True
    with pytest.raises(ValueError, match="rotate_half=True is not supported"):
        vi.HookedViT.from_model(module)


def test_missing_and_left_over_keys(tmp_path):
    module = timm_model(VIT)
    path, weights = save(module, tmp_path) / "model.safetensors", module.state_dict()
    save_file(weights | {"adapter.weight": torch.ones(1)}, path)
    with pytest.raises(ValueError, match=r"no place for these weights: adapter\.weight"):
        read_checkpoint(tmp_path)
    del weights["blocks.1.attn.qkv.bias"]
    save_file(weights, path)
    with pytest.raises(ValueError, match=r"missing: blocks\.1\.attn\.qkv\.bias"):
        read_checkpoint(tmp_path)


def test_arguments_that_timm_rejects(tmp_path):
    edit_json(save(timm_model(VIT), tmp_path) / "config.json", model_args={"colour": "red"})
    with pytest.raises(ValueError, match=r"timm cannot build it.*colour"):
        read_checkpoint(tmp_path)


def test_other_architectures_are_refused_with_the_list(tmp_path):
    module = timm.create_model("test_resnet")
    with pytest.raises(ValueError, match=r"'test_resnet' is not supported.*VisionTransformer"):
        read_checkpoint(save(module, tmp_path))
    with pytest.raises(ValueError, match=r"ResNet is not supported.*VisionTransformer"):
        vi.HookedViT.from_model(module)


def test_copying_a_model_leaves_the_callers_generator_alone():
    source = timm_model(VIT)
    state = torch.get_rng_state()
    vi.HookedViT.from_model(source)
    assert torch.equal(torch.get_rng_state(), state)
