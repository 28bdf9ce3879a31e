import numpy as np
import pandas as pd
import pytest
import torch

import vitpe_interp as vi
from tests.features.planted_units import GRID, SIZE, with_artifacts
from tests.helpers import ENCODERS, noise_images, small_model

IMAGES = noise_images(24, SIZE)


def with_white_patches(n=24):
    pixels, rng = np.stack(list(IMAGES[:n])), np.random.default_rng(0)
    for image in pixels:
        row, column = 4 * rng.integers(GRID)
        image[row : row + 4, column : column + 4] = 255
    return vi.load_images(pixels)


def ablated(artifacts):
    rows = artifacts.units[artifacts.units.ablated]
    return set(zip(rows.layer, rows.unit, strict=True))


def value(artifacts, metric, condition="ablated"):
    table = artifacts.cost.table
    return table[(table.metric == metric) & (table.condition == condition)].value.tolist()


def test_artifacts_that_keep_to_their_slots():
    model = with_artifacts(n_registers=2)
    artifacts = vi.find_artifacts(model, IMAGES)
    assert (artifacts.found, artifacts.first_layer, artifacts.follows) == (True, 1, "slot")
    assert artifacts.table.per_image.tolist() == [0, 2, 2]
    assert np.argwhere(artifacts.map == 1).tolist() == [[0, 0], [4, 7]]
    assert ablated(artifacts) == {(1, 7)}
    assert artifacts.units.share[0] == pytest.approx(1, abs=0.05)
    assert value(artifacts, "artifacts", "intact") == [0, 2, 2]
    assert value(artifacts, "artifacts") == [0, 0, 0]
    assert artifacts.cost.about["n_images"] == 12
    assert "zeroing neuron 7 of layer 1" in " ".join(repr(artifacts).split())
    np.testing.assert_array_equal(artifacts.plot().axes[2].images[0].get_array(), artifacts.map)


def test_the_cost_is_that_of_the_ablation_on_other_images():
    model, image = with_artifacts(), np.asarray(IMAGES[0])
    x = model.preprocess(IMAGES[:1])
    before, after = model(x), model(x, interventions=vi.Ablate("post", layers=1, units=7))
    copies = vi.load_images(np.stack([image] * 10), labels=[int(before.argmax())] * 10)
    artifacts = vi.find_artifacts(model, copies)
    cosine = torch.cosine_similarity(before, after).item()
    assert value(artifacts, "output_cosine") == pytest.approx([cosine], abs=1e-5)
    assert value(artifacts, "accuracy", "intact") == [1]
    same = float(before.argmax() == after.argmax())
    assert value(artifacts, "accuracy") == value(artifacts, "top1_agreement") == [same]


@pytest.mark.parametrize("interventions", [None, vi.PermuteTokens()])
def test_artifacts_that_keep_to_their_content(interventions):
    model = with_artifacts("content", n_classes=0)
    artifacts = vi.find_artifacts(model, with_white_patches(), interventions=interventions)
    peak = artifacts.table.iloc[artifacts.layer]
    assert artifacts.follows == "content"
    assert peak.same_content > 0.9
    assert peak.chance == pytest.approx(1 / 80, rel=0.3)
    assert ablated(artifacts) == {(1, 7)}
    assert "cosine" in repr(artifacts)


@pytest.mark.parametrize(
    ("per_permuted_image", "same_slot", "same_content", "verdict"),
    [
        (2, 0.06, 0.3, "content"),
        (2, 0.9, 0.7, "both"),
        (2, 0.1, 0.1, "neither"),
        (0.1, 1, 0, None),  # the shuffle removes nearly all
    ],
)
def test_what_they_are_said_to_follow(per_permuted_image, same_slot, same_content, verdict):
    shares = {"same_slot": same_slot, "same_content": same_content, "chance": 0.05}
    table = pd.DataFrame(
        [{"layer": 0, "per_image": 2, "per_permuted_image": per_permuted_image} | shares]
    )
    assert vi.Artifacts(table, np.ones((1, 2, 2)), 3, 500, 0, 0, pd.DataFrame()).follows == verdict


def test_every_neuron_that_can_write_them_alone_is_ablated():
    with torch.inference_mode():
        artifacts = vi.find_artifacts(with_artifacts(units=(7, 8, 30)), IMAGES, batch_size=3)
    assert ablated(artifacts) == {(1, 7), (1, 8), (1, 30)}


def test_a_neuron_that_only_amplifies_another_is_spared():
    model = with_artifacts()
    block = model.blocks[2]
    with torch.no_grad():
        model.blocks[1].mlp.down.weight[5, 7] = 1
        block.ln2.weight[5], block.ln2.bias[5] = 1, 0
        block.mlp.up.weight[9], block.mlp.up.bias[9] = 10 * torch.eye(32)[5], -40
        block.mlp.down.weight[:, 9] = 50 * torch.eye(32)[5]
    artifacts = vi.find_artifacts(model, IMAGES, ratio=6)
    assert artifacts.units[["layer", "unit"]].iloc[0].tolist() == [2, 9]
    assert len(ablated(artifacts)) == 1
    assert value(artifacts, "artifacts") == [0, 0, 0]


def test_artifacts_that_no_neuron_writes():
    model = small_model(image_size=SIZE)
    with torch.no_grad():
        next(model.position.parameters()).view(-1, 32)[-1] = 300 * torch.eye(32)[0]
    artifacts = vi.find_artifacts(model, IMAGES)
    assert (artifacts.first_layer, artifacts.ablation, artifacts.cost) == (0, None, None)
    assert "found no 256 neurons or fewer" in repr(artifacts)


@pytest.mark.parametrize("encoder", ENCODERS)
def test_a_model_that_has_none_says_so(encoder):
    artifacts = vi.find_artifacts(small_model(**ENCODERS[encoder]), IMAGES[:10], size=(16, 24))
    assert (artifacts.found, artifacts.ablation, artifacts.follows) == (False, None, None)
    assert artifacts.units.empty
    assert artifacts.map.shape == (4, 6)
    assert repr(artifacts).startswith("No artifacts")


def test_a_huge_register_is_no_artifact():
    model = small_model(n_registers=1)
    with torch.no_grad():
        model.prefix_tokens[1] *= 1000
    artifacts = vi.find_artifacts(model, IMAGES[:10])
    assert not artifacts.found
    assert "a register does reach" in " ".join(repr(artifacts).split())
    assert artifacts.plot().axes[2].get_title() == "None found"


def test_vit_tinys_corners_go_with_no_setting():
    model = vi.HookedViT.from_pretrained("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    sample = vi.load_images()
    artifacts = vi.find_artifacts(model, sample[:10], progress=False)
    assert np.argwhere(artifacts.map > 0.5).tolist() == [[0, 0], [0, 13], [13, 0], [13, 13]]
    assert (artifacts.follows, ablated(artifacts)) == ("slot", {(7, 417)})
    assert artifacts.cost.about["n_images"] == 6  # the crops of two photos chose the neuron
    stream = model(model.preprocess(sample[-2:]), interventions=artifacts.ablation, stop_at_layer=9)
    norms = stream[:, 1:].norm(dim=-1)
    assert (norms < 3 * norms.median(1, keepdim=True).values).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": IMAGES[:9]}, "10 images or more"),
        ({"images": vi.load_images()[::5]}, "There are 26, from 1"),
        ({"ratio": 0.5}, "above 1"),
        ({"batch_size": 0}, "batch_size"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        vi.find_artifacts(**{"model": small_model(), "images": IMAGES} | options)
