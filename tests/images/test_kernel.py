"""The kernel gives Pillow's bytes, on its AVX2 path, its portable path and without it."""

import io
import itertools
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms import v2

from lit_prefetch import DataError, Loader, read_image
from lit_prefetch.datasets import ImageFolder, ImageRecords
from lit_prefetch.images import CenterCrop, ImageTransform, Normalize, RandomResizedCrop, Resize, View, Views
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images.decode import Encoded
from lit_prefetch.images.picture import Picture
from lit_prefetch.images.view import FILTERS
from tests.helpers import encode, picture, plain, run
from tests.images.test_read_image import tagged
from tests.images.views import noise, random_view


@pytest.fixture(params=["auto", "portable", "pillow"])
def path(request, monkeypatch):
    monkeypatch.setenv("LIT_PREFETCH_KERNEL", request.param)
    cpu_backend.cache_clear()
    assert (cpu_backend().operations is None) == (request.param == "pillow"), cpu_backend().name
    yield request.param
    cpu_backend.cache_clear()


@pytest.fixture
def without_pillows_decode(path, monkeypatch):
    if path != "pillow":
        monkeypatch.setattr(Encoded, "pillow", lambda *_, **__: pytest.fail("the kernel refused a sound file"))


def by_pillow(image, view):
    def flipped(part):
        part = ImageOps.mirror(part) if view.flip else part
        return ImageOps.flip(part) if view.upside_down else part

    box = image.crop((view.left, view.top, view.left + view.width, view.top + view.height))
    box = (flipped(box) if view.flips_first else box).resize(view.scaled[::-1], FILTERS[view.interpolation])
    row, column = view.window
    box = box.crop((column, row, column + view.size[1], row + view.size[0]))
    return np.asarray(box if view.flips_first else flipped(box))


def assert_pillows(data, count, seed=0):
    image, rng = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"), random.Random(seed)
    for number in range(count):
        views, source = [random_view(rng, image.size[::-1]) for _ in range(1 + number % 2)], Encoded(data, "x")
        for view, pixels in zip(views, Picture(source if number % 5 else source.decode()).cut(views), strict=True):
            assert np.array_equal(pixels, by_pillow(image, view)), view


@pytest.mark.slow
@pytest.mark.parametrize("subsampling", [0, 1, 2, "grey"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 3}], ids=str)
def test_every_kind_of_jpeg(without_pillows_decode, subsampling, options):
    for size in ((131, 203), (3, 2), (17, 5), (520, 4)):
        image = noise(*size).convert("L") if subsampling == "grey" else noise(*size)
        more = {} if subsampling == "grey" else {"subsampling": subsampling}
        assert_pillows(encode(image, **options, **more), 120 if size[1] > 9 else 15)


@pytest.mark.parametrize("factors", [0x411111, 0x121111])
def test_unusual_subsampling(without_pillows_decode, factors):
    cv2 = pytest.importorskip("cv2")
    assert_pillows(
        cv2.imencode(".jpg", np.array(noise(90, 110)), [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factors])[1].tobytes(), 60
    )


@pytest.mark.slow
@pytest.mark.parametrize(("orientation", "kind"), list(itertools.product(range(1, 9), ("JPEG", "PNG"))))
def test_every_orientation(path, orientation, kind):
    assert_pillows(tagged(orientation, kind, noise(70, 93)), 40, orientation)


@pytest.mark.slow
def test_the_photos(without_pillows_decode, real_data):
    for number, file in enumerate(
        sorted([*real_data.glob("photos/*/*/*"), *real_data.glob("images/progressive/*.jpg")])
    ):
        assert_pillows(file.read_bytes(), 2, number)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"subsampling": n} for n in range(3)] + [{"progressive": True}], ids=str)
@pytest.mark.parametrize("shrink", [2, 4, 8])
def test_a_reduced_region_is_that_of_pillows_reduced_decode(without_pillows_decode, options, shrink):
    data, rng = encode(noise(304, 200), **options), random.Random(0)
    reduced = Image.open(io.BytesIO(data))
    reduced.draft(None, (200 // shrink, 304 // shrink))
    for _ in range(60):
        view = random_view(rng, reduced.size[::-1])
        full = View(*(shrink * number for number in view[:4]), *view[4:])
        assert np.array_equal(Picture(Encoded(data, "x"), shrink).cut([full])[0], by_pillow(reduced, view))


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("damage", ["cut", "restarted", "other end", "junk inside", "early end"])
def test_damage_gives_pillows_result_or_an_error_whichever_rows_are_wanted(path, progressive, damage):
    whole = encode(noise(120, 120), progressive=progressive)
    half = whole[: len(whole) // 2]
    data = {
        "cut": half,
        "restarted": half + whole,
        "other end": whole[:-2] + bytes(64),
        "junk inside": half + bytes(40) + whole[len(half) + 40 :],
        "early end": half + b"\xff\xd9",
    }[damage]
    try:
        expected = Image.open(io.BytesIO(data)).convert("RGB")
    except OSError:
        expected = None
    for view in (View(top, 0, 8, 8, (4, 4), (4, 4)) for top in (0, 112)):
        if expected is None:
            with pytest.raises(DataError, match="x is"):
                Picture(Encoded(data, "x")).cut([view])
        else:
            assert np.array_equal(Picture(Encoded(data, "x")).cut([view])[0], by_pillow(expected, view))


def test_other_data_in_place_of_the_end_marker(path):
    whole = encode(picture())
    assert np.array_equal(read_image(whole[:-2] + b"\0" * 64), read_image(whole))


def test_a_pillow_that_resizes_otherwise_is_used_in_the_kernels_place(monkeypatch, caplog):
    real = Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda *args: ImageOps.invert(real(*args)))
    cpu_backend.cache_clear()
    try:
        assert_pillows(encode(noise(20, 20)), 9)
        assert cpu_backend().operations is None
    finally:
        cpu_backend.cache_clear()
    assert caplog.text.count("does not give the pixels of Pillow") == 1


@pytest.mark.parametrize("interpolation", FILTERS)
def test_the_crops_are_torchvisions(path, folder, interpolation):
    mode = v2.InterpolationMode(interpolation)
    for ours, theirs in (
        (Resize(24, interpolation=interpolation), [v2.Resize(24, mode)]),
        (Resize((9, 70), interpolation=mode), [v2.Resize((9, 70), mode)]),
        (CenterCrop(32, 41, interpolation=interpolation), [v2.Resize(41, mode), v2.CenterCrop(32)]),
    ):
        expected = v2.Compose([*theirs, v2.PILToTensor()])(Image.open(folder / "cat/1.jpg"))
        assert torch.equal(ImageFolder(folder, ours)[1][0], expected)


def test_a_run_of_rows_gives_what_single_samples_give(path, folder):
    for transform in (RandomResizedCrop(16), Views([RandomResizedCrop(16), CenterCrop(8), RandomResizedCrop(16)])):
        data = ImageFolder(folder, transform)
        one_by_one = Loader(data, 5, True, seed=0, collate_fn=torch.utils.data.default_collate)
        assert plain(list(Loader(data, 5, True, seed=0, num_workers=2))) == plain(list(one_by_one))


def test_views_share_one_decode_and_normalize_takes_their_list(folder, monkeypatch):
    kernel, decodes = cpu_backend(), []
    real = kernel.run
    monkeypatch.setattr(
        kernel, "run", lambda plans, outs: decodes.extend(type(p.source) for p in plans) or real(plans, outs)
    )
    views, _ = next(iter(Loader(ImageFolder(folder, Views([RandomResizedCrop(16)] * 2 + [Resize((8, 8))])), 4)))
    assert decodes == [bytes] * 4
    assert not torch.equal(views[0], views[1])
    assert [(x.dtype, x.shape[-1]) for x in Normalize()(views)] == [(torch.float32, side) for side in (16, 16, 8)]
    assert [x.dtype for x in Normalize()(list(views[0]))] == [torch.float32] * 4
    decodes.clear()
    ImageFolder(folder, Views([RandomResizedCrop(16), np.array, CenterCrop(8)]))[0]
    assert decodes.count(bytes) == 1


def test_images_of_different_sizes_are_named(folder):
    with pytest.raises(DataError, match=r"\(3, 8, 12\) in sample 0 but shape \(3, 8, 11\) in sample 1"):
        list(Loader(ImageFolder(folder, Resize(8)), 4))


@pytest.mark.parametrize(
    "view",
    [View(0, 0, 61, 9, (4, 4), (4, 4)), View(-1, 0, 9, 9, (4, 4), (4, 4)), View(0, 0, 9, 9, (4, 4), (5, 4)),
     View(0, 0, 9, 9, (10**6,) * 2, (10**6,) * 2), View(0, 0, 9, 9, (4, 4), (4, 4), interpolation="best")],
)  # fmt: skip
def test_a_wrong_view_is_refused_before_any_allocation(view):
    class Fixed(ImageTransform):
        def views(self, size):
            return [view]

    with pytest.raises(ValueError, match=r"within|limit|interpolation"):
        ImageRecords([(encode(picture()), 0)], Fixed())[0]


@pytest.mark.slow
def test_a_short_fuzz_under_the_sanitizers():
    assert "no finding" in run("-m", "tests.images.fuzz", "--rounds", 4000).stdout
