"""Workers send small tensors inside their messages, and the batches stay stock's."""

import collections
import multiprocessing
import os

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from lit_prefetch import Loader, Prefetcher
from tests.helpers import nothing_left

pytestmark = pytest.mark.usefixtures("forked")
Pair = collections.namedtuple("Pair", "left right")
DTYPES = (torch.bool, torch.uint8, torch.int16, torch.bfloat16, torch.float64, torch.complex64)


def sample(index):
    return {
        "dtypes": [torch.arange(index, index + 3).to(dtype) for dtype in DTYPES],
        # In a batch of four, these are just at the limit and just over it.
        "sizes": Pair(np.full(4096, index, np.uint8), np.full(4097, index, np.uint8)),
        "empty": torch.empty(0, 2),
        "transposed": torch.arange(index, index + 6).view(2, 3).T,
        "plain": (index, index / 3, str(index)),
    }


class Stream(IterableDataset):
    def __iter__(self):
        return map(sample, range(10))


def facts(value):
    if isinstance(value, dict):
        return {key: facts(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [type(value), *map(facts, value)]
    return (value.dtype, value.shape, value.stride(), value.tolist()) if torch.is_tensor(value) else value


@pytest.fixture(params=["file_descriptor", "file_system"])
def sharing_strategy(request):
    before = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy(request.param)
    yield
    torch.multiprocessing.set_sharing_strategy(before)


@pytest.mark.parametrize("dataset", [list(map(sample, range(10))), Stream()])
def test_the_batches_are_stocks(dataset, sharing_strategy):
    loader = DataLoader(dataset, 4, num_workers=2)
    with Prefetcher(loader, "cpu") as prefetcher:
        ours = facts(list(prefetcher))
    assert ours == facts(list(loader))


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="It counts open files in /proc")
@pytest.mark.parametrize("kind", [DataLoader, Loader])
def test_labels_that_are_kept_hold_no_files(kind):
    labels = [torch.tensor(number) for number in range(100)]
    before = len(os.listdir("/proc/self/fd"))
    with Prefetcher(kind(labels, 1, num_workers=1), "cpu", depth=0) as prefetcher:
        kept = list(prefetcher)
    assert torch.cat(kept).tolist() == list(range(100))
    assert len(os.listdir("/proc/self/fd")) < before + 20


def test_a_shared_tensor_that_a_collate_fn_returns_stays_shared():
    shared = torch.zeros(1).share_memory_()
    with Prefetcher(DataLoader(range(2), num_workers=1, collate_fn=lambda _: shared), "cpu", depth=0) as prefetcher:
        for batch in prefetcher:
            batch += 1
    assert shared.item() == 2


def more_than_a_pipe_holds():
    return DataLoader([[torch.zeros(4096)] * 20] * 50, num_workers=2)


def test_a_loop_can_end_while_workers_wait_to_write():
    with nothing_left(), Prefetcher(more_than_a_pipe_holds(), "cpu", depth=0) as prefetcher:
        assert len(next(iter(prefetcher))) == 20


def test_a_worker_that_is_killed_while_it_waits_to_write_is_an_error():
    others = set(multiprocessing.active_children())
    with Prefetcher(more_than_a_pipe_holds(), "cpu", depth=0) as prefetcher:
        batches = iter(prefetcher)
        next(batches)
        with pytest.raises(RuntimeError, match="worker"):
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
            list(batches)
