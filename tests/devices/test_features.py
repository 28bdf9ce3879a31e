"""Every feature gives on a second device what it gives on the CPU."""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest

import vitpe_interp as vi
from tests.devices.features import FEATURES


@pytest.fixture(scope="module", params=["gpu", "mps"])
def failures(request, tmp_path_factory):
    file = tmp_path_factory.mktemp("device") / "failures.json"
    command = [sys.executable, "-m", "tests.devices.compare", request.param, file]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(file.read_text())


@pytest.mark.parametrize("name", FEATURES)
def test_feature(failures, name):
    if failures[name]:
        pytest.fail(failures[name], pytrace=False)


def test_no_metric_or_intervention_is_left_out():
    public = {name: getattr(vi, name) for name in vi.__all__}
    needed = {
        name.lower()
        for name, cls in public.items()
        if inspect.isclass(cls)
        and issubclass(cls, vi.Metric | vi.Intervention)
        and not inspect.isabstract(cls)
    }
    covered = {word for name in FEATURES for word in name.replace("_", "").lower().split("-")}
    assert needed - covered == set(), "Add these to features.py."
