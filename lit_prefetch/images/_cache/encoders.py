"""Keep a file out of the cache if the loading code has just encoded it, as JPEG compression for augmentation does.

Such a file is new each time, so its entry would never be found again.
"""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lit_prefetch.images._context import current

# An augmentation decodes its file at once.
_MAX_REMEMBERED = 8


class _Encoded(threading.local):
    def __init__(self) -> None:
        # The sizes in bytes of the files that this thread has encoded last.
        self.sizes: deque[int] = deque(maxlen=_MAX_REMEMBERED)


_encoded = _Encoded()


def forget() -> None:
    _encoded.sizes.clear()


def record(size: int) -> None:
    _encoded.sizes.append(size)


def was_just_encoded(size: int) -> bool:
    """Another file of the same size is stored in a later epoch."""
    return size in _encoded.sizes


@functools.cache
def save_wrapper(original: Callable[..., None]) -> Callable[..., None]:
    """For Pillow's ``save``."""

    @functools.wraps(original)
    def save(image: object, fp: Any, *args: object, **kwargs: object) -> None:
        original(image, fp, *args, **kwargs)
        if current.cache is not None:
            with suppress(AttributeError, OSError, TypeError, ValueError):  # A stream that cannot tell.
                record(fp.tell() if hasattr(fp, "tell") else os.path.getsize(fp))

    return save
