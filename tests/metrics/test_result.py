"""Stored results come back whole, or not at all, and a failed write costs nothing."""

import csv
import errno
import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import vitpe_interp as vi
from tests.helpers import noise_images, small_model
from vitpe_interp import storage

NAMES = ["=1+1", "NA", "007", 'déjà, "vu"\n', "-x"]


@pytest.fixture(scope="module")
def result():
    conditions = {name: vi.ScalePE(index) for index, name in enumerate(NAMES)}
    metrics = [vi.SSDC(), vi.SSDC(site="mlp_out", layers=1), vi.Accuracy()]
    return vi.measure(small_model(), noise_images(), metrics, conditions)


@pytest.fixture(scope="module")
def other():
    return vi.measure(small_model(seed=1), noise_images())


def assert_same(loaded, result):
    pd.testing.assert_frame_equal(loaded.table, result.table, check_exact=True)
    assert loaded.about == result.about
    assert list(loaded.arrays) == list(result.arrays)
    assert all(np.array_equal(loaded.arrays[key], array) for key, array in result.arrays.items())


def test_a_result_comes_back_exactly_and_replaces_the_earlier_one(result, other, tmp_path):
    other.save(tmp_path)
    result.save(tmp_path)
    assert_same(vi.Result.load(tmp_path), result)
    assert len(list(tmp_path.glob("*.safetensors"))) == 1


def test_the_table_has_the_documented_columns(result):
    columns = "condition metric variant site layer head value low high chance control n_images"
    assert list(result.table) == columns.split()
    accuracy = result.table[result.table.metric == "accuracy"]
    assert accuracy[["variant", "site", "layer", "head", "control"]].isna().all(axis=None)


def test_text_stays_text_in_a_spreadsheet_and_numbers_stay_numbers(result, tmp_path):
    result.save(tmp_path)
    with (tmp_path / "table.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["condition"] for row in rows} == {"'=1+1", *NAMES[1:4], "'-x"}
    values = [float(row["value"] or "nan") for row in rows]
    assert np.nanmin(values) < 0
    np.testing.assert_array_equal(values, result.table.value)


def test_an_array_must_be_named_without_doubt(result):
    assert result.similarity("NA", site="mlp_out").shape == (12, 12)
    with pytest.raises(ValueError, match="Say which site"):
        result.similarity("NA", 1)
    with pytest.raises(ValueError, match="Unknown condition"):
        result.similarity("intact", 1)


def newer(path):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"format_version": 2}))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-40])


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("result.json", newer, r"result\.json has format_version 2.*Upgrade"),
        ("result.json", truncate, r"result\.json is damaged"),
        ("result.json", lambda path: path.write_text("{}"), "does not hold a whole result"),
        ("result.json", os.remove, r"result\.json"),
        ("arrays-*", truncate, r"arrays-\w+\.safetensors is truncated or belongs to another"),
        ("arrays-*", os.remove, r"arrays-\w+\.safetensors"),
    ],
)
def test_damage_is_named(result, tmp_path, pattern, damage, message):
    result.save(tmp_path)
    damage(next(tmp_path.glob(pattern)))
    with pytest.raises((ValueError, OSError), match=message):
        vi.Result.load(tmp_path)


@pytest.mark.parametrize("failing_file", [0, 1, 2])
@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_full_disk_or_ctrl_c_leaves_the_earlier_result_whole(
    result, other, tmp_path, monkeypatch, fault, failing_file
):
    result.save(tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    written = iter(range(9))

    def fsync(descriptor):
        if next(written) == failing_file:
            raise fault

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(type(fault), match="No space left" if fault.args else None):
        other.save(tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_second_writer_is_turned_away(tmp_path):
    script = (
        "import sys; from vitpe_interp import storage as s; s.write_files(sys.argv[1], {'a': ''})"
    )
    with storage.claim(tmp_path):
        done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True)
    assert b"Another process is writing to" in done.stderr
    assert not (tmp_path / "a").exists()


def test_another_programs_result_is_left_alone(result, tmp_path):
    (tmp_path / "result.json").write_text("[1]")
    with pytest.raises(FileExistsError, match=r"result\.json is in the way"):
        result.save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["[1]"]
