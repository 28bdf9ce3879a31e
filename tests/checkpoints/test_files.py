"""Where checkpoints come from, and what is said when they cannot be had."""

import copy
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import huggingface_hub
import pytest
import torch
from huggingface_hub import errors
from safetensors.torch import load_file

import vitpe_interp as vi
from tests.checkpoints.oracles import save, timm_model, transformers_model
from vitpe_interp.checkpoints.load import read_checkpoint, read_module

COMMIT = "a" * 40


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


class FakeHub:
    """Serves `folder` into a cache with the real layout, or raises `failure`."""

    def __init__(self, folder, cache):
        self.folder, self.cache = folder, cache / "models--someone--model"
        self.failure, self.requests = None, []

    def download(self, repo, name, revision):
        self.requests.append((name, revision))
        if self.failure:
            raise self.failure
        for part in ("refs", f"snapshots/{COMMIT}", f".no_exist/{COMMIT}"):
            (self.cache / part).mkdir(parents=True, exist_ok=True)
        (self.cache / "refs" / "main").write_text(COMMIT)
        if not (self.folder / name).exists():
            (self.cache / ".no_exist" / COMMIT / name).touch()
            raise errors.RemoteEntryNotFoundError("404", response=MagicMock())
        return str(shutil.copy(self.folder / name, self.cache / "snapshots" / COMMIT))


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    fake = FakeHub(folder, tmp_path / "cache")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fake.download)
    return fake


def test_files_come_from_one_commit_and_then_from_the_cache(hub, folder):
    as_bin(folder)
    assert read_checkpoint("someone/model")[0].provenance == {"source": "someone/model"}
    assert {revision for _, revision in hub.requests[1:]} == {COMMIT}
    hub.requests.clear()
    assert_same_weights("someone/model", folder)
    assert not hub.requests


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, folder):
    (folder / "config.json").write_text('{"model_type": "swin"}')
    with pytest.raises(ValueError, match="swin"):
        read_checkpoint("someone/model")
    assert hub.requests == [("config.json", None)]


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (errors.RepositoryNotFoundError("404", response=MagicMock()), "neither a folder nor"),
        (errors.GatedRepoError("403", response=MagicMock()), "is gated"),
        (errors.LocalEntryNotFoundError("no route"), r"config\.json .*network.*no route"),
    ],
)
def test_a_failed_download(hub, failure, message):
    hub.failure = failure
    with pytest.raises(OSError, match=f"someone/model.*{message}"):
        read_checkpoint("someone/model")


def test_preprocessing_is_not_guessed_when_the_hub_is_out_of_reach(hub):
    module = transformers_model("ViTModel")
    module.config.name_or_path = "someone/model"
    hub.failure = errors.LocalEntryNotFoundError("no route")
    with pytest.raises(OSError, match=r"processor_config\.json.*name_or_path"):
        read_module(module)
    hub.failure = errors.RepositoryNotFoundError("404", response=MagicMock())
    assert read_module(module)[0].image_size == (16, 16)


def test_a_cached_file_of_a_tokenizer_does_not_hide_the_image_processor(hub, folder):
    (folder / "processor_config.json").write_text("{}")
    (folder / "preprocessor_config.json").write_text('{"size": 12}')
    hub.download("someone/model", "processor_config.json", None)
    assert read_checkpoint("someone/model")[0].image_size == (12, 12)


def test_a_path_is_never_a_hub_id(hub):
    for name in (Path("someone/model"), "./someone/model", "someone/model/"):
        with pytest.raises(OSError, match="There is no folder"):
            read_checkpoint(name)
    assert not hub.requests
