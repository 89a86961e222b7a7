"""Before its first use in a process, each operation must give what the installed library gives."""

import io
from collections.abc import Callable, Iterator

import numpy as np
import PIL
import torch
from PIL import Image, ImageFilter, ImageOps

from lit_prefetch._adapters import torchvision_internals
from lit_prefetch._utils.errors import log
from lit_prefetch.images._backends.c.operations import Operations
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._context import (
    TENSOR_OPERATIONS,
    VIEW_OPERATIONS,
    Fetch,
    Operation,
    UsingCache,
    entered,
    stock_libraries,
)
from lit_prefetch.images._fusing.deferred import end_fetch

_Trial = Callable[[], Iterator[object]]
_HEIGHT = 61
_WIDTH = 67
_STATISTICS = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])

_verdicts: dict[Operation, bool] = {}


def noise(mode: str = "RGB", values: int = 256) -> Image.Image:
    """With few ``values``, many results lie exactly between two bytes, where any other rounding shows."""
    pixels = np.random.default_rng(0).integers(0, values, (_HEIGHT, _WIDTH, 3), np.uint8) * (255 // (values - 1))
    image = Image.frombytes(mode, (_WIDTH, _HEIGHT), pixels.tobytes())
    image.info = {"comment": b"kept", "list": [1]}
    return image


def _deferred() -> Image.Image:
    return noise().resize((70, 50))


def _decodes() -> Iterator[object]:
    for mode in ("RGB", "L"):
        file = io.BytesIO()
        noise().convert(mode).save(file, "JPEG", dpi=(72, 72))
        opened = Image.open(file)
        yield opened.convert("RGB").copy()
        yield opened.fp, opened.tile, opened.readonly
        yield opened
        yield sorted(vars(opened))
    exif = Image.Exif()
    exif[0x0112] = 6
    file = io.BytesIO()
    noise().save(file, "JPEG", exif=exif)
    yield ImageOps.exif_transpose(Image.open(file))
    file = io.BytesIO()
    noise().save(file, "MPO", save_all=True, append_images=[noise(values=6)])
    opened = Image.open(file)
    opened.load()
    yield opened.fp, opened.tile, opened.readonly, file.closed
    yield opened.copy()
    opened.seek(1)
    yield opened.copy()


def _crops() -> Iterator[object]:
    yield _deferred().crop((3, 4, 60, 41))
    yield _deferred().crop((0.5, 1.5, 30.5, 49.6))


def _resizes() -> Iterator[object]:
    """Choosing the kernel has compared many more pixels."""
    yield _deferred().convert("RGB").copy()
    yield _deferred().tobytes()
    yield _deferred().resize((30, 80), Image.Resampling.BILINEAR)


def _flips() -> Iterator[object]:
    return (_deferred().transpose(method) for method in Image.Transpose)


def _blurs() -> Iterator[object]:
    return (noise().filter(ImageFilter.GaussianBlur(radius)) for radius in (0.1, 0.7, 1.3, 2, (3.3, 0), (0.9, 7.1)))


def _filters() -> Iterator[object]:
    uneven = ImageFilter.Kernel((3, 3), [1, -2, 3, 0, 7, 1, 4, -1, 2], 10, 3)
    for image in (noise(), noise(values=6)):
        yield image.filter(ImageFilter.SMOOTH)
        yield image.filter(ImageFilter.DETAIL)
        yield image.filter(uneven)


def _to_hsv() -> Iterator[object]:
    return (noise(values=values).convert("HSV") for values in (256, 16, 6))


def _from_hsv() -> Iterator[object]:
    return (noise("HSV", values).convert("RGB") for values in (256, 16, 6))


def _affines(resample: Image.Resampling) -> _Trial:
    def trial() -> Iterator[object]:
        yield noise().rotate(17, resample, fillcolor=(1, 2, 3))
        for matrix in ((1, 0.3, -2, 0, 1, 0), (0.9, 0.1, 0.2, -0.2, 1.1, 0.7), (1, 0, 0.2, 0, 1, 0.6)):
            yield noise(values=6).transform((70, 64), Image.Transform.AFFINE, matrix, resample)
        # A cubic of multiples of 125 is a whole number at each fifth of a pixel, so its last bit decides the byte.
        steps = Image.fromarray(np.random.default_rng(0).integers(0, 3, (600, 4, 3), np.uint8) * 125)
        for column in (0.7, 0.9, 1.1, 1.3, 1.7, 1.9, 2.1, 2.3):
            yield steps.transform((1, 600), Image.Transform.AFFINE, (0, 0, column, 0, 1, 0), resample)

    return trial


def _byte_tensor() -> torch.Tensor:
    return torch.from_numpy(np.array(noise())).permute(2, 0, 1)


def _conversions() -> Iterator[object]:
    v1 = torchvision_internals.functional("v1")
    v2 = torchvision_internals.functional("v2")
    yield v1.to_tensor(noise())
    yield v1.to_tensor(noise().convert("L"))
    yield v1.to_tensor(np.array(noise()))
    yield v1.convert_image_dtype(_byte_tensor())
    if v2 is not None:
        yield v2.to_dtype(_byte_tensor(), torch.float32, scale=True)
        yield v2.to_dtype(v2.to_image(noise()), torch.float32, scale=True)


def _normalizations() -> Iterator[object]:
    v1 = torchvision_internals.functional("v1")
    v2 = torchvision_internals.functional("v2")
    channels_last = _byte_tensor().float() / 255
    yield v1.normalize(channels_last[:1], [0.1307], [0.3081])
    for image in (channels_last, channels_last.contiguous()):
        yield v1.normalize(image, *_STATISTICS)
        if v2 is not None:
            yield v2.normalize(image, *_STATISTICS)
            yield v2.normalize(v2.to_image(image), *_STATISTICS)


_TRIALS: dict[Operation, _Trial] = {
    Operation.DECODE: _decodes,
    Operation.CROP: _crops,
    Operation.RESIZE: _resizes,
    Operation.FLIP: _flips,
    Operation.BLUR: _blurs,
    Operation.FILTER: _filters,
    Operation.TO_HSV: _to_hsv,
    Operation.FROM_HSV: _from_hsv,
    Operation.BILINEAR: _affines(Image.Resampling.BILINEAR),
    Operation.BICUBIC: _affines(Image.Resampling.BICUBIC),
    Operation.TO_FLOATS: _conversions,
    Operation.NORMALIZE: _normalizations,
}


def facts(result: object) -> object:
    if isinstance(result, Image.Image):
        _ = result.load()  # As a bare statement it would be put off.
        return type(result), result.mode, result.size, result.info, result.tobytes()
    if isinstance(result, torch.Tensor):
        return type(result), result.dtype, result.shape, result.stride(), result.numpy().tobytes()
    return result


def _passes(operation: Operation, outer: Fetch) -> bool:
    """Run the operation's trial through the library's public functions, without the wrappers and with them."""
    trial = _TRIALS[operation]
    # A resize is what makes a deferred image for the others to work on, and a flip turns a file upright.
    fetch = Fetch(outer.pillow_is_intact, on_trial=(operation, Operation.RESIZE, Operation.FLIP))
    if outer.gpu_steps is not None and operation in VIEW_OPERATIONS:
        fetch.gpu_steps = frozenset()
    try:
        with stock_libraries():
            expected = [facts(result) for result in trial()]
        with entered(fetch), UsingCache(None):
            found = [facts(result) for result in trial()]
            end_fetch(fetch)
    except Exception:
        return False
    return found == expected and fetch.stats.done[operation] > 0


def _is_verified(fetch: Fetch, operation: Operation) -> bool:
    if fetch.on_trial:
        return operation in fetch.on_trial
    if operation not in _verdicts:
        _verdicts[operation] = _passes(operation, fetch)
        if not _verdicts[operation]:
            log.info("lit_prefetch: %s, so it is left to that library.", failure_of(operation))
    if not _verdicts[operation]:
        fetch.stats.declined[failure_of(operation)] += 1
    return _verdicts[operation]


def kernel_for(fetch: Fetch, operation: Operation) -> Operations | None:
    """The kernel, if it may do ``operation``. If not, the reason is counted."""
    backend = cpu_backend()
    if backend.operations is None:
        fetch.stats.declined[f"images go through {backend.name}"] += 1
        return None
    if operation is Operation.DECODE and not backend.decodes_regions:
        fetch.stats.declined["the kernel has no JPEG decoder"] += 1
        return None
    return backend.operations if _is_verified(fetch, operation) else None


def may_defer(fetch: Fetch, operation: Operation) -> bool:
    """For one of ``VIEW_OPERATIONS``. Where a GPU will cut the view, it needs no kernel."""
    if fetch.gpu_steps is not None:
        return _is_verified(fetch, operation)
    return kernel_for(fetch, operation) is not None


def failure_of(operation: Operation) -> str:
    reference = "torchvision" if operation in TENSOR_OPERATIONS else f"Pillow {PIL.__version__}"
    return f"the kernel's {operation.value} differed from that of {reference} in a self-check"
