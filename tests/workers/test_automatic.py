"""Automatic workers load cheap samples inline, and give the batches that worker processes would."""

import gc
import os
import random
import threading
import time

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset, get_worker_info

from lit_prefetch import Loader, PrefetchDataModule, Prefetcher, sample_rng
from lit_prefetch._core.generators import Generators
from lit_prefetch._sources.base import PassRequest
from lit_prefetch._sources.item import Cursor
from lit_prefetch._workers import payoff
from lit_prefetch._workers.payoff import Cycle, WorkerCosts
from lit_prefetch._workers.tasks import LoadedBatch
from tests.helpers import Drawing, Recorder, nothing_left, plain, seed_all, trainer

pytestmark = pytest.mark.usefixtures("forked")
SIZE = 480
BATCH = 16


class Rows(Dataset):
    """Sample i is `make(self, i)`."""

    def __init__(self, make, size=SIZE, **attributes):
        self.make = make
        self.size = size
        vars(self).update(attributes)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.make(self, index)


class SafeRows(Rows):
    thread_safe = True


@pytest.fixture
def verdict(monkeypatch):
    """Stands in for the clock: workers pay exactly while `verdict["workers"]` holds."""
    state = {"workers": False}
    for rule in ("processes_pay", "threads_pay", "gather_threads_pay"):
        monkeypatch.setattr(payoff, rule, lambda *_, **__: state["workers"])
    monkeypatch.setattr("lit_prefetch._workers.pool.auto_workers", lambda _: 2)
    monkeypatch.setattr("lit_prefetch._workers.automatic._LEAST_SECONDS", 0)
    return state


def epochs(dataset, workers, count=2, batch_size=BATCH, **options):
    with Loader(dataset, batch_size, True, num_workers=workers, seed=0, **options) as loader:
        return [plain(list(loader)) for _ in range(count)], loader.num_workers


def pid(*_):
    return os.getpid()


def test_free_samples_are_loaded_inline():
    with Loader(Rows(pid, 20_000), 256, num_workers="auto") as loader:
        assert os.getpid() in torch.cat(list(loader))


@pytest.mark.parametrize("kind", [Rows, SafeRows])
def test_slow_samples_never_leave_the_workers(kind):
    def slow(*_):
        time.sleep(0.02)
        return os.getpid() == here and threading.current_thread() is threading.main_thread()

    here = os.getpid()
    with Loader(kind(slow, 96), 8, num_workers="auto", persistent_workers=True) as loader:
        assert not torch.cat(list(loader)).any()


def test_samples_that_turn_slow_go_back_to_the_workers():
    def turning(_, index):
        if index >= 4000:
            time.sleep(0.005)
        return os.getpid()

    with Loader(Rows(turning, 4640), 8, num_workers="auto") as loader:
        assert list(loader)[-1][-1] != os.getpid()


DRAWS = {
    "nothing": lambda _, index: index,
    "torch": lambda _, index: torch.rand(2),
    "an operation without a generator": lambda _, index: torch.nn.functional.gumbel_softmax(torch.zeros(2)),
    "numpy": lambda _, index: np.random.normal(),
    "random": lambda _, index: random.gauss(0, 1),
    "sample_rng": lambda _, index: sample_rng().random(),
    "all": lambda _, index: (torch.rand(()), np.random.rand(), random.random()),
    "rarely": lambda _, index: np.random.rand() if index == 7 else random.random() if index == 300 else 0.0,
    "one after another": lambda _, index: random.random() if np.random.rand() < 0.01 else 0.0,
    "after its own seed": lambda _, index: (np.random.seed(index), np.random.rand())[1],
}


@pytest.mark.parametrize("draw", DRAWS)
def test_inline_draws_are_those_of_workers_and_leave_the_models_generators_alone(verdict, draw):
    before = Generators.of_process().capture()
    with nothing_left():
        batches, workers = epochs(Rows(DRAWS[draw]), "auto")
    assert workers == 0
    assert Generators.of_process().capture() == before
    assert batches == epochs(Rows(DRAWS[draw]), 1, persistent_workers=True)[0]


def noisy_collate(samples):
    return torch.tensor(samples) + torch.rand(()) + np.random.rand()


class WholeBatches(Rows):
    def __getitems__(self, indices):
        return [index + random.random() for index in indices]


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Rows(DRAWS["nothing"]), {"collate_fn": noisy_collate}),
        (Rows(DRAWS["torch"]), {"batch_size": None}),
        (WholeBatches(None), {}),
        (Subset(ConcatDataset([Drawing(300), Drawing(300)]), range(1, 600, 2)), {}),
        (list(range(SIZE)), {}),
        (SafeRows(DRAWS["torch"]), {}),
    ],
)
def test_other_ways_to_load_give_the_same_batches_inline(verdict, dataset, options):
    assert epochs(dataset, "auto", **options) == (epochs(dataset, 1, persistent_workers=True, **options)[0], 0)


def halve_row(self, index):
    self.data[index] /= 2
    return self.data[index]


def halve_window(self, index):
    window = self.data[2 * index : 2 * index + 2]
    window /= 2
    return window


def edit_dict(self, index):
    row = self.data[index]
    row["x"] += 1
    return row


def mask_token(self, index):
    tokens = self.data[index]
    tokens[random.randrange(len(tokens))] = 0
    return sum(tokens)


def count_calls(self, index):
    self.calls += 1
    return self.calls


def open_lazily(self, index):
    if self.opened_by is None:
        self.opened_by = os.getpid()
    return self.opened_by == os.getpid()


def fill_cache(self, index):
    return self.cache.setdefault(index, random.random())


NEED_WORKERS = {
    "edits a tensor": lambda: Rows(halve_row, data=torch.ones(SIZE, 2)),
    "edits an array": lambda: Rows(halve_row, data=np.ones((SIZE, 2))),
    "edits an array in a subset": lambda: Subset(Rows(halve_row, data=np.ones((SIZE, 2))), range(100, SIZE)),
    "edits a window": lambda: Rows(halve_window, data=np.ones(2 * SIZE)),
    "edits a dict": lambda: Rows(edit_dict, data=[{"x": index} for index in range(SIZE)]),
    "edits a dict through a wrapper": lambda: Rows(
        lambda self, index: edit_dict(self, 2 * index), data=[{"x": index} for index in range(2 * SIZE)]
    ),
    "edits a large array": lambda: Rows(lambda self, i: halve_row(self, i)[0], data=np.ones((SIZE, 10_000))),
    "edits a window of a large array": lambda: Rows(halve_window, data=np.ones(5_000_000)),
    "edits a list of tokens": lambda: Rows(mask_token, data=[[1] * 300 for _ in range(SIZE)]),
    "counts": lambda: Rows(count_calls, calls=0),
    "opens a file on first use": lambda: Rows(open_lazily, opened_by=None),
    "fills a cache": lambda: Rows(fill_cache, cache={}),
    "holds a generator": lambda: Rows(lambda self, i: self.rng.random() if i == 7 else 0.0, rng=random.Random(0)),
    "asks for its worker": lambda: Rows(lambda *_: getattr(get_worker_info(), "id", -1)),
    "fails without a worker": lambda: Rows(lambda _, i: get_worker_info().dataset.size),
    "reads torch's seed": lambda: Rows(lambda *_: torch.initial_seed()),
    "sets torch's seed": lambda: Rows(lambda _, i: (i % 20 or torch.manual_seed(i), torch.rand(()))[1]),
}


@pytest.mark.filterwarnings("ignore:.*a random generator of its own")
@pytest.mark.parametrize("name", NEED_WORKERS)
def test_code_that_relies_on_a_process_of_its_own_keeps_its_workers(verdict, name):
    before = Generators.of_process().capture()
    assert epochs(NEED_WORKERS[name](), "auto") == epochs(NEED_WORKERS[name](), 2)
    assert Generators.of_process().capture() == before


@pytest.mark.parametrize(("make", "workers"), [(halve_row, 2), (lambda self, index: self.data[index], 0)])
def test_every_part_is_checked_before_any_loads_inline(verdict, make, workers):
    last = Rows(make, data=np.ones((SIZE, 2)))
    with Loader(ConcatDataset([Rows(lambda *_: np.zeros(2)), last]), BATCH, num_workers="auto") as loader:
        list(loader)
        assert loader.num_workers == workers
    assert (last.data == 1).all()


def test_a_change_in_a_pass_that_was_dropped_still_counts(verdict):
    with Loader(NEED_WORKERS["opens a file on first use"](), 64, num_workers="auto", persistent_workers=True) as loader:
        source = loader._source
        source.open(PassRequest(Cursor())).close()
        list(loader)
        assert loader.num_workers == 2


def test_large_data_with_a_row_for_each_sample_loads_inline(verdict):
    rows = [{"x": np.ones(2), "tokens": [1] * 200} for _ in range(SIZE)]
    dataset = Rows(lambda self, i: (self.array[i, 0], self.rows[i]["x"]), array=np.ones((SIZE, 10_000)), rows=rows)
    dataset.vocabulary = {str(number): number for number in range(1000)}
    assert epochs(dataset, "auto")[1] == 0


def test_a_dataset_with_an_open_file_keeps_its_workers(verdict):
    with open(__file__) as file:
        assert epochs(Rows(pid, file=file), "auto")[1] == 2


def test_a_dataset_that_has_changed_is_checked_again(verdict):
    dataset = Rows(lambda self, index: self.data[index], data=np.ones((SIZE, 2)))
    with Loader(dataset, BATCH, num_workers="auto") as loader:
        list(loader)
        assert loader.num_workers == 0
        dataset.make = halve_row
        list(loader)
    assert (dataset.data == 1).all()


def test_a_step_that_edits_its_batch_leaves_the_dataset_alone(verdict):
    dataset = Rows(lambda self, index: (self.tensor[index], self.array[index]))
    dataset.tensor = torch.ones(SIZE, 2)
    dataset.array = np.ones((SIZE, 2))
    with Loader(dataset, BATCH, num_workers="auto", collate_fn=list) as loader:
        for batch in loader:
            batch[0][0].zero_()
            batch[0][1].fill(0)
        assert loader.num_workers == 0
    assert dataset.tensor.all()
    assert dataset.array.all()


def test_a_bad_sample_is_named_or_replaced_as_in_a_worker(verdict):
    dataset = Rows(lambda _, index: 1 / (index - 400))
    with Loader(dataset, BATCH, num_workers="auto") as loader:
        batches = iter(loader)
        for _ in range(400 // BATCH):
            next(batches)
        with pytest.raises(ZeroDivisionError, match="sample 400"):
            next(batches)
        assert len(list(batches)) == 4
    assert epochs(dataset, "auto", max_bad_samples=1)[0] == epochs(dataset, 2, max_bad_samples=1)[0]
    assert gc.isenabled()


@pytest.mark.parametrize("dataset", [Drawing(4000), SafeRows(DRAWS["torch"], 4000), TensorDataset(torch.arange(4000))])
def test_loading_goes_back_to_workers_in_mid_pass_when_they_pay(verdict, dataset):
    batches = []
    with nothing_left(), Loader(dataset, BATCH, True, num_workers="auto", seed=0) as loader:
        for batch in loader:
            batches.append(batch)
            if len(batches) == 50:
                assert loader.num_workers == 0
                verdict["workers"] = True
        assert loader.num_workers > 0
    assert [plain(batches)] == epochs(dataset, 2, 1)[0]


@pytest.mark.parametrize("options", [{"worker_type": "process"}, {"timeout": 30}, {"worker_init_fn": int}])
def test_options_that_need_workers_keep_them(verdict, options):
    assert os.getpid() not in np.ravel(epochs(Rows(pid), "auto", **options)[0])


def test_a_users_code_runs_inline_on_the_main_thread_alone(verdict):
    def where(*_):
        return get_worker_info() is not None or threading.current_thread() is threading.main_thread()

    with Loader(Rows(where), BATCH, num_workers="auto") as loader:
        assert torch.cat(list(Prefetcher(loader))).all()
        assert loader.num_workers == 0
        batches = []
        other = threading.Thread(target=lambda: batches.extend(loader))
        other.start()
        other.join()
    assert len(batches) == SIZE // BATCH
    assert torch.cat(batches).all()


class DrawingModel(Recorder):
    def training_step(self, batch):
        return super().training_step(batch) * np.random.rand() * random.random()


def fit(workers, persistent="auto", save_at=None, **options):
    def save(run, *_):
        if run.global_step == save_at:
            run.save_checkpoint("middle.ckpt")

    seed_all(0)
    model = DrawingModel(dropout=0.5)
    data = PrefetchDataModule(
        Drawing(SIZE), Drawing(300), batch_size=BATCH, num_workers=workers, persistent_workers=persistent, seed=1
    )
    run = trainer(max_epochs=3, callbacks=[LambdaCallback(on_train_batch_end=save)])
    run.fit(model, data, **options)
    return model, run.train_dataloader.num_workers


@pytest.mark.parametrize("persistent", ["auto", True])
def test_a_fit_has_the_same_batches_and_weights_and_resumes(verdict, persistent):
    expected, _ = fit(2, persistent)
    model, workers = fit("auto", persistent, save_at=50)
    assert workers == 0
    assert model.seen == expected.seen
    assert model.weights() == expected.weights()
    assert fit("auto", persistent, ckpt_path="middle.ckpt")[0].weights() == expected.weights()


def costs_of(rows, load, seeding):
    costs = WorkerCosts()
    costs.note(LoadedBatch(None, list(range(rows)), load_seconds=load, seeding_seconds=seeding), 0.0)
    return costs


@pytest.mark.parametrize(
    ("cycle", "cpus", "pay"),
    [
        (Cycle(load=0.005), 2, False),
        (Cycle(load=0.005), 32, True),
        (Cycle(load=0.005, step=0.03, cpu=0.006), 2, True),
        (Cycle(load=0.005, step=0.03, cpu=0.065), 2, False),
        (Cycle(load=0.5), 1, True),
    ],
)
def test_processes_pay_with_many_cpus_a_step_that_waits_or_slow_samples(cycle, cpus, pay):
    assert payoff.processes_pay(cycle, costs_of(2048, 0.005, 0.03), workers=cpus, cpus=cpus) is pay


def test_a_short_last_batch_does_not_look_cheap():
    costs = costs_of(100, 1.0, 0.0)
    for _ in range(5):
        costs.note(LoadedBatch(None, [0], load_seconds=0.01), 0.0)
    assert costs.load == pytest.approx(1.0)
