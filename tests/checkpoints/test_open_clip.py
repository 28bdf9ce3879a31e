import json

import open_clip
import pytest
import skimage.data
import torch
from open_clip.model import resize_pos_embed
from PIL import Image

import vitpe_interp as vi
from tests.checkpoints.oracles import NATIVE, TOLERANCE, WIDE, edit_json, worst_error
from tests.checkpoints.towers import OWN, created
from tests.helpers import pixels


def trunk(name, pool, proj, **options):
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 2}
    arguments = {"timm_model_name": name, "timm_model_kwargs": sizes | {"dynamic_img_size": True}}
    return arguments | {"image_size": 16, "timm_pool": pool, "timm_proj": proj} | options


def embedding(tower, x):
    return tower(x)


@pytest.mark.parametrize(
    ("vision", "options"),
    [
        (OWN, {"quick_gelu": True}),
        (OWN | {"pool_type": "avg", "no_ln_pre": True, "final_ln_after_pool": True}, {}),
        (
            OWN | {"act_kwargs": {"approximate": "tanh"}, "norm_kwargs": {"eps": 1e-2}},
            {"custom_text": True},
        ),
        (OWN | {"ls_init_value": 0.1, "patch_dropout": 0.5, "pos_embed_type": "sin_cos_2d"}, {}),
        (trunk("vit_base_patch16_siglip_224", "map", "none"), {"custom_text": True}),
        (trunk("eva02_base_patch16_clip_224", "token", None), {}),
        (trunk("vit_pe_core_base_patch16_224", "map", None), {}),
        (trunk("vit_tiny_patch16_224", "avg", "linear", timm_proj_bias=True), {}),
    ],
)
def test_agrees_with_open_clip(vision, options, tmp_path):
    module = wide = created(tmp_path, vision, **options)[0]
    if "timm_model_name" not in vision:  # its own ViT takes another size when it loads weights
        oblong = vision | {"image_size": WIDE, "pos_embed_type": "learnable"}
        wide, weights = created(tmp_path / "wide", oblong, **options)[0], module.state_dict()
        resize_pos_embed(weights, wide)
        wide.load_state_dict(weights)
    stored = vi.HookedViT.from_pretrained(tmp_path)
    for model in (stored, *map(vi.HookedViT.from_model, (module, module.visual))):
        assert model.cfg == stored.cfg
        assert model.head is None
        assert worst_error(model, module.visual, pixels(2, NATIVE), embedding) < TOLERANCE
        assert worst_error(model, wide.visual, pixels(2, WIDE), embedding) < TOLERANCE


@pytest.mark.parametrize("size", [16, WIDE])
@pytest.mark.parametrize(
    "given", [{}, {"resize_mode": "squash", "interpolation": "bilinear", "mean": [0.1, 0.2, 0.3]}]
)
def test_preprocessing_is_open_clips(size, given, tmp_path):
    module, transform = created(tmp_path, OWN | {"image_size": size}, given)
    image = Image.fromarray(skimage.data.chelsea())
    for model in (vi.HookedViT.from_pretrained(tmp_path), vi.HookedViT.from_model(module)):
        torch.testing.assert_close(model.preprocess(image)[0], transform(image), atol=1e-5, rtol=0)


def test_preprocessing_that_pads_or_is_unknown_is_not_guessed(tmp_path):
    module = created(tmp_path, OWN, {"resize_mode": "longest"})[0]
    assert "'longest'" in vi.HookedViT.from_pretrained(tmp_path).cfg.why_no_preprocessing
    del module.visual.preprocess_cfg
    assert "preprocess_cfg" in vi.HookedViT.from_model(module).cfg.why_no_preprocessing


@pytest.mark.parametrize(
    ("vision", "in_files", "live"),
    [
        (OWN | {"attentional_pool": True, "attn_pooler_heads": 2}, *["attentional_pool"] * 2),
        (OWN | {"qk_norm": True}, "qk_norm", "CustomResidualAttentionBlock"),
        (OWN | {"pool_type": "avg_all"}, "avg_all", "avg_all"),
        ({"layers": [1, 1, 1, 1], "width": 8, "image_size": 32}, "ResNet", "ResNet"),
        (trunk("vit_tiny_patch16_224", "avg", "mlp"), "'mlp'", "Mlp"),
    ],
)
def test_an_unimplemented_option_is_refused_by_name(vision, in_files, live, tmp_path):
    module = created(tmp_path, vision)[0]
    with pytest.raises(ValueError, match=f"{in_files}.* is not supported"):
        vi.HookedViT.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{live}.* is not supported"):
        vi.HookedViT.from_model(module)


def test_a_config_that_does_not_fit_the_weights(tmp_path):
    created(tmp_path, OWN)
    config = {"embed_dim": 6, "vision_cfg": OWN | {"layers": 1}}
    edit_json(tmp_path / "open_clip_config.json", model_cfg=config)
    with pytest.raises(ValueError, match=r"no place for these weights: transformer\.resblocks\.1"):
        vi.HookedViT.from_pretrained(tmp_path)


def test_naflex_is_refused_before_any_weights_are_read(tmp_path):
    config = {"model_cfg": open_clip.get_model_config("ViT-B-16-SigLIP2-naflex")}
    (tmp_path / "open_clip_config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="NaFlex"):
        vi.HookedViT.from_pretrained(tmp_path)
