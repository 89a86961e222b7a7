"""Cut a view out of decoded pixels and resize it, into memory that the caller gives."""

from collections.abc import Sequence

import numpy as np
import torch

from lit_prefetch._core.sample import Size, empty_images, mark_phase
from lit_prefetch._core.torch_internals import resize
from lit_prefetch.images.decode import Decoded, Encoded, flips, turned, upright
from lit_prefetch.images.view import View


def _stored_box(view: View, size: Size, orientation: int, shrink: int) -> tuple[int, int, int, int]:
    """The top, bottom, left and right of the view's box among the decoded pixels."""
    top, left, height, width = view[:4]
    if orientation != 1:
        if orientation >= 5:
            top, left, height, width = left, top, width, height
        (rows, columns), (full_height, full_width) = flips(orientation), turned(size, orientation)
        top = full_height - top - height if rows else top
        left = full_width - left - width if columns else left
    return top // shrink, -(-(top + height) // shrink), left // shrink, -(-(left + width) // shrink)


def _render(image: Decoded, view: View, out: torch.Tensor) -> torch.Tensor:
    """Write the view into ``out``, a channels-last uint8 tensor of 3 x height x width."""
    top, bottom, left, right = _stored_box(view, image.size, image.orientation, image.shrink)
    box = torch.from_numpy(image.pixels[None, top:bottom, left:right].transpose(0, 3, 1, 2))
    if image.orientation == 1 and view.scaled == view.size:
        # The resize needs a compact copy of the box anyway, and flipping makes one.
        resize(box.flip(3) if view.flip else box, view.size, False, out=out.unsqueeze(0))
        return out
    scaled = turned(view.scaled, image.orientation)
    resized = resize(box, scaled, False, out=empty_images(1, scaled))
    pixels = upright(resized.numpy()[0].transpose(1, 2, 0), image.orientation)
    row, column = view.window
    pixels = pixels[row : row + view.size[0], column : column + view.size[1]]
    np.copyto(out.numpy().transpose(1, 2, 0), pixels[:, ::-1] if view.flip else pixels)
    return out


def on_grid(view: View, size: Size, shrink: int, orientation: int) -> View:
    """The view with its box on the grid of the reduced pixels, which starts at the stored image's corner."""
    if shrink == 1 or view[2:4] == size:
        return view
    height, width = (side - side % shrink for side in view[2:4])
    backwards = flips(orientation)[:: -1 if orientation >= 5 else 1]
    top, left = (
        start - start % shrink if not reverse else start + (full - start - length) % shrink
        for start, length, full, reverse in zip(view[:2], (height, width), size, backwards, strict=True)
    )
    return View(top, left, height, width, *view[4:])


def cut(image: Encoded | Decoded, shrink: int, views: Sequence[View], outs: Sequence[torch.Tensor]) -> None:
    """Write each view of ``image``, reduced by ``shrink``, into its ``out``. It is decoded once, as far as needed."""
    views = [on_grid(view, image.size, shrink, image.orientation) for view in views]
    if isinstance(image, Encoded):
        image = image.decode(shrink, max(_stored_box(v, image.size, image.orientation, shrink)[1] for v in views))
    mark_phase("decode")
    for view, out in zip(views, outs, strict=True):
        _render(image, view, out)
