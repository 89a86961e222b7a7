import gc
import itertools
import logging
import multiprocessing
import operator
import pickle
import random
import signal
import threading
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from lit_prefetch import Loader, PrefetchCallback, PrefetchDataModule, Prefetcher
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import CenterCrop
from tests.helpers import Numbers, Recorder, flat, our_threads, plain, trainer, write_image_records
from tests.loader.test_loader import Computed, epochs


class LikeMonai:
    def __init__(self):
        self.R = np.random.RandomState()

    def set_random_state(self, seed=None, state=None):
        self.R = np.random.RandomState(seed)

    def __call__(self, image):
        return {"image": self.R.rand(9)}


@pytest.mark.slow
@pytest.mark.parametrize("library", ["albumentations", "MONAI"])
@pytest.mark.usefixtures("forked")
def test_transforms_with_generators_of_their_own(library):
    def run(workers):
        import albumentations

        transform = LikeMonai() if library == "MONAI" else albumentations.Compose([albumentations.GaussNoise(p=1)])
        data = Computed(lambda _: transform(image=np.full((4, 4, 3), 128, np.uint8))["image"])
        return epochs(Loader(data, 1, num_workers=workers, seed=0))

    assert run(2) == run(3) == run(0)
    assert len({str(batch) for epoch in run(2) for batch in epoch}) == 16


@pytest.mark.usefixtures("forked")
def test_a_dataset_that_holds_an_open_file():
    np.savez("rows.npz", **{f"{n}": np.full(3000, n) for n in range(200)})
    with np.load("rows.npz") as archive:
        loader = Loader(Computed(lambda n: archive[f"{n}"][-1], 200), 1, num_workers=3)
        assert plain(list(loader)) == [[n] for n in range(200)]
    np.arange(6, dtype=np.uint8).tofile("rows")
    barrier = multiprocessing.Barrier(2, timeout=20)
    with open("rows", "rb", buffering=0) as file:
        data = Computed(lambda n: (file.seek(n), barrier.wait(), file.read(1)[0])[2], 6)
        assert plain(list(Loader(data, num_workers=2))) == [[n] for n in range(6)]


def test_a_lambda_under_forkserver():
    with pytest.raises(Exception, match="num_workers=0"):
        list(Loader(Computed(lambda n: n), num_workers=1, multiprocessing_context="forkserver"))


@pytest.mark.parametrize("held", ["tokenizer", "module"])
def test_a_loader_that_shares_state_with_the_step_is_read_inline(held, caplog):
    tokenizers = pytest.importorskip("tokenizers")

    class Model(Recorder):
        def __init__(self):
            super().__init__()
            self.tokenizer, self.threads = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")), set()

        def loss(self, batch, stage):
            assert self.tokenizer
            return super().loss(batch, stage)

        def collate(self, samples):
            return torch.stack(samples)

    model = Model()
    shared, threads = model.tokenizer if held == "tokenizer" else model.collate, set()

    def collate(samples):
        threads.add(shared and threading.current_thread())
        return torch.stack(samples)

    loaders = [DataLoader(Numbers(8), collate_fn=collate) for _ in range(2)]
    trainer(callbacks=[PrefetchCallback()]).fit(model, *loaders)
    assert threads == {threading.main_thread()} and caplog.text.count("which the step may change") == 2


def test_an_error_that_our_thread_causes_says_so_and_depth_0_fixes_it():
    def sample(index):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return torch.ones(3)

    def fit(*callbacks):
        seed_everything(0)
        trainer(callbacks=list(callbacks)).fit(model := Recorder(0.5), DataLoader(Computed(sample)))
        return model.seen, model.weights()

    with pytest.raises(ValueError, match="loading thread of lit_prefetch; set depth=0"):
        fit(PrefetchCallback())
    no_thread = LambdaCallback(on_train_batch_end=lambda *_: our_threads() and pytest.fail("a thread runs"))
    assert fit(PrefetchCallback(depth=0, device_transform=abs), no_thread) == fit()
    with pytest.raises(ValueError, match="worker_type='process'"):
        list(Loader(Computed(sample), num_workers=1, worker_type="thread"))


def test_a_loader_inside_a_sample_leaves_that_samples_draws_alone():
    def sample(_, has_inner_loader):
        first = torch.rand(1)
        if has_inner_loader:
            list(Loader(Computed(lambda _: torch.rand(1), 3), seed=1))
        return torch.cat([first, torch.rand(1)])

    (nested,) = Loader(Computed(partial(sample, has_inner_loader=True), 4), 4, seed=0)
    (alone,) = Loader(Computed(partial(sample, has_inner_loader=False), 4), 4, seed=0)
    assert torch.equal(nested, alone)
    assert len(alone.unique()) == 8


def test_the_default_generator_is_a_generator_while_a_batch_loads():
    data = Computed(lambda _: torch.rand(1, generator=torch.random.default_generator), 1)
    assert len(list(Loader(data))) == 1


def test_seeding_in_a_dataset_leaves_the_models_cuda_generators_alone(monkeypatch):
    seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    assert plain(list(Loader(Computed(lambda _: torch.manual_seed(5).initial_seed(), 1)))) == [[5]]
    torch.manual_seed(6)
    assert seeds == [6]


def test_a_thread_loader_in_a_forked_child(folder):
    with Loader(ImageFolder(folder, CenterCrop(8)), 4, num_workers=2) as loader:
        list(loader)
        child = multiprocessing.get_context("fork").Process(target=lambda: len(list(loader)) == 3 or 1 / 0, daemon=True)
        child.start()
        child.join(30)
        assert child.exitcode == 0


def test_an_endless_sampler_seeds_numpy_on_the_loops_thread_only(monkeypatch):
    threads, real = set(), np.random.seed
    monkeypatch.setattr(np.random, "seed", lambda seed: threads.add(threading.current_thread()) or real(seed))
    with Prefetcher(Loader(range(5), 4096, sampler=itertools.cycle(range(5))), "cpu") as loader:
        assert len(list(itertools.islice(loader, 30))) == 30
    assert threads == {threading.main_thread()}


def test_a_used_dali_loader_pickles():
    pytest.importorskip("nvidia.dali")
    from lit_prefetch.dali import DaliTFRecords

    loader = DaliTFRecords(write_image_records("records", range(4)), CenterCrop(8), batch_size=2)
    assert plain(list(loader)) == plain(list(pickle.loads(pickle.dumps(loader))))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["thread", "process"])
def test_replaced_datasets_are_freed(kind):
    with Loader(Numbers(2), num_workers=1, worker_type=kind, persistent_workers=True) as loader:
        alive = weakref.WeakSet()
        for first in range(6):
            loader.dataset = Numbers(2, first=first)
            alive.add(loader.dataset)
            assert flat(loader) == [first, first + 1]
        gc.collect()
        assert len(alive) == 1


def test_log_false_and_barebones(tmp_path, capsys):
    trainer(logger=(logger := CSVLogger("."))).fit(Recorder(), PrefetchDataModule(Numbers(4), Numbers(2), log=False))
    assert "prefetch" not in (tmp_path / logger.log_dir / "metrics.csv").read_text()
    capsys.readouterr()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    trainer(barebones=True, callbacks=[PrefetchCallback()]).fit(Recorder(), DataLoader(Numbers(2)))
    assert capsys.readouterr().out == ""


class OwnGenerator:
    def __init__(self, generator, draw):
        self.rng, self.draw = generator, draw

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.draw(self.rng)


def draw_from_torch(generator):
    return torch.rand((), generator=generator)


def distinct_in_three_epochs(dataset, **options):
    with Loader(dataset, 2, **options) as loader:
        return len({value for _ in range(3) for batch in loader for value in batch.tolist()})


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (np.random.default_rng, operator.methodcaller("random")),
        (np.random.RandomState, operator.methodcaller("random")),
        (random.Random, operator.methodcaller("random")),
        (torch.Generator().manual_seed, draw_from_torch),
    ],
)
def test_a_generator_that_workers_copy_repeats_no_number(make, draw):
    assert distinct_in_three_epochs(OwnGenerator(make(0), draw), num_workers=2) == 24
    by_count = [plain(list(Loader(OwnGenerator(make(0), draw), 2, seed=0, num_workers=count))) for count in (1, 2)]
    assert by_count[0] == by_count[1]


def seed_by_worker(worker_id):
    info = torch.utils.data.get_worker_info()
    info.dataset.rng.seed(info.seed)


def draw_from_globals(_):
    return random.randint(0, 1 << 40) + np.random.random_sample()


def test_a_generator_repeats_no_number_with_any_other_options():
    own = OwnGenerator(random.Random(0), operator.methodcaller("random"))
    assert distinct_in_three_epochs(own, num_workers=0) == 24
    assert distinct_in_three_epochs(own, num_workers=1, persistent_workers=True) == 24
    assert distinct_in_three_epochs(own, num_workers=2, worker_init_fn=seed_by_worker) == 24
    unused = (random.Random(0), random.randint, np.random.mtrand._rand)
    assert distinct_in_three_epochs(OwnGenerator(unused, draw_from_globals), num_workers=2) == 24
