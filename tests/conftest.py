import os
from pathlib import Path

import pytest
from jaxtyping import install_import_hook

from tests import typecheck

install_import_hook("vitpe_interp", f"{typecheck.__name__}.check")


@pytest.fixture(scope="session")
def data_dir():
    if "VITPE_TEST_DATA" not in os.environ:
        pytest.skip("VITPE_TEST_DATA does not name a folder with imagenet-500 and cifar10-jpeg")
    return Path(os.environ["VITPE_TEST_DATA"])
