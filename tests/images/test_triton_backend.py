"""The GPU's kernels: their bytes under Triton's interpreter, their compiled code, and their memory."""

import dataclasses
import json
import math
import random
import struct
import weakref

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from lit_prefetch import Loader, Prefetcher
from lit_prefetch.datasets import ImageRecords
from lit_prefetch.images import CenterCrop, RandomResizedCrop, Resize, View, Views
from lit_prefetch.images._backends import self_check
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._backends.pillow import PillowBackend
from lit_prefetch.images._backends.triton.jpeg_header import read_header
from lit_prefetch.images._plan import empty_outputs, plan_of_views
from lit_prefetch.images.decode import Encoded
from tests.helpers import run
from tests.images import jpegs
from tests.images.stand_ins import using
from tests.images.test_fuse import facts
from tests.images.views import random_view
from tests.selection import extra

pytest.importorskip("triton", "3.6")
from lit_prefetch.images._backends.triton import backend, resize


class Poisoned(backend.TritonBackend):
    """Scratch memory starts as noise, so that reading what nothing wrote shows."""

    def __init__(self, **changes):
        tuning = dataclasses.replace(backend.FOR_INTERPRETER, **changes)
        super().__init__(torch.device("cpu"), self_check.pass_order(), tuning)
        self.launches = 0

    def empty(self, size, dtype=torch.int32):
        return super().empty(size, dtype).view(torch.uint8).random_(256, generator=torch.Generator()).view(dtype)

    def launch(self, *arguments, **options):
        self.launches += 1
        super().launch(*arguments, **options)


def plan_for(data, views_of):
    image = Encoded(data, "the file")
    return plan_of_views(data, image.size, image.orientation, 1, views_of(image.size))


def results(backend, plans):
    outs = list(map(empty_outputs, plans))
    done = backend.run(plans, outs)
    return [
        [out.tobytes() for out in its_outs] if is_done else None for its_outs, is_done in zip(outs, done, strict=True)
    ]


def small(size):
    return [View(0, 0, *size, (9, 11), (9, 11))]


@pytest.mark.slow
@pytest.mark.parametrize("make", [cpu_backend, Poisoned])
def test_each_backend_gives_the_references_bytes(make):
    rng = random.Random(0)
    files = jpegs.for_the_gpu(np.random.default_rng(0), 29, 35)
    plans = [plan_for(data, lambda size: [random_view(rng, size) for _ in range(rng.randint(1, 3))]) for data in files]
    expected = results(PillowBackend(), plans)
    assert None not in expected
    assert results(make(), plans) == expected


@pytest.mark.slow
def test_programs_that_share_a_file_agree_and_a_file_that_does_not_settle_is_left():
    plans = [plan_for(jpegs.jpeg(jpegs.textured(np.random.default_rng(0), 32, 40), "4:4:4", quality=60), small)]
    assert results(Poisoned(lanes=8, spread=3, pixel_tile=256, dct_tile=16), plans) == results(PillowBackend(), plans)
    assert results(Poisoned(lanes=8, turns=1), plans) == [None]


@pytest.mark.slow
def test_a_batch_past_the_budget_is_decoded_in_parts_and_a_file_past_it_on_the_cpu(monkeypatch):
    rng = np.random.default_rng(0)
    sizes = [(16, 24), (24, 16), (300, 300), (8, 8), (16, 16), (9, 9)]
    images = [Image.new("RGB", size, tuple(rng.integers(256, size=3).tolist())) for size in sizes]
    data = ImageRecords([(jpegs.jpeg(image, restart_marker_blocks=1), 0) for image in images], Resize((8, 8)))
    monkeypatch.setattr(backend, "SCRATCH_BYTES", 150_000)
    loader = Loader(data, 6, num_workers=2)
    with using(Poisoned()) as poisoned:
        assert facts(list(Prefetcher(loader, "cpu", decode="gpu"))) == facts(list(Loader(data, 6)))
    assert loader._source.fusings[0].stats.cpu_images == {"too large": 1}
    assert poisoned.launches == 3 * 13


def test_a_lanczos_weight_near_a_tie_leaves_its_file_to_the_cpu(monkeypatch):
    data = jpegs.jpeg(Image.new("RGB", (8, 8)))
    plans = [
        plan_for(data, lambda _, name=name: [View(0, 0, 8, 8, (7, 9), (7, 9), False, name)])
        for name in ("lanczos", "bicubic")
    ]
    monkeypatch.setattr(resize._TIE_MARGIN, "value", 0.1)
    assert [result is not None for result in results(Poisoned(), plans)] == [False, True]


def test_our_sines_move_a_weight_by_far_less_than_the_margin():
    import triton
    import triton.language as tl

    @triton.jit
    def sincs(values, out):
        tl.store(out + tl.arange(0, 4096), resize._sinc(tl.load(values + tl.arange(0, 4096))))

    values = torch.rand(4096, dtype=torch.float64) * 3
    values[:7] = torch.arange(7) / 2
    sincs[(1,)](values, out := torch.empty_like(values))
    theirs = [math.sin(math.pi * x) / (math.pi * x) if x else 1.0 for x in values.tolist()]
    # Two sincs make a weight.
    assert 2 * np.abs(out.numpy() - theirs).max() * 2**22 < resize._TIE_MARGIN.value / 10


def test_tables_that_are_equal_leave_the_phase_out_of_a_lanes_state():
    rng = np.random.default_rng(0)
    assert [read_header(jpegs.with_equal_tables(rng, 0x22, table)).period for table in (0, 1)] == [1, 1]
    assert read_header(jpegs.jpeg(jpegs.textured(rng, 8, 8))).period == 6


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.most = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result) and result.is_meta:
            self.live[result.untyped_storage()] = result.untyped_storage().nbytes()
            self.most = max(self.most, sum(self.live.values()))
        return result


class OnlyAllocating(backend.TritonBackend):
    def __init__(self):
        super().__init__(torch.device("meta"), self_check.pass_order(), backend.Tuning())
        self.launches, self.peaks = 0, []

    def launch(self, *_, **__):
        self.launches += 1

    def _queue(self, part, *rest):
        with Allocations() as allocations:
            super()._queue(part, *rest)
        self.peaks.append((allocations.most, part.bytes_needed))
        return torch.zeros(len(part.file_table), dtype=torch.int32)


@pytest.mark.parametrize("sampling", ["4:4:4", "4:2:0", "grey"])
@pytest.mark.parametrize("transform", [CenterCrop(224), Views([RandomResizedCrop(224, interpolation="lanczos")] * 4)])
def test_a_batch_of_12_megapixel_photos_keeps_to_the_budget(sampling, transform):
    photo = jpegs.jpeg(jpegs.textured(np.random.default_rng(0), 3000, 4000, 200), sampling)
    with using(OnlyAllocating()) as allocating:
        list(Prefetcher(Loader(ImageRecords([(photo, 0)] * 32, transform), 32), "cpu", decode="gpu"))
    assert len(allocating.peaks) > 1
    for most, estimate in allocating.peaks:
        assert estimate / 2 < most <= estimate <= backend.SCRATCH_BYTES


@pytest.mark.parametrize("batch_size", [1, 1000])
def test_the_launches_do_not_depend_on_the_batch_size_or_the_views(batch_size):
    photo = jpegs.jpeg(jpegs.textured(np.random.default_rng(0), 60, 80))
    data = ImageRecords([(photo, 0)] * batch_size, Views([RandomResizedCrop(16)] * 2 + [CenterCrop(8)]))
    with using(OnlyAllocating()) as allocating:
        list(Prefetcher(Loader(data, batch_size), "cpu", decode="gpu"))
    assert allocating.launches <= 16


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [extra(75), extra(80), 90])
def test_every_launch_compiles_to_exact_arithmetic(gpu, tmp_path):
    """The interpreter accepts code that the compiler refuses, and shows no fused or approximate operation."""
    done = run(
        "-m", "tests.images.compile_ahead", gpu, env={"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    )
    variants = list(map(json.loads, done.stdout.splitlines()))
    by_name = {variant["kernel"]: variant for variant in variants}
    assert len(variants) == 16
    assert {variant["gpu"] for variant in variants} == {gpu}
    assert {variant["spilled bytes"] for variant in variants} == {0}
    arithmetic = {name for variant in variants for name in variant["float arithmetic"]}
    assert arithmetic == {f"{name}.rn.f{bits}" for name in ("add", "sub", "mul", "div") for bits in (32, 64)} - {
        "sub.rn.f32"
    }
    assert f"0d{struct.pack('>d', 1 / 6).hex().upper()}" in by_name["run_jobs"]["doubles"]
    for constant in (math.pi, 1 / 6, 1 / 506):
        assert f"0d{struct.pack('>d', constant).hex().upper()}" in by_name["plan_weights"]["doubles"]
    assert by_name["settle"]["barriers"] >= 2
    assert by_name["settle"]["layout changes"] == by_name["write_coefficients"]["layout changes"] == 0
