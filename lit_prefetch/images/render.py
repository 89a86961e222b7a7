"""Cut a view out of decoded pixels and resize it, into memory that the caller gives."""

from typing import Any, NamedTuple

import numpy as np
import torch

from lit_prefetch._core.sample import Size, empty_images
from lit_prefetch.images.decode import Decoded, flips, turned, upright

# What interpolate(mode="bilinear", antialias=True) calls, for it alone takes `out`.
_resize: Any = torch._C._nn._upsample_bilinear2d_aa


class View(NamedTuple):
    """Resize a box of the upright image to ``scaled``, keep its central ``size``, and perhaps mirror it."""

    top: int
    left: int
    height: int
    width: int
    scaled: Size
    size: Size
    flip: bool = False

    @property
    def window(self) -> tuple[int, int]:
        """The corner of the central ``size`` in the resized box, rounded as torchvision rounds it."""
        return round((self.scaled[0] - self.size[0]) / 2), round((self.scaled[1] - self.size[1]) / 2)


def stored_box(view: View, size: Size, orientation: int, shrink: int) -> tuple[int, int, int, int]:
    """The top, bottom, left and right of the view's box among the decoded pixels."""
    top, left, height, width = view[:4]
    if orientation != 1:
        if orientation >= 5:
            top, left, height, width = left, top, width, height
        (rows, columns), (full_height, full_width) = flips(orientation), turned(size, orientation)
        top = full_height - top - height if rows else top
        left = full_width - left - width if columns else left
    return top // shrink, -(-(top + height) // shrink), left // shrink, -(-(left + width) // shrink)


def render(image: Decoded, view: View, out: torch.Tensor) -> torch.Tensor:
    """Write the view into ``out``, a channels-last uint8 tensor of 3 x height x width."""
    top, bottom, left, right = stored_box(view, image.size, image.orientation, image.shrink)
    box = torch.from_numpy(image.pixels[None, top:bottom, left:right].transpose(0, 3, 1, 2))
    if image.orientation == 1 and view.scaled == view.size:
        # The resize needs a compact copy of the box anyway, and flipping makes one.
        _resize(box.flip(3) if view.flip else box, view.size, False, out=out.unsqueeze(0))
        return out
    scaled = turned(view.scaled, image.orientation)
    resized = _resize(box, scaled, False, out=empty_images(1, scaled))
    pixels = upright(resized.numpy()[0].transpose(1, 2, 0), image.orientation)
    row, column = view.window
    pixels = pixels[row : row + view.size[0], column : column + view.size[1]]
    np.copyto(out.numpy().transpose(1, 2, 0), pixels[:, ::-1] if view.flip else pixels)
    return out
