"""Before its first use in a process, a backend must give the installed Pillow's bytes."""

import functools
import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import PIL
from PIL import Image

from lit_prefetch.images._backends.pillow import PillowBackend
from lit_prefetch.images._context import stock_libraries
from lit_prefetch.images._plan import RADII, Pixels, Plan, empty_outputs, plan_of_views
from lit_prefetch.images.view import View

Run = Callable[[Sequence[Plan], Sequence[Sequence[Pixels]]], Sequence[int]]
# Whether Pillow resizes vertically first, from the height and width before and after. These are numbers or arrays.
PassOrder = Callable[[Any, Any, Any, Any], Any]

# The order of Pillow's two passes changes its rounding, and has changed between its versions.
_PASS_ORDERS: tuple[PassOrder, ...] = (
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
SIZE = (408, 56)


class Differs(Exception):
    def __str__(self) -> str:
        return f"it does not give the pixels of Pillow {PIL.__version__}"


def noise() -> Pixels:
    return np.random.default_rng(0).integers(0, 256, (*SIZE, 3), np.uint8)


def jpeg(pixels: Pixels, **options: object) -> bytes:
    file = io.BytesIO()
    with stock_libraries():
        Image.fromarray(pixels).save(file, "JPEG", **options)
    return file.getvalue()


def _resizes_in_order(image: Image.Image, height: int, width: int, vertical_first: bool) -> bool:
    halfway = (image.width, height) if vertical_first else (width, image.height)
    return image.resize(halfway).resize((width, height)) == image.resize((width, height))


@functools.cache
def pass_order() -> PassOrder:
    """Return the rule of the installed Pillow."""
    pixels = noise()
    with stock_libraries():
        images = [Image.fromarray(pixels[:height, :width]) for height, width, _, _ in _PROBES]
        for rule in _PASS_ORDERS:
            pairs = zip(images, _PROBES, strict=True)
            if all(_resizes_in_order(image, *probe[2:], rule(*probe)) for image, probe in pairs):
                return rule
    raise Differs


def probe_plan(source: bytes | Pixels, first_filter: int) -> Plan:
    """Return a plan with each probe, for an image of ``SIZE``. The filters take turns."""
    names = list(RADII)
    views = []
    for number, (height, width, new_height, new_width) in enumerate(_PROBES, first_filter):
        new = (new_height, new_width)
        views.append(View(SIZE[0] - height - 3, 5, height, width, new, new, False, names[number % len(names)]))
    return plan_of_views(source, SIZE, 1, 1, views)


def _results(run: Run, plans: Sequence[Plan]) -> list[bytes]:
    outs = list(map(empty_outputs, plans))
    if not all(run(plans, outs)):
        raise Differs
    return [out.tobytes() for its_outs in outs for out in its_outs]


def check(run: Run, plans: Sequence[Plan]) -> None:
    """Raise ``Differs`` unless the backend does all these plans as Pillow does."""
    if _results(run, plans) != _results(PillowBackend().run, plans):
        raise Differs
