import json

import pandas as pd
import pytest

import vitpe_interp as vi
from scripts.check_reference import TOLERANCES, largest_errors

TINY = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"


@pytest.fixture(scope="module")
def model():
    return vi.HookedViT.from_pretrained(TINY)


def test_geometry_and_accuracy_match_the_reference(model, data_dir):
    path = data_dir.parent / "reference" / "pretrained_geometry.json"
    reference = json.loads(path.read_bytes())["models"][TINY]
    errors = largest_errors(model, data_dir / "imagenet-500", reference)
    assert errors.keys() == TOLERANCES.keys()
    assert all(error <= TOLERANCES[key] for key, error in errors.items()), errors


def test_batch_size_does_not_matter_on_a_real_model(model, data_dir):
    images = vi.load_images(data_dir / "imagenet-500", limit=40)
    metrics = [vi.SSDC(), vi.EffectiveRank(), vi.MeanCosine(), vi.Accuracy(), vi.PositionProbe()]
    conditions = {"intact": [], "permuted": vi.PermuteTokens()}
    first, second = (
        vi.measure(model, images, metrics, conditions, batch_size=size).table for size in (1, 13)
    )
    pd.testing.assert_frame_equal(first, second, atol=1e-4, rtol=0)
