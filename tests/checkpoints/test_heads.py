"""Outputs that are not logits for a softmax are never scored as if they were."""

import pytest
import torch
import transformers

import vitpe_interp as vi
from tests.checkpoints.oracles import (
    NATIVE,
    TOLERANCE,
    randomised,
    save,
    timm_model,
    transformers_model,
    worst_error,
)
from tests.helpers import pixels

PIXELS = torch.randint(256, (30, 3, *NATIVE), generator=torch.Generator().manual_seed(0)).byte()
LABELS = torch.arange(30) % 3


def score(model, metric, labels=LABELS):
    return vi.measure(model, vi.load_images(PIXELS, labels=labels.tolist()), metric).table.value[0]


def loaded_every_way(module, folder):
    live = vi.HookedViT.from_model(module, preprocessing=vi.Preprocessing(resize=NATIVE))
    live.save_pretrained(folder / "ours")
    transformers.ViTImageProcessor(size=16).save_pretrained(save(module, folder / "theirs"))
    return [live, *(vi.HookedViT.from_pretrained(folder / name) for name in ("ours", "theirs"))]


def classifier(problem_type, num_labels=3):
    options = {"problem_type": problem_type, "num_labels": num_labels}
    return transformers_model("ViTForImageClassification", **options)


@pytest.mark.parametrize("problem_type", [None, "single_label_classification"])
def test_a_softmax_head_has_the_loss_of_transformers(problem_type, tmp_path):
    module = classifier(problem_type)
    for model in loaded_every_way(module, tmp_path):
        expected = module(PIXELS / 127.5 - 1, labels=LABELS).loss.item()
        assert score(model, vi.Loss()) == pytest.approx(expected, abs=1e-5)


def test_a_multi_label_head_has_a_top_class_and_no_cross_entropy(tmp_path):
    module = classifier("multi_label_classification")
    top = module(PIXELS / 127.5 - 1).logits.sigmoid().argmax(-1)
    for model in loaded_every_way(module, tmp_path):
        assert score(model, vi.Accuracy(), top) == 1
        with pytest.raises(vi.NotApplicableError, match="multi-label"):
            score(model, vi.Loss())


@pytest.mark.parametrize(("problem_type", "num_labels"), [("regression", 3), (None, 1)])
@pytest.mark.parametrize("metric", [vi.Accuracy(), vi.Loss()])
def test_a_head_that_does_not_choose_a_class(problem_type, num_labels, metric, tmp_path):
    for model in loaded_every_way(classifier(problem_type, num_labels), tmp_path):
        with pytest.raises(vi.NotApplicableError, match="regression or has one output"):
            score(model, metric, LABELS % num_labels)


def test_a_timm_model_that_transformers_fine_tuned(tmp_path):
    sizes = timm_model("vit_tiny_patch16_224").built_with
    config = transformers.TimmWrapperConfig(
        architecture="vit_tiny_patch16_224",
        model_args=sizes,
        num_labels=3,
        problem_type="regression",
    )
    module = randomised(transformers.TimmWrapperForImageClassification(config))
    model = vi.HookedViT.from_pretrained(save(module, tmp_path / "tuned"))
    assert worst_error(model, module.timm_model, pixels(2, NATIVE)) < TOLERANCE
    with pytest.raises(vi.NotApplicableError, match="regression"):
        score(model, vi.Loss())


def test_the_head_of_a_clip_tower_in_timm_is_a_projection(tmp_path):
    module = timm_model("vit_base_patch32_clip_224.openai", num_classes=512)
    stored = vi.HookedViT.from_pretrained(save(module, tmp_path))
    for model in (stored, vi.HookedViT.from_model(module)):
        assert worst_error(model, module, pixels(2, NATIVE)) < TOLERANCE
        with pytest.raises(vi.NotApplicableError, match="no classification head"):
            score(model, vi.Accuracy())
