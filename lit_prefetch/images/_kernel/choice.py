"""Decide, once in a process, whether the kernel gives the installed Pillow's bytes and may be used."""

import io
import os
from functools import cache

import numpy as np
import PIL
from PIL import Image
from torch.utils.data import get_worker_info

from lit_prefetch._core.errors import log
from lit_prefetch.images._fusing.state import stock_libraries
from lit_prefetch.images._kernel.native import Decoder, KernelJob, Library, PassOrder, Pixels
from lit_prefetch.images._kernel.reference import pillow_view
from lit_prefetch.images.view import FILTERS, View

# The order of Pillow's two passes changes its rounding, and has changed between its versions.
PASS_ORDERS: tuple[PassOrder, ...] = (
    lambda height, width, new_height, new_width: (
        (new_height < height) & (height - new_height > 2 * (width - new_width))
    ),
    lambda height, width, new_height, new_width: (new_height < height) & (height > 100 * width),
    lambda height, width, new_height, new_width: False,
)
# A box's height and width, before and after: both sides of each border in those rules, and every direction.
_PROBES = (
    (40, 30, 20, 20), (41, 30, 20, 20), (400, 4, 30, 9), (401, 4, 30, 9), (401, 4, 420, 9), (30, 20, 29, 45),
    (20, 20, 21, 45), (20, 45, 33, 9), (90, 48, 7, 5), (24, 48, 24, 20), (48, 24, 20, 24), (9, 48, 8, 12),
)  # fmt: skip
_INSTALL = "install a C compiler and libjpeg-turbo's headers (Debian: gcc libjpeg-dev), then lit_prefetch again"
_SIZE = (408, 56)


def _noise() -> Pixels:
    return np.random.default_rng(0).integers(0, 256, (*_SIZE, 3), np.uint8)


def _cuts_agree(library: Library, source: bytes | Pixels, image: Image.Image, first_filter: int) -> bool:
    names = list(FILTERS)
    for number, (height, width, *scaled) in enumerate(_PROBES, first_filter):
        new = (scaled[0], scaled[1])
        view = View(_SIZE[0] - height - 3, 5, height, width, new, new, False, names[number % len(names)])
        out = np.empty((*new, 3), np.uint8)
        (done,) = library.cut([KernelJob(source, _SIZE, 1, 1, [view], [out])])
        if not done or out.tobytes() != pillow_view(image, _SIZE, 1, 1, view).tobytes():
            return False
    return True


def resizes_agree(library: Library) -> bool:
    pixels = _noise()
    return all(_cuts_agree(library, pixels, Image.fromarray(pixels), first) for first in range(len(FILTERS)))


def _decodes_agree(library: Library) -> bool:
    for subsampling in range(3):
        file = io.BytesIO()
        Image.fromarray(_noise()).save(file, "JPEG", quality=90, subsampling=subsampling)
        if not _cuts_agree(library, file.getvalue(), Image.open(file), subsampling):
            return False
    return True


def wanted_path() -> str:
    wanted = os.environ.get("LIT_PREFETCH_KERNEL", "").strip().lower() or "auto"
    if wanted not in ("auto", "portable", "pillow"):
        raise ValueError(f"LIT_PREFETCH_KERNEL must be auto, portable or pillow, not {wanted!r}")
    return wanted


class _Differs(Exception):
    def __str__(self) -> str:
        return f"it does not give the pixels of Pillow {PIL.__version__}"


def _checked_library(portable: bool) -> Library:
    for order in PASS_ORDERS:
        candidate = Library(order, portable)
        if resizes_agree(candidate):
            return candidate
    raise _Differs


def _add_checked_decoder(library: Library) -> None:
    library.decoder = Decoder()
    if not _decodes_agree(library):
        library.decoder = None
        raise _Differs


def _warn(part: str, error: Exception, slower: str) -> None:
    if get_worker_info() is None:
        log.warning(
            "lit_prefetch: %s is not in use, because %s. Pillow gives the same pixels, but %s slower. "
            "For full speed, %s.",
            part,
            error,
            slower,
            "upgrade lit_prefetch" if isinstance(error, _Differs) else _INSTALL,
        )


@cache
def _choose() -> tuple[Library | None, str]:
    wanted = wanted_path()
    if wanted == "pillow":
        return None, "Pillow, as LIT_PREFETCH_KERNEL asks"
    with stock_libraries():
        try:
            chosen = _checked_library(wanted == "portable")
        except (OSError, _Differs) as error:
            _warn("the image kernel", error, "decoding and resizing are")
            return None, f"Pillow, without the native kernel ({error})"
        name = f"the native kernel ({'portable C' if chosen.portable else 'AVX2'})"
        try:
            _add_checked_decoder(chosen)
        except (OSError, _Differs) as error:
            _warn("the image kernel's JPEG decoder", error, "decoding is")
            return chosen, f"{name}, without its JPEG decoder ({error})"
    return chosen, name


def library() -> Library | None:
    return _choose()[0]


def decoder() -> Decoder | None:
    kernel = library()
    return None if kernel is None else kernel.decoder


def path_in_use() -> str:
    return _choose()[1]
