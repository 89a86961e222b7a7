"""Files of every format that Pillow can write, used in many ways, with and without a cache. Nothing may differ.

Usage: python -m tests.images.every_format [ROUNDS OF RANDOM CHAINS] [PART OF THE FILES' NAMES]
"""

import functools
import io
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import PIL
from PIL import Image, ImageFile, ImageOps, ImageSequence, PngImagePlugin

from lit_prefetch._adapters import libraries
from lit_prefetch.images._cache.cache import ImageCache
from lit_prefetch.images._fusing.loader_fusing import Fusing
from tests.images import chains

MODES = ("RGB", "L", "RGBA", "P", "1", "LA", "CMYK", "I;16", "I", "F")
# Pillow cannot read the first two, and needs Ghostscript for EPS. An ICNS file has icons of up to 1024 x 1024.
LEFT_OUT = {"PDF", "PALM", "EPS", "ICNS"}
# Pillow decodes these slowly, in Python, so their images are smaller.
SLOW = {"DDS", "QOI"}


def _image(seed, mode="RGB", shape=(48, 64)):
    values = np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)
    image = Image.fromarray(values)
    return Image.fromarray(values[..., 0].astype(np.uint16) * 200) if mode == "I;16" else image.convert(mode)


def _turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif.tobytes()


def _with_text():
    text = PngImagePlugin.PngInfo()
    text.add_text("title", "a photo")
    return text


def _ways_to_save():
    Image.init()
    libraries.register_pillow_plugins()
    for kind in sorted(set(Image.SAVE) - LEFT_OUT):
        for mode in MODES:
            yield f"{kind} {mode}", mode, kind, {}
        yield f"{kind} turned", "RGB", kind, {"exif": _turned()}
        if kind in Image.SAVE_ALL:
            yield f"{kind} frames", "RGB", kind, {"save_all": True, "append_images": [_image(1), _image(2)]}
    for compression in ("tiff_lzw", "tiff_adobe_deflate", "jpeg", "packbits"):
        yield f"TIFF {compression}", "RGB", "TIFF", {"compression": compression}
        yield f"TIFF {compression} turned", "RGB", "TIFF", {"compression": compression, "exif": _turned()}
    yield "JPEG progressive", "RGB", "JPEG", {"progressive": True}
    yield "WEBP lossless", "RGB", "WEBP", {"lossless": True}
    yield "TGA runs", "RGB", "TGA", {"compression": "tga_rle"}
    yield "PNG text", "RGB", "PNG", {"pnginfo": _with_text()}
    yield "PNG transparent", "P", "PNG", {"transparency": 3}
    yield "GIF transparent", "P", "GIF", {"transparency": 3}


@functools.cache
def files():
    """By name. Each is there whole, cut short, and with damage in its middle."""
    found = {}
    for seed, (name, mode, kind, options) in enumerate(_ways_to_save()):
        shape = (32, 44) if kind in SLOW else (48, 64)
        file = io.BytesIO()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                _image(seed, mode, shape).save(file, kind, **options)
        except Exception:  # The format lacks this mode.
            continue
        data = file.getvalue()
        found[name] = data
        if mode == "RGB":
            middle = len(data) * 2 // 3
            found[f"{name}, cut short"] = data[:middle]
            found[f"{name}, damaged"] = data[:middle] + bytes(40) + data[middle + 40 :]
    return found


def _loaded(image):
    access = image.load()
    return image, access and access[3, 5]


def _edited(image):
    image.load()
    before = image.copy()
    image.paste(0, (0, 0, 9, 9))
    return before, image


def _drafted(image):
    image.draft("L", (16, 12))
    return image.convert("RGB"), image


def _lenient_for_a_moment(image):
    before = ImageFile.LOAD_TRUNCATED_IMAGES
    ImageFile.LOAD_TRUNCATED_IMAGES = True
    try:
        converted = image.convert("RGB")
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = before
    return converted.resize((10, 10))


def _second_frame_first(image):
    image.seek(1)
    second = image.copy()
    image.seek(0)
    return second, image


def _thumbnail(image):
    image.thumbnail((20, 20))
    return image


def _in_a_block(image):
    with image:
        converted = image.convert("RGB")
    return converted.resize((30, 20)).crop((2, 2, 20, 18)), image.fp is None


USES = {
    "lenient for a moment": _lenient_for_a_moment,
    "convert": lambda image: (image.convert("RGB"), image),
    "resize": lambda image: image.convert("RGB").resize((32, 24), Image.Resampling.BILINEAR),
    "resize in its mode": lambda image: image.resize((32, 24)),
    "crop": lambda image: image.crop((3, 4, 40, 30)),
    "array": np.asarray,
    "load": _loaded,
    "edit": _edited,
    "draft": _drafted,
    "upright": ImageOps.exif_transpose,
    "frames": lambda image: [frame.copy() for frame in ImageSequence.Iterator(image)],
    "second frame first": _second_frame_first,
    "thumbnail": _thumbnail,
    "with": _in_a_block,
}


def _facts(value):
    if isinstance(value, list | tuple):
        return [_facts(item) for item in value]
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes() if value.ndim else None
    if isinstance(value, Image.Image):
        pixels = value.tobytes()
        return type(value), value.mode, value.size, repr(value.info), value.getpalette(), value.readonly, pixels
    return value


def outcome(use, source):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            result = _facts(use(Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)))
        except Exception as error:
            result = (type(error), str(error).split(" <")[0])
    # A file may be opened twice. Python shows the same warning once.
    return result, {str(warning.message) for warning in caught if warning.category is UserWarning}


def compare(name, source, fuse=True, size="10MB"):
    """Give the hits of the second round of uses."""
    fusing = Fusing(fuse, cache=ImageCache(size))
    hits = 0
    expected = {}
    try:
        for lenient in (False, True, False):
            ImageFile.LOAD_TRUNCATED_IMAGES = lenient
            before = fusing.cache.table.lookups()
            for use_name, use in USES.items():
                if (use, lenient) not in expected:
                    expected[use, lenient] = outcome(use, source)
                with fusing.fetch():
                    assert outcome(use, source) == expected[use, lenient], f"{name}: {use_name}"
            hits = fusing.cache.table.lookups().since(before).hits
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = False
        fusing.release()
    return hits


def compare_all(names, fuse=True):
    """Give the names of the whole files that the cache answered for, from memory and from disk."""
    answered = set()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "image")
        for name in names:
            data = files()[name]
            path.write_bytes(data)
            if fuse and " RGB" in name:
                compare(name, data, fuse, "2kB")  # This holds what is noted about a file, but not its pixels.
            compare(name, path, fuse)
            if compare(name, data, fuse):
                answered.add(name)
    return answered


if __name__ == "__main__":
    only = sys.argv[2] if sys.argv[2:] else ""
    names = [name for name in files() if only in name]
    answered = compare_all(names)
    chains.compare(int(sys.argv[1]) if sys.argv[1:] else 2000, cache=ImageCache("100MB"))
    print(f"Pillow {PIL.__version__} agrees on {len(names)} files.")
    print("Never answered:", sorted(name for name in set(names) - answered if "," not in name))
