"""Decide, once in a process, whether the kernel gives the installed Pillow's bytes and may be used."""

import io
import os
from functools import cache

import numpy as np
import PIL
from PIL import Image
from torch.utils.data import get_worker_info

from lit_prefetch._core.errors import log
from lit_prefetch.images._kernel.native import KernelJob, Library, PassOrder
from lit_prefetch.images._kernel.reference import pillow_view
from lit_prefetch.images.view import FILTERS, View

# The order of Pillow's two passes changes its rounding, and has changed between its versions.
PASS_ORDERS: tuple[PassOrder, ...] = (
    lambda height, width, new_height, new_width: new_height < height and height - new_height > 2 * (width - new_width),
    lambda height, width, new_height, new_width: new_height < height and height > 100 * width,
    lambda height, width, new_height, new_width: False,
)
# A box's height and width, before and after: both sides of each border in those rules, and every direction.
_PROBES = (
    (40, 30, 20, 20), (41, 30, 20, 20), (400, 4, 30, 9), (401, 4, 30, 9), (401, 4, 420, 9), (30, 20, 29, 45),
    (20, 20, 21, 45), (20, 45, 33, 9), (90, 48, 7, 5), (24, 48, 24, 20), (48, 24, 20, 24), (9, 48, 8, 12),
)  # fmt: skip
_INSTALL = "install a C compiler and libjpeg-turbo's headers (Debian: gcc libjpeg-dev), then lit_prefetch again"


def _agrees(library: Library) -> bool:
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (408, 56, 3), np.uint8))
    names, size = list(FILTERS), (408, 56)
    for subsampling in range(3):
        noise.save(file := io.BytesIO(), "JPEG", quality=90, subsampling=subsampling)
        stored = Image.open(file)
        for number, (height, width, *scaled) in enumerate(_PROBES):
            new = (scaled[0], scaled[1])
            view = View(size[0] - height - 3, 5, height, width, new, new, False, names[(number + subsampling) % 3])
            out = np.empty((*new, 3), np.uint8)
            (done,) = library.cut([KernelJob(file.getvalue(), size, 1, 1, [view], [out])])
            if not done or out.tobytes() != pillow_view(stored, size, 1, 1, view).tobytes():
                return False
    return True


@cache
def _choose() -> tuple[Library | None, str]:
    wanted = os.environ.get("LIT_PREFETCH_KERNEL", "").strip().lower() or "auto"
    if wanted not in ("auto", "portable", "pillow"):
        raise ValueError(f"LIT_PREFETCH_KERNEL must be auto, portable or pillow, not {wanted!r}")
    if wanted == "pillow":
        return None, "Pillow, as LIT_PREFETCH_KERNEL asks"
    try:
        for order in PASS_ORDERS:
            if _agrees(candidate := Library(order, wanted == "portable")):
                return candidate, f"the native kernel ({'portable C' if candidate.portable else 'AVX2'})"
        reason, remedy = f"it does not give the pixels of Pillow {PIL.__version__}", "upgrade lit_prefetch"
    except OSError as error:
        reason, remedy = str(error), _INSTALL
    if get_worker_info() is None:
        log.warning(
            "lit_prefetch: the image kernel is not in use, because %s. Pillow gives the same pixels, but decoding "
            "and resizing are slower. For full speed, %s.",
            reason,
            remedy,
        )
    return None, f"Pillow, without the native kernel ({reason})"


def library() -> Library | None:
    return _choose()[0]


def path_in_use() -> str:
    return _choose()[1]
