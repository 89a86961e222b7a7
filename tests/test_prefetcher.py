import itertools
import pickle
import threading

import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from lit_prefetch import Loader, Prefetcher
from tests.helpers import Numbers, flat, ids, nothing_left, plain, producers_are_idle, until


@pytest.mark.parametrize("workers", [0, 2])
def test_it_keeps_length_attributes_and_shuffles(workers):
    def two_epochs(wrap):
        torch.manual_seed(1)
        loader = wrap(DataLoader(Numbers(10), 3, True, num_workers=workers))
        return len(loader), loader.batch_size, flat(loader), flat(loader)

    with nothing_left():
        assert two_epochs(lambda loader: pickle.loads(pickle.dumps(Prefetcher(loader, "cpu")))) == two_epochs(
            lambda x: x
        )


def test_iter_twice_on_a_one_shot_source_loses_nothing():
    read = []
    with nothing_left(), Prefetcher((read.append(n) or n for n in range(20)), "cpu") as prefetcher:
        iter(prefetcher)
        first = list(itertools.islice(prefetcher, 3))
        until(lambda: len(read) == 7)
        assert first + list(prefetcher) == list(range(20))


def test_an_iterator_that_resets_itself_starts_over():
    class Resetting:
        def __iter__(self):
            self.numbers = iter(range(9))
            return self

        def __next__(self):
            return next(self.numbers)

    prefetcher = Prefetcher(Resetting(), "cpu")
    assert list(itertools.islice(prefetcher, 2)) == [0, 1] and list(prefetcher) == list(range(9))


def test_a_second_pass_over_a_wrapper_around_persistent_workers_gets_every_batch():
    class Wrapper:
        """As timm's, which does not pass `persistent_workers` on."""

        def __init__(self):
            self.loader = DataLoader(Numbers(40), 2, num_workers=2, persistent_workers=True)

        def __iter__(self):
            yield from self.loader

    with Prefetcher(Wrapper(), "cpu", depth=None) as prefetcher:
        for _ in range(5):
            earlier = iter(prefetcher)
            next(earlier)
            assert flat(prefetcher) == list(range(40))


@pytest.mark.parametrize("transform", [None, abs])
def test_after_a_timeout_the_pass_goes_on(transform):
    released = threading.Event()

    def slow():
        yield 1
        released.wait(30)
        yield from (2, 3)

    with Prefetcher(slow(), "cpu", device_transform=transform, timeout=0.2) as prefetcher:
        batches, seen = iter(prefetcher), []
        while True:
            try:
                seen.append(next(batches))
            except TimeoutError:
                released.set()
            except StopIteration:
                break
    assert released.is_set()
    assert seen == [1, 2, 3]


def test_a_transform_that_raises_stop_iteration_does_not_end_the_pass_in_silence():
    with pytest.raises(RuntimeError, match="device_transform raised StopIteration"):
        list(Prefetcher([1, 2], "cpu", device_transform=lambda _: next(iter(()))))


@pytest.mark.parametrize(
    ("workers", "sampling"), [(0, {}), (1, {}), (0, {"replacement": True}), (0, {"num_samples": 100})]
)
def test_a_break_leaves_a_samplers_own_generator_as_in_stock(workers, sampling):
    def after_each_break(wrap):
        generator = torch.Generator().manual_seed(0)
        sampler = RandomSampler(range(38), generator=generator, **sampling)
        loader = wrap(DataLoader(Numbers(38), 4, sampler=sampler, num_workers=workers))
        draws = []
        for count in range(4, 11):
            for _ in itertools.islice(loader, count):
                until(producers_are_idle)
            draws.append(torch.rand((), generator=generator).item())
        return draws

    assert after_each_break(Prefetcher) == after_each_break(lambda loader: loader)


def test_a_break_leaves_nothing():
    prefetcher = Prefetcher(DataLoader(Numbers(99), num_workers=2), "cpu", device_transform=abs)
    with nothing_left():
        for _ in prefetcher:
            break


def test_draws_in_the_loader_and_the_transform_repeat():
    def once():
        torch.manual_seed(0)
        prefetcher = Prefetcher(DataLoader(Numbers(20, True), 2), "cpu", device_transform=lambda x: x + torch.rand(()))
        return [(plain(batch), torch.rand(()).item()) for _ in range(2) for batch in prefetcher]

    first = once()
    assert first == once() and len({batch[0][1] for batch, _ in first}) == 20


def test_a_transform_for_each_stage():
    transforms = {"train": lambda x: x + 1, "val": lambda x: x + 2}
    results = [list(Prefetcher([0], "cpu", device_transform=transforms, stage=s)) for s in ("train", "val", "test")]
    assert results == [[1], [2], [0]]
    with pytest.raises(ValueError, match="validation"):
        Prefetcher([], "cpu", device_transform={"validation": abs})


@pytest.mark.parametrize("kind", [Loader, StatefulDataLoader])
def test_the_state_counts_what_was_handed_over(kind):
    data = Numbers(20)
    with Prefetcher(kind(data, 2), "cpu") as prefetcher:
        batches = iter(prefetcher)
        assert ids(next(batches)) == [0, 1]
        until(lambda: len(data._loaded) == 10)
        state = prefetcher.state_dict()
    resumed = Prefetcher(kind(data, 2), "cpu")
    resumed.load_state_dict(state)
    assert flat(resumed) == list(range(2, 20))
    assert not hasattr(Prefetcher([], "cpu"), "state_dict")
