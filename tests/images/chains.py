"""Random chains of Pillow calls, with and without the wrappers. Results, errors and warnings must be the same.

Usage: python -m tests.images.chains [ROUNDS] [SEED]
"""

import functools
import io
import pickle
import random
import sys
import warnings

import numpy as np
import PIL
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torchvision.transforms import functional

from lit_prefetch.images._augmentations import KINDS
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._context import FusionStats, UsingCache
from lit_prefetch.images._fusing import opened_files, wrappers
from lit_prefetch.images._fusing.recording import start

BUILT_IN_FILTERS = "CONTOUR DETAIL EDGE_ENHANCE EDGE_ENHANCE_MORE EMBOSS FIND_EDGES SHARPEN SMOOTH BLUR".split()
ENHANCERS = [ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color, ImageEnhance.Sharpness]
WRONG = [None, -1, 0, 2.5, "a", (1,), (0, 0), (-3, 4), (3, 2, 1, 0), [4, 4], float("nan"), np.array([5, 6])]


def phone_photo(image, orientation, more_images=()):
    """With more images it is an MPO file. Pillow 10.3 damages one if it adds the EXIF block itself."""
    options = {"save_all": True, "append_images": list(more_images)} if more_images else {}
    image.save(file := io.BytesIO(), "MPO" if more_images else "JPEG", **options)
    exif = Image.Exif()
    exif[0x0112] = orientation
    block = exif.tobytes()
    return b"\xff\xd8\xff\xe1" + (len(block) + 2).to_bytes(2, "big") + block + file.getvalue()[2:]


@functools.cache
def files():
    found = []
    for number, size in enumerate([(1, 1), (3, 2), (2, 90), (37, 53), (61, 83), (120, 75)]):
        # Few values make results that lie exactly between two bytes.
        values = np.random.default_rng(number).integers(0, 256, (*size, 3), np.uint8)
        for image in map(Image.fromarray, (values, values // 52 * 51)):
            jpegs = [{"subsampling": n} for n in range(3)] + [{"progressive": True}, {"dpi": (9, 9), "comment": "a"}]
            saves = [(image, "JPEG", options) for options in jpegs] + [(image.convert("L"), "JPEG", {})]
            saves += [(image, "PNG", {})] * 3 + [(image, "PNG", {"transparency": (0, 0, 0)}), (image, "BMP", {})]
            for saved, kind, options in saves:
                saved.save(file := io.BytesIO(), kind, **options)
                found.append(file.getvalue())
            for others in ([], [image.resize((9, 7)) if number % 2 else image.convert("L")]):
                found.append(phone_photo(image, 2 + len(found) // 13 % 7, others))
    return found


def _box(rng, image):
    slack = rng.choice([0, 0, 0, 0, 3])
    left, right = sorted(rng.randint(-slack, image.width + slack) for _ in range(2))
    top, bottom = sorted(rng.randint(-slack, image.height + slack) for _ in range(2))
    kind = rng.choice([int, int, np.int64, lambda edge: edge + rng.choice([0.5, 0.3])])
    return rng.choice([tuple, list])(map(kind, (left, top, right + 1, bottom + 1)))


def _size(rng, image):
    return tuple(rng.choice([side, side, 1, rng.randint(1, 40), rng.randint(1, 130)]) for side in image.size)


def _resample(rng):
    return rng.choice([Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, 2, 3, 1, 0, 4])


def _fill(rng):
    return rng.choice([None, None, (1, 2, 3), 0, 70_000, "teal", (1, 2, 3, 4), (300, -1, 0), (9,)])


def _matrix(rng):
    nudge = rng.choice([lambda: rng.uniform(-0.5, 0.5), lambda: rng.randint(-3, 3) / 10, lambda: 0])
    return [1 + nudge(), nudge(), 20 * nudge(), nudge(), 1 + nudge(), 20 * nudge()]


def _radius(rng):
    return rng.choice([0, 1, 2, rng.uniform(0.1, 2), rng.uniform(0.1, 2), rng.uniform(0, 20)])


def _blurred(image, radius):
    if 0 in image.size:  # Pillow 10.3 reads out of bounds there, and may crash.
        return image
    return image.filter(ImageFilter.GaussianBlur(radius))


def _kernel(rng):
    number = rng.choice([lambda: rng.randint(-3, 9), lambda: rng.uniform(-1, 2)])
    return ImageFilter.Kernel((3, 3), [number() for _ in range(9)], rng.choice([None, 1, 7, -2.5]), number())


def _shifted_hue(rng, image):
    hue, *rest = image.convert("HSV").split()
    shift = rng.randrange(256)
    return Image.merge("HSV", (hue.point(lambda value: (value + shift) % 256), *rest)).convert("RGB")


def _in_place(change):
    def step(rng, image):
        change(rng, image)
        return image

    return step


def _load(rng, image):
    image.load()


def _wrong_call(rng, image):
    name = rng.choice(["convert", "crop", "resize", "transpose", "filter", "transform", "copy"])
    return getattr(image, name)(*rng.choices(WRONG, k=rng.randint(0, 2)))


GEOMETRY = [
    lambda rng, image: image.convert("RGB"),
    lambda rng, image: image.copy(),
    lambda rng, image: image.crop(_box(rng, image)),
    lambda rng, image: image.resize(_size(rng, image), _resample(rng)),
    lambda rng, image: image.resize(size=list(_size(rng, image))),
    lambda rng, image: image.transpose(rng.choice([0, 1, 3, *Image.Transpose])),
]
NATIVE = [
    lambda rng, image: _blurred(image, _radius(rng)),
    lambda rng, image: _blurred(image, (_radius(rng), _radius(rng))),
    lambda rng, image: image.filter(getattr(ImageFilter, rng.choice(BUILT_IN_FILTERS))),
    lambda rng, image: image.filter(_kernel(rng)),
    lambda rng, image: image.rotate(rng.uniform(-180, 180), _resample(rng), rng.random() < 0.3, fillcolor=_fill(rng)),
    lambda rng, image: image.transform(_size(rng, image), 0, _matrix(rng), _resample(rng), fillcolor=_fill(rng)),
    lambda rng, image: ImageEnhance.Sharpness(image).enhance(rng.uniform(0, 2)),
    _shifted_hue,
]
AUGMENTATIONS = [
    lambda rng, image: rng.choice(ENHANCERS)(image).enhance(rng.choice([0, 1, 0.6, 1.1, -2, rng.uniform(0, 2)])),
    lambda rng, image: rng.choice([ImageOps.autocontrast, ImageOps.equalize, ImageOps.invert])(image),
    lambda rng, image: ImageOps.solarize(ImageOps.posterize(image, rng.randint(1, 8)), rng.randrange(257)),
    lambda rng, image: image.point([rng.uniform(-20, 280) for _ in range(256)] * rng.choice([3, 3, 1])),
    lambda rng, image: ImageOps.expand(image, rng.choice([2, (1, 0), (0, 1, 2, 3), -1, (1,), [1, 2]]), _fill(rng)),
    lambda rng, image: image.convert("L").convert("RGB"),
    lambda rng, image: functional.adjust_hue(image, rng.choice([0.5, -0.5, 0, 0.7, rng.uniform(-0.5, 0.5)])),
    lambda rng, image: functional.rgb_to_grayscale(image, rng.choice([3, 3, 1, 2])),
    lambda rng, image: Image.blend(image.filter(ImageFilter.DETAIL), rng.choice([image, image.copy()]), 0.3),
]
OTHERS = [
    lambda rng, image: image.convert(rng.choice(["L", "HSV", "RGBA", "P"])),
    lambda rng, image: image.resize(_size(rng, image), 2, rng.choice([None, (0, 0, 1, 1)]), rng.choice([None, 2.0])),
    lambda rng, image: ImageEnhance.Color(image).enhance(1.5),
    lambda rng, image: ImageOps.exif_transpose(image),
    lambda rng, image: Image.fromarray(np.asarray(image)),
    lambda rng, image: pickle.loads(pickle.dumps(image)),
    _in_place(lambda rng, image: image.thumbnail(_size(rng, image))),
    _in_place(lambda rng, image: image.draft("RGB", (9, 9))),
    _in_place(lambda rng, image: image.paste(0, (0, 0, 5, 5))),
    _in_place(lambda rng, image: image.info.update(note=rng.random())),
    _in_place(lambda rng, image: image.close() if rng.random() < 0.3 else image.load()),
    _in_place(_load),
    _in_place(lambda rng, image: image.seek(rng.randrange(3))),
    _wrong_call,
]


def _facts(image):
    try:
        return type(image), image.mode, image.size, image.info, image.format, image.tobytes()
    except ValueError as error:  # It is closed.
        return str(error)


def _chain(seed, check_image=lambda image: None):
    """Any earlier image may be the input of the next step, and a few of them outlive the chain."""
    rng, errors = random.Random(seed), []
    images = [Image.open(io.BytesIO(rng.choice(files())))]
    if rng.random() < 0.2:
        images[0].load()
    if rng.random() < 0.2:
        images.append(ImageOps.exif_transpose(images[0]))
    elif rng.random() < 0.7:
        images.append(images[0].convert("RGB"))
    for _ in range(rng.randint(1, 8)):
        step = rng.choice(
            rng.choice([GEOMETRY, GEOMETRY, GEOMETRY, NATIVE, NATIVE, AUGMENTATIONS, AUGMENTATIONS, OTHERS])
        )
        try:
            images.append(step(rng, images[-1] if rng.random() < 0.8 else rng.choice(images)))
        except Exception as error:
            errors.append((len(images), type(error), str(error)))
    check_image(images[-1])
    return errors, _facts(images[-1]), rng.sample(images, min(2, len(images)))


def compare(rounds, first_seed=0, cache=None, gpu_steps=None, check_image=lambda image: None):
    """Gives the counters of what was fused. Small images go to the kernel too.

    `check_image` gets the last image of each chain, before anything has read it.
    """
    total, usual = FusionStats(), opened_files.FEWEST_PIXELS
    opened_files.FEWEST_PIXELS = 1
    try:
        for seed in range(first_seed, first_seed + rounds):
            with warnings.catch_warnings(record=True) as stock_warnings:
                warnings.simplefilter("always", UserWarning)
                *expected, kept_by_stock = _chain(seed)
            fetching = wrappers.fetching(gpu_steps=gpu_steps)
            with warnings.catch_warnings(record=True) as our_warnings, UsingCache(cache), fetching as fetch:
                warnings.simplefilter("always", UserWarning)
                *found, kept = _chain(seed, check_image)
            assert found == expected, f"seed {seed}"
            assert list(map(_facts, kept)) == list(map(_facts, kept_by_stock)), f"seed {seed}"
            assert [str(w.message) for w in our_warnings] == [str(w.message) for w in stock_warnings], f"seed {seed}"
            total.add(fetch.stats)
    finally:
        opened_files.FEWEST_PIXELS = usual
    return total


if __name__ == "__main__":
    work = compare(*map(int, sys.argv[1:] or [2000]))
    with wrappers.patches.applied(), start.patches.applied():
        print("Recorded:", compare(*map(int, sys.argv[1:] or [2000]), gpu_steps=KINDS).recorded_calls)
    print(f"Pillow {PIL.__version__} and {cpu_backend().name} agree.")
    print("Fused:", {operation.value: count for operation, count in work.done.items()})
    print("Declined:", dict(work.declined))
