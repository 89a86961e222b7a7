import collections
import dataclasses
import gc
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision import tv_tensors

from lit_prefetch import Loader, Prefetcher
from lit_prefetch._prefetch.copying import pin
from lit_prefetch._prefetch.cuda import Event
from lit_prefetch._prefetch.transfer import Transfer
from lit_prefetch._report import stats
from lit_prefetch._report.stats import GpuWaits, StageStats
from tests.helpers import Numbers, until
from tests.prefetch.simulated_cuda import SimulatedCuda

Pair = collections.namedtuple("Pair", "x y")
COUNT = 24


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    name: str = "record"


class Opaque:
    def __init__(self, x):
        self.x = x

    def to(self, device):
        return Opaque(self.x.to(device))


def batches():
    return [{"x": torch.full((2,), float(number))} for number in range(COUNT)]


def computed(cuda, transform=None):
    seen = []
    for batch in Prefetcher(batches(), "cuda:1", device_transform=transform):
        batch["x"].read(seen)
    cuda.synchronize()
    return seen


@pytest.mark.parametrize("favour", ["compute", "copy"])
def test_the_step_reads_each_batch_whatever_the_schedule(monkeypatch, favour):
    cuda = SimulatedCuda(monkeypatch, favour)
    assert computed(cuda) == list(range(COUNT))
    assert computed(cuda, lambda batch: {"x": batch["x"] * 2}) == list(range(0, 2 * COUNT, 2))


@pytest.mark.parametrize(("guard", "favour"), [("_wait_for", "compute"), ("_keep_alive", "copy")])
def test_without_the_wait_or_record_stream_the_step_reads_wrong_data(monkeypatch, guard, favour):
    monkeypatch.setattr(Transfer, "_keep_pace", lambda _: None)  # It makes the race rare, not impossible.
    with monkeypatch.context() as guarded:
        assert computed(SimulatedCuda(guarded, favour)) == list(range(COUNT))
    monkeypatch.setattr(Transfer, guard, lambda *_: None)
    assert computed(SimulatedCuda(monkeypatch, favour)) != list(range(COUNT))


def test_forty_epochs_use_one_side_stream_and_never_device_0(monkeypatch):
    cuda = SimulatedCuda(monkeypatch)
    prefetcher = Prefetcher(batches()[:3], "cuda:1")
    assert sum(len(list(prefetcher)) for _ in range(40)) == 120
    assert sum(len(list(Prefetcher(batches()[:3], "cuda:1", depth=n % 2))) for n in range(40)) == 120
    assert len(cuda.side_streams) == 1
    assert cuda.touched == {1}


def test_a_loader_for_the_current_gpu_keeps_its_threads_there(monkeypatch):
    cuda = SimulatedCuda(monkeypatch)
    torch.cuda.set_device(1)
    assert len(list(Loader(Numbers(8), 2, num_workers=2, worker_type="thread", device="cuda"))) == 4
    assert cuda.touched == {1}


@pytest.mark.parametrize(("paced", "blocks"), [(True, range(1, 2 + 4)), (False, [COUNT])])
def test_a_host_that_runs_ahead_takes_no_more_device_memory(monkeypatch, paced, blocks):
    cuda = SimulatedCuda(monkeypatch, "copy")
    if not paced:
        monkeypatch.setattr(Transfer, "_keep_pace", lambda _: None)
    assert computed(cuda) == list(range(COUNT)) and cuda.blocks in blocks


def test_a_slice_pins_its_own_bytes_and_a_subclass_stays(monkeypatch):
    cuda, column = SimulatedCuda(monkeypatch), torch.rand(100, 1000)[:, :2]
    assert torch.equal(pin(column), column) and cuda.pinned_bytes == 800
    assert pin(torch.ones(1).expand(3)).tolist() == [1, 1, 1]
    assert pin(torch.ones(2, 3, 4).permute(2, 0, 1)).stride() == (1, 12, 4)
    boxes = pin(tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYXY", canvas_size=(8, 9)))
    assert type(boxes) is tv_tensors.BoundingBoxes and boxes.canvas_size == (8, 9) and boxes.is_pinned()


def test_samples_are_collated_into_pinned_memory(monkeypatch):
    cuda, seen = SimulatedCuda(monkeypatch), []
    for batch in Prefetcher(Loader(Numbers(8), 2, num_workers=2, worker_type="thread"), "cuda:1"):
        batch.read(seen)
    cuda.synchronize()
    assert (seen, cuda.pinning_copies, cuda.pinned_bytes, cuda.touched) == ([0, 2, 4, 6], 0, 8 * 12, {1})


def test_no_event_outlives_a_run_and_a_forked_child_destroys_none(monkeypatch):
    cuda, device = SimulatedCuda(monkeypatch), torch.device("cuda:0")
    monkeypatch.setattr(stats, "_MAX_STEPS_TO_SAMPLE", 1)
    prefetcher = Prefetcher(batches(), device)
    assert len(list(prefetcher)) == COUNT
    gc.collect()
    cuda.synchronize()
    cuda.free.clear()
    gc.collect()
    assert cuda.live_events == 0
    events = [Event(cuda.current_stream(device))]
    cuda.synchronize()
    if not (child := os.fork()):
        events.clear()
        os._exit(cuda.live_events != 1)
    assert os.waitpid(child, 0)[1] == 0


def test_no_event_has_a_weak_reference(monkeypatch):
    """torch 2.11 and 2.12 crash on one."""
    cuda = SimulatedCuda(monkeypatch)
    assert computed(cuda) == list(range(COUNT))
    assert len(cuda.weak_references) > COUNT
    assert not any(cuda.weak_references)


def test_device_depth_is_bounded_apart_from_host_depth(monkeypatch):
    cuda, read = SimulatedCuda(monkeypatch), []
    source = (read.append(batch) or batch for batch in batches())
    with Prefetcher(source, "cuda:0", depth=8, device_depth=2) as prefetcher:
        held = next(iter(prefetcher))
        until(lambda: len(read) == 1 + 8 + 2 and cuda.live == 3)
    assert (cuda.most_live, len(read), held["x"].device.type) == (3, 11, "cuda")


def test_what_record_stream_cannot_cover_is_moved_on_the_consumers_stream(monkeypatch):
    cuda = SimulatedCuda(monkeypatch)
    batch = [torch.ones(2), torch.ones(2).to_sparse(), Opaque(torch.ones(2))]
    ((dense, sparse, opaque, scaled),) = Prefetcher([batch], "cuda:0", device_transform=lambda b: [*b, b[0] * 2])
    on_side = [tensor.block.stream in cuda.side_streams for tensor in (dense, sparse, opaque.x, scaled)]
    assert on_side == [True, False, False, False]


class Holder:
    def __init__(self, x):
        self.x = x


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (Holder, lambda result: result.x),
        (Slotted, lambda result: result.x),
        (lambda x: {"deep": [Holder([Holder(x)])]}, lambda result: result["deep"][0].x[0].x),
        (lambda x: lambda: x, lambda result: result()),
    ],
)
def test_a_tensor_inside_an_unknown_object_is_recorded_on_the_compute_stream_or_made_there(monkeypatch, wrap, unwrap):
    cuda = SimulatedCuda(monkeypatch)
    results = list(Prefetcher(batches(), "cuda:0", device_transform=lambda batch: wrap(batch["x"] * 2)))
    compute, blocks = cuda.current_stream(torch.device("cuda:0")), [unwrap(result).block for result in results]
    assert [block.stream is compute or compute in block.users for block in blocks] == [True] * COUNT


def test_plain_values_in_a_result_leave_the_transform_on_the_side_stream(monkeypatch):
    cuda = SimulatedCuda(monkeypatch)
    extras = [np.zeros(2), np.float32(1), Path("a.jpg"), torch.float32, range(2), 1j]
    results = list(Prefetcher(batches(), "cuda:0", device_transform=lambda batch: [batch["x"] * 2, *extras]))
    assert all(result[0].block.stream in cuda.side_streams for result in results)


def test_containers_keep_their_types_and_the_source_is_untouched():
    x = torch.ones(2)
    batch = collections.OrderedDict(
        pair=Pair(x, 3), record=Record(x), rows=[(x, "text"), None], opaque=Opaque(x),
        lists=collections.defaultdict(list, a=x), user=collections.UserDict(a=x),
    )  # fmt: skip
    (moved,) = Prefetcher([batch], "meta")
    assert [type(value) for value in moved.values()] == [type(value) for value in batch.values()]
    assert type(moved) is collections.OrderedDict and moved["lists"].default_factory is list
    tensors = [moved[key].x for key in ("pair", "record", "opaque")] + [moved[key]["a"] for key in ("lists", "user")]
    assert all(tensor.is_meta for tensor in [*tensors, moved["rows"][0][0]])
    assert (moved["pair"].y, moved["record"].name, moved["rows"][0][1]) == (3, "record", "text")
    assert batch["record"].x is x and batch["user"]["a"] is x


def test_a_batch_takes_one_event(monkeypatch):
    cuda = SimulatedCuda(monkeypatch)
    kept = list(Prefetcher(batches(), "cuda:0"))  # Freeing a batch would make one of the allocator's.
    assert cuda.events - cuda.timed_events == len(kept) + 1  # A pass begins with a wait for the compute stream.


def test_a_small_batch_takes_no_event_of_its_own_and_no_side_stream(monkeypatch):
    cuda = SimulatedCuda(monkeypatch, small_batch_bytes=9)
    assert computed(cuda) == list(range(COUNT))
    assert (cuda.events - cuda.timed_events, cuda.side_streams) == (0, [])


@pytest.mark.parametrize(("queued_work", "idle"), [(5.0, 0.0), (1.0, 2.0)])
def test_waits_are_sampled_and_count_only_while_the_gpu_has_no_work(monkeypatch, queued_work, idle):
    cuda, device, stats = SimulatedCuda(monkeypatch), torch.device("cuda:0"), StageStats()
    waits, stream = GpuWaits(device, stats), cuda.current_stream(device)
    for step in range(200):
        start = cuda.time
        stream.work.append(lambda start=start: setattr(cuda, "time", start + queued_work))
        waits.begin(is_first=not step)
        stream.work.append(lambda start=start: setattr(cuda, "time", max(cuda.time, start + 3.0)))
        waits.end(3.0, is_first=not step)
        cuda.synchronize()
    waits.settle()
    assert stats.wait_seconds == pytest.approx(200 * idle)
    assert cuda.events < 100
