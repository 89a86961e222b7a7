"""Let the floats of albumentations' ``Normalize`` travel as bytes. The library still computes them."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from lit_prefetch._adapters import libraries
from lit_prefetch._adapters.patching import Patch
from lit_prefetch.images._context import current
from lit_prefetch.images._table import Table

# An image of one row, with each byte in each channel.
_EVERY_BYTE = np.arange(256, dtype=np.uint8).repeat(3).reshape(1, 256, 3)


def _is_colour_image(array: object, dtype: type) -> bool:
    return type(array) is np.ndarray and array.dtype == dtype and array.ndim == 3 and array.shape[2] == 3


@functools.cache
def _wrapper(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def normalize(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        origins = None if current.fetch is None else current.fetch.origins
        if (
            origins is not None
            and args
            and _is_colour_image(args[0], np.uint8)
            and _is_colour_image(result, np.float32)
        ):
            # The packer checks each image against this table before it relies on it.
            values = original(_EVERY_BYTE, *args[1:], **kwargs)
            origins.record_array(result, np.ascontiguousarray(args[0]), Table(values[0].T))
        return result

    return normalize


def patches() -> list[Patch]:
    place = libraries.albumentations_normalize()
    if place is None:
        return []
    module, function = place
    return [Patch(module, libraries.ALBUMENTATIONS_NORMALIZE, _wrapper(function))]
