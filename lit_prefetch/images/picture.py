"""An image that is decoded no further than a transform needs, and the one function that cuts views from images."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeGuard, cast

import numpy as np
import torch
from PIL import Image

from lit_prefetch._utils.batch_reader import Size
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._backends.pillow import PillowBackend
from lit_prefetch.images._plan import Pixels, Plan, plan_of_views
from lit_prefetch.images.decode import Decoded, Encoded
from lit_prefetch.images.view import View, check_view, turned, whole_view

# An image, by how much it is or is to be reduced, its views, and an array of H x W x 3 for each view.
Cut = tuple[Encoded | Decoded, int, Sequence[View], Sequence[Pixels]]


def _plan(image: Encoded | Decoded, shrink: int, views: Sequence[View]) -> Plan:
    source = image.data if isinstance(image, Encoded) else image.pixels
    return plan_of_views(source, image.size, image.orientation, shrink, views)


def run_on_cpu(plans: Sequence[Plan], outs: Sequence[Sequence[Pixels]], open_file: Callable[[int], Encoded]) -> None:
    """Write the views of each plan. ``open_file`` is asked for a file that the backend leaves, to decode or name it."""
    backend = cpu_backend()
    for number, is_done in enumerate(backend.run(plans, outs)):
        if is_done:
            continue
        plan = plans[number]
        if isinstance(plan.source, bytes):
            plan = plan._replace(source=np.asarray(open_file(number).pillow(shrink=plan.shrink)))
        if not backend.run([plan], [outs[number]])[0]:
            PillowBackend().run([plan], [outs[number]])


def cut(cuts: Sequence[Cut]) -> None:
    """Write the views of each image."""
    plans = [_plan(image, shrink, views) for image, shrink, views, _ in cuts]
    run_on_cpu(plans, [outs for _, _, _, outs in cuts], lambda number: cast(Encoded, cuts[number][0]))


def as_tensor(pixels: Pixels) -> torch.Tensor:
    """3 x H x W, and channels last in memory, which is how decoders write."""
    return torch.from_numpy(pixels.transpose(2, 0, 1))


class Picture:
    """One upright RGB image on its way to a transform."""

    def __init__(self, image: Encoded | Decoded, shrink: int = 1) -> None:
        self._image = image
        self._shrink = shrink
        self.size = image.size

    def cut(self, views: Sequence[View]) -> list[Pixels]:
        for view in views:
            check_view(view, self.size)
        outs = [np.empty((*view.size, 3), np.uint8) for view in views]
        cut([(self._image, self._shrink, views, outs)])
        return outs

    def tensors(self, views: Sequence[View]) -> list[Any]:
        """Return a uint8 tensor of 3 x H x W for each view."""
        return [as_tensor(pixels) for pixels in self.cut(views)]

    @property
    def is_decoded(self) -> bool:
        return isinstance(self._image, Decoded)

    def file(self) -> Encoded | None:
        """Return its file, if that has been read, and is still to be decoded at its full size."""
        return self._image if isinstance(self._image, Encoded) and self._shrink == 1 else None

    def turned(self, orientation: int) -> "Picture | None":
        """Return its ``file`` as this EXIF orientation turns it, unless it has been turned before."""
        file = self.file()
        return None if file is None or file.orientation != 1 else Picture(file.turned(orientation))

    def cannot_fail(self) -> bool:
        """Whether cutting a view is sure to raise no error about the file."""
        if isinstance(self._image, Decoded):
            return True
        return cpu_backend().cannot_fail(self._image.data, turned(self.size, self._image.orientation))

    def decode_once(self) -> None:
        """Decode it whole, for any number of later uses."""
        if isinstance(self._image, Encoded):
            self._image = self._image.decode(self._shrink)

    def pixels(self) -> Pixels:
        """The whole image, in memory of its own."""
        return self.cut([whole_view(self.size)])[0]

    def pillow(self) -> Image.Image:
        return Image.fromarray(self.pixels())


class PictureTransform(ABC):
    """A transform that can take a ``Picture``, and so need not wait for a whole decode."""

    @abstractmethod
    def from_picture(self, picture: Picture) -> Any: ...

    def reduction(self, size: Size) -> int:
        """1, 2, 4 or 8: by how much the decode may be reduced. It must not depend on a draw, for caches keep it."""
        return 1


@cache
def _keeps_its_call(kind: type) -> bool:
    return "from_picture" in next((vars(base) for base in kind.__mro__ if "__call__" in vars(base)), ())


def takes_pictures(transform: object) -> TypeGuard[PictureTransform]:
    """Whether the transform can be given a ``Picture``. A subclass with a ``__call__`` of its own cannot."""
    kind: type = type(transform)
    return isinstance(transform, PictureTransform) and _keeps_its_call(kind)


def reduction_for(transform: object, size: Size) -> int:
    shrink = transform.reduction(size) if takes_pictures(transform) else 1
    if shrink not in (1, 2, 4, 8):
        raise ValueError(f"{type(transform).__name__}.reduction must give 1, 2, 4 or 8, not {shrink!r}")
    return shrink if shrink <= min(size) else 1
