"""A data set's numbers keep their names through wrappers, or else are not taken for logits."""

import pickle

import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset, random_split
from torchvision.datasets import ImageFolder
from torchvision.transforms import Resize

from vitpe_interp import NotApplicableError, load_images
from vitpe_interp.data.labels import match_classes

MODEL = ["ship", "fox", "dog", "cat"]


def logits(source, **options):
    images = load_images(source, **options)
    return match_classes(images, MODEL, 4)[images.labels].tolist()


@pytest.fixture
def folder(tmp_path, write_image):
    """An ImageFolder of some classes. Each image's grey level is its logit."""

    def make(*names, kind=ImageFolder, **options):
        root = "-".join(names)
        for name in names:
            for copy in range(6):
                write_image(f"{root}/{name}/{copy}.png", MODEL.index(name))
        return kind(tmp_path / root, **options)

    return make


class Wrapper:
    def __init__(self, inner, rows=None, relabel=int):
        self.inner, self.rows, self.relabel = inner, rows or range(len(inner)), relabel

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        image, label = self.inner[self.rows[row]]
        return image, self.relabel(label)


class MirroredSubset(Subset):
    def __getitem__(self, row):
        image, label = super().__getitem__(row)
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), label

    def __getitems__(self, rows):
        return [self[row] for row in rows]


class Flat(Dataset):
    """Images whose grey level is their logit, with labels and attributes of the test's choice."""

    def __init__(self, pairs, **attributes):
        self.pairs = pairs
        vars(self).update(attributes)

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, row):
        level, label = self.pairs[row]
        return Image.new("L", (5, 5), level), label


@pytest.mark.parametrize(
    "wrap",
    [
        lambda a, b: ConcatDataset([a, a]),
        lambda a, b: a + b,
        lambda a, b: Subset(a + Subset(b, [-1, 0, 7]), torch.tensor([14, 0, 12, 6])),
        lambda a, b: Wrapper(a),
        lambda a, b: b + Wrapper(Wrapper(random_split(b + a, [0.7, 0.3])[0])),
        lambda a, b: MirroredSubset(a + b, [20, 3, 11]),
    ],
)
@pytest.mark.parametrize("options", [{}, {"target_transform": torch.tensor}])
def test_names_survive_wrapping(folder, levels, wrap, options):
    dataset = wrap(folder("cat", "dog", **options), folder("dog", "fox", "ship"))
    assert logits(dataset) == levels(pickle.loads(pickle.dumps(load_images(dataset))))


def test_a_transformed_image_folder_keeps_its_names(folder, levels):
    dataset = Wrapper(folder("dog", "ship", transform=Resize(4), target_transform=torch.tensor))
    assert logits(dataset) == levels(load_images(dataset))


def test_numbers_that_the_user_chose_are_logits(folder, levels):
    chosen = folder("cat", "dog", target_transform=[3, 2].__getitem__)
    tensors = TensorDataset(torch.arange(4).byte().view(4, 1, 1).expand(4, 5, 5), torch.arange(4))
    for dataset in (chosen, Wrapper(chosen), tensors + tensors):
        assert logits(dataset) == levels(load_images(dataset))


def test_numbers_of_unknown_meaning_are_not_logits(folder, levels):
    pets = folder("cat", "dog")
    filtered, renumbered = Wrapper(pets, rows=[7, 0]), Wrapper(pets, relabel=lambda y: 3 - y)
    per_item = Flat([(3, 0), (3, 0), (2, 1)], label_names=["cat", "cat", "dog"])
    stale = folder("cat", "ship")
    stale.class_to_idx = {"ship": 0, "cat": 1}
    for dataset in (filtered, renumbered, per_item, stale, pets + Flat([(0, 0)])):
        with pytest.raises(NotApplicableError, match="labels="):
            logits(dataset)
    assert logits(filtered, classes=pets.classes) == [2, 3]
    assert logits(renumbered, labels="index") == levels(load_images(renumbered))


@pytest.mark.parametrize(
    "attributes",
    [
        {"class_to_idx": {"cat": 5, "dog": 0}, "classes": ["cat", "dog"]},
        {"label2id": {"cat": 5, "dog": 0}, "labels": ["cat", "dog"]},
        {"idx_to_class": {5: "cat", 0: "dog"}},
        {"classes": {"cat": 5, "dog": 0}},
        {"class_names": pd.Series(["dog", *"abcd", "cat"]).unique()},
    ],
)
def test_a_data_sets_own_mapping_names_its_numbers(attributes):
    assert logits(Flat([(3, 5), (2, 0)], **attributes)) == [3, 2]


def test_an_image_folder_with_its_own_order_or_fewer_samples(folder, levels):
    class Backwards(ImageFolder):
        def find_classes(self, directory):
            return ["cat", "dog"], {"cat": 1, "dog": 0}

    trimmed = folder("cat", "dog", "ship")
    trimmed.samples = trimmed.samples[:3:-1]
    for dataset in (folder("cat", "dog", kind=Backwards), trimmed):
        assert logits(dataset) == levels(load_images(dataset))


def test_one_item_that_departs_from_the_targets_is_caught():
    pairs = [(0, int(row == 50)) for row in range(100)]
    with pytest.raises(ValueError, match="row 50 has the label 1, but 0"):
        list(load_images(Flat(pairs, targets=[0] * 100)))
