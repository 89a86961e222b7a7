"""Pictures that behave as ``Image.open(source).convert("RGB")`` does, and not by this package's own rules."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from lit_prefetch._core.errors import DataError
from lit_prefetch.images._kernel.native import Pixels
from lit_prefetch.images.decode import Decoded, Encoded, read_headers
from lit_prefetch.images.picture import Picture
from lit_prefetch.images.view import View


class Undecodable(Exception):
    """The file is for the original code to open, so that its error, or its way round one, is its own."""


def _opened(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data)).convert("RGB")
    except Exception:
        raise Undecodable from None


class PillowPicture(Picture):
    def __init__(self, image: Image.Image) -> None:
        self._pillow, self.size = image, (image.height, image.width)

    def cut(self, views: Sequence[View]) -> list[Pixels]:
        found = []
        for view in views:
            box = (view.left, view.top, view.left + view.width, view.top + view.height)
            part = self._pillow if view[2:4] == self.size else self._pillow.crop(box)
            found += Picture(Decoded(np.asarray(part), 1, view[2:4])).cut([View(0, 0, *view[2:])])
        return found

    def decode_once(self) -> None:
        pass

    def pillow(self) -> Image.Image:
        return self._pillow

    def wrap(self, pixels: Pixels) -> Image.Image:
        image = Image.fromarray(pixels)
        image.info = self._pillow.info.copy()
        return image


class _JpegPicture(Picture):
    def __init__(self, image: Encoded) -> None:
        super().__init__(image)
        self._data, self._pillow = image.data, list[Image.Image]()

    def cut(self, views: Sequence[View]) -> list[Pixels]:
        try:
            return super().cut(views)
        except DataError:
            raise Undecodable from None

    def decode_once(self) -> None:
        try:
            super().decode_once()
        except DataError:
            raise Undecodable from None

    def pillow(self) -> Image.Image:
        self._pillow = self._pillow or [_opened(self._data)]
        return self._pillow[0]

    def wrap(self, pixels: Pixels) -> Image.Image:
        image = Image.fromarray(pixels)
        image.info = Image.open(io.BytesIO(self._data)).info  # A later step may look at it, for EXIF or a profile.
        return image


def plain_picture(data: bytes) -> Picture:
    (header,) = read_headers([data])
    if header is None or header.height * header.width > (Image.MAX_IMAGE_PIXELS or 2**32):
        return PillowPicture(_opened(data))
    return _JpegPicture(Encoded(data, "the image", header._replace(exif=b""), max_pixels=2**32))
