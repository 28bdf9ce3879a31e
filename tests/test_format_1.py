"""What the first release stored still opens, whole. The files in format_1/ are never rewritten."""

import inspect
import shutil
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path

import pandas as pd
import pytest
import torch

import vitpe_interp as vi
from vitpe_interp.fingerprint import fingerprint
from vitpe_interp.studies.jobs import Job

STORED = Path(__file__).parent / "format_1"


def test_a_model():
    model = vi.HookedViT.from_pretrained(STORED / "model")
    logits = model(torch.linspace(-2, 2, 3 * 12 * 16).view(1, 3, 12, 16).sin())
    expected = [-0.707899, 1.029589, -0.461035, 1.276052, 0.731818]
    assert logits[0].tolist() == pytest.approx(expected, abs=1e-4)
    assert model.cfg.class_names == tuple("abcdé")
    assert model.cfg.transform == vi.Preprocessing(resize=(12, 16), interpolation="bilinear")


def test_a_result():
    result = vi.Result.load(STORED / "result")
    exported = pd.read_csv(STORED / "result" / "table.csv").astype(result.table.dtypes)
    pd.testing.assert_frame_equal(result.table, exported)
    assert len(result.arrays) == 20
    assert result.similarity("permuted", 1).sum() == pytest.approx(45.43439)
    assert result.probe("intact", 1).directions.shape == (2, 16)


def test_a_study(tmp_path):
    study = vi.StudyResult.load(STORED / "studies" / "tiny")
    assert study.table.value[0] == 0.25
    assert study.claims.verdict.tolist() == ["held"]
    assert study.model("rope").cfg.schemes == ("rope",)
    assert study.measurement("main", "rope").similarity().shape == (16, 16)

    shutil.copytree(STORED / "studies", tmp_path, dirs_exist_ok=True)
    again = vi.run_study(STORED / "tiny.toml", tmp_path, progress=False)
    assert len(list((tmp_path / "runs").iterdir())) == 1, "the stored run was trained again"
    pd.testing.assert_frame_equal(again.table, study.table)


def test_a_stored_run_outlives_a_release_that_adds_settings(tmp_path):
    def extended(value, given):
        @dataclass(frozen=True, kw_only=True)
        class Later(type(value)):
            new: int = field(default=0, metadata={"added_later": True})

        return Later(**vars(value), new=given)

    shutil.copytree(STORED / "studies", tmp_path, dirs_exist_ok=True)
    study = vi.load_study(STORED / "tiny.toml")
    run, images = study.runs["rope"], study.data.train()
    for in_cfg, in_recipe in [(0, 0), (1, 0), (0, 1)]:
        later = replace(run, cfg=extended(run.cfg, in_cfg), recipe=extended(run.recipe, in_recipe))
        assert Job(later, 0, images, tmp_path).is_trained == (in_cfg == in_recipe == 0)


# A hash of the fields that each class had when it was first released. Only ever add classes.
FIRST_FIELDS = {
    "Ablate": "eaf407",
    "AblatePE": "d58617",
    "Accuracy": "364e5b",
    "AttentionAtOffset": "aa7469",
    "AttentionByOffset": "55f9b2",
    "FeatureChange": "485b1c",
    "AttentionDistance": "55f9b2",
    "AttentionEntropy": "55f9b2",
    "AttentionSinks": "2b9608",
    "CKA": "c7cbb7",
    "Debias": "0195e4",
    "EffectiveRank": "485b1c",
    "EntropyRank": "485b1c",
    "ErasePosition": "56ba3b",
    "FittedProbe": "ab84dc",
    "GaussianBlur": "ce8f65",
    "GaussianNoise": "89cfee",
    "HookedViTConfig": "06f0c3",
    "JPEG": "121741",
    "Loss": "364e5b",
    "MeanCosine": "485b1c",
    "MovePositions": "d6965f",
    "NeighbourhoodPreservation": "274cc6",
    "Patch": "b89d75",
    "PatchPath": "b9720f",
    "PatchPositionalComponent": "60413d",
    "PermuteTokens": "12ff11",
    "PositionProbe": "9d6242",
    "PositionalComponents": "485b1c",
    "PositionalScore": "55f9b2",
    "Preprocessing": "d13c1f",
    "QKShares": "a8377c",
    "Recipe": "94e87c",
    "Region": "d02a3b",
    "Resize": "bc218b",
    "SAE": "361861",
    "SSDC": "485b1c",
    "ScalePE": "5b95ba",
    "Splice": "ad42d1",
    "Stylize": "e51c68",
}


def test_new_fields_leave_the_hashes_of_stored_work_alone():
    hashed = (
        vi.Metric,
        vi.Intervention,
        vi.Region,
        vi.HookedViTConfig,
        vi.Preprocessing,
        vi.Recipe,
    )
    public = (getattr(vi, name) for name in vi.__all__)
    classes = [cls for cls in public if inspect.isclass(cls) and issubclass(cls, hashed)]
    found = {
        cls.__name__: fingerprint(
            [spec.name for spec in fields(cls) if not spec.metadata.get("added_later")]
        )[:6]
        for cls in classes
        if is_dataclass(cls) and not inspect.isabstract(cls)
    }
    assert found == FIRST_FIELDS, 'A new field needs a default and metadata={"added_later": True}.'
