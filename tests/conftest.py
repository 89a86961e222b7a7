import logging
import os
import signal
from pathlib import Path

import pytest
import torch

from tests.helpers import write_folder

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Else importing it asks the internet for a newer version.


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working directory, cache, environment and seed."""
    environment = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    os.environ["LIT_PREFETCH_CACHE"] = str(tmp_path / "cache")
    os.environ["OMP_NUM_THREADS"] = "1"
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS", "LIT_PREFETCH"):
        os.environ.pop(name, None)
    for name in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # A job started in the background inherits an ignored SIGINT, and Lightning leaves one after a Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("LIT_PREFETCH_TEST_DATA"):
        pytest.skip("LIT_PREFETCH_TEST_DATA is not set")
    return Path(os.environ["LIT_PREFETCH_TEST_DATA"])


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "photos")
