import numpy as np
import pytest

import vitpe_interp as vi
from tests.helpers import SCHEMES
from vitpe_interp.studies import data as study_data

CIFAR = ["geometry", "anchoring", "encodings", "nopos", "manifold"]


def test_quick_shows_that_shapes_needs_position(out):
    result = vi.run_study(vi.load_study("quick", seeds=1), out, progress=False)
    accuracy = result.table.query("metric == 'accuracy' and condition == 'intact'")
    by_run = dict(zip(accuracy["run"], accuracy["value"], strict=True))
    assert by_run.pop("none") == 0.25
    assert min(by_run.values()) >= 0.95
    assert set(result.claims["verdict"]) == {"held"}


@pytest.mark.parametrize("name", CIFAR)
def test_every_claim_of_a_preset_gets_a_verdict(name, out, tmp_path, write_images):
    small = {"model": {"image_size": 16, "d_model": 16, "d_mlp": 16, "n_layers": 5}}
    data = write_images(tmp_path / "images")
    runs = ["none", "causal"] if name == "nopos" else None  # its probes are slow to fit
    study = vi.load_study(name, data=data, runs=runs, seeds=1, epochs=1, limit=6, settings=small)
    claims = vi.run_study(study, out, progress=False).claims
    assert set(claims["claim"]) == {claim.text for claim in study.claims}
    assert "not run" not in set(claims["verdict"])
    assert claims["published"].str.len().all()
    untested = claims[claims["verdict"] == "not tested"]
    assert untested["claim"].nunique() == {"encodings": 6, "geometry": 2}.get(name, 0)
    assert untested["value"].isna().all()
    assert all("about cifar10, and the study's data has other" in r for r in untested["rule"])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, None),
        ({"last": "lorry"}, "the study's data has other class names"),
        ({"n_train": 90_000}, "the study's data has 90,000 training and 10,000 test images"),
        ({"side": 64}, "the study's images are 64×64 pixels"),
    ],
)
def test_a_copy_of_cifar10_is_told_from_other_data(monkeypatch, change, reason):
    copy = {"last": "airplane", "n_train": 50_000, "side": 32} | change
    names = ["Truck", "ship", "horse", "frog", "dog", "deer", "cat", "bird", "automobile"]
    pixels = np.zeros((10, copy["side"], copy["side"], 3), np.uint8)
    ten = vi.load_images(pixels, labels=[*names, copy["last"]])

    def load(source, split, limit, **_):
        return ten[np.arange(limit or (copy["n_train"] if split == "train" else 10_000)) % 10]

    monkeypatch.setattr(study_data, "load_images", load)
    data = study_data.Data(source="copy", train_limit=50, test_limit=20)
    assert data.difference_from("cifar10") == reason
    assert data.difference_from("shapes") == "the study has other data"


def test_presets_share_their_trainings():
    seen = {}
    for study in map(vi.load_study, CIFAR):
        assert study.data.source == "cifar10"
        for name, run in study.runs.items():
            assert seen.setdefault(name, run) == run
    assert (seen["learned"].cfg, seen["learned"].recipe) == (vi.HookedViTConfig(), vi.Recipe())
    assert set(vi.load_study("encodings").runs) == set(SCHEMES)


def test_anchoring_takes_the_papers_size_from_large_images(tmp_path, write_images):
    small = vi.load_study("anchoring", data=write_images(tmp_path / "small", side=32))
    assert small.runs == vi.load_study("anchoring").runs
    folder = write_images(tmp_path / "large", ["train", "val"], side=160)
    large = vi.load_study("anchoring", data=folder, seeds=2)
    rope = large.runs["rope"]
    assert (rope.cfg.grid, rope.cfg.d_model, rope.recipe.epochs) == ((14, 14), 384, 60)
    assert (large.seeds, len(large.data.test())) == ((0, 1), 16)
    assert large.measurements["shifts"].conditions["blur"] == (vi.GaussianBlur(2.5),)
