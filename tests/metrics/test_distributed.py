import pandas as pd

import vitpe_interp as vi
from tests.helpers import torchrun
from tests.metrics import sharded


def test_two_processes_measure_what_one_does(tmp_path):
    torchrun("-m", sharded.__name__, tmp_path)
    for count in sharded.COUNTS:
        shared = vi.Result.load(tmp_path / str(count))
        pd.testing.assert_frame_equal(shared.table, sharded.measure(count).table, atol=1e-5)
    audited = vi.Result.load(tmp_path / "audit")
    pd.testing.assert_frame_equal(audited.table, sharded.audit().table, atol=1e-5)
