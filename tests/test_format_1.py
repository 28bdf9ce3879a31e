"""What the first release stored still opens, whole. The files in format_1/ are never rewritten."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import vitpe_interp as vi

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
