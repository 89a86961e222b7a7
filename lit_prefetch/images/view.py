"""``View``: what to cut from an image, said without its pixels."""

from typing import NamedTuple

from lit_prefetch._core.sample import Size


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
