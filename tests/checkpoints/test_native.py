import shutil

import pytest
import torch

import vitpe_interp as vi
from tests.checkpoints.oracles import edit_json, save, transformers_model
from tests.helpers import SCHEMES, pixels, small_model
from vitpe_interp.checkpoints import names, native
from vitpe_interp.checkpoints.load import read_checkpoint
from vitpe_interp.config import Preprocessing


@pytest.mark.parametrize("scheme", [*SCHEMES, ("learned", "rope")])
def test_saving_and_loading_gives_the_same_bits(scheme, tmp_path):
    model = small_model(scheme)
    model.save_pretrained(tmp_path)
    loaded = vi.HookedViT.from_pretrained(tmp_path)
    assert loaded.cfg == model.cfg
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert torch.equal(loaded(pixels()), model(pixels()))


def test_names_preprocessing_and_provenance_are_kept(tmp_path):
    model = small_model(
        class_names=["é", "猫", "c", "d", "e"],
        preprocessing=Preprocessing(resize=20, crop=(12, 16), mean=(0.1, 0.2, 0.3)),
        provenance={"seed": 3},
    )
    model.save_pretrained(tmp_path)
    cfg, _ = read_checkpoint(tmp_path)
    assert cfg == model.cfg
    assert cfg.provenance == {"seed": 3, "source": str(tmp_path)}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_stored_as_it_is_and_takes_fp32_images(dtype, tmp_path):
    model = small_model().to(dtype)
    model.save_pretrained(tmp_path)
    assert {tensor.dtype for tensor in read_checkpoint(tmp_path)[1].values()} == {dtype}
    assert vi.HookedViT.from_pretrained(tmp_path).dtype == torch.float32
    assert torch.equal(
        vi.HookedViT.from_pretrained(tmp_path, dtype=dtype)(pixels()), model(pixels())
    )


def test_hooks_and_interventions_are_not_silently_left_out_of_a_save(tmp_path):
    model, hook = small_model(), ("blocks.0.hook_resid_pre", lambda x, hook: 2 * x)
    for scope, named in [
        (model.intervene(vi.AblatePE()), "AblatePE"),
        (model.hooks([hook]), "pre"),
    ]:
        with scope, pytest.raises(ValueError, match=f"cannot keep.*{named}"):
            model.save_pretrained(tmp_path)
    model.add_hook(*hook, is_permanent=True)
    with pytest.raises(ValueError, match=r"cannot keep.*including_permanent"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    model.reset_hooks(including_permanent=True)
    model.save_pretrained(tmp_path)
    assert torch.equal(vi.HookedViT.from_pretrained(tmp_path)(pixels()), model(pixels()))


def test_weights_of_another_model_with_the_same_shapes_are_detected(tmp_path):
    small_model("rope").save_pretrained(tmp_path / "a")
    small_model("none", seed=1).save_pretrained(tmp_path / "b")
    shutil.copy(tmp_path / "b" / "model.safetensors", tmp_path / "a")
    with pytest.raises(ValueError, match=r"model\.safetensors .*checksum"):
        read_checkpoint(tmp_path / "a")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "Upgrade"),
        ({"config": {"n_layer": 3}}, "Did you mean 'n_layers'"),
        ({"config": {}}, "do not fit the config"),
    ],
)
def test_an_edited_config(changes, message, tmp_path):
    small_model().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        vi.HookedViT.from_pretrained(tmp_path)


def test_a_setting_edited_by_hand_counts(tmp_path):
    model = small_model("rope")
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", config=model.cfg.to_dict() | {"rope_base": 7.0})
    assert read_checkpoint(tmp_path)[0].rope_base == 7


def test_weights_replaced_during_loading_are_not_given_the_wrong_config(tmp_path, monkeypatch):
    small_model("rope").save_pretrained(tmp_path)
    read_tensors = native.read_tensors

    def overtaken(path):
        small_model("none", seed=1).save_pretrained(tmp_path)
        return read_tensors(path)

    monkeypatch.setattr(native, "read_tensors", overtaken)
    with pytest.raises(ValueError, match="replaced while"):
        read_checkpoint(tmp_path)


def test_our_own_checkpoint_is_replaced_and_a_failed_save_leaves_it_whole(tmp_path):
    small_model().save_pretrained(tmp_path)
    first = vi.HookedViT.from_pretrained(tmp_path)
    small_model("rope", seed=1).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="JSON"):
        small_model(provenance={"seeds": {1}}).save_pretrained(tmp_path)
    assert read_checkpoint(tmp_path)[0].pos_encoding == "rope"
    assert torch.equal(first(pixels()), small_model()(pixels()))


@pytest.mark.parametrize("removed", [None, "config.json", "model.safetensors"])
def test_another_librarys_checkpoint_is_not_replaced(removed, tmp_path):
    save(transformers_model("ViTModel"), tmp_path)
    if removed:
        (tmp_path / removed).unlink()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(FileExistsError, match="not written by vitpe_interp"):
        small_model().save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_shipped_models_are_found_by_listing_their_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(names, "SHIPPED", tmp_path / "shipped")
    monkeypatch.setattr(names, "Hub", None)
    monkeypatch.chdir(tmp_path)
    for scheme in ("rope", "none"):
        small_model(scheme).half().save_pretrained(names.SHIPPED / f"cifar10-{scheme}")
    (tmp_path / "cifar10-rope").mkdir()  # such as a report's output folder
    cfg, _ = read_checkpoint("cifar10-rope")
    assert (cfg.pos_encoding, cfg.provenance) == ("rope", {"source": "cifar10-rope"})
    with pytest.raises(OSError, match=r"mean 'cifar10-rope'.*cifar10-none, cifar10-rope"):
        read_checkpoint("cifar10-rop")
    small_model("alibi").save_pretrained("cifar10-rope")
    assert read_checkpoint("cifar10-rope")[0].pos_encoding == "alibi"
