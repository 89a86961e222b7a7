"""Ordinary scripts that reading ahead could upset. Each gets stock's batches with the default options."""

import collections
import dataclasses
import itertools
import random
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader, Sampler

from lit_prefetch import BackgroundGenerator, CombinedSources, Loader, PrefetchCallback, PrefetchDataModule, Prefetcher
from lit_prefetch._prefetch import draw_watch
from lit_prefetch._rng.generators import Generators
from lit_prefetch.samplers import Sequential
from tests.helpers import Numbers, Recorder, nothing_left, plain, producers_are_idle, seed_all, trainer, until

SIZE = 24


class Made:
    """Sample i is i and `make(i)`. It notes the threads that it ran on."""

    def __init__(self, make=lambda _: 0.0):
        self.make = make
        self.threads = set()

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.threads.add(threading.current_thread().name)
        return torch.tensor([index, float(self.make(index)), 0.0])

    @property
    def was_read_ahead(self):
        return self.threads != {"MainThread"}


def let_threads_finish(*_):
    """Reading gets as far ahead of the step as it may."""
    until(lambda: producers_are_idle() or any(watch.finding for watch in WATCHES))


WATCHES = weakref.WeakSet()


@pytest.fixture(autouse=True)
def note_watches(monkeypatch):
    init = draw_watch.DrawWatch.__init__

    def noted(self, *arguments, **options):
        init(self, *arguments, **options)
        WATCHES.add(self)

    WATCHES.clear()
    monkeypatch.setattr(draw_watch.DrawWatch, "__init__", noted)


def outcome(script, ours, dropout=0.0, **options):
    """`script` returns the loaders and the user's callbacks."""
    seed_all(0)
    loaders, callbacks = script()
    model = Recorder(dropout)
    added = [PrefetchCallback(report=False), LambdaCallback(on_train_batch_start=let_threads_finish)] if ours else []
    with nothing_left():
        trainer(callbacks=[*added, *callbacks], **options).fit(model, *loaders)
    return model.seen, model.weights(), Generators.of_process().capture()


def assert_as_stock(script, **options):
    assert outcome(script, ours=True, **options) == outcome(script, ours=False, **options)


def shown(function):
    return function


def hidden(function):
    """As a draw inside a library, of which the dataset's own code shows nothing."""
    opaque = types.MappingProxyType({"function": function})
    return lambda: opaque["function"]()


def numpy_draw():
    return np.random.rand()


def python_draw():
    return random.random()


def reseeded_draw():
    state = torch.get_rng_state()
    torch.manual_seed(3)
    value = torch.rand(())
    torch.set_rng_state(state)
    return value


TORCH_DRAWS = {
    "rand": lambda: torch.rand(()),
    "in place": lambda: torch.empty(()).normal_(),
    "a layer": lambda: torch.nn.functional.dropout2d(torch.ones(1, 50, 1, 1)).sum(),
    "a distribution": lambda: torch.distributions.Beta(1.0, 1.0).sample(),
    "reseeded": reseeded_draw,
}


@pytest.mark.parametrize("first", [0, 1, 15])
@pytest.mark.parametrize("kind", TORCH_DRAWS)
def test_a_dataset_that_draws_from_torch_beside_dropout(kind, first):
    def script():
        return [DataLoader(Made(lambda index: index >= first and TORCH_DRAWS[kind]()), 2)], []

    assert_as_stock(script, dropout=0.5)


@pytest.mark.parametrize("draw", [numpy_draw, python_draw])
@pytest.mark.parametrize(
    ("of_dataset", "first_sample", "of_step", "steps"),
    [
        (shown, 0, shown, range(4, 12, 5)),
        (hidden, 0, hidden, range(4, 12, 5)),
        (shown, 10, hidden, range(4, 12, 5)),
        (hidden, 4, shown, range(12)),
        (hidden, 10, hidden, range(12)),
        (hidden, 4, hidden, range(9, 12)),
    ],
)
def test_a_dataset_and_the_step_draw_from_one_generator(draw, of_dataset, first_sample, of_step, steps):
    in_dataset, in_step = of_dataset(draw), of_step(draw)

    def script():
        step = LambdaCallback(on_train_batch_end=lambda *arguments: arguments[-1] in steps and in_step())
        return [DataLoader(Made(lambda index: index >= first_sample and in_dataset()), 2)], [step]

    assert_as_stock(script)


def test_a_generator_that_the_dataset_shares_with_validation():
    def script():
        rng = np.random.default_rng(0)
        data = Made(lambda _: rng.random())
        return [DataLoader(data, 2), DataLoader(data, 8)], []

    assert_as_stock(script, val_check_interval=3)


class DrawsEachBatch(Sampler):
    def __iter__(self):
        return (int(torch.randint(SIZE, ())) for _ in range(SIZE))

    def __len__(self):
        return SIZE


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_that_draws_for_each_batch(workers, forked):
    assert_as_stock(lambda: ([DataLoader(Made(), 2, sampler=DrawsEachBatch(), num_workers=workers)], []), dropout=0.5)


def test_a_batch_that_is_never_used_leaves_the_generators_alone():
    def script():
        stop = LambdaCallback(on_train_batch_end=lambda t, *_: setattr(t, "should_stop", t.global_step == 6))
        return [DataLoader(Made(lambda index: index >= 14 and torch.rand(())), 2)], [stop]

    assert_as_stock(script, dropout=0.5)


def test_a_validation_that_nobody_foresaw_does_not_wait_for_a_thread_that_waits_for_its_turn():
    def script():
        stop = LambdaCallback(on_train_batch_end=lambda t, *_: setattr(t, "should_stop", t.global_step == 6))
        data = Made(lambda index: index >= 14 and torch.rand(()))
        return [DataLoader(data, 2), DataLoader(data, 8)], [stop]

    assert_as_stock(script, dropout=0.5, num_sanity_val_steps=0)


def test_a_loader_that_draws_nothing_is_read_ahead_beside_dropout(caplog):
    data = Made()
    outcome(lambda: ([DataLoader(data, 2, shuffle=True)], []), ours=True, dropout=0.5)
    assert data.was_read_ahead
    assert "training thread" not in caplog.text


def test_a_loader_that_draws_stays_on_the_training_thread_and_says_so_once(caplog):
    data = Made(lambda _: torch.rand(()))
    outcome(lambda: ([DataLoader(data, 2)], []), ours=True)
    assert not data.was_read_ahead
    assert caplog.text.count("draws random numbers") == 1


def test_a_prefetcher_in_a_loop_that_draws():
    def loop(wrap):
        seed_all(0)
        loader = wrap(DataLoader(Made(lambda index: index > 9 and torch.rand(())), 2))
        return [(plain(batch), let_threads_finish(), torch.rand(()).item()) for batch in loader]

    assert loop(lambda loader: Prefetcher(loader, "cpu")) == loop(iter)


def test_the_datamodule_without_workers_repeats_its_numpy_draws():
    def fit():
        seed_all(0)
        data = PrefetchDataModule(Made(lambda _: np.random.rand()), batch_size=2, num_workers=0, seed=0, report=False)
        trainer(callbacks=[LambdaCallback(on_train_batch_end=lambda *_: np.random.rand())]).fit(
            model := Recorder(), data
        )
        return model.seen, data.train.was_read_ahead

    seen, was_read_ahead = fit()
    assert not was_read_ahead
    assert fit()[0] == seen


def test_a_loader_that_draws_on_the_device_is_read_inline(monkeypatch):
    stand_in = torch.Generator()
    monkeypatch.setattr(torch, "meta", types.SimpleNamespace(default_generators=[stand_in]), raising=False)

    def draw():
        return torch.rand((), generator=stand_in)

    function = hidden(draw)
    data = Made(lambda _: function())
    assert len(list(Prefetcher(DataLoader(data, 2), "meta"))) == SIZE // 2
    assert not data.was_read_ahead


# Changes in mid-epoch


class Scaled(Made):
    scale = 0

    def __init__(self):
        super().__init__()
        self.weights = np.zeros(SIZE)

    def __getitem__(self, index):
        return super().__getitem__(index) + self._offset(index)

    def _offset(self, index):
        return self.scale + self.weights[index] + SHIFT + config.SHIFT + config.SETTINGS["shift"]


SHIFT = 0
# As after `import config`.
config = types.ModuleType("config")
config.__file__ = __file__


class ThroughTheTrainer(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step % 7 == 0:
            trainer.train_dataloader.dataset.scale += 1


class ThroughAnArray(Callback):
    def __init__(self, weights):
        self.weights = weights

    def on_train_batch_end(self, *_):
        self._update()

    def _update(self):
        self.weights += 1


class ThroughAGlobal(Callback):
    def on_train_batch_start(self, trainer, *_):
        global SHIFT
        SHIFT = trainer.global_step


def through_the_class(trainer, *_):
    Scaled.scale = trainer.global_step


def through_a_module(trainer, *_):
    config.SHIFT = trainer.global_step


def through_a_dict_of_a_module(trainer, *_):
    config.SETTINGS["shift"] = trainer.global_step


def through_setattr(trainer, *_):
    setattr(config, "SHIFT", trainer.global_step)  # noqa: B010


def through_getattr(trainer, *_):
    getattr(trainer.train_dataloader, "dataset", None).scale += 1


def reset_shared_state():
    Scaled.scale = globals()["SHIFT"] = config.SHIFT = 0
    config.SETTINGS = {"shift": 0}


@pytest.fixture(autouse=True)
def fresh_shared_state():
    reset_shared_state()


@pytest.mark.parametrize(
    "change",
    [
        lambda _: ThroughTheTrainer(),
        lambda data: ThroughAnArray(data.weights),
        lambda _: ThroughAGlobal(),
        lambda _: LambdaCallback(on_train_batch_end=through_the_class),
        lambda _: LambdaCallback(on_train_batch_end=through_a_module),
        lambda _: LambdaCallback(on_train_batch_end=through_a_dict_of_a_module),
        lambda _: LambdaCallback(on_train_batch_end=through_setattr),
        lambda _: LambdaCallback(on_train_batch_end=through_getattr),
    ],
)
def test_a_step_that_changes_the_data(change):
    def script():
        reset_shared_state()
        data = Scaled()
        return [DataLoader(data, 2)], [change(data)]

    assert_as_stock(script)


def test_a_step_that_changes_a_dataset_with_many_small_lists():
    class Annotated(Scaled):
        def __init__(self):
            super().__init__()
            self.boxes = [[[[index], [box]] for box in range(60)] for index in range(SIZE)]

        def __getitem__(self, index):
            return super().__getitem__(index) + len(self.boxes[index])

    def script():
        data = Annotated()
        return [DataLoader(data, 2)], [ThroughAnArray(data.weights)]

    assert_as_stock(script)


BY_TIME = pytest.mark.skipif(not hasattr(trainer(), "_val_check_time_interval"), reason="no interval of time")


@pytest.mark.parametrize("interval", [5, pytest.param("00:00:00:00", marks=BY_TIME)])
def test_a_validation_in_mid_epoch_that_changes_the_data(interval):
    def script():
        data = Scaled()
        change = LambdaCallback(on_validation_end=lambda *_: setattr(data, "scale", data.scale + 1))
        return [DataLoader(data, 2), DataLoader(Numbers(2))], [change]

    assert_as_stock(script, val_check_interval=interval)


def test_a_dataset_that_only_epoch_hooks_change_is_read_ahead():
    data = Scaled()
    change = LambdaCallback(on_train_epoch_start=lambda *_: setattr(data, "scale", 1))
    outcome(lambda: ([DataLoader(data, 2)], [change]), ours=True)
    assert data.was_read_ahead


def test_a_dataset_is_read_ahead_if_the_step_only_reads_their_settings():
    data, seen = Scaled(), []
    reading = LambdaCallback(on_train_batch_end=lambda *_: seen.append(config.SHIFT + Scaled.scale))
    outcome(lambda: ([DataLoader(data, 2)], [reading]), ours=True)
    assert seen and data.was_read_ahead


def test_a_device_transform_that_the_step_changes():
    class Shift:
        by = 0

        def __call__(self, batch):
            return batch + self.by

    shift, model = Shift(), Recorder()
    change = LambdaCallback(
        on_train_batch_start=let_threads_finish, on_train_batch_end=lambda *_: setattr(shift, "by", shift.by + 1)
    )
    trainer(callbacks=[PrefetchCallback(device_transform=shift), change], max_epochs=1).fit(
        model, DataLoader(torch.zeros(8, 3))
    )
    assert [batch[0][0] for batch in model.seen["train"]] == list(range(8))


# Reused memory


class IntoBuffer:
    def __init__(self, width=3):
        self.buffer = torch.empty(2, width)

    def __call__(self, samples):
        return torch.stack([sample.repeat(self.buffer.size(1) // 3) for sample in samples], out=self.buffer)


class Ring:
    """As ffcv's loader: a thread fills five buffers in turn, and keeps three batches ahead of its reader."""

    def __len__(self):
        return 40

    def __iter__(self):
        buffers = [torch.empty(2, 3) for _ in range(5)]
        filled = collections.deque()
        for number in range(len(self) + 3):
            filling = threading.Thread(target=buffers[number % 5].fill_, args=(number,))
            filling.start()
            filling.join()
            filled.append(buffers[number % 5])
            if number >= 3:
                yield filled.popleft()


@pytest.mark.parametrize("loader", [lambda: DataLoader(Made(), 2, collate_fn=IntoBuffer()), Ring])
def test_a_loader_that_reuses_its_memory(loader):
    assert_as_stock(lambda: ([loader()], []))


@pytest.mark.parametrize("workers", [0, "auto"])
def test_the_datamodule_with_a_collate_fn_that_reuses_its_memory(workers, forked):
    seen = []

    class Keeps(Recorder):
        def training_step(self, batch):
            let_threads_finish()
            seen.extend(batch[:, 0].tolist())

    options = {"collate_fn": IntoBuffer(30_000), "sampler": Sequential(), "num_workers": workers}
    trainer(max_epochs=1).fit(Keeps(), PrefetchDataModule(Made(), batch_size=2, **options))
    assert seen == list(range(SIZE))


@dataclasses.dataclass
class Record:
    x: object


class Holder:
    def __init__(self, x):
        self.x = x


class SelfDict(dict):
    def __init__(self, *arguments, **items):
        super().__init__(*arguments, **items)
        self.__dict__ = self


Pair = collections.namedtuple("Pair", "x name")
# How to make a batch around a buffer, and how to read it.
BATCHES = {
    "an array": (lambda x: x.numpy(), lambda batch: batch[0]),
    "a view": (lambda x: x[:1], lambda batch: batch[0]),
    "a named tuple": (lambda x: Pair(x, "name"), lambda batch: batch.x[0]),
    "a dataclass": (Record, lambda batch: batch.x[0]),
    "a UserDict": (lambda x: collections.UserDict(x=x), lambda batch: batch["x"][0]),
    "an object": (Holder, lambda batch: batch.x[0]),
    "a dict with attributes": (lambda x: SelfDict(x=x), lambda batch: batch.x[0]),
}
READERS = {
    "Prefetcher": lambda batches: Prefetcher(batches, "cpu"),
    "BackgroundGenerator": BackgroundGenerator,
    "CombinedSources": lambda batches: (merged["x"] for merged in CombinedSources({"a": ({"x": x} for x in batches)})),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("kind", BATCHES)
def test_any_kind_of_batch_around_one_buffer(kind, reader):
    wrap, read = BATCHES[kind]
    buffer = torch.empty(2)
    seen = []
    for batch in READERS[reader](wrap(buffer.fill_(number)) for number in range(12)):
        let_threads_finish()
        seen.append(int(read(batch)))
    assert seen == list(range(12))


def test_a_copy_keeps_its_strides():
    whole = torch.arange(24.0).view(2, 3, 4)
    views = [
        whole[:, 1:],
        whole.permute(2, 0, 1),
        whole[:1].expand(5, 3, 4),
        whole.flatten().unfold(0, 4, 2),
        whole[:0],
    ]
    (copies,) = Prefetcher(iter([views]), "cpu")
    torch.testing.assert_close(copies, views, check_stride=True)
    assert not any(copy.untyped_storage().data_ptr() == whole.data_ptr() for copy in copies)


def test_a_source_that_reuses_its_dict():
    def batches():
        batch = {"numbers": []}
        for number in range(12):
            batch["numbers"][:] = [number]
            yield batch

    assert list(Prefetcher(batches(), "cpu")) == [{"numbers": [number]} for number in range(12)]


def test_batches_that_are_new_anyway_are_not_copied():
    ready = [torch.ones(2) for _ in range(6)]
    for loader in (ready, DataLoader(ready, None)):
        assert all(a is b for a, b in zip(Prefetcher(loader, "cpu"), ready, strict=True))


class Large:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.full((50_000,), index)


@pytest.mark.parametrize("kind", [DataLoader, Loader])
def test_no_batch_waits_in_shared_memory(kind, forked):
    with Prefetcher(kind(Large(), num_workers=2), "cpu") as prefetcher:
        assert [(batch.is_shared(), int(batch[0, 0])) for batch in prefetcher] == [(False, n) for n in range(12)]


def test_objects_in_shared_memory_are_not_read_ahead(forked):
    with Prefetcher(DataLoader(Large(), num_workers=1, collate_fn=Holder), "cpu") as prefetcher:
        batches = iter(prefetcher)
        next(batches)
        let_threads_finish()
        assert len(batches._read_ahead.pipeline.producer) == 0
        assert len(list(batches)) == 11


# Objects that do not want to be looked at


class Tripwire:
    __slots__ = ()

    def __getattr__(self, name):
        raise AssertionError(f"{name} was looked up")


class Lazy:
    @property
    def __class__(self):
        raise AssertionError("it was evaluated")

    @property
    def __dict__(self):
        raise AssertionError("it was evaluated")


class StrictDict(dict):
    __getattr__ = dict.__getitem__

    def values(self):
        raise AssertionError("it was read")


def with_numba():
    double = pytest.importorskip("numba").njit(lambda x: 2 * x)
    return lambda index: double(index)


def holding(value):
    return lambda: lambda index: (value, index)[1]


@pytest.mark.parametrize("make", [with_numba, holding(Tripwire()), holding(Lazy()), holding(StrictDict(a=1))])
@pytest.mark.parametrize("way", ["callback", "resume", "datamodule"])
def test_looking_at_a_dataset_runs_none_of_its_code(make, way, forked):
    data, model = Made(make()), Recorder()
    loader = PrefetchDataModule(data, batch_size=2) if way == "datamodule" else DataLoader(data, 2)
    trainer(callbacks=[PrefetchCallback(resume=way == "resume")], max_epochs=1).fit(model, loader)
    assert len(model.seen["train"]) == SIZE // 2


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


@pytest.mark.parametrize("options", [{}, {"resume": True}, {"device_transform": lambda batch: batch}])
def test_a_batch_whose_attributes_are_its_items(options):
    class Reads(Recorder):
        def training_step(self, batch):
            return super().training_step(batch.x)

    loader = DataLoader(Made(), 2, collate_fn=lambda samples: AttributeDict(x=torch.stack(samples)))
    trainer(callbacks=[PrefetchCallback(**options)], max_epochs=1).fit(model := Reads(), loader)
    assert [row[0] for row in itertools.chain(*model.seen["train"])] == list(range(SIZE))


@pytest.mark.parametrize("wrap", [lambda loader: loader, lambda loader: Prefetcher(loader, "cpu")])
def test_lightning_may_delete_a_loaders_iterator(wrap, forked):
    def delete(trainer, _):
        del trainer.train_dataloader._iterator
        loader._iterator = None

    loader = DataLoader(Made(), 2, num_workers=1, persistent_workers=True)
    trainer(callbacks=[PrefetchCallback(), LambdaCallback(on_train_end=delete)]).fit(model := Recorder(), wrap(loader))
    assert len(model.seen["train"]) == SIZE
