import numpy as np
import pytest

from vitpe_interp import NotApplicableError, load_images
from vitpe_interp.data.labels import match_classes


def labelled(labels, classes=None):
    return load_images(np.zeros((len(labels), 5, 5, 3), np.uint8), labels=labels, classes=classes)


def named(*classes):
    return labelled(range(len(classes)), classes)


@pytest.fixture(scope="module")
def imagenet():
    from timm.data import ImageNetInfo

    return ImageNetInfo().label_descriptions(detailed=False)


def test_wordnet_ids_and_names_find_their_logits(imagenet):
    images = named("n02102040", "n01440764_tench", "Great_White_Shark", "tinca tinca", "n03126707")
    assert match_classes(images, imagenet, 1000).tolist() == [217, 0, 2, 0, 517]


def test_other_wordings_of_imagenet_are_recognised(imagenet):
    from torchvision.models import ResNet18_Weights

    short = ResNet18_Weights.DEFAULT.meta["categories"]
    assert match_classes(named("n02102040"), short, 1000).tolist() == [217]
    renamed = [*imagenet[:517], "crane2", *imagenet[518:]]
    assert match_classes(named(*renamed), imagenet, 1000).tolist() == list(range(1000))


def test_wordnet_ids_need_a_model_whose_classes_are_imagenets(imagenet):
    swapped = [imagenet[1], imagenet[0], *imagenet[2:]]
    for names in ([f"LABEL_{i}" for i in range(1000)], imagenet[::-1], swapped):
        with pytest.raises(NotApplicableError, match=r"no match.*n01440764"):
            match_classes(named("n01440764"), names, 1000)
    assert match_classes(named("n01440764"), ["n02102040", "n01440764"], 2).tolist() == [1]


@pytest.mark.parametrize("name", ["crane", "maillot"])
def test_an_ambiguous_name_is_refused(imagenet, name):
    with pytest.raises(NotApplicableError, match=f"1 ambiguous \\('{name}'\\)"):
        match_classes(named("tench", name), imagenet, 1000)


def test_identical_lists_and_bare_numbers_map_to_themselves():
    assert match_classes(named("crane", "crane"), ["crane", "crane"], 2).tolist() == [0, 1]
    assert match_classes(labelled([2, 0]), None, 3)[[2, 0]].tolist() == [2, 0]


def test_a_class_without_images_needs_no_match():
    assert match_classes(named("dog", "ufo")[:1], ["cat", "dog"], 2).tolist() == [1, -1]


@pytest.mark.parametrize(
    ("labels", "classes", "class_names", "n_classes", "reason"),
    [
        ([0], None, None, 0, "no classification head"),
        ([-1], None, None, 2, "have no labels"),
        ([0, -1], None, None, 2, "1 of the 2 images have no label"),
        ([0, 2], None, None, 2, "go up to 2"),
        ([0, 1], ["cat", "dog"], None, 2, "the model's have none"),
        ([0, 1], ["0", "1"], ["cat", "dog"], 2, 'labels="index"'),
        ([0, 1], ["0", "1"], None, 2, 'labels="index"'),
        ([1, 2], None, ["1", "10", "2"], 3, "calls logit 0 '1'"),
        ([0, 1], ["cat", "fox"], ["cat", "dog"], 2, r"1 with no match \('fox'\)"),
    ],
)
def test_refusals_give_the_reason(labels, classes, class_names, n_classes, reason):
    with pytest.raises(NotApplicableError, match=reason):
        match_classes(labelled(labels, classes), class_names, n_classes)


def test_every_second_imagenet_class_against_a_real_checkpoint(data_dir):
    from transformers import AutoConfig

    names = AutoConfig.from_pretrained("google/vit-base-patch16-224").id2label
    images = load_images(data_dir / "imagenet-500")
    logits = match_classes(images, [names[i] for i in range(1000)], 1000)
    assert logits[images.labels].tolist() == list(range(0, 1000, 2))
