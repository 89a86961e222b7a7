"""What a view means: Pillow's crop and resize. It is the path without the kernel, and the kernel's yardstick."""

from PIL import Image

from lit_prefetch._core.sample import Size
from lit_prefetch.images.view import FILTERS, View, stored_box

_T = Image.Transpose
_UPRIGHT = {2: _T.FLIP_LEFT_RIGHT, 3: _T.ROTATE_180, 4: _T.FLIP_TOP_BOTTOM, 5: _T.TRANSPOSE}
_UPRIGHT |= {6: _T.ROTATE_270, 7: _T.TRANSVERSE, 8: _T.ROTATE_90}


def turn_upright(image: Image.Image, orientation: int) -> Image.Image:
    return image if orientation == 1 else image.transpose(_UPRIGHT[orientation])


def _flipped(image: Image.Image, view: View) -> Image.Image:
    return turn_upright(image, ((1, 2), (4, 3))[bool(view.upside_down)][bool(view.flip)])


def pillow_view(stored: Image.Image, size: Size, orientation: int, shrink: int, view: View) -> Image.Image:
    top, bottom, left, right = stored_box(view, size, orientation, shrink)
    box = turn_upright(stored.crop((left, top, right, bottom)), orientation)
    box = (_flipped(box, view) if view.flips_first else box).resize(view.scaled[::-1], FILTERS[view.interpolation])
    if view.scaled != view.size:
        row, column = view.window
        box = box.crop((column, row, column + view.size[1], row + view.size[0]))
    return box if view.flips_first else _flipped(box, view)
