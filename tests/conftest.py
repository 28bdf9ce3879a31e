import os
from pathlib import Path

import pytest
import torch
from jaxtyping import install_import_hook

from tests import typecheck

install_import_hook("vitpe_interp", f"{typecheck.__name__}.check")


@pytest.fixture(scope="session")
def data_dir():
    if "VITPE_TEST_DATA" not in os.environ:
        pytest.skip("VITPE_TEST_DATA does not name a folder with imagenet-500 and cifar10-jpeg")
    return Path(os.environ["VITPE_TEST_DATA"])


def pytest_configure(config):
    """Workers that each took every core would spend their time waiting for one another."""
    if n_workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        threads = max(1, torch.get_num_threads() // int(n_workers))
        torch.set_num_threads(threads)
        os.environ["OMP_NUM_THREADS"] = str(threads)  # for the processes that tests start
