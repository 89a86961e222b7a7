# ruff: noqa: E402
from tests.startup import machine

# Lightning imports Triton, which reads its setting only then.
machine.hide_gpus()

import functools
import gc
import logging
import math
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from lightning.fabric.utilities import registry
from lightning_utilities.core.inheritance import get_all_subclasses
from torch.utils.data import BatchSampler, DataLoader

from lit_prefetch._prefetch.backoff import Backoff
from lit_prefetch._utils import limits
from lit_prefetch.app.cli import main
from tests import selection
from tests.app import quick_hydra
from tests.helpers import ROOT, python_path, write_folder, write_image_records
from tests.images import quick_interpreter
from tests.images.stand_ins import WithoutKernels, using

quick_hydra.install()
quick_interpreter.install()
machine.show_two_cpus()
machine.wait_less_for_workers()
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Otherwise importing it asks the internet for a newer version.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["LITDATA_DISABLE_VERSION_CHECK"] = os.environ["HF_DATASETS_OFFLINE"] = "1"
# Spawned workers and ranks inherit this.
if os.environ.get("PYTHONPATH"):
    os.environ.update(python_path(os.environ["PYTHONPATH"]))
else:
    os.environ.update(python_path())
# Otherwise each worker of a fork server, as Python 3.14 has, takes seconds to import these.
multiprocessing.set_forkserver_preload(["torch", "lightning.pytorch"])
# Otherwise each of thousands of trainers reads the metadata of all installed packages again.
registry.entry_points = functools.cache(registry.entry_points)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the cases that tests/selection.py leaves out")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        left_out = selection.left_out(items)
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    """Otherwise each full garbage collection walks all the libraries that the tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working directory, cache, environment and seed, and no CPU quota."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(limits, "cgroup_limit", lambda: math.inf)
    os.environ["LIT_PREFETCH_CACHE"] = str(tmp_path / "cache")
    os.environ["OMP_NUM_THREADS"] = "1"
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS", "LIT_PREFETCH"):
        os.environ.pop(name, None)
    environment = dict(os.environ)
    for name in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # With no handler the report is printed, as in a script. The handlers here are pytest's.
    monkeypatch.setattr(logging.getLogger("lit_prefetch.report"), "hasHandlers", lambda: False)
    # A job started in the background inherits an ignored SIGINT, and Lightning leaves one after a Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    before = {
        kind: dict(vars(kind)) for base in (DataLoader, BatchSampler) for kind in (base, *get_all_subclasses(base))
    }
    yield
    # Lightning wraps these while it asks for a loader, and leaves them wrapped if that raises.
    for kind, members in before.items():
        for name in ("__init__", "__setattr__", "__delattr__", "__old__init__", "__old__setattr__", "__old__delattr__"):
            if name in members:
                setattr(kind, name, members[name])
            elif name in vars(kind):
                delattr(kind, name)
    # Not `clear()`: adding each variable again may move the environment under a thread of DALI's that is in `getenv`.
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)


@pytest.fixture(autouse=True)
def always_on_the_thread(request, monkeypatch):
    """Tiny batches would soon be loaded inline, and the thread would go untested."""
    if "backing_off" not in request.fixturenames:
        monkeypatch.setattr(Backoff, "step", lambda _: False)


@pytest.fixture
def backing_off():
    """For a test in which a loader may go without its thread."""


@pytest.fixture
def forked():
    """For a test whose dataset cannot be pickled, or shares state with its parent. Python 3.14 does not fork."""
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.fixture
def without_kernels():
    """`decode="gpu"` runs with Pillow in the place of its kernels."""
    with using(WithoutKernels()):
        yield


@pytest.fixture
def no_earlier_loaders():
    """Collects earlier tests' garbage, for a test that checks what is left in the process or how long a run waits."""
    gc.collect()


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("LIT_PREFETCH_TEST_DATA"):
        pytest.skip("LIT_PREFETCH_TEST_DATA is not set")
    return Path(os.environ["LIT_PREFETCH_TEST_DATA"])


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "photos")


@pytest.fixture(params=["10.3.0", selection.extra("11.3.0")])
def older_pillow(request):
    """A version of Pillow, and the environment in which a new process imports it."""
    folder = Path(sys.prefix, f"pillow-{request.param}")
    if not folder.is_dir():
        pytest.skip(f"`make test` installs Pillow {request.param} beside the tests")
    return request.param, python_path(folder, ROOT)


@pytest.fixture
def with_transformers():
    """The environment in which a new process imports transformers."""
    folder = Path(sys.prefix, "transformers")
    if not folder.exists():
        pytest.skip("`make test` installs transformers")
    return {**python_path(folder, ROOT), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.fixture
def cli(monkeypatch, capfd, folder):
    """Runs the command in this process, and gives its output with its log, and its exit status or message."""
    write_image_records("records", range(9))
    Path("index.txt").write_text("".join(f"photos/cat/{n}.jpg,cat {n}\n" for n in range(6)))
    root = logging.getLogger()
    runs = iter(range(1000))

    def command(*arguments):
        # Runs that start in the same second would share a folder.
        folder = f"hydra.run.dir=outputs/${{now:%Y}}/{next(runs)}"
        monkeypatch.setattr(sys, "argv", ["lit-prefetch", folder, *map(str, arguments)])
        with monkeypatch.context() as patch:  # Hydra sets up logging for the whole process.
            patch.setattr(root, "handlers", [])
            level = root.level
            try:
                status = main()
            except SystemExit as exit:
                status = exit.code
            finally:
                root.setLevel(level)
                for handler in root.handlers:
                    handler.close()
        return "".join(capfd.readouterr()), status

    return command
