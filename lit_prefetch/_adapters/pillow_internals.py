"""Every use of a private part of Pillow. The self-checks notice a version in which one has changed."""

import dis
import functools
import io
import os
from types import CodeType
from typing import Any, NamedTuple

from PIL import Image, ImageFile, ImageFilter
from PIL.JpegImagePlugin import JpegImageFile
from PIL.MpoImagePlugin import MpoImageFile
from PIL.PngImagePlugin import PngImageFile

# The attribute in which an image keeps its pixels. Since Pillow 11, `im` is a property that reads it.
CORE = "_im" if isinstance(vars(Image.Image).get("im"), property) else "im"
_CoreImage = type(Image.new("RGB", (1, 1)).im)
_FOLDER = os.path.dirname(Image.__file__)
# A file of more bytes than this for each pixel holds much besides the image, and is not read whole.
_MAX_BYTES_A_PIXEL = 8
_MAX_METADATA_BYTES = 1 << 20

# An MPO file, as phones write, is a JPEG with more images after it.
JPEG_CLASSES = (JpegImageFile, MpoImageFile)

# What Pillow calls on its way, and a wrapper does not.
SKIPPED_FUNCTIONS: tuple[tuple[object, str], ...] = (
    (Image.Image, "_crop"),
    (ImageFile.ImageFile, "load"),
    (JpegImageFile, "load_read"),
    (JpegImageFile, "load_prepare"),
    (JpegImageFile, "load_end"),
    (ImageFilter.GaussianBlur, "filter"),
    (ImageFilter.BuiltinFilter, "filter"),
)


class _NoPixels(NamedTuple):
    mode: str
    size: tuple[int, int]
    readonly: int = 0

    def crop(self, box: tuple[int, int, int, int]) -> tuple[int, int, int, int]:
        """Hand ``rounded_box`` the box that Pillow asks for."""
        return box


_ANY_PIXELS = _NoPixels("RGB", (1, 1))


def rounded_box(image: Any, box: object) -> tuple[int, int, int, int]:
    """Return the box that ``crop`` would cut, or raise its error. Versions of Pillow round a half differently."""
    rounded: tuple[int, int, int, int] = image._crop(_ANY_PIXELS, box)
    return rounded


def is_pillows_own(function: object) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename.startswith(_FOLDER)


def derived_without_pixels(source: Any, mode: str, size: tuple[int, int]) -> Image.Image:
    """What an operation on ``source`` returns, with its ``info``, but with no ``CORE`` attribute."""
    image: Image.Image = source._new(_NoPixels(mode, size))
    del vars(image)[CORE]
    return image


def is_decoded(image: Image.Image) -> bool:
    """Whether it has its pixels, and ``load`` would do nothing more."""
    if type(image) in (*JPEG_CLASSES, PngImageFile):
        if vars(image)["tile"]:
            return False
    elif type(image) is not Image.Image:
        return False
    core = vars(image).get(CORE)
    return type(core) is _CoreImage and core.mode == image.mode and core.size == image.size


def unread_jpeg(image: Any) -> bytes | None:
    """The whole file of a grey or colour JPEG that is just as ``Image.open`` left it, with no ``draft`` made."""
    if type(image) not in JPEG_CLASSES or image.mode not in ("RGB", "L"):
        return None
    with_extents = [("jpeg", (0, 0, *image.size), 0, (image.mode, ""))]
    without_extents = [("jpeg", None, 0, (image.mode, ""))]  # Since Pillow 13.1.
    if image.tile not in (with_extents, without_extents) or vars(image).get(CORE) is not None:
        return None
    file = image.fp
    if image.decoderconfig or not isinstance(file, io.BufferedReader | io.BytesIO | io.FileIO):
        return None
    size = file.seek(0, os.SEEK_END)
    if size > _MAX_BYTES_A_PIXEL * image.width * image.height + _MAX_METADATA_BYTES:
        return None
    file.seek(0)
    return file.read(size)


def mark_as_loaded(image: Any) -> None:
    """Leave an opened file as ``load`` would, but with no ``CORE`` attribute."""
    image.tile = []
    image.map = None
    image.readonly = 0
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        image.fp.close()
    image.fp = None
    vars(image).pop(CORE, None)


def is_own_filter_class(kind: type) -> bool:
    """Whether Pillow defines this filter, and not a user's subclass."""
    return kind.__module__ == ImageFilter.__name__


@functools.lru_cache(maxsize=256)
def load_statements(code: CodeType) -> frozenset[int]:
    """Return the offsets at which this code runs the statement ``something.load()``, and so drops its result.

    Pillow's own functions have none, as they read the pixels next. ``exif_transpose`` is the exception.
    """
    if code.co_filename.startswith(_FOLDER) and code.co_name != "exif_transpose":
        return frozenset()
    offsets: set[int] = set()
    instructions = [one for one in dis.get_instructions(code) if one.opname not in ("PRECALL", "EXTENDED_ARG")]
    for method, call, after in zip(instructions, instructions[1:], instructions[2:], strict=False):
        is_load = method.opname in ("LOAD_METHOD", "LOAD_ATTR") and method.argval == "load"
        if is_load and call.opname in ("CALL", "CALL_METHOD") and call.arg == 0 and after.opname == "POP_TOP":
            offsets.update(range(method.offset + 1, after.offset))
    return frozenset(offsets)
