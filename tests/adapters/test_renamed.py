"""A private name that another library changes turns off one feature, with one message, and changes no batch."""

import json
import os
from pathlib import Path

import pytest

from tests.helpers import run
from tests.selection import extra

pytestmark = pytest.mark.slow

SOME = [
    ("torch", "_worker_loop"),
    extra("torch", "_remove_worker_pids"),
    extra("torch", "_data_queue"),
    ("torch", "collate_tensor_fn"),
    ("lightning", "_combined_loader"),
    ("lightning", "dump_checkpoint"),
    ("PIL", "_getdecoder"),
]
OTHERS = {
    "torch": "_MapDatasetFetcher _dataset_fetcher _get_iterator _index_sampler _iterator _worker_pids_set "
    "_set_worker_signal_handlers default_collate_fn_map _new_shared _send_idx",
    "lightning": "_call_batch_hook _original_handlers _skip_next_val _callback_metrics "
    "_batches_that_stepped _predictions "
    "_parse_num_batches _IndexBatchSamplerWrapper _should_check_val_fx _max_batches _PrefetchDataFetcher "
    "_accelerator_connector _loaded_checkpoint _sigterm_notifier_fn",
    "PIL": "_new _crop _exclusive_fp",
    "torchvision": "_KERNEL_REGISTRY _must_return_subclass",
}
OTHER_PAIRS = [(package, name) for package, names in OTHERS.items() for name in names.split()]
ALL = [*SOME, *OTHER_PAIRS]


def train_with(package, name, folder):
    folder.mkdir()
    done = run(Path(__file__).with_name("renamed.py"), package, name, cwd=folder)
    return json.loads((folder / "found.json").read_text()), done.stderr


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    found, messages = train_with("no_package", "no_name", tmp_path_factory.mktemp("renamed") / "none")
    assert " is off" not in messages
    return found


@pytest.mark.parametrize(("package", "name"), ALL if os.environ.get("LIT_PREFETCH_TEST_ROUNDS") else SOME)
def test_training_goes_on(package, name, expected, tmp_path):
    found, messages = train_with(package, name, tmp_path / "run")
    if "prefetching is off" in messages or "resuming at the next batch is off" in messages:
        found["resumed"] = expected["resumed"]
    assert found == expected
    if (package, name) not in OTHER_PAIRS:
        assert messages.count(" is off, as ") == 1
