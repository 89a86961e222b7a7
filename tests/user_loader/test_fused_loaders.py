"""Fusing under `Loader` and `Prefetcher`, and images that stay bytes until they are on the device."""

import collections
import gc
import os

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision.transforms import ToTensor, v2

from lit_prefetch import Loader, Prefetcher
from lit_prefetch._loader.epochs import source_of
from lit_prefetch._prefetch.deferred import Receiver, resolve
from lit_prefetch._prefetch.source import Binding, Item, PassRequest
from lit_prefetch._prefetch.transfer import Transfer
from lit_prefetch._rng.torch_modes import PrivateRandom
from lit_prefetch.images._context import Operation
from lit_prefetch.images._deferred import floats
from lit_prefetch.images._deferred.floats import DeferredFloats
from tests.images.test_fuse import STATS, facts
from tests.lightning.test_fusing import KEPT, Own, fixed, folder_of
from tests.prefetch.simulated_cuda import SimulatedCuda

pytestmark = pytest.mark.usefixtures("forked")
Sample = collections.namedtuple("Sample", "image label")


def is_wrapped():
    return hasattr(Image.Image.resize, "__wrapped__")


def decodes(loader):
    (fusing,) = loader._source.fusings
    return fusing.stats.done[Operation.DECODE]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.usefixtures("no_earlier_loaders")
def test_loader_and_prefetcher(folder, workers, fuse):
    data = folder_of(folder, fixed())
    stock = facts(list(DataLoader(data, 5)))
    for loader in (
        Loader(data, 5, num_workers=workers, fuse=fuse),
        Prefetcher(DataLoader(data, 5, num_workers=workers), "cpu", fuse=fuse),
        Prefetcher(Loader(data, 5, num_workers=workers), "cpu", fuse=fuse),
    ):
        assert facts(list(loader)) == stock
        assert decodes(loader) == (12 if fuse else 0)
        assert not is_wrapped()


@pytest.mark.usefixtures("no_earlier_loaders")
def test_the_wrappers_go_with_the_last_loader_that_is_closed_or_dropped(folder):
    data = folder_of(folder, fixed())
    loaders = [Loader(data, 2), Prefetcher(DataLoader(data, 2), "cpu"), Loader(data, 2)]
    for loader in loaders:
        next(iter(loader))
    del loader
    loaders[0].close()
    loaders[1].close()
    assert is_wrapped()
    loaders.clear()
    gc.collect()
    assert not is_wrapped()


def test_a_wrong_kernel_setting_is_not_raised_inside_the_dataset(folder, monkeypatch):
    monkeypatch.setenv("LIT_PREFETCH_KERNEL", "fast")
    for loader in (Loader(folder_of(folder), 4), Prefetcher(DataLoader(folder_of(folder), 4), "cpu")):
        with pytest.raises(ValueError, match=r"^LIT_PREFETCH_KERNEL must be"):
            next(iter(loader))


def for_a_device(loader):
    """The batches as a pipeline to a GPU gets them."""
    source = source_of(loader)
    source.bind(Binding(receiver=Receiver.DEVICE))
    iterator = source.new_iterator()
    request = PassRequest(source.resumable().begin_pass(), receiver=Receiver.DEVICE, iterator=iterator)
    batches = [item.data for item in source.open(request)]
    source.release()
    return batches


@pytest.mark.parametrize("kind", [DataLoader, Loader])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("version", ["v1", "v1 in place", "v2"])
@pytest.mark.each_value_once
def test_images_stay_bytes_for_the_device(folder, kind, workers, version):
    to_floats = {
        "v1": [v1.ToTensor(), v1.Normalize(*STATS), v1.Normalize([1], [3])],
        "v1 in place": [v1.ToTensor(), v1.Normalize(*STATS, inplace=True)],
        "v2": [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(*STATS)],
    }
    steps = v1.Compose([v1.Resize((64, 70)), *to_floats[version]])
    data = folder_of(folder, lambda image: {"views": Sample(steps(image), 3)})
    batches = for_a_device(kind(data, 11, num_workers=workers))
    # Without workers, torch keeps v2's images channels last, which the table's lookup does not.
    assert [type(batch[0]["views"].image) is DeferredFloats for batch in batches] == [
        version != "v2" or workers > 0
    ] * 2
    assert facts(resolve(batches)) == facts(list(DataLoader(data, 11, num_workers=workers)))


class Edited(Own):
    """Some of its images are changed in place once they are floats, or are made anew."""

    def __init__(self, root, erased, replaced):
        super().__init__(root, fixed())
        self.erased, self.replaced = erased, replaced

    def __getitem__(self, index):
        image, _ = super().__getitem__(index)
        if index in self.erased:
            image[:, 3:9, 60:] = float("nan")
        return -image if index in self.replaced else image


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("erased", "replaced", "is_packed"),
    [([4], [], True), ([0, 11], [1], True), ([], range(6), True), (range(6), [9], False), ([], range(12), False)],
)
def test_changed_images_travel_as_floats_beside_the_others(folder, workers, erased, replaced, is_packed):
    data = Edited(folder, erased, replaced)
    stock = facts(list(DataLoader(data, 12, num_workers=workers)))
    (batch,) = for_a_device(DataLoader(data, 12, num_workers=workers))
    assert (type(batch) is DeferredFloats) == is_packed
    if is_packed:
        assert batch.changed_rows == sorted([*erased, *replaced])
    assert facts([resolve(batch)]) == stock
    assert facts(list(Prefetcher(DataLoader(data, 12, num_workers=workers), "cpu"))) == stock


def test_each_part_of_a_packed_batch_is_copied_on_the_side_stream(folder, monkeypatch):
    (batch,) = for_a_device(DataLoader(Edited(folder, [4], []), 12))
    cuda = SimulatedCuda(monkeypatch)
    parts = []

    class Floats:
        def index_copy_(self, dimension, rows, images):
            parts.extend([rows, images])

    monkeypatch.setattr(floats, "look_up", lambda pixels, table, **_: parts.extend([pixels, table]) or Floats())
    Transfer(torch.device("cuda:0")).send(Item(batch), is_ahead=False)
    assert [part.block.stream in cuda.side_streams for part in parts] == [True] * 4


def _share_by_file_name(_):
    torch.multiprocessing.set_sharing_strategy("file_system")


def _write_half(_):
    write = os.pwrite
    os.pwrite = lambda file, data, offset: write(file, bytes(data)[: data.nbytes // 2], offset)


@pytest.mark.parametrize("prepare_worker", [_share_by_file_name, _write_half])
def test_packing_where_the_shared_memory_cannot_be_written_as_a_file(folder, prepare_worker):
    data = folder_of(folder, fixed())
    (batch,) = for_a_device(DataLoader(data, 12, num_workers=1, worker_init_fn=prepare_worker))
    assert type(batch[0]) is DeferredFloats
    assert facts([resolve(batch)]) == facts(list(DataLoader(data, 12)))


def test_any_other_reader_of_those_persistent_workers_gets_floats(folder):
    loader = DataLoader(folder_of(folder, fixed()), 4, **KEPT)
    packed = for_a_device(loader)
    assert type(packed[0][0]) is DeferredFloats
    assert facts(list(loader)) == facts(resolve(packed))
    assert facts(list(Prefetcher(loader, "cpu"))) == facts(resolve(packed))


def test_a_loader_that_the_sampler_reads_gives_floats(folder):
    data, kinds = folder_of(folder, fixed()), []

    class Mining:
        def __iter__(self):
            kinds.extend(type(images) for images, _ in DataLoader(data, 6, num_workers=1))
            yield from range(12)

    for_a_device(DataLoader(data, 4, sampler=Mining(), num_workers=1))
    assert kinds == [torch.Tensor] * 2


def test_a_subclass_of_data_loader_sees_floats(folder):
    class Doubling(DataLoader):
        def __iter__(self):
            return ([images * 2, labels] for images, labels in super().__iter__())

    loader = Doubling(folder_of(folder, fixed()), 4, num_workers=2)
    assert facts(for_a_device(loader)) == facts(list(loader))


def test_images_of_two_sizes_give_torchs_error(folder):
    data = Own(folder, v1.Compose([v1.Resize(64), v1.ToTensor()]))
    with pytest.raises(RuntimeError, match=r"equal size|not resizable"):
        list(Prefetcher(DataLoader(data, 4, num_workers=1), "cpu"))


def test_a_dataset_whose_first_batches_have_no_image_is_fused_later(folder):
    class LateImages:
        def __len__(self):
            return 80

        def __getitem__(self, index):
            return 0 if index < 10 else np.asarray(Image.open(folder / "cat/0.jpg").resize((60, 60))).sum().item()

    prefetcher = Prefetcher(DataLoader(LateImages()), "cpu")
    assert [int(total) for total in prefetcher] == [int(total) for total in DataLoader(LateImages())]
    assert prefetcher._source.fusings[0].stats.done[Operation.RESIZE] > 40


def test_torchvisions_conversions_run_outside_our_function_mode(monkeypatch):
    class Grey:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return ToTensor()(Image.new("L", (4, 4))) + torch.rand(1)

    seen = []
    stock = PrivateRandom.__torch_function__
    monkeypatch.setattr(
        PrivateRandom, "__torch_function__", lambda *call: seen.append(call[1].__name__) or stock(*call)
    )
    list(Loader(Grey(), 2))
    assert seen == ["rand", "add"] * 2
