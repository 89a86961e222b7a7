"""Inside a fetch, Pillow and torchvision give what they always give."""

import copy
import io
import os
import pickle
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter, ImageOps
from PIL.JpegImagePlugin import JpegImageFile
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from lit_prefetch.images._backends import cpu
from lit_prefetch.images._backends.c import binding
from lit_prefetch.images._backends.c.operations import Operations
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._context import TENSOR_OPERATIONS, Operation, current
from lit_prefetch.images._fusing import self_checks
from lit_prefetch.images._fusing.deferred import lazy_of
from lit_prefetch.images._fusing.wrappers import fetching
from tests.helpers import ROOT, encode, picture, run
from tests.images import chains
from tests.images.test_fuse import STATS, classic, facts, outcome
from tests.images.views import noise

PILLOW_OPERATIONS = set(Operation) - set(TENSOR_OPERATIONS)
PHOTO = encode(picture(90, 120))


def opened():
    return Image.open(io.BytesIO(PHOTO)).convert("RGB")


def both_ways(function):
    """Gives the counters, once the results are found equal."""
    expected = outcome(lambda _: function(), None)
    with fetching() as fetch:
        assert outcome(lambda _: function(), None) == expected
    return fetch.stats


@pytest.fixture
def unchecked(monkeypatch):
    """The kernel is chosen, and each operation checked, anew."""
    monkeypatch.setattr(self_checks, "_verdicts", {})
    cpu_backend.cache_clear()
    yield
    cpu_backend.cache_clear()


@pytest.mark.parametrize(("path", "seed"), [("auto", 0), ("portable", 10_000)])
def test_random_chains_of_calls(unchecked, monkeypatch, path, seed):
    monkeypatch.setenv("LIT_PREFETCH_KERNEL", path)
    assert set(chains.compare(1200, seed).done) == PILLOW_OPERATIONS


@pytest.mark.slow
def test_random_chains_on_an_older_pillow(older_pillow):
    version, env = older_pillow
    text = run("-m", "tests.images.chains", 1200, 20_000, env=env).stdout
    assert f"Pillow {version} and the native kernel" in text
    assert all(repr(operation.value) in text for operation in PILLOW_OPERATIONS)


def test_hsv_on_every_colour():
    colours = np.arange(1 << 24, dtype="<u4").view(np.uint8).reshape(-1, 4)[:, :3].tobytes()

    def converted():
        pairs = (("RGB", "HSV"), ("HSV", "RGB"))
        return [hash(Image.frombytes(old, (4096, 4096), colours).convert(new).tobytes()) for old, new in pairs]

    assert set(both_ways(converted).done) == {Operation.TO_HSV, Operation.FROM_HSV}


def test_metadata_after_each_step(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(90, 120).save("tagged.jpg", exif=exif, dpi=(300, 300), comment="a comment")

    def described():
        images = [Image.open("tagged.jpg")]
        for step in (
            lambda image: image.convert("RGB"),
            lambda image: image.crop((3, 4, 100, 80)),
            lambda image: image.resize((50, 60)),
            ImageOps.mirror,
        ):
            images.append(step(images[-1]))
        images[2].info["added"] = 1
        assert ["added" in image.info for image in images] == [False, False, True, False, False]
        kinds = [(type(x), isinstance(x, JpegImageFile), x.format, getattr(x, "filename", None)) for x in images]
        return (
            kinds,
            [(x.mode, x.size, dict(x.info), dict(x.getexif())) for x in images],
            ImageOps.exif_transpose(images[-1]),
        )

    assert both_ways(described).done[Operation.FLIP] == 1


def phone_photo(orientation, kind):
    more_images = [picture(30, 40)] if kind == "MPO" else []
    image = Image.open(io.BytesIO(chains.phone_photo(picture(90, 120), orientation, more_images)))
    assert image.format == kind
    return image


@pytest.mark.parametrize("kind", ["JPEG", "MPO"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_phone_photo_is_loaded_turned_and_cut_in_one_decode(orientation, kind):
    def cut():
        image = phone_photo(orientation, kind)
        image.load()
        upright = ImageOps.exif_transpose(image).convert("RGB")
        result = ImageOps.mirror(upright.crop((5, 7, 80, 70)).resize((30, 20)))
        assert current.fetch is None or lazy_of(result).planned().source.picture.file() is not None
        return result, result.info

    assert both_ways(cut).done[Operation.DECODE] == 1


def test_load_gives_its_pixel_access_to_a_caller_that_takes_it():
    def pixels():
        images = [phone_photo(1, "JPEG") for _ in range(3)]
        access = images[0].load()
        found = []
        found.extend(map(type(images[1]).load, images[1:]))
        return [each[3, 4] for each in (access, *found)]

    assert not both_ways(pixels).done[Operation.DECODE]


def _after_the_file_is_closed():
    with open("photo.jpg", "rb") as file:
        return Image.open(file).convert("RGB")


def _after_the_image_is_left():
    with Image.open("photo.jpg") as image:
        return image.convert("RGB")


def _after(change):
    def load():
        image = Image.open("photo.jpg")
        converted = image.convert("RGB")
        change(image)
        return converted

    return load


def _crop_of_a_closed_image():
    image = Image.open("photo.jpg").convert("RGB")
    part = image.crop((1, 2, 99, 80))
    image.close()
    return part


@pytest.mark.parametrize(
    "load",
    [
        _after_the_file_is_closed,
        _after_the_image_is_left,
        _after(lambda image: image.close()),
        _after(lambda image: image.paste(0, (0, 0, 50, 50))),
        _after(lambda _: picture(seed=1).save("photo.jpg")),
        _after(lambda _: os.remove("photo.jpg")),
        _crop_of_a_closed_image,
    ],
)
def test_the_pixels_are_those_that_the_file_had_at_convert(load):
    def transformed():
        Path("photo.jpg").write_bytes(PHOTO)
        return classic(v1)(load())

    assert both_ways(transformed).done[Operation.DECODE] == 1


def test_the_file_is_closed_at_convert_and_a_closed_one_gives_pillows_error():
    Path("photo.jpg").write_bytes(PHOTO)
    with fetching():
        image = Image.open("photo.jpg")
        file = image.fp
        image.convert("RGB")
        assert file.closed

    def too_late():
        with open("photo.jpg", "rb") as file:
            image = Image.open(file)
        return image.convert("RGB")

    assert not both_ways(too_late).done


USES = {
    "asarray": np.asarray,
    "tobytes": lambda image: image.tobytes("raw", "BGR") + image.tobytes(),
    "save": lambda image: encode(image, "PNG"),
    "getpixel": lambda image: image.getpixel((3, 4)),
    "histogram": lambda image: image.histogram(),
    "load": lambda image: image.load()[3, 4],
    "im": lambda image: image.im.getpixel((3, 4)),
    "equal": lambda image: (image == image.copy(), image == opened()),
    "pickle": lambda image: pickle.loads(pickle.dumps(image)),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "blend": lambda image: Image.blend(image, ImageOps.flip(image), 0.3),
    "another thread": lambda image: ThreadPoolExecutor(1).submit(np.asarray, image).result(),
}


@pytest.mark.parametrize("use", USES)
def test_every_use_of_a_deferred_image(use):
    def used():
        images = opened(), opened().crop((1, 2, 60, 70)), opened().resize((30, 40)), ImageOps.mirror(opened())
        assert [lazy_of(image) is not None for image in images] == [current.fetch is not None] * 4
        return [USES[use](image) for image in images]

    assert both_ways(used).done[Operation.DECODE] >= 4


def test_nothing_deferred_outlives_a_fetch_that_fails():
    with pytest.raises(KeyError), fetching():
        kept = opened().crop((0, 0, 9, 9))
        raise KeyError
    assert facts(kept) == facts(opened().crop((0, 0, 9, 9)))


def test_another_thread_gets_pillows_own_work():
    found = []
    with fetching() as fetch:
        thread = threading.Thread(target=lambda: found.append(lazy_of(opened())))
        thread.start()
        thread.join()
    assert found == [None]
    assert not fetch.stats.done


@pytest.fixture
def decodes(monkeypatch):
    """The size of each view that the kernel cuts from a file."""
    kernel, sizes = cpu_backend(), []
    both_ways(lambda: classic(v1)(opened()))  # The self-checks come first.
    real = kernel.run

    def run(plans, outs):
        views = [view for plan in plans if type(plan.source) is bytes for view in plan.views]
        sizes.extend((view.out_height, view.out_width) for view in views)
        return real(plans, outs)

    monkeypatch.setattr(kernel, "run", run)
    monkeypatch.setattr(current, "several_views", False)
    return sizes


def test_decode_crop_resize_and_flip_are_one_call(decodes):
    both_ways(lambda: np.asarray(ImageOps.mirror(opened().crop((5, 5, 80, 70)).resize((40, 30)).crop((1, 1, 21, 11)))))
    assert decodes == [(10, 20)]


def test_a_file_with_several_views_is_decoded_whole_and_once(decodes):
    def views(count):
        image = opened()
        return [np.asarray(image.crop((number, 0, number + 9, 9))) for number in range(count)]

    both_ways(lambda: [views(count) for count in (3, 3, 3, 1, 1)])
    whole, part = (90, 120), (9, 9)
    assert decodes == [part, whole, whole, whole, whole, part]


def test_a_crop_past_pillows_limit_warns_as_it_does(monkeypatch):
    with fetching():
        image = opened()
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 3000)
        with pytest.warns(Image.DecompressionBombWarning):
            image.crop((0, 0, 60, 60))


def byte_images():
    pixels = torch.from_numpy(np.array(noise(20, 30)))
    images = [pixels.permute(2, 0, 1), pixels.permute(2, 0, 1).contiguous(), pixels[::2].permute(2, 0, 1)]
    images += [pixels[:1].permute(2, 0, 1), pixels[..., :1].permute(2, 0, 1), pixels.permute(2, 0, 1)[None]]
    return images + [tv_tensors.Image(image) for image in images]


def test_conversion_to_floats():
    array = np.array(noise(20, 30))
    pictures = [opened, lambda: noise(9, 1), lambda: noise(9, 9).convert("L"), lambda: noise(9, 9).convert("HSV")]
    pictures += [lambda value=value: value for value in (array, array[::2], array[..., 0], array / 2, "text")]
    work = [both_ways(lambda make=make: v1.ToTensor()(make())) for make in pictures]
    for image in byte_images():
        for dtype in (torch.float32, torch.float16, torch.uint8):
            steps = (v1.ConvertImageDtype(dtype), v2.ToDtype(dtype, scale=True), v2.ToDtype(dtype))
            work += [both_ways(lambda step=step, image=image: step(image)) for step in steps]
    assert sum(each.done[Operation.TO_FLOATS] for each in work) == 6


def test_another_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        assert not both_ways(lambda: classic(v1)(opened())).done[Operation.TO_FLOATS]
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("mean", "std", "native"),
    [
        (*STATS, True),
        ([0.5], [2], True),
        (torch.tensor(STATS[0]), torch.tensor(STATS[1], dtype=torch.float64), True),
        (np.array(STATS[0]), [-1, 1e-20, 3], True),
        (0.5, 0.5, False),
        (STATS[0], [1, 0, 1], False),
        (STATS[0], [1, 1e-60, 1], False),
        ([1, 2], [1, 2], False),
        (torch.ones(3, 1, 1), [float("nan")] * 3, False),
    ],
)
def test_normalization(mean, std, native):
    done = 0
    for image in byte_images():
        for function in (v1.functional.normalize, v2.functional.normalize):
            for inplace in (False, True):

                def normalized(image=image, function=function, inplace=inplace):
                    floats = v2.functional.to_dtype(image, scale=True)
                    result = function(floats, mean, std, inplace)
                    return result, floats, result is floats

                done += both_ways(normalized).done[Operation.NORMALIZE]
    assert bool(done) == native


@pytest.mark.parametrize(
    ("mean", "std", "is_ours"),
    [
        ((0.1307,), (0.3081,), True),
        ([-0.0], [-3], True),
        (torch.tensor([0.1], dtype=torch.float64), np.array([1e-20]), True),
        (0.5, 0.5, False),
        ([0.5], [0], False),
        (*STATS, False),
    ],
)
def test_normalization_of_a_grey_image(mean, std, is_ours):
    floats = torch.randn(1, 37, 41)
    floats[0, 0, :4] = torch.tensor([-0.0, 0.0, float("inf"), 1e-42])
    for image in (floats, floats.mT, floats[:, ::2, 1:], floats.permute(1, 2, 0).contiguous().permute(2, 0, 1)):
        stats = both_ways(lambda image=image: (v1.functional.normalize(image, mean, std), image))
        assert bool(stats.done[Operation.NORMALIZE]) == is_ours
    for other in (floats.half(), floats.double(), floats.long(), floats[0], floats[None]):
        assert not both_ways(lambda other=other: v1.functional.normalize(other, mean, std)).done[Operation.NORMALIZE]


def test_a_gradient_and_a_resizable_result():
    def graded():
        return v1.functional.normalize(torch.ones(3, 4, 4, requires_grad=True), *STATS).grad_fn is not None

    both_ways(graded)
    both_ways(lambda: v1.ToTensor()(opened()).resize_(4, 90, 120)[:3])


def test_a_model_that_normalizes_compiles_while_the_wrappers_are_in_place():
    image = torch.rand(3, 8, 8)
    expected = v1.Normalize(*STATS)(image)
    with fetching():
        assert torch.equal(torch.jit.script(v1.Normalize(*STATS))(image), expected)
        compiled = torch.compile(v2.Normalize(*STATS), backend="eager", fullgraph=True)
        assert torch.equal(compiled(image), expected)


def everything():
    image = ImageOps.mirror(opened().crop((1, 1, 100, 80)).resize((70, 60)))
    image = image.filter(ImageFilter.GaussianBlur(1)).filter(ImageFilter.SMOOTH).convert("HSV").convert("RGB")
    image = image.rotate(5, Image.Resampling.BILINEAR).rotate(5, Image.Resampling.BICUBIC)
    return v1.Normalize(*STATS)(v1.ToTensor()(image))


@pytest.mark.parametrize(
    ("method", "refused"),
    [
        ("blur", {Operation.BLUR}),
        ("filter3", {Operation.FILTER}),
        ("to_hsv", {Operation.TO_HSV}),
        ("from_hsv", {Operation.FROM_HSV}),
        ("affine", {Operation.BILINEAR, Operation.BICUBIC}),
        ("look_up", {Operation.TO_FLOATS}),
        ("normalize", {Operation.NORMALIZE}),
    ],
)
def test_an_operation_that_differs_is_left_to_the_library(unchecked, monkeypatch, method, refused):
    real = getattr(Operations, method)

    def wrong(self, first, *rest):
        if method == "normalize":
            return real(self, first, rest[0], [0.5] * 6, *rest[2:])
        return real(self, np.ascontiguousarray(first[::-1]), *rest)

    monkeypatch.setattr(Operations, method, wrong)
    work = both_ways(everything)
    assert set(Operation) - set(work.done) == refused
    assert {self_checks.failure_of(operation) for operation in refused} <= set(work.declined)


def test_the_self_checks_draw_nothing_and_all_pass(unchecked):
    assert set(both_ways(everything).done) == set(Operation)


def test_the_self_checks_notice_fused_multiply_adds(unchecked, monkeypatch):
    """Pillow may be compiled with them, as on ARM. They change very few pixels, so a trial must be made to find one."""
    if "fma" not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip("this is no x86 CPU with FMA")
    sources = [source for source in Path(binding.__file__).parent.glob("*.c") if source.name != "jpeg.c"]
    flags = "-O2 -mfma -ffp-contract=fast -shared -fPIC -o libkernel.so".split()
    subprocess.run(["gcc", *flags, *sources, "-lm"], check=True)
    contracted = Operations(binding.load("libkernel", Path.cwd()), portable=False)
    monkeypatch.setattr(cpu_backend(), "operations", contracted)
    refused = set(Operation) - set(both_ways(everything).done)
    assert refused >= {Operation.FILTER, Operation.BILINEAR, Operation.BICUBIC}


def test_without_the_decoder_the_rest_is_native(unchecked, monkeypatch, caplog):
    monkeypatch.setattr(cpu, "load", lambda name: binding.load(name, *[Path.cwd()] * (name == "libdecoder")))
    work = both_ways(everything)
    assert set(Operation) - set(work.done) == {Operation.DECODE, Operation.CROP}
    assert "without its JPEG decoder (it was not built)" in cpu_backend().name
    assert caplog.text.count("JPEG decoder is not in use") == 1


@pytest.mark.slow
def test_the_kernel_builds_without_libjpegs_headers():
    Path("jpeglib.h").write_text("#error there is no such header")
    command = ["setup.py", "-q", "build_ext", "--build-lib", Path("lib").absolute(), "--build-temp", Path.cwd()]
    run(*command, cwd=ROOT, env={"CPATH": str(Path.cwd())})
    assert [path.name.partition(".")[0] for path in Path("lib").rglob("*.so")] == ["libkernel"]


def test_without_the_kernel_nothing_is_fused(unchecked, monkeypatch):
    monkeypatch.setenv("LIT_PREFETCH_KERNEL", "pillow")
    work = both_ways(everything)
    assert not work.done
    assert "images go through Pillow, as LIT_PREFETCH_KERNEL asks" in work.declined
