"""Names, revisions and the cache, with the real client against a hub on this machine."""

import json
import shutil
import threading
import traceback
from pathlib import Path

import pytest
import timm
import torch
import transformers
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import load_file

import vitpe_interp as vi
from tests.checkpoints.local_hub import LocalHub
from tests.checkpoints.oracles import (
    NATIVE,
    TOLERANCE,
    save,
    timm_model,
    transformers_model,
    worst_error,
)
from tests.checkpoints.towers import OWN, QWEN3, TEXT, built, created, whole_model
from tests.helpers import pixels

REPO = "someone/model"
load = vi.HookedViT.from_pretrained


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with LocalHub() as server:
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def module():
    return transformers_model("ViTForImageClassification")


@pytest.fixture
def folder(module, tmp_path):
    """Beside what transformers reads lie other weights and another processor."""
    folder = save(module, tmp_path / "model")
    stale = {key: 2 * tensor for key, tensor in load_file(folder / "model.safetensors").items()}
    torch.save(stale, folder / "pytorch_model.bin")
    (folder / "preprocessor_config.json").write_text('{"size": 20}')
    (folder / "processor_config.json").write_text('{"image_processor": {"size": 12}}')
    return folder


def assert_agrees(model, module):
    assert worst_error(model, module, pixels(2, NATIVE)) < TOLERANCE


@pytest.mark.parametrize("cached", [None, "pytorch_model.bin", "preprocessor_config.json"])
def test_what_loads_does_not_depend_on_the_cache(cached, hub, folder, module, capfd):
    commit = hub.publish(REPO, folder)
    if cached:
        hf_hub_download(REPO, cached)
        hub.downloads.clear()
    model = load(REPO)
    assert_agrees(model, module)
    assert model.cfg.image_size == (12, 12)
    assert model.cfg.provenance == {"source": REPO, "commit": commit}
    assert sorted(hub.downloads) == ["config.json", "model.safetensors", "processor_config.json"]
    capfd.readouterr()
    load(REPO)
    assert len(hub.downloads) == 3
    assert capfd.readouterr().err == ""


def test_a_branch_is_followed_and_a_commit_stays(hub, folder, module, tmp_path):
    first = hub.publish(REPO, folder)
    hub.publish(REPO, folder, "early")
    load(REPO)
    newer = transformers_model("DeiTModel")
    second = hub.publish(REPO, save(newer, tmp_path / "newer"))
    assert_agrees(load(REPO), newer)
    assert load(REPO).cfg.provenance["commit"] == second
    for model in (load(REPO, revision=first), load(REPO, revision="early"), load(f"{REPO}@early")):
        assert_agrees(model, module)
        assert model.cfg.provenance["commit"] == first
    with pytest.raises(ValueError, match="'early', and revision= for 'main'"):
        load(f"{REPO}@early", revision="main")
    with pytest.raises(OSError, match="'late': no such revision"):
        load(REPO, revision="late")
    load(REPO).save_pretrained(tmp_path / "ours")
    assert "commit" not in load(tmp_path / "ours").cfg.provenance


def test_shards_in_a_subfolder_and_a_cache_of_ones_own(hub, folder, tmp_path):
    module = transformers_model("DeiTModel")
    save(module, folder / "step[100]", max_shard_size="20KB")
    hub.publish(REPO, folder)
    model = load(REPO, subfolder="step[100]", cache_dir=tmp_path / "mine")
    assert_agrees(model, module)
    assert model.cfg.provenance["subfolder"] == "step[100]"
    assert all(name.startswith("step[100]/") for name in hub.downloads)
    assert list((tmp_path / "mine").rglob("*.safetensors"))
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("how", ["local_files_only", "HF_HUB_OFFLINE", "hub down"])
def test_offline_from_a_full_cache(how, hub, folder, module, monkeypatch):
    (folder / "processor_config.json").unlink()
    hub.publish(REPO, folder)
    online = load(REPO)
    hub.requests.clear()
    hub.failure = (503, "")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", how == "HF_HUB_OFFLINE")
    offline = load(REPO, local_files_only=how == "local_files_only")
    assert_agrees(offline, module)
    assert (offline.cfg, offline.cfg.provenance) == (online.cfg, online.cfg.provenance)
    assert bool(hub.requests) == (how == "hub down")


def test_offline_nothing_stands_in_for_a_file_that_was_not_downloaded(hub, folder):
    hub.publish(REPO, folder)
    load(REPO, preprocessing=vi.Preprocessing(resize=(8, 8)))
    hf_hub_download(REPO, "preprocessor_config.json")
    with pytest.raises(OSError, match=r"its processor_config\.json is not in the hub cache"):
        load(REPO, local_files_only=True)


def test_offline_from_a_cache_that_another_library_filled(hub, folder, module):
    hub.publish(REPO, folder)
    for name in ("config.json", "pytorch_model.bin"):
        hf_hub_download(REPO, name)
    with pytest.raises(OSError, match=r"cannot tell whether the hub has model\.safetensors"):
        load(REPO, local_files_only=True)
    hf_hub_download(REPO, "model.safetensors")
    assert_agrees(load(REPO, local_files_only=True), module)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", {"model_type": "swin"}, "'swin' is not supported"),
        ("config.json", {"architecture": "resnet18"}, "'resnet18' is not supported"),
        ("adapter_config.json", {"peft_type": "LORA"}, "adapter"),
    ],
)
def test_a_refusal_comes_before_the_weights_are_fetched(name, content, message, hub, folder):
    (folder / name).write_text(json.dumps(content))
    hub.publish(REPO, folder)
    with pytest.raises(ValueError, match=message):
        load(REPO)
    assert set(hub.downloads) == {"config.json", name}


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ((404, "RepoNotFound"), "neither a folder nor"),
        ((403, "GatedRepo"), "is gated"),
        ((404, ""), r"config\.json .*network.*404"),
    ],
)
def test_a_failed_download(failure, message, hub):
    hub.failure = failure
    with pytest.raises(OSError, match=f"{REPO}.*{message}"):
        load(REPO)


def test_a_token_is_used_and_never_shown(hub, folder, module, tmp_path):
    hub.publish(REPO, folder)
    hub.token = secret = "hf_madeup"
    for wrong in (f"{secret}x", f"{secret}\n"):
        with pytest.raises((OSError, ValueError), match="token") as caught:
            load(REPO, token=wrong)
        assert secret not in "".join(traceback.format_exception(caught.value))
    model = load(REPO, token=secret)
    assert_agrees(model, module)
    model.save_pretrained(tmp_path / "ours")
    assert secret not in (tmp_path / "ours" / "config.json").read_text()


def test_a_live_model_finds_its_processor_or_says_why_not(hub, folder, tmp_path):
    module = transformers.ViTForImageClassification.from_pretrained(folder)
    module.config.name_or_path = REPO
    hub.failure = (503, "")
    model = vi.HookedViT.from_model(module)
    assert_agrees(model, module)
    with pytest.raises(ValueError, match=r"name_or_path.*503.*preprocessing="):
        model.preprocess(torch.zeros(1, 3, 8, 8, dtype=torch.uint8))
    hub.failure = None
    hub.publish(REPO, folder)
    assert vi.HookedViT.from_model(module).cfg.transform.resize == (12, 12)


def test_a_path_is_never_a_hub_id(hub):
    for name in (Path(REPO), f"./{REPO}", f"{REPO}/", f"local-dir:{REPO}"):
        with pytest.raises(OSError, match="There is no folder"):
            load(name)
    assert not hub.requests


def test_the_prefixes_of_timm(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    remote, local = timm_model("vit_tiny_patch16_224"), timm_model("deit3_small_patch16_224")
    hub.publish(REPO, save(remote, tmp_path / REPO))
    hub.publish(REPO, tmp_path / REPO, "early")
    shutil.rmtree(REPO)
    save(local, tmp_path / REPO)
    for name in (f"hf-hub:{REPO}", f"hf_hub:{REPO}", f"hf-hub:{REPO}@early"):
        assert_agrees(load(name), remote)
    for name in (REPO, f"local-dir:{REPO}"):
        assert_agrees(load(name), local)
    with pytest.raises(ValueError, match="timm does not take the name"):
        load(f"hub:{REPO}")


@pytest.mark.filterwarnings("ignore:Mapping deprecated model name")
@pytest.mark.parametrize(
    ("name", "stored_as"),
    [
        ("vit_tiny_patch16_224", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"),
        ("vit_tiny_patch16_224_in21k", "vit_tiny_patch16_224.augreg_in21k"),
        ("vit_base_patch32_clip_quickgelu_224.openai", "vit_base_patch32_clip_224.openai"),
    ],
)
def test_a_bare_name_means_what_it_does_in_timm(name, stored_as, hub, tmp_path):
    hub.publish(f"timm/{stored_as}", save(timm.create_model(stored_as), tmp_path / "model"))
    module = timm.create_model(name, pretrained=True).eval()
    assert worst_error(load(name), module, pixels(1, (224, 224))) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet18.a1_in1k", "'resnet18' is not supported"),
        ("vit_tiny_patch16_224.augreg_in22k", "mean 'vit_tiny_patch16_224.augreg_in21k'"),
        ("vit_giant_patch14_224", r"no weights for it.*from_model"),
    ],
)
def test_a_bare_name_that_cannot_load(name, message, hub):
    with pytest.raises((OSError, ValueError), match=message):
        load(name)
    assert not hub.requests


@pytest.mark.parametrize("kind", ["llava", "qwen"])
def test_only_the_shards_that_hold_a_tower_are_downloaded(kind, hub, tmp_path):
    if kind == "llava":
        module = whole_model("LlavaForConditionalGeneration", "clip_vision_model")
    else:
        module = built("Qwen3VLForConditionalGeneration", vision_config=QWEN3, text_config=TEXT)
    folder = save(module, tmp_path / "whole", max_shard_size=4000)
    shard_of = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {
        shard for key, shard in shard_of.items() if "vision_tower." in key or "visual." in key
    }
    assert needed < set(shard_of.values())
    hub.publish(REPO, folder)
    model = load(REPO)
    assert {name for name in hub.downloads if name.endswith(".safetensors")} == needed
    assert all(map(torch.equal, model.parameters(), vi.HookedViT.from_model(module).parameters()))
    assert load(REPO, local_files_only=True).cfg == model.cfg


def test_a_repository_of_open_clip_has_no_config_json(hub, tmp_path):
    module, x = created(tmp_path / "clip", OWN)[0], pixels(2, NATIVE)
    commit = hub.publish(REPO, tmp_path / "clip")
    for offline in (False, True):
        model = load(f"hf-hub:{REPO}", local_files_only=offline)
        assert model.cfg.provenance["commit"] == commit
        torch.testing.assert_close(model(x), module.encode_image(x), atol=1e-4, rtol=0)
