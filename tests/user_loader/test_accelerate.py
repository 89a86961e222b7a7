"""Accelerate keeps its state for the whole process, so the checks of `on_accelerate.py` run in jobs of their own."""

from pathlib import Path

import pytest

from tests.helpers import free_port, run
from tests.selection import extra

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("ranks", [extra(1), 2])
def test_accelerate_and_hugging_faces_trainer(ranks, folder, with_transformers):
    where = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *where] if ranks > 1 else []
    run(*launcher, "-m", "tests.user_loader.on_accelerate", env=with_transformers)
    assert len(list(Path().glob("passed-*"))) == ranks
