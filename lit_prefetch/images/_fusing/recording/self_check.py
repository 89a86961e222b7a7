"""Before a worker records, recorded calls and lazy tensors must give what the installed libraries give."""

import copy
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import PIL
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torch.utils.data import default_collate

from lit_prefetch._adapters import torchvision_internals
from lit_prefetch._adapters.lazy_tensors import recipe_of
from lit_prefetch.images._augmentations import KINDS
from lit_prefetch.images._context import UsingCache, stock_libraries
from lit_prefetch.images._fusing import wrappers
from lit_prefetch.images._fusing.self_checks import facts, noise

_STATISTICS = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def _augmentations() -> Iterator[object]:
    v1 = torchvision_internals.functional("v1")
    image = noise()
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color, ImageEnhance.Sharpness):
        yield enhancer(image).enhance(1.3)
    yield from (ImageOps.autocontrast(image), ImageOps.equalize(image), ImageOps.solarize(image))
    yield image.point([1.7 * value - 20 for value in range(256)] * 3)
    padded = ImageOps.expand(image, (1, 2), (3, 4, 5))
    yield from (padded, padded.crop((-1, 2, 7, 20)), padded.transpose(Image.Transpose.ROTATE_90))
    yield from (padded.resize((30, 4)), padded.resize((5, 11), Image.Resampling.BILINEAR))
    yield image.rotate(20, fillcolor=(1, 2, 3))
    yield image.filter(ImageFilter.GaussianBlur(0.9))
    yield from (v1.adjust_hue(image, -0.3), v1.adjust_hue(image, 0.2), v1.rgb_to_grayscale(image, 3))


def _erased(image: torch.Tensor) -> torch.Tensor:
    image = image.clone()
    image[..., 1:4, 2:30] = torch.full((3, 1, 1), 7, dtype=image.dtype, device="cpu")
    return image


def _lazy_results() -> Iterator[object]:
    v1 = torchvision_internals.functional("v1")
    v2 = torchvision_internals.functional("v2")
    image = noise()
    floats = v1.normalize(v1.to_tensor(image), *_STATISTICS)
    from_bytes = v1.convert_image_dtype(v1.pil_to_tensor(image))
    yield from (_erased(floats), v1.to_tensor(image).mul_(2) - 1, torch.stack([floats, _erased(floats)]))
    yield from (torch.stack([from_bytes] * 2), default_collate([from_bytes] * 2))
    if v2 is not None:
        yield v2.normalize(v2.to_dtype(v2.to_image(image), torch.float32, scale=True), *_STATISTICS)


def _edited_through_an_alias(image: torch.Tensor) -> object:
    image.as_subclass(torch.Tensor)[0, 0, 0] = 5
    return image


_USES: tuple[Callable[[Any], object], ...] = (
    lambda image: image + image,
    lambda image: image.unsqueeze_(0),
    lambda image: torch.cat([image, image]),
    lambda image: torch.nn.Parameter(image).detach(),
    lambda image: torch.from_numpy(np.from_dlpack(image).copy()),
    lambda image: pickle.loads(pickle.dumps(image)),
    lambda image: (image.tolist()[0][0], image.data_ptr() > 0),
    copy.deepcopy,
    _edited_through_an_alias,
)


def _uses() -> Iterator[object]:
    image = noise()
    return (use(torchvision_internals.functional("v1").to_tensor(image)) for use in _USES)


def _passes(trial: Callable[[], Iterator[object]], stays_lazy: bool = False) -> bool:
    try:
        with stock_libraries():
            expected = list(map(facts, trial()))
        with UsingCache(None), wrappers.fetching(gpu_steps=KINDS):
            found = list(trial())
            return (not stays_lazy or all(map(recipe_of, found))) and list(map(facts, found)) == expected
    except Exception:
        return False


def draws_alike(original: Callable[..., Any], replacement: Callable[..., Any]) -> bool:
    """Whether two functions draw the same crops, and leave torch's generator in the same state."""
    images = [Image.new("1", size) for size in ((500, 375), (9, 300), (1, 1))]

    def outcome(function: Callable[..., Any]) -> object:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return [function(image, (0.08, 1.0), (0.75, 4 / 3)) for image in images * 3], torch.rand(1).item()

    try:
        return outcome(original) == outcome(replacement)
    except Exception:
        return False


def failure() -> str | None:
    if not _passes(_augmentations):
        return f"a self-check of the recorded augmentations failed with Pillow {PIL.__version__}"
    if not _passes(_lazy_results, stays_lazy=True) or not _passes(_uses):
        return f"a self-check of tensors without pixels failed with torch {torch.__version__}"
    return None
