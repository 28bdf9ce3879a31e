import copy
import json
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

import vitpe_interp as vi
from tests.helpers import ENCODERS, noise_images, pixels, small_model

MODEL, IMAGES, X = small_model(n_layers=2), noise_images(50), pixels()
FITS = {
    "mean": lambda: vi.Ablate.fit(MODEL, IMAGES, "z", layers={0, 1}, heads=np.array([1])),
    "mean in a region": lambda: vi.Ablate.fit(
        MODEL, IMAGES, ("post", 0), region=vi.Region(slice(1, None), -1), units=torch.arange(9)
    ),
    "mean in a mask": lambda: vi.Ablate.fit(MODEL, IMAGES, "pattern", region=torch.eye(3, 4) > 0),
    "erasure": lambda: vi.ErasePosition.fit(MODEL, IMAGES, target="row"),
    "component": lambda: vi.PatchPositionalComponent.fit(
        MODEL, IMAGES, layers=range(2), scale=np.float32(0.5), source=vi.ScalePE(2)
    ),
    "fix": lambda: vi.Debias.fit(MODEL, IMAGES),
    "black": lambda: vi.Debias.fit(MODEL, method="black", rank=4),
}
FITS |= {
    f"control of the {name}": lambda name=name: fitted(name).control(3)
    for name in ("erasure", "component", "fix")
}
each_kind = pytest.mark.parametrize("kind", FITS)


@cache
def fitted(kind):
    return FITS[kind]()


def features(edit, model=MODEL):
    return model.patch_features(X, interventions=edit).float()


@each_kind
def test_a_loaded_edit_does_what_the_saved_one_did(kind, tmp_path):
    edit = fitted(kind)
    edit.save(tmp_path / "first")
    vi.Intervention.load(tmp_path / "first").save(tmp_path / "second")
    loaded = type(edit).load(tmp_path / "second")
    assert json.loads((tmp_path / "first/edit.json").read_text())["format_version"] == 1
    assert {file.suffix for file in (tmp_path / "first").iterdir()} == {".json", ".safetensors"}
    shutil.rmtree(tmp_path / "second")
    assert type(loaded) is type(edit)
    assert torch.equal(features(loaded), features(edit))
    assert not torch.allclose(features(loaded), features([]))
    assert getattr(loaded, "control_seed", None) == getattr(edit, "control_seed", None)
    for each in (edit, loaded):
        with pytest.raises(ValueError, match=r"another model: its weight \S+ differs"):
            features(each, small_model(n_layers=2, seed=1))


@pytest.mark.parametrize("kind", ["mean", "component"])
def test_a_loaded_edit_of_each_cell_still_refuses_another_grid(kind, tmp_path):
    fitted(kind).save(tmp_path)
    with pytest.raises(ValueError, match=r"grid \(3, 4\), and this run has \(4, 3\)"):
        MODEL(pixels(size=(16, 12)), interventions=vi.Intervention.load(tmp_path))


def test_the_same_weights_are_taken_in_any_form(tmp_path):
    fix = fitted("fix")
    MODEL.save_pretrained(tmp_path)
    with torch.inference_mode():
        inferring = vi.HookedViT.from_pretrained(tmp_path)
    forms = [
        vi.HookedViT.from_pretrained(tmp_path, preprocessing=vi.Preprocessing(resize=(24, 24))),
        *(copy.deepcopy(MODEL).to(dtype) for dtype in (torch.half, torch.bfloat16, torch.double)),
        MODEL.accelerated(),
        vi.with_new_head(MODEL, ["cat", "dog"]),
        inferring,
    ]
    for model in forms:
        with torch.inference_mode():
            assert (features(fix, model) - features(fix)).abs().mean() < 0.05


def test_a_model_with_other_settings_or_slightly_other_weights_is_refused():
    blind = small_model("none")
    fix = vi.Debias.fit(blind, IMAGES, rank=1)
    with pytest.raises(ValueError, match=r"its pos_encoding is \['rope'\], not \[\]"):
        features(fix, small_model("rope"))
    with pytest.raises(ValueError, match="its window is 2, not the default"):
        features(fix, vi.HookedViT(replace(blind.cfg, window=2), blind.state_dict()))
    features(fix, blind)
    with torch.no_grad():
        blind.blocks[1].mlp.up.weight.add_(0.005)  # 2.5% of its deviation
    with pytest.raises(ValueError, match=r"its weight blocks\.1\.mlp\.up\.weight differs"):
        features(fix, blind)
    features(fix.for_any_model(), blind)


@pytest.mark.parametrize("weight", ["W_Q", "W_O"])
def test_a_change_to_one_head_is_noticed(weight):
    model = copy.deepcopy(MODEL)
    with torch.no_grad():
        getattr(model.blocks[0].attn, weight)[0].mul_(1.1)
    with pytest.raises(ValueError, match=r"its weight blocks\.0\.attn"):
        features(fitted("fix"), model)


def test_the_pooling_counts_only_for_an_edit_inside_it():
    model = small_model(**ENCODERS["siglip"])
    outside, inside = (vi.Ablate.fit(model, IMAGES, at) for at in ("embed", "pool.hook_weights"))
    with torch.no_grad():
        model.pool.query.neg_()
    model(X, interventions=outside)
    with pytest.raises(ValueError, match=r"pool\.query differs"):
        model(X, interventions=inside)


def test_a_model_trains_under_an_edit_that_was_fitted_to_it():
    model, options = copy.deepcopy(MODEL), {"epochs": 1, "batch_size": 25, "progress": False}
    vi.train(model, IMAGES, interventions=fitted("erasure"), **options)
    with pytest.raises(ValueError, match="another model"):
        vi.train(
            small_model(n_layers=2, seed=1), IMAGES, interventions=fitted("erasure"), **options
        )


def test_a_later_save_leaves_nothing_of_the_earlier_and_spares_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    fitted("fix").save(tmp_path)
    fitted("erasure").save(tmp_path)
    names = sorted(file.name.split("-")[0] for file in tmp_path.iterdir())
    assert names == ["edit.json", "notes.txt", "tensors"]
    (tmp_path / "affine.safetensors").write_text("mine")
    fitted("erasure").save(tmp_path)
    with pytest.raises(FileExistsError, match=r"affine\.safetensors is in the way"):
        fitted("fix").save(tmp_path)
    assert (tmp_path / "affine.safetensors").read_text() == "mine"
    assert isinstance(vi.Intervention.load(tmp_path), vi.ErasePosition)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "Upgrade vitpe_interp"),
        ({"kind": "HookedViT"}, "does not hold a whole edit"),
        ({"kind": "Ablate"}, "does not hold a whole edit"),
        ({"settings": {}}, "does not hold a whole edit"),
    ],
)
def test_a_damaged_record_is_refused(changes, message, tmp_path):
    fitted("fix").save(tmp_path)
    record = tmp_path / "edit.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        vi.Intervention.load(tmp_path)


def test_other_mistakes_name_their_cause(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no \S+edit\.json"):
        vi.Intervention.load(tmp_path)
    with pytest.raises(ValueError, match="nothing to save"):
        vi.Ablate("z").save(tmp_path)
    fitted("fix").save(tmp_path)
    with pytest.raises(ValueError, match="which is no ErasePosition"):
        vi.ErasePosition.load(tmp_path)
    (tensors,) = tmp_path.glob("tensors-*")
    tensors.write_bytes(tensors.read_bytes()[:-4])
    with pytest.raises(ValueError, match="truncated"):
        vi.Intervention.load(tmp_path)
