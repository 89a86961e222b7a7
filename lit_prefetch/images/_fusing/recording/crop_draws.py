"""The draws of torchvision's ``RandomResizedCrop``, in fewer calls to torch.

Once a sample is only recorded, they are the largest part of its time that is not reading the file.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

_TRIES = 10
# No box of so many times the image's area fits.
_IMPOSSIBLE_SCALE = (1e3, 1e3)


@functools.lru_cache(maxsize=16)
def _logarithms(ratio: tuple[float, float]) -> list[float]:
    return torch.tensor(ratio, dtype=torch.float32, device="cpu").log().tolist()


def _is_pair(values: Any) -> bool:
    return type(values) in (tuple, list) and len(values) == 2 and type(values[0]) is type(values[1]) is float


def wrapper(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def get_params(img: Any, scale: Any, ratio: Any) -> Any:
        number = torch.empty(1)
        is_usual = isinstance(img, Image.Image) and _is_pair(scale) and _is_pair(ratio)
        if not is_usual or number.dtype is not torch.float32 or not number.is_cpu:
            return original(img, scale, ratio)
        full_width, full_height = img.size
        low, high = _logarithms(tuple(ratio))
        for _ in range(_TRIES):
            area = full_height * full_width * number.uniform_(*scale).item()
            aspect = number.uniform_(low, high).exp_().item()
            width = round(math.sqrt(area * aspect))
            height = round(math.sqrt(area / aspect))
            if 0 < width <= full_width and 0 < height <= full_height:
                whole = torch.empty(1, dtype=torch.int64)
                top = whole.random_(0, full_height - height + 1).item()
                left = whole.random_(0, full_width - width + 1).item()
                return top, left, height, width
        with torch.random.fork_rng(devices=[]):  # torchvision then takes a box without a draw.
            return original(img, _IMPOSSIBLE_SCALE, ratio)

    return get_params
