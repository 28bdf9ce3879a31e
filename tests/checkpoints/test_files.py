"""Where checkpoints come from, and what is said when they cannot be had."""

import argparse
import copy
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import vitpe_interp as vi
from tests.checkpoints.oracles import (
    NATIVE,
    TOLERANCE,
    edit_json,
    save,
    timm_model,
    transformers_model,
    worst_error,
)
from tests.helpers import pixels, relative_error
from vitpe_interp.checkpoints.load import read_checkpoint


@pytest.fixture
def folder(tmp_path):
    return save(transformers_model("ViTForImageClassification"), tmp_path / "model")


def as_bin(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder


def assert_same_weights(a, b):
    torch.testing.assert_close(read_checkpoint(a)[1], read_checkpoint(b)[1], atol=0, rtol=0)


def test_bin(folder, tmp_path):
    assert_same_weights(as_bin(shutil.copytree(folder, tmp_path / "bin")), folder)


def test_shards(folder, tmp_path):
    module = transformers_model("ViTForImageClassification")
    sharded = save(module, tmp_path / "sharded", max_shard_size="20KB")
    assert_same_weights(sharded, folder)
    shard = sorted(sharded.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        read_checkpoint(sharded)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.99])
def test_a_truncated_file_is_named(folder, name, kept):
    path = (as_bin(folder) if name.endswith(".bin") else folder) / name
    content = path.read_bytes()
    path.write_bytes(content[: int(kept * len(content))])
    with pytest.raises(ValueError, match=f"{name} is (truncated|damaged)"):
        read_checkpoint(folder)


@pytest.mark.parametrize("content", [torch.nn.Linear(1, 1), {"epoch": 3}, [torch.ones(1)]])
def test_only_tensors_are_unpickled(folder, content):
    torch.save(content, as_bin(folder) / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"pytorch_model\.bin .*other than tensors"):
        read_checkpoint(folder)


def test_paths_that_hold_no_checkpoint(folder, tmp_path):
    with pytest.raises(OSError, match="There is no folder"):
        read_checkpoint(tmp_path / "absent")
    with pytest.raises(OSError, match="is a file"):
        read_checkpoint(folder / "model.safetensors")
    with pytest.raises(OSError, match=r"has no config\.json"):
        read_checkpoint(tmp_path)
    (folder / "model.safetensors").unlink()
    with pytest.raises(OSError, match=r"has no model\.safetensors"):
        read_checkpoint(folder)
    (folder / "config.json").write_text("{}")
    with pytest.raises(ValueError, match="neither a model_type"):
        read_checkpoint(folder)


@pytest.mark.parametrize(
    "make", [lambda: timm_model("vit_tiny_patch16_224"), lambda: transformers_model("ViTModel")]
)
def test_a_live_module_is_copied(make):
    module = make()
    for tensor in vi.HookedViT.from_model(module).state_dict().values():
        tensor.zero_()
    torch.testing.assert_close(module.state_dict(), make().state_dict(), atol=0, rtol=0)
    assert vi.HookedViT.from_model(module.bfloat16()).dtype == torch.bfloat16


def test_a_model_does_not_change_with_the_file_that_it_came_from(folder):
    model = vi.HookedViT.from_pretrained(folder)
    before = copy.deepcopy(model.state_dict())
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(bytes(Path(file.name).stat().st_size))
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_transformers_folder_imports_neither_library(folder):
    script = (
        "import sys, vitpe_interp as vi; vi.HookedViT.from_pretrained(sys.argv[1]); "
        "assert not {'timm', 'transformers', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, folder], check=True)


@pytest.mark.parametrize(
    ("prefix", "nest", "file"),
    [
        ("_orig_mod.", None, "pytorch_model.bin"),
        ("module.", "state_dict", "pytorch_model.bin"),
        ("_orig_mod.module.", "model", "model.pth"),
        ("module.", "state_dict_ema", "pytorch_model.pth"),
    ],
)
def test_weights_as_training_scripts_leave_them(prefix, nest, file, tmp_path):
    module = timm_model("vit_tiny_patch16_224")
    (save(module, tmp_path) / "model.safetensors").unlink()
    content = {prefix + key: tensor for key, tensor in module.state_dict().items()}
    if nest:
        other = {"model": {key: 2 * tensor for key, tensor in content.items()}}
        content = other | {nest: content, "epoch": 3, "args": argparse.Namespace(lr=0.1)}
    torch.save(content, tmp_path / file)
    assert (
        worst_error(vi.HookedViT.from_pretrained(tmp_path), module, pixels(2, NATIVE)) < TOLERANCE
    )


def test_weights_of_a_model_whose_blocks_were_compiled(tmp_path):
    module, compiled = timm_model("vit_tiny_patch16_224"), timm_model("vit_tiny_patch16_224")
    compiled.blocks = torch.nn.Sequential(*map(torch.compile, compiled.blocks))
    save_file(compiled.state_dict(), save(module, tmp_path) / "model.safetensors")
    assert (
        worst_error(vi.HookedViT.from_pretrained(tmp_path), module, pixels(2, NATIVE)) < TOLERANCE
    )


def test_a_weight_stored_with_and_without_a_prefix_is_refused(folder):
    path = as_bin(folder) / "pytorch_model.bin"
    torch.save(torch.load(path) | {"module.classifier.bias": torch.ones(2)}, path)
    with pytest.raises(ValueError, match="twice"):
        read_checkpoint(folder)


def test_a_config_that_names_its_weights(folder):
    doubled = {key: 2 * tensor for key, tensor in load_file(folder / "model.safetensors").items()}
    save_file(doubled, folder / "ema.safetensors", metadata={"format": "pt"})
    edit_json(folder / "config.json", transformers_weights="ema.safetensors")
    module = transformers.ViTForImageClassification.from_pretrained(folder)
    assert torch.equal(module.classifier.bias, doubled["classifier.bias"])
    assert worst_error(vi.HookedViT.from_pretrained(folder), module, pixels(2, NATIVE)) < TOLERANCE


def test_bare_weights_are_shown_the_way_to_from_model(tmp_path):
    weights = timm_model("vit_tiny_patch16_224").state_dict()
    torch.save(weights, tmp_path / "last.pth")
    for name in (tmp_path / "last.pth", tmp_path):
        with pytest.raises(OSError, match=r"load the state dict into it.*from_model"):
            vi.HookedViT.from_pretrained(name)
    with pytest.raises(TypeError, match=r"not OrderedDict.*load the state dict into it"):
        vi.HookedViT.from_model(weights)


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
@pytest.mark.parametrize("beside_base", [True, False])
def test_an_adapter_is_refused_and_the_advice_works(beside_base, folder, tmp_path):
    cls, x = transformers.ViTForImageClassification, pixels(2, NATIVE)
    base = cls.from_pretrained(folder)
    targets = [name for name, _ in base.named_modules() if name.endswith(("v_proj", "value"))]
    lora = peft.LoraConfig(
        r=2, target_modules=targets, init_lora_weights=False, modules_to_save=["classifier"]
    )
    tuned = peft.get_peft_model(base, lora).eval()
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, tuned.parameters()):
            parameter.mul_(2)
    tuned.save_pretrained(adapter := folder if beside_base else tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"adapter.*merge_and_unload"):
        vi.HookedViT.from_pretrained(adapter)
    for live in (tuned, cls.from_pretrained(adapter)):
        with pytest.raises(ValueError, match=r"adapter.*merge_and_unload"):
            vi.HookedViT.from_model(live)
    merged = peft.PeftModel.from_pretrained(cls.from_pretrained(folder), adapter).merge_and_unload()
    assert relative_error(vi.HookedViT.from_model(merged)(x), tuned(x).logits) < TOLERANCE


def test_a_subfolder_and_a_revision_of_a_folder(folder):
    model = vi.HookedViT.from_pretrained(folder.parent, subfolder="model", revision="main")
    module = transformers.ViTForImageClassification.from_pretrained(folder)
    assert worst_error(model, module, pixels(2, NATIVE)) < TOLERANCE
    assert model.cfg.provenance == {"source": str(folder.parent), "subfolder": "model"}
    with pytest.raises(ValueError, match="is a folder, so revision='step100'"):
        vi.HookedViT.from_pretrained(folder, revision="step100")
    with pytest.raises(OSError, match=r"no folder .*step100"):
        vi.HookedViT.from_pretrained(folder, subfolder="step100")


def test_a_dtype_by_name(tmp_path):
    save(transformers_model("ViTModel").bfloat16(), tmp_path)
    for name, dtype in {"float16": torch.half, "torch.double": torch.double}.items():
        assert vi.HookedViT.from_pretrained(tmp_path, dtype=name).dtype == dtype
    assert vi.HookedViT.from_pretrained(tmp_path, dtype="auto").dtype == torch.bfloat16
    for wrong in ("fp16", "int8", "nn", torch.int8):
        with pytest.raises(ValueError, match="dtype is float16"):
            vi.HookedViT.from_pretrained(tmp_path, dtype=wrong)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("DeiTForImageClassificationWithTeacher", {}),
        ("BeitForImageClassification", {"use_relative_position_bias": True}),
    ],
)
def test_double_precision_is_not_rounded(name, options, tmp_path):
    module = transformers_model(name, **options).double()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.fill_(1 / 3)
    stored = vi.HookedViT.from_pretrained(save(module, tmp_path), dtype="float64")
    for model in (stored, vi.HookedViT.from_model(module)):
        values = torch.cat([parameter.flatten() for parameter in model.parameters()])
        assert set(values.tolist()) <= {0, 1 / 3, 1 / 6}  # absent biases, and the mean of two heads
