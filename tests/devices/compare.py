"""Runs features on the CPU and on the simulated device, and stores the failures as JSON.

python -m tests.devices.compare gpu|mps FAILURES.json [FEATURE ...]
"""

import json
import sys
import tempfile
import traceback
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from tests.devices import simulated_device
from tests.devices.features import FEATURES
from vitpe_interp import precision
from vitpe_interp.viz import page


def follow_the_rules_of_mps():
    """Those of torch 2.11, which the device enforces and the package is told of."""
    simulated_device.rules.has_float64 = False
    simulated_device.rules.missing_operations = ("_linalg_eigh", "_linalg_svd")
    precision.WITHOUT_FLOAT64.add("sim")


def assert_same(actual, expected, where="the result"):
    if hasattr(expected, "arrays"):  # a Result
        assert_same([actual.table, actual.arrays], [expected.table, expected.arrays], where)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert_same(dict(enumerate(actual)), dict(enumerate(expected)), where)
    elif isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-3, atol=2e-4)
    elif isinstance(expected, torch.Tensor):
        assert_same(actual.numpy(force=True), expected.numpy(force=True), where)
    elif isinstance(expected, np.ndarray | pd.Series):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=2e-4, err_msg=where)
    else:
        assert actual == expected, where


def failure_of(feature):
    def on(device):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            return feature(device)

    try:
        assert_same(on("sim"), on("cpu"))
    except Exception:
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    rules, failures, *chosen = sys.argv[1:]
    if rules == "mps":
        follow_the_rules_of_mps()
    page.png = lambda figure, dpi: b""  # painting is most of a report's time, and uses no device
    found = {name: failure_of(FEATURES[name]) for name in chosen or FEATURES}
    Path(failures).write_text(json.dumps(found))
