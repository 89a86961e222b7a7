"""Random images and views, for the kernel's tests and its fuzzer."""

import numpy as np
from PIL import Image

from lit_prefetch.images.view import FILTERS, View


def noise(height, width):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def random_view(rng, size):
    box = [rng.choice([1, 2, side, rng.randint(1, side), rng.randint(1, side)]) for side in size]
    box = [min(length, side) for length, side in zip(box, size, strict=True)]
    scaled = tuple(rng.choice([length, 1, rng.randint(1, 40), rng.randint(1, 260)]) for length in box)
    kept = scaled if rng.random() < 0.5 else tuple(rng.randint(1, side) for side in scaled)
    corner = tuple(rng.randint(0, side - length) for side, length in zip(scaled, kept, strict=True))
    top, left = (rng.randint(0, side - length) for side, length in zip(size, box, strict=True))
    flip, upside_down, first = (rng.random() < 0.3 for _ in range(3))
    return View(top, left, *box, scaled, kept, flip, rng.choice(list(FILTERS)), corner, upside_down, first)
