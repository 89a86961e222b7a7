"""The built-in crops. Each chooses its view from the image's size alone, before any decoding."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._rng.sample import sample_words, target_size
from lit_prefetch._utils.batch_reader import Size
from lit_prefetch._utils.errors import check_int
from lit_prefetch.images.transform import ImageTransform
from lit_prefetch.images.view import Boxes, View, filter_name

# A reduced decode must leave this many pixels for each one of the output, along each side.
_OVERSAMPLING = 1.75
# Far more than the last bit of a side can change it by.
_NEAR = 1e-6


def _interval(name: str, values: Sequence[float]) -> tuple[float, float]:
    if np.shape(values) != (2,) or not 0 < values[0] <= values[1]:
        raise ValueError(f"{name} must be a pair of positive numbers, the smaller first, not {values!r}")
    return float(values[0]), float(values[1])


class Crop(ImageTransform):
    def __init__(self, size: int | Sequence[int], reduced_decode: bool, interpolation: str) -> None:
        pair = size if isinstance(size, Sequence) else (size, size)
        if len(pair) != 2:
            raise ValueError(f"size must be a number or (height, width), not {size!r}")
        self.size = (check_int("size", pair[0]), check_int("size", pair[1]))
        self.reduced_decode = reduced_decode
        self.interpolation = filter_name(interpolation)

    @abstractmethod
    def _view(self, image: Size, out: Size) -> View: ...

    @abstractmethod
    def _least_zoom(self, image: Size, out: Size) -> float:
        """The fewest image pixels for each output pixel, along a side, of any view."""

    def reduction(self, size: Size) -> int:
        out = target_size() or self.size
        if min(size) < least_side_to_reduce(self):
            return 1
        room = self._least_zoom(size, out) / _OVERSAMPLING
        return next((factor for factor in (8, 4, 2) if factor <= room), 1)

    def views(self, size: Size) -> list[View]:
        return [self._view(size, target_size() or self.size)]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v}' for k, v in vars(self).items())})"


def least_side_to_reduce(crop: Crop) -> float:
    """An image with a shorter side than this is decoded at its full size."""
    return 2 * _OVERSAMPLING * min(target_size() or crop.size) if crop.reduced_decode else math.inf


class RandomResizedCrop(Crop):
    """A box of random area and aspect ratio, resized to ``size``, as in torchvision.

    Args:
        size: A side, or (height, width).
        flip: The chance of a horizontal flip.
        scale: The least and the most of the image's area that a box covers.
        ratio: The least and the most of a box's width over its height.
        reduced_decode: Whether a photo far larger than any crop needs may be decoded at a smaller size.
        interpolation: ``"bilinear"``, ``"bicubic"`` or ``"lanczos"``, as in Pillow.
    """

    thread_safe = True
    known_code = True

    def __init__(
        self,
        size: int | Sequence[int],
        flip: float = 0.5,
        *,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        reduced_decode: bool = False,
        interpolation: str = "bilinear",
    ) -> None:
        super().__init__(size, reduced_decode, interpolation)
        if not 0 <= flip <= 1:
            raise ValueError(f"flip is a chance from 0 to 1, not {flip!r}")
        self.flip = float(flip)
        self.scale = _interval("scale", scale)
        self.ratio = _interval("ratio", ratio)

    def _ratios(self, out: Size) -> tuple[float, float]:
        # In a bucket, `ratio` is relative to the bucket's shape; else wide buckets would be stretched.
        shape = out[1] / out[0] if target_size() else 1.0
        return self.ratio[0] * shape, self.ratio[1] * shape

    def _fallback(self, image: Size, out: Size) -> Size:
        height, width = image
        narrow, wide = self._ratios(out)
        return max(1, min(height, round(width / narrow))), max(1, min(width, round(height * wide)))

    def _least_zoom(self, image: Size, out: Size) -> float:
        area = image[0] * image[1] * self.scale[0]
        narrow, wide = self._ratios(out)
        height, width = self._fallback(image, out)
        return min(min(height, math.sqrt(area / wide)) / out[0], min(width, math.sqrt(area * narrow)) / out[1])

    def _view(self, image: Size, out: Size) -> View:
        full_height, full_width = image
        narrow, wide = self._ratios(out)
        small, large = self.scale
        draws = sample_words()
        unit = 2.0**-32
        flip = draws[0] * unit < self.flip
        for attempt in range(3, 23, 2):
            area = full_height * full_width * (small + (large - small) * draws[attempt] * unit)
            ratio = narrow * (wide / narrow) ** (draws[attempt + 1] * unit)
            height = round(math.sqrt(area / ratio))
            width = round(math.sqrt(area * ratio))
            if 0 < height <= full_height and 0 < width <= full_width:
                top = draws[1] * (full_height - height + 1) >> 32
                left = draws[2] * (full_width - width + 1) >> 32
                return View(top, left, height, width, out, out, flip, self.interpolation)
        height, width = self._fallback(image, out)
        return View(
            (full_height - height) // 2, (full_width - width) // 2, height, width, out, out, flip, self.interpolation
        )


def random_boxes(
    crop: RandomResizedCrop, sizes: NDArray[np.int64], words: NDArray[np.uint32]
) -> tuple[Boxes, NDArray[np.bool_]]:
    """Return the boxes that ``crop`` draws from these words for N images, and which of the images have one.

    An image has none if no attempt fits, or if a side is so near a half that numpy's power might round it otherwise.
    """
    narrow, wide = crop._ratios(target_size() or crop.size)
    small, large = crop.scale
    unit = 2.0**-32
    area = (sizes[:, :1] * sizes[:, 1:]) * (small + (large - small) * words[:, 3:23:2] * unit)
    ratio = narrow * (wide / narrow) ** (words[:, 4:24:2] * unit)
    heights = np.sqrt(area / ratio)
    widths = np.sqrt(area * ratio)
    # How far inside its limits each attempt is. An attempt fits if both sides round to between 1 and the image's.
    room = np.minimum(
        np.minimum(heights, widths) - 0.5, np.minimum(sizes[:, :1] - heights, sizes[:, 1:] - widths) + 0.5
    )
    attempt = (room > -_NEAR).argmax(axis=1)
    images = np.arange(len(sizes))
    exact = np.array([heights[images, attempt], widths[images, attempt]]).T
    size = np.rint(exact)
    has_box = (room[images, attempt] > _NEAR) & (np.abs(exact - size).max(axis=1) < 0.5 - _NEAR)
    size = size.astype(np.int64)
    corner = words[:, 1:3] * (sizes - size + 1) >> 32
    return Boxes(corner, size, words[:, 0] * unit < crop.flip), has_box


class CenterCrop(Crop):
    """Resize the shorter side to ``resize`` and keep the central ``size``, as torchvision's two steps do.

    Args:
        size: A side, or (height, width).
        resize: The default is 8/7 of the size: 256 for 224.
        reduced_decode: Whether a photo far larger than the crop needs may be decoded at a smaller size.
        interpolation: ``"bilinear"``, ``"bicubic"`` or ``"lanczos"``, as in Pillow.
    """

    thread_safe = True
    known_code = True

    def __init__(
        self,
        size: int | Sequence[int],
        resize: int | None = None,
        *,
        reduced_decode: bool = False,
        interpolation: str = "bilinear",
    ) -> None:
        super().__init__(size, reduced_decode, interpolation)
        self.resize = round(min(self.size) * 8 / 7) if resize is None else check_int("resize", resize, min(self.size))

    def _scaled(self, image: Size, out: Size) -> Size:
        side = round(self.resize * min(out) / min(self.size))
        short = min(image)
        height, width = (side * length // short for length in image)
        if height < out[0] or width < out[1]:  # An oblong crop: grow until it is covered.
            zoom = max(out[0] / image[0], out[1] / image[1])
            height = max(out[0], round(image[0] * zoom))
            width = max(out[1], round(image[1] * zoom))
        return height, width

    def _least_zoom(self, image: Size, out: Size) -> float:
        return image[0] / self._scaled(image, out)[0]

    def _view(self, image: Size, out: Size) -> View:
        # A sliver such as 1 x 60,000 would be blown up to gigabytes, of which the crop needs only the middle.
        height, width = (min(length, 32 * min(image)) for length in image)
        top = (image[0] - height) // 2
        left = (image[1] - width) // 2
        return View(top, left, height, width, self._scaled((height, width), out), out, False, self.interpolation)


class Resize(Crop):
    """Resize the whole image, as in torchvision.

    Args:
        size: A number is the shorter side, and keeps the aspect ratio. A pair is (height, width).
        reduced_decode: Whether a photo far larger than the result may be decoded at a smaller size.
        interpolation: ``"bilinear"``, ``"bicubic"`` or ``"lanczos"``, as in Pillow.
    """

    thread_safe = True
    known_code = True

    def __init__(
        self, size: int | Sequence[int], *, reduced_decode: bool = False, interpolation: str = "bilinear"
    ) -> None:
        super().__init__(size, reduced_decode, interpolation)
        self.keeps_ratio = not isinstance(size, Sequence)

    def _scaled(self, image: Size, out: Size) -> Size:
        if not self.keeps_ratio or target_size():
            return out
        return out[0] * image[0] // min(image), out[0] * image[1] // min(image)

    def _least_zoom(self, image: Size, out: Size) -> float:
        height, width = self._scaled(image, out)
        return min(image[0] / height, image[1] / width)

    def _view(self, image: Size, out: Size) -> View:
        scaled = self._scaled(image, out)
        return View(0, 0, *image, scaled, scaled, False, self.interpolation)
