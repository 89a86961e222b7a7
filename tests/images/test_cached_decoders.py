"""Pillow, OpenCV and torchvision give what they would have given, and decode a file once."""

import io
import os
import sys
import types
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import torchvision.io
from PIL import Image
from torchvision import transforms as v1

from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._cache.cache import ImageCache
from lit_prefetch.images._fusing.loader_fusing import Fusing
from tests.helpers import encode, picture, run
from tests.images import chains, every_format
from tests.images.test_fuse import facts
from tests.selection import extra

# Their frames come from one decoder that must see each of them in turn.
ANIMATED = {"AVIF frames", "WEBP frames"}


@pytest.fixture
def fusing():
    fusing = Fusing(cache=ImageCache("100MB"))
    yield fusing
    fusing.release()


def fetched(fusing, function):
    with fusing.fetch():
        return function()


def lookups(fusing):
    return tuple(fusing.cache.table.lookups())


def saved(name, seed=0, size=(90, 120)):
    picture(*size, seed).save(name)
    return name


@pytest.mark.slow
@pytest.mark.parametrize("fuse", [True, extra(False)])
def test_every_format_of_pillow(fuse):
    whole = {name for name in every_format.files() if "," not in name}
    of_plugins = {name for name in whole if not Image.SAVE[name.split()[0]].__module__.startswith("PIL.")}
    assert whole - every_format.compare_all(every_format.files(), fuse) <= ANIMATED | of_plugins


def test_random_chains_of_calls():
    cache = ImageCache("100MB")
    chains.compare(1200, 30_000, cache)
    assert cache.table.lookups().hits > 500


@pytest.mark.slow
@pytest.mark.parametrize("files", [" RGB", extra("")])
def test_an_older_pillow(older_pillow, files):
    version, env = older_pillow
    text = run("-m", "tests.images.every_format", 600, files, env=env).stdout
    assert f"Pillow {version} agrees" in text
    assert "'PNG RGB'" not in text


def loaded(path):
    image = Image.open(path)
    image.load()
    return image


def in_memory(path):
    return np.fromfile(path, np.uint8)


DECODERS = {
    "Pillow": lambda path: Image.open(path).convert("RGB"),
    "Pillow's load": loaded,
    "imread": lambda path: cv2.imread(path),
    "imread, grey": lambda path: cv2.imread(path, flags=cv2.IMREAD_GRAYSCALE),
    "imread, reduced": lambda path: cv2.imread(path, cv2.IMREAD_REDUCED_COLOR_2),
    "imdecode": lambda path: cv2.imdecode(in_memory(path), cv2.IMREAD_UNCHANGED),
    "read_image": lambda path: torchvision.io.read_image(path),
    "decode_image": lambda path: torchvision.io.decode_image(path, "GRAY", apply_exif_orientation=True),
    "by format": lambda path: (torchvision.io.decode_png if "png" in path else torchvision.io.decode_jpeg)(
        torch.from_numpy(in_memory(path))
    ),
}


def erase(image):
    if isinstance(image, Image.Image):
        image.paste(0, (0, 0, 50, 50))
    else:
        image[...] = 0


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("decode", DECODERS.values(), ids=DECODERS)
def test_a_file_is_decoded_once_and_edits_stay_out_of_the_cache(fusing, decode, name):
    expected = facts(decode(saved(name)))
    for _ in range(3):
        with fusing.fetch():
            image = decode(name)
            assert facts(image) == expected
            erase(image)
    assert lookups(fusing) == (2, 1)


@pytest.mark.parametrize("decode", DECODERS.values(), ids=DECODERS)
def test_a_changed_file_is_never_served_stale(fusing, decode):
    for seed in range(3):
        saved("a.jpg", seed)
        os.utime("a.jpg", (0, 0))
        assert facts(fetched(fusing, lambda: decode("a.jpg"))) == facts(decode("a.jpg"))


def test_decoders_and_their_options_have_entries_of_their_own(fusing):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture().save("a.jpg", exif=exif)
    for decode in [*DECODERS.values()] * 2:
        assert facts(fetched(fusing, lambda decode=decode: decode("a.jpg"))) == facts(decode("a.jpg"))


def test_a_copy_of_a_file_shares_its_entry(fusing):
    data = Path(saved("a.jpg")).read_bytes()
    for source in ("a.jpg", io.BytesIO(data)):
        fetched(fusing, lambda source=source: Image.open(source).convert("RGB"))
    assert lookups(fusing) == (1, 1)


def test_sixteen_bits_and_an_alpha_channel(fusing):
    cv2.imwrite("a.png", np.random.default_rng(0).integers(0, 65536, (20, 30, 4), np.uint16))
    for decode in [lambda: cv2.imread("a.png", -1), lambda: torchvision.io.decode_image("a.png")] * 2:
        assert facts(fetched(fusing, decode)) == facts(decode())
    assert lookups(fusing) == (2, 2)


@pytest.mark.parametrize("kind", ["GIF", "WEBP"])
def test_torchvisions_other_formats(fusing, kind):
    data = torch.frombuffer(bytearray(encode(picture(), kind)), dtype=torch.uint8)
    for _ in range(2):
        for name in ("decode_image", f"decode_{kind.lower()}"):
            with fusing.fetch():
                image = getattr(torchvision.io, name)(data)
            assert facts(image) == facts(getattr(torchvision.io, name)(data))
    assert lookups(fusing) == (2, 2)


def test_a_function_that_a_module_imported_from_cv2(fusing, monkeypatch):
    script = types.ModuleType("script")
    exec("from cv2 import imread\ndef load(path):\n    return imread(path)", vars(script))
    monkeypatch.setitem(sys.modules, "script", script)
    path = saved("a.jpg")
    for _ in range(2):
        fetched(fusing, lambda: script.load(path))
    assert lookups(fusing) == (1, 1)
    assert script.imread is cv2.imread
    assert isinstance(cv2.imread, types.BuiltinFunctionType)


def test_bad_files_get_the_decoders_own_answer_every_time(fusing):
    Path("bad.jpg").write_bytes(encode(picture())[:200])
    for _ in range(2):
        with fusing.fetch():
            assert cv2.imread("bad.jpg") is None
            assert cv2.imread("missing.jpg") is None
            with pytest.raises(RuntimeError):
                torchvision.io.decode_image("bad.jpg")
            with pytest.raises(cv2.error):
                cv2.imdecode(np.zeros(0, np.uint8), 1)
    assert fusing.cache.used == 0


def test_a_decoder_can_be_scripted_during_a_fetch(fusing):
    data = torch.from_numpy(in_memory(saved("a.png")))
    scripted = fetched(fusing, lambda: torch.jit.script(torchvision.io.decode_png))
    assert facts(scripted(data)) == facts(torchvision.io.decode_png(data))


def test_nothing_is_cached_outside_a_fetch(fusing):
    fetched(fusing, int)
    for decode in DECODERS.values():
        decode(saved("a.jpg"))
    assert lookups(fusing) == (0, 0)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_a_resize_of_the_whole_image_is_kept_in_place_of_it(fusing, name):
    saved(name, size=(600, 800))
    pipeline = v1.Compose([v1.Resize(60), v1.RandomCrop(40), v1.RandomHorizontalFlip()])
    for seed in range(4):
        torch.manual_seed(seed)
        image = fetched(fusing, lambda: pipeline(Image.open(name).convert("RGB")))
        torch.manual_seed(seed)
        assert facts(image) == facts(pipeline(Image.open(name).convert("RGB")))
    assert lookups(fusing) == (3, 1)
    assert 60 * 80 * 3 < fusing.cache.used < 60 * 80 * 3 + 2000


def test_of_a_resize_that_is_cropped_at_its_centre_only_the_centre_is_kept(fusing):
    saved("a.jpg", size=(600, 800))
    central = v1.Compose([v1.Resize(60), v1.CenterCrop(40)])
    elsewhere = v1.Compose([v1.Resize(60), lambda image: image.crop((1, 2, 41, 42))])
    wider = v1.Compose([v1.Resize(60), v1.CenterCrop((40, 50))])
    used = []
    for pipeline in (central, central, elsewhere, wider, central):
        image = fetched(fusing, lambda pipeline=pipeline: pipeline(Image.open("a.jpg").convert("RGB")))
        assert facts(image) == facts(pipeline(Image.open("a.jpg").convert("RGB")))
        used.append(fusing.cache.used // 1000)
    assert lookups(fusing) == (3, 2)
    assert used == [4, 4, 19, 19, 19]  # 4,800 bytes for the centre, and 14,400 for all of the resize.


def test_a_file_that_is_resized_to_random_sizes_is_kept_whole(fusing):
    saved("a.jpg", size=(300, 400))
    for side in range(50, 60):
        image = fetched(fusing, lambda side=side: Image.open("a.jpg").resize((side, side)))
        assert facts(image) == facts(Image.open("a.jpg").resize((side, side)))
    assert lookups(fusing) == (8, 2)


def test_without_the_kernel(fusing, monkeypatch):
    monkeypatch.setenv("LIT_PREFETCH_KERNEL", "pillow")
    cpu_backend.cache_clear()
    saved("a.jpg")
    for _ in range(2):
        image = fetched(fusing, lambda: Image.open("a.jpg").convert("RGB").resize((30, 20)))
        assert facts(image) == facts(Image.open("a.jpg").convert("RGB").resize((30, 20)))
    cpu_backend.cache_clear()
    assert lookups(fusing) == (1, 1)
