"""A worker process that dies, at whatever moment, gives one error and leaves nothing behind."""

import fcntl
import itertools
import multiprocessing
import os
import signal
import struct
import termios
import threading
import time

import pytest
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lit_prefetch import Loader, PrefetchCallback, PrefetchDataModule, Prefetcher
from tests.helpers import Numbers, Recorder, flat, ids, nothing_left, our_threads, plain, trainer, until

pytestmark = pytest.mark.filterwarnings("error:.*stuck in a read")


class Stalling(Numbers):
    """Sample 1 takes a minute, and leaves a file to say that it has begun."""

    def __getitem__(self, index):
        if index == 1:
            open("stalled", "w").close()
            time.sleep(60)
        return super().__getitem__(index)


class Large:
    """Sample 1 waits for a file, and is then far larger than a pipe."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        if index:
            until(lambda: os.path.exists("go"))
        return bytes(index << 22)


def kill(workers):
    for worker in workers:
        worker.kill()
        try:
            os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)  # Leaves it for a SIGCHLD handler to find.
        except ChildProcessError:  # Another thread has reaped it, or its parent is a fork server.
            until(lambda worker=worker: worker.exitcode is not None)


def has_half_a_batch(iterator):
    pipe = iterator._worker_result_queue._reader
    return struct.unpack("i", fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))[0] > 4096


@pytest.fixture
def children():
    before = set(multiprocessing.active_children())
    return lambda: sorted(set(multiprocessing.active_children()) - before, key=lambda child: child._identity)


@pytest.fixture
def no_sigchld():
    """Torch's handler would raise on this thread, wherever it is, before the reading thread can."""
    list(DataLoader([0], num_workers=1))  # It is installed once, by the first workers.
    handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGCHLD, handler)


@pytest.mark.usefixtures("forked")
def test_the_error_names_the_signal_and_the_next_pass_works():
    class DiesOnce(Numbers):
        def __getitem__(self, index):
            if index == 2 and not os.path.exists("killed"):
                open("killed", "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__getitem__(index)

    with nothing_left(), Loader(DiesOnce(4), num_workers=1) as loader:
        with pytest.raises(RuntimeError, match=r"worker.*signal 9.*memory"):
            list(loader)
        assert flat(loader) == [0, 1, 2, 3]


def test_a_death_is_raised_in_place_of_a_batch_and_never_during_the_step(children):
    with nothing_left(), Loader(Stalling(8), num_workers=2) as loader:
        batches = iter(loader)
        next(batches)
        kill(children())
        with pytest.raises(RuntimeError, match="worker"):
            next(batches)


def test_a_thread_that_waits_for_killed_workers_ends_with_the_run(children):
    class Killing(Recorder):
        def training_step(self, batch):
            until(lambda: os.path.exists("stalled"))
            kill(children())
            return super().training_step(batch)

    threads = set(threading.enumerate())
    data = PrefetchDataModule(Stalling(8), Numbers(8), batch_size=1, num_workers=2, sampler=range(8))
    with nothing_left(), pytest.raises(RuntimeError, match="worker"):
        trainer().fit(Killing(), data)
    until(lambda: set(threading.enumerate()) <= threads)


def test_a_death_in_the_middle_of_sending_a_batch(children):
    with nothing_left(), Loader(Large(), num_workers=2) as loader:
        batches = iter(loader)
        next(batches)
        open("go", "w").close()
        until(lambda: has_half_a_batch(loader._source.pool()._workers._all[0]._iterator))
        kill(children()[1:])
        with pytest.raises(RuntimeError, match="worker"):
            next(batches)


def test_workers_that_died_between_passes_are_replaced(children, caplog):
    with nothing_left(), Loader(Numbers(8, noisy=True), 2, num_workers=2, seed=0, persistent_workers=True) as loader:
        first = plain(list(loader))
        kill(children()[:1])
        loader.set_epoch(0)
        assert plain(list(loader)) == first
    assert "signal 9" in caplog.text


def test_closing_the_loader_wakes_a_thread_that_waits_for_it(children):
    errors = []

    def read():
        with pytest.raises(RuntimeError, match=r"worker|closed") as caught:
            next(batches)
        errors.append(caught.value)

    with nothing_left(), Loader(Stalling(8), num_workers=1) as loader:
        batches = iter(loader)
        next(batches)
        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        until(lambda: os.path.exists("stalled"))
        children()[0].terminate()
        loader.close()
        until(lambda: errors)


@pytest.mark.parametrize("kind", ["thread", "process"])
def test_a_pass_whose_loader_is_closed_never_ends_short_in_silence(kind):
    with nothing_left(), Loader(Numbers(40), num_workers=2, worker_type=kind) as loader:
        batches, seen = iter(loader), []
        seen += ids(next(batches))
        loader.close()
        with pytest.raises(RuntimeError, match="closed"):
            for batch in batches:
                seen += ids(batch)
        assert seen == list(range(len(seen)))
        batches = iter(loader)
        assert flat(itertools.islice(batches, 40)) == list(range(40))
        loader.close()
        assert list(batches) == []


def test_a_dataloaders_error_ends_its_workers_without_a_collection():
    with nothing_left(), pytest.raises(ValueError, match="on purpose"):
        trainer(callbacks=[PrefetchCallback()]).fit(Recorder(), DataLoader(Numbers(20, bad=[5]), num_workers=2))


@pytest.mark.parametrize("persistent", [False, True])
def test_closing_does_not_abandon_a_thread_on_a_dataloaders_dead_workers(children, no_sigchld, persistent):
    threads = our_threads()
    with Prefetcher(DataLoader(Stalling(8), num_workers=1, persistent_workers=persistent), "cpu") as loader:
        batches = iter(loader)
        next(batches)
        until(lambda: os.path.exists("stalled"))
        kill(children())
    assert our_threads() <= threads


@pytest.mark.usefixtures("forked")
def test_a_dataloaders_worker_that_has_finished_its_share_is_no_death():
    class Uneven(IterableDataset):
        def __iter__(self):
            for index in range(3 * get_worker_info().id):
                time.sleep(0.25)
                yield index

    assert plain(list(Prefetcher(DataLoader(Uneven(), num_workers=2), "cpu"))) == [[0], [1], [2]]
