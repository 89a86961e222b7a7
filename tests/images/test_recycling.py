"""The memory of float batches is reused, but never while anything can still read it."""

import gc
import weakref

import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import transforms

from lit_prefetch import Prefetcher
from lit_prefetch.images import lookup
from lit_prefetch.images.lookup import empty_floats, hold_spares
from tests.lightning.test_fusing import folder_of

LARGE = (4, 3, 300, 300)


@pytest.fixture(autouse=True)
def without_other_runs(monkeypatch):
    monkeypatch.setattr(lookup, "_held", weakref.WeakValueDictionary())


def test_a_dropped_batch_is_reused():
    spares = hold_spares()
    address = empty_floats(LARGE).data_ptr()
    assert len(spares) == 1
    assert empty_floats(LARGE).data_ptr() == address


@pytest.mark.slow
@pytest.mark.parametrize(
    "keep",
    [
        lambda batch: batch[1, :, 5:],
        lambda batch: batch.detach(),
        lambda batch: batch.numpy()[2],
        lambda batch: batch.untyped_storage(),
        lambda batch: torch.utils.dlpack.to_dlpack(batch),
        lambda batch: (batch * torch.ones(1, requires_grad=True)).sum(),
    ],
)
def test_whatever_refers_to_a_batch_keeps_its_memory(keep):
    spares = hold_spares()
    kept = keep(empty_floats(LARGE))
    gc.collect()
    assert not spares
    del kept
    assert len(spares) == 1


def test_at_most_two_spares_are_kept():
    spares = hold_spares()
    batches = [empty_floats(LARGE) for _ in range(5)]
    batches.clear()
    assert len(spares) == 2


@pytest.mark.parametrize("shape", [(9, 3, 300, 300), (1, 3, 600, 600)])
def test_a_spare_that_is_too_small_or_far_too_large_is_freed(shape):
    spares = hold_spares()
    empty_floats((8, 3, 301, 301))
    spare = weakref.ref(spares[0])
    batch = empty_floats(shape)
    assert batch.shape == shape
    assert spare() is None


@pytest.mark.usefixtures("forked", "no_earlier_loaders")
def test_a_run_changes_no_batch_that_was_kept_and_leaves_no_spares(folder):
    data = folder_of(folder, transforms.Compose([transforms.Resize((600, 600)), transforms.ToTensor()]))
    stock = [images for images, _ in DataLoader(data, 1)]
    with Prefetcher(DataLoader(data, 1, num_workers=1), "cpu", depth=1) as loader:
        kept = {}
        for step, (images, _) in enumerate(loader):
            assert lookup._held
            if step % 3 == 0:
                kept[step] = images[0, 1]
    assert all(torch.equal(channel, stock[step][0, 1]) for step, channel in kept.items())
    assert not lookup._held
