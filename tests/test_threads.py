import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lit_prefetch.threads import ReadWriteLock, thread_safe_generator
from tests.helpers import until


def test_each_item_goes_to_one_thread():
    @thread_safe_generator
    def numbers(count):
        for number in range(count):
            time.sleep(0)  # Lets another thread in, which a bare generator refuses.
            yield number

    shared = numbers(500)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(n for part in pool.map(list, [shared] * 4) for n in part) == list(range(500))


def test_readers_share():
    lock, both = ReadWriteLock(), threading.Barrier(2, timeout=20)

    def read(_):
        with lock.read():
            return both.wait()

    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(read, range(2))) == [0, 1]


def test_a_waiting_writer_goes_before_later_readers():
    lock, order = ReadWriteLock(), []

    def enter(name):
        with getattr(lock, name)():
            order.append(name)

    with ThreadPoolExecutor(2) as pool, lock.read():
        pool.submit(enter, "write")
        until(lambda: len(lock._line) == 2)
        pool.submit(enter, "read")
        until(lambda: len(lock._line) == 3)
        assert order == []
    assert order == ["write", "read"]


def test_asking_twice_is_an_error_that_frees_the_lock():
    lock = pickle.loads(pickle.dumps(ReadWriteLock()))
    with pytest.raises(RuntimeError, match="not reentrant"), lock.read(), lock.write():
        pass
    with lock.write():
        assert len(lock._line) == 1
