import multiprocessing
import os
import signal

import pytest
from xxhash import xxh3_128_digest

from lit_prefetch.images._cache.shared_table import Address, new_table, table_at

FORK = multiprocessing.get_context("fork")


def key(number):
    return xxh3_128_digest(str(number).encode())


def value(number):
    return key(number) * (number % 40)


def test_values_in_the_same_bucket_and_a_later_value():
    table = new_table(10_000_000)
    for number in range(20_000):
        table.put(key(number), value(number))
    table.put(key(7), b"la", b"ter")
    assert table.get(key(7)) == b"later"
    assert all(table.get(key(number)) == value(number) for number in range(8, 20_000))
    assert table.get(key(-1)) is None


def test_a_full_table_still_takes_what_fits():
    table = new_table(1000)
    assert [table.put(key(size), bytes(size)) for size in (600, 601, 100)] == [True, False, True]
    assert table.used <= 1000


def test_a_value_is_read_only():
    table = new_table(1000)
    table.put(key(0), b"a")
    with pytest.raises(TypeError):
        table.get(key(0))[0] = 0


def _write(table, numbers):
    for number in numbers:
        table.put(key(number), value(number))
        table.count(misses=1)
        assert table.get(key(number + 1)) in (None, value(number + 1))


def test_processes_write_and_read_at_once():
    table = new_table(10_000_000)
    writers = [FORK.Process(target=_write, args=(table, range(first, 8000, 4))) for first in range(4)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join(60)
    assert [writer.exitcode for writer in writers] == [0] * 4
    assert all(table.get(key(number)) == value(number) for number in range(8000))
    assert table.lookups().misses == 8000


def _die_with_the_lock(table):
    with table._exclusive():
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_writer_blocks_nobody():
    table = new_table(1000)
    writer = FORK.Process(target=_die_with_the_lock, args=(table,))
    writer.start()
    writer.join(60)
    assert table.put(key(0), b"a")


def _grow_and_write(table):
    table.grow(100_000)
    table.put(key(0), bytes(50_000))
    table.put(key(1), b"far")


def test_growth_in_another_process():
    table = new_table(100)
    writer = FORK.Process(target=_grow_and_write, args=(table,))
    writer.start()
    writer.join(60)
    assert table.get(key(1)) == b"far"


def test_an_address_that_now_leads_elsewhere(tmp_path):
    table = new_table(100)
    assert table_at(Address(table.address.path, table.address.name + 1)) is None
    with open(tmp_path / "file", "w") as file:
        assert table_at(Address(f"/proc/self/fd/{file.fileno()}", 1)) is None
