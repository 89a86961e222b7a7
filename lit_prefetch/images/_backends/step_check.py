"""Before a worker may record a kind of step, the GPU must give the installed Pillow's bytes for it."""

from collections.abc import Callable

import numpy as np
import torch

from lit_prefetch.images._augmentations import (
    Affine,
    Blend,
    Blur,
    Hue,
    Kernel,
    LookUp,
    ResizePass,
    Step,
    Stretch,
    shift,
)
from lit_prefetch.images._backends.pillow import finish_rows
from lit_prefetch.images._backends.self_check import Differs
from lit_prefetch.images._backends.triton.jobs import Program, compile_rows
from lit_prefetch.images._plan import Rectangle, RowPlan

# The kernels only move a batch's values, so they take them as integers of the same size.
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}

Finish = Callable[[Program, torch.Tensor, torch.Tensor, torch.Tensor], object]
_SIZE = (56, 72)


def _probes() -> list[tuple[Step, ...]]:
    """Round numbers make results that lie exactly between two bytes, where any other rounding shows."""
    uneven = Kernel((1, -2, 3, 0, 7, 1, 4, -1, 2), 10, 3)
    smooth = Kernel((1, 1, 1, 1, 5, 1, 1, 1, 1), 13, 0)
    steps: list[Step] = [LookUp(bytes(7 * value % 251 for value in range(768))), Hue(77), Blur(0.7, 1.3)]
    steps += [Stretch("autocontrast"), Stretch("equalize"), Blend("filter", 0, uneven), Blend("filter", 1.9, smooth)]
    steps += [Blend(kind, factor) for kind in ("brightness", "contrast", "colour") for factor in (0.6, 1.1)]
    steps += [shift(_SIZE, -3, 5, b"abc"), Affine(_SIZE, (0.9, 0, 0.3, 0, 1.1, -2))]
    steps += [Affine(_SIZE, (0.9, 0.1, 0.2, -0.2, 1.1, 0.7), resample, b"abc") for resample in (0, 2, 3)]
    steps += [Affine(_SIZE, (1, 0, 0.2, 0, 1, 0.6), resample) for resample in (2, 3)]
    height, width = _SIZE
    sizes = ((height, 31), (90, 31), (90, width), _SIZE)
    resizes = [tuple(ResizePass(size, name) for size in sizes) for name in ("bilinear", "bicubic")]
    return [*resizes, *((step,) for step in steps)]


def _rows_are_equal(finish: Finish, device: torch.device, rows: list[RowPlan], dtype: torch.dtype) -> list[bool]:
    rng = np.random.default_rng(0)
    # The top of the image has any colours, and its bottom few values. Neither has the full range.
    # From 9 to 230, autocontrast in doubles and in integers differ in 14 values.
    pixels = rng.integers(9, 231, (*_SIZE, 3), np.uint8)
    pixels[_SIZE[0] // 2 :] = pixels[_SIZE[0] // 2 :] // 100 * 100 + 10
    views = torch.from_numpy(pixels.reshape(-1))
    values = torch.from_numpy(np.concatenate([rng.permutation(256) for _ in range(3)])).to(dtype)
    expected = torch.empty(len(rows), 3, *_SIZE, dtype=dtype, device="cpu")
    finish_rows(rows, views.numpy(), values.numpy(), expected.numpy())
    found = torch.empty_like(expected, device=device)
    finish(compile_rows(rows), views.to(device), values.to(device), found)
    return list(map(torch.equal, found.cpu(), expected))


def exact_kinds(finish: Finish, device: torch.device) -> frozenset[str]:
    """Return the kinds of step that pass. It reaches every kernel, so that none is compiled later, beside a step.

    Pillow's wheels for ARM fuse multiplications and additions, so some kinds differ there.
    """
    erased = RowPlan(0, _SIZE, (), 0, (Rectangle(3, 9, 5, 20, 7, 200, 16, 1), Rectangle(0, 5, 0, 9, 0, 1, 0, 0)))
    if not all(_rows_are_equal(finish, device, [erased], dtype)[0] for dtype in INTEGERS.values()):
        raise Differs
    probes = _probes()
    are_equal = _rows_are_equal(finish, device, [RowPlan(0, _SIZE, steps, 0, ()) for steps in probes], torch.uint8)
    wrong = {steps[0].kind for steps, is_equal in zip(probes, are_equal, strict=True) if not is_equal}
    return frozenset(steps[0].kind for steps in probes) - wrong
