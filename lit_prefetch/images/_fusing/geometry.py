"""Add a crop, a resize or a flip to a ``View``. ``None`` means that one view cannot say both."""

from lit_prefetch._utils.batch_reader import Size
from lit_prefetch.images.view import View


def resizes(view: View) -> bool:
    return view.scaled != (view.height, view.width)


def cropped(view: View, top: int, left: int, size: Size) -> View:
    """Return the view with a crop after it. The box must lie within the view's result."""
    height, width = size
    if view.upside_down and not view.flips_first:
        top = view.size[0] - top - height
    if view.flip and not view.flips_first:
        left = view.size[1] - left - width
    if resizes(view):
        row, column = view.window
        return view._replace(size=size, corner=(row + top, column + left))
    return view._replace(top=view.top + top, left=view.left + left, height=height, width=width, scaled=size, size=size)


def resized(view: View, size: Size, interpolation: str) -> View | None:
    """``size`` must differ from the view's."""
    if resizes(view):
        return None
    # Rounding is not symmetric, so a flip and a resize must keep their order.
    flips_first = view.flip or view.upside_down
    return view._replace(scaled=size, size=size, interpolation=interpolation, flips_first=flips_first)


def flipped(view: View, mirror: bool, upside_down: bool) -> View | None:
    if view.flips_first:
        return None
    return view._replace(flip=view.flip != mirror, upside_down=view.upside_down != upside_down)
