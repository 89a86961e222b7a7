import itertools
import multiprocessing
import random

import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader, IterableDataset, get_worker_info

from lit_prefetch import Loader, PrefetchCallback, PrefetchDataModule
from lit_prefetch._loader.stream_sharding import looks_unsharded
from lit_prefetch._prefetch.source import Item
from tests.helpers import Numbers, Recorder, Stream, flat, plain, trainer
from tests.lightning.test_splits import write_shard
from tests.loader.test_loader import ShardedByWorker


class ShardedByInit(Stream):
    part = slice(None)

    def worker_init_fn(self, worker_id):
        self.part = slice(worker_id, None, 3)

    def __iter__(self):
        return iter(list(super().__iter__())[self.part])


def test_a_worker_init_fn_that_shards_and_one_that_does_not():
    with pytest.warns(UserWarning, match="taken to divide"):
        assert sorted(flat(Loader(ShardedByInit(20), 2, num_workers=3))) == list(range(20))
    assert flat(Loader(Stream(20), 2, num_workers=3, worker_init_fn=random.seed)) == list(range(20))


@pytest.mark.usefixtures("forked")
def test_no_sample_is_lost_to_an_idle_worker():
    class FromQueue(IterableDataset):
        queue = multiprocessing.SimpleQueue()

        def __iter__(self):
            return iter(self.queue.get, None)

    for item in (*range(7), None, None, None):
        FromQueue.queue.put(item)
    assert plain(list(Loader(FromQueue(), 4, num_workers=3))) == [[0, 1, 2, 3], [4, 5, 6]]
    with Loader(ChainDataset([Stream(5), ShardedByWorker(6, 5)]), 2, num_workers=2, persistent_workers=True) as loader:
        assert [flat(loader) for _ in range(2)] == [list(range(11))] * 2


def state_after(loader, steps):
    return plain(list(itertools.islice(loader, steps))), loader.state_dict()


def test_a_sharded_stream_resumes_with_its_worker_count_only():
    first, state = state_after(Loader(ShardedByWorker(24), 2, num_workers=2), 3)
    same, other = (Loader(ShardedByWorker(24), 2, num_workers=count) for count in (2, 3))
    same.load_state_dict(state), other.load_state_dict(state)
    assert sorted(flat([*first, *same])) == list(range(24))
    with pytest.raises(ValueError, match="num_workers=2"):
        list(other)


class Seeks(IterableDataset):
    """It notes each sample that it reads in a file."""

    def __init__(self):
        self.at = self.start = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]

    def __iter__(self):
        info = get_worker_info()
        own = range(23) if info is None else [n for n in range(23) if n % 5 % info.num_workers == info.id]
        self.at, self.start = self.start, 0
        for number in own[self.at :]:
            self.at += 1
            with open("reads", "a") as log:
                print(number, file=log)
            yield number


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 3])
def test_a_stream_with_a_state_resumes_through_it(workers, tmp_path):
    whole = plain(list(Loader(Seeks(), 3, num_workers=workers)))
    for steps in range(1, len(whole)):
        _, state = state_after(Loader(Seeks(), 3, num_workers=workers), steps)
        torch.save(state, "state.pt")
        (tmp_path / "reads").write_text("")
        (resumed := Loader(Seeks(), 3, num_workers=workers)).load_state_dict(torch.load("state.pt", weights_only=True))
        assert plain(list(resumed)) == whole[steps:]
        assert str(whole[0][0]) not in (tmp_path / "reads").read_text().split()


@pytest.mark.parametrize(("workers", "buffer"), [(0, False), (2, False), (0, True)])
def test_hugging_faces_stream_resumes_with_nothing_lost(workers, buffer):
    def loader():
        data = pytest.importorskip("datasets").Dataset.from_dict({"n": range(20)}).to_iterable_dataset(4)
        return Loader(data.shuffle(0, buffer_size=6) if buffer else data, 3, num_workers=workers)

    first, state = state_after(loader(), 3)
    (resumed := loader()).load_state_dict(state)
    assert first + plain([batch for batch in resumed]) == plain([batch for batch in loader()])  # noqa: C416
    assert ("points" in state["stream"]) != buffer


class Opaque:
    def __repr__(self):
        return "a batch"


@pytest.mark.parametrize(
    ("batches", "turns"),
    [
        ([[torch.arange(2), Opaque()]] * 2, False),
        ([[torch.arange(2), 1], [torch.arange(2), 2]], False),
        ([torch.tensor([2**60, 0]), torch.tensor([2**60 + 1, 0])], False),
        ([torch.rand(2), torch.rand(2)], False),
        ([{"x": torch.arange(2), "text": ["a", "b"]}] * 2, True),
    ],
)
def test_ranks_take_turns_only_on_proof_and_say_what_they_assumed(batches, turns):
    marks = []
    with pytest.warns(UserWarning, match="shard_stream") as said:
        for rank in (1, 0):
            same, _ = looks_unsharded(iter([Item(batches[rank])]), lambda m: marks.append(m) or marks[:], "x", rank)
            if rank:
                said.clear()
    assert (same, len(said)) == (turns, 1)


@pytest.mark.parametrize("kept", [True, "auto"])
@pytest.mark.usefixtures("forked")
def test_the_workers_seed_is_new_for_each_seed_and_epoch(kept):
    class Shuffling(IterableDataset):
        def __iter__(self):
            return iter(random.Random(get_worker_info().seed).sample(range(20), 20))

    def orders(seed):
        with Loader(Shuffling(), 20, num_workers=1, seed=seed, persistent_workers=kept) as loader:
            return [str(list(loader)) for _ in range(2)]

    assert orders(1) == orders(1) and len({*orders(1), *orders(2)}) == 4


class Boasts(Stream):
    def __len__(self):
        return 28


def test_a_stream_that_is_shorter_than_its_length():
    data = PrefetchDataModule(Boasts(20), Numbers(2), batch_size=4, num_workers=0)
    trainer(num_sanity_val_steps=0).fit(model := Recorder(), data)
    assert (len(model.seen["train"]), len(model.seen["val"])) == (10, 2)
    with pytest.warns(UserWarning, match="after 5 batches.*skips this epoch's validation"):
        trainer(callbacks=[PrefetchCallback()]).fit(Recorder(), DataLoader(Boasts(20), 4), DataLoader(Numbers(2)))


def test_one_shard_for_two_workers():
    pytest.importorskip("webdataset")
    with pytest.raises(ValueError, match="num_workers=2"):
        list(Loader(write_shard(), 2, num_workers=2))
