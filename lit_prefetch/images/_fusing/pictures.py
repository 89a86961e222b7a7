"""Hand a ``Picture`` of a built-in dataset to a transform that takes Pillow images."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from PIL import Image

from lit_prefetch.images._context import Operation, current
from lit_prefetch.images._fusing import steps
from lit_prefetch.images._fusing.deferred import LazyPixels, derived
from lit_prefetch.images._fusing.self_checks import kernel_for
from lit_prefetch.images._fusing.wrappers import in_a_fetch
from lit_prefetch.images.picture import Picture, takes_pictures

_WITHOUT_INFO = Image.new("RGB", (1, 1))


def _as_pillow(picture: Picture) -> Image.Image:
    """Return the picture as a Pillow image, deferred if possible.

    A file that may be damaged is decoded now, so that its error does not come from within the transform.
    """
    fetch = current.fetch
    if fetch is None or not fetch.pillow_is_intact or kernel_for(fetch, Operation.RESIZE) is None:
        return picture.pillow()
    if not picture.is_decoded and picture.cannot_fail():
        fetch.stats.done[Operation.DECODE] += 1
    else:
        picture.decode_once()
    return derived(fetch, _WITHOUT_INFO, LazyPixels.of_picture(picture))


def unless_turned_off() -> AbstractContextManager[object]:
    """Return the context in which built-in code fuses. It does so under any loader without ``fuse=False``."""
    return nullcontext() if current.turned_off else in_a_fetch()


def transformed(transform: Callable[..., Any], picture: Picture) -> Any:
    if takes_pictures(transform):
        return transform.from_picture(picture)
    with unless_turned_off():
        return steps.apply(transform, _as_pillow(picture))
