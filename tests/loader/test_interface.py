"""The interfaces stay small, and are enough to add a source or a reader in one file."""

import dataclasses

import pytest
import torch

from lit_prefetch import Loader, PrefetchCallback, Prefetcher
from lit_prefetch._loader.cursor_source import CursorSource, SourceIdentity
from lit_prefetch._loader.epochs import EpochLoader
from lit_prefetch._loader.position import SeedAndRanks
from lit_prefetch._loader.workers import readers
from lit_prefetch._prefetch.source import Capabilities, Item
from lit_prefetch._utils.batch_reader import ReadCost
from tests.helpers import Numbers, Recorder, flat, trainer


def test_capabilities_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Capabilities().one_shot = True


class Counting(CursorSource):
    """Epoch e has five batches, which count from 10 e."""

    name = "Counting"

    def capabilities(self):
        return Capabilities()

    def length(self, epoch):
        return 5

    def identity(self):
        return SourceIdentity("numbers", "in order", 1)

    def open(self, request):
        cursor = request.cursor
        for step in range(cursor.step, 5)[: request.limit]:
            yield Item(torch.tensor([[10.0 * cursor.epoch + step, 0, 0]]), state=cursor._replace(step=step + 1))

    def close(self):
        pass


def counting():
    return EpochLoader(Counting(SeedAndRanks(0)))


def test_a_new_source_is_prefetched_and_resumed():
    first = Prefetcher(counting(), "cpu")
    assert flat(first) == [0, 1, 2, 3, 4]
    assert flat([next(iter(first))]) == [10]
    second = counting()
    second.load_state_dict(first.state_dict())
    assert flat(second) == [11, 12, 13, 14]


def test_a_new_source_resumes_in_a_trainer():
    stopped = trainer(callbacks=[PrefetchCallback()], max_steps=7)
    stopped.fit(Recorder(), counting())
    stopped.save_checkpoint("stopped.ckpt")
    model = Recorder()
    trainer(callbacks=[PrefetchCallback()]).fit(model, counting(), ckpt_path="stopped.ckpt")
    assert flat(model.seen["train"]) == [12, 13, 14]


class EvenRows:
    """Reads the even indices itself, and leaves the others."""

    def cost(self):
        return ReadCost.PYTHON

    def prefetch(self, indices):
        pass

    def read(self, batch, rows):
        for row in rows:
            if batch.indices[row] % 2 == 0:
                batch.samples[row] = torch.tensor([float(batch.indices[row]), 0, 0])
        return [row for row in rows if batch.indices[row] % 2]


@pytest.mark.parametrize("workers", [0, 2])
def test_the_rows_that_a_batch_reader_leaves_are_loaded_one_by_one(monkeypatch, workers):
    monkeypatch.setattr(readers, "choose_reader", lambda *_: EvenRows())
    data = Numbers(10)
    with Loader(data, 4, num_workers=workers, worker_type="thread") as loader:
        assert flat(loader) == list(range(10))
    assert sorted(data._loaded) == [1, 3, 5, 7, 9]
