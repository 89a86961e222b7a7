"""``Views``: several transforms of one decode."""

from collections.abc import Callable, Sequence
from typing import Any

from PIL import Image

from lit_prefetch._utils.batch_reader import Size
from lit_prefetch._utils.traits import BUILT_IN, TraitOf, has_trait
from lit_prefetch.images._fusing import steps
from lit_prefetch.images._fusing.steps import transformed, unless_turned_off
from lit_prefetch.images.crops import Crop
from lit_prefetch.images.picture import Picture, PictureTransform, reduction_for, takes_pictures
from lit_prefetch.images.transform import ImageTransform


def plain_crops(transform: object) -> list[Crop] | None:
    """The built-in crops that are all there is to ``transform``. Their views can be planned a batch at a time."""
    parts = transform.transforms if isinstance(transform, Views) else [transform]
    crops = [part for part in parts if isinstance(part, Crop)]
    return crops if len(crops) == len(parts) and has_trait(transform, BUILT_IN) else None


def _inherits(transform: object, base: type, name: str) -> bool:
    return name not in vars(transform) and getattr(type(transform), name) is getattr(base, name)


def only_chooses_views(transform: object) -> bool:
    """Whether the transform gives its views' tensors as they are. No code of its own then sees the pixels."""
    if not takes_pictures(transform):
        return False
    if isinstance(transform, Views):
        return _inherits(transform, Views, "from_picture") and all(map(only_chooses_views, transform.transforms))
    is_image_transform = isinstance(transform, ImageTransform)
    return is_image_transform and all(_inherits(transform, ImageTransform, name) for name in ("from_picture", "finish"))


class Views(PictureTransform):
    """A list with the result of each transform, in turn, on the same image. The image is decoded once.

    Args:
        transforms: Built-in crops, torchvision or timm pipelines, or any functions of a Pillow image.
            One may stand there several times.
    """

    thread_safe = TraitOf("transforms")
    known_code = TraitOf("transforms")

    def __init__(self, transforms: Sequence[Callable[[Any], Any]]) -> None:
        if not isinstance(transforms, Sequence) or not transforms or not all(map(callable, transforms)):
            raise TypeError(f"Views takes a list of transforms, not {transforms!r}")
        self.transforms = list(transforms)

    def reduction(self, size: Size) -> int:
        return min(reduction_for(transform, size) for transform in self.transforms)

    def from_picture(self, picture: Picture) -> list[Any]:
        if (crops := plain_crops(self)) is not None:
            return picture.tensors([crop.views(picture.size)[0] for crop in crops])
        # A pipeline's box is known only once those before it have made all their draws.
        picture.decode_once()
        return [transformed(transform, picture) for transform in self.transforms]

    def __call__(self, image: Image.Image) -> list[Any]:
        with unless_turned_off():
            return [steps.apply(transform, image) for transform in self.transforms]

    def __repr__(self) -> str:
        return f"Views({self.transforms!r})"
