"""The steps of a plan: augmentations as plain data. Each one's ``apply`` says what it means, in Pillow's calls.

A step takes an RGB image and gives one. Grey is three equal channels.
"""

from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from lit_prefetch._utils.batch_reader import Size
from lit_prefetch.images.view import FILTERS


class LookUp(NamedTuple):
    # 256 bytes for each channel.
    table: bytes

    @property
    def kind(self) -> str:
        return "lookup table"

    def apply(self, image: Image.Image) -> Image.Image:
        return image.point(list(self.table))


class Stretch(NamedTuple):
    # "autocontrast" or "equalize".
    kind: str

    def apply(self, image: Image.Image) -> Image.Image:
        return ImageOps.equalize(image) if self.kind == "equalize" else ImageOps.autocontrast(image)


class Kernel(NamedTuple):
    weights: tuple[float, ...]
    divisor: float
    offset: float


class Blend(NamedTuple):
    """What ``ImageEnhance`` does. A factor of 1 gives the image, and 0 gives the other one."""

    # The other image is black ("brightness"), the mean grey ("contrast"), grey ("colour") or filtered ("filter").
    kind: str
    factor: float = 0.0
    kernel: Kernel | None = None

    def apply(self, image: Image.Image) -> Image.Image:
        if self.kernel is not None:
            other = image.filter(ImageFilter.Kernel((3, 3), *self.kernel))
        else:
            enhancers = {
                "brightness": ImageEnhance.Brightness,
                "contrast": ImageEnhance.Contrast,
                "colour": ImageEnhance.Color,
            }
            other = enhancers[self.kind](image).degenerate
        return Image.blend(other, image, self.factor) if self.factor else other


class Hue(NamedTuple):
    # It is added to each pixel's hue, of 256 to a turn.
    shift: int

    @property
    def kind(self) -> str:
        return "hue"

    def apply(self, image: Image.Image) -> Image.Image:
        same = list(range(256))
        return image.convert("HSV").point([*same[self.shift :], *same[: self.shift], *same, *same]).convert("RGB")


class Blur(NamedTuple):
    # The standard deviations of a Gaussian blur. Both are above 0.
    across: float
    down: float

    @property
    def kind(self) -> str:
        return "blur"

    def apply(self, image: Image.Image) -> Image.Image:
        return image.filter(ImageFilter.GaussianBlur((self.across, self.down)))


AFFINE_KINDS = {
    Image.Resampling.NEAREST: "nearest affine",
    Image.Resampling.BILINEAR: "bilinear affine",
    Image.Resampling.BICUBIC: "bicubic affine",
}


class Affine(NamedTuple):
    """Crops, padding, flips and quarter turns are nearest affine transforms too."""

    size: Size
    # It takes a point of the result to one of the source.
    matrix: tuple[float, ...]
    resample: int = 0
    # The RGB of a pixel whose point is outside the source.
    fill: bytes = bytes(3)

    @property
    def kind(self) -> str:
        return AFFINE_KINDS[Image.Resampling(self.resample)]

    def apply(self, image: Image.Image) -> Image.Image:
        height, width = self.size
        resample = Image.Resampling(self.resample)
        return image.transform((width, height), Image.Transform.AFFINE, self.matrix, resample, 1, tuple(self.fill))


class ResizePass(NamedTuple):
    """One of the two passes of a resize, so only one side changes. It is for a resize that the view cannot take."""

    size: Size
    # "bilinear" or "bicubic".
    interpolation: str

    @property
    def kind(self) -> str:
        return f"{self.interpolation} resize"

    def apply(self, image: Image.Image) -> Image.Image:
        height, width = self.size
        return image.resize((width, height), FILTERS[self.interpolation])


Step = LookUp | Stretch | Blend | Hue | Blur | Affine | ResizePass
KINDS = frozenset(
    ["lookup table", "autocontrast", "equalize", "brightness", "contrast", "colour", "filter", "hue", "blur"]
).union(AFFINE_KINDS.values(), ["bilinear resize", "bicubic resize"])


def shift(size: Size, top: int, left: int, fill: bytes = bytes(3)) -> Affine:
    """Return the step that keeps ``size`` pixels from this corner on. They may reach outside the image."""
    return Affine(size, (1, 0, left, 0, 1, top), fill=fill)


def transposition(size: Size, method: int) -> Affine:
    """Return the step that does ``Image.transpose`` to an image of this size."""
    height, width = size
    matrices = {
        Image.Transpose.FLIP_LEFT_RIGHT: (-1, 0, width, 0, 1, 0),
        Image.Transpose.FLIP_TOP_BOTTOM: (1, 0, 0, 0, -1, height),
        Image.Transpose.ROTATE_90: (0, -1, width, 1, 0, 0),
        Image.Transpose.ROTATE_180: (-1, 0, width, 0, -1, height),
        Image.Transpose.ROTATE_270: (0, 1, 0, -1, 0, height),
        Image.Transpose.TRANSPOSE: (0, 1, 0, 1, 0, 0),
        Image.Transpose.TRANSVERSE: (0, -1, width, -1, 0, height),
    }
    matrix = matrices[Image.Transpose(method)]
    return Affine(size if matrix[0] else (width, height), matrix)


def size_after(size: Size, step: Step) -> Size:
    return step.size if type(step) is Affine or type(step) is ResizePass else size


def sizes_along(size: Size, steps: Sequence[Step]) -> list[Size]:
    """Return the image's size before each step, and after the last."""
    sizes = [size]
    for step in steps:
        sizes.append(size_after(sizes[-1], step))
    return sizes


def apply_all(image: Image.Image, steps: Sequence[Step]) -> Image.Image:
    for step in steps:
        image = step.apply(image)
    return image
