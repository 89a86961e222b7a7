"""The font in which pictures show a user's names."""

import functools
from contextlib import suppress

from PIL import ImageFont

from lit_prefetch._utils.errors import log

# Those of Linux, macOS and Windows.
_FILES = ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf")

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


@functools.cache
def font(size: int) -> Font:
    for file in _FILES:
        with suppress(OSError):
            return ImageFont.truetype(file, size)
    log.warning("lit_prefetch: letters beyond ASCII show as boxes. Install DejaVu Sans (Debian: fonts-dejavu-core).")
    return ImageFont.load_default(size)
