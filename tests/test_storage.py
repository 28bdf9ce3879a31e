"""Whenever a save is stopped, its folder holds the earlier thing or the new one."""

import itertools
import json
import os
import shutil

import pytest
import torch

import vitpe_interp as vi
from tests.helpers import noise_images, pixels, small_model


@pytest.fixture
def killed(tmp_path_factory, monkeypatch):
    """The folders that `save(folder)` would leave if killed before each rename, and at its end."""

    def folders(save, folder):
        left, replace = [], os.replace

        def snapshot():
            left.append(shutil.copytree(folder, tmp_path_factory.mktemp("killed") / "folder"))

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", lambda *paths: (snapshot(), replace(*paths)))
            save(folder)
        snapshot()
        return left

    return folders


def which(folder, models):
    """The index of the model that `folder` holds, config and weights alike."""
    loaded = vi.HookedViT.from_pretrained(folder)
    [index] = [i for i, model in enumerate(models) if model.cfg == loaded.cfg]
    assert torch.equal(loaded(pixels()), models[index](pixels()))
    return index


@pytest.fixture
def models():
    """Their weights have the same shapes, so any mixture of two would load."""
    return [small_model(scheme, seed) for seed, scheme in enumerate(["rope", "none", "alibi"])]


def test_a_model_survives_a_kill_and_then_another(models, killed, tmp_path):
    models[0].save_pretrained(tmp_path)
    folders = killed(models[1].save_pretrained, tmp_path)
    held = [which(folder, models) for folder in folders]
    assert held == sorted(held)
    assert set(held) == {0, 1}
    for folder, before in zip(folders, held, strict=True):
        again = killed(models[2].save_pretrained, folder)
        assert {which(left, models) for left in again} == {before, 2}
        assert {path.name for path in folder.iterdir()} == {"config.json", "model.safetensors"}
        stored = json.loads((folder / "config.json").read_text())
        assert stored.keys() == {"format_version", "weights_sha256", "config"}


@pytest.mark.parametrize("step", range(3))
@pytest.mark.parametrize("fault", [KeyboardInterrupt, OSError])
def test_a_model_survives_a_failed_rename(models, fault, step, tmp_path, monkeypatch):
    models[0].save_pretrained(tmp_path)
    steps, replace = itertools.count(), os.replace

    def fail_once(*paths):
        if next(steps) == step:
            raise fault
        replace(*paths)

    monkeypatch.setattr(os, "replace", fail_once)
    with pytest.raises(fault):
        models[1].save_pretrained(tmp_path)
    assert which(tmp_path, models) == (step == 2)


def test_a_result_survives_a_kill(models, killed, tmp_path):
    results = [vi.measure(model, noise_images(), metrics=[vi.SSDC()]) for model in models[:2]]
    results[0].save(tmp_path)
    held = set()
    for folder in killed(results[1].save, tmp_path):
        loaded = vi.Result.load(folder)
        [index] = [i for i, result in enumerate(results) if result.table.equals(loaded.table)]
        assert (loaded.similarity(layer=1) == results[index].similarity(layer=1)).all()
        held.add(index)
    assert held == {0, 1}
