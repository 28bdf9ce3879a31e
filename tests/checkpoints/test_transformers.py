import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import vitpe_interp as vi
from tests.checkpoints.oracles import (
    NATIVE,
    TALL,
    TOLERANCE,
    WIDE,
    edit_json,
    save,
    transformers_model,
    worst_error,
)
from tests.helpers import noise_images, pixels
from vitpe_interp.checkpoints.load import read_checkpoint
from vitpe_interp.checkpoints.transformers_family import VIT_DEFAULTS
from vitpe_interp.checkpoints.transformers_format import FAMILIES
from vitpe_interp.errors import NotApplicableError

OWN_BIAS = {"use_relative_position_bias": True}
SHARED_BIAS = {"use_shared_relative_position_bias": True}
CASES = [
    ("ViTForImageClassification", {"num_labels": 5}),
    ("ViTModel", {}),
    ("ViTModel", {"init": {"add_pooling_layer": False}, "qkv_bias": False}),
    ("ViTForMaskedImageModeling", {"encoder_stride": 4}),
    *[
        ("ViTModel", {"hidden_act": name})
        for name in ("gelu_new", "gelu_fast", "gelu_python", "gelu_pytorch_tanh", "relu", "swish")
    ],
    ("DeiTModel", {}),
    ("DeiTForImageClassification", {}),
    ("DeiTForImageClassificationWithTeacher", {"num_labels": 5}),
    ("Dinov2Model", {}),
    ("Dinov2Model", {"use_swiglu_ffn": True, "qkv_bias": False, "use_mask_token": False}),
    ("Dinov2ForImageClassification", {"mlp_ratio": 2}),
    ("Dinov2ForImageClassification", {"num_labels": 0}),
    ("Dinov2WithRegistersModel", {"num_register_tokens": 0}),
    ("Dinov2WithRegistersModel", {"num_register_tokens": 3, "use_swiglu_ffn": True}),
    ("Dinov2WithRegistersForImageClassification", {}),
    ("DINOv3ViTModel", {}),
    ("DINOv3ViTModel", {"num_register_tokens": 4, "use_gated_mlp": True, "hidden_act": "silu"}),
    ("DINOv3ViTModel", {"rope_theta": 7.0, "key_bias": True, "query_bias": False}),
    ("DINOv3ViTModel", {"value_bias": False, "proj_bias": False, "mlp_bias": False}),
    ("BeitForImageClassification", OWN_BIAS),
    ("BeitForImageClassification", SHARED_BIAS | {"use_mean_pooling": False}),
    ("BeitModel", {"use_absolute_position_embeddings": True, "layer_scale_init_value": 0.0}),
    ("BeitModel", OWN_BIAS | SHARED_BIAS | {"use_absolute_position_embeddings": True}),
    ("BeitModel", {}),
    ("BeitForMaskedImageModeling", SHARED_BIAS | {"use_mask_token": True, "vocab_size": 8}),
    ("BeitForMaskedImageModeling", {"use_mean_pooling": False, "vocab_size": 8}),
    ("CLIPVisionModel", {}),
    ("CLIPVisionModelWithProjection", {"projection_dim": 6}),
    ("CLIPModel", {"projection_dim": 6}),
    ("CLIPForImageClassification", {}),
    ("CLIPForImageClassification", {"num_labels": 0}),
    ("ViTMAEModel", {}),
    ("ViTMAEForPreTraining", {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1}),
    ("IJepaModel", {"qkv_bias": False}),
    ("IJepaForImageClassification", {}),
    ("SiglipModel", {}),
    ("SiglipVisionModel", {}),
    ("SiglipVisionModel", {"vision_use_head": False}),
    ("SiglipForImageClassification", {}),
]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_agrees_with_transformers(name, options, tmp_path):
    module = transformers_model(name, **options)
    live = vi.HookedViT.from_model(module)
    stored = vi.HookedViT.from_pretrained(save(module, tmp_path))
    # A loaded module remembers how its names were converted; a new one does not.
    reloaded = type(module).from_pretrained(tmp_path, **options.get("init", {}))
    pairs = [(live, module), (stored, module), (vi.HookedViT.from_model(reloaded), reloaded)]
    for model, oracle in pairs:
        assert model.cfg == stored.cfg
        for size in (NATIVE, WIDE, TALL):
            assert worst_error(model, oracle, pixels(2, size)) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "options"), [("ViTModel", {}), ("DeiTModel", {}), ("BeitModel", OWN_BIAS)]
)
def test_a_model_whose_native_size_is_not_square(name, options, tmp_path):
    module = transformers_model(name, image_size=list(WIDE), **options)
    model = vi.HookedViT.from_pretrained(save(module, tmp_path))
    assert model.cfg.grid == model.cfg.stored_grid == (3, 7)
    assert worst_error(model, module, pixels(2, WIDE)) < TOLERANCE


@pytest.mark.parametrize(
    ("task", "backbone"),
    [("ViTForImageClassification", "ViTModel"), ("CLIPModel", "CLIPVisionModel")],
)
def test_a_backbone_loaded_out_of_a_larger_checkpoint(task, backbone, tmp_path):
    module = getattr(transformers, backbone).from_pretrained(
        save(transformers_model(task), tmp_path)
    )
    assert worst_error(vi.HookedViT.from_model(module), module, pixels(2, NATIVE)) < TOLERANCE


@pytest.mark.parametrize(
    "name",
    sorted(FAMILIES.keys() - {"clip", "siglip", "aimv2"}),  # those three hold a vision config
)
def test_options_left_out_of_a_config_default_as_in_transformers(name):
    theirs = transformers.AutoConfig.for_model(name).to_dict()
    ours = VIT_DEFAULTS | FAMILIES[name].defaults
    assert FAMILIES[name].defaults.keys() <= theirs.keys()
    assert {key: theirs.get(key, value) for key, value in ours.items()} == ours


def test_a_projection_is_not_logits(tmp_path):
    module = transformers_model("CLIPVisionModelWithProjection", projection_dim=5)
    model = vi.HookedViT.from_model(module)
    assert (model.cfg.n_classes, model.cfg.d_projection) == (0, 5)
    with pytest.raises(NotApplicableError, match="head"):
        vi.measure(model, noise_images(size=NATIVE), metrics=[vi.Accuracy()])
    model.save_pretrained(tmp_path)
    x = pixels(2, NATIVE)
    assert torch.equal(vi.HookedViT.from_pretrained(tmp_path)(x), model(x))


def test_registers_are_prefix_tokens_with_no_position():
    module = transformers_model("Dinov2WithRegistersModel", num_register_tokens=9)
    model = vi.HookedViT.from_model(module)  # 9 + 16 tokens would also make a square
    assert (model.cfg.n_prefix, model.cfg.grid) == (10, (4, 4))
    assert model.W_pos[0].any()
    assert not model.W_pos[1:10].any()


def test_class_names(tmp_path):
    names = {index: f"class {index}" for index in range(12)}  # on disk, "10" sorts before "2"
    named = transformers_model("ViTForImageClassification", id2label=names)
    assert read_checkpoint(save(named, tmp_path))[0].class_names == tuple(names.values())
    unnamed = transformers_model("ViTForImageClassification", num_labels=3)
    assert read_checkpoint(save(unnamed, tmp_path))[0].class_names is None
    named.classifier = torch.nn.Linear(32, 4)
    cfg = vi.HookedViT.from_model(named).cfg
    assert (cfg.n_classes, cfg.class_names) == (4, None)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("hidden_act", "mish"),
        ("num_channels", 1),
        ("patch_size", [4, 2]),
        ("is_causal", True),
        ("head_dim", 8),
    ],
)
def test_an_unimplemented_option_is_refused_by_name(option, value, tmp_path):
    save(transformers_model("ViTModel", **{option: value}), tmp_path)
    with pytest.raises(ValueError, match=f"{option}=.* is not supported"):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "ViTForImageClassification",
        "DeiTForImageClassificationWithTeacher",
        "CLIPVisionModelWithProjection",
    ],
)
def test_every_missing_key_is_an_error(name, tmp_path):
    path = save(transformers_model(name, num_hidden_layers=1), tmp_path) / "model.safetensors"
    whole = {key: tensor.clone() for key, tensor in load_file(path).items()}
    for key in whole:
        save_file({other: whole[other] for other in whole if other != key}, path)
        with pytest.raises(ValueError, match=f"{key.split('.', 1)[1]} is missing"):
            read_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 1}, r"no place for these weights: encoder\.layer\.1\."),
        ({"intermediate_size": 64}, r"output\.dense\.weight .*\(32, 48\).*\(32, 64\)"),
        ({"image_size": 20}, "position_embeddings"),
        ({"hidden_size": "wide"}, "d_model"),
    ],
)
def test_a_config_that_does_not_fit_the_weights(changes, message, tmp_path):
    edit_json(save(transformers_model("ViTModel"), tmp_path) / "config.json", **changes)
    with pytest.raises(ValueError, match=f"{tmp_path.name}.*{message}"):
        read_checkpoint(tmp_path)


def test_older_clip_checkpoints(tmp_path):
    module = transformers_model("CLIPModel")
    path = save(module, tmp_path) / "model.safetensors"
    indices = {"vision_model.embeddings.position_ids": torch.arange(17)[None]}
    save_file(module.state_dict() | indices, path)
    vision = json.loads((tmp_path / "config.json").read_text())["vision_config"]
    edit_json(tmp_path / "config.json", vision_config={}, vision_config_dict=vision)
    model = vi.HookedViT.from_pretrained(tmp_path)
    assert worst_error(model, module, pixels(2, NATIVE)) < TOLERANCE


def test_other_architectures_are_refused_with_the_list(tmp_path):
    config = transformers.SwinConfig(embed_dim=8, depths=[1], num_heads=[1])
    module = transformers.SwinModel(config)
    with pytest.raises(ValueError, match=r"'swin' is not supported.*DINOv2.*BEiT"):
        read_checkpoint(save(module, tmp_path))
    with pytest.raises(ValueError, match=r"SwinModel is not supported.*DINOv2.*BEiT"):
        vi.HookedViT.from_model(module)


def test_mae_weights_in_a_plain_vit(tmp_path):
    save(transformers_model("ViTMAEModel"), tmp_path)
    module = transformers.ViTModel.from_pretrained(tmp_path, add_pooling_layer=False)
    assert worst_error(vi.HookedViT.from_model(module), module, pixels(2, NATIVE)) < TOLERANCE


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["MeanPooledViT"]}, "MeanPooledViT is not one of transformers"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config=.*fp8"),
    ],
)
def test_a_checkpoint_that_needs_other_code_is_refused(changes, message, tmp_path):
    save(transformers_model("ViTForImageClassification"), tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        read_checkpoint(tmp_path)


def test_a_subclass_is_refused():
    class Mine(transformers.ViTModel):
        pass

    with pytest.raises(ValueError, match="Mine is not supported"):
        vi.HookedViT.from_model(Mine(transformers_model("ViTModel").config))


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        ("embeddings.patch_embeddings.projection", "stride", (2, 2)),
        ("layers.1.attention", "scaling", 1.0),
        ("layers.1.mlp", "activation_fn", torch.nn.ReLU()),
        ("layernorm", "eps", 0.5),
    ],
)
def test_a_module_edited_by_hand_is_refused(path, name, value):
    module = transformers_model("ViTModel")
    setattr(module.get_submodule(path), name, value)
    with pytest.raises(ValueError, match=f"{path}.{name} is .*its config"):
        vi.HookedViT.from_model(module)


def test_a_config_edited_after_its_module_was_built_is_refused():
    module = transformers_model("ViTModel")
    module.config.hidden_act = "relu"
    with pytest.raises(ValueError, match=r"activation_fn is .*its config"):
        vi.HookedViT.from_model(module)
