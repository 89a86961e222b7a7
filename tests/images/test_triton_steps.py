"""The kernels of the augmentations give Pillow's bytes. They run under Triton's interpreter."""

import functools

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

from lit_prefetch import Prefetcher
from lit_prefetch.images._augmentations import (
    KINDS,
    Blend,
    Blur,
    Hue,
    ResizePass,
    Stretch,
    apply_all,
    shift,
    sizes_along,
)
from lit_prefetch.images._backends import gpu, step_check
from lit_prefetch.images._backends.pillow import finish_rows
from lit_prefetch.images._backends.triton import jobs
from lit_prefetch.images._context import stock_libraries
from lit_prefetch.images._fusing import wrappers
from lit_prefetch.images._fusing.deferred import lazy_of
from lit_prefetch.images._fusing.recording import start
from lit_prefetch.images._plan import Rectangle, RowPlan
from tests.helpers import encode, picture
from tests.images import chains, scripts
from tests.images.stand_ins import using
from tests.images.test_recording import compare
from tests.images.test_triton_backend import OnlyAllocating, Poisoned
from tests.selection import extra

pytestmark = pytest.mark.usefixtures("forked")
SAME_BYTES = torch.arange(256, dtype=torch.uint8).repeat(3)


def through_the_kernels(pixels, chains_of_steps, **tuning):
    """Return N x H x W x 3 bytes, a row for each chain."""
    rows = [RowPlan(0, pixels.shape[:2], tuple(steps), 0, ()) for steps in chains_of_steps]
    size = sizes_along(rows[0].size, rows[0].steps)[-1]
    out = torch.empty(len(rows), *size, 3, dtype=torch.uint8)
    views = torch.from_numpy(pixels.flatten())
    Poisoned(**tuning).finish(jobs.compile_rows(rows), views, SAME_BYTES, out.permute(0, 3, 1, 2))
    return out.numpy()


def through_pillow(pixels, chains_of_steps):
    return np.stack([apply_all(Image.fromarray(pixels), steps) for steps in chains_of_steps])


def recording_chains(rounds, check_image=lambda image: None):
    with wrappers.patches.applied(), start.patches.applied():
        return chains.compare(rounds, 30_000, gpu_steps=KINDS, check_image=check_image)


def test_recorded_chains_of_calls_give_pillows_results_on_the_cpu():
    assert recording_chains(1200).recorded_calls > 1000


@pytest.mark.slow
def test_recorded_chains_of_calls_give_pillows_results_through_the_kernels():
    kinds = set()

    def check(image):
        lazy = lazy_of(image)
        if lazy is not None and lazy.planned().steps:
            source, view, steps = lazy.planned()
            with stock_libraries():
                pixels = source.cut(view)
                assert np.array_equal(through_the_kernels(pixels, [steps]), through_pillow(pixels, [steps])), steps
            kinds.update(step.kind for step in steps)

    recording_chains(250, check)
    assert kinds == KINDS


@pytest.mark.slow
def test_a_hue_shift_of_many_colours():
    colours = (np.arange(1 << 18, dtype="<u4") * 2654435761).view(np.uint8).reshape(512, 512, 4)[..., 1:].copy()
    steps = [[Hue(0)], [Hue(201)], [Blend("colour", 1.7)]]
    assert np.array_equal(through_the_kernels(colours, steps, augment_tile=1 << 18), through_pillow(colours, steps))


@pytest.mark.parametrize("interpolation", [extra("bilinear"), "bicubic"])
def test_a_resize_with_many_outputs_or_many_taps(interpolation):
    pixels = np.array(picture(3, 900))
    steps = [
        [ResizePass((3, width), interpolation), ResizePass((3, 40), interpolation)] for width in (1, 37, 899, 1700)
    ]
    assert np.array_equal(through_the_kernels(pixels, steps), through_pillow(pixels, steps))


def test_flat_images_and_narrow_ranges():
    steps = [[Stretch("autocontrast")], [Stretch("equalize")], [Blend("contrast", 0.3)]]
    for low, high in [(0, 1), (255, 256), (7, 9), (0, 26), (3, 100), (9, 231)]:
        pixels = np.random.default_rng(0).integers(low, high, (70, 61, 3), np.uint8)
        assert np.array_equal(through_the_kernels(pixels, steps), through_pillow(pixels, steps))


def test_rows_of_other_sizes_and_lengths_in_several_parts(monkeypatch):
    monkeypatch.setattr(jobs, "SCRATCH_PIXELS", 3000)
    pixels = np.array(picture(20, 30))
    larger = [shift((40, 50), -9, -9, b"abc"), Stretch("equalize"), shift((20, 30), 3, 4)]
    steps = [[], larger, [Hue(9)], [], [Blend("contrast", 2), Blur(1, 2)], larger[1:]]
    assert len(jobs.compile_rows([RowPlan(0, (20, 30), tuple(row), 0, ()) for row in steps]).parts) > 2
    assert np.array_equal(through_the_kernels(pixels, steps, augment_tile=256), through_pillow(pixels, steps))


@pytest.mark.parametrize("dtype", step_check.INTEGERS.values())
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_tables_and_rectangles(dtype, layout):
    values = torch.randint(0, 256, (3000,)).to(dtype)
    views = torch.from_numpy(np.array(picture(18, 11)).flatten())
    overlapping = (Rectangle(1, 5, 2, 9, 1600, 28, 7, 1), Rectangle(3, 9, 0, 4, 5, 1, 0, 0))
    whole = Rectangle(0, 9, 0, 11, 2000, 99, 11, 1)
    rows = [
        RowPlan(0, (9, 11), (), 0, overlapping),
        RowPlan(0, (0, 0), (), 0, (whole,)),
        RowPlan(99, (9, 11), (), 768, ()),
    ]
    found, expected = (torch.empty(3, 3, 9, 11, dtype=dtype, memory_format=layout) for _ in range(2))
    Poisoned().finish(jobs.compile_rows(rows), views, values, found)
    finish_rows(rows, views.numpy(), values.numpy(), expected.numpy())
    assert torch.equal(found, expected)


def test_the_self_check_names_the_kinds_that_are_exact(monkeypatch):
    assert gpu.gpu_steps(Poisoned()) == KINDS
    monkeypatch.setattr(Hue, "apply", lambda step, image: image)
    assert gpu.gpu_steps(Poisoned()) == KINDS - {"hue"}
    monkeypatch.setattr(Poisoned, "launch", lambda *_, **__: None)
    assert "self-check failed" in gpu.gpu_steps(Poisoned())


def test_the_self_check_notices_the_arithmetic_of_another_pillow(monkeypatch):
    in_integers, rounding = jobs._stretches_in_integers(), jobs._blend_rounding()
    monkeypatch.setattr(jobs, "_stretches_in_integers", lambda: not in_integers)
    monkeypatch.setattr(jobs, "_blend_rounding", lambda: 0.5 - rounding)
    assert KINDS - gpu.gpu_steps(Poisoned()) == {"autocontrast", "brightness", "contrast", "colour", "filter"}


@pytest.mark.parametrize("batch_size", [2, 200])
def test_the_launches_depend_only_on_the_longest_chain(batch_size):
    jitter = transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)
    transform = transforms.Compose([scripts.SMALL, jitter, scripts.FLOATS, transforms.RandomErasing()])
    loader = DataLoader(scripts.Files([encode(picture(30, 40))] * batch_size, transform), batch_size, num_workers=1)
    with using(OnlyAllocating()) as backend:
        list(Prefetcher(loader, "cpu", decode="gpu"))
    # Those of the decoder, two for each of four steps, and one to begin and one to end.
    assert 13 < backend.launches <= 13 + 2 * 4 + 2


@pytest.mark.slow
def test_a_script_through_all_kernels():
    files = [encode(picture(20, 24, seed), subsampling=0) for seed in range(5)] + [encode(picture(20, 24), "PNG")]
    erasing = transforms.RandomErasing(value="random")
    steps = [transforms.RandomResizedCrop(12), transforms.RandAugment(), scripts.FLOATS, erasing]
    dataset = scripts.Files(files, transforms.Compose(steps))
    assert compare(functools.partial(DataLoader, dataset, 6, num_workers=1)).gpu_images == 10
