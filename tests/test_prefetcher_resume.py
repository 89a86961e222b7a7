"""A `Prefetcher`'s state, with and without Fabric. Several ranks are in `tests/lightning/on_two_ranks.py`."""

import copy
import inspect
import io
import itertools
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.fabric import Fabric
from torch.distributed.checkpoint.stateful import Stateful
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from lit_prefetch import Loader, Prefetcher
from tests.helpers import Drawing, Numbers, flat, plain, seed_all
from tests.lightning.test_exact_resume import FRESH, KEPT, DrawingStream, shuffled, with_generator

pytestmark = pytest.mark.filterwarnings("error:.*could not be restored")


def by_epoch():
    return DataLoader(Drawing(12), 4, sampler=DistributedSampler(range(12), 1, 0))


def steps(loader):
    """Yield each batch with a draw of the step's, for ever."""
    while True:
        for batch in loader:
            yield plain(batch), torch.rand(()).item()


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


LOADERS = {
    "shuffle": shuffled(),
    "generator": with_generator(),
    "by epoch": by_epoch,
    "stream": lambda: DataLoader(DrawingStream(), 4),
    "workers": shuffled(**FRESH),
    "kept workers": with_generator(**KEPT),
    "ours": lambda: Loader(Numbers(12, True), 4, True),
}


@pytest.mark.parametrize("with_fabric", [True, False])
@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.each_value_once
def test_a_state_from_after_any_batch(name, with_fabric):
    options = {"fabric": Fabric(accelerator="cpu")} if with_fabric else {"device": "cpu"}
    seed_all(0)
    loader = Prefetcher(LOADERS[name](), resume=True, **options)
    unbroken, states = [], []
    for step in itertools.islice(steps(loader), 8):
        unbroken.append(step)
        states.append(through_a_file(loader.state_dict()))
    if name != "ours":
        seed_all(0)
        stock = options["fabric"].setup_dataloaders(LOADERS[name]()) if with_fabric else LOADERS[name]()
        assert list(itertools.islice(steps(stock), 8)) == unbroken
    for done in range(1, 7):
        seed_all(1)
        with Prefetcher(LOADERS[name](), resume=True, **options) as resumed:
            resumed.load_state_dict(states[done - 1])
            torch.rand(3)
            assert list(itertools.islice(steps(resumed), 8 - done)) == unbroken[done:], done


@pytest.mark.parametrize("name", ["generator", "by epoch", "kept workers"])
@pytest.mark.parametrize("passes", [0, 1])
def test_fabric_saves_and_loads_between_passes(name, passes):
    fabric = Fabric(accelerator="cpu")
    loader = Prefetcher(LOADERS[name](), fabric=fabric, resume=True)
    for _ in range(passes):
        list(loader)
    fabric.save("between.ckpt", {"loader": loader})
    unbroken = plain([torch.rand(2), *loader, *loader])
    seed_all(1)
    resumed = Prefetcher(LOADERS[name](), fabric=fabric, resume=True)
    fabric.load("between.ckpt", {"loader": resumed})
    assert plain([torch.rand(2), *resumed, *resumed]) == unbroken


def test_fabric_resumes_our_loader_without_the_option():
    fabric = Fabric(accelerator="cpu")
    loader = Prefetcher(Loader(Numbers(40, True), 4, shuffle=True), fabric=fabric)
    unbroken = []
    for batch in itertools.chain(loader, loader, loader):
        unbroken.append(plain(batch))
        if len(unbroken) == 13:
            fabric.save("13.ckpt", {"loader": loader})
    seed_all(1)
    resumed = Prefetcher(Loader(Numbers(40, True), 4, shuffle=True), fabric=fabric)
    fabric.load("13.ckpt", {"loader": resumed})
    assert plain([*resumed, *resumed]) == unbroken[13:]


def test_a_stateful_loader_keeps_its_epoch_under_fabric():
    def make():
        loader = StatefulDataLoader(Numbers(12), 4, sampler=DistributedSampler(range(12), 1, 0))
        return Prefetcher(loader, fabric=Fabric(accelerator="cpu"))

    loader, resumed = make(), make()
    list(loader)
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(through_a_file(loader.state_dict()))
    assert plain([*resumed, *resumed]) == plain([*batches, *loader])


@pytest.mark.parametrize(("taken", "next_epoch", "said"), [(1, 1, 1), (3, 2, 0)])
def test_without_the_option_an_interrupted_epoch_starts_over_and_says_so(taken, next_epoch, said):
    loader, resumed, fresh = (Prefetcher(by_epoch(), fabric=Fabric(accelerator="cpu")) for _ in range(3))
    list(loader)
    list(itertools.islice(loader, taken))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        resumed.load_state_dict(loader.state_dict())
    assert sum("Prefetcher(resume=True)" in str(warning.message) for warning in caught) == said
    assert flat(resumed) == [flat(fresh) for _ in range(3)][next_epoch]


def test_the_methods_are_found_without_getattr_and_only_if_there_is_a_state():
    for loader in (Prefetcher(Loader(Numbers(4)), "cpu"), Prefetcher([], "cpu", resume=True)):
        assert isinstance(loader, Stateful)
        assert callable(inspect.getattr_static(loader, "state_dict"))
        assert callable(inspect.getattr_static(loader, "load_state_dict"))
    assert not isinstance(Prefetcher(DataLoader(Numbers(4)), "cpu"), Stateful)


def test_torchs_distributed_checkpoint():
    loader, resumed = (Prefetcher(shuffled()(), "cpu", resume=True) for _ in range(2))
    batches = iter(loader)
    next(batches)
    dcp.save({"loader": loader}, checkpoint_id="saved")
    unbroken = plain([*batches, *loader])
    dcp.load({"loader": resumed}, checkpoint_id="saved")
    assert plain([*resumed, *resumed]) == unbroken


def test_states_from_with_and_without_the_option_open_both_ways():
    exact, simple = (Prefetcher(Loader(Numbers(12), 4), "cpu", resume=resume) for resume in (True, False))
    next(iter(exact))
    simple.load_state_dict(exact.state_dict())
    assert flat([next(iter(simple))]) == [4, 5, 6, 7]
    with pytest.warns(UserWarning, match="saved without resume=True"):
        exact.load_state_dict(simple.state_dict())
    assert flat(exact) == [8, 9, 10, 11]


def test_a_loader_that_fabric_has_set_up_and_a_copy_go_on_from_epoch_to_epoch():
    fabric = Fabric(accelerator="cpu")
    stock = fabric.setup_dataloaders(by_epoch())
    loader = Prefetcher(fabric.setup_dataloaders(by_epoch()), fabric=fabric)
    assert flat(loader) == flat(stock)
    assert flat(copy.deepcopy(loader)) == flat(stock)


def test_wrong_arguments_and_states():
    with pytest.raises(TypeError, match=r"fabric must be a lightning\.Fabric, not str"):
        Prefetcher([], fabric="cpu")
    with pytest.raises(RuntimeError, match="launch"):
        Prefetcher(Loader(Numbers(4)), fabric=Fabric(accelerator="cpu", strategy="ddp", devices=2))
    loader = Prefetcher([], "cpu", resume=True)
    with pytest.raises(ValueError, match="upgrade lit_prefetch"):
        loader.load_state_dict({**loader.state_dict(), "version": 2})
    with pytest.raises(ValueError, match="list has none"):
        loader.load_state_dict(Loader(Numbers(4)).state_dict())
