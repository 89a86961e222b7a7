"""Fold a pipeline's leading crops, resize and flips into one ``View``, making the draws that they would make."""

import random
from collections.abc import Sequence
from typing import Any

import torch

from lit_prefetch._core.sample import Size
from lit_prefetch.images._fusing.steps import Step, known_filter
from lit_prefetch.images.view import View

RESIZES = ("resized_crop", "resize", "resize_keep_ratio")
FLIPS = ("mirror", "upside_down")
GEOMETRY = (*RESIZES, *FLIPS, "center_crop", "random_crop")
_NOTHING = torch.zeros((), dtype=torch.uint8, device="cpu")


class _Frame:
    """The view so far. Each method is one role. It gives ``False``, before any draw, for what a view cannot say."""

    def __init__(self, size: Size) -> None:
        self.view = View(0, 0, *size, size, size, corner=(0, 0))
        self._resized = False

    def _stand_in(self) -> torch.Tensor:
        return _NOTHING.expand(3, *self.view.size)

    def _crop(self, top: int, left: int, height: int, width: int) -> bool:
        view, size = self.view, (height, width)
        if not view.flips_first:
            top = view.size[0] - top - height if view.upside_down else top
            left = view.size[1] - left - width if view.flip else left
        if self._resized:
            self.view = view._replace(size=size, corner=(view.window[0] + top, view.window[1] + left))
        else:
            self.view = view._replace(
                top=view.top + top, left=view.left + left, height=height, width=width, scaled=size, size=size
            )
        return True

    def _scale(self, size: Sequence[int], interpolation: object) -> bool:
        name = known_filter(random.choice(interpolation) if isinstance(interpolation, tuple | list) else interpolation)
        view, new, self._resized = self.view, (size[0], size[1]), True
        first = view.flip or view.upside_down
        self.view = View(*view[:4], new, new, view.flip, str(name), (0, 0), view.upside_down, first)
        return True

    def resized_crop(self, step: Any, is_v2: bool) -> bool:
        (height, width), stretch = self.view.size, max(*step.ratio, 1 / min(step.ratio))
        if min(height, width, height * width * min(step.scale)) < stretch:  # The box could be empty.
            return False
        if is_v2:
            found = step.make_params([self._stand_in()])
            self._crop(found["top"], found["left"], found["height"], found["width"])
        else:
            self._crop(*step.get_params(self._stand_in(), step.scale, step.ratio))
        return self._scale(step.size, step.interpolation)

    def resize(self, step: Any, is_v2: bool) -> bool:
        size = [step.size] if isinstance(step.size, int) else step.size
        if len(size) == 1:
            height, width = self.view.size
            short, long = size[0], int(size[0] * max(height, width) / min(height, width))
            if step.max_size is not None and step.max_size <= short:  # The step itself refuses this.
                return False
            if step.max_size is not None and long > step.max_size:
                short, long = int(step.max_size * short / long), step.max_size
            size = (long, short) if width <= height else (short, long)
        return min(size) > 0 and self._scale(size, step.interpolation)

    def resize_keep_ratio(self, step: Any, is_v2: bool) -> bool:
        if min(step.size) * min(self.view.size) < 4 * max(self.view.size):  # A side could round to 0.
            return False
        scale = (step.random_scale_prob, step.random_scale_range, step.random_scale_area)
        aspect = (step.random_aspect_prob, step.random_aspect_range)
        return self._scale(
            step.get_params(self._stand_in(), step.size, step.longest, *scale, *aspect), step.interpolation
        )

    def _holds(self, size: Sequence[int]) -> bool:
        return size[0] <= self.view.size[0] and size[1] <= self.view.size[1]

    def center_crop(self, step: Any, is_v2: bool) -> bool:
        top, left = (round((side - kept) / 2) for side, kept in zip(self.view.size, step.size, strict=True))
        return self._holds(step.size) and self._crop(top, left, *step.size)

    def random_crop(self, step: Any, is_v2: bool) -> bool:
        if not self._holds(step.size):
            return False
        if not is_v2:
            return self._crop(*step.get_params(self._stand_in(), step.size))
        found = step.make_params([self._stand_in()])
        return self._crop(found["top"], found["left"], *step.size)

    def mirror(self, step: Any, is_v2: bool) -> bool:
        if torch.rand(1) < step.p:
            self.view = self.view._replace(flip=not self.view.flip)
        return True

    def upside_down(self, step: Any, is_v2: bool) -> bool:
        if torch.rand(1) < step.p:
            self.view = self.view._replace(upside_down=not self.view.upside_down)
        return True


def leading_geometry(steps: Sequence[Step]) -> tuple[int, str]:
    """How many of the first steps fit in one view, and why the next does not."""
    resized = flipped_first = False
    for count, step in enumerate(steps):
        if step.role not in GEOMETRY:
            return count, step.obstacle or "it is no crop, resize or flip"
        if resized and step.role in RESIZES:
            return count, "it resizes a second time"
        if resized and flipped_first and step.role in FLIPS:
            return count, "there is a flip before the resize too"
        flipped_first |= not resized and step.role in FLIPS
        resized |= step.role in RESIZES
    return len(steps), ""


def fold(steps: Sequence[Step], size: Size) -> tuple[View, int]:
    """The view, and how many steps it stands for: fewer than all where one would pad, or raise."""
    frame = _Frame(size)
    for count, step in enumerate(steps):
        if not getattr(frame, step.role)(step.transform, step.is_v2):
            return frame.view, count
    return frame.view, len(steps)
