"""Choose the CPU's backend, once in a process: the C kernel if it passes its self-check, or else Pillow."""

import os
from functools import cache

from torch.utils.data import get_worker_info

from lit_prefetch._utils.errors import log
from lit_prefetch.images._backends import self_check
from lit_prefetch.images._backends.c.backend import CBackend
from lit_prefetch.images._backends.c.binding import load
from lit_prefetch.images._backends.pillow import PillowBackend
from lit_prefetch.images._backends.self_check import Differs

_INSTALL = "install a C compiler and libjpeg-turbo's headers (Debian: gcc libjpeg-dev), then lit_prefetch again"


def wanted_path() -> str:
    wanted = os.environ.get("LIT_PREFETCH_KERNEL", "").strip().lower() or "auto"
    if wanted not in ("auto", "portable", "pillow"):
        raise ValueError(f"LIT_PREFETCH_KERNEL must be auto, portable or pillow, not {wanted!r}")
    return wanted


def _warn(part: str, error: Exception, slower: str) -> None:
    if get_worker_info() is None:
        log.warning(
            "lit_prefetch: %s is not in use, because %s. Pillow gives the same pixels, but %s slower. "
            "For full speed, %s.",
            part,
            error,
            slower,
            "upgrade lit_prefetch" if isinstance(error, Differs) else _INSTALL,
        )


@cache
def cpu_backend() -> PillowBackend:
    wanted = wanted_path()
    if wanted == "pillow":
        return PillowBackend("Pillow, as LIT_PREFETCH_KERNEL asks")
    portable = wanted == "portable"
    pixels = self_check.noise()
    try:
        kernel = load("libkernel")
        order = self_check.pass_order()
        resizing = CBackend(kernel, None, order, portable)
        self_check.check(resizing.run, [self_check.probe_plan(pixels, first) for first in range(3)])
    except (OSError, Differs) as error:
        _warn("the image kernel", error, "decoding and resizing are")
        return PillowBackend(f"Pillow, without the native kernel ({error})")
    try:
        whole = CBackend(kernel, load("libdecoder"), order, portable)
        files = [self_check.jpeg(pixels, quality=90, subsampling=subsampling) for subsampling in range(3)]
        self_check.check(whole.run, [self_check.probe_plan(file, first) for first, file in enumerate(files)])
    except (OSError, Differs) as error:
        _warn("the image kernel's JPEG decoder", error, "decoding is")
        resizing.name += f", without its JPEG decoder ({error})"
        return resizing
    return whole
